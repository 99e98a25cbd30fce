"""The path type, and functions that find or enumerate paths."""

from collections import deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from truedag.graph.dag import Dag, find_reachable

UNICODE_ARROWS = {"->": "→", "<-": "←", "<->": "↔"}
_REVERSED = {"->": "<-", "<-": "->", "<->": "<->"}


@dataclass(frozen=True)
class Path:
    """`arrows[i]`, one of "->", "<-" and "<->", joins `nodes[i]` to `nodes[i + 1]`."""

    nodes: tuple[str, ...]
    arrows: tuple[str, ...]

    def __str__(self) -> str:
        return self._join_nodes(self.arrows)

    def __add__(self, other: Path) -> Path:
        """Append `other`, which starts at the last node of this path."""
        return Path(self.nodes + other.nodes[1:], self.arrows + other.arrows)

    @property
    def unicode_text(self) -> str:
        """The path with Unicode arrows, such as ``x ← z → y``."""
        return self._join_nodes(UNICODE_ARROWS[arrow] for arrow in self.arrows)

    @property
    def colliders(self) -> tuple[str, ...]:
        """The inner nodes at which two arrowheads meet."""
        inner = zip(self.nodes[1:], self.arrows, self.arrows[1:], strict=False)
        return tuple(node for node, into, out in inner if into != "<-" and out != "->")

    @property
    def non_colliders(self) -> tuple[str, ...]:
        """The inner nodes at which conditioning blocks the path."""
        colliders = set(self.colliders)
        return tuple(node for node in self.nodes[1:-1] if node not in colliders)

    @property
    def is_causal(self) -> bool:
        """Whether every edge points towards the last node."""
        return all(arrow == "->" for arrow in self.arrows)

    @property
    def is_simple(self) -> bool:
        """Whether no node occurs twice."""
        return len(set(self.nodes)) == len(self.nodes)

    def reverse_direction(self) -> Path:
        """Return the same path from its last node to its first."""
        return Path(self.nodes[::-1], tuple(_REVERSED[arrow] for arrow in self.arrows[::-1]))

    def is_open(self, dag: Dag, given: Collection[str] = ()) -> bool:
        """Return whether the path d-connects its endpoints in `dag`, conditional on `given`."""
        is_blocked = any(node in given for node in self.non_colliders)
        return not is_blocked and dag.find_ancestors(given).issuperset(self.colliders)

    def _join_nodes(self, arrows: Iterable[str]) -> str:
        steps = (f" {arrow} {node}" for arrow, node in zip(arrows, self.nodes[1:], strict=True))
        return self.nodes[0] + "".join(steps)


@dataclass(frozen=True)
class ConditionedPath(Path):
    """A path, and whether it is `open` conditional on some set."""

    open: bool


def find_causal_nodes(dag: Dag, exposures: Collection[str], outcome: str) -> frozenset[str]:
    """Return the nodes after the first on proper causal paths: the mediators and the outcome."""
    return dag.find_descendants(exposures) & dag.find_ancestors([outcome], avoid=exposures)


def find_directed_path(
    dag: Dag, starts: Iterable[str], ends: Collection[str], avoid: Collection[str] = ()
) -> Path | None:
    """Return a shortest directed path from `starts` to `ends` that contains no node of `avoid`."""
    predecessors: dict[str, str | None] = dict.fromkeys(dag.sort_nodes(starts))
    queue = deque(predecessors)
    while queue:
        node = queue.popleft()
        if node in ends:
            nodes = [node]
            while (predecessor := predecessors[nodes[-1]]) is not None:
                nodes.append(predecessor)
            return Path(tuple(reversed(nodes)), ("->",) * (len(nodes) - 1))
        for child in dag.get_children(node):
            if child not in predecessors and child not in avoid:
                predecessors[child] = node
                queue.append(child)
    return None


def iterate_paths(
    dag: Dag, starts: Collection[str], end: str, directed: bool = False
) -> Iterator[Path]:
    """Yield each path to `end` that meets `starts` only once. There can be exponentially many."""

    def list_neighbors(node: str) -> list[str]:
        return [other for _, other in _list_incident_edges(dag, node)]

    stack = [Path((start,), ()) for start in reversed(dag.sort_nodes(starts))]
    while stack:
        path = stack.pop()
        last = path.nodes[-1]
        if last == end:
            yield path
            continue
        # Extending only to nodes that are still connected to `end` gives polynomial delay.
        used = {*starts, *path.nodes}
        connected = find_reachable([end], dag.get_parents if directed else list_neighbors, used)
        for arrow, node in reversed(_list_incident_edges(dag, last)):
            if node in connected and (arrow == "->" or not directed):
                stack.append(path + Path((last, node), (arrow,)))


def _list_incident_edges(dag: Dag, node: str) -> list[tuple[str, str]]:
    return [
        *(("->", child) for child in dag.get_children(node)),
        *(("<-", parent) for parent in dag.get_parents(node)),
        *(("<->", spouse) for spouse in dag.get_spouses(node)),
    ]
