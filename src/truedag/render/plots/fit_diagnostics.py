"""Plots of one fit: its coefficients and its residuals. The first kind is the main one."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from scipy.special import ndtri

from truedag.empirical import diagnostics, prediction
from truedag.empirical.formula_fit import FormulaFitResult
from truedag.empirical.inference import check_fraction
from truedag.errors import TruedagError
from truedag.render.plots import bins, candidate_fits, partial_effects, style

_DRAW_COUNT = 4_000


def plot_formula_fit(result: FormulaFitResult, kind: str | None = None, **options: Any) -> Figure:
    """Draw the plot `kind` of one fitted formula; by default its coefficients."""
    kinds: dict[str, Any] = {
        "coefficients": plot_coefficients,
        "draws": plot_draws,
        "traces": plot_traces,
        "ellipse": plot_ellipse,
        "predictions": partial_effects.plot_predictions,
        "smooths": partial_effects.plot_smooths,
        "partial": partial_effects.plot_partial_residuals,
        "residuals": plot_residuals,
        "acf": plot_residual_acf,
    }
    return style.dispatch_plot(kinds, kind, result, **options)


def _select_terms(
    result: FormulaFitResult, terms: style.Names, max_count: int, count: int | None = None
) -> tuple[list[str], str]:
    known = [term for term in result.terms[:count] if term.estimate is not None]
    return candidate_fits.select_first_names(
        terms,
        candidate_fits.list_default_terms(known) if terms is None else [t.term for t in known],
        "term",
        max_count,
    )


def plot_coefficients(result: FormulaFitResult, *, terms: style.Names = None) -> Figure:
    """Draw a forest plot of the coefficients."""
    names, truncation_note = _select_terms(result, terms, 40)
    by_name = {term.term: term for term in result.terms}
    figure, (axes,) = style.create_figure(
        title="Coefficients",
        subtitle=f"{result.call}.{truncation_note}",
        height=0.36 * len(names) + 1.1,
    )
    style.draw_reference_line(axes, x=0)
    for row, name in enumerate(names):
        candidate_fits.draw_interval(axes, row, by_name[name], color=style.BLUE)
    candidate_fits.label_rows(axes, [style.format_label(name, 30) for name in names])
    axes.set_xlabel("estimate and 95% interval")
    return figure


def plot_draws(result: FormulaFitResult, *, terms: style.Names = None) -> Figure:
    """Draw histograms of the coefficients' posterior, or of its normal approximation."""
    names, truncation_note = _select_terms(
        result, terms, candidate_fits.MAX_PANELS, result.coefficient_count
    )
    draws, by_name = (
        prediction.sample_coefficients(result, _DRAW_COUNT, 0),
        {t.term: t for t in result.terms},
    )
    source = "posterior" if result.draws else "normal approximation"
    figure, panels = style.create_grid(
        len(names), max_columns=style.choose_column_count(len(names)), panel_height=1.7,
        title=f"Draws from the coefficients' {source}", subtitle=f"{result.call}.{truncation_note}",
    )  # fmt: skip
    for axes, name in zip(panels, names, strict=True):
        values = draws[name].to_numpy()
        counts, edges = bins.compute_histogram(values, *bins.compute_robust_range(values))
        axes.stairs(counts / counts.max(), edges, fill=True, color=style.BLUE, alpha=0.35)
        candidate_fits.draw_interval(axes, -0.09, by_name[name], color=style.BLUE)
        if edges[0] < 0 < edges[-1]:
            style.draw_reference_line(axes, x=0)
        axes.set(yticks=[], ylim=(-0.2, 1.05))
        axes.spines["left"].set_visible(False)
        candidate_fits.set_term_title(axes, name, len(names))
    style.add_legend(
        figure,
        [(Line2D([], [], color=style.BLUE, marker="o", linewidth=2), "estimate and 95% interval")],
    )
    return figure


def plot_traces(result: FormulaFitResult, *, terms: style.Names = None) -> Figure:
    """Draw the Markov chains of a Bayesian fit."""
    names, _ = _select_terms(result, terms, len(result.terms))
    draws = result.draws or {}
    return candidate_fits.plot_chains(
        {name: draws[name] for name in names if name in draws}, "Traces"
    )


def plot_ellipse(
    result: FormulaFitResult, *, terms: Iterable[str] | None = None, level: float = 0.95
) -> Figure:
    """Draw the joint confidence region of two coefficients, with their separate intervals."""
    known = [
        term.term for term in result.terms[: result.coefficient_count] if term.estimate is not None
    ]
    default_terms = candidate_fits.list_default_terms(result.terms[: result.coefficient_count])
    names = (
        style.select_names(terms, known, "term")
        if terms
        else (default_terms if default_terms[1:] else known)[:2]
    )
    if len(names) != 2:
        raise TruedagError("an ellipse needs two coefficients", hint='Pass terms=["x", "z"].')
    edge = prediction.compute_ellipse(
        result, names[0], names[1], check_fraction("level", level)
    ).to_numpy()
    figure, (axes,) = style.create_figure(
        title=f"The joint {100 * level:g}% confidence region",
        subtitle=f"{result.call}.",
        height=4.8,
    )
    axes.fill(*edge.T, facecolor=(style.BLUE, 0.2), edgecolor=style.BLUE, linewidth=2)
    axes.plot(*edge[:-1].mean(0), "o", color=style.BLUE)
    keys: list[tuple[Any, str]] = [(style.create_patch_handle(style.BLUE, 0.3), "both at once")]
    for comparison_count, dashes, name in ((1, ":", "each alone"), (2, "--", "Bonferroni")):
        (left, right), (low, high) = prediction.compute_intervals(
            result, names, 1 - (1 - level) / comparison_count
        )
        line_style: dict[str, Any] = {
            "color": style.TEXT_COLOR,
            "linestyle": dashes,
            "linewidth": 1.2,
        }
        axes.add_patch(Rectangle((left, low), right - left, high - low, fill=False, **line_style))
        keys.append((Line2D([], [], **line_style), name))
    style.set_shared_labels(figure, *names)
    style.add_legend(figure, keys)
    return figure


def plot_residuals(result: FormulaFitResult) -> Figure:
    """Plot the residuals against the fitted means and, for least squares, the normal quantiles."""
    fit, residuals = (
        result.require_mean_model("a plot of residuals"),
        diagnostics.compute_deviance_residuals(result, "residuals"),
    )
    fitted, normal = fit.mean[0, diagnostics.get_fitted_mask(fit)], fit.family.is_least_squares
    note = "A right model leaves no trend" + ", no funnel, and quantiles on the line" * normal
    figure, axes = style.create_figure(
        1, 1 + normal, title="Residuals", subtitle=f"{result.call}. {note}."
    )
    if not normal:  # unlike deviance residuals, these have a mean of 0 even for rare events
        residuals = fit.compute_residuals("pearson")[0, diagnostics.get_fitted_mask(fit)]
    partial_effects.draw_scatter(axes[0], fitted, residuals)
    partial_effects.draw_local_means(axes[0], fitted, residuals)
    style.draw_reference_line(axes[0], y=0)
    axes[0].set(xlabel="fitted mean", ylabel="residual" if normal else "Pearson residual")
    if normal:
        expected = ndtri((np.arange(len(residuals)) + 0.5) / len(residuals))
        # Evenly along the axis, so that the tails keep their points.
        drawn_rows = np.unique(
            np.searchsorted(expected, np.linspace(expected[0], expected[-1], 399))
        )
        partial_effects.draw_scatter(axes[1], expected[drawn_rows], np.sort(residuals)[drawn_rows])
        lower, upper = np.quantile(residuals, [0.25, 0.75])
        line = (lower + upper) / 2 + expected[[0, -1]] * (upper - lower) / (2 * ndtri(0.75))
        axes[1].plot(expected[[0, -1]], line, **style.DASHED)
        axes[1].set(xlabel="normal quantile", ylabel="residual, in order of size")
    style.add_legend(figure, [(Line2D([], [], **partial_effects.LOCAL_MEAN_STYLE), "local means")])
    return figure


def plot_residual_acf(result: FormulaFitResult, *, lags: int | None = None) -> Figure:
    """Plot the autocorrelation of the residuals."""
    correlations = diagnostics.compute_acf(
        result, max(min(30, result.rows // 4), 1) if lags is None else lags
    )
    figure, (axes,) = style.create_figure(
        title="Autocorrelation of the residuals", subtitle=f"{result.call}.", height=3.3
    )
    bound = style.Z_95 / np.sqrt(result.rows)
    axes.axhspan(-bound, bound, color=style.GRAY, alpha=0.25, linewidth=0)
    axes.axhline(0, color=style.GRAY, linewidth=0.6)
    axes.vlines(
        correlations.index,
        0,
        correlations,
        color=style.BLUE,
        linewidth=min(200 / len(correlations), 5),
    )
    axes.set(xlabel="lag", ylabel="correlation", xlim=(0, len(correlations) + 1))
    axes.set_ylim(
        min(correlations.min(), -bound, -0.2) - 0.05, max(correlations.max(), bound, 0.4) + 0.05
    )
    axes.locator_params(axis="x", integer=True)
    style.add_legend(
        figure,
        [(style.create_patch_handle(style.GRAY, 0.25), "where 95% fall, for independent rows")],
    )
    return figure
