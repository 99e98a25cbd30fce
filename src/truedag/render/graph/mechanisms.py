"""The nodes that a spec only implies: missingness, censoring and delayed entry."""

from collections.abc import Collection, Iterable
from contextlib import suppress

from truedag.errors import TruedagError
from truedag.graph.biasing_edges import SignedEdge
from truedag.graph.dag import Dag
from truedag.graph.paths import Path
from truedag.identification.projection import add_selection_node
from truedag.language.syntax import collect_names
from truedag.messages.model_adjustment import summarize_model_adjustment
from truedag.render.graph.marking import mark_biasing_edges, parse_paths
from truedag.spec.model import Spec


def add_mechanism_nodes(spec: Spec, dag: Dag) -> Dag:
    """Add each mechanism that depends on a node, named as in flags, and competing events' edges."""
    edges = list(dag.edges)
    for name, node in spec.nodes.items():
        event_time = node.event_time
        competing = event_time.competing if event_time else None
        if competing and competing not in dag.find_descendants([name]):
            edges.append((competing, name))
        for label, condition in (
            (f"{name} being observed", node.missing),
            (f"censoring of {name}", event_time.censor if event_time else None),
            (f"entry of {name}", event_time.entry if event_time else None),
        ):
            causes = collect_names(condition) if condition else ()
            edges += ((cause, label) for cause in causes if cause in dag)
    return dag if len(edges) == len(dag.edges) else dag.replace(edges=edges)


def select_mechanism_nodes(spec: Spec, dag: Dag, paths: Iterable[Path]) -> Dag:
    """Mark the mechanisms on `paths` as selected: the analysis conditions on them."""
    nodes = {node for path in paths for node in path.nodes if node in dag and node not in spec.dag}
    return dag.replace(selected=dag.selected | nodes) if nodes else dag


def prepare_model_graph(
    spec: Spec, adjusted: Collection[str] | None
) -> tuple[Dag, frozenset[SignedEdge]]:
    """Return the graph to draw for a regression that adjusts for `adjusted`; None marks no path.

    Returns
    -------
    dag : Dag
        With the nodes for selection and the other mechanisms.
    edges : frozenset of (str, str, str)
        The edges of the biasing paths that the spec implies, such as those through censoring.
    """
    dag = add_mechanism_nodes(spec, add_selection_node(spec))
    if spec.question and adjusted is not None and not spec.source_graph:
        with suppress(TruedagError):  # a question that no adjustment set answers has no paths
            checked = summarize_model_adjustment(spec, adjusted).checked
            assert checked is not None
            paths = parse_paths(dag, [flag.path for flag in checked.flags if flag.path])
            dag = select_mechanism_nodes(spec, dag, paths)
            return dag, mark_biasing_edges(dag, paths, adjusted, spec.question.effect).edges
    return dag, frozenset()
