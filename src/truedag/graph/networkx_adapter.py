"""Conversion to and from networkx, which is imported lazily."""

import math
from typing import Any

lazy import networkx as nx

from truedag.errors import Source, TruedagError
from truedag.graph.dag import Dag
from truedag.graph.declarations import MARKS, MAX_EDGES, MAX_NODES, is_true


def to_networkx(dag: Dag) -> nx.DiGraph[str]:
    """Convert `dag`. Each bidirected edge becomes a latent parent with the attribute `bidirected`.

    networkx's algorithms then give correct results, and `from_networkx` can restore the edge.
    """
    graph: nx.DiGraph[str] = nx.DiGraph(name=dag.name) if dag.name else nx.DiGraph()
    graph.add_nodes_from(dag.nodes)
    graph.add_edges_from(dag.edges)
    for mark in MARKS:
        nx.set_node_attributes(graph, dict.fromkeys(getattr(dag, mark), True), mark)
    nx.set_node_attributes(graph, dict(dag.pos), "pos")
    nx.set_node_attributes(graph, dict(dag.labels), "label")
    nx.set_edge_attributes(graph, dict(dag.beta), "beta")
    for pair in dag.bidirected:
        latent_parent = " <-> ".join(pair)
        while latent_parent in graph:
            latent_parent += "'"
        graph.add_node(
            latent_parent, latent=True, bidirected=True, beta=dag.beta_bidirected.get(pair)
        )
        graph.add_edges_from((latent_parent, end) for end in pair)
    return graph


def from_networkx(graph: nx.DiGraph[Any]) -> Dag:
    """Convert `graph`, reading the attributes that `to_networkx` writes.

    An edge with a true `bidirected` is a hidden common cause. As in DoWhy, a node is also latent
    if it has `observed="no"` or the label "Unobserved Confounders".
    """
    if not isinstance(graph, nx.DiGraph):
        raise TruedagError(f"expected a networkx DiGraph, not a {type(graph).__name__}")
    if len(set(map(str, graph))) < len(graph):
        raise TruedagError("two nodes have the same name as text", hint="Relabel one of them.")
    bidirected_nodes = {
        node: tuple(map(str, graph[node]))
        for node, data in graph.nodes(data=True)
        if data.get("bidirected") and len(graph[node]) == 2 and not graph.pred[node]
    }
    nodes = {
        str(node): data for node, data in graph.nodes(data=True) if node not in bidirected_nodes
    }
    edges = {
        (str(a), str(b)): data.get("beta")
        for a, b, data in graph.edges(data=True)
        if a not in bidirected_nodes and not is_true(data.get("bidirected"))
    }
    bidirected = {
        (a, b): graph.nodes[node].get("beta") for node, (a, b) in bidirected_nodes.items()
    }
    for a, b, data in graph.edges(data=True):
        if is_true(data.get("bidirected")):
            bidirected[str(a), str(b)] = data.get("beta")
    try:
        positions = {node: data["pos"] for node, data in nodes.items() if "pos" in data}
        pos = {node: (_require_finite(x), _require_finite(y)) for node, (x, y) in positions.items()}
        beta, beta_bidirected = (
            {edge: _require_finite(value) for edge, value in betas.items() if value is not None}
            for betas in (edges, bidirected)
        )
    except TypeError, ValueError:
        raise TruedagError("each pos must be two numbers, and each beta one number") from None
    marked: dict[str, Any] = {
        mark: [node for node, data in nodes.items() if is_true(data.get(mark))] for mark in MARKS
    }
    marked["latent"] += [
        node
        for node, data in nodes.items()
        if not is_true(data.get("observed", True)) or data.get("label") == "Unobserved Confounders"
    ]
    return Dag(
        nodes,
        edges,
        bidirected,
        **marked,
        pos=pos,
        labels={node: str(data["label"]) for node, data in nodes.items() if "label" in data},
        beta=beta,
        beta_bidirected=beta_bidirected,
        name=str(graph.name),
    )


def convert_file_graph(graph: nx.DiGraph[Any], location: str) -> Dag:
    """Apply `from_networkx` and the size limits to a graph that was read from `location`."""
    try:
        if not graph or len(graph) > MAX_NODES or graph.number_of_edges() > MAX_EDGES:
            limits = f"1 to {MAX_NODES:,} nodes, and at most {MAX_EDGES:,} edges"
            raise TruedagError(f"a graph must have {limits}")
        return from_networkx(graph)
    except TruedagError as error:
        message = ": ".join(filter(None, (location, error.message)))
        raise TruedagError(message, hint=error.hint) from None


def parse_gml(source: Source) -> Dag:
    """Parse a directed graph in GML. A node's name is its `label`, or else its `id`."""
    prefix = f"{source.location}: " if source.location else ""
    try:
        graph = nx.parse_gml(source.text, label="id")
    except (nx.NetworkXError, RecursionError, TypeError, ValueError, AttributeError) as error:
        raise TruedagError(f"{prefix}this is not valid GML: {error}") from None
    if not isinstance(graph, nx.DiGraph):
        hint = "Write directed 1 after graph [, if each edge goes from its source to its target."
        raise TruedagError(f"{prefix}this GML graph is undirected", hint=hint)
    names = {node: str(data.get("label", node)) for node, data in graph.nodes(data=True)}
    if len({*names.values()}) < len(names):
        raise TruedagError(f"{prefix}two nodes have the same label", hint="Relabel one of them.")
    dag = convert_file_graph(nx.relabel_nodes(graph, names), source.location)
    return dag.replace(labels={})


def _require_finite(value: Any) -> float:
    if not math.isfinite(number := float(value)):
        raise ValueError(value)
    return number
