"""Results as tables and sentences of plain text, for the terminal and the report alike."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from truedag.errors import format_list
from truedag.flags import Status
from truedag.formatting import format_candidate, format_number, format_percent
from truedag.spec.schema import CandidateTable
from truedag.study.measures import MAX_FAILURE_FRACTION, Measures
from truedag.study.records import (
    AnalysisRecord,
    CandidateResult,
    PowerRecord,
    SampleSize,
    SweepRecord,
)

SOUND_SYMBOL, FAULT_SYMBOL, UNKNOWN_SYMBOL = "✓", "✗", "?"
EMPTY_CELL = "–"
_MEDIAN_MARK = "†"
_DEFAULT_METHOD = CandidateTable.model_fields["method"].default
_COEFFICIENT_MEANINGS = {
    "both": "its total and direct effect",
    "total": "its total effect",
    "direct": "its direct effect",
    "neither": "neither its total nor its direct effect",
}


@dataclass(frozen=True)
class NumericHeading:
    """The heading of a right-aligned column. A text column's heading is a plain string."""

    title: str
    is_setting: bool = False  # keeps a swept param named "bias" distinct from the measure


type Row = dict[str | NumericHeading, str]


@dataclass(frozen=True)
class Table:
    """Formatted cells under column headings."""

    headings: Sequence[str | NumericHeading]
    rows: Sequence[Sequence[str]]

    @classmethod
    def from_rows(cls, rows: Sequence[Row]) -> Table:
        """Build a table from rows with equal keys, omitting columns of only `EMPTY_CELL`."""
        headings = [
            key
            for key in (rows[0] if rows else ())
            if any(row[key] not in ("", EMPTY_CELL) for row in rows)
        ]
        return cls(headings, [[row[key] for key in headings] for row in rows])

    @property
    def titles(self) -> list[str]:
        """The text of each heading."""
        return [key if isinstance(key, str) else key.title for key in self.headings]

    @property
    def is_numeric(self) -> list[bool]:
        """Whether each column is right-aligned."""
        return [isinstance(key, NumericHeading) for key in self.headings]


@dataclass(frozen=True)
class Page:
    """One result, top to bottom: paragraphs and tables under a heading."""

    title: str
    subtitle: str
    blocks: Sequence[str | Table]


def choose_symbol(is_faulty: bool, is_sound: bool) -> str:
    """Return the status symbol of a table row. A fault takes precedence."""
    return FAULT_SYMBOL if is_faulty else SOUND_SYMBOL if is_sound else UNKNOWN_SYMBOL


def get_status_symbol(candidate: CandidateResult) -> str:
    """Return the status symbol of a simulated candidate."""
    return choose_symbol(candidate.faulty, candidate.status is Status.SOUND)


def format_distinct_coefficient(coefficient: float | None, estimate: float | None) -> str:
    """Format the exposure's `coefficient`, or return `EMPTY_CELL` if it equals `estimate`."""
    if coefficient is None or estimate is None or math.isclose(coefficient, estimate, rel_tol=1e-6):
        return EMPTY_CELL
    return format_number(coefficient)


def describe_study_size(record: AnalysisRecord) -> str:
    """Return the replicate count, row count and seed, as a subtitle."""
    return f"{record.replicates:,} data sets of {record.n:,} rows, seed {record.seed}"


def _get_display_scale(record: AnalysisRecord) -> float | None:
    """The number whose decimal places all estimates share."""
    spreads = [candidate.spread for candidate in record.candidates if candidate.spread]
    truth = abs(record.truth.value) if record.truth else 0.0
    return max(truth, 10 * min(spreads, default=0.0)) or None


def build_candidate_table(record: AnalysisRecord, *, full: bool = False) -> Table:
    """Tabulate each candidate's performance; `full` adds the model se, RMSE and CRPS."""
    scale, rows = _get_display_scale(record), list[Row]()
    is_null = record.truth and record.truth.exact and not record.truth.value
    for candidate in record.results:
        spreads: dict[str, float | None] = {"sd": candidate.spread}
        if full:
            spreads |= {
                "model se": candidate.model_se,
                "RMSE": candidate.rmse,
                "CRPS": candidate.crps,
            }
        has_failures = MAX_FAILURE_FRACTION < candidate.failed / record.replicates < 1
        rows.append(
            {
                "": get_status_symbol(candidate),
                "candidate": candidate.name,
                **({"verdict": ""} if full else {}),  # beside the name, as a wide table scrolls
                **_format_measures(None, candidate, scale),
                **{
                    NumericHeading(key): _format_spread(value, scale)
                    for key, value in spreads.items()
                },
                NumericHeading("type I error" if is_null else "power"): format_percent(
                    candidate.power
                ),
                NumericHeading("coefficient"): format_distinct_coefficient(
                    candidate.coefficient, candidate.mean
                ),
                NumericHeading("AIC picks"): format_percent(candidate.aic_best),
                "verdict": candidate.verdict
                + (" (among the successful fits)" if has_failures else ""),
            }
        )
    return Table.from_rows(rows)


def _format_spread(value: float | None, scale: float | None) -> str:
    """Format `value` with the decimals of `scale`, or more if it needs them for two digits."""
    return format_number(value, min(scale or value, 10 * value)) if value else format_number(None)


def _format_measures(truth: float | None, measures: Measures, scale: float | None) -> Row:
    return {
        NumericHeading("truth"): format_number(truth, scale),
        NumericHeading("estimate"): (_MEDIAN_MARK if measures.unstable else "")
        + format_number(measures.estimate, scale),
        NumericHeading("bias"): format_number(measures.bias, scale, sign=True),
        NumericHeading("coverage"): format_percent(measures.coverage),
    }


def describe_medians(results: Iterable[Measures]) -> list[str]:
    """Return the footnote of a table, if any of its `results` shows a median."""
    footnote = (
        f"{_MEDIAN_MARK} The mean is unstable, so this row's estimate is the median, and its bias "
        "and sd are robust."
    )
    return [footnote] if any(result.unstable for result in results) else []


def build_recovery_table(record: AnalysisRecord) -> Table:
    """Tabulate the estimates of the terms of `[recover]` against their true values."""
    rows: list[Row] = []
    for result in record.recovery:
        scale = max(abs(result.truth), 10 * result.spread) or None
        is_known = result.biased is not None
        rows.append(
            {
                "": choose_symbol(is_known and bool(result.biased or result.undercovers), is_known),
                "candidate": result.candidate,
                "term": result.term,
                **_format_measures(result.truth, result, scale),
                NumericHeading("sd"): _format_spread(result.spread, scale),
            }
        )
    return Table.from_rows(rows)


def build_selection_table(record: AnalysisRecord) -> Table:
    """Tabulate how often each selection method keeps each variable."""
    selectors = [candidate for candidate in record.candidates if candidate.kept]
    roles = {kept.variable: kept.role for candidate in selectors for kept in candidate.kept}
    frequencies = [
        {kept.variable: kept.share for kept in candidate.kept} for candidate in selectors
    ]
    rows = [
        [name, role, *(format_percent(frequency.get(name)) for frequency in frequencies)]
        for name, role in roles.items()
    ]
    return Table(
        ["kept", "role", *(NumericHeading(candidate.name) for candidate in selectors)], rows
    )


def list_candidate_messages(candidate: CandidateResult) -> Iterator[str]:
    """Yield the sentences about `candidate`, each starting in lower case."""
    has_best_aic = candidate.biased and (candidate.aic_best or 0) > 0.5
    for index, flag in enumerate(candidate.flags):
        yield flag.message + " It fits best and is still wrong." * bool(has_best_aic and index == 0)
    if candidate.biased and not candidate.faults:
        yield "its estimates are biased, for a reason that the graph does not show."
    by_meaning: dict[str, list[str]] = {}
    for coefficient in candidate.coefficients if candidate.valid else ():
        by_meaning.setdefault(coefficient.meaning, []).append(coefficient.variable)
    parts = [
        f"{'each of ' if len(names) > 1 else ''}{format_list(names)}{' it' if i else ''} "
        f"is {_COEFFICIENT_MEANINGS[meaning]}"
        for i, (meaning, names) in enumerate(by_meaning.items())
    ]
    if parts:
        yield f"the coefficient of {'; for '.join(parts)}."


def build_analysis_page(record: AnalysisRecord) -> Page:
    """Lay out an analysis: its estimand, tables, flags, notes and advice."""
    blocks: list[str | Table] = []
    if record.truth:
        blocks += [record.truth.words, build_candidate_table(record)]
    blocks += [
        table
        for table in (build_recovery_table(record), build_selection_table(record))
        if table.rows
    ]
    blocks += describe_medians((*record.results, *record.recovery))
    definitions = [
        f"{c.name}: {_truncate_formula(c.formula)}"
        + ("" if c.method == _DEFAULT_METHOD else f' (method = "{c.method}")')
        for c in record.candidates
        if c.proposed
    ]
    if suggestion := record.suggestion:
        text = format_candidate(_truncate_formula(suggestion.formula), suggestion.candidate)
        definitions.append(f"{suggestion.name}: {text}")
    blocks += ["\n".join(definitions)] if definitions else []
    # A message that several candidates share is printed once.
    names_by_message: dict[str, list[str]] = {}
    for candidate in record.results:
        for message in list_candidate_messages(candidate):
            names_by_message.setdefault(message, []).append(candidate.name)
    messages = [f"{', '.join(names)}: {message}" for message, names in names_by_message.items()]
    blocks.append("\n".join([*messages, *record.notes, record.advice]))
    return Page(record.title or "Analysis", describe_study_size(record), blocks)


def _truncate_formula(formula: str) -> str:
    return formula if len(formula) <= 200 else f"{formula[:200].rpartition(' + ')[0]} + …"


def build_sweep_table(record: SweepRecord) -> Table:
    """Tabulate every estimated quantity of every candidate in every cell of a sweep."""
    rows: list[Row] = []
    for cell in record.cells:
        analysis = cell.analysis
        verdicts = {candidate.name: candidate.verdict for candidate in analysis.candidates}
        entries: list[tuple[str, str, float, float | None, Measures]] = []
        if truth := analysis.truth:
            scale = _get_display_scale(analysis)
            entries += [(c.name, EMPTY_CELL, truth.value, scale, c) for c in analysis.candidates]
        entries += [(r.candidate, r.term, r.truth, r.truth or None, r) for r in analysis.recovery]
        rows += [
            {
                **{
                    NumericHeading(key, True): f"{value:,.12g}"
                    for key, value in cell.settings.items()
                },
                "candidate": name,
                "term": term,
                **_format_measures(true_value, measures, scale),
                NumericHeading("power"): format_percent(measures.power),
                "verdict": verdicts[name],
            }
            for name, term, true_value, scale, measures in entries
        ]
    return Table.from_rows(rows)


def build_sweep_page(record: SweepRecord) -> Page:
    """Lay out a sweep: its table, and notes on how to read the power."""
    cells = f"{len(record.cells):,} cell{'s' * (len(record.cells) > 1)}"
    blocks: list[str | Table] = [build_sweep_table(record)]
    analyses = [cell.analysis for cell in record.cells]
    blocks += describe_medians(row for a in analyses for row in (*a.candidates, *a.recovery))
    if any(
        analysis.truth and analysis.truth.exact and not analysis.truth.value
        for analysis in analyses
    ):
        blocks.append('Where the truth is 0, "power" is the type I error rate.')
    if any(candidate.biased for analysis in analyses for candidate in analysis.candidates):
        blocks.append("A biased candidate's power is that of detecting its bias too.")
    return Page(
        record.title or "Sweep",
        f"{cells} of {record.cells[0].analysis.replicates:,} data sets, seed {record.seed}",
        blocks,
    )


def format_power_answer(value: float | None) -> str:
    """Format a count of rows or clusters, or the value of a param."""
    if value is None:
        return EMPTY_CELL
    return f"{value:,.0f}" if float(value).is_integer() else format_number(value)


def get_power_answer(size: SampleSize) -> tuple[float | None, float | None, float | None]:
    """Return the answer of a power search in its unit, and the ends of its interval."""
    if size.value is None:
        return size.n, size.low, size.high
    return size.value, size.value_low, size.value_high


def describe_power_target(record: PowerRecord) -> str:
    """Return the target of a search, such as "80% power at the 5% level"."""
    return f"{format_percent(record.target)} power at the {100 * record.alpha:g}% level"


def build_power_table(record: PowerRecord) -> Table:
    """Tabulate what each candidate needs to reach the target power."""
    rows: list[Row] = []
    has_own_truths = any(
        size.truth and not math.isclose(size.truth.value, record.truth.value, rel_tol=0.02)
        for size in record.candidates
    )
    for size in record.candidates:
        value, low, high = get_power_answer(size)
        is_sound = value is not None and size.status is Status.SOUND
        truth = size.truth.value if size.truth and has_own_truths else None
        rows.append(
            {
                "": choose_symbol(bool(size.flags or size.biased), is_sound),
                "candidate": size.name,
                NumericHeading(record.unit, True): format_power_answer(value),
                NumericHeading("95% interval"): EMPTY_CELL
                if value is None
                else f"{format_power_answer(low)} to {format_power_answer(high)}",
                NumericHeading("n"): format_power_answer(size.n if record.over else None),
                NumericHeading("events"): format_power_answer(size.events and round(size.events)),
                NumericHeading("truth"): format_number(truth),
                NumericHeading("power"): format_percent(None if value is None else size.power),
                "verdict": size.verdict,
            }
        )
    return Table.from_rows(rows)


def build_power_page(record: PowerRecord) -> Page:
    """Lay out a sample-size search: its estimand, table and flags."""
    messages = "\n".join(
        f"{size.name}: {message}"
        for size in record.candidates
        for message in (*(flag.message for flag in size.flags), size.message)
        if message
    )
    unit = record.unit if record.over else "rows"
    subtitle = f"{unit} for {describe_power_target(record)}, seed {record.seed}"
    return Page(
        record.title or "Power",
        subtitle,
        [record.truth.words, build_power_table(record), *filter(None, [messages])],
    )


def build_study_page(record: AnalysisRecord | SweepRecord | PowerRecord) -> Page:
    """Lay out the record of any simulated study."""
    if isinstance(record, AnalysisRecord):
        return build_analysis_page(record)
    return build_sweep_page(record) if isinstance(record, SweepRecord) else build_power_page(record)
