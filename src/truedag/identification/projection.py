"""The projection of a model onto its own nodes, which preserves the verdict on each set."""

from itertools import combinations

from truedag.graph.dag import Dag
from truedag.identification.unrolled import UnrolledGraph
from truedag.language.syntax import Name, collect_names, format_expression
from truedag.spec.model import Spec


def add_selection_node(spec: Spec) -> Dag:
    """Return the graph of `spec` with its `select` condition as a selected node."""
    dag, condition = spec.dag, spec.select
    if spec.source_graph or condition is None or isinstance(condition, Name):
        return dag
    name = f"({condition.span.text if condition.span else format_expression(condition)})"
    edges = [(cause, name) for cause in collect_names(condition) if cause in dag]
    return dag.replace(edges=[*dag.edges, *edges], selected=[name]) if edges else dag


def project_graph(spec: Spec) -> Dag:
    """Return the latent projection (Verma and Pearl, 1990) of `spec` onto one time step.

    Two nodes with a common cause in the past are joined by a bidirected edge.
    """
    dag = add_selection_node(spec)
    if not spec.lagged_edges:
        return dag
    unrolled = UnrolledGraph(spec, spec.variable_types, 0)
    past = Dag(unrolled.terms, (edge for edge in unrolled.edges if edge[1] not in dag))
    past_ancestors = {name: set[str]() for name in spec.nodes}
    for parent, child in unrolled.edges:
        if child in past_ancestors and parent not in dag:
            past_ancestors[child] |= past.find_ancestors([parent])
    constant_edges = [
        (cause, name)
        for name in past_ancestors
        for cause in dag.sort_nodes(past_ancestors[name] & {*dag.nodes})
    ]
    hidden = {name: causes.difference(dag.nodes) for name, causes in past_ancestors.items()}
    bidirected = [(a, b) for a, b in combinations(hidden, 2) if not hidden[a].isdisjoint(hidden[b])]
    return dag.replace(edges=[*dag.edges, *constant_edges], bidirected=bidirected)
