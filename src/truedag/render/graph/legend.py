"""The legend's layout: centered rows below the graph."""

from dataclasses import dataclass

from truedag.render.graph.diagram import Diagram, EdgeStyle, NodeStyle, Point
from truedag.render.graph.geometry import Layout

FONT_SIZE, _MAX_FONT_SIZE = 11, 15
SAMPLE_WIDTH, SAMPLE_HEIGHT = 28, 13
_CHARACTER_WIDTH = 0.58  # in ems, for the widest likely font
_INDENT, _ENTRY_GAP, _ROW_HEIGHT = 6, 12, 22
_MIN_WIDTH = 330


@dataclass(frozen=True)
class LegendEntry:
    """A style's sample and its label. Both positions are centers."""

    style: NodeStyle | EdgeStyle
    sample_position: Point
    text_position: Point
    text_width: float
    font_size: int


def position_entries(diagram: Diagram, layout: Layout) -> list[LegendEntry]:
    """Position the legend's entries below `layout`, in one or two rows."""
    left, bottom, right, _ = layout.compute_bounds()
    # A wide graph is scaled down on paper, so its legend needs a larger font.
    font_size = min(max(FONT_SIZE, round((right - left) / 60)), _MAX_FONT_SIZE)
    text_widths = {
        style: _CHARACTER_WIDTH * font_size * len(style.legend_label) for style in diagram.legend
    }
    padding = SAMPLE_WIDTH + _INDENT + _ENTRY_GAP

    def measure_row(row: list[NodeStyle | EdgeStyle]) -> float:
        return sum(text_widths[style] + padding for style in row)

    rows = [list(diagram.legend)]
    if measure_row(rows[0]) > max(right - left, _MIN_WIDTH):
        rows = [[s for s in rows[0] if isinstance(s, kind)] for kind in (NodeStyle, EdgeStyle)]
    entries = []
    for row_index, row in enumerate(filter(None, rows)):
        x = (left + right - measure_row(row) + _ENTRY_GAP) / 2
        y = bottom - 30 - row_index * _ROW_HEIGHT
        for style in row:
            width = text_widths[style]
            positions = (x + SAMPLE_WIDTH / 2, y), (x + SAMPLE_WIDTH + _INDENT + width / 2, y)
            entries.append(LegendEntry(style, *positions, width, font_size))
            x += width + padding
    return entries
