"""Layout and rendering with the Graphviz library that pygraphviz bundles."""

import os
import re
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import cache
from typing import Any

import graphviz
import pygraphviz

from truedag.render.graph import dot, geometry
from truedag.render.graph.diagram import Diagram, Point
from truedag.render.graph.geometry import Box, Curve, Layout

# Graphviz keeps global state.
_LOCK = threading.Lock()
# dot's running time grows steeply with the ranks that edges span, and spline routing's with the
# node count. Above these limits, nodes are positioned in columns and edges are straight.
_MAX_TOTAL_RANK_SPAN = 600
_MAX_ROUTED_ELEMENTS = 150
_MAX_PRINT_WIDTH = 900  # points; scaled to 180 mm, the 15 pt labels are then 8.5 pt
_PNG_DPI, _PNG_MAX_PIXELS = 192, 5000
_LEGEND_CLASSES = re.compile(rb'(<g id="\w+" class=")(?:node|edge) legend"')


def compute_layout(diagram: Diagram, max_width: float = _MAX_PRINT_WIDTH) -> Layout:
    """Compute a box for every node and a curve for every edge.

    Edges point to the right, or downwards if that fits better within `max_width` points.
    """
    fixed = _compute_fixed_layout(diagram)
    if not fixed.boxes:
        graph = dot.build_digraph(diagram, fixed)
        layout = _run_layout_program(graph, "dot")
        if layout.measure_extent() <= max_width:
            return layout
        graph.attr(rankdir="TB", nodesep="0.2", ranksep="0.35")
        return min(layout, _run_layout_program(graph, "dot"), key=Layout.measure_extent)
    if len(fixed.boxes) < len(diagram.nodes):
        fixed = _position_unpinned_nodes(diagram, fixed)
    return route_edges(diagram, fixed)


def route_edges(diagram: Diagram, fixed: Layout) -> Layout:
    """Compute the curves that `fixed` lacks, in its own coordinates. It must have every box."""
    graph = dot.build_digraph(diagram, fixed)
    graph.attr(notranslate="true")
    is_small = len(diagram.nodes) + len(diagram.arrows) <= _MAX_ROUTED_ELEMENTS
    graph.attr(splines="true" if is_small and not fixed.is_crowded() else "false", esep="+6")
    routed = _run_layout_program(graph, "nop2")
    # Without ranks, Graphviz may put a label on top of its edge.
    curves = {
        i: curve if i in fixed.curves else geometry.offset_label(curve)
        for i, curve in routed.curves.items()
    }
    return Layout(routed.boxes, curves)


def render_dot(diagram: Diagram) -> str:
    """Render editable DOT source. Positions are pinned only if the user gave some."""
    if any(node.pos for node in diagram.nodes):
        graph = _build_positioned_graph(diagram, compute_layout(diagram))
        graph.attr(layout="nop2")
    else:
        graph = dot.build_digraph(diagram, Layout())
        if diagram.legend:
            dot.add_legend_cluster(graph, diagram)
    return str(graph.source)


def render_image(diagram: Diagram, format: str) -> bytes:
    """Render the diagram as `format`: ``svg``, ``png`` or ``pdf``."""
    layout = compute_layout(diagram)
    graph = _build_positioned_graph(diagram, layout)
    if format == "png":
        left, bottom, right, top = layout.compute_bounds()
        inches = max(right - left, top - bottom, 1) / dot.POINTS_PER_INCH
        graph.attr(dpi=f"{min(_PNG_DPI, _PNG_MAX_PIXELS / inches):.3f}")
    with _open_graph(graph) as loaded:
        loaded.has_layout = True
        image: bytes = loaded.draw(format=format)
    # Only the graph's own nodes and edges keep their classes, so that a page can select them.
    return _LEGEND_CLASSES.sub(rb'\1legend"', image) if format == "svg" else image


def _build_positioned_graph(diagram: Diagram, layout: Layout) -> graphviz.Digraph:
    graph = dot.build_digraph(diagram, layout)
    with graph.subgraph(name="cluster_legend") as cluster:
        cluster.attr(label="", peripheries="0")
        dot.add_legend(cluster, diagram, layout)
    graph.attr(outputorder="edgesfirst", splines="false")
    return graph


def _compute_fixed_layout(diagram: Diagram) -> Layout:
    """Compute positions without dot if nodes are pinned or the graph is large; else return none."""
    if any(node.pos for node in diagram.nodes):
        return geometry.compute_pinned_layout(diagram, measure_nodes(diagram))
    rank = geometry.compute_ranks(diagram)
    total_span = sum(max(abs(rank[a.head] - rank[a.tail]), 1) for a in diagram.arrows)
    return (
        geometry.compute_column_layout(diagram, measure_nodes(diagram))
        if total_span > _MAX_TOTAL_RANK_SPAN
        else Layout()
    )


def measure_nodes(diagram: Diagram) -> dict[int, Box]:
    """Return node sizes, which depend on Graphviz's font metrics."""
    coincident_layout = Layout(dict.fromkeys(range(len(diagram.nodes)), Box((0, 0), 0, 0)))
    graph = dot.build_digraph(replace(diagram, arrows=()), coincident_layout)
    graph.attr(splines="none")
    return dict(_run_layout_program(graph, "nop2").boxes)


def _position_unpinned_nodes(diagram: Diagram, pinned: Layout) -> Layout:
    """Position the remaining nodes with neato or, in a large graph, below the pinned nodes."""
    if len(diagram.nodes) > _MAX_ROUTED_ELEMENTS:
        columns = geometry.compute_column_layout(diagram, measure_nodes(diagram))
        y_offset = pinned.compute_bounds()[1] - columns.compute_bounds()[3] - dot.POINTS_PER_INCH
        moved = {
            i: replace(box, center=(box.center[0], box.center[1] + y_offset))
            for i, box in columns.boxes.items()
        }
        return Layout({**moved, **pinned.boxes})
    graph = dot.build_digraph(diagram, pinned, unit=dot.POINTS_PER_INCH)
    graph.attr(splines="none", overlap="scale", sep="+12")
    graph.edge_attr["len"] = "1.7"
    return Layout(_run_layout_program(graph, "neato").boxes)


def _run_layout_program(graph: graphviz.Digraph, program: str) -> Layout:
    with _open_graph(graph) as loaded:
        loaded.layout(program)
        boxes = {_parse_index(node): _parse_box(node.attr) for node in loaded.nodes()}
        curves = {
            _parse_index(edge): _parse_curve(edge.attr)
            for edge in loaded.edges()
            if edge.attr["pos"]
        }
    return Layout(boxes, curves)


@contextmanager
def _open_graph(graph: graphviz.Digraph) -> Iterator[pygraphviz.AGraph]:
    with _LOCK:
        _load_fonts()
        # Closed here, and not whenever another thread happens to collect it.
        with closing(pygraphviz.AGraph(string=graph.source)) as loaded:
            yield loaded


@cache
def _load_fonts() -> None:
    """Load fonts with stderr suppressed: the bundled fontconfig warns about newer config files."""
    with suppress(OSError), open(os.devnull, "wb") as null_device:
        standard_error = os.dup(2)
        try:
            os.dup2(null_device.fileno(), 2)
            with closing(pygraphviz.AGraph(string="digraph { a }")) as graph:
                graph.layout("dot")
        finally:
            os.dup2(standard_error, 2)
            os.close(standard_error)


def _parse_index(item: Any) -> int:
    return int(item.attr["id"].partition("-")[2])


def _parse_box(attributes: Any) -> Box:
    width, height = (float(attributes[side]) * dot.POINTS_PER_INCH for side in ("width", "height"))
    return Box(_parse_point(attributes["pos"]), width, height)


def _parse_curve(attributes: Any) -> Curve:
    tokens = attributes["pos"].split()
    tips = {token[0]: _parse_point(token[2:]) for token in tokens if token[0] in "se"}
    points = tuple(_parse_point(token) for token in tokens if token[0] not in "se")
    label_at = _parse_point(attributes["lp"]) if attributes["lp"] else None
    return Curve(points, tips.get("s"), tips.get("e"), label_at)


def _parse_point(text: str) -> Point:
    x, y = text.rstrip("!").split(",")
    return float(x), float(y)
