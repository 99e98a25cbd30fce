"""Layout computations that do not use Graphviz. Coordinates are in points, with y upwards."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from graphlib import TopologicalSorter
from itertools import combinations
from statistics import fmean

from truedag.render.graph.diagram import Arrow, Diagram, Point

_NODE_GAP = 56  # between adjacent nodes; fits an arrow and its label
_UNLABELED_NODE_GAP = 22
_ARROWHEAD_LENGTH = 10
_ARC_CURVATURE = 0.3  # the control point's offset, as a fraction of the chord
_CURVE_STEPS = 200


@dataclass(frozen=True)
class Box:
    """A node's bounding box."""

    center: Point
    width: float
    height: float


@dataclass(frozen=True)
class Curve:
    """A cubic Bézier spline that ends at the bases of its arrowheads."""

    points: tuple[Point, ...]
    tail_tip: Point | None = None
    head_tip: Point | None = None
    label_position: Point | None = None


@dataclass(frozen=True)
class Layout:
    """Boxes and curves, keyed by index in the diagram. Graphviz positions any that are missing."""

    boxes: Mapping[int, Box] = field(default_factory=dict)
    curves: Mapping[int, Curve] = field(default_factory=dict)

    def is_crowded(self) -> bool:
        """Return whether any two nodes are too close to route an edge between them."""
        return any(
            abs(a.center[0] - b.center[0]) < (a.width + b.width) / 2 + _NODE_GAP / 4
            and abs(a.center[1] - b.center[1]) < (a.height + b.height) / 2 + _NODE_GAP / 4
            for a, b in combinations(self.boxes.values(), 2)
        )

    def measure_extent(self) -> float:
        """Return the width of the smallest 3:4 portrait page that contains the layout."""
        left, bottom, right, top = self.compute_bounds()
        return max(right - left, 0.75 * (top - bottom))

    def compute_bounds(self) -> tuple[float, float, float, float]:
        """Return the bounding box as (left, bottom, right, top)."""
        points = [point for curve in self.curves.values() for point in _sample_curve_extent(curve)]
        for box in self.boxes.values():
            x, y = box.center
            points += [(x + s * box.width / 2, y + s * box.height / 2) for s in (-1, 1)]
        xs, ys = zip(*points or [(0.0, 0.0)], strict=True)
        return min(xs), min(ys), max(xs), max(ys)


def compute_ranks(diagram: Diagram) -> dict[int, int]:
    """Return the length of the longest path from a root to each node."""
    parents = _collect_parents(diagram)
    rank: dict[int, int] = {}
    for node in TopologicalSorter(parents).static_order():
        rank[node] = max((rank[parent] + 1 for parent in parents[node]), default=0)
    return rank


def compute_column_layout(diagram: Diagram, sizes: Mapping[int, Box]) -> Layout:
    """Position nodes in one column per rank, ordered by their parents' mean y, in linear time."""
    parents = _collect_parents(diagram)
    columns: dict[int, list[int]] = {}
    for node, rank in sorted(compute_ranks(diagram).items(), key=lambda item: item[1]):
        columns.setdefault(rank, []).append(node)
    pitch = max(box.height for box in sizes.values()) + _NODE_GAP / 4
    height = pitch * max(map(len, columns.values()))
    boxes: dict[int, Box] = {}
    left = 0.0
    for rank, column in columns.items():
        column.sort(key=lambda node: fmean([boxes[p].center[1] for p in parents[node]] or [0]))
        width = max(sizes[node].width for node in column)
        # Short columns are staggered, or their edges would all run along one line.
        offset = 0.5 + 0.4 * math.sin(2.4 * rank)
        for row, node in enumerate(column):
            y = (row + offset) * max(height, 8 * pitch) / len(column)
            boxes[node] = replace(sizes[node], center=(left + width / 2, y))
        left += width + max(_NODE_GAP, height / len(columns))
    return Layout(boxes)


def compute_pinned_layout(diagram: Diagram, sizes: Mapping[int, Box]) -> Layout:
    """Scale the user's positions and control points until no nodes overlap."""
    positions = {i: node.pos for i, node in enumerate(diagram.nodes) if node.pos}
    unit = max(abs(value) for pos in positions.values() for value in pos) or 1.0
    positions = {
        i: (x / unit, y / unit) for i, (x, y) in positions.items()
    }  # so that nothing overflows
    xs, ys = zip(*positions.values(), strict=True)
    left, top = min(xs), min(ys)
    extent = max(max(xs) - left, max(ys) - top) or 1.0
    side = 150.0
    gap = _NODE_GAP if any(arrow.label for arrow in diagram.arrows) else _UNLABELED_NODE_GAP
    for (i, (ax, ay)), (j, (bx, by)) in combinations(positions.items(), 2):
        dx = abs(ax - bx) / ((sizes[i].width + sizes[j].width) / 2 + gap)
        dy = abs(ay - by) / ((sizes[i].height + sizes[j].height) / 2 + gap)
        if dx or dy:
            side = max(side, extent / math.hypot(dx, dy))
    side = min(side, 400 * math.sqrt(len(positions)))

    def scale_point(point: Point) -> Point:
        return (point[0] - left) / extent * side, (top - point[1]) / extent * side

    boxes = {i: replace(sizes[i], center=scale_point(pos)) for i, pos in positions.items()}
    if len(boxes) < len(diagram.nodes):
        return Layout(boxes)
    curves = {}
    for i, arrow in enumerate(diagram.arrows):
        control_point = (
            scale_point((arrow.control_point[0] / unit, arrow.control_point[1] / unit))
            if arrow.control_point
            else None
        )
        if control_point and math.hypot(*control_point) > 10 * side:
            control_point = None
        if (control_point or not arrow.constrains_rank) and (
            curve := _compute_arc(arrow, boxes, control_point)
        ):
            curves[i] = curve
    return Layout(boxes, curves)


def offset_label(curve: Curve) -> Curve:
    """Move the curve's label, if it has one, to just above the middle of the curve."""
    if curve.label_position is None:
        return curve
    start = 3 * ((len(curve.points) - 2) // 6)
    a, b, c, d = curve.points[start : start + 4]
    x, y = _interpolate_points(_interpolate_points(a, d, 0.5), _interpolate_points(b, c, 0.5), 0.75)
    angle = math.atan2(d[1] - a[1], d[0] - a[0]) % math.pi
    normal = (-math.sin(angle), math.cos(angle))
    sign = 1 if normal[1] >= 0 else -1
    return replace(curve, label_position=(x + sign * 20 * normal[0], y + sign * 11 * normal[1]))


def _compute_arc(
    arrow: Arrow, boxes: Mapping[int, Box], control_point: Point | None
) -> Curve | None:
    """Compute a parabola between two node outlines; by default it curves away from other nodes."""
    tail, head = boxes[arrow.tail], boxes[arrow.head]
    (ax, ay), (bx, by) = tail.center, head.center

    def offset_midpoint(fraction: float) -> Point:
        return (ax + bx) / 2 - fraction * (by - ay), (ay + by) / 2 + fraction * (bx - ax)

    def measure_clearance(fraction: float) -> float:
        return min(math.dist(offset_midpoint(fraction / 2), box.center) for box in boxes.values())

    # Lagged edges keep to their own left, so that a pair in opposite directions stays apart.
    sides = (
        (1.5 * _ARC_CURVATURE, -1.5 * _ARC_CURVATURE)
        if arrow.style.bidirected
        else (_ARC_CURVATURE,)
    )
    cx, cy = control_point or offset_midpoint(max(sides, key=measure_clearance))

    def evaluate_blossom(s: float, t: float) -> Point:
        """The curve's point where s == t, and otherwise the control point of that stretch."""
        a, c, b = (1 - s) * (1 - t), s + t - 2 * s * t, s * t
        return a * ax + c * cx + b * bx, a * ay + c * cy + b * by

    samples = {
        t: evaluate_blossom(t, t) for t in (i / _CURVE_STEPS for i in range(_CURVE_STEPS + 1))
    }
    clear = [
        t
        for t, point in samples.items()
        if not (_contains_point(tail, point) or _contains_point(head, point))
    ]
    if not clear:
        return None
    tail_tip = samples[clear[0]] if arrow.style.bidirected else None
    head_tip = samples[clear[-1]]
    tips = [head_tip, tail_tip or head_tip]
    shaft = [
        t for t in clear if all(math.dist(samples[t], tip) >= _ARROWHEAD_LENGTH for tip in tips)
    ]
    if len(shaft) < 2:
        return None
    s, t = shaft[0], shaft[-1]
    start, control, end = samples[s], evaluate_blossom(s, t), samples[t]
    points = (
        start,
        _interpolate_points(start, control, 2 / 3),
        _interpolate_points(end, control, 2 / 3),
        end,
    )
    apex = evaluate_blossom(0.5, 0.5)
    outside = _interpolate_points(apex, (cx, cy), 14 / max(math.dist(apex, (cx, cy)), 1))
    return Curve(points, tail_tip, head_tip, outside if arrow.label else None)


def _contains_point(box: Box, point: Point) -> bool:
    """Test against a superellipse, which approximates both rectangular and elliptical nodes."""
    dx = abs(point[0] - box.center[0]) / (box.width / 2 + 2)
    dy = abs(point[1] - box.center[1]) / (box.height / 2 + 2)
    return dx**4 + dy**4 < 1


def _interpolate_points(a: Point, b: Point, fraction: float) -> Point:
    return a[0] + fraction * (b[0] - a[0]), a[1] + fraction * (b[1] - a[1])


def _sample_curve_extent(curve: Curve) -> Sequence[Point]:
    """Return points on the curve and its label's corners; control points overstate the extent."""
    points = list(curve.points[::3])
    for i in range(0, len(curve.points) - 1, 3):
        a, b, c, d = curve.points[i : i + 4]
        points.append(
            _interpolate_points(
                _interpolate_points(a, d, 0.5), _interpolate_points(b, c, 0.5), 0.75
            )
        )
    if curve.label_position:
        x, y = curve.label_position
        points += [(x - 18, y - 8), (x + 18, y + 8)]
    return points


def _collect_parents(diagram: Diagram) -> dict[int, list[int]]:
    parents: dict[int, list[int]] = {i: [] for i in range(len(diagram.nodes))}
    for arrow in diagram.arrows:
        if arrow.constrains_rank:
            parents[arrow.head].append(arrow.tail)
    return parents
