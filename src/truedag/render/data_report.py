"""The report of a fit to real data."""

import shlex
from pathlib import PurePath

from truedag.empirical.records import FitRecord
from truedag.graph import dagitty
from truedag.render import data_tables
from truedag.render.document import Block, Callout, Card, Code, Image, Section, render_document
from truedag.render.plots import curves
from truedag.render.plots.candidate_fits import get_curves, plot_candidate_fits
from truedag.render.report_blocks import (
    MAX_CARD_GRAPHS,
    build_function_model_blocks,
    capitalize_messages,
    draw_card_graph,
)
from truedag.render.tables import Page
from truedag.spec.model import Spec
from truedag.spec.serialization import serialize_spec

_CAPTIONS = {
    "intervals": "The truth is unknown. Blue is for a candidate that the graph allows, and "
    "vermilion for one with a fault. A narrow interval is no sign of a right one.",
    "coefficients": "Colours are the verdicts, as above. The covariates' coefficients need not be "
    "their effects.",
    **{kind.value: caption for kind, caption in curves.CAPTIONS.items()},
    "traces": "ESS is the number of independent draws that the chains are worth.",
}


def render_data_report(record: FitRecord, spec: Spec) -> str:
    """Render the fit `record` of the model `spec` as a self-contained HTML document."""

    def draw_figure(kind: str, title: str) -> Image:
        return Image.from_figure(plot_candidate_fits(record, kind, title=title), _CAPTIONS[kind])

    estimand, dag = record.estimand, spec.dag
    sections: list[Block] = []
    estimate_blocks: list[Block] = [
        data_tables.build_fit_table(record),
        *data_tables.list_data_notes(record),
        *data_tables.describe_sensitivity(record),
    ]
    if estimand:
        dag = dag.replace(exposure=estimand.exposures, outcome=[estimand.outcome])
        sections.append(Section("The question", [Callout(estimand.words)]))
        estimate_blocks.insert(0, draw_figure("intervals", "Estimates"))
    cards = [
        Card(
            data_tables.get_fit_symbol(candidate),
            candidate.name,
            data_tables.format_fit_verdict(candidate),
            [
                Code(candidate.formula),
                *capitalize_messages(data_tables.list_fit_messages(candidate), record.spec),
            ],
            draw_card_graph(
                dag,
                candidate.adjusted,
                candidate.flags,
                spec.lagged_edges,
                estimand.horizon,
                effect=estimand.effect,
                keys=record.spec.get("candidates", {}).get(candidate.name, ""),
            )
            if estimand and i < MAX_CARD_GRAPHS
            else None,
        )
        for i, candidate in enumerate(record.candidates)
    ]
    sections += [Section("The estimates", estimate_blocks), Section("The candidates", cards)]
    if kinds := curves.list_curve_kinds(get_curves(record)):
        figures = [draw_figure(kind.value, curves.TITLES[kind]) for kind in kinds]
        sections.append(Section("The designs", figures))
    if record.advice:
        sections.append(Section("The advice", [Callout(record.advice)]))
    if any(term.estimate is not None for c in record.candidates for term in c.terms):
        tables = [
            *data_tables.build_term_tables(record),
            *data_tables.build_selection_tables(record),
        ]
        sections.append(
            Section("The coefficients", [draw_figure("coefficients", "By term"), *tables])
        )
    if any(candidate.draws for candidate in record.candidates):
        sections.append(Section("The chains", [draw_figure("traces", "Traces")]))
    sections.append(Section("How to repeat it", _build_reproduction_blocks(record, spec)))
    return render_document(
        Page(record.title or "Fit", data_tables.describe_data_size(record), []), sections
    )


def _build_reproduction_blocks(record: FitRecord, spec: Spec) -> list[Block]:
    """Return the steps to repeat the fit, without the data file's directory, for privacy."""
    file = PurePath(record.data).name
    keys = {"seed": record.seed, **record.read_options}
    if spec.source_graph:  # as TOML, its placeholder equations would decide the families
        keys |= record.spec.get("question", {})
        keys |= {"candidates": record.spec["candidates"]} if not spec.propose else {}
    arguments = [repr(file) if file else "data", *(f"{k}={v!r}" for k, v in keys.items())]
    call = f"fit({', '.join(arguments)})"
    if spec.functions:
        return build_function_model_blocks(call)
    name, text = (
        ("study.dagitty", dagitty.format_dagitty(spec.source_graph))
        if spec.source_graph
        else ("study.toml", serialize_spec(spec))
    )
    command = f"truedag fit {name} {shlex.quote(file)} --seed {record.seed} --report report.html"
    return [
        f"Save this as {name}:",
        Code(text.strip()),
        "Then run:",
        *[Code(command)] * bool(file and not spec.source_graph and not record.read_options),
        Code(f'import truedag as td\ntd.load("{name}").{call}.report("report.html")'),
    ]
