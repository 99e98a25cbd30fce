"""The plots of particular designs: event study, discontinuity, covariate balance and survival."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from truedag.curves import Curve, CurveKind
from truedag.errors import TruedagError, format_list
from truedag.render.plots import style

TITLES = {
    CurveKind.EVENT_STUDY: "Event study",
    CurveKind.DISCONTINUITY: "Discontinuity",
    CurveKind.BALANCE: "Covariate balance",
    CurveKind.SURVIVAL: "Survival",
}
CAPTIONS = {
    CurveKind.EVENT_STUDY: "The effect by time since adoption. Under parallel trends it is 0 "
    "before adoption.",
    CurveKind.DISCONTINUITY: "Points are binned means, and lines are the local fits. The effect is "
    "the jump at the cutoff.",
    CurveKind.BALANCE: "Each covariate's standardized mean difference between the exposure groups. "
    "The shaded range is within 0.1 of 0.",
    CurveKind.SURVIVAL: "The probability of no event so far, had every row one exposure value.",
}
_AXIS_LABELS = {
    CurveKind.EVENT_STUDY: ("time since adoption", "effect"),
    CurveKind.DISCONTINUITY: ("running variable", "outcome"),
    CurveKind.BALANCE: ("standardized mean difference", ""),
    CurveKind.SURVIVAL: ("time", "event-free"),
}
# Blue and vermilion are reserved for verdicts.
_SERIES_STYLES: Sequence[Mapping[str, Any]] = (
    {"color": style.GRAY, "marker": "o"},
    {"color": "#54278F", "marker": "s"},
    {"color": "#8C6D31", "marker": "D"},
)
_MAX_PANELS, _MAX_COVARIATES = 12, 40


def list_curve_kinds(curves_by_name: Mapping[str, Sequence[Curve]]) -> list[CurveKind]:
    """Return the kinds of plot for which some candidate has a curve."""
    return [*dict.fromkeys(curve.kind for curves in curves_by_name.values() for curve in curves)]


def plot_curves(
    curves_by_name: Mapping[str, Sequence[Curve]],
    true_curves: Sequence[Curve],
    kind: CurveKind,
    title: str = "",
    subtitle: str = "",
    *,
    candidates: style.Names = None,
) -> Figure:
    """Draw one panel for each candidate that has curves of `kind`.

    Parameters
    ----------
    curves_by_name : mapping of str to sequence of Curve
        Each candidate's curves, of any kind.
    true_curves : sequence of Curve
        Drawn dashed in every panel; empty for real data.
    kind : CurveKind
    title, subtitle : str, optional
    candidates : str or iterable of str, optional
        The candidates to draw; by default all.

    Raises
    ------
    TruedagError
        If no candidate has such a curve.
    """
    panels = {
        name: curves
        for name in style.select_names(candidates, [*curves_by_name], "candidate")
        if (curves := [curve for curve in curves_by_name[name] if curve.kind == kind])
    }
    if not panels:
        raise TruedagError(f"no candidate has a {kind} plot")
    omitted = [name for name in curves_by_name if name not in panels]
    if omitted and candidates is None and kind == CurveKind.SURVIVAL:
        subtitle += f" There are no curves for {format_list(omitted, 'or', 4)}."
    if len(panels) > _MAX_PANELS:
        subtitle += f" The first {_MAX_PANELS} of {len(panels)}: choose with candidates="
        panels = dict([*panels.items()][:_MAX_PANELS])
    all_curves = [curve for curves in panels.values() for curve in curves]
    covariates = _select_covariates(all_curves) if kind == CurveKind.BALANCE else []
    if len(covariates) == _MAX_COVARIATES:
        subtitle += f" The {_MAX_COVARIATES} least balanced covariates."
    column_count = min(style.choose_column_count(len(panels)), len(panels), 3)
    figure, axes = style.create_grid(
        len(panels),
        max_columns=column_count,
        panel_height=max(2.6, 0.24 * len(covariates) + 1),
        title=title or TITLES[kind],
        subtitle=subtitle,
        sharex=True,
        sharey=True,
    )
    series_styles = {
        label: _SERIES_STYLES[(index + (kind == CurveKind.EVENT_STUDY)) % len(_SERIES_STYLES)]
        for index, label in enumerate(dict.fromkeys(curve.label for curve in all_curves))
    }
    truths = [curve for curve in true_curves if curve.kind == kind]
    estimated_x = [] if covariates else [float(x) for curve in all_curves for x in curve.x]
    width = 70 // column_count
    labels = style.abbreviate_names(panels, 2 * width - 4)
    for panel, (name, curves) in zip(axes, panels.items(), strict=True):
        style.set_panel_title(panel, style.wrap_label(labels[name], width))
        if covariates:
            _draw_balance(panel, curves, covariates, series_styles)
            continue
        for curve in curves:
            _draw_curve(panel, curve, series_styles[curve.label])
        for curve in truths:
            x, y = np.array([curve.x, curve.y], float)
            is_estimated = (x >= min(estimated_x)) & (x <= max(estimated_x))
            panel.plot(x[is_estimated], y[is_estimated], **style.DASHED)
        panel.grid(axis="y")
        if kind == CurveKind.SURVIVAL:
            style.set_percent_axis(panel)
        elif kind == CurveKind.DISCONTINUITY:
            fits = [{*curve.x} for curve in curves if not curve.is_scatter]
            for cutoff in set.intersection(*fits) if len(fits) == 2 else ():
                panel.axvline(float(cutoff), color=style.GRAY, linewidth=1, linestyle=":")
        elif kind == CurveKind.EVENT_STUDY:
            panel.axhline(0, color=style.GRAY, linewidth=0.8)
            panel.axvspan(min(*estimated_x, 0) - 0.5, -0.5, color=style.GRID_COLOR, alpha=0.5)
            panel.xaxis.set_major_locator(MaxNLocator(7, integer=True))
    axis_labels = max((curve.axis_labels for curve in all_curves), key=len)
    style.set_shared_labels(figure, *(axis_labels or _AXIS_LABELS[kind]))
    entries: list[tuple[Artist, str]] = [
        (Line2D([], [], **series_style), label) for label, series_style in series_styles.items()
    ]
    entries += [(style.create_reference_handle(), "truth")] * bool(truths)
    if not covariates and any(curve.low for curve in all_curves):
        entries.append((style.create_patch_handle(style.GRAY, 0.25), "95% band"))
    style.add_legend(figure, [entry for entry in entries if entry[1]])
    return figure


def _draw_curve(axes: Axes, curve: Curve, series_style: Mapping[str, Any]) -> None:
    x, y, color = np.array(curve.x, float), np.array(curve.y, float), series_style["color"]
    if curve.is_scatter:
        axes.plot(x, y, linestyle="none", markersize=4, **series_style)
        return
    marker = series_style["marker"] if curve.kind == CurveKind.EVENT_STUDY else ""
    axes.plot(x, y, color=color, marker=marker, linewidth=2)
    if curve.low:
        style.draw_band(axes, x, np.array(curve.low, float), np.array(curve.high, float), color)


def _select_covariates(curves: Sequence[Curve]) -> list[float | str]:
    """Return the covariates to draw, the least balanced first."""
    imbalance: dict[float | str, float] = {}
    for curve in curves:
        for name, value in zip(curve.x, curve.y, strict=True):
            imbalance[name] = max(imbalance.get(name, 0), abs(value or 0))
    return sorted(imbalance, key=lambda name: -imbalance[name])[:_MAX_COVARIATES]


def _draw_balance(
    axes: Axes,
    curves: Sequence[Curve],
    covariates: Sequence[float | str],
    series_styles: Mapping[str, Mapping[str, Any]],
) -> None:
    """Draw a Love plot: one row for each covariate."""
    rows = -np.arange(len(covariates))
    axes.axvspan(-0.1, 0.1, color=style.GRID_COLOR, alpha=0.6, linewidth=0)
    axes.axvline(0, color=style.GRAY, linewidth=0.8)
    for curve in curves:
        differences = dict(zip(curve.x, curve.y, strict=True))
        values = np.array([differences.get(name) for name in covariates], float)
        axes.plot(values, rows, linestyle="none", markersize=7, **series_styles[curve.label])
    labels = style.abbreviate_names(map(str, covariates), 28).values()
    axes.set_yticks(rows, [style.format_label(label) for label in labels])
    axes.set_ylim(0.4 - len(covariates), 0.6)
    axes.grid(axis="y")
