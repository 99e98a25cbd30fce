"""Reading Graphviz's DOT language, as people and DoWhy write causal graphs in it."""

from typing import Any

import networkx as nx
import pygraphviz

from truedag.errors import Source, TruedagError
from truedag.graph.dag import Dag
from truedag.graph.declarations import MARKS, parse_numbers
from truedag.graph.networkx_adapter import convert_file_graph

LEGEND_SUBGRAPH = "cluster_legend"  # in our own drawings


def parse_dot(source: Source) -> Dag:
    """Parse a `digraph`.

    `dir=both` is a hidden common cause and `dir=back` a reversed edge. Invisible edges only
    steer the layout, and are ignored.

    Raises
    ------
    TruedagError
        If Graphviz rejects the text, or an edge is undirected or lagged.
    """
    prefix = f"{source.location}: " if source.location else ""
    try:
        dot = pygraphviz.AGraph(string=source.text)
    except pygraphviz.DotError:
        hint = "Graphviz prints the line of the syntax error on standard error."
        raise TruedagError(f"{prefix}this is not valid DOT", hint=hint) from None
    if legend := dot.get_subgraph(LEGEND_SUBGRAPH):
        dot.remove_nodes_from(legend.nodes())
    graph: nx.MultiDiGraph[str] = nx.MultiDiGraph()
    for node in dot.nodes():
        graph.add_node(str(node), **_read_node_attributes(node))
    for edge in dot.edges():
        tail, head = map(str, edge)
        direction = edge.attr.get("dir") or "forward"
        if "invis" in (edge.attr.get("style") or ""):
            continue
        if edge.attr.get("lag"):
            message = f"{prefix}the edge {tail} -> {head} is lagged, which a graph cannot represent"
            raise TruedagError(message, hint="Use the TOML spec.")
        if direction not in ("forward", "back", "both"):
            message = f"{prefix}the edge between {tail} and {head} has dir={direction}"
            raise TruedagError(
                message, hint="Direct it, or set dir=both for a hidden common cause."
            )
        endpoints = (head, tail) if direction == "back" else (tail, head)
        graph.add_edge(
            *endpoints, beta=edge.attr.get("beta") or None, bidirected=direction == "both"
        )
    return convert_file_graph(graph, source.location)


def _read_node_attributes(node: Any) -> dict[str, Any]:
    # `get` also finds the defaults of `node [...]`, which iteration omits.
    attributes = {key: node.attr.get(key) for key in (*MARKS, "observed", "label")}
    if attributes["label"] in (r"\N", str(node)):
        attributes["label"] = None
    if position := parse_numbers((node.attr.get("pos") or "").removesuffix("!"), 2):
        attributes["pos"] = position[0], -position[1]  # y grows upwards in DOT
    return {key: value for key, value in attributes.items() if value}
