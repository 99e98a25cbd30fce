"""The edges that lie on at least one open biasing path, found without listing the paths.

Let U be the ancestors of the conditioning set. An open path has colliders only in U, and U is
closed under ancestors. So an open path is a directed branch into an exposure and a directed branch
into the outcome, joined either at a common cause or by a path within U.

- The branches must be disjoint. They are searched together, as pairs of nodes in which the
  topologically later one moves to a parent (Perl and Shiloach's search for two disjoint paths).
- Within U, every path is open once the edges out of conditioned nodes are removed. The edges on
  simple paths between two nodes are then given by the biconnected components.

One case needs enumeration: whether an edge of an open causal path through U also lies on a
non-causal path.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from graphlib import TopologicalSorter
from itertools import islice, pairwise
from typing import NamedTuple

lazy import networkx as nx

from truedag.graph.dag import Dag, Edge
from truedag.graph.paths import iterate_paths

type SignedEdge = tuple[str, str, str]  # (tail, "->" or "<->", head)

MAX_SEARCH_STATES = 200_000
MAX_ENUMERATED_PATHS = 2_000


@dataclass(frozen=True)
class BiasingEdges:
    """The edges on open biasing paths.

    Attributes
    ----------
    edges : frozenset of (str, str, str)
        Each edge as (tail, ``"->"`` or ``"<->"``, head).
    is_complete : bool
        False if the search reached a limit, so that `edges` may omit some.
    """

    edges: frozenset[SignedEdge] = frozenset()
    is_complete: bool = True


class _BranchEnd(NamedTuple):
    node: str
    is_child: bool = False  # reached along an edge out of the exposure or the outcome


type _State = tuple[_BranchEnd, _BranchEnd]


def find_biasing_edges(
    dag: Dag, exposures: Iterable[str], outcome: str, given: Iterable[str], is_direct: bool = False
) -> BiasingEdges:
    """Find every edge of every proper path that is open and does not carry the effect.

    Parameters
    ----------
    dag : Dag
        The graph.
    exposures : iterable of str
        A path starts at one of these, and contains no other.
    outcome : str
        The node at which a path ends.
    given : iterable of str
        The conditioning set, including selection nodes.
    is_direct : bool
        If true, only an edge from an exposure to the outcome carries the effect. Otherwise every
        directed path does.

    Returns
    -------
    BiasingEdges
    """
    sources = frozenset(exposures)
    conditioned = frozenset(given) - sources - {outcome}
    structure = Dag(dag.nodes, dag.edges, dag.bidirected)  # coefficients do not key the cache
    return _find_biasing_edges(structure, sources, outcome, conditioned, is_direct)


@lru_cache(maxsize=256)
def _find_biasing_edges(
    dag: Dag, exposures: frozenset[str], outcome: str, given: frozenset[str], is_direct: bool
) -> BiasingEdges:
    signed: dict[Edge, SignedEdge] = {(a, b): (a, "->", b) for a, b in dag.edges}
    for index, (a, b) in enumerate(dag.bidirected):
        signed |= {(f"\n{index}", end): (a, "<->", b) for end in (a, b)}  # a hidden common cause
    ancestors = Dag(dag.nodes, signed).find_ancestors(given)
    usable_edges = [
        (a, b) for a, b in signed if a not in given and not (a in exposures and b == outcome)
    ]
    search = _Search(
        Dag(dag.nodes, usable_edges), exposures, outcome, ancestors - exposures - {outcome}
    )
    search.mark_edges(is_direct)
    return BiasingEdges(frozenset(map(signed.__getitem__, search.marked)), search.is_complete)


class _Search:
    """The search of the module's docstring; `region` is U, without the paths' endpoints."""

    def __init__(
        self, dag: Dag, exposures: Collection[str], outcome: str, region: frozenset[str]
    ) -> None:
        self.dag, self.exposures, self.outcome, self.region = dag, exposures, outcome, region
        order = TopologicalSorter(
            {node: dag.get_parents(node) for node in dag.nodes}
        ).static_order()
        self.ranks = {node: -1 if node in region else rank for rank, node in enumerate(order)}
        self.interior = Dag(dag.sort_nodes(region), filter(region.issuperset, dag.edges))
        self.marked: set[Edge] = set()
        self.is_complete = True

    def mark_edges(self, is_direct: bool) -> None:
        """Search forwards for the pairs of branches, then backwards from those that join."""
        outcome_end = _BranchEnd(self.outcome)
        states = [(_BranchEnd(exposure), outcome_end) for exposure in self.exposures]
        predecessors: dict[_State, list[tuple[_State, Edge]]] = {state: [] for state in states}
        joined: list[_State] = []
        entries: dict[_BranchEnd, list[_BranchEnd]] = {}
        for state in islice(states, MAX_SEARCH_STATES):
            left, right = state
            if left.node in self.region and right.node in self.region:
                entries.setdefault(left, []).append(right)
            elif left.node != right.node:
                for successor, edge in self._iterate_moves(left, right):
                    if successor not in predecessors:
                        states.append(successor)
                    predecessors.setdefault(successor, []).append((state, edge))
            elif is_direct or left.node not in self.exposures:
                joined.append(state)
        self.is_complete = len(states) <= MAX_SEARCH_STATES
        for left in sorted(entries, key=lambda end: end.is_child):
            joined += ((left, end) for end in self._join_branches(left, entries[left], is_direct))
        while joined:
            for state, edge in predecessors.pop(joined.pop(), ()):
                self.marked.add(edge)
                joined.append(state)

    def _iterate_moves(self, left: _BranchEnd, right: _BranchEnd) -> Iterator[tuple[_State, Edge]]:
        is_left = self.ranks[left.node] > self.ranks[right.node]
        node = left.node if is_left else right.node
        moves = [
            (_BranchEnd(parent), (parent, node))
            for parent in self.dag.get_parents(node)
            if parent not in self.exposures or parent == left.node
        ]
        if node in self.exposures or node == self.outcome:
            children = filter(self.region.__contains__, self.dag.get_children(node))
            moves += ((_BranchEnd(child, True), (node, child)) for child in children)
        return (((end, right) if is_left else (left, end), edge) for end, edge in moves)

    def _join_branches(
        self, left: _BranchEnd, ends: list[_BranchEnd], is_direct: bool
    ) -> list[_BranchEnd]:
        """Mark the paths within U from `left` to `ends`, and return the ends that have one."""
        causal_ends = []
        if left.is_child and not is_direct:
            descendants = self.interior.find_descendants([left.node])
            causal_ends = [end for end in ends if not end.is_child and end.node in descendants]
        others = [end for end in ends if end not in causal_ends]
        edges = self._find_connecting_edges(left.node, [end.node for end in others])
        self.marked |= edges
        connected = {left.node, *(node for edge in edges for node in edge)}
        return [
            *(end for end in others if end.node in connected),
            *(end for end in causal_ends if self._mark_noncausal_paths(left.node, end.node)),
        ]

    def _find_connecting_edges(self, start: str, ends: Collection[str]) -> set[Edge]:
        """Return the edges of U on simple paths, in either direction, from `start` to `ends`."""
        if not self.interior.edges or not ends:
            return set()
        # With a node that joins the ends to the start, such a path becomes part of a cycle.
        closing_edges = [(0, start), (0, 1), *((1, end) for end in ends)]
        graph = nx.Graph([*closing_edges, *self.interior.edges])
        block = next(nodes for nodes in nx.biconnected_components(graph) if {0, 1} <= nodes)
        return set(filter(block.issuperset, self.interior.edges))

    def _mark_noncausal_paths(self, start: str, end: str) -> bool:
        """Mark the paths within U that are not directed, and return whether there is one."""
        edges = self._find_connecting_edges(start, [end])
        subgraph = Dag([start, end], sorted(edges))
        causal_nodes = subgraph.find_descendants([start]) & subgraph.find_ancestors([end])
        noncausal_edges = {edge for edge in edges if not causal_nodes.issuperset(edge)}
        for count, path in enumerate(iterate_paths(subgraph, [start], end)):
            if noncausal_edges and edges <= self.marked | noncausal_edges:
                break
            if count == MAX_ENUMERATED_PATHS:
                self.is_complete = False
                break
            if not path.is_causal:
                steps = zip(pairwise(path.nodes), path.arrows, strict=True)
                noncausal_edges.update((a, b) if sign == "->" else (b, a) for (a, b), sign in steps)
        self.marked |= noncausal_edges
        return bool(noncausal_edges)
