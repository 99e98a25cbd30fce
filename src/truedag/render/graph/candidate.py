"""A candidate's graph: the nodes that it conditions on, and its biasing paths."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence

from truedag.flags import Flag
from truedag.graph.dag import Dag
from truedag.graph.paths import Path, find_causal_nodes
from truedag.language.syntax import quote_name
from truedag.render.graph import draw_graph
from truedag.render.graph.marking import format_lagged_name, mark_biasing_edges, parse_paths

type LaggedEdges = Sequence[tuple[str, str, int]]

MAX_FULL_GRAPH_NODES = 30  # a larger graph is reduced to the candidate's relevant nodes
MAX_LABELED_EDGES = 25  # with more, the labels would obscure the edges
_MAX_CONTEXT_NODES = 8
_MAX_PATH_NODES = 40


def draw_candidate(
    dag: Dag,
    adjusted: Collection[str] = (),
    flags: Sequence[Flag] = (),
    lagged: LaggedEdges = (),
    *,
    horizon: int = 0,
    effect: str = "total",
    weighted: Collection[str] = (),
    coefficients: bool = True,
) -> bytes:
    """Render a candidate's graph as SVG.

    Implied nodes on a flag's path, such as ``lag(x)`` or a missingness indicator, are added.

    Parameters
    ----------
    dag : Dag
        The model's graph, with its exposures and outcome marked.
    adjusted : collection of str
        The candidate's adjustment set.
    flags : sequence of Flag
        The candidate's faults.
    lagged : sequence of (str, str, int)
        The model's lagged edges.
    horizon : int
        The question's horizon, in time steps.
    effect : str
        The question's effect.
    weighted : collection of str
        The result of `marking.find_weighting_nodes`.
    coefficients : bool
        Whether to label the edges, if there are at most `MAX_LABELED_EDGES`.

    Returns
    -------
    bytes
    """
    flags = [flag for flag in flags if flag.path]
    paths = parse_paths(dag, (str(flag.path) for flag in flags))
    extended = _add_path_nodes(dag, dict(zip(flags, paths, strict=True)))
    extended = _add_lagged_nodes(extended, dag, adjusted, lagged, horizon)
    biasing = mark_biasing_edges(extended, paths, adjusted, effect, weighted)
    title = ""
    if len(dag.nodes) > MAX_FULL_GRAPH_NODES:
        on_paths = extended.sort_nodes({node for a, _, b in biasing.edges for node in (a, b)})
        if len(on_paths) > _MAX_PATH_NODES:
            on_paths = tuple(node for path in paths for node in path.nodes)
            title = "Not every biasing path is drawn. "
        core = dict.fromkeys([*extended.exposure, *extended.outcome, *on_paths])
        context = [*core, *extended.sort_nodes(extended.selected), *adjusted]
        nodes = [name for name in dict.fromkeys(context) if name in extended]
        extended = _extract_subgraph(extended, {*nodes[: max(len(core), _MAX_CONTEXT_NODES)]})
        title += f"{len(extended.nodes):,} of {len(dag.nodes):,} nodes are drawn."
    has_labels = coefficients and len(extended.edges) <= MAX_LABELED_EDGES
    return draw_graph(
        extended,
        adjusted=adjusted,
        weighted=weighted,
        biasing=biasing,
        coefficients=dag.beta if has_labels else None,
        lagged=[(a, b, lag) for a, b, lag in lagged if a in extended and b in extended],
        title=title,
    )


def _add_path_nodes(dag: Dag, paths: Mapping[Flag, Path]) -> Dag:
    edges, arcs = list(dag.edges), list(dag.bidirected)
    for path in paths.values():
        for a, arrow, b in zip(path.nodes, path.arrows, path.nodes[1:], strict=False):
            (arcs if arrow == "<->" else edges).append((b, a) if arrow == "<-" else (a, b))
    added = {name for path in paths.values() for name in path.nodes if name not in dag}
    derived = (rf"(lag|between)\({re.escape(quote_name(name))}[,)]" for name in dag.latent)
    latent_names = re.compile("|".join([r"(noise|shock)( \d+)? in ", *derived]))
    conditions = {
        name
        for name in added
        if re.fullmatch(r"\(.*|.* being observed|(censoring|entry) of .*", name)
    }
    selected = {*dag.selected, *conditions}
    for flag, path in paths.items():
        if flag.kind == "selection" and conditions.isdisjoint(path.nodes):
            selected |= {name for name in flag.nodes if name in dag}
    return dag.replace(
        edges=edges,
        bidirected=arcs,
        latent={*dag.latent, *filter(latent_names.match, added)},
        selected=selected,
    )


def _add_lagged_nodes(
    extended: Dag, dag: Dag, adjusted: Iterable[str], lagged: LaggedEdges, horizon: int
) -> Dag:
    """Add the lagged values that the candidate or the question references, with their edges."""
    exposures = [format_lagged_name(name, horizon) for name in dag.exposure]
    names = dict.fromkeys([*extended.nodes, *exposures, *(a for a in adjusted if a[:4] == "lag(")])
    lags = [re.fullmatch(r"lag\(.*?(?:, (\d+))?\)", name) for name in names if name not in dag]
    steps = {
        0,
        *(int(matches[1] or 1) for matches in lags if matches),
        *range(min(horizon, _MAX_CONTEXT_NODES)),
    }
    lagged_edges = [*((a, b, 0) for a, b in dag.edges), *lagged]
    edges = [
        (format_lagged_name(a, k + lag), format_lagged_name(b, k))
        for k in sorted(steps)
        for a, b, lag in lagged_edges
    ]
    if horizon:
        mediators = find_causal_nodes(Dag(names, edges), exposures, dag.outcome[0])
        names |= dict.fromkeys(sorted(mediators) if len(mediators) <= _MAX_CONTEXT_NODES else ())
    latent_names = {format_lagged_name(name, k) for name in dag.latent for k in steps}
    return extended.replace(
        nodes=names,
        edges=[*extended.edges, *((a, b) for a, b in edges if a in names and b in names)],
        exposure=exposures,
        latent=extended.latent | latent_names & names.keys(),
    )


def _extract_subgraph(dag: Dag, nodes: set[str]) -> Dag:
    return Dag(
        dag.sort_nodes(nodes),
        filter(nodes.issuperset, dag.edges),
        filter(nodes.issuperset, dag.bidirected),
        latent=dag.latent & nodes,
        exposure=dag.exposure,
        outcome=dag.outcome,
        selected=dag.selected & nodes,
        labels={name: text for name, text in dag.labels.items() if name in nodes},
    )
