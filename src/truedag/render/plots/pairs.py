"""Every column against every other: as points or, where they are many, as correlations."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from truedag.errors import TruedagError
from truedag.language.values import Array
from truedag.render.plots import style
from truedag.render.plots.columns import PlotColumn, PlotData, draw_histogram

_MAX_SCATTER_COLUMNS, _MAX_CORRELATION_COLUMNS, _MAX_POINTS = 7, 40, 2000


def plot_pairs(sample: PlotData, *, columns: style.Names = None, by: str | None = None) -> Figure:
    """Draw a scatter-plot matrix, colored by the column `by`, or for many columns a heat map."""
    selected, subtitle = sample.select_columns(columns, _MAX_CORRELATION_COLUMNS)
    title, count, rows = sample.title or "Pairs", len(selected), len(sample.frame)
    if count > _MAX_SCATTER_COLUMNS:
        if by is not None:
            raise TruedagError(
                f"{count} columns are too many to draw as points",
                hint=f"Choose up to {_MAX_SCATTER_COLUMNS} with columns=.",
            )
        subtitle += f". For points, choose up to {_MAX_SCATTER_COLUMNS} with columns="
        return _plot_correlation_matrix(selected, title, subtitle)

    drawn = np.linspace(0, rows - 1, min(rows, _MAX_POINTS)).astype(int)
    if rows > _MAX_POINTS:
        subtitle += f"; {_MAX_POINTS:,} of them drawn as points"
    if gaps := [
        f"{column.name}: {', '.join(column.omission_notes)}"
        for column in selected
        if column.omission_notes
    ]:
        subtitle += f" ({'; '.join(gaps)})"
    groups = _build_group_masks(sample, by)
    figure, axes = style.create_figure(
        count, count, title=title, subtitle=subtitle, height=min(2.4 + 1.1 * count, 7.2)
    )
    character_count, size = 66 // count, style.SMALL_FONT_SIZE if count <= 4 else 8
    jitter = np.random.default_rng(0).uniform(-0.25, 0.25, (count, len(drawn)))
    coordinates = [
        column.values[drawn] + jitter[i] * column.is_discrete for i, column in enumerate(selected)
    ]
    marker_style = {"ms": max(6 - count / 2 - len(drawn) / 1000, 1.8), "mew": 0, "ls": "none"}
    alpha = 0.6 if len(drawn) <= 300 else 0.35
    for index, panel in enumerate(axes):
        i, j = divmod(index, count)
        if j > i:
            panel.remove()
            continue
        selected[j].configure_axis(panel.xaxis, character_count)
        panel.tick_params(labelbottom=i == count - 1, labelleft=j == 0 and i > 0, labelsize=size)
        if i == count - 1:
            panel.set_xlabel(
                style.wrap_label(selected[j].name, character_count + 1), size=style.SMALL_FONT_SIZE
            )
        if i == j:
            draw_histogram(panel, selected[i])
            panel.set_yticks([])
            panel.spines["left"].set_visible(False)
            if count > 1:
                style.set_panel_title(
                    panel, style.format_label(selected[i].name, character_count * min(count - i, 3))
                )
            continue
        selected[i].configure_axis(panel.yaxis, character_count)
        if j == 0:
            panel.set_ylabel(
                style.wrap_label(selected[i].name, character_count + 1), size=style.SMALL_FONT_SIZE
            )
        for k, members in enumerate(groups.values()):
            line_style, in_group = style.get_line_style(k), members[drawn]
            (points,) = panel.plot(
                coordinates[j][in_group],
                coordinates[i][in_group],
                line_style["marker"],
                alpha=alpha,
            )
            points.set(color=line_style["color"], **marker_style)
        if not np.isnan(r := _compute_correlation_matrix([selected[i], selected[j]])[0, 1]):
            panel.set_title(f"r = {r:z.2f}", loc="right", size=size, color=style.GRAY, pad=2)
    if by is not None:
        handles = (
            Line2D([], [], **{**style.get_line_style(k), "lw": 0}) for k in range(len(groups))
        )
        style.add_legend(figure, zip(handles, groups, strict=True))
    return figure


def _build_group_masks(sample: PlotData, by: str | None) -> dict[str, Array]:
    """The rows of each colour."""
    if by is None:
        return {"": np.ones(len(sample.frame), bool)}
    (name,) = style.select_names([by], list(sample.frame.columns), "column")
    codes, values = pd.factorize(sample.frame[name], sort=True, use_na_sentinel=False)
    if len(values) > len(style.PALETTE):
        raise TruedagError(
            f"cannot colour by {name}: it has {len(values):,} values",
            hint=f"Choose a column with at most {len(style.PALETTE)}.",
        )
    return {
        f"{name} {'is missing' if pd.isna(value) else f'= {value}'}": codes == code
        for code, value in enumerate(values)
    }


def _compute_correlation_matrix(columns: Sequence[PlotColumn]) -> Array:
    """Over the rows that each pair has. A factor of over two levels has no order, and so none."""
    frame = pd.DataFrame(
        {
            i: column.values * (np.nan if len(column.levels) > 2 else 1)
            for i, column in enumerate(columns)
        }
    )
    return frame.corr().to_numpy()


def _plot_correlation_matrix(columns: Sequence[PlotColumn], title: str, subtitle: str) -> Figure:
    count, matrix = len(columns), _compute_correlation_matrix(columns)
    if np.isnan(matrix).any():
        subtitle += ". Grey: a constant, or a factor of over two levels"
    figure, (axes,) = style.create_figure(title=title, subtitle=subtitle, height=6.4)
    colormap = LinearSegmentedColormap.from_list("r", [style.VERMILION, "white", style.BLUE])
    image = axes.imshow(
        matrix, colormap.with_extremes(bad="#CCCCCC"), vmin=-1, vmax=1, aspect="auto"
    )
    names, size = (
        [style.format_label(column.name, 18) for column in columns],
        min(style.SMALL_FONT_SIZE, 290 / count),
    )
    axes.set_xticks(range(count), names, rotation=90, size=size)
    axes.set_yticks(range(count), names, size=size)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    for i, j in np.argwhere(np.isfinite(matrix)).tolist() if count <= 12 else ():
        axes.text(
            j,
            i,
            f"{matrix[i, j]:z.2f}",
            ha="center",
            va="center",
            size=9,
            color="white" if abs(matrix[i, j]) > 0.75 else style.TEXT_COLOR,
        )
    bar = figure.colorbar(image, ax=axes, shrink=0.6, ticks=[-1, -0.5, 0, 0.5, 1])
    bar.set_label("correlation", size=style.FONT_SIZE, color=style.TEXT_COLOR)
    bar.ax.tick_params(labelsize=style.SMALL_FONT_SIZE, labelcolor=style.TEXT_COLOR)
    return figure
