"""The styled graph, independent of the output format."""

import math
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from truedag.errors import escape_control_characters
from truedag.graph.biasing_edges import BiasingEdges
from truedag.graph.dag import Dag, Edge
from truedag.graph.declarations import parse_numbers
from truedag.graph.paths import find_causal_nodes
from truedag.render.graph.marking import format_lagged_name

type Point = tuple[float, float]
type Shape = Literal["rounded", "hexagon", "ringed", "ellipse", "box", "funnel"]

TEXT_COLOR = "#222222"
_GRAY = "#6B6B6B"
# From the Okabe-Ito palette, which all common kinds of colour vision tell apart.
_BLUE, _GREEN, _VERMILION, _PURPLE = "#0072B2", "#009E73", "#D55E00", "#CC79A7"
_MAX_LABEL_LENGTH = 300
_MAX_UNWRAPPED_LENGTH, _LINE_LENGTH, _MAX_WORD_LENGTH = 15, 14, 30
_NO_BIASING_EDGES = BiasingEdges()
INCOMPLETE_SEARCH_NOTE = "The search reached its limit: more edges may be on biasing paths."


@dataclass(frozen=True)
class NodeStyle:
    """A node's shape, colors and outline. An empty `legend_label` omits it from the legend."""

    legend_label: str
    shape: Shape
    stroke: str
    fill: str
    width: float = 1.8
    dashed: bool = False


@dataclass(frozen=True)
class EdgeStyle:
    """An edge's color, line and arrowheads. An empty `legend_label` omits it from the legend."""

    legend_label: str
    color: str
    width: float = 1.3
    line: Literal["solid", "dashed", "dotted"] = "solid"
    hollow: bool = False  # of the arrowhead, so that a bias shows in black and white too
    bidirected: bool = False


PLAIN = NodeStyle("", "rounded", _GRAY, "#FFFFFF", width=1.1)
EXPOSURE = NodeStyle("exposure", "hexagon", _GREEN, "#D6F0E8")
OUTCOME = NodeStyle("outcome", "ringed", _BLUE, "#D6E8F3", width=1.4)
ADJUSTED = NodeStyle("adjusted", "box", TEXT_COLOR, "#E4E4E4", width=2.2)
WEIGHTED = NodeStyle("used for weights", "rounded", TEXT_COLOR, "#FBF3C4", width=2.2)
SELECTED = NodeStyle("selected", "funnel", _PURPLE, "#F7E9F1")
LATENT = NodeStyle("unobserved", "ellipse", _GRAY, "#FFFFFF", width=1.3, dashed=True)

ARROW = EdgeStyle("", _GRAY)
CAUSAL = EdgeStyle("causal path", _BLUE, width=2.4)
BIASING = EdgeStyle("biasing path", _VERMILION, width=2.4, hollow=True)
BIDIRECTED = EdgeStyle("hidden common cause", _GRAY, line="dashed", bidirected=True)
LAGGED = EdgeStyle("lagged", _GRAY, width=1.6, line="dotted")


@dataclass(frozen=True)
class Node:
    """A styled node."""

    name: str
    label: str
    style: NodeStyle
    pos: Point | None = None  # in the user's units, with y downwards
    roles: tuple[str, ...] = ()  # the legend label of each style that applies


@dataclass(frozen=True)
class Arrow:
    """A styled edge."""

    tail: int  # an index into the diagram's nodes
    head: int
    style: EdgeStyle
    label: str = ""
    constrains_rank: bool = True  # whether a layout should put the head after the tail
    control_point: Point | None = None  # dagitty's control point, in the units of `pos`
    coefficient: float | None = None
    lag: int = 0


@dataclass(frozen=True)
class Diagram:
    """Styled nodes and edges, with the styles that the legend lists."""

    nodes: tuple[Node, ...]
    arrows: tuple[Arrow, ...]
    legend: tuple[NodeStyle | EdgeStyle, ...]
    title: str


def build_diagram(
    dag: Dag,
    *,
    adjusted: Collection[str] = (),
    weighted: Collection[str] = (),
    biasing: BiasingEdges = _NO_BIASING_EDGES,
    coefficients: Mapping[Edge, float] = frozendict(),
    lagged: Iterable[tuple[str, str, int]] = (),
    title: str = "",
    legend: bool = True,
) -> Diagram:
    """Assign a style to every node and edge of `dag`. The parameters are as in `draw_graph`."""
    nodes_by_style: dict[NodeStyle, Collection[str]] = {
        EXPOSURE: dag.exposure,
        OUTCOME: dag.outcome,
        SELECTED: dag.selected,
        WEIGHTED: weighted,
        ADJUSTED: adjusted,
        LATENT: dag.latent,
    }
    styles = {name: style for style, names in reversed(nodes_by_style.items()) for name in names}
    nodes = [
        Node(
            name,
            _wrap_label(_sanitize_label(dag.labels.get(name, name))),
            replace(styles.get(name, PLAIN), dashed=name in dag.latent),
            dag.pos.get(name),
            tuple(style.legend_label for style, names in nodes_by_style.items() if name in names),
        )
        for name in dag.nodes
    ]

    index = {name: i for i, name in enumerate(dag.nodes)}
    causal_nodes = {node for y in dag.outcome for node in find_causal_nodes(dag, dag.exposure, y)}

    def style_arrow(a: str, sign: str, b: str, value: float | None) -> Arrow:
        is_causal = b in causal_nodes and (a in causal_nodes or a in dag.exposure)
        style = BIDIRECTED if sign == "<->" else CAUSAL if is_causal else ARROW
        if (a, sign, b) in biasing.edges:
            style = replace(BIASING, line=style.line, bidirected=style.bidirected)
        point = parse_numbers(dag.edge_attributes.get((a, sign, b), {}).get("pos"), 2)
        label = "" if value is None else f"{value:.3g}"
        control_point = (point[0], point[1]) if point else None
        return Arrow(index[a], index[b], style, label, sign == "->", control_point, value)

    arrows = [style_arrow(a, "->", b, coefficients.get((a, b))) for a, b in dag.edges]
    arrows += [style_arrow(a, "<->", b, dag.beta_bidirected.get((a, b))) for a, b in dag.bidirected]
    lags: dict[Edge, set[int]] = {}
    for a, b, lag in lagged:
        dag.require_nodes([a, b])
        lags.setdefault((a, b), set()).add(lag)
    for (a, b), steps in lags.items():
        label = f"lag {', '.join(map(str, sorted(steps)))}"
        is_biasing = any((format_lagged_name(a, lag), "->", b) in biasing.edges for lag in steps)
        style = replace(BIASING, line=LAGGED.line) if is_biasing else LAGGED
        arrows.append(Arrow(index[a], index[b], style, label, False, lag=min(steps)))

    used_labels = {
        *(node.style.legend_label for node in nodes),
        *(arrow.style.legend_label for arrow in arrows),
        LATENT.legend_label if dag.latent else "",
        BIDIRECTED.legend_label if dag.bidirected else "",
        LAGGED.legend_label if lags else "",
    }
    all_styles: list[NodeStyle | EdgeStyle] = [*nodes_by_style, CAUSAL, BIASING, BIDIRECTED, LAGGED]
    legend_styles = tuple(key for key in all_styles if legend and key.legend_label in used_labels)
    title_lines = [_sanitize_label(title), "" if biasing.is_complete else INCOMPLETE_SEARCH_NOTE]
    return Diagram(tuple(nodes), tuple(arrows), legend_styles, "\n".join(filter(None, title_lines)))


def _sanitize_label(text: str) -> str:
    """Replace characters that are invalid in XML, and truncate to `_MAX_LABEL_LENGTH`."""
    text = re.sub("[\ufffe\uffff]", "\ufffd", escape_control_characters(text))
    return text if len(text) <= _MAX_LABEL_LENGTH else f"{text[: _MAX_LABEL_LENGTH - 1]}…"


def _wrap_label(text: str) -> str:
    """Break a long label after spaces, hyphens and underscores. Explicit line breaks are kept."""
    if len(text) <= _MAX_UNWRAPPED_LENGTH or "\n" in text:
        return text
    words = re.findall(rf"[^ _-]{{1,{_MAX_WORD_LENGTH}}}[_-]* *|[ _-]+", text)
    # A very long label gets longer lines, so that it stays wider than it is high.
    line_length = max(_LINE_LENGTH, 2 * math.sqrt(len(text)))
    lines = [""]
    for word in words:
        if lines[-1] and len(word) > 2 and len(lines[-1] + word.rstrip()) > line_length:
            lines.append("")
        lines[-1] += word
    return "\n".join(line.rstrip() for line in lines)
