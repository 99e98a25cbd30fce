"""A diagram as TikZ source for a LaTeX document."""

import math
from collections.abc import Iterator

from truedag.render.graph import legend
from truedag.render.graph.diagram import Arrow, Diagram, EdgeStyle, NodeStyle, Point, Shape
from truedag.render.graph.geometry import Curve, Layout

_PREAMBLE = (
    r"% Needs \usepackage{tikz} and \usetikzlibrary{arrows.meta,shapes.geometric,shapes.symbols}"
)
_SHAPES: dict[Shape, str] = {
    "rounded": "rectangle, rounded corners",
    "box": "rectangle",
    "hexagon": "signal, signal to=east and west",
    "ellipse": "ellipse",
    "ringed": "ellipse, double",
    "funnel": "trapezium, trapezium angle=110",
}
_ESCAPES = str.maketrans(
    {sign: f"\\{sign}" for sign in "#$%&_{}"}
    | {
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        '"': r"\symbol{34}",
        "\n": r"\\{}",
    }
)
_SCALE = 0.75  # LaTeX sets the names smaller than Graphviz measured them


def render_tikz(diagram: Diagram, layout: Layout) -> str:
    """Render the diagram as a ``tikzpicture`` environment with the positions in `layout`."""
    body = []
    for i, node in enumerate(diagram.nodes):
        position, text = _format_point(layout.boxes[i].center), node.label.translate(_ESCAPES)
        options = f"{_format_node_style(node.style)}, minimum size=20pt"
        body.append(rf"\node[{options}] (n{i}) at {position} {{{text}}};")
    for i, arrow in enumerate(diagram.arrows):
        body += _format_arrow(arrow, layout.curves.get(i))
    for entry in legend.position_entries(diagram, layout):
        body += _format_legend_entry(entry)
    if diagram.title:
        left, _, right, top = layout.compute_bounds()
        position = _format_point(((left + right) / 2, top + 24))
        body.append(rf"\node[font=\large] at {position} {{{diagram.title.translate(_ESCAPES)}}};")
    begin = rf"\begin{{tikzpicture}}[x={_SCALE}pt, y={_SCALE}pt, align=center]"
    return "\n".join([_PREAMBLE, begin, *(f"  {line}" for line in body), r"\end{tikzpicture}", ""])


def _format_arrow(arrow: Arrow, curve: Curve | None) -> Iterator[str]:
    route = "--"
    if curve and not _is_straight(curve):
        # The ends are the nodes' own names, so that TikZ meets the shapes as it has sized them.
        inner = list(map(_format_point, curve.points[1:-1]))
        steps = [inner[i : i + 3] for i in range(0, len(inner), 3)]
        route = " ".join(" ".join([f".. controls {a} and {b} ..", *to]) for a, b, *to in steps)
    yield rf"\draw[{_format_edge_style(arrow.style)}] (n{arrow.tail}) {route} (n{arrow.head});"
    if curve and curve.label_position:
        text = arrow.label.translate(_ESCAPES)
        yield rf"\node[font=\footnotesize] at {_format_point(curve.label_position)} {{{text}}};"


def _format_legend_entry(entry: legend.LegendEntry) -> Iterator[str]:
    (x, y), half = entry.sample_position, legend.SAMPLE_WIDTH / 2
    if isinstance(entry.style, NodeStyle):
        size = "inner sep=3pt, minimum width=14pt, minimum height=8pt"
        yield rf"\node[{_format_node_style(entry.style)}, {size}] at {_format_point((x, y))} {{}};"
    else:
        segment = f"{_format_point((x - half, y))} -- {_format_point((x + half, y))}"
        yield rf"\draw[{_format_edge_style(entry.style)}] {segment};"
    label = entry.style.legend_label
    yield rf"\node[font=\scriptsize] at {_format_point(entry.text_position)} {{{label}}};"


def _is_straight(curve: Curve) -> bool:
    start, *inner, end = curve.points
    length = math.dist(start, end)
    return all(math.dist(start, p) + math.dist(p, end) < length * 1.002 for p in inner)


def _format_node_style(style: NodeStyle) -> str:
    options = f"draw={_format_color(style.stroke)}, fill={_format_color(style.fill)}"
    options += f", {_format_line_width(style.width)}"
    return f"{_SHAPES[style.shape]}, {options}{', dashed' if style.dashed else ''}"


def _format_edge_style(style: EdgeStyle) -> str:
    tip = "{Latex[open]}" if style.hollow else "{Latex}"
    options = f"draw={_format_color(style.color)}, {_format_line_width(style.width)}, {style.line}"
    return f"{tip * style.bidirected}-{tip}, {options}"


def _format_color(code: str) -> str:
    red, green, blue = bytes.fromhex(code[1:])
    return f"{{rgb,255:red,{red};green,{green};blue,{blue}}}"


def _format_line_width(points: float) -> str:
    return f"line width={points / 2:.2f}pt"


def _format_point(point: Point) -> str:
    return f"({point[0]:.1f},{point[1]:.1f})"
