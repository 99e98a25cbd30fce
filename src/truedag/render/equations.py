"""A spec's equations as blocks of a document."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from truedag.render.document import Block, Definitions


def build_equation_blocks(spec: Mapping[str, Any], varied: Collection[str] = ()) -> list[Block]:
    """Describe the nodes, params and groups of the document `spec`; `varied` names swept params."""
    interventions = spec.get("do", {})
    rows = []
    for name, entry in spec["nodes"].items():
        node = entry if isinstance(entry, Mapping) else {"equation": entry}
        equation, annotations = node["equation"], list(_describe_node_options(node))
        if name in interventions:
            annotations.append(f"set from outside, in place of {equation}")
        rows.append((name, f"= {interventions.get(name, equation)}", "; ".join(annotations)))
    for name, value in spec.get("params", {}).items():
        rows.append((name, "", "varied") if name in varied else (name, f"= {value}", "param"))
    blocks: list[Block] = [Definitions(rows)]
    blocks += [_describe_group(name, keys) for name, keys in spec.get("groups", {}).items()]
    if spec.get("select"):
        blocks.append(f"Only the rows where this holds reach the data: {spec['select']}.")
    return blocks


def _describe_node_options(node: Mapping[str, Any]) -> Iterator[str]:
    templates = {
        "label": "“{}”",
        "latent": "unobserved",
        "per": "one for each {}",
        "measures": "an error-prone measurement of {}",
        "missing": "missing where {}",
    }
    return (template.format(node[key]) for key, template in templates.items() if node.get(key))


def _describe_group(name: str, keys: Mapping[str, Any]) -> str:
    templates = {
        "size": "of size {}",
        "count": "{} in number",
        "within": "within each {}",
        "series": "each its own time series",
    }
    parts = (template.format(keys[key]) for key, template in templates.items() if keys.get(key))
    return f"Rows come in groups called {name}, {', '.join(parts)}."
