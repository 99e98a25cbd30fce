"""Results as the JSON that the page displays. All text and number formatting is done here."""

import json
import re
from collections.abc import Iterator
from typing import Any

from truedag.errors import TruedagError, format_list
from truedag.explore.diagrams import build_candidate_diagram, compute_spec_layout
from truedag.explore.session import USER_CANDIDATE_NAME, Session
from truedag.flags import Status
from truedag.formatting import format_number, format_percent
from truedag.graph.paths import UNICODE_ARROWS
from truedag.render.graph.diagram import Diagram
from truedag.render.plots.bins import compute_histogram, compute_robust_range, is_flat
from truedag.render.plots.estimate_series import EstimateSeries, iterate_estimate_series
from truedag.render.tables import (
    FAULT_SYMBOL,
    SOUND_SYMBOL,
    UNKNOWN_SYMBOL,
    describe_study_size,
    get_status_symbol,
    list_candidate_messages,
)
from truedag.spec.model import Spec
from truedag.study.records import AnalysisRecord, CandidateResult, Suggestion

type JsonObject = dict[str, Any]

_TAIL_EXTENT = 1.0  # a histogram's extent beyond its central 80%, in multiples of that range
_CSS_CLASSES = {SOUND_SYMBOL: "sound", FAULT_SYMBOL: "faulty", UNKNOWN_SYMBOL: "unknown"}


def serialize_errors(error: TruedagError) -> JsonObject:
    """Serialize each individual error's text, with its line in the spec or None."""
    errors = [{"message": str(item), "line": item.span and item.span.line} for item in error.errors]
    return {"errors": errors}


def serialize_layout(spec: Spec) -> JsonObject:
    """Serialize the layout of the spec's graph, with its bounding box."""
    layout = compute_spec_layout(spec)
    return {
        "boxes": {index: vars(box) for index, box in layout.boxes.items()},
        "curves": {index: vars(curve) for index, curve in layout.curves.items()},
        "bounds": layout.compute_bounds(),
    }


def serialize_diagram(diagram: Diagram) -> JsonObject:
    """Serialize a diagram. This is several times faster than `dataclasses.asdict`."""
    return {
        "nodes": [vars(node) | {"style": vars(node.style)} for node in diagram.nodes],
        "arrows": [vars(arrow) | {"style": vars(arrow.style)} for arrow in diagram.arrows],
        "legend": list(map(vars, diagram.legend)),
        "caption": diagram.title,
    }


def serialize_analysis(session: Session, record: AnalysisRecord) -> JsonObject:
    """Serialize an analysis. Candidates are keyed by name; the user's has the key ``""``."""
    results = {result.name: result for result in record.results}
    rows = {"": results[session.user_candidate]} if session.user_candidate else {}
    rows |= {
        name: result
        for name, result in results.items()
        if name != session.user_candidate or not session.is_user_candidate_new
    }
    return {
        "size": describe_study_size(record),
        "n": record.n,
        "replicates": record.replicates,
        "nodes": [key for key in session.adjustable_terms if key in session.spec.dag],
        "extras": [key for key in session.adjustable_terms if key not in session.spec.dag],
        "layout": serialize_layout(session.spec),
        "candidates": [_serialize_candidate(key, result, session) for key, result in rows.items()],
        "panels": list(_serialize_panels(record, {key: row.name for key, row in rows.items()})),
        "trueCurves": list(map(vars, record.true_curves)),
        "refusals": [
            {"name": name, "message": f"{error.errors[0].message}."}
            for name, error in session.refusals.items()
        ],
        "notes": record.notes,
        "advice": record.advice,
    }


def _serialize_candidate(key: str, result: CandidateResult, session: Session) -> JsonObject:
    spec = session.spec
    if isinstance(result, Suggestion):
        entry = result.candidate
        options = (f"{name} = {json.dumps(entry[name])}" for name in entry if name != "formula")
        call_text = ", ".join([result.formula, *options])
    else:
        candidate = session.plan.candidates[result.name].candidate
        entry = spec.document.get("candidates", {}).get(result.name, result.formula)
        call_text = candidate.call_text
    sentences = list(list_candidate_messages(result))
    if result.kept:
        frequencies = (f"{item.variable} in {format_percent(item.share)}" for item in result.kept)
        sentences.append(f"it keeps {format_list(frequencies)} of the data sets.")
    if result.status is Status.SOUND:
        prefix = "the graph allows it, and " if result.valid else ""
        sentences.insert(0, f"{prefix}the estimates show no bias.")
    names = [*spec.variable_types, *spec.recover]
    return {
        "key": key,
        "name": key or USER_CANDIDATE_NAME,
        "call": call_text,
        "mark": get_status_symbol(result),
        "status": _CSS_CLASSES[get_status_symbol(result)],
        "verdict": result.verdict.replace("_", " "),
        "paths": [_format_arrows(flag.path) for flag in result.faults if flag.path],
        "findings": [_capitalize_sentence(_format_arrows(text), names) for text in sentences],
        "adjusted": result.adjusted if key else session.adjustment_set,
        "diagram": serialize_diagram(build_candidate_diagram(spec, entry, result)),
        "curves": list(map(vars, result.curves)),
    }


def _format_arrows(text: str) -> str:
    return re.sub("(?<= )(<->|->|<-)(?= )", lambda arrow: UNICODE_ARROWS[arrow[0]], text)


def _capitalize_sentence(sentence: str, names: list[str]) -> str:
    """Capitalize `sentence`, unless it starts with a case-sensitive name or term."""
    if not re.match("[a-z]+ ", sentence) or any(sentence.startswith(f"{name} ") for name in names):
        return sentence
    return sentence[0].upper() + sentence[1:]


def _serialize_panels(record: AnalysisRecord, names: dict[str, str]) -> Iterator[JsonObject]:
    """Yield one panel for the question's effect and one for each term of ``[recover]``."""
    series_by_term: dict[str, dict[str, EstimateSeries]] = {}
    for series in iterate_estimate_series(record):
        series_by_term.setdefault(series.term, {})[series.candidate] = series
    for term, series_by_name in series_by_term.items():
        truth = next(iter(series_by_name.values())).truth
        spreads = filter(None, (series.measures.spread for series in series_by_name.values()))
        reference_value = max(abs(truth), min(spreads, default=0.0)) or None
        title = f"{term}: the true value is {format_number(truth, reference_value)}."
        yield {
            "term": term,
            "title": record.truth.words if record.truth and not term else title,
            "truth": truth,
            "rows": [
                {"key": key, **_serialize_series(record, series_by_name[name], reference_value)}
                for key, name in names.items()
                if name in series_by_name
            ],
        }


def _serialize_series(
    record: AnalysisRecord, series: EstimateSeries, reference_value: float | None
) -> JsonObject:
    measures, draws = series.measures, record.draws.get((series.candidate, series.term))
    histogram = None
    if draws and (estimates := draws.successful.estimate).size:
        low, high = compute_robust_range(estimates, _TAIL_EXTENT)
        # Estimates that differ only by rounding error form a single bin of zero width.
        counts, edges = ([estimates.size], [low, low])
        if not is_flat(low, high):
            counts, edges = (array.tolist() for array in compute_histogram(estimates, low, high))
        histogram = {"counts": counts, "low": edges[0], "high": edges[-1]}
    return {
        "mark": series.symbol,
        "status": _CSS_CLASSES[series.symbol],
        "verdict": series.verdict.replace("_", " "),
        "estimate": format_number(measures.estimate, reference_value),
        "isMedian": bool(measures.unstable),
        "bias": format_number(measures.bias, reference_value, sign=True),
        "power": format_percent(measures.power),
        "sd": format_number(measures.spread or None),
        "coverage": format_percent(measures.coverage),
        "histogram": histogram,
    }
