"""Plots of one analysis: its sampling distributions, and its intervals."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from truedag.formatting import format_number, format_percent
from truedag.language.values import Array
from truedag.render.plots import bins, style
from truedag.render.plots.estimate_series import (
    EFFECT,
    EstimateSeries,
    describe_quantity,
    iterate_estimate_series,
)
from truedag.render.tables import describe_study_size
from truedag.study.measures import Replicates
from truedag.study.records import AnalysisRecord

_MAX_ROWS, _MAX_TERMS, _MAX_PANELS = 40, 8, 32
_INTERVALS_PER_PANEL = 100  # drawn in each panel, so that each stands for one per cent
_NO_REPLICATES = Replicates(*np.empty((4, 0)))


def plot_estimates(
    record: AnalysisRecord, *, candidates: style.Names = None, terms: style.Names = None
) -> Figure:
    """Each candidate's sampling distribution against the truth, with a panel for each term."""
    selected, subtitle = _select_series(record, candidates, terms, _MAX_ROWS)
    by_term: dict[str, list[EstimateSeries]] = {}
    for series in selected:
        by_term.setdefault(series.term, []).append(series)
    has_long_names = any(len(series.candidate) > 40 for series in selected)
    row_height = min(max(3 / max(len(selected), 1), 0.65 if has_long_names else 0.5), 1.9)
    figure, axes = style.create_figure(
        len(by_term) or 1,
        title=record.title or "Sampling distributions",
        subtitle=subtitle,
        height=max(row_height * len(selected) + 1.1 * len(by_term) + 0.2, 2),
        height_ratios=[len(rows) for rows in by_term.values()] or None,
    )
    if not selected:
        return _mark_empty(figure, axes[0])
    for panel, (term, rows) in zip(axes, by_term.items(), strict=True):
        _draw_ridgelines(
            panel, rows, [_get_replicates(record, series).estimate for series in rows], row_height
        )
        panel.set_xlabel(style.wrap_label(f"estimated {describe_quantity(term, record.truth)}", 52))
        if panel is not axes[0]:
            panel.set_title(" ", pad=24)  # separates the truth label from the previous x label
    is_unstable = any(series.measures.unstable for series in selected)
    center = "mean estimate (median, if unstable)" if is_unstable else "mean estimate"
    dot = Line2D([], [], color=style.TEXT_COLOR, marker="o", linestyle="none")
    style.add_legend(figure, [(dot, center)])
    return figure


def _draw_ridgelines(
    axes: Axes, rows: Sequence[EstimateSeries], draws: Sequence[Array], inches: float
) -> None:
    truth, fitted = rows[0].truth, [bins.drop_non_finite(values) for values in draws]
    ranges = [
        bins.compute_robust_range(values, 1.5) if values.size else (truth, truth)
        for values in fitted
    ]
    left, right = bins.pad_range(min(truth, *map(min, ranges)), max(truth, *map(max, ranges)))
    for row, (series, values, (low, high)) in enumerate(zip(rows, fitted, ranges, strict=True)):
        color, floor = style.STATUS_COLORS[series.symbol], -row
        axes.axhline(floor, color=style.GRID_COLOR, linewidth=1, zorder=0)
        if high - low > (right - left) / 100:
            counts, edges = bins.compute_histogram(values, low, high)
            heights = floor + 0.82 * counts / counts.max()
            axes.stairs(heights, edges, baseline=floor, fill=True, color=color, alpha=0.6, lw=0)
        elif values.size:  # too narrow for bars
            axes.vlines((low + high) / 2, floor, floor + 0.82, color=color, linewidth=4, alpha=0.6)
        if (center := series.measures.estimate) is not None:
            axes.plot(center, floor, "o", color=style.TEXT_COLOR, mec="white", ms=8, zorder=4)
        hidden = np.count_nonzero((values < min(low, left)) | (values > max(high, right)))
        annotations = _format_annotations(series, len(draws[row]), values.size, int(hidden))
        max_lines = max(int(inches / 0.19), 2)
        if len(annotations) >= max_lines:
            annotations[max_lines - 2 :] = [", ".join(annotations[max_lines - 2 :])]
        lines = [*_format_verdict_lines(series, max_lines - len(annotations)), *annotations]
        axes.annotate(
            "\n".join(lines),
            (1, floor + 0.02),
            (8, 0),
            xycoords=axes.get_yaxis_transform(),
            textcoords="offset points",
            size=style.SMALL_FONT_SIZE,
            color=style.TEXT_COLOR,
            va="bottom",
        )
    line_count = 3 if inches > 0.6 else 2
    labels = style.abbreviate_names((series.candidate for series in rows), 24 * line_count - 8)
    names = [
        style.wrap_label(f"{series.symbol} {labels[series.candidate]}", 24, line_count)
        for series in rows
    ]
    axes.set_yticks(0.02 - np.arange(len(rows)), names, size=style.FONT_SIZE, va="bottom")
    axes.tick_params(axis="y", length=0, pad=8)
    axes.spines["left"].set_visible(False)
    axes.set(xlim=(left, right), ylim=(1 - len(rows) - 0.12 / inches, 0.95))
    style.draw_reference_line(axes, x=truth)
    axes.annotate(
        f"truth {format_number(truth)}",
        (truth, 1),
        (0, 3),
        xycoords=axes.get_xaxis_transform(),
        textcoords="offset points",
        size=style.FONT_SIZE,
        color=style.TEXT_COLOR,
        ha="center",
    )


def _format_verdict_lines(series: EstimateSeries, max_lines: int) -> list[str]:
    """A line for each fault, or a count of those for which there is no room."""
    kinds = series.verdict.split(", ")
    if len(kinds) > max_lines:
        kinds[max_lines - 1 :] = [f"{kinds[max_lines - 1]} +{len(kinds) - max_lines}"]
    return [style.format_label(kind) for kind in kinds]


def _format_annotations(series: EstimateSeries, total: int, fitted: int, hidden: int) -> list[str]:
    """The bias, and whatever the bars leave out."""
    if not fitted:
        return ["every fit failed"] if total else []
    scale = max(abs(series.truth), series.measures.spread) or None
    bias = series.measures.bias
    annotations = (
        [] if series.measures.biased is None else [f"bias {format_number(bias, scale, sign=True)}"]
    )
    annotations += [f"{total - fitted:,} failed"] * (fitted < total)
    return annotations + [f"{hidden:,} off scale"] * (hidden > total / 500)


def plot_coverage(
    record: AnalysisRecord, *, candidates: style.Names = None, terms: style.Names = None
) -> Figure:
    """Zip plots (Morris, White and Crowther, 2019): intervals, ranked by how far they miss."""
    selected, subtitle = _select_series(record, candidates, terms, _MAX_PANELS)
    extents = {series.term: [series.truth] for series in selected}
    subject = f"{describe_quantity(selected[0].term, record.truth)}; " if len(extents) == 1 else ""
    column_count = style.choose_column_count(len(selected))
    figure, axes = style.create_grid(
        len(selected) or 1,
        max_columns=column_count,
        panel_height=2.5 if column_count < 4 else 2,
        title=record.title or "Coverage",
        subtitle=f"{subject}{subtitle}",
        sharey=True,
    )
    if not selected:
        return _mark_empty(figure, axes[0])
    character_count = 72 // min(column_count, len(selected))
    labels = style.abbreviate_names((s.candidate for s in selected), 3 * character_count - 8)
    spans = []
    for panel, series in zip(axes, selected, strict=True):
        spans.append(
            [series.truth, *_draw_zip_plot(panel, series, _get_replicates(record, series))]
        )
        extents[series.term] += spans[-1]
        coverage_text = (
            "no intervals"
            if series.measures.coverage is None
            else f"{format_percent(series.measures.coverage)} cover"
        )
        style.set_panel_title(
            panel,
            style.wrap_label(labels[series.candidate], character_count, 3)
            + f"\n{series.symbol} {coverage_text}",
        )
        if len(extents) > 1:
            panel.set_xlabel(
                style.format_label(series.term or EFFECT, character_count),
                size=style.SMALL_FONT_SIZE,
            )
    for panel, series, own in zip(axes, selected, spans, strict=True):
        # Panels of one term share a scale, unless that would leave one a sliver.
        span = own if 0 < np.ptp(own) < np.ptp(extents[series.term]) / 8 else extents[series.term]
        panel.set_xlim(bins.pad_range(min(span), max(span)))
        panel.locator_params(axis="x", nbins=3)
    axes[0].set(ylim=(0, 1), yticks=[0, 0.5, 0.95])
    axes[0].yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    style.set_shared_labels(figure, "95% interval" if subject else "", "ranked, nearest first")
    keys = [
        (style.create_patch_handle(style.SKY_BLUE), "covers the truth"),
        (style.create_patch_handle(style.VERMILION), "misses"),
    ]
    style.add_legend(figure, [*keys, (style.create_reference_handle(), "truth")])
    return figure


def _draw_zip_plot(axes: Axes, series: EstimateSeries, draws: Replicates) -> list[float]:
    """Draw the intervals at evenly spaced ranks, and return their robust range."""
    style.draw_reference_line(axes, x=series.truth)
    known = np.isfinite(draws.low) & np.isfinite(draws.high)
    if series.measures.coverage is None or not known.any():
        return []
    low, high = draws.low[known], draws.high[known]
    with np.errstate(all="ignore"):
        distance = np.abs(low + high - 2 * series.truth) / (high - low)  # over 1 for a miss
    count = min(_INTERVALS_PER_PANEL, len(low))
    ranks = (np.arange(count) + 0.5) / count
    drawn = np.argsort(np.nan_to_num(distance))[(ranks * len(low)).astype(int)]
    # The record's coverage decides the colours, as it has already allowed for rounding error.
    colors = [
        style.SKY_BLUE if rank <= series.measures.coverage else style.VERMILION for rank in ranks
    ]
    axes.hlines(ranks, low[drawn], high[drawn], colors=colors, linewidth=1.2)
    if np.array_equal(low, high):  # intervals of no width would not show
        axes.scatter(low[drawn], ranks, 4, colors, marker="s", linewidths=0)
    axes.axhline(0.95, color=style.GRAY, linewidth=0.8)
    return [*bins.compute_robust_range(np.concatenate([low[drawn], high[drawn]]), 1)]


def _select_series(
    record: AnalysisRecord, candidates: style.Names, terms: style.Names, max_count: int
) -> tuple[list[EstimateSeries], str]:
    """Return the series to draw, ordered by term, and a subtitle that notes omissions."""
    all_series = list(iterate_estimate_series(record))
    names = style.select_names(candidates, [c.name for c in record.results], "candidate")
    selected_terms = style.select_names(
        terms, [*dict.fromkeys(series.term or EFFECT for series in all_series)], "term"
    )
    matching = [
        s for s in all_series if s.candidate in names and (s.term or EFFECT) in selected_terms
    ]
    matching.sort(key=lambda s: (selected_terms.index(s.term or EFFECT), names.index(s.candidate)))
    kept = [s for s in matching if (s.term or EFFECT) in selected_terms[:_MAX_TERMS]][:max_count]
    subtitle = describe_study_size(record)
    if record.truth and not record.truth.settled:
        subtitle += ". The simulated truth did not settle"
    if len(kept) < len(matching):
        subtitle += f". The first {len(kept)} of {len(matching)}: choose with candidates= or terms="
    return kept, subtitle


def _get_replicates(record: AnalysisRecord, series: EstimateSeries) -> Replicates:
    return record.draws.get((series.candidate, series.term), _NO_REPLICATES)


def _mark_empty(figure: Figure, axes: Axes) -> Figure:
    axes.set_axis_off()
    style.draw_placeholder(axes, "There are no estimates to draw.")
    return figure
