"""A builder that collects the declarations of a graph file and validates their attributes."""

import difflib
import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import NamedTuple

from truedag.errors import ErrorCollector, Span, TruedagError
from truedag.graph.dag import CycleError, Dag, Edge, sort_endpoints

MAX_NODES = 20_000
MAX_EDGES = 200_000  # with repeats and attributes, since `{…} -> {…}` multiplies them
MAX_FOREIGN_ATTRIBUTES = 100  # distinct names

MARKS = ("exposure", "outcome", "latent", "adjusted", "selected")
_ALIASES = {
    **{mark: mark for mark in MARKS},
    **dict.fromkeys(["e", "source"], "exposure"),
    **dict.fromkeys(["o", "target"], "outcome"),
    **dict.fromkeys(["l", "u", "unobserved"], "latent"),
    "a": "adjusted",
    "s": "selected",
}
NODE_ATTRIBUTES = (*_ALIASES, "pos", "label", "eps", "observed")
_KNOWN_FOREIGN_ATTRIBUTES = ("xlabel",)  # not a misspelling, although similar
_FALSE_WORDS = ("no", "false", "0", "")

type TypedEdge = tuple[str, str, str]  # from, "->" or "<->", to


class Attribute(NamedTuple):
    """One `key=value` pair of a node or an edge, with its location. A bare key has no value."""

    key: str
    value: str | None
    span: Span


class DagBuilder:
    """Collects nodes, edges and attributes. `build_dag` raises all attribute errors together."""

    def __init__(self) -> None:
        self.name = ""
        self.attributes: dict[str, str | None] = {}
        self._nodes: dict[str, None] = {}
        self._edge_spans: dict[TypedEdge, Span] = {}
        self._marks: dict[str, set[str]] = {mark: set() for mark in MARKS}
        self._pos: dict[str, tuple[float, float]] = {}
        self._labels: dict[str, str] = {}
        self._beta: dict[str, dict[Edge, float]] = {"->": {}, "<->": {}}
        self._node_attributes: dict[str, dict[str, str | None]] = defaultdict(dict)
        self._edge_attributes: dict[TypedEdge, dict[str, str | None]] = defaultdict(dict)
        self._foreign: set[tuple[str, Collection[str]]] = set()
        self._item_count = 0
        self._errors = ErrorCollector()

    def __contains__(self, node: str) -> bool:
        return node in self._nodes

    def add_node(self, name: str, span: Span) -> None:
        """Declare the node `name`, which appears at `span`."""
        if not name.strip():
            raise TruedagError("a node needs a name", span)
        self._nodes[name] = None
        if len(self._nodes) > MAX_NODES:
            raise TruedagError(f"the graph is over the limit of {MAX_NODES:,} nodes", span)

    def add_edges(
        self, left: Sequence[str], arrow: str, right: Sequence[str], span: Span
    ) -> list[TypedEdge]:
        """Connect each node of `left` to each node of `right` by `arrow`, and return the edges."""
        self._count_items(len(left) * len(right), span)
        if arrow == "<-":
            left, arrow, right = right, "->", left
        edges = []
        for tail in left:
            for head in right:
                if tail == head:
                    raise TruedagError(
                        f"the graph has a cycle: {tail} {arrow} {head}",
                        span,
                        "Nothing can cause itself. For feedback, give each time its own node, "
                        "or use lag() in a spec.",
                    )
                a, b = (tail, head) if arrow == "->" else sort_endpoints(tail, head)
                self._edge_spans.setdefault((a, arrow, b), span)
                edges.append((a, arrow, b))
        return edges

    def set_node_attribute(self, nodes: Sequence[str], attribute: Attribute) -> None:
        """Validate `attribute` and set it on each of `nodes`."""
        key, value, span = attribute
        self._count_items(len(nodes), span)
        with self._errors.collect_errors():
            if key in _ALIASES:
                if value not in (None, "1", "true"):
                    raise TruedagError(f"{key} takes no value", span, f"Write [{key}], or omit it.")
                self._marks[_ALIASES[key]].update(nodes)
            elif key == "pos":
                self._pos.update(dict.fromkeys(nodes, _parse_position(attribute)))
            elif key == "label" and value is not None:
                self._labels.update(dict.fromkeys(nodes, value))
            else:
                if key == "eps":
                    if min(parse_numbers(value, 1), default=-1) < 0:
                        message = "eps is a variance, and must be a number of 0 or more"
                        raise TruedagError(message, span, "For example, [eps=0.5].")
                elif key != "observed":
                    self._register_foreign_attribute(attribute, (*_ALIASES, "pos", "label"))
                elif value is not None and not is_true(value):
                    self._marks["latent"].update(nodes)
                for node in nodes:
                    self._node_attributes[node][key] = value

    def set_edge_attribute(self, edges: Sequence[TypedEdge], attribute: Attribute) -> None:
        """Validate `attribute` and set it on each of `edges`."""
        key, value, span = attribute
        self._count_items(len(edges), span)
        with self._errors.collect_errors():
            if key == "beta":
                if not (beta := parse_numbers(value, 1)):
                    raise TruedagError("beta must be a number", span, "For example, [beta=0.5].")
                for a, arrow, b in edges:
                    self._beta[arrow][a, b] = beta[0]
                return
            if key == "dir" and value != "forward":
                message = "dir is DOT, but the rest of this text is dagitty"
                raise TruedagError(message, span, "Write the edge with ->, <- or <->.")
            if key in MARKS:
                hint = f"Mark the node in a statement of its own: name [{key}]."
                raise TruedagError(f"an edge cannot be marked {key}", span, hint)
            if key == "pos":
                _parse_position(attribute)
            else:
                self._register_foreign_attribute(attribute, ("beta", "pos"))
            for edge in edges:
                self._edge_attributes[edge][key] = value

    def build_dag(self) -> Dag:
        """Return the graph, or raise TruedagError for invalid attributes or a cycle."""
        self._errors.raise_errors()
        marked = {mark: [n for n in self._nodes if n in self._marks[mark]] for mark in MARKS}
        try:
            return Dag(
                self._nodes,
                [(a, b) for a, arrow, b in self._edge_spans if arrow == "->"],
                [(a, b) for a, arrow, b in self._edge_spans if arrow == "<->"],
                **marked,
                pos=self._pos,
                labels=self._labels,
                beta=self._beta["->"],
                beta_bidirected=self._beta["<->"],
                name=self.name,
                attributes=self.attributes,
                node_attributes=self._node_attributes,
                edge_attributes=self._edge_attributes,
            )
        except CycleError as error:
            spans = (self._edge_spans[a, "->", b] for a, b in pairwise(error.cycle))
            last_span = max(spans, key=lambda span: span.start)
            raise TruedagError(error.message, last_span, error.hint) from None

    def _register_foreign_attribute(self, attribute: Attribute, known: Collection[str]) -> None:
        """Accept another program's attribute, unless it resembles a `known` one."""
        key, _, span = attribute
        if (key, known) in self._foreign or key in _KNOWN_FOREIGN_ATTRIBUTES:
            return
        if matches := difflib.get_close_matches(key[:100].casefold(), known, n=1, cutoff=0.75):
            hint = "Give it a value." if matches == [key] else f"Did you mean {matches[0]}?"
            raise TruedagError(f"cannot read the attribute {key}", span, hint)
        self._foreign.add((key, known))
        if len(self._foreign) > MAX_FOREIGN_ATTRIBUTES:
            raise TruedagError(f"over the limit of {MAX_FOREIGN_ATTRIBUTES} attribute names", span)

    def _count_items(self, count: int, span: Span) -> None:
        self._item_count += max(count, 1)
        if self._item_count > MAX_EDGES:
            message = f"the graph is over the limit of {MAX_EDGES:,} edges and attributes"
            raise TruedagError(message, span)


def is_true(value: object) -> bool:
    """Return the truth value of an attribute, which files spell as "no", "false" or 0."""
    return bool(value) and str(value).strip().casefold() not in _FALSE_WORDS


def parse_numbers(text: str | None, count: int) -> tuple[float, ...]:
    """Parse exactly `count` comma-separated finite numbers. Return () for any other `text`."""
    try:
        values = tuple(map(float, (text or "").split(",")))
    except ValueError:
        return ()
    return values if len(values) == count and all(map(math.isfinite, values)) else ()


def _parse_position(attribute: Attribute) -> tuple[float, float]:
    if not (point := parse_numbers(attribute.value, 2)):
        raise TruedagError("pos must be two numbers", attribute.span, 'For example, pos="1,0.5".')
    return point[0], point[1]
