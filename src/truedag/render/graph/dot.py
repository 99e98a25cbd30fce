"""A diagram in Graphviz's DOT language."""

from typing import cast

import graphviz
from graphviz import quoting

from truedag.render.graph import legend
from truedag.render.graph.diagram import (
    ADJUSTED,
    CAUSAL,
    EXPOSURE,
    LATENT,
    OUTCOME,
    SELECTED,
    TEXT_COLOR,
    Diagram,
    EdgeStyle,
    NodeStyle,
    Point,
    Shape,
)
from truedag.render.graph.geometry import Curve, Layout

POINTS_PER_INCH = 72
_FONT = "Helvetica"
_SHAPES: dict[Shape, dict[str, str]] = {
    "rounded": {"shape": "box"},
    "box": {"shape": "box"},
    "hexagon": {"shape": "hexagon", "margin": "0,0.07"},
    "ellipse": {"shape": "ellipse", "margin": "0.06,0.04"},
    "ringed": {"shape": "ellipse", "margin": "0.06,0.04", "peripheries": "2"},
    "funnel": {"shape": "invtrapezium", "margin": "0.02,0.02"},
}
# Graphviz ignores these. They let an exported file be read back as the same graph.
_ROLE_ATTRIBUTES = {
    EXPOSURE.legend_label: ("exposure", "true"),
    OUTCOME.legend_label: ("outcome", "true"),
    ADJUSTED.legend_label: ("adjusted", "true"),
    SELECTED.legend_label: ("selected", "true"),
    LATENT.legend_label: ("observed", "no"),
}
_LEGEND_ATTRIBUTES = {"class": "legend", "fontsize": str(legend.FONT_SIZE)}


def build_digraph(diagram: Diagram, layout: Layout, unit: float = 1) -> graphviz.Digraph:
    """Build the DOT graph, with the positions in `layout` pinned in multiples of `unit` points."""
    graph = graphviz.Digraph(
        "dag",
        graph_attr={"rankdir": "LR", "nodesep": "0.4", "ranksep": "0.55", "pad": "0.15"},
        node_attr={
            "fontname": _FONT,
            "fontsize": "15",
            "fontcolor": TEXT_COLOR,
            "margin": "0.14,0.06",
        },
        edge_attr={"fontname": _FONT, "fontsize": "12", "arrowsize": "0.8"},
    )
    if diagram.title:
        graph.attr(
            label=_escape_label(diagram.title + "\n "), labelloc="t", fontname=_FONT, fontsize="17"
        )
    # DOT has no escape for a backslash in an id.
    ids = [
        graphviz.nohtml(node.name if node.name.isprintable() and "\\" not in node.name else f"#{i}")
        for i, node in enumerate(diagram.nodes)
    ]
    for i, node in enumerate(diagram.nodes):
        box = layout.boxes.get(i)
        position = {"pos": f"{_format_point(box.center, unit)}!"} if box else {}
        graph.node(
            ids[i],
            _escape_label(node.label),
            **_build_node_attributes(node.style) | position,
            **dict(_ROLE_ATTRIBUTES[role] for role in node.roles if role in _ROLE_ATTRIBUTES),
            id=f"node-{i}",
        )
    for i, arrow in enumerate(diagram.arrows):
        attributes = _build_edge_attributes(arrow.style) | {"id": f"edge-{i}"}
        if arrow.label:
            attributes |= {"label": _escape_label(f" {arrow.label} "), "fontcolor": TEXT_COLOR}
        if not arrow.constrains_rank:
            attributes["constraint"] = "false"
        if arrow.style == CAUSAL:
            attributes["weight"] = "4"  # keeps the effect itself straight
        if curve := layout.curves.get(i):
            attributes |= _build_spline_attributes(curve)
        if arrow.coefficient is not None:
            attributes["beta"] = repr(float(arrow.coefficient))
        if arrow.lag:
            attributes["lag"] = str(arrow.lag)
        # Digraph.edge would read a colon in a name as a port.
        tail, head = (quoting.quote(ids[end]) for end in (arrow.tail, arrow.head))
        graph.body.append(f"\t{tail} -> {head}{quoting.attr_list(kwargs=attributes)}\n")
    return graph


def add_legend(graph: graphviz.Digraph, diagram: Diagram, layout: Layout) -> None:
    """Add the legend at fixed positions below `layout`."""
    width, height = legend.SAMPLE_WIDTH, legend.SAMPLE_HEIGHT
    for i, key in enumerate(legend.position_entries(diagram, layout)):
        style, (x, y) = key.style, key.sample_position
        text = {
            "shape": "none",
            "margin": "0",
            "height": "0",
            "width": _format_inches(key.text_width),
            "fontsize": str(key.font_size),
        }
        graph.node(
            f"legend#{i}",
            rf"{style.legend_label}\l",
            **_LEGEND_ATTRIBUTES | text,
            pos=_format_point(key.text_position),
        )
        if isinstance(style, NodeStyle):
            ring = 8 if style.shape == "ringed" else 0
            size = {
                "width": _format_inches(width - ring),
                "height": _format_inches(height - ring * 0.8),
            }
            sample = (
                _build_node_attributes(style)
                | size
                | {"fixedsize": "true", "pos": _format_point((x, y))}
            )
            graph.node(f"sample#{i}", "", **_LEGEND_ATTRIBUTES | sample)
            continue
        left, right = (x - width / 2, y), (x + width / 2, y)
        for end, point in ((f"from#{i}", left), (f"to#{i}", right)):
            graph.node(end, "", shape="point", style="invis", width="0", pos=_format_point(point))
        start, stop = (left[0] + 7 * style.bidirected, y), (right[0] - 7, y)
        curve = Curve((start, start, stop, stop), left if style.bidirected else None, right)
        sample = (
            _build_edge_attributes(style)
            | _build_spline_attributes(curve)
            | {"arrowsize": "0.6", "penwidth": "1.5"}
        )
        graph.edge(f"from#{i}", f"to#{i}", **_LEGEND_ATTRIBUTES | sample)


def add_legend_cluster(graph: graphviz.Digraph, diagram: Diagram) -> None:
    """Add the legend as a cluster, for DOT source that has no positions."""
    with graph.subgraph(name="cluster_legend") as cluster:
        cluster.attr(label="", color="#DDDDDD")
        for i, style in enumerate(diagram.legend):
            if isinstance(style, NodeStyle):
                cluster.node(
                    f"legend#{i}",
                    style.legend_label,
                    **_LEGEND_ATTRIBUTES | _build_node_attributes(style),
                    height="0.3",
                )
            else:
                cluster.node(f"from#{i}", "", shape="point", style="invis")
                cluster.node(f"legend#{i}", style.legend_label, **_LEGEND_ATTRIBUTES, shape="plain")
                cluster.edge(f"from#{i}", f"legend#{i}", **_build_edge_attributes(style))


def _build_node_attributes(style: NodeStyle) -> dict[str, str]:
    styles = ["filled", *["rounded"] * (style.shape == "rounded"), *["dashed"] * style.dashed]
    return _SHAPES[style.shape] | {
        "style": ",".join(styles),
        "color": style.stroke,
        "fillcolor": style.fill,
        "penwidth": str(style.width),
    }


def _build_edge_attributes(style: EdgeStyle) -> dict[str, str]:
    attributes = {"color": style.color, "penwidth": str(style.width), "style": style.line}
    if style.hollow:
        attributes |= {"arrowhead": "empty", "arrowtail": "empty"}
    return attributes | {"dir": "both"} if style.bidirected else attributes


def _build_spline_attributes(curve: Curve) -> dict[str, str]:
    ends = (("s", curve.tail_tip), ("e", curve.head_tip))
    tips = [f"{end},{_format_point(tip)}" for end, tip in ends if tip]
    attributes = {"pos": " ".join([*tips, *map(_format_point, curve.points)])}
    return (
        attributes | {"lp": _format_point(curve.label_position)}
        if curve.label_position
        else attributes
    )


def _escape_label(text: str) -> str:
    """Escape entities, backslashes and the angle brackets of an HTML label."""
    escaped = text.replace("\\", "\\\\").replace("&", "&amp;").replace("\n", "\\n")
    return cast("str", graphviz.nohtml(escaped))


def _format_point(point: Point, unit: float = 1) -> str:
    return f"{point[0] / unit:.3f},{point[1] / unit:.3f}"


def _format_inches(points: float) -> str:
    return f"{points / POINTS_PER_INCH:.3f}"
