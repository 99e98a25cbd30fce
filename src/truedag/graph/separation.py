"""d-separation in linear time, by a breadth-first search over (node, how it was entered).

A path is open when none of its non-colliders is conditioned on, and each of its colliders is an
ancestor of something that is.
"""

from collections import deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from truedag.graph.dag import Dag, normalize_names
from truedag.graph.paths import Path

type SearchState = tuple[str, bool]  # a node, and whether it was entered at an arrowhead
type SearchTree = dict[
    SearchState, tuple[SearchState, str] | None
]  # the state and the arrow before each

# The number of colliders with intersecting shortest segments that get a separate search.
_MAX_FALLBACK_SEARCHES = 8


@dataclass(frozen=True)
class OpenPathSearch:
    """A search that passes every non-collider but `blockers`, and only the `open_colliders`."""

    dag: Dag
    blockers: Collection[str]
    open_colliders: Collection[str]

    @classmethod
    def from_conditioning_set(cls, dag: Dag, given: Iterable[str]) -> OpenPathSearch:
        """Build the search for the paths that are open conditional on `given`."""
        conditioned = frozenset(normalize_names(given))
        return cls(dag, conditioned, dag.find_ancestors(conditioned))

    def build_tree(
        self, starts: Iterable[str], avoid: Iterable[str] = (), until: Collection[str] = ()
    ) -> SearchTree:
        """Return every reachable state in breadth-first order, stopping at a node of `until`."""
        dag, start_nodes = self.dag, frozenset(starts)
        excluded = start_nodes.union(avoid)
        tree: SearchTree = {(start, False): None for start in dag.sort_nodes(start_nodes)}
        queue = deque(tree)
        while queue:
            state = node, _ = queue.popleft()
            moves = []
            if node in start_nodes or node not in self.blockers:
                moves.append(("->", True, dag.get_children(node)))
            if node in start_nodes or self.can_exit_against_arrow(state):
                moves += [
                    ("<-", False, dag.get_parents(node)),
                    ("<->", True, dag.get_spouses(node)),
                ]
            for arrow, at_head, others in moves:
                for other in others:
                    if (step := (other, at_head)) not in tree and other not in excluded:
                        tree[step] = state, arrow
                        if other in until:
                            return tree
                        queue.append(step)
        return tree

    def can_exit_against_arrow(self, state: SearchState) -> bool:
        """Return whether the search may leave `state` by an edge that points into its node."""
        node, at_head = state
        return node in self.open_colliders if at_head else node not in self.blockers

    def find_reachable(self, starts: Iterable[str], avoid: Iterable[str] = ()) -> set[str]:
        """Return the nodes at the end of an open path from `starts`, including blockers."""
        return {node for node, _ in self.build_tree(starts, avoid)}

    def find_path(self, starts: Iterable[str], ends: Collection[str]) -> Path | None:
        """Return a shortest open path. It is simple, since removing a loop would leave it open."""
        tree = self.build_tree(starts, until=ends)
        last = next(reversed(tree), None)
        return _reconstruct_path(tree, last) if last and last[0] in ends else None

    def iterate_collider_paths(
        self, starts: Collection[str], end: str, colliders: Collection[str]
    ) -> Iterator[Path]:
        """Yield an open path through each of `colliders` that has one, shortest first.

        If every open path has such a collider, one is always found. Otherwise this is a
        disjoint-paths problem, and a path that is much longer than the shortest can be missed.
        """
        shortest = self.find_path(starts, {end}) if colliders else None
        if shortest is None:
            return
        if any(node in colliders for node in shortest.colliders):
            yield shortest
        forward_tree, backward_tree = (
            self.build_tree(starts, avoid=[end]),
            self.build_tree([end], avoid=starts),
        )
        fallback_count = 0
        for state in forward_tree:
            collider, at_head = state
            if not (at_head and collider in colliders and state in backward_tree):
                continue
            if len(self.dag.get_parents(collider)) + len(self.dag.get_spouses(collider)) < 2:
                continue
            start_segment, end_segment = (
                _reconstruct_path(forward_tree, state),
                _reconstruct_path(backward_tree, state),
            )
            if (path := start_segment + end_segment.reverse_direction()).is_simple:
                yield path
            elif (fallback_count := fallback_count + 1) <= _MAX_FALLBACK_SEARCHES:
                if extended := self._extend_path(start_segment, [end], starts):
                    yield extended
                elif extended := self._extend_path(end_segment, starts, [end]):
                    yield extended.reverse_direction()

    def _extend_path(self, segment: Path, ends: Iterable[str], avoid: Iterable[str]) -> Path | None:
        """Extend `segment`, which ends at a collider, to a simple path to one of `ends`."""
        tree = self.build_tree(ends, avoid=[*avoid, *segment.nodes[:-1]])
        if (state := (segment.nodes[-1], True)) not in tree:
            return None
        path = segment + _reconstruct_path(tree, state).reverse_direction()
        return path if path.is_simple else None


def find_open_path(
    dag: Dag, sources: Iterable[str], targets: Iterable[str], given: Iterable[str] = ()
) -> Path | None:
    """Return a shortest path from `sources` to `targets` that is open conditional on `given`."""
    return OpenPathSearch.from_conditioning_set(dag, given).find_path(
        normalize_names(sources), frozenset(normalize_names(targets))
    )


def is_d_separated(
    dag: Dag, sources: Iterable[str], targets: Iterable[str], given: Iterable[str] = ()
) -> bool:
    """Return whether `given` d-separates `sources` from `targets`."""
    return find_open_path(dag, sources, targets, given) is None


def _reconstruct_path(tree: SearchTree, state: SearchState) -> Path:
    nodes, arrows = [state[0]], []
    while step := tree[state]:
        state, arrow = step
        nodes.append(state[0])
        arrows.append(arrow)
    return Path(tuple(reversed(nodes)), tuple(reversed(arrows)))
