"""The report of a simulated study. The general building blocks are in `document`."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from truedag.errors import format_list
from truedag.formatting import format_candidate_options
from truedag.graph import dagitty
from truedag.graph.dag import Dag
from truedag.language.parser import parse_expression
from truedag.language.syntax import collect_names
from truedag.render import tables
from truedag.render.document import (
    Aside,
    Block,
    Callout,
    Card,
    Code,
    Image,
    Section,
    render_document,
)
from truedag.render.equations import build_equation_blocks
from truedag.render.graph import draw_graph
from truedag.render.graph.candidate import MAX_FULL_GRAPH_NODES, MAX_LABELED_EDGES
from truedag.render.plots import curves
from truedag.render.plots.estimate_series import describe_quantity, iterate_estimate_series
from truedag.render.plots.studies import list_design_plots, plot_study
from truedag.render.report_blocks import (
    MAX_CARD_GRAPHS,
    build_reproduction_blocks,
    capitalize_messages,
    draw_card_graph,
    rebuild_spec,
)
from truedag.study.records import (
    AnalysisRecord,
    CandidateResult,
    PowerRecord,
    Suggestion,
    SweepRecord,
    TruthRecord,
)
from truedag.study.serialization import Record

_MAX_GRAPH_NODES = 150  # above this, labels are too small to read
_CAPTIONS = {
    "Sampling distributions": "Each histogram holds a candidate's estimates from all data sets. "
    "An unbiased one is centered on the truth, and a precise one is narrow.",
    "Intervals against the truth": "Each line is the interval from one data set, taken at even "
    "steps from the nearest to the furthest. Valid intervals miss only above the 95% line.",
    "Estimates": "An unbiased candidate follows the dashed line of the truth.",
    "Coverage": "How often the 95% interval holds the truth.",
    "Power": "How often the 95% interval leaves out 0.",
    "Power by size": "Each point is a size that was tried. A dotted line marks the answer.",
    **{title: curves.CAPTIONS[kind] for kind, title in curves.TITLES.items()},
}
_GLOSSARY = {
    "estimate": "the mean over the data sets",
    "bias": "its distance from the truth",
    "coverage": "how often the 95% interval holds the truth",
    "sd": "how much the estimates vary",
    "model se": "how much the fits claim that they vary",
    "RMSE": "the typical error, from bias and sd together",
    "CRPS": "a score for the estimate with its standard error, where lower is better",
    "power": "how often the interval leaves out 0",
    "type I error": "how often the interval leaves out a true 0",
    "coefficient": "the exposure's own, where the estimate is on another scale",
    "AIC picks": "how often it fits best",
}


def render_study_report(record: Record, x: str | None = None) -> str:
    """Render `record` as a self-contained HTML document; `x` is the x axis of a sweep's plots."""
    spec, page = rebuild_spec(record.spec), tables.build_study_page(record)
    if isinstance(record, AnalysisRecord):
        sections = _build_analysis_sections(record)
    elif isinstance(record, SweepRecord):
        sections = _build_sweep_sections(record, page, x)
    else:
        sections = _build_power_sections(
            record, page, [_draw_model_graph(spec.dag, spec.lagged_edges)] if spec else []
        )
    paragraphs = [
        " ".join(part.split()) for part in record.spec.get("description", "").split("\n\n")
    ]
    return render_document(
        tables.Page(page.title, page.subtitle, paragraphs),
        [*sections, Section("How to repeat it", build_reproduction_blocks(record, spec))],
    )


def _build_analysis_sections(record: AnalysisRecord) -> list[Block]:
    dag, truth = dagitty.parse_dagitty(record.graph), record.truth
    method = (
        f"The model below made {record.replicates:,} data sets of {record.n:,} rows. "
        "Each candidate was fitted to every one, and compared with the truth."
    )
    result_tables = [tables.build_candidate_table(record, full=True)] if truth else []
    result_tables += [
        t
        for t in (tables.build_recovery_table(record), tables.build_selection_table(record))
        if t.rows
    ]
    messages = tables.describe_medians((*record.results, *record.recovery))
    messages += [note for note in record.notes if note != record.spec.get("description")]
    figures = (
        [_draw_figure(record, "estimates", "Sampling distributions")]
        if any(iterate_estimate_series(record))
        else []
    )
    cards = [
        Card(
            tables.get_status_symbol(candidate),
            candidate.name,
            candidate.verdict,
            [
                *_build_candidate_code(candidate, record.spec),
                *capitalize_messages(
                    list(tables.list_candidate_messages(candidate))
                    or _describe_passed_checks(candidate),
                    record.spec,
                ),
            ],
            _draw_candidate_graph(dag, record, candidate) if index < MAX_CARD_GRAPHS else None,
        )
        for index, candidate in enumerate(record.results)
    ]
    figures += [
        _draw_figure(record, kind, curves.TITLES[kind]) for kind in list_design_plots(record)
    ]
    sections: list[Block] = [
        Section(
            "The question",
            [
                *_build_question_blocks(truth, record.spec),
                *([truth.words] if truth else []),
                method,
            ],
        ),
        Section(
            "The model",
            [_draw_model_graph(dag, record.lagged), *build_equation_blocks(record.spec)],
        ),
        Section(
            "The estimates", [*figures, *result_tables, *_build_glossary(result_tables), *messages]
        ),
        Section("The candidates", [*_describe_omitted_graphs(dag, len(cards)), *cards]),
        Section("The advice", [Callout(record.advice)]),
    ]
    if any(series.measures.coverage is not None for series in iterate_estimate_series(record)):
        sections.append(
            Section(
                "The intervals", [_draw_figure(record, "coverage", "Intervals against the truth")]
            )
        )
    return sections


def _build_sweep_sections(record: SweepRecord, page: tables.Page, x: str | None) -> list[Block]:
    analyses, varied = [cell.analysis for cell in record.cells], [*record.cells[0].settings]
    first = analyses[0]
    dag = dagitty.parse_dagitty(first.graph)
    method = (
        f"The study was repeated for {len(analyses):,} settings of {format_list(varied)}, "
        f"with {first.replicates:,} data sets at each."
    )
    by_name: dict[str, list[CandidateResult]] = {}
    for analysis in analyses:
        for candidate in analysis.candidates:
            by_name.setdefault(candidate.name, []).append(candidate)
    cards = []
    for index, results in enumerate(by_name.values()):
        worst = max(results, key=lambda result: (result.faulty, len(result.faults)))
        counts = Counter(result.verdict for result in results)
        verdict = "; ".join(
            f"{word} in {count:,} of {len(results):,}" for word, count in counts.items()
        )
        # Graph flags hold in every cell, whereas other flags quote one cell's numbers.
        messages = capitalize_messages(
            [flag.message for flag in worst.flags if flag.path], record.spec
        )
        image = _draw_candidate_graph(dag, first, worst, False) if index < MAX_CARD_GRAPHS else None
        cards.append(
            Card(
                tables.get_status_symbol(worst),
                worst.name,
                verdict,
                [*_build_candidate_code(worst, record.spec), *messages],
                image,
            )
        )
    drawable = any(any(iterate_estimate_series(analysis)) for analysis in analyses)
    figures = [
        _draw_figure(record, kind, kind.title(), x=x)
        for kind in ("estimates", "coverage", "power")
        if drawable
    ]
    model = [
        _draw_model_graph(dag, first.lagged, False),
        *build_equation_blocks(record.spec, varied),
    ]
    return [
        Section("The question", [*_build_question_blocks(first.truth, record.spec), method]),
        Section("The model", model),
        Section("The answer", figures),
        Section("The candidates", [*_describe_omitted_graphs(dag, len(cards)), *cards]),
        Section("Every setting", page.blocks),
    ]


def _build_power_sections(
    record: PowerRecord, page: tables.Page, graph: Sequence[Block]
) -> list[Block]:
    question = (
        f"What {'value of ' + record.unit if record.over else 'number of rows'} gives "
        f"{tables.describe_power_target(record)}, for {_describe_effect(record.truth)}?"
    )
    result_blocks = [block for block in page.blocks if block != record.truth.words]
    formulas = tables.Table(
        ["candidate", "formula"], [[c.name, c.formula] for c in record.candidates]
    )
    return [
        Section("The question", [Callout(question), record.truth.words]),
        Section("The model", [*graph, *build_equation_blocks(record.spec)]),
        Section(
            "The answer", [_draw_figure(record, "power", "Power by size"), *result_blocks, formulas]
        ),
    ]


def _describe_effect(truth: TruthRecord) -> str:
    later = f", {truth.horizon} step{'s' * (truth.horizon > 1)} later" * (truth.horizon > 0)
    total = "total " if truth.effect == "total" and truth.name in ("", "ATE") else ""
    return f"the {total}{describe_quantity('', truth)}{later}"


def _build_question_blocks(truth: TruthRecord | None, spec: Mapping[str, Any]) -> Iterator[Block]:
    terms = spec.get("recover", {})
    targets = [_describe_effect(truth)] if truth else []
    targets += [f"the true value{'s' * (len(terms) > 1)} of {format_list(terms)}"] if terms else []
    yield Callout(f"Which analysis recovers {', and '.join(targets)}?")


def _draw_figure(record: Record, kind: str, title: str, **options: Any) -> Image:
    return Image.from_figure(plot_study(record, kind, title=title, **options), _CAPTIONS[title])


def _build_glossary(result_tables: Sequence[tables.Table]) -> list[Block]:
    titles = {title for table in result_tables for title in table.titles}
    parts = [f"{title}: {meaning}" for title, meaning in _GLOSSARY.items() if title in titles]
    return [Aside("; ".join(parts) + ".")] if parts else []


def _get_candidate_keys(candidate: CandidateResult, spec: Mapping[str, Any]) -> Mapping[str, Any]:
    if isinstance(candidate, Suggestion):
        return candidate.candidate
    entry = spec.get("candidates", {}).get(candidate.name)
    return entry if isinstance(entry, Mapping) else {}


def _build_candidate_code(candidate: CandidateResult, spec: Mapping[str, Any]) -> list[Block]:
    """Return the formula and options as a code block, unless they equal the candidate's name."""
    lines = format_candidate_options(_get_candidate_keys(candidate, spec))
    text = "\n".join([candidate.formula, *lines])
    return [] if text == candidate.name else [Code(text)]


def _describe_passed_checks(candidate: CandidateResult) -> list[str]:
    graph = ["the graph allows it"] if candidate.valid else []
    seen = ["its estimates show no bias"] if candidate.biased is False else []
    return [f"{', and '.join(graph + seen)}."] if graph or seen else []


def _draw_model_graph(
    dag: Dag, lagged: Sequence[tuple[str, str, int]], coefficients: bool = True
) -> Block:
    if len(dag.nodes) > _MAX_GRAPH_NODES or len(dag.edges) > 4 * _MAX_GRAPH_NODES:
        return f"The graph, of {len(dag.nodes):,} nodes, is too large for this page."
    coefficients &= len(dag.edges) <= MAX_LABELED_EDGES
    svg = draw_graph(dag, coefficients=dag.beta if coefficients else None, lagged=lagged)
    return Image(svg, "The causal graph of the equations below")


def _draw_candidate_graph(
    dag: Dag, record: AnalysisRecord, candidate: CandidateResult, coefficients: bool = True
) -> Image:
    truth, adjusted = record.truth, candidate.adjusted
    if truth is None and candidate.family:  # with no question, mark the formula's covariates
        covariates = collect_names(parse_expression(candidate.formula.partition("~")[2]))
        adjusted = tuple(name for name in covariates if name in dag)
    return draw_card_graph(
        dag,
        adjusted,
        candidate.flags,
        record.lagged,
        truth.horizon if truth else 0,
        effect="direct" if truth and truth.effect == "direct" else "total",
        keys=_get_candidate_keys(candidate, record.spec),
        coefficients=coefficients,
    )


def _describe_omitted_graphs(dag: Dag, candidates: int) -> Iterator[str]:
    if len(dag.nodes) > MAX_FULL_GRAPH_NODES:
        yield "The graph is large, so each drawing keeps to the biasing paths and a few covariates."
    if candidates > MAX_CARD_GRAPHS:
        yield f"Graphs are drawn for the first {MAX_CARD_GRAPHS} candidates."
