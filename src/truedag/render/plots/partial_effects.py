"""One fit against its variables: predictions, smooths and partial residuals."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from truedag.empirical import prediction
from truedag.empirical.diagnostics import get_fitted_mask
from truedag.empirical.formula_fit import FormulaFitResult
from truedag.empirical.inference import check_fraction
from truedag.errors import TruedagError
from truedag.estimation.regression_fit import RegressionFit
from truedag.io.dataset import Dataset
from truedag.language.syntax import format_expression
from truedag.language.values import Array, Factor
from truedag.render.plots import style
from truedag.render.plots.candidate_fits import MAX_PANELS, select_first_names

LOCAL_MEAN_STYLE: dict[str, Any] = {
    "color": style.VERMILION,
    "marker": "o",
    "markersize": 3.5,
    "linewidth": 1.2,
    "zorder": 4,
}
_MAX_POINTS = 3_000
_MAX_TICKS = 12
_MAX_DISCRETE_VALUES = 5


def draw_scatter(axes: Axes, x: Array, y: Array) -> None:
    """Draw a scatter plot, subsampled at even steps if there are many rows."""
    step = -(-len(x) // _MAX_POINTS)
    size, alpha = (14, 0.55) if len(x) < 400 else (6, 0.3)
    axes.scatter(x[::step], y[::step], size, style.GRAY, alpha=alpha, lw=0, rasterized=len(x) > 400)


def draw_local_means(axes: Axes, x: Array, y: Array) -> None:
    """Draw the means of `y` in quantile bins of `x`."""
    distinct, bin_indices = np.unique(x, return_inverse=True)
    count = int(np.clip(np.sqrt(len(x)) / 1.5, 2, 15))
    if len(distinct) > count:
        bin_indices = np.searchsorted(np.quantile(x, np.linspace(0, 1, count + 1)[1:-1]), x)
        bin_indices = np.unique(bin_indices, return_inverse=True)[1]
    sizes = np.bincount(bin_indices)
    axes.plot(
        np.bincount(bin_indices, x) / sizes, np.bincount(bin_indices, y) / sizes, **LOCAL_MEAN_STYLE
    )


def _get_numeric_column(data: Dataset, name: str) -> Array:
    column = data.batch.columns[name]
    return np.asarray((column.codes if isinstance(column, Factor) else column)[0], float)


def _configure_x_axis(axes: Axes, result: FormulaFitResult, name: str, fit: RegressionFit) -> Array:
    """Label the x axis, and return the fitted rows' coordinates, jittered if they are discrete."""
    column, x = (
        result.data.batch.columns[name],
        _get_numeric_column(result.data, name)[get_fitted_mask(fit)],
    )
    axes.set_xlabel(style.format_label(name, 30))
    values = np.unique(x)
    if isinstance(column, Factor):
        ticks = values[:: -(-len(values) // _MAX_TICKS)]
        axes.set_xticks(ticks, [style.format_label(column.levels[int(code)], 10) for code in ticks])
    elif len(values) <= _MAX_DISCRETE_VALUES:
        axes.set_xticks(values)
    else:
        return x
    jitter = np.random.default_rng(0).uniform(-0.15, 0.15, len(x))
    return np.asarray(x + jitter * np.diff(values).min(initial=1))


def _draw_curve(
    axes: Axes, x: Array, y: Array, bands: list[tuple[Array, Array]], joined: bool
) -> None:
    if joined:
        for low, high in bands:
            style.draw_band(axes, x, low, high)
        axes.plot(x, y, color=style.BLUE, linewidth=2, zorder=3)
        return
    width = 0.45 * np.diff(x).min(initial=1)
    for low, high in bands:
        axes.bar(x, high - low, width, low, color=style.BLUE, alpha=0.2, linewidth=0)
    axes.hlines(y, x - width / 2, x + width / 2, color=style.BLUE, linewidth=2, zorder=3)
    axes.use_sticky_edges = False


def _is_continuous(grid: Dataset, name: str) -> bool:
    return grid.rows == prediction.GRID_SIZE and not isinstance(grid.batch.columns[name], Factor)


def plot_predictions(
    result: FormulaFitResult, *, x: style.Names = None, level: float = 0.95
) -> Figure:
    """Plot the predicted mean and its bands along each variable of `x`."""
    fit = result.require_mean_model("a plot of predictions")
    formula, fitted_rows = fit.design.formula, get_fitted_mask(fit)
    variables = [
        *dict.fromkeys(
            r.name for r in formula.fixed_part.references if r.name in result.data.batch.columns
        )
    ]
    names, truncation_note = select_first_names(x, variables, "variable", 6)
    others = " The other variables are at their medians or commonest levels." * (len(variables) > 1)
    figure, panels = style.create_grid(
        len(names), max_columns=style.choose_column_count(len(names)), sharey=True,
        title="Predictions", subtitle=f"{result.call}.{others}{truncation_note}",
    )  # fmt: skip
    binary = fit.family.is_binomial and not formula.binomial_counts
    for axes, name in zip(panels, names, strict=True):
        grid = prediction.build_variable_grid(result, name)
        predictions = prediction.compute_bands(result, grid, check_fraction("level", level))
        bands = [
            (predictions["low"], predictions["high"]),
            (predictions["new_low"], predictions["new_high"]),
        ]
        draw_scatter(axes, _configure_x_axis(axes, result, name, fit), fit.data.y[0, fitted_rows])
        _draw_curve(
            axes,
            _get_numeric_column(grid, name),
            predictions["mean"],
            bands[: 2 - binary],
            _is_continuous(grid, name),
        )
    style.set_shared_labels(
        figure, names[0] * (len(names) == 1), format_expression(formula.response)
    )
    keys = [(style.create_patch_handle(style.BLUE, 0.4), f"{100 * level:g}% band of the mean")]
    keys += [(style.create_patch_handle(style.BLUE, 0.2), "of a new observation")] * (not binary)
    style.add_legend(figure, keys)
    return figure


def plot_smooths(result: FormulaFitResult, *, terms: style.Names = None) -> Figure:
    """Plot each smooth term with its 95% band."""
    fit = result.require_mean_model("a plot of smooths")
    names, truncation_note = select_first_names(
        terms, [smooth.name for smooth in fit.design.formula.smooths], "smooth", 9
    )
    return _plot_terms(result, fit, names, "Smooths", truncation_note, residuals=False)


def plot_partial_residuals(result: FormulaFitResult, *, terms: style.Names = None) -> Figure:
    """Plot each term with its partial residuals."""
    fit = result.require_mean_model("a plot of partial residuals")
    names, truncation_note = select_first_names(
        terms, [*fit.design.indices_by_name], "term", MAX_PANELS - 3
    )
    note = f" Means that stray from the line call for another shape.{truncation_note}"
    return _plot_terms(result, fit, names, "Partial residuals", note, residuals=True)


def _plot_terms(
    result: FormulaFitResult,
    fit: RegressionFit,
    names: list[str],
    title: str,
    note: str,
    *,
    residuals: bool,
) -> Figure:
    if fit.diverging.any():
        raise TruedagError("a fit with separation has no curves: some coefficients are infinite")
    figure, panels = style.create_grid(
        len(names), max_columns=style.choose_column_count(len(names)), title=title,
        subtitle=f"{result.call}.{note}",
    )  # fmt: skip
    fitted_rows, terms = get_fitted_mask(fit), {term.name: term for term in fit.design.term_indices}
    for axes, name in zip(panels, names, strict=True):
        columns, (reference, *other_references) = (
            fit.design.indices_by_name[name],
            terms[name].references,
        )
        part, se = (
            values[fitted_rows] for values in prediction.compute_term_component(fit, columns)
        )
        if (
            reference.lag
            or reference.group
            or any(other.name != reference.name for other in other_references)
        ):
            x = exact = fit.design.matrix[0, columns[0], fitted_rows] if len(columns) == 1 else part
            axes.set_xlabel("its value" if len(columns) == 1 else "its fitted part")
        else:
            x, exact = (
                _configure_x_axis(axes, result, reference.name, fit),
                _get_numeric_column(result.data, reference.name)[fitted_rows],
            )
        at, firsts = np.unique(exact, return_index=True)
        drawn_rows = firsts[np.unique(np.linspace(0, len(at) - 1, 400).astype(int))]
        factor = (
            isinstance(result.data.batch.columns[reference.name], Factor)
            or reference.role == "factor"
        )
        half = prediction.compute_critical_value(fit, 0.95) * se[drawn_rows]
        _draw_curve(
            axes,
            exact[drawn_rows],
            part[drawn_rows],
            [(part[drawn_rows] - half, part[drawn_rows] + half)],
            bool(other_references) or not factor,
        )
        if residuals:
            partial_residuals = part + prediction.compute_working_residuals(fit)[fitted_rows]
            draw_scatter(axes, x, partial_residuals)
            if not factor:
                draw_local_means(axes, exact, partial_residuals)
        else:
            style.draw_reference_line(axes, y=0)
            name += f", {fit.solution.smooth_edf[name][0]:.1f} df"
        if name != reference.name:
            style.set_panel_title(axes, style.format_label(name, 66 // min(len(names), 3)))
    scale = (
        format_expression(fit.design.formula.response)
        if fit.link.name == "identity"
        else f"{fit.link.name} of the mean"
    )
    figure.supylabel(
        style.format_label(f"part in {scale}"), size=style.FONT_SIZE, color=style.TEXT_COLOR
    )
    keys = [(style.create_patch_handle(style.BLUE, 0.3), "the fitted term, with its 95% band")]
    style.add_legend(
        figure, [*keys, *[(Line2D([], [], **LOCAL_MEAN_STYLE), "local means")] * residuals]
    )
    return figure
