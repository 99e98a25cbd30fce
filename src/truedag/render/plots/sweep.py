"""Plots of a sweep: one measure against one setting, with its Monte Carlo band."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from truedag.errors import TruedagError, format_list
from truedag.render.plots import style
from truedag.render.plots.estimate_series import (
    EFFECT,
    EstimateSeries,
    describe_quantity,
    iterate_estimate_series,
)
from truedag.render.tables import FAULT_SYMBOL
from truedag.study.measures import Measures
from truedag.study.records import SweepRecord

# A point's value in each dimension: the settings, and these two, which are not valid param names.
type _Coordinates = Mapping[str, Any]
_CANDIDATE, _TERM = "`candidate", "`term"
_MAX_PANELS, _MAX_MARKERS = 32, 30


@dataclass(frozen=True)
class _Measure:
    label: str
    get_value_and_error: Callable[
        [Measures], tuple[float | None, float | None]
    ]  # with its Monte Carlo error
    reference_value: float | None = None
    reference_label: str = ""
    is_fraction: bool = False


_MEASURES = {
    "estimates": _Measure("mean estimate", lambda m: (m.estimate, m.bias_mcse)),
    "bias": _Measure("bias", lambda m: (m.bias, m.bias_mcse), 0, "no bias"),
    "coverage": _Measure(
        "coverage of 95% intervals", lambda m: (m.coverage, m.coverage_mcse), 0.95, "95%", True
    ),
    "power": _Measure("power", lambda m: (m.power, m.power_mcse), 0.8, "80%", True),
    "rmse": _Measure("RMSE", lambda m: (m.rmse, m.rmse_mcse)),
    "sd": _Measure("sd of the estimates", lambda m: (m.empirical_se, m.empirical_se_mcse)),
}


def _plot_sweep(
    kind: str,
    record: SweepRecord,
    *,
    x: str | None = None,
    at: Mapping[str, float | Sequence[float]] | None = None,
    candidates: style.Names = None,
    terms: style.Names = None,
) -> Figure:
    measure, settings = _MEASURES[kind], list(record.cells[0].settings)
    points, levels = _select_points(record, at or {}, candidates, terms)
    x_name = max(settings, key=lambda name: len(levels[name]))
    if x is not None:
        (x_name,) = style.select_names([x], settings, "setting")
    others = [name for name in (_TERM, _CANDIDATE, *settings) if name != x_name]
    fixed = [name for name in others if len(levels[name]) == 1]
    # Color encodes the candidate or else a setting. The other dimensions are facets.
    colorable = (name for name in others[1:] if 1 < len(levels[name]) <= len(style.PALETTE))
    hue = next(colorable, None)
    facets = [name for name in others if name not in (hue, *fixed)]
    thinned = _subsample_facets(levels, facets)
    panels = list(product(*(levels[name] for name in facets)))
    lines: dict[tuple[Any, ...], list[tuple[float, EstimateSeries]]] = {}
    for coordinates, series in points:
        lines.setdefault(
            (*(coordinates[name] for name in facets), hue and coordinates[hue]), []
        ).append((coordinates[x_name], series))
    line_styles = _assign_line_styles(hue, levels[hue] if hue else [None], points)
    panels = [
        combination
        for combination in panels
        if any((*combination, value) in lines for value in line_styles)
    ]

    first = record.cells[0].analysis
    descriptions = [
        describe_quantity(points[0][1].term, first.truth)
        if name == _TERM
        else _format_coordinate(name, levels[name][0])
        for name in fixed
    ]
    if _CANDIDATE in fixed:
        descriptions[fixed.index(_CANDIDATE)] = f"candidate {levels[_CANDIDATE][0]}"
    descriptions.append(f"{first.replicates:,} data sets at each point, seed {record.seed}")
    subtitle = "; ".join(descriptions)
    if thinned:
        subtitle += (
            f". Only some values of {format_list(thinned)} fit: "
            "choose with at=, terms= or candidates="
        )
    column_count = len(levels[facets[-1]]) if len(facets) > 1 else 0
    if not 1 < column_count <= 4 or len(panels) % column_count:
        column_count = style.choose_column_count(len(panels))
    figure, axes = style.create_grid(
        len(panels),
        max_columns=column_count,
        panel_height=2.1 if column_count < 4 else 1.6 + 0.15 * len(facets),
        title=record.title or "Sweep",
        subtitle=subtitle,
        sharex=True,
        sharey=measure.is_fraction or _TERM not in facets,
    )
    columns, scales = min(column_count, len(panels)), dict[Any, Axes]()
    width = 70 // columns
    labels = style.abbreviate_names(levels[_CANDIDATE], 3 * width - 8)
    for panel, facet_values in zip(axes, panels, strict=True):
        names = [
            style.wrap_label(labels[value], width, 3)
            if facet == _CANDIDATE
            else style.format_label(_format_coordinate(facet, value), width)
            for facet, value in zip(facets, facet_values, strict=True)
        ]
        style.set_panel_title(panel, (", " if len(", ".join(names)) <= width else "\n").join(names))
        if facets[:1] == [_TERM] and not measure.is_fraction and facet_values[0] in scales:
            panel.sharey(scales[facet_values[0]])
        scales.setdefault(facet_values[0] if facet_values else None, panel)
        for value, line_style in line_styles.items():
            if curve_points := sorted(
                lines.get((*facet_values, value), ()), key=lambda point: point[0]
            ):
                curve_style = (
                    line_style
                    if hue
                    else style.assign_status_styles(
                        [_is_majority_faulty(s for _, s in curve_points)]
                    )[0]
                )
                _draw_curve(panel, curve_points, kind, curve_style)
        if measure.reference_value is not None:
            style.draw_reference_line(panel, y=measure.reference_value)
        if measure.is_fraction:
            style.set_percent_axis(panel)
        panel.grid(axis="y")
        style.configure_x_scale(panel, levels[x_name], max_ticks=max(10 // columns, 3))
    y = measure.label
    if kind == "estimates" and any(series.measures.unstable for _, series in points):
        y += " (median, if unstable)"
    style.set_shared_labels(figure, x=x_name, y=y)
    style.add_legend(
        figure, _build_legend_entries(hue, line_styles, measure, kind, points, len(levels[x_name]))
    )
    return figure


def _select_points(
    record: SweepRecord, at: Mapping[str, Any], candidates: style.Names, terms: style.Names
) -> tuple[list[tuple[_Coordinates, EstimateSeries]], dict[str, list[Any]]]:
    """Return each selected estimate with its coordinates, and the values of each dimension."""
    points: list[tuple[_Coordinates, EstimateSeries]] = [
        ({**cell.settings, _CANDIDATE: series.candidate, _TERM: series.term or EFFECT}, series)
        for cell in record.cells
        for series in iterate_estimate_series(replace(cell.analysis, suggestion=None))
    ]
    if not isinstance(at, Mapping):
        raise TruedagError("at must map settings to values", hint='Give, say, at={"n": 100}.')
    if not points:
        raise TruedagError("the sweep has no estimates to draw")
    selected = {
        name: [*dict.fromkeys(coordinates[name] for coordinates, _ in points)]
        for name in points[0][0]
    }
    selected[_CANDIDATE] = style.select_names(candidates, selected[_CANDIDATE], "candidate")
    selected[_TERM] = style.select_names(terms, selected[_TERM], "term")
    for name, values in at.items():
        style.select_names([name], list(record.cells[0].settings), "setting")
        known = {f"{value:.10g}": value for value in selected[name]}
        requested = (f"{v:.10g}" if isinstance(v, float) else v for v in np.ravel(values).tolist())
        selected[name] = [
            known[text] for text in style.select_names(requested, [*known], f"cell with {name} =")
        ]
    allowed = {name: set(values) for name, values in selected.items()}
    points = [point for point in points if all(v in allowed[k] for k, v in point[0].items())]
    if not points:
        raise TruedagError("none of these candidates estimates these terms")
    present = {name: {coordinates[name] for coordinates, _ in points} for name in selected}
    return points, {k: [v for v in values if v in present[k]] for k, values in selected.items()}


def _subsample_facets(levels: dict[str, list[Any]], facets: Sequence[str]) -> list[str]:
    """Drops values evenly until the panels fit, and returns the dimensions that lost some."""
    counts = {name: len(levels[name]) for name in facets}
    while math.prod(counts.values()) > _MAX_PANELS:
        counts[max(counts, key=counts.__getitem__)] -= 1
    thinned = [name for name in facets if counts[name] < len(levels[name])]
    for name in thinned:
        kept = np.linspace(0, len(levels[name]) - 1, counts[name]).round().astype(int)
        levels[name] = [levels[name][i] for i in kept]
    return [name.removeprefix("`") for name in thinned]


def _format_coordinate(dimension: str, value: Any) -> str:
    return str(value) if dimension in (_CANDIDATE, _TERM) else f"{dimension} = {value:,.10g}"


def _is_majority_faulty(all_series: Iterable[EstimateSeries]) -> bool:
    return bool(np.mean([series.symbol == FAULT_SYMBOL for series in all_series]) > 0.5)


def _assign_line_styles(
    hue: str | None, values: Sequence[Any], points: Sequence[tuple[_Coordinates, EstimateSeries]]
) -> dict[Any, dict[str, Any]]:
    if hue != _CANDIDATE:
        return dict(zip(values, style.assign_ordinal_styles(len(values)), strict=True))
    faulty = [_is_majority_faulty(s for _, s in points if s.candidate == name) for name in values]
    return dict(zip(values, style.assign_status_styles(faulty), strict=True))


def _draw_curve(
    axes: Axes,
    points: Sequence[tuple[float, EstimateSeries]],
    kind: str,
    line_style: dict[str, Any],
) -> None:
    measure, xs = _MEASURES[kind], np.array([x for x, _ in points])
    values, errors = np.array(
        [measure.get_value_and_error(series.measures) for _, series in points], float
    ).T
    low, high = values - style.Z_95 * errors, values + style.Z_95 * errors
    if measure.is_fraction:
        low, high = np.clip(low, 0, 1), np.clip(high, 0, 1)
    if len(xs) > 1:
        style.draw_band(axes, xs, low, high, line_style["color"])
    else:
        axes.vlines(xs, low, high, color=line_style["color"], alpha=0.2, linewidth=14)
    axes.plot(xs, values, color=line_style["color"], linestyle=line_style["linestyle"], linewidth=2)
    if len(xs) <= _MAX_MARKERS:
        faulty = np.array([series.symbol == FAULT_SYMBOL for _, series in points])
        for rows, face in ((~faulty, line_style["color"]), (faulty, "white")):
            axes.plot(
                xs[rows],
                values[rows],
                line_style["marker"],
                color=line_style["color"],
                mfc=face,
                mew=1.5,
            )
    if kind == "estimates":
        axes.plot(
            xs,
            [series.truth for _, series in points],
            **style.DASHED,
            marker="_" if len(xs) == 1 else "",
            ms=30,
        )


def _build_legend_entries(
    hue: str | None,
    line_styles: Mapping[Any, dict[str, Any]],
    measure: _Measure,
    kind: str,
    points: Sequence[tuple[_Coordinates, EstimateSeries]],
    steps: int,
) -> list[tuple[Artist, str]]:
    names = [_format_coordinate(hue, value) for value in line_styles] if hue else []
    labels = style.abbreviate_names(names, 70).values()
    keys: list[tuple[Artist, str]] = [
        (Line2D([], [], **line_style), label)
        for label, line_style in zip(labels, line_styles.values(), strict=False)
    ]
    if name := "truth" if kind == "estimates" else measure.reference_label:
        keys.append((style.create_reference_handle(), name))
    keys.append((style.create_patch_handle(style.GRAY, 0.25), "95% Monte Carlo band"))
    if steps <= _MAX_MARKERS and any(series.symbol == FAULT_SYMBOL for _, series in points):
        hollow = Line2D([], [], color=style.GRAY, marker="o", mfc="white", mew=1.5, ls="none")
        keys.append((hollow, "hollow: has a fault"))
    return keys


KINDS: Mapping[str, Callable[..., Figure]] = {
    kind: partial(_plot_sweep, kind) for kind in _MEASURES
}
