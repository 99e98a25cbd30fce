"""The style that all plots share, and the helpers that they are built from.

Nothing here touches pyplot or rcParams, so a plot needs no display and does not affect the user's
own plots. A plot function calls `create_figure` or `create_grid`, draws on the axes and returns
the figure. All user text goes through `format_label` or `wrap_label`.
"""

import inspect
import io
import math
import re
import textwrap
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any

from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, PercentFormatter
from matplotlib.transforms import ScaledTranslation
from numpy.typing import ArrayLike

from truedag.errors import (
    TruedagError,
    escape_control_characters,
    format_list,
    suggest_closest_name,
)
from truedag.render.tables import FAULT_SYMBOL, SOUND_SYMBOL, UNKNOWN_SYMBOL

TEXT_COLOR, GRAY, GRID_COLOR = "#222222", "#6B6B6B", "#E6E6E6"
# Okabe and Ito's palette, which all common kinds of colour vision tell apart. As in the graphs,
# blue is for what is sound and vermilion for a fault.
BLUE, VERMILION, GREEN, PURPLE = "#0072B2", "#D55E00", "#009E73", "#CC79A7"
ORANGE, SKY_BLUE = "#E69F00", "#56B4E9"
PALETTE = (BLUE, VERMILION, GREEN, PURPLE, ORANGE, SKY_BLUE, GRAY)
STATUS_COLORS = {SOUND_SYMBOL: BLUE, FAULT_SYMBOL: VERMILION, UNKNOWN_SYMBOL: GRAY}
DASHED: Mapping[str, Any] = {
    "color": TEXT_COLOR,
    "linewidth": 1.3,
    "linestyle": (0, (4, 2)),
    "zorder": 3,
}
Z_95 = 1.96  # standard errors to either side of a 95% band
FIGURE_WIDTH = 7.5  # inches
FONT_SIZE, SMALL_FONT_SIZE = 12, 10.5  # points

type Names = str | Iterable[str] | None  # an option that selects by name; None selects all

_MARKERS = "osD^vPX"
_LINE_STYLES = ("-", "--", ":", "-.")
_SOUND_COLORS, _FAULT_COLORS = (BLUE, GREEN, SKY_BLUE), (VERMILION, ORANGE, PURPLE)
_WORD_BOUNDARY = re.compile(r"(\s+|(?<=[_:])(?=\w))")
_TITLE_FONT_SIZE = 14
_MARGIN = 0.1
_DPI = 100


class NotebookFigure(Figure):
    """A figure that Jupyter shows without pyplot."""

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        image = io.BytesIO()
        self.savefig(image, format="png", dpi=2 * _DPI)  # stays sharp on a dense screen
        return image.getvalue(), {"width": round(self.get_figwidth() * _DPI)}


def format_label(text: object, max_length: int = 40) -> str:
    """Return `text` on one line of at most `max_length` characters, with mathtext escaped."""
    return _truncate_middle(str(text), max_length).replace("$", r"\$")


def wrap_label(text: str, width: int, lines: int = 2) -> str:
    """Wrap `text` to at most `lines` lines of `width` characters, with mathtext escaped."""
    wrapper = textwrap.TextWrapper(width)
    wrapper.wordsep_re = _WORD_BOUNDARY  # snake_case names break after an underscore
    text = _truncate_middle(text, 2 * width * lines)
    parts = wrapper.wrap(text)
    if len(parts) > lines:
        for part in parts[: lines - 1]:
            text = text.removeprefix(part).lstrip()
        parts[lines - 1 :] = [_truncate_middle(text, width)]
    return "\n".join(parts).replace("$", r"\$")


def abbreviate_names(names: Iterable[str], max_length: int) -> dict[str, str]:
    """Map each of `names` to a distinct label of about `max_length` characters at most.

    If a formula is too long, all are numbered, and each is written as an edit of the earlier one
    that it is closest to: "3: as 1 + z − w". The labels are not escaped.
    """
    terms = {name: re.split(r"\s*[+~]\s*", name) for name in names}
    formulas = [name for name in terms if "~" in name]
    labels = {name: name for name in terms}
    if len(formulas) > 1 and max(map(len, formulas)) > max_length:
        term_lists = [terms[name] for name in formulas]
        for index, name in enumerate(formulas):
            labels[name] = f"{index + 1}: {_describe_terms(term_lists, index)}"
    labels = {name: _truncate_middle(label, max_length) for name, label in labels.items()}
    counts = Counter(labels.values())
    return {
        name: f"{number}: {label}" if counts[label] > 1 else label
        for number, (name, label) in enumerate(labels.items(), 1)
    }


def _describe_terms(term_lists: Sequence[Sequence[str]], index: int) -> str:
    """Describe one formula by its terms that not all share, or as an edit, if that is shorter."""
    terms = term_lists[index]
    own_terms = [term for term in terms if not all(term in other for other in term_lists)]
    descriptions = [" + ".join(["…", *own_terms]) if own_terms else " + ".join(terms[1:])]
    for number, earlier in enumerate(term_lists[:index], 1):
        edits = [f"+ {term}" for term in terms if term not in earlier]
        edits += [f"− {term}" for term in earlier if term not in terms]
        descriptions.append(" ".join([f"as {number}", *edits]))
    return min(descriptions, key=len)


def _truncate_middle(text: str, max_length: int) -> str:
    """Truncate in the middle, since formulas tend to differ at their ends."""
    text = escape_control_characters(" ".join(text.split())).translate(
        {0xFFFE: 0xFFFD, 0xFFFF: 0xFFFD}
    )
    tail = (max_length - 1) // 2
    return (
        text
        if len(text) <= max_length
        else f"{text[: max_length - 1 - tail]}…{text[len(text) - tail :]}"
    )


def create_figure(
    rows: int = 1,
    columns: int = 1,
    *,
    title: str = "",
    subtitle: str = "",
    width: float = FIGURE_WIDTH,
    height: float = 3.8,
    **subplots: Any,
) -> tuple[Figure, list[Axes]]:
    """Create a styled figure with a grid of axes.

    Parameters
    ----------
    rows, columns : int
    title, subtitle : str
        Plain text, which is escaped here.
    width, height : float
        In inches, without the headings.
    **subplots
        Keywords of `Figure.subplots`, such as `sharex`.

    Returns
    -------
    figure : Figure
    axes : list of Axes
        In row-major order.
    """
    headings = [
        (wrap_label(text, int(width * 72 / (size * character_width)), lines), size, color, weight)
        for text, lines, size, character_width, color, weight in (
            (title, 2, _TITLE_FONT_SIZE, 0.66, TEXT_COLOR, "bold"),
            (subtitle, 4, SMALL_FONT_SIZE, 0.56, GRAY, "normal"),
        )
        if text
    ]
    depths = [(text.count("\n") + 1) * size * 1.3 / 72 + 0.05 for text, size, *_ in headings]
    total = height + sum(depths) + _MARGIN
    layout = ConstrainedLayoutEngine(rect=(0, 0, 1, height / total), w_pad=_MARGIN, h_pad=0.06)
    figure = NotebookFigure((width, total), dpi=_DPI, facecolor="white", layout=layout)
    FigureCanvasAgg(figure)
    for i, (text, size, color, weight) in enumerate(headings):
        inward = ScaledTranslation(_MARGIN, -_MARGIN - sum(depths[:i]), figure.dpi_scale_trans)
        figure.text(
            0,
            1,
            text,
            {"size": size, "color": color, "weight": weight, "va": "top"},
            transform=figure.transFigure + inward,
        )
    axes = list(figure.subplots(rows, columns, squeeze=False, **subplots).flat)
    for panel in axes:
        apply_axes_style(panel)
    return figure, axes


def create_grid(
    count: int, *, max_columns: int = 3, panel_height: float = 2.3, **options: Any
) -> tuple[Figure, list[Axes]]:
    """Call `create_figure` with `count` axes, wrapped into even rows of at most `max_columns`."""
    rows = math.ceil(count / max_columns)
    columns = math.ceil(count / rows)
    options.setdefault("height", max(3.6, rows * panel_height + 0.5))
    figure, axes = create_figure(rows, columns, **options)
    for spare in axes[count:]:
        spare.remove()
    for lowest in axes[max(count - columns, 0) : count]:
        lowest.tick_params(labelbottom=True)
    return figure, axes[:count]


def choose_column_count(count: int) -> int:
    """Return the number of grid columns for `count` panels."""
    return 2 if count == 4 else 3 if count <= 9 else 4


def apply_axes_style(axes: Axes) -> None:
    """Apply the shared style. `create_figure` does this for the axes that it creates."""
    axes.set_facecolor("white")
    axes.set_prop_cycle(color=PALETTE)
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(GRAY)
    axes.tick_params(
        color=GRAY,
        labelcolor=TEXT_COLOR,
        labelsize=SMALL_FONT_SIZE,
        length=3,
        grid_color=GRID_COLOR,
    )
    axes.locator_params(nbins=5)
    for axis in (axes.xaxis, axes.yaxis):
        axis.label.set(size=FONT_SIZE, color=TEXT_COLOR)


def set_panel_title(axes: Axes, text: str, color: str = TEXT_COLOR) -> None:
    """Set the title of one panel. User text in `text` must already be escaped."""
    axes.set_title(text, loc="left", size=SMALL_FONT_SIZE + 0.5, color=color)


def get_line_style(index: int) -> dict[str, Any]:
    """Keywords for the nth line of a plot, with a marker that tells it apart in grey too."""
    cycle, color_index = divmod(index, len(PALETTE))
    return {
        "color": PALETTE[color_index],
        "marker": _MARKERS[color_index],
        "linestyle": _LINE_STYLES[cycle % 4],
        "lw": 2,
    }


def assign_status_styles(faulty: Sequence[bool]) -> list[dict[str, Any]]:
    """Return a distinct line style for each entry: warm if it is faulty, else cool."""
    styles = []
    for index, is_faulty in enumerate(faulty):
        colors = _FAULT_COLORS if is_faulty else _SOUND_COLORS
        cycle, color_index = divmod([*faulty[:index]].count(is_faulty), len(colors))
        overrides = {"color": colors[color_index], "linestyle": _LINE_STYLES[cycle % 4]}
        styles.append(get_line_style(index) | overrides)
    return styles


def assign_ordinal_styles(count: int) -> list[dict[str, Any]]:
    """Return line styles for ordered values, in shades that no verdict uses."""
    shades = colormaps["Purples"]
    return [
        get_line_style(index)
        | {"color": shades(1 - 0.55 * (count - 1 - index) / max(count - 1, 1))}
        for index in range(count)
    ]


def set_shared_labels(figure: Figure, x: str = "", y: str = "") -> None:
    """Names the axes of all panels at once, in plain text."""
    if len(figure.axes) == 1:
        figure.axes[0].set(xlabel=wrap_label(x, 70), ylabel=wrap_label(y, 40))
        return
    if y:
        figure.supylabel(format_label(y, 60), size=FONT_SIZE, color=TEXT_COLOR)
    # Not supxlabel, which would overlap the legend.
    lowest = {round(axes.get_position().x0, 3): axes for axes in figure.axes}
    for axes in lowest.values() if x else ():
        axes.set_xlabel(wrap_label(x, 68 // len(lowest)))


def set_percent_axis(axes: Axes) -> None:
    """Format the y axis as percentages from 0 to 100."""
    axes.set_ylim(-0.03, 1.04)
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))


def configure_x_scale(
    axes: Axes, values: Sequence[float], max_ticks: int, at_values: bool = True
) -> None:
    """Sets the x axis for these values: logarithmic, if they span much and crowd at the low end."""
    low, high = min(values), max(values)
    middle = sorted(values)[(len(values) - 1) // 2]
    logarithmic = 0 < 8 * low <= high and middle - low < 0.35 * (high - low)
    if logarithmic:
        axes.set_xscale("log")
        axes.minorticks_off()
    scaled = sorted(map(math.log if logarithmic else float, values))
    closest = min((b - a for a, b in pairwise(scaled)), default=0)
    if at_values and closest * (max_ticks - 0.9) >= scaled[-1] - scaled[0]:
        axes.set_xticks(values)
    elif logarithmic:
        axes.set_xticks(
            _choose_log_ticks(sorted(values) if at_values else [], low, high, max_ticks)
        )
    else:
        axes.xaxis.set_major_locator(MaxNLocator(min(max_ticks, 6), steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(lambda value, _: f"{value:z,.8g}".replace("-", "−"))


def _choose_log_ticks(values: list[float], low: float, high: float, max_ticks: int) -> list[float]:
    """Choose at least two evenly spread ticks among `values`, or else among round numbers."""
    exponents = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    round_numbers = [digit * 10.0**exponent for exponent in exponents for digit in (1, 2, 5)]
    min_ratio = (high / low) ** (1 / (max_ticks - 0.5))
    ticks: list[float] = []
    for value in values or round_numbers:
        if low <= value <= high and (not ticks or value >= ticks[-1] * min_ratio):
            ticks.append(value)
    return ticks if len(ticks) > 1 else [low, high]


def draw_reference_line(axes: Axes, *, x: float | None = None, y: float | None = None) -> Line2D:
    """The dashed line of a value to compare with: the truth, zero or a target."""
    return axes.axhline(y or 0, **DASHED) if x is None else axes.axvline(x, **DASHED)


def create_reference_handle() -> Line2D:
    """Return the legend handle of `draw_reference_line`."""
    return Line2D([], [], **DASHED)


def draw_band(axes: Axes, x: ArrayLike, low: ArrayLike, high: ArrayLike, color: str = BLUE) -> None:
    """Draw a translucent uncertainty band."""
    axes.fill_between(x, low, high, color=color, alpha=0.2, linewidth=0)


def draw_placeholder(axes: Axes, text: str) -> None:
    """Write `text` in the center of an empty panel."""
    axes.text(0.5, 0.5, text, transform=axes.transAxes, ha="center", va="center", color=GRAY)


def create_patch_handle(color: str, alpha: float = 1) -> Patch:
    """Return the legend handle of a filled area."""
    return Patch(facecolor=color, alpha=alpha, linewidth=0)


def add_legend(figure: Figure, entries: Iterable[tuple[Artist, str]]) -> None:
    """Add one legend beneath the figure. The names in `entries` are escaped here."""
    if not (pairs := [(handle, format_label(name, 86)) for handle, name in entries]):
        return
    inches = [0.62 + 0.085 * len(name) for _, name in pairs]
    figure_width = figure.get_figwidth()
    across = len(pairs) if sum(inches) < figure_width else max(1, int(figure_width / max(inches)))
    rows = math.ceil(len(pairs) / across)
    if isinstance(layout := figure.get_layout_engine(), ConstrainedLayoutEngine):
        # The figure grows, so that a long legend does not shrink the panels.
        before, extra = figure.get_figheight(), 0.23 * (rows - 1)
        figure.set_figheight(before + extra)
        layout.set(rect=(0, 0, 1, (layout.get()["rect"][3] * before + extra) / (before + extra)))
    figure.legend(
        [handle for handle, _ in pairs],
        [f" {name}" for _, name in pairs],  # matplotlib hides a name that starts with "_"
        loc="outside lower center",
        ncols=math.ceil(len(pairs) / rows),
        frameon=False,
        fontsize=SMALL_FONT_SIZE,
        labelcolor=TEXT_COLOR,
        handletextpad=0.3,
        columnspacing=1.4,
    )


def dispatch_plot(
    kinds: Mapping[str, Callable[..., Figure]], kind: str | None, *subject: Any, **options: Any
) -> Figure:
    """Calls the plot of this kind, or the first for None. Its options are its keyword-only ones."""
    if kind is None:
        kind = next(iter(kinds))
    if not isinstance(kind, str) or kind not in kinds:
        raise TruedagError(
            f"there is no plot of kind {kind}",
            hint=f"Choose from {format_list(kinds, 'or', len(kinds))}.",
        )
    known = [
        parameter.name
        for parameter in inspect.signature(kinds[kind]).parameters.values()
        if parameter.kind is parameter.KEYWORD_ONLY
    ]
    for name in options:
        if name not in known:
            raise TruedagError(
                f"the {kind} plot has no option {name}", hint=suggest_closest_name(name, known)
            )
    return kinds[kind](*subject, **options)


def select_names(
    requested: str | Iterable[str] | None, names: Sequence[str], noun: str
) -> list[str]:
    """Return the `requested` names in order, or all `names` for None; raise for an unknown one."""
    if requested is None:
        return list(names)
    several = isinstance(requested, Iterable) and not isinstance(requested, str)
    selected = list(dict.fromkeys(map(str, requested if several else [requested])))
    for name in selected:
        if name not in names:
            raise TruedagError(f"there is no {noun} {name}", hint=suggest_closest_name(name, names))
    if not selected:
        raise TruedagError(f"the plot needs at least one {noun}")
    return selected
