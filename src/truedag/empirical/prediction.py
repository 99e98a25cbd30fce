"""Predictions, partial effects and joint inference from one fit."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_scalar
from scipy import special

from truedag.empirical.diagnostics import get_fitted_mask
from truedag.empirical.formula_fit import FormulaFitResult, read_formula_columns
from truedag.empirical.inference import measure_overdispersion
from truedag.errors import TruedagError, suggest_closest_name
from truedag.estimation.design.model_frame import ModelFrame
from truedag.estimation.design.response import build_model_data
from truedag.estimation.estimates import compute_interval
from truedag.estimation.formula.references import find_references
from truedag.estimation.inference.term_selection import match_terms
from truedag.estimation.mixed.fits import MixedModelFit
from truedag.estimation.regression_fit import RegressionFit
from truedag.io.dataset import Dataset
from truedag.language.syntax import Expr
from truedag.language.values import Array, Column, Factor

GRID_SIZE = 120
_CRPS_DRAWS = 4_000_000  # over all rows


def compute_critical_value(
    fit: RegressionFit, level: float, contrast: Array | None = None
) -> float:
    """Return the two-sided t or normal critical value for `contrast` (default: the intercept)."""
    df = fit.compute_df(np.eye(1, len(fit.names)) if contrast is None else contrast)
    probability = 0.5 + level / 2
    return float(special.ndtri(probability) if df is None else special.stdtrit(df[0], probability))


@np.errstate(all="ignore")
def compute_bands(result: FormulaFitResult, data: Dataset, level: float) -> dict[str, Array]:
    """Return the mean, its confidence band and the prediction band, on the response scale."""
    fit = result.require_mean_model("predict")
    mean, se, low, high = _predict_means(fit, data, level)
    distribution, unit = _build_predictive_distribution(result, data, mean, se)
    new_low, new_high = (distribution.ppf(0.5 + side * level / 2) / unit for side in (-1, 1))
    return {
        "mean": mean,
        "se": se,
        "low": low,
        "high": high,
        "new_low": new_low,
        "new_high": new_high,
    }


def read_prediction_rows(result: FormulaFitResult, source: Any, *, scored: bool = False) -> Dataset:
    """Read the predictors, and if `scored` the response. None stands for the fitted table."""
    if source is None:
        return result.data
    if isinstance(source, pd.Series | Mapping) and all(map(is_scalar, dict(source).values())):
        source = pd.DataFrame([source])  # one row
    regression = result.definition
    formula = regression.formula
    references = [*formula.fixed_part.references, *(formula.response_references if scored else ())]
    references += [
        reference
        for term in formula.random
        for slope in term.slopes
        for reference in slope.references
    ]
    optional = [*(formula.response_references if formula.binomial_counts else ())]
    optional += find_references(regression.weights) if regression.weights else ()
    names = {"", *(reference.name for reference in (*references, *optional))}
    codes = [
        f"{name}={code}" for name, code in result.options.list_missing_codes() if name in names
    ]
    options = replace(result.options, missing_values=codes, sheet=None)
    return read_formula_columns(
        source,
        options,
        references,
        result.series,
        fitted_data=result.data,
        optional=optional,
    )


@np.errstate(all="ignore")
def _predict_means(fit: RegressionFit, data: Dataset, level: float) -> tuple[Array, ...]:
    if fit.diverging.any():
        raise TruedagError("a fit with separation cannot predict: some coefficients are infinite")
    eta, se = (values[0] for values in fit.predict(data.batch))
    half_width = compute_critical_value(fit, level) * se
    predictors = eta + np.array([[0], [-1], [1]]) * half_width
    if isinstance(fit, MixedModelFit) and (density := fit.family.log_density):  # for a new group
        means, slopes, _ = density.integrate_mean(predictors, _compute_group_variance(fit, data))
    else:
        means, slopes = fit.link.compute_mean_and_slope(predictors)
    mean, *limits = means
    slope = np.broadcast_to(slopes, predictors.shape)[0]
    if fit.link.name == "inverse":  # decreasing, with a pole at 0
        limits = [limits[1], np.where(limits[0] < 0, np.inf, limits[0])]
    return mean, np.abs(slope) * se, *limits


def _compute_group_variance(fit: MixedModelFit, data: Dataset) -> Array:
    """Return the variance that a new group adds to the linear predictor, as (1, rows or 1)."""
    design = replace(fit.build_design_for(data.batch), formula=fit.design.formula)
    return fit.compute_random_variance(replace(fit.data, design=design))


def _evaluate_optional(data: Dataset, expr: Expr | None, default: float) -> Any:
    references = find_references(expr) if expr else ()
    if expr is None or any(reference.name not in data.batch.columns for reference in references):
        return default
    frame = ModelFrame.from_batch(data.batch, references)
    return np.where(frame.ones > 0, frame.evaluate_column(expr), np.nan)[0]


def _build_predictive_distribution(
    result: FormulaFitResult, data: Dataset, mean: Array, se: Array
) -> tuple[Any, Any]:
    """Return a new observation's distribution, and the trials that convert it to a proportion.

    Its variance is the family's own plus that of the estimated mean.
    """
    fit, regression = result.require_mean_model("predict"), result.definition
    family, counts = fit.family, regression.formula.binomial_counts
    trials = sum(_evaluate_optional(data, part, np.nan) for part in counts) if counts else 1.0
    weights = _evaluate_optional(data, regression.weights, 1.0) if family.has_scale else 1.0
    parameter = None if fit.dispersion_parameter is None else fit.dispersion_parameter.item()
    dispersion = (fit.se_type != "model" and measure_overdispersion(fit)) or fit.dispersion[0]
    variance = family.compute_variance(mean, parameter) * dispersion / weights + se**2
    if isinstance(fit, MixedModelFit):  # for a row of a new group
        added = _compute_group_variance(fit, data)[0]
        if family.is_count:  # the variance of a lognormal mean, and its effect on a negbin's own
            added = mean**2 * np.expm1(added) * (1 + 1 / (parameter or np.inf))
        variance += added
        if counts:  # the groups make successes overdispersed, which a binomial band would ignore
            trials = np.full_like(mean, np.nan)
    df = fit.df_resid[0]
    return family.build_predictive_distribution(mean, variance, df=df, trials=trials), trials


@np.errstate(all="ignore")
def compute_crps(result: FormulaFitResult, source: Any) -> float:
    """Return the mean over rows of E|Y - y| - E|Y - Y'| / 2, for independent draws Y and Y'."""
    fit, data = result.require_mean_model("crps"), read_prediction_rows(result, source, scored=True)
    references = (
        *fit.design.formula.response_references,
        *fit.design.formula.fixed_part.references,
    )
    frame = fit.data.frame if source is None else fit.data.frame.with_batch(data.batch, references)
    y = build_model_data(replace(fit.design, frame=frame), fit.family, None).y[0]
    mean, se, *_ = _predict_means(fit, data, 0.95)
    distribution, unit = _build_predictive_distribution(result, data, mean, se)
    sd = distribution.std() / unit
    if not (mask := (frame.ones[0] > 0) & np.isfinite(sd)).any():
        raise TruedagError("crps needs complete rows, and a method that gives them a distribution")
    if fit.family.is_least_squares:
        z = (y - mean)[mask] / sd[mask]
        density = np.exp(-z * z / 2) / math.sqrt(2 * math.pi)
        scores = sd[mask] * (z * (2 * special.ndtr(z) - 1) + 2 * density - 1 / math.sqrt(math.pi))
        return float(scores.mean())
    shapes = [np.broadcast_to(part, mask.shape)[mask] for part in distribution.args]
    scale = {key: part[mask] for key, part in distribution.kwds.items()}
    if fit.family.is_binomial:
        shapes[0] = unit = shapes[0].astype(int)
    size = (2, max(_CRPS_DRAWS // 2 // mask.sum(), 1), mask.sum())
    draws = (
        distribution.dist.rvs(*shapes, **scale, size=size, random_state=np.random.default_rng(0))
        / unit
    )
    return float(np.abs(draws - y[mask]).mean() - np.abs(draws[0] - draws[1]).mean() / 2)


def build_variable_grid(result: FormulaFitResult, variable: str) -> Dataset:
    """Return rows in which `variable` spans its range, with the others at their median or mode."""
    fit = result.require_mean_model("a curve")
    if any(reference.lag or reference.group for reference in fit.design.formula.references):
        raise TruedagError("with lag(), within() or between(), rows cannot be varied one by one")
    mask, columns = get_fitted_mask(fit), dict[str, Column]()
    factors = {
        reference.name for reference in fit.design.formula.references if reference.role == "factor"
    }
    selected = result.data.batch.columns[variable]
    grid = np.unique((selected.codes if isinstance(selected, Factor) else selected)[0, mask])
    if not (isinstance(selected, Factor) or variable in factors) and len(grid) > 2:
        grid = np.linspace(grid[0], grid[-1], GRID_SIZE)
    for name, column in result.data.batch.columns.items():
        values = (column.codes if isinstance(column, Factor) else column)[0, mask]
        if isinstance(column, Factor) or name in factors:
            distinct, counts = np.unique(values, return_counts=True)
            typical = distinct[counts.argmax()]
        else:
            typical = np.quantile(values, 0.5, method="lower")
        filled = (grid if name == variable else np.full(len(grid), typical))[None]
        columns[name] = Factor(filled, column.levels) if isinstance(column, Factor) else filled
    batch = replace(result.data.batch, row_count=len(grid), mask=None, series=None, study_cache={})
    return Dataset(batch, pd.RangeIndex(len(grid)), np.arange(len(grid))).with_columns(columns)


def compute_term_component(fit: RegressionFit, columns: list[int]) -> tuple[Array, Array]:
    """Return the centered contribution of `columns` to the linear predictor, and its se."""
    center = fit.design.matrix[0][columns][:, get_fitted_mask(fit)].mean(1, keepdims=True)
    matrix = fit.design.matrix[0][columns] - center
    covariance = fit.covariance[0][np.ix_(columns, columns)]
    variance = (covariance @ matrix * matrix).sum(0)
    return fit.solution.beta[0, columns] @ matrix, np.sqrt(np.maximum(variance, 0))


@np.errstate(all="ignore")
def compute_working_residuals(fit: RegressionFit) -> Array:
    """Return the residuals on the scale of the linear predictor."""
    return np.asarray(fit.compute_residuals()[0] / fit.link.compute_mean_and_slope(fit.eta)[1][0])


def require_covariance(result: FormulaFitResult, purpose: str) -> RegressionFit:
    """Return the fitted model, or raise an error that names `purpose` if it has no covariance."""
    fit = result.require_model(purpose)
    if np.isnan(fit.solution.root).any():
        message = f"{purpose} needs a covariance, which the method {result.estimator.name} lacks"
        raise TruedagError(message, hint='A posterior has one: try method = "bma".')
    return fit


def sample_coefficients(result: FormulaFitResult, count: int, seed: int) -> pd.DataFrame:
    """Draw `count` coefficient vectors from the posterior, or else the normal approximation."""
    fit, rng = require_covariance(result, "draws"), np.random.default_rng(seed)
    names = fit.names[: result.coefficient_count]
    if result.draws:
        pooled = np.column_stack([result.draws[name].ravel() for name in names])
        return pd.DataFrame(rng.choice(pooled, count, replace=count > len(pooled)), columns=names)
    covariance = fit.covariance[0, : result.coefficient_count, : result.coefficient_count]
    sd = np.sqrt(np.diag(covariance))
    values, vectors = np.linalg.eigh(covariance / np.outer(sd + (sd == 0), sd + (sd == 0)))
    noise = rng.standard_normal((count, len(names))) * np.sqrt(np.maximum(values, 0)) @ vectors.T
    center = np.where(fit.diverging, np.nan, fit.coef)[0, : result.coefficient_count]
    return pd.DataFrame(center + noise * sd, columns=names)


def find_coefficient_index(result: FormulaFitResult, term: str) -> int:
    """Return the index of the coefficient `term`, which must have an estimate."""
    names = [coefficient.term for coefficient in result.table_terms]
    if (name := match_terms([str(term)], names).get(term)) is None:
        raise TruedagError(
            f"there is no coefficient {term}", hint=suggest_closest_name(str(term), names)
        )
    if result.table_terms[names.index(name)].estimate is None:
        raise TruedagError(f"{name} has no estimate")
    return names.index(name)


def compute_intervals(result: FormulaFitResult, names: list[str], level: float) -> Array:
    """Return the confidence or credible intervals of `names`, with the shape (terms, 2)."""
    if result.draws:
        probabilities = [0.5 - level / 2, 0.5 + level / 2]
        return np.array([np.quantile(result.draws[name], probabilities) for name in names])
    return np.array([compute_interval(result.estimates.terms[name], level) for name in names])[
        ..., 0
    ]


def compute_ellipse(result: FormulaFitResult, a: str, b: str, level: float) -> pd.DataFrame:
    """Return points on the boundary of the joint confidence region of coefficients `a` and `b`."""
    fit, pair = (
        require_covariance(result, "an ellipse"),
        [find_coefficient_index(result, a), find_coefficient_index(result, b)],
    )
    if pair[0] == pair[1] or max(pair) >= result.coefficient_count:
        raise TruedagError("an ellipse needs two different coefficients of the predictor")
    dfs = [fit.compute_df(np.eye(1, len(fit.names), j)) for j in pair]
    df = min((float(df[0]) for df in dfs if df is not None), default=None)
    square = special.chdtri(2, 1 - level) if df is None else 2 * special.fdtri(2, df, level)
    covariance = fit.covariance[0][np.ix_(pair, pair)]
    sd = np.sqrt(np.diag(covariance))
    shift = math.acos(np.clip(covariance[0, 1] / sd.prod(), -1, 1)) / 2
    angles = np.linspace(0, 2 * math.pi, 201)[:, None] + [shift, -shift]
    points = fit.coef[0, pair] + math.sqrt(square) * sd * np.cos(angles)
    return pd.DataFrame(points, columns=[fit.names[j] for j in pair])
