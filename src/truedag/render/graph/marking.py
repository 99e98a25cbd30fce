"""Which edges and nodes a drawing marks. `draw`, the report and the page all use this module."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

from truedag.errors import TruedagError
from truedag.graph.biasing_edges import BiasingEdges, SignedEdge, find_biasing_edges
from truedag.graph.dag import Dag, normalize_names, sort_endpoints
from truedag.graph.paths import Path
from truedag.language.parser import parse_expression
from truedag.language.syntax import collect_names, quote_name

_ARROW_PATTERN = " (<->|->|<-) "


def parse_paths(dag: Dag, texts: Iterable[str]) -> list[Path]:
    """Parse paths in the format of `Flag.path`. They may include nodes that `dag` lacks."""
    # A name that contains an arrow must be tried first.
    ambiguous_names = [name for name in dag.nodes if re.search(_ARROW_PATTERN, name)]
    name = "|".join([*map(re.escape, sorted(ambiguous_names, key=len, reverse=True)), ".+?"])
    matches = (re.findall(f"({name})(?:{_ARROW_PATTERN}|$)", text) for text in texts)
    return [
        Path(tuple(node for node, _ in steps), tuple(arrow for _, arrow in steps[:-1]))
        for steps in matches
    ]


def mark_biasing_edges(
    dag: Dag,
    paths: Sequence[Path],
    adjusted: Collection[str],
    effect: str,
    weighted: Collection[str] = (),
) -> BiasingEdges:
    """Return the edges of the open `paths`, and those of every other open biasing path.

    A fault has one example path. The others are added only if such a path starts at an exposure: a
    back door does not bias an instrumental-variable estimate.

    Parameters
    ----------
    dag : Dag
        With its exposures, outcome and selected nodes marked.
    paths : sequence of Path
        The paths of a candidate's faults.
    adjusted : collection of str
        The candidate's adjustment set.
    effect : str
        The question's effect.
    weighted : collection of str
        Nodes used for weights. With several exposures, each has its own conditioning set, so only
        `paths` are marked.

    Returns
    -------
    BiasingEdges
    """
    edges: set[SignedEdge] = set()
    for path in paths:
        # The path through an adjusted mediator, or to an adjusted descendant, is not an open one.
        is_downstream = path.is_causal and path.nodes[0] in (*dag.exposure, *dag.outcome)
        if is_downstream and any(node in adjusted for node in path.nodes[1:]):
            continue
        for (a, b), sign in zip(pairwise(path.nodes), path.arrows, strict=True):
            tail, head = (
                (b, a) if sign == "<-" else sort_endpoints(a, b) if sign == "<->" else (a, b)
            )
            edges.add((tail, "->" if sign == "<-" else sign, head))
    if len(dag.outcome) != 1 or (weighted and len(dag.exposure) > 1):
        return BiasingEdges(frozenset(edges))
    outcome, given = dag.outcome[0], dag.selected.union(filter(dag.__contains__, adjusted))
    # A path from a selected node, such as censoring, must be closed given the exposures.
    mechanisms = {path.nodes[0] for path in paths if path.nodes[-1] == outcome} & dag.selected
    searches = [
        find_biasing_edges(dag, [node], outcome, given.union(dag.exposure)) for node in mechanisms
    ]
    if mechanisms or any(
        path.nodes[0] in dag.exposure or (path.is_causal and path.nodes[0] == outcome)
        for path in paths
    ):
        is_direct = effect in ("direct", "natural_direct", "controlled_direct")
        searches.append(find_biasing_edges(dag, dag.exposure, outcome, given, is_direct))
    return BiasingEdges(
        frozenset(edges.union(*(search.edges for search in searches))),
        all(search.is_complete for search in searches),
    )


def find_weighting_nodes(candidate: str | Mapping[str, Any], adjusted: Iterable[str]) -> set[str]:
    """Return the `adjusted` nodes that are in a candidate's propensity model but not its formula.

    Parameters
    ----------
    candidate : str or mapping
        The candidate's entry in the spec: a formula, or a table of keys.
    adjusted : iterable of str
        Its adjustment set.

    Returns
    -------
    set of str
    """
    if isinstance(candidate, Mapping) and candidate.get("propensity"):
        with suppress(TruedagError):
            formulas = normalize_names(candidate["propensity"])
            names = {name for text in formulas for name in collect_names(parse_expression(text))}
            names -= {*collect_names(parse_expression(candidate["formula"]))}
            return names.intersection(adjusted)
    return set()


def format_lagged_name(name: str, lag: int) -> str:
    """Return the name by which paths refer to a node's value `lag` steps earlier."""
    return f"lag({quote_name(name)}{f', {lag}' if lag > 1 else ''})" if lag else name
