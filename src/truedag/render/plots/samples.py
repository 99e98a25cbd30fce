"""Plots of one data set. The first is the main one."""

import math
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from truedag.errors import TruedagError
from truedag.render.plots import style
from truedag.render.plots.columns import PlotData, draw_histogram
from truedag.render.plots.pairs import plot_pairs
from truedag.render.plots.time_series import plot_time_series
from truedag.spec.model import Spec

_MAX_HISTOGRAMS = 32


def plot_sample(
    frame: pd.DataFrame,
    kind: str | None = None,
    *,
    spec: Spec,
    title: str | None = None,
    **options: Any,
) -> Figure:
    """Draw the plot `kind` of a sampled `frame`: "pairs", "histograms" or "series"."""
    if frame.empty:
        raise TruedagError("the data set has no rows to draw", hint="Raise n, or loosen select.")
    kinds = {"pairs": plot_pairs, "histograms": plot_histograms, "series": plot_time_series}
    return style.dispatch_plot(
        kinds, kind, PlotData(frame, spec, spec.title if title is None else str(title)), **options
    )


def plot_histograms(sample: PlotData, *, columns: style.Names = None) -> Figure:
    """Draw a histogram of each column."""
    selected, subtitle = sample.select_columns(columns, _MAX_HISTOGRAMS)
    column_count = style.choose_column_count(len(selected))
    figure, axes = style.create_grid(
        len(selected),
        max_columns=column_count,
        height=math.ceil(len(selected) / column_count) * (2 if column_count < 4 else 1.35) + 0.7,
        title=sample.title or "Histograms",
        subtitle=subtitle,
    )
    character_count = 68 // min(column_count, len(selected))
    for panel, column in zip(axes, selected, strict=True):
        draw_histogram(panel, column)
        column.configure_axis(panel.xaxis, character_count)
        style.set_panel_title(
            panel,
            "\n".join([style.format_label(column.name, character_count), *column.omission_notes]),
        )
    style.set_shared_labels(figure, y="rows")
    return figure
