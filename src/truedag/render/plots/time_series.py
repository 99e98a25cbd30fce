"""Columns through time, each beside its autocorrelation."""

import numpy as np
from matplotlib.figure import Figure

from truedag.language.values import Array
from truedag.render.plots import style
from truedag.render.plots.columns import PlotData
from truedag.spec.limits import MAX_LAG, validate_integer

_MAX_COLUMNS, _MAX_SERIES, _MAX_STEPS = 8, 3, 500


def plot_time_series(
    sample: PlotData, *, columns: style.Names = None, lags: int | None = None
) -> Figure:
    """Plot each column against time, beside its autocorrelation at lags 1 to `lags`."""
    selected, subtitle = sample.select_columns(columns, _MAX_COLUMNS)
    series_index, step, timed = _compute_time_index(sample)
    longest, count = int(step.max()), int(series_index.max()) + 1
    lags = (
        max(min(30, longest // 3), 1)
        if lags is None
        else validate_integer("lags", lags, 1, MAX_LAG)
    )
    lags = min(lags, max(longest - 1, 1))
    if count > _MAX_SERIES:
        subtitle += f". The first {_MAX_SERIES} of {count:,} series are drawn"
    if longest > _MAX_STEPS:
        subtitle += f". The first {_MAX_STEPS:,} steps are drawn"
    figure, axes = style.create_figure(
        len(selected),
        2,
        title=sample.title or "Series",
        subtitle=subtitle,
        height=max(1.45 * len(selected) + 1, 3),
        width_ratios=[2.2, 1],
        sharex="col",
    )
    for trace, bars, column in zip(axes[::2], axes[1::2], selected, strict=True):
        jumps = bool(column.levels) or (column.is_discrete and np.ptp(column.range) == 1)
        for k in range(min(count, _MAX_SERIES)):
            in_series = (series_index == k) & (step <= _MAX_STEPS)
            line = np.full(step[in_series].max(initial=0), np.nan)  # a missing row leaves a gap
            line[step[in_series] - 1] = column.values[in_series]
            trace.plot(
                np.arange(len(line)) + 1,
                line,
                lw=0 if jumps else 1.1,
                marker="." if jumps or np.isnan(line).any() or len(line) < 30 else "",
                ms=4,
            )
        if column.is_discrete:
            column.configure_axis(trace.yaxis, 18)
        style.set_panel_title(trace, style.format_label(column.name))
        bars.set(xlim=(0, lags + 1), ylim=(-1.05, 1.05), yticks=[-1, -0.5, 0, 0.5, 1])
        bars.locator_params(axis="x", integer=True)
        correlations = compute_autocorrelation(column.values, series_index, step, lags)
        if len(column.levels) > 2 or np.isnan(correlations).all():
            style.draw_placeholder(bars, "not defined")
            continue
        bound = style.Z_95 / np.sqrt(len(column.finite_values))
        bars.axhspan(-bound, bound, color=style.GRAY, alpha=0.25, linewidth=0)
        bars.axhline(0, color=style.GRAY, linewidth=0.6)
        bars.set_ylim(max(min(np.nanmin(correlations), -bound, -0.2) - 0.1, -1.05), 1.05)
        bars.vlines(
            np.arange(lags) + 1, 0, correlations, color=style.BLUE, linewidth=min(70 / lags, 4)
        )
    style.set_panel_title(axes[1], "autocorrelation")
    axes[-2].set_xlabel("time" if timed else "row")
    axes[-1].set_xlabel("lag")
    style.add_legend(
        figure,
        [(style.create_patch_handle(style.GRAY, 0.25), "where 95% fall, for independent rows")],
    )
    return figure


def _compute_time_index(sample: PlotData) -> tuple[Array, Array, bool]:
    """Each row's series from 0 and step from 1, and whether the steps are the built-in time."""
    frame, spec = sample.frame, sample.spec
    series_groups = [name for name, group in spec.groups.items() if group.series]
    series_index = (
        frame.groupby(series_groups).ngroup().to_numpy()
        if series_groups
        else np.zeros(len(frame), int)
    )
    if "time" in frame and "time" not in {*spec.nodes, *spec.groups}:
        return series_index, frame["time"].to_numpy(int), True
    return series_index, frame.groupby(series_index).cumcount().to_numpy() + 1, False


def compute_autocorrelation(values: Array, series_index: Array, step: Array, lags: int) -> Array:
    """At lags 1 to `lags`, from the pairs of known values that lie so far apart in one series."""
    known = np.isfinite(values)
    if not known.any() or np.ptp(values[known]) == 0:
        return np.full(lags, np.nan)
    lengths = np.zeros(series_index.max() + 1, int)
    np.maximum.at(lengths, series_index, step)
    # Concatenate the series, separated by gaps of `lags` zeros.
    starts = np.cumsum(lengths + lags) - lengths - lags
    centered, present = np.zeros((2, int((lengths + lags).sum())))
    indices = (starts[series_index] + step - 1)[known]
    centered[indices], present[indices] = values[known] - values[known].mean(), 1
    correlations = np.full(lags + 1, np.nan)
    for lag in range(lags + 1):
        if pairs := present[lag:] @ present[: len(present) - lag]:
            # With no gaps the two counts cancel, which leaves the textbook estimator.
            possible = np.maximum(lengths - lag, 0).sum()
            correlations[lag] = centered[lag:] @ centered[: len(centered) - lag] * possible / pairs
    return np.clip(correlations[1:] / correlations[0], -1, 1)
