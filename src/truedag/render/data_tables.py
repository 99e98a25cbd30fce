"""Real-data results as tables, pages and DataFrames."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from itertools import chain
from pathlib import PurePath

import pandas as pd

from truedag.empirical.formula_fit import FormulaFitResult
from truedag.empirical.inference import to_scalar
from truedag.empirical.records import (
    CandidateFit,
    Coefficient,
    FitRecord,
    GraphTestRecord,
    IndependenceTest,
    Sensitivity,
    UntestedImplication,
)
from truedag.errors import format_list
from truedag.estimators.base import get_inclusion_statistics
from truedag.formatting import format_number, format_percent
from truedag.graph.independencies import Independence
from truedag.render.tables import (
    EMPTY_CELL,
    NumericHeading,
    Page,
    Row,
    Table,
    choose_symbol,
    format_distinct_coefficient,
)

_MAX_PRINTED_TESTS = 25  # four times as many if they are rejected
_MAX_TERMS = 60


def build_data_page(record: FitRecord | GraphTestRecord) -> Page:
    """Lay out the record of a fit or of a graph test."""
    return build_fit_page(record) if isinstance(record, FitRecord) else _build_test_page(record)


def get_fit_symbol(candidate: CandidateFit) -> str:
    """Return the status symbol of a candidate fitted to real data."""
    is_faulty = bool(candidate.faults) or candidate.valid is False
    return choose_symbol(is_faulty, bool(candidate.valid) and not candidate.failure)


def format_fit_verdict(candidate: CandidateFit) -> str:
    """Return "valid" or the kinds of the candidate's faults, and whether the fit failed."""
    parts = ["valid"] if candidate.valid else []
    parts += dict.fromkeys(flag.kind for flag in candidate.faults)
    return ", ".join(parts + ["no estimate"] * bool(candidate.failure)) or "not judged"


def describe_data_size(record: FitRecord | GraphTestRecord) -> str:
    """Return the row count, the file name and, if a candidate used it, the seed."""
    size = f"{record.rows:,} rows" + (record.data and f" of {PurePath(record.data).name}")
    has_draws = isinstance(record, FitRecord) and any(c.draws for c in record.candidates)
    return f"{size}, seed {record.seed}" if has_draws and isinstance(record, FitRecord) else size


def _format_count(value: float | None) -> str:
    return f"{value:,.0f}" if value else EMPTY_CELL


def _format_p_value(p: float | None) -> str:
    return EMPTY_CELL if p is None else "<0.001" if p < 0.001 else f"{p:.3f}"


def _format_interval(estimate: CandidateFit | Coefficient, scale: float | None) -> str:
    return (
        EMPTY_CELL
        if estimate.low is None
        else f"{format_number(estimate.low, scale)} to {format_number(estimate.high, scale)}"
    )


def build_fit_table(record: FitRecord) -> Table:
    """Tabulate each candidate's estimate, interval and verdict."""
    sizes = [max(abs(c.estimate), c.se or 0) for c in record.candidates if c.estimate is not None]
    scale, rows = max(sizes, default=None), list[Row]()
    for c in record.candidates:
        rows.append(
            {
                "": get_fit_symbol(c) if record.estimand else EMPTY_CELL,
                "candidate": c.name,
                NumericHeading("estimate"): format_number(c.estimate, scale),
                NumericHeading("se"): format_number(c.se, scale),
                NumericHeading("95% interval"): _format_interval(c, scale),
                NumericHeading("ratio"): format_number(c.ratio),
                NumericHeading("coefficient"): format_distinct_coefficient(
                    c.coefficient, c.estimate
                ),
                NumericHeading("RV"): format_percent(c.robustness_value),
                NumericHeading("E-value"): EMPTY_CELL if c.e_value is None else f"{c.e_value:.3g}",
                NumericHeading("ESS"): _format_count(c.ess),
                NumericHeading("AIC"): EMPTY_CELL
                if record.estimand or c.aic is None
                else f"{c.aic:,.1f}",
                NumericHeading("rows"): _format_count(c.rows),
                NumericHeading("dropped"): _format_count(c.dropped),
                "verdict": format_fit_verdict(c) if record.estimand else EMPTY_CELL,
            }
        )
    return Table.from_rows(rows)


def build_coefficient_table(terms: Sequence[tuple[str, Coefficient]]) -> Table:
    """Tabulate pairs of a candidate's name, which may be empty, and a coefficient."""
    rows: list[Row] = []
    for name, term in terms:
        scale = max(abs(term.estimate or 0), term.se or 0)
        rows.append(
            {
                "candidate": name,
                "term": term.term,
                NumericHeading("estimate"): format_number(term.estimate, scale),
                NumericHeading("se"): format_number(term.se, scale),
                NumericHeading("95% interval"): _format_interval(term, scale),
                NumericHeading("p"): _format_p_value(term.p),
                NumericHeading("ESS"): _format_count(term.ess),
                NumericHeading("R-hat"): EMPTY_CELL if term.rhat is None else f"{term.rhat:.2f}",
            }
        )
    return Table.from_rows(rows)


def build_term_tables(record: FitRecord) -> list[Table]:
    """Tabulate the candidates' coefficients, grouped by term; no table if there are none."""
    by_term: dict[str, list[tuple[str, Coefficient]]] = {}
    for candidate in record.candidates:
        for term in candidate.terms[:_MAX_TERMS]:
            by_term.setdefault(term.term, []).append((candidate.name, term))
    terms = [entry for entries in by_term.values() for entry in entries]
    return [build_coefficient_table(terms)] if terms else []


def build_selection_tables(record: FitRecord) -> list[Table]:
    """Tabulate the variables that each selection method keeps, or their inclusion probabilities."""
    inclusion = {c.name: get_inclusion_statistics(c.statistics) for c in record.candidates}

    def format_cell(probabilities: Mapping[str, float | None], term: str) -> str:
        probability = probabilities.get(term)
        if probability is None or not {*probabilities.values()} <= {0, 1}:
            return format_percent(probability)
        return "yes" if probability else "no"

    rows: list[Row] = [
        {
            "kept": term,
            **{NumericHeading(name): format_cell(p, term) for name, p in inclusion.items() if p},
        }
        for term in dict.fromkeys(chain(*inclusion.values()))
    ]
    return [Table.from_rows(rows)] if rows else []


def list_fit_messages(candidate: CandidateFit) -> Iterator[str]:
    """Yield the sentences about `candidate`, each starting in lower case."""
    if candidate.failure:
        yield f"there is no estimate ({candidate.failure})."
    yield from (flag.message for flag in candidate.flags)


def describe_sensitivity(record: FitRecord) -> Iterator[str]:
    """Yield the definition of each sensitivity measure that the table of `record` shows."""
    if any(c.robustness_value is not None for c in record.candidates):
        yield (
            "RV (robustness value): a hidden confounder that explains this much of the residual "
            "variance of both exposure and outcome could account for the estimate."
        )
    if any(c.e_value is not None for c in record.candidates):
        yield (
            "E-value: a hidden confounder with this risk ratio to both exposure and outcome could "
            "account for the estimate."
        )


def list_data_notes(record: FitRecord | GraphTestRecord) -> list[str]:
    """Return the counts of missing values, and the notes of `record`."""
    counts = format_list(f"{name} in {count:,}" for name, count in record.missing.items())
    return [*[f"Values are missing: {counts} of the rows."] * bool(counts), *record.notes]


def build_fit_page(record: FitRecord) -> Page:
    """Lay out a fit: its estimand, tables, flags, notes and advice."""
    blocks: list[str | Table] = [record.estimand.words] if record.estimand else []
    blocks += [build_fit_table(record), *([] if record.estimand else build_term_tables(record))]
    blocks += build_selection_tables(record)
    proposed = [f"{c.name}: {c.formula}" for c in record.candidates if c.proposed]
    messages = [
        f"{c.name}: {message}" for c in record.candidates for message in list_fit_messages(c)
    ]
    closing = [
        *messages,
        *list_data_notes(record),
        *describe_sensitivity(record),
        *filter(None, [record.advice]),
    ]
    blocks += ["\n".join(lines) for lines in (proposed, closing) if lines]
    return Page(record.title or "Fit", describe_data_size(record), blocks)


def build_formula_fit_page(result: FormulaFitResult) -> Page:
    """Lay out the coefficients, flags and notes of one fitted formula."""
    size = [f"{result.rows:,} rows", result.definition.family]
    if dropped := result.data.rows - result.rows:
        size[0] += f" ({dropped:,} dropped)"
    if (aic := to_scalar(result.estimates.aic)) is not None:
        size.append(f"AIC {aic:,.1f}")
    edf = result.regression.solution.smooth_edf if result.regression else {}
    messages = [f"{name} has {value[0]:.1f} degrees of freedom." for name, value in edf.items()]
    messages += [*(flag.message for flag in result.flags), *result.notes]
    table = build_coefficient_table([("", term) for term in result.terms])
    return Page(result.call, ", ".join(size), [table, *["\n".join(messages)] * bool(messages)])


def _format_independence(test: IndependenceTest | UntestedImplication) -> str:
    return str(Independence(test.x, test.y, test.given))


def _build_test_page(record: GraphTestRecord) -> Page:
    tests = sorted(record.tests, key=lambda test: (test.p, -abs(test.effect)))
    rejected = sum(test.rejected for test in tests)
    rows: list[Row] = [
        {
            "": choose_symbol(test.rejected, True),
            "the graph implies": _format_independence(test),
            NumericHeading("correlation"): f"{test.effect:z.3f}",
            "shape": "curve" if test.shape == "curve" else EMPTY_CELL,
            NumericHeading("rows"): _format_count(test.rows)
            if any(t.rows != record.rows for t in tests)
            else EMPTY_CELL,
            NumericHeading("p"): _format_p_value(test.p),
            NumericHeading("Holm's p"): _format_p_value(test.p_holm),
        }
        for test in tests[: max(min(rejected, 4 * _MAX_PRINTED_TESTS), _MAX_PRINTED_TESTS)]
    ]
    messages = [
        f"Not tested: {_format_independence(implication)}, as {implication.reason}."
        for implication in record.untested
    ]
    if len(messages) > _MAX_PRINTED_TESTS:
        messages[_MAX_PRINTED_TESTS:] = [
            f"{len(messages) - _MAX_PRINTED_TESTS:,} more were not tested."
        ]
    if len(rows) < len(tests):
        messages.insert(0, f"The table has the {len(rows)} smallest p of {len(tests):,}.")
    if record.capped:
        messages.append("The graph implies more than these, which were not tried.")
    messages += [*list_data_notes(record), *_describe_test_conclusion(record, rejected)]
    blocks: list[str | Table] = [*[Table.from_rows(rows)] * bool(rows), "\n".join(messages)]
    return Page(record.title or "Test of the graph", describe_data_size(record), blocks)


def _describe_test_conclusion(record: GraphTestRecord, rejected: int) -> Iterator[str]:
    count, level = len(record.tests), f"At the {100 * record.alpha:g}% level"
    if not record.tests:
        yield (
            "Nothing could be tested, so these data say nothing about the graph."
            if record.untested
            else "The graph implies no independence among these columns, so no data can refute it."
        )
    elif not rejected:
        yield (
            f"{level}, the data do not contradict the graph. That does not prove it: other "
            "graphs imply the same, and a hidden cause of two joined nodes never shows."
        )
    else:
        yield f"{level}, the data contradict the graph: {rejected:,} of {count:,} tests fail."
    for edge in record.missing_edges:
        arrow = f"{edge.parent} → {edge.child}"
        arrow += "" if edge.directed else f" or {edge.child} → {edge.parent}"
        explanation = f", which would explain {edge.explains:,} of them" * (rejected > 1)
        yield f"Probably missing: {arrow}{explanation}."
    if record.missing_edges:
        yield "A hidden cause, or other edges, can look the same. Fix the graph and test it again."


def build_data_summary(record: FitRecord | GraphTestRecord) -> pd.DataFrame:
    """Return one row for each candidate, or for each independence test."""
    if isinstance(record, GraphTestRecord):
        rows = [{**asdict(test), "given": ", ".join(test.given)} for test in record.tests]
        return pd.DataFrame(rows, columns=[*IndependenceTest.__dataclass_fields__])
    numbers = (
        "estimate",
        "se",
        "low",
        "high",
        "p",
        "coefficient",
        "aic",
        "ess",
        "rhat",
        "ratio",
        *Sensitivity.__dataclass_fields__,
    )
    frame = pd.DataFrame(
        [
            {
                "candidate": c.name,
                "formula": c.formula,
                "valid": c.valid,
                "verdict": format_fit_verdict(c),
                **{key: getattr(c, key) for key in (*numbers, "rows", "dropped")},
            }
            for c in record.candidates
        ]
    )
    return frame.astype(dict.fromkeys(numbers, float))


def build_coefficient_frame(record: FitRecord) -> pd.DataFrame:
    """Return one row for each candidate and coefficient."""
    rows = [{"candidate": c.name, **asdict(term)} for c in record.candidates for term in c.terms]
    _, *numbers = fields = [*Coefficient.__dataclass_fields__]
    return pd.DataFrame(rows, columns=["candidate", *fields]).astype(dict.fromkeys(numbers, float))
