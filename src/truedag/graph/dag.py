"""A directed acyclic graph, with bidirected edges and dagitty's node marks."""

import graphlib
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

from truedag.errors import TruedagError, suggest_closest_name

type Edge = tuple[str, str]
type Attributes = Mapping[str, str | None]  # None for a bare word, as in `x [pinned]`
type Adjacency = Mapping[str, tuple[str, ...]]

_MAX_DISPLAYED_CYCLE_LENGTH = 20


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Dag:
    """An immutable causal graph. Nodes keep their order; any that only an edge mentions come last.

    Attributes
    ----------
    nodes, edges
        The node names, and the directed edges as (parent, child).
    bidirected
        The edges that represent a latent common cause, each with its endpoints sorted.
    latent, exposure, outcome, adjusted, selected
        The nodes that have each of dagitty's marks.
    pos, labels
        The drawing position and the label, by node.
    beta, beta_bidirected
        The path coefficients, by edge.
    name, attributes, node_attributes, edge_attributes
        Uninterpreted values, preserved so that dagitty text is written back in full.

    Raises
    ------
    CycleError
        If the directed edges contain a cycle.
    """

    nodes: tuple[str, ...]
    edges: tuple[Edge, ...]
    bidirected: tuple[Edge, ...]
    latent: frozenset[str]
    exposure: tuple[str, ...]
    outcome: tuple[str, ...]
    adjusted: frozenset[str]
    selected: frozenset[str]
    pos: Mapping[str, tuple[float, float]]  # y grows downwards, as in dagitty
    labels: Mapping[str, str]
    beta: Mapping[Edge, float]
    beta_bidirected: Mapping[Edge, float]
    name: str
    attributes: Attributes
    node_attributes: Mapping[str, Attributes]
    edge_attributes: Mapping[tuple[str, str, str], Attributes]  # by (from, "->" or "<->", to)

    def __init__(
        self,
        nodes: Iterable[str] = (),
        edges: Iterable[Edge] = (),
        bidirected: Iterable[Edge] = (),
        latent: Iterable[str] = (),
        exposure: Iterable[str] = (),
        outcome: Iterable[str] = (),
        adjusted: Iterable[str] = (),
        selected: Iterable[str] = (),
        *,
        pos: Mapping[str, tuple[float, float]] = frozendict(),
        labels: Mapping[str, str] = frozendict(),
        beta: Mapping[Edge, float] = frozendict(),
        beta_bidirected: Mapping[Edge, float] = frozendict(),
        name: str = "",
        attributes: Attributes = frozendict(),
        node_attributes: Mapping[str, Attributes] = frozendict(),
        edge_attributes: Mapping[tuple[str, str, str], Attributes] = frozendict(),
    ) -> None:
        directed_edges = tuple(dict.fromkeys((a, b) for a, b in edges))
        bidirected_edges = tuple(dict.fromkeys(sort_endpoints(a, b) for a, b in bidirected))
        names = tuple(
            dict.fromkeys(
                [*nodes, *(end for edge in directed_edges + bidirected_edges for end in edge)]
            )
        )
        for a, b in bidirected_edges:
            if a == b:
                raise TruedagError(f"{a} <-> {a} is a self-loop", hint="Remove it.")
        self._index: Mapping[str, int]
        self._parents: Adjacency
        self._children: Adjacency
        self._spouses: Adjacency
        vars(self).update(
            nodes=names,
            edges=directed_edges,
            bidirected=bidirected_edges,
            latent=frozenset(normalize_names(latent)),
            exposure=normalize_names(exposure),
            outcome=normalize_names(outcome),
            adjusted=frozenset(normalize_names(adjusted)),
            selected=frozenset(normalize_names(selected)),
            pos=frozendict(pos),
            labels=frozendict(labels),
            beta=frozendict(beta),
            beta_bidirected=frozendict(
                {sort_endpoints(*pair): value for pair, value in beta_bidirected.items()}
            ),
            name=name,
            attributes=frozendict(attributes),
            node_attributes=frozendict(node_attributes),
            edge_attributes=frozendict(edge_attributes),
            _index={node: i for i, node in enumerate(names)},
            _parents=_build_adjacency(names, ((b, a) for a, b in directed_edges)),
            _children=_build_adjacency(names, directed_edges),
            _spouses=_build_adjacency(
                names, [*bidirected_edges, *((b, a) for a, b in bidirected_edges)]
            ),
        )
        self.require_nodes(
            [*self.latent, *self.exposure, *self.outcome, *self.adjusted, *self.selected]
        )
        try:
            graphlib.TopologicalSorter(self._parents).prepare()
        except graphlib.CycleError as error:
            raise CycleError.from_cycle(tuple(error.args[1])) from None

    def __contains__(self, node: object) -> bool:
        return node in self._index

    def __eq__(self, other: object) -> bool:
        """The order of the nodes counts, and that of the edges does not."""
        if not isinstance(other, Dag):
            return NotImplemented
        left, right = (
            dag._get_constructor_arguments()
            | {"edges": set(dag.edges), "bidirected": set(dag.bidirected)}
            for dag in (self, other)
        )
        return left == right

    def __hash__(self) -> int:
        return hash((self.nodes, len(self.edges)))

    def __repr__(self) -> str:
        return f"<Dag of {len(self.nodes)} nodes and {len(self.edges + self.bidirected)} edges>"

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(Dag, **self._get_constructor_arguments()), ()

    @property
    def observed(self) -> frozenset[str]:
        """The nodes that are not latent."""
        return frozenset(self.nodes) - self.latent

    def get_parents(self, node: str) -> tuple[str, ...]:
        """Return the nodes that have an edge into `node`."""
        return self._parents[node]

    def get_children(self, node: str) -> tuple[str, ...]:
        """Return the nodes that have an edge from `node`."""
        return self._children[node]

    def get_spouses(self, node: str) -> tuple[str, ...]:
        """Return the nodes that share a bidirected edge with `node`."""
        return self._spouses[node]

    def find_ancestors(self, nodes: Iterable[str], avoid: Collection[str] = ()) -> frozenset[str]:
        """Return `nodes` and their ancestors, along paths that contain no node of `avoid`."""
        return find_reachable(nodes, self.get_parents, avoid)

    def find_descendants(self, nodes: Iterable[str], avoid: Collection[str] = ()) -> frozenset[str]:
        """Return `nodes` and their descendants, along paths that contain no node of `avoid`."""
        return find_reachable(nodes, self.get_children, avoid)

    def sort_nodes(self, nodes: Iterable[str]) -> tuple[str, ...]:
        """Return `nodes` in the graph's order, so that no result depends on set iteration order."""
        return tuple(sorted(nodes, key=self._index.__getitem__))

    def require_nodes(self, nodes: Iterable[str]) -> tuple[str, ...]:
        """Return `nodes` without duplicates. Raise TruedagError if one is not in the graph."""
        names = normalize_names(nodes)
        for name in names:
            if name not in self._index:
                hint = suggest_closest_name(str(name), self.nodes)
                raise TruedagError(f"the graph has no node {name}", hint=hint)
        return names

    def replace(self, **changes: Any) -> Dag:
        """Return a new graph with the constructor arguments in `changes` replaced."""
        return Dag(**self._get_constructor_arguments() | changes)

    def drop_edges(self, edges: Iterable[Edge]) -> Dag:
        """Return the graph without the directed `edges`. This is much faster than `replace`."""
        dropped = set(edges)
        parents, children = dict(self._parents), dict(self._children)
        children |= {
            a: tuple(b for b in children[a] if (a, b) not in dropped) for a in dict(dropped)
        }
        heads = {b for _, b in dropped}
        parents |= {b: tuple(a for a in parents[b] if (a, b) not in dropped) for b in heads}
        remaining = tuple(edge for edge in self.edges if edge not in dropped)
        pruned = object.__new__(Dag)
        vars(pruned).update(vars(self), edges=remaining, _parents=parents, _children=children)
        return pruned

    def drop_outgoing_edges(self, nodes: Iterable[str]) -> Dag:
        """Return the graph without the edges out of `nodes`, which leaves their back-door paths."""
        return self.drop_edges((a, b) for a in nodes for b in self._children[a])

    def _get_constructor_arguments(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}


class CycleError(TruedagError):
    """The graph has a directed cycle. `cycle` starts and ends with the same node."""

    cycle: tuple[str, ...] = ()

    @classmethod
    def from_cycle(cls, cycle: tuple[str, ...]) -> CycleError:
        """Build the error for `cycle`, eliding the middle of a long one in the message."""
        max_length = _MAX_DISPLAYED_CYCLE_LENGTH
        displayed = (
            cycle if len(cycle) <= max_length else (*cycle[: max_length - 3], "…", *cycle[-2:])
        )
        error = cls(
            f"the graph has a cycle: {' -> '.join(displayed)}",
            hint="The graph must be acyclic. Remove one of these edges.",
        )
        error.cycle = cycle
        return error


def normalize_names(nodes: Iterable[str]) -> tuple[str, ...]:
    """Convert one name or an iterable of names to a tuple without duplicates."""
    with suppress(TypeError):
        names = (nodes,) if isinstance(nodes, str) else tuple(dict.fromkeys(nodes))
        if all(isinstance(name, str) for name in names):
            return names
    raise TruedagError(f"expected a name or a list of names, not {nodes!r}")


def sort_endpoints(a: str, b: str) -> Edge:
    """Return the canonical form of the bidirected edge between `a` and `b`."""
    return (a, b) if a <= b else (b, a)


def _build_adjacency(nodes: Iterable[str], pairs: Iterable[Edge]) -> Adjacency:
    adjacency: dict[str, list[str]] = {node: [] for node in nodes}
    for a, b in pairs:
        adjacency[a].append(b)
    return {node: tuple(others) for node, others in adjacency.items()}


def find_reachable(
    nodes: Iterable[str], get_neighbors: Callable[[str], Iterable[str]], avoid: Collection[str]
) -> frozenset[str]:
    """Return `nodes` and all that `get_neighbors` leads to without entering `avoid`."""
    stack = list(normalize_names(nodes))
    seen = set(stack)
    while stack:
        for other in get_neighbors(stack.pop()):
            if other not in seen and other not in avoid:
                seen.add(other)
                stack.append(other)
    return frozenset(seen)
