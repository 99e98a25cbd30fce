"""The outline: everything that the page shows of a spec before any study has run."""

from dataclasses import asdict
from itertools import islice

from truedag.api.model import Model
from truedag.explore import requests as limits
from truedag.explore.diagrams import build_spec_diagram, find_selected_nodes, get_equation_text
from truedag.explore.editing.document import is_empty_graph
from truedag.explore.editing.equations import NODE_TYPES, find_coefficient, infer_node_type
from truedag.explore.loading import find_unquoted_names, load_within_limits
from truedag.explore.serializers import JsonObject, serialize_diagram, serialize_layout
from truedag.explore.session import extract_saved_adjustment, override_keys
from truedag.explore.sliders import MAX_SLIDERS, generate_sliders
from truedag.render.graph.diagram import ADJUSTED, EXPOSURE, OUTCOME, Diagram
from truedag.spec.model import Spec

_PREVIEW_REPLICATES = {True: 100, False: 40}  # by whether every candidate is a bare formula
_NATURAL_EFFECTS = ("natural_direct", "natural_indirect")
_QUESTION_KEYS = ("exposures", "outcome", "effect")
_EMPTY_OUTLINE: JsonObject = {
    "title": "",
    "lesson": "",
    "format": "toml",
    "n": 500,
    "maxRows": limits.MAX_ROWS,
    "previewReplicates": 0,
    "params": {},
    "sliders": [],
    "nodes": [],
    "details": [],
    "question": None,
    "effects": ["total", "direct"],
    "runs": False,
    "adjusted": [],
    "layout": {"boxes": {}, "curves": {}, "bounds": [0, -200, 300, 0]},
    "diagram": serialize_diagram(Diagram((), (), (), "")),
    "notes": [],
    "nodeTypes": list(NODE_TYPES),
    "styles": {style.legend_label: asdict(style) for style in (EXPOSURE, OUTCOME, ADJUSTED)},
}


def build_outline(text: str) -> JsonObject:
    """Describe a spec's title, controls, nodes and unmarked graph. It may have no nodes yet."""
    if is_empty_graph(text):
        return _EMPTY_OUTLINE
    model = load_within_limits(text)
    spec, question = model.spec, model.spec.question
    n = min(spec.n, limits.MAX_ROWS)
    resized = model if n == spec.n else Model.from_spec(override_keys(spec, {"n": n}))
    sliders = list(islice(generate_sliders(resized), MAX_SLIDERS + 1))
    notes = {
        f"The page takes at most {n:,} of the spec's {spec.n:,} rows.": n < spec.n,
        f"Only the first {MAX_SLIDERS} params have sliders.": len(sliders) > MAX_SLIDERS,
    }
    for words in find_unquoted_names(text) if spec.source_graph else ():
        is_isolated = any(
            word in spec.dag
            and all(word not in edge for edge in spec.dag.edges + spec.dag.bidirected)
            for word in words[1].split()
        )
        notes[f'{words[1]} is read as several nodes. For one, write "{words[1]}".'] = is_isolated
    names = [name for name in spec.dag.nodes if name in spec.nodes]
    return _EMPTY_OUTLINE | {
        "title": spec.title,
        "lesson": "" if spec.source_graph else spec.description,
        "format": "dagitty" if spec.source_graph else "toml",
        "n": n,
        "previewReplicates": _PREVIEW_REPLICATES[
            all(isinstance(entry, str) for entry in spec.document.get("candidates", {}).values())
        ],
        "params": model.params,
        "sliders": [asdict(slider) for slider in sliders[:MAX_SLIDERS]],
        "nodes": names,
        "details": [_describe_node(spec, name) for name in names],
        "question": question and {key: getattr(question, key) for key in _QUESTION_KEYS},
        "effects": [
            "total",
            "direct",
            *(_NATURAL_EFFECTS if question and question.mediators else ()),
        ],
        "runs": bool(question or (spec.recover and spec.candidates)),
        "adjusted": extract_saved_adjustment(spec)[1],
        "layout": serialize_layout(spec),
        "diagram": serialize_diagram(build_spec_diagram(spec)),
        "notes": [note for note, applies in notes.items() if applies],
    }


def _describe_node(spec: Spec, name: str) -> JsonObject:
    """Describe a node and its incoming edges for the graph editor's form."""
    equation = get_equation_text(spec, name)
    coefficients = {
        parent: find_coefficient(equation, parent, spec.params)
        for parent in spec.dag.get_parents(name)
    }
    return {
        "name": name,
        "equation": equation,
        "type": infer_node_type(equation),
        "isLatent": name in spec.dag.latent,
        "isSelected": name in find_selected_nodes(spec),
        "parents": [
            {"name": parent, "coefficient": item and item.value, "param": item and item.param}
            for parent, item in coefficients.items()
        ],
    }
