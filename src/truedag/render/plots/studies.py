"""The plots of a simulated study by kind, and the power curves of a sample-size search."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from scipy.special import ndtr, ndtri

from truedag.curves import CurveKind
from truedag.flags import Status
from truedag.formatting import format_percent
from truedag.render import tables
from truedag.render.plots import curves, replicates, style, sweep
from truedag.render.plots.estimate_series import describe_quantity
from truedag.study.records import AnalysisRecord, PowerPoint, PowerRecord, SampleSize, SweepRecord
from truedag.study.serialization import Record

_MAX_PANELS = 32


def plot_study(
    record: Record, kind: str | None = None, *, title: str | None = None, **options: Any
) -> Figure:
    """Draw the plot `kind` of a simulated study; by default the first that its record has."""
    if title is not None:
        record = replace(record, title=str(title))
    if isinstance(record, AnalysisRecord):
        kinds: dict[str, Callable[..., Figure]] = {
            "estimates": replicates.plot_estimates,
            "coverage": replicates.plot_coverage,
            **{name: partial(_plot_design_curves, name) for name in list_design_plots(record)},
        }
        return style.dispatch_plot(kinds, kind, record, **options)
    if isinstance(record, SweepRecord):
        return style.dispatch_plot(sweep.KINDS, kind, record, **options)
    return style.dispatch_plot({"power": plot_power_curves}, kind, record, **options)


def list_design_plots(record: AnalysisRecord) -> list[CurveKind]:
    """Return the kinds of plot that the methods of `record` add to the usual ones."""
    return curves.list_curve_kinds({result.name: result.curves for result in record.results})


def _plot_design_curves(
    kind: CurveKind, record: AnalysisRecord, *, candidates: style.Names = None
) -> Figure:
    subtitle = f"The mean over simulated data sets of {record.n:,} rows."
    curves_by_name = {result.name: result.curves for result in record.results}
    return curves.plot_curves(
        curves_by_name, record.true_curves, kind, record.title, subtitle, candidates=candidates
    )


def plot_power_curves(record: PowerRecord, *, candidates: style.Names = None) -> Figure:
    """Power at each size that was tried, and where it crosses the target."""
    by_name = {size.name: size for size in record.candidates}
    requested = [by_name[name] for name in style.select_names(candidates, [*by_name], "candidate")]
    sizes, has_panels = requested[:_MAX_PANELS], len(requested) > len(style.PALETTE)
    quantity = describe_quantity("", record.truth)
    subtitle = (
        f"Power to detect the {quantity} at the {100 * record.alpha:g}% level, seed {record.seed}"
    )
    if len(sizes) < len(requested):
        subtitle += f". The first {len(sizes)} of {len(requested)}: choose with candidates="
    figure, axes = style.create_grid(
        len(sizes) if has_panels else 1,
        max_columns=4,
        panel_height=2.1,
        title=record.title or "Power",
        subtitle=subtitle,
        sharex=True,
        sharey=True,
    )
    faulty = [size.status not in (Status.SOUND, Status.NO_BIAS_SEEN) for size in sizes]
    labels = style.abbreviate_names((size.name for size in sizes), 32 if has_panels else 44)
    keys: list[tuple[Artist, str]] = []
    if has_panels:
        for panel, size, is_faulty in zip(axes, sizes, faulty, strict=True):
            _draw_power_curve(
                panel, size, record.target, style.assign_status_styles([is_faulty])[0]
            )
            lines = (_format_sample_size(size, record), *[size.verdict] * is_faulty)
            name = style.wrap_label(labels[size.name], 19, 3)
            style.set_panel_title(
                panel, "\n".join([name, *(style.format_label(line, 19) for line in lines)])
            )
    else:
        for size, is_faulty, line_style in zip(
            sizes, faulty, style.assign_status_styles(faulty), strict=True
        ):
            _draw_power_curve(axes[0], size, record.target, line_style)
            fault = f" ({size.verdict})" * is_faulty
            keys.append(
                (
                    Line2D([], [], **line_style),
                    f"{labels[size.name]}{fault}: {_format_sample_size(size, record)}",
                )
            )
    tried = [_get_position(point) for size in sizes for point in size.curve]
    for panel in axes:
        style.set_percent_axis(panel)
        panel.grid(axis="y")
        if tried:
            style.draw_reference_line(panel, y=record.target)
            style.configure_x_scale(
                panel, [min(tried), max(tried)], 3 if has_panels else 8, at_values=False
            )
        else:
            panel.set_xticks([])
    if not tried and not has_panels:
        style.draw_placeholder(
            axes[0], style.wrap_label(f"No size was tried: {sizes[0].message}", 50, 3)
        )
    style.set_shared_labels(figure, x=record.unit, y="power")
    if tried:
        keys += [
            (style.create_reference_handle(), f"the target, {format_percent(record.target)}"),
            (style.create_patch_handle(style.GRAY, 0.25), "95% Monte Carlo band"),
        ]
    style.add_legend(figure, keys)
    return figure


def _format_sample_size(size: SampleSize, record: PowerRecord) -> str:
    if (value := tables.get_power_answer(size)[0]) is not None:
        return f"{record.unit} = {tables.format_power_answer(value)}"
    return "out of reach" if size.curve else "not tried"


def _get_position(point: PowerPoint) -> float:
    return point.n if point.value is None else point.value


def _draw_power_curve(
    axes: Axes, size: SampleSize, target: float, line_style: dict[str, Any]
) -> None:
    if not size.curve:
        return
    n, power, error = np.array(
        sorted((_get_position(p), p.power, p.power_mcse) for p in size.curve)
    ).T
    # Between the sizes that were tried, the probit of power is close to linear in the root of n.
    roots = np.sign(n) * np.sqrt(np.abs(n))
    grid = np.union1d(roots, np.linspace(roots[0], roots[-1], 200))
    between = grid * np.abs(grid)
    low, middle, high = (
        ndtr(np.interp(grid, roots, ndtri(np.clip(probabilities, 1e-4, 1 - 1e-4))))
        for probabilities in (power - style.Z_95 * error, power, power + style.Z_95 * error)
    )
    style.draw_band(axes, between, low, high, line_style["color"])
    axes.plot(between, middle, color=line_style["color"], linestyle=line_style["linestyle"], lw=2)
    axes.plot(n, power, line_style["marker"], color=line_style["color"], ms=5)
    if (answer := tables.get_power_answer(size)[0]) is not None:
        axes.vlines(answer, 0, target, color=line_style["color"], linewidth=1.3, linestyle=":")
