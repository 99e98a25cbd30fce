"""Enumeration of d-separating sets, with polynomial delay.

Among the ancestors of the nodes concerned, d-separation is separation in the moral graph. Vertex
sets are stored as the bits of an integer, so that a union of neighborhoods is one operation.
"""

from collections.abc import Collection, Iterable, Iterator

from truedag.graph.dag import Dag
from truedag.graph.separation import is_d_separated


def iterate_minimal_separators(
    dag: Dag,
    sources: Collection[str],
    target: str,
    allowed: frozenset[str],
    include: frozenset[str] = frozenset(),
) -> Iterator[frozenset[str]]:
    """Yield each separator that consists of `include` and a minimal subset of `allowed`.

    The one nearest to `sources` comes first. Each other one derives from an earlier one by moving
    a member to the sources' side. The members that are skipped are pinned, so none repeats.
    """
    moral = _MoralGraph(dag, dag.find_ancestors([*sources, target, *include]))
    start, goal = moral.encode_nodes(sources), moral.encode_nodes([target])
    usable = moral.encode_nodes(allowed - include) & ~(start | goal)
    moral.eliminate_vertices(
        moral.all_vertices & ~(usable | start | goal | moral.encode_nodes(include))
    )

    def iterate_successors(side: int, movable: int, pinned: int) -> Iterator[tuple[int, int, int]]:
        for member in _iterate_bits(movable):
            if not (removed := moral.find_neighborhood(member)) & goal:
                smaller = moral.find_component(goal, side & ~removed)
                border = moral.find_neighborhood(smaller) & usable & ~smaller
                if border & pinned == pinned:
                    yield smaller, border, pinned
            pinned |= member

    if moral.find_neighborhood(start) & goal:
        return
    side = moral.find_component(goal, usable & ~moral.find_neighborhood(start))
    stack = [iter([(side, moral.find_neighborhood(side) & usable & ~side, 0)])]
    while stack:
        if (state := next(stack[-1], None)) is None:
            stack.pop()
            continue
        side, border, pinned = state
        yield include.union(moral.decode_nodes(border))
        stack.append(iterate_successors(side, border & ~pinned, pinned))


def iterate_separators(
    dag: Dag,
    sources: Collection[str],
    target: str,
    allowed: frozenset[str],
    include: frozenset[str] = frozenset(),
) -> Iterator[frozenset[str]]:
    """Yield each separator that consists of `include` and a subset of `allowed`."""
    free = dag.sort_nodes(allowed - include - {*sources, target})
    stack = [(include, 0)]
    while stack:
        chosen, decided = stack.pop()
        # If any choice among the undecided nodes separates, then the ancestors among them do.
        ancestors = dag.find_ancestors([*sources, target, *chosen])
        if not is_d_separated(
            dag, sources, [target], chosen | ancestors.intersection(free[decided:])
        ):
            continue
        if decided == len(free):
            yield chosen
        else:
            stack += [(chosen | {free[decided]}, decided + 1), (chosen, decided + 1)]


class _MoralGraph:
    """An undirected graph that joins each node to its parents, and those to one another."""

    def __init__(self, dag: Dag, ancestral: frozenset[str]) -> None:
        self._nodes = dag.sort_nodes(ancestral)
        self._bit = {node: 1 << i for i, node in enumerate(self._nodes)}
        families = {node: self.encode_nodes([node, *dag.get_parents(node)]) for node in self._nodes}
        size = len(self._nodes)
        for a, b in dag.bidirected:
            if a in ancestral and b in ancestral:  # a vertex for the latent parent
                families[a] |= 1 << size
                families[b] |= 1 << size
                size += 1
        self.all_vertices = (1 << size) - 1
        self._neighbors = [0] * size
        for family in families.values():
            self._add_clique(family)

    def encode_nodes(self, nodes: Iterable[str]) -> int:
        return sum(self._bit.get(node, 0) for node in nodes)

    def decode_nodes(self, vertices: int) -> list[str]:
        return [self._nodes[vertex.bit_length() - 1] for vertex in _iterate_bits(vertices)]

    def find_neighborhood(self, vertices: int) -> int:
        """The vertices and their neighbours."""
        neighborhood = 0
        for vertex in _iterate_bits(vertices):
            neighborhood |= self._neighbors[vertex.bit_length() - 1]
        return neighborhood

    def find_component(self, start: int, within: int) -> int:
        component = frontier = start
        while frontier := self.find_neighborhood(frontier) & within & ~component:
            component |= frontier
        return component

    def eliminate_vertices(self, vertices: int) -> None:
        """Connect the neighbors of `vertices`, which no separator may contain."""
        while vertices:
            cluster = self.find_component(vertices & -vertices, vertices)
            self._add_clique(self.find_neighborhood(cluster) & ~cluster)
            vertices &= ~cluster

    def _add_clique(self, clique: int) -> None:
        for vertex in _iterate_bits(clique):
            self._neighbors[vertex.bit_length() - 1] |= clique


def _iterate_bits(bits: int) -> Iterator[int]:
    while bits:
        lowest = bits & -bits
        yield lowest
        bits ^= lowest
