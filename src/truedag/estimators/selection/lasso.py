"""The lasso, with a given penalty or one chosen by cross-validation.

It follows the exact path (Efron, Hastie, Johnstone and Tibshirani 2004) of many problems at once.
A problem is to minimise RSS / 2 + penalty * sum(weight * |b|). Between two knots the kept columns
and their signs stay the same, and the coefficients are linear in the penalty.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from pydantic import Field, field_validator

from truedag.estimand.definition import Estimand
from truedag.estimation.batch import Batch
from truedag.estimation.design.matrix import Design
from truedag.estimation.design.model_data import ModelData
from truedag.estimation.estimates import Failure, add_failure
from truedag.estimation.linalg.elimination import view_diagonal
from truedag.estimators.base import EstimatorFit, EstimatorOptions, Feature
from truedag.estimators.selection.base import SelectionEstimator, drop_covariance
from truedag.estimators.selection.scaling import ScaledDesign
from truedag.estimators.selection.sweep_operator import (
    ALIASING_TOLERANCE,
    sweep_columns,
    toggle_column,
)
from truedag.language.values import Array

_FOLD_COUNT = 10
_PENALTY_COUNT = 100
_MIN_PENALTY_RATIO = 1e-3  # of the penalty that keeps nothing


class LassoOptions(EstimatorOptions):
    """The keys of ``method = "lasso"``."""

    penalty: float | Literal["cv"] = Field(
        default="cv",
        description='glmnet\'s lambda, for covariates scaled to an sd of 1; or "cv" for the one '
        "with the least error in ten-fold cross-validation.",
    )

    @field_validator("penalty", mode="before")
    @classmethod
    def _validate_penalty(cls, value: Any) -> Any:
        if value == "cv" or (isinstance(value, int | float) and 0 <= value < 1e300):
            return value
        raise ValueError('must be a number from 0 up, or "cv"')


class LassoEstimator(SelectionEstimator):
    """L1-penalized least squares, with the standard errors of a refit on the kept columns."""

    name = "lasso"
    summary = "Shrinks the covariates' coefficients, some of them to exactly 0."
    options_type = LassoOptions
    options: LassoOptions
    capabilities = replace(
        SelectionEstimator.capabilities,
        unsupported=(*SelectionEstimator.capabilities.unsupported, Feature.NON_GAUSSIAN),
    )

    def count_cells(self, design: Design, estimand: Estimand | None) -> int:
        """Add the storage of the cross-validation folds."""
        folds = _FOLD_COUNT * 4 * (len(design.columns) ** 2 + _PENALTY_COUNT)
        return super().count_cells(design, estimand) + folds * (self.options.penalty == "cv")

    def fit_chunk(
        self, batch: Batch, estimand: Estimand | None, terms: Collection[str]
    ) -> EstimatorFit:
        """Choose the penalty, solve at it, and refit the kept columns for standard errors."""
        data = self.regression.build_data(batch)
        selectable, scaled = (
            self.find_selectable_terms(data.design, estimand),
            ScaledDesign.from_model_data(data),
        )
        penalized = np.isin(np.arange(len(data.design.columns)), selectable.optional_columns)
        tableau = sweep_columns(scaled.products, selectable.forced_columns)
        weights = np.tile(penalized * 1.0, (len(tableau), 1))
        to_scaled = scaled.scales[:, -1] / scaled.scales[:, 0]
        if self.options.penalty == "cv":
            penalties = build_penalty_grid(tableau, weights)
            errors = _cross_validate(data, scaled, selectable.forced_columns, penalized, penalties)
            penalty = penalties[np.arange(len(errors)), errors.argmin(1)]
        else:
            penalty = np.nan_to_num(self.options.penalty * to_scaled)
        coefficients = solve_lasso(tableau, weights, penalty)

        kept = (coefficients != 0) | ~penalized
        fit = self.fit_selected_columns(data, kept, scaled.raw_products)
        solution = fit.solution
        solution.beta = scaled.unscale_coefficients(coefficients[..., None])[..., 0]
        solution.failure = add_failure(
            fit.failure, np.isnan(coefficients).any(1), Failure.NO_CONVERGENCE
        )
        statistics = selectable.compute_inclusion_statistics(selectable.reduce_to_terms(kept)) | {
            "penalty": penalty / to_scaled
        }
        return EstimatorFit(fit.summarize(estimand, terms, statistics), drop_covariance(fit))


def _compute_fold_products(data: ModelData, scaled: ScaledDesign) -> Array:
    """Return each fold's part of the scaled products. Fitted rows are assigned round-robin."""
    (count, k), mask, rows = scaled.centers.shape, data.frame.mask, data.y.shape[1]
    order = None if mask is None else np.argsort(~mask, axis=1, kind="stable")
    roots = None if data.prior_weights is None else np.sqrt(data.prior_weights)
    folds, padded = (
        np.empty((count, _FOLD_COUNT, k, -(-rows // _FOLD_COUNT))),
        np.zeros((count, rows - rows % -_FOLD_COUNT)),
    )
    for j, column in enumerate(scaled.columns):
        values = np.subtract(column, scaled.centers[:, j, None], out=padded[:, :rows])
        if roots is not None:
            values *= roots
        if order is not None:
            values[:] = np.take_along_axis(values, order, 1)
        folds[:, :, j] = padded.reshape(count, -1, _FOLD_COUNT).mT
    scales = scaled.scales[:, None, :, None] * scaled.scales[:, None, None]
    products: Array = np.nan_to_num(folds @ folds.mT * scales)
    return products


def _cross_validate(
    data: ModelData, scaled: ScaledDesign, forced: Array, penalized: Array, penalties: Array
) -> Array:
    """Return the held-out squared error at each penalty, summed over the folds."""
    held_out, k = _compute_fold_products(data, scaled), len(scaled.columns)
    training = (scaled.products[:, None] - held_out).reshape(-1, k, k)
    # Each fold scales the covariates by its own training rows, as glmnet does.
    centered = sweep_columns(training, forced[:1])
    squares: Array = view_diagonal(centered)[:, :-1] * training[:, :1, 0]
    weights = np.sqrt(np.maximum(squares, ALIASING_TOLERANCE)) * penalized
    errors = compute_held_out_errors(
        sweep_columns(centered, forced[1:]),
        weights,
        penalties.repeat(_FOLD_COUNT, 0),
        held_out.reshape(-1, k, k),
    )
    total: Array = errors.reshape(len(penalties), _FOLD_COUNT, -1).sum(1)
    return total


@dataclass(frozen=True)
class PathSegment:
    """A linear segment of the lasso path.

    For penalties from `high` down to `low`, the coefficients are ``base + penalty * slope``.
    `problems` holds the indices of the problems whose path has not ended.
    """

    problems: Array
    high: Array
    low: Array
    base: Array
    slope: Array


def trace_path(tableau: Array, weights: Array, floor: Array) -> Iterator[PathSegment]:
    """Yield the segments of each problem's path, by decreasing penalty.

    A path that cycles, which exact ties can cause, is truncated.

    Parameters
    ----------
    tableau
        Shape (problems, k + 1, k + 1), with the unpenalized columns swept in.
    weights
        The penalty factors, of shape (problems, k); 0 for an unpenalized column.
    floor
        Each problem's smallest penalty.
    """
    tableau, problems = tableau.copy(), np.arange(len(tableau))
    signs, high = np.zeros(weights.shape), np.full(len(tableau), np.inf)
    for _ in range(20 + 10 * weights.shape[1]):
        pivots = view_diagonal(tableau)[:, :-1]
        kept = pivots < -ALIASING_TOLERANCE
        # For a column that is left out, the same line gives its covariance with the residuals.
        base = tableau[:, :-1, -1]
        slope = (tableau[:, :-1, :-1] @ (signs * weights)[..., None])[..., 0]
        slack = weights - np.sign(base) * slope
        enters = (pivots > ALIASING_TOLERANCE) & (weights > 0) & (slack > 1e-12 * weights)
        knots = np.abs(base) / np.where(enters, slack, np.inf)
        knots = np.where(signs * slope > 0, -base / slope, knots)
        column = knots.argmax(1)
        low = np.clip(knots.max(1), 0, high)
        yield PathSegment(problems, high, low, base * kept, slope * kept)
        continues = low > floor[problems]
        if not continues.any():
            return
        index = np.arange(len(column)), column
        entering: Array = np.sign(base[index])
        is_leaving: Array = kept[index]
        signs[index] = entering * ~is_leaving
        if not continues.all():
            tableau, signs, weights = tableau[continues], signs[continues], weights[continues]
        problems, high = problems[continues], low[continues]
        toggle_column(tableau, column[continues])


def solve_lasso(tableau: Array, weights: Array, penalty: Array) -> Array:
    """Return the coefficients at each problem's `penalty`; NaN where the path was truncated."""
    coefficients = np.full(weights.shape, np.nan)
    for segment in trace_path(tableau, weights, penalty):
        penalties = penalty[segment.problems]
        is_in_segment = segment.low <= penalties
        coefficients[segment.problems[is_in_segment]] = (
            segment.base + penalties[:, None] * segment.slope
        )[is_in_segment]
    return coefficients


def build_penalty_grid(tableau: Array, weights: Array) -> Array:
    """Return a geometric grid that decreases from the smallest penalty that keeps no column."""
    max_penalty = (np.abs(tableau[:, :-1, -1]) / np.where(weights > 0, weights, np.inf)).max(1)
    penalties: Array = (
        max_penalty[:, None] * (1 + 1e-9) * np.geomspace(1, _MIN_PENALTY_RATIO, _PENALTY_COUNT)
    )
    return penalties


def compute_held_out_errors(
    tableau: Array, weights: Array, penalties: Array, held_out: Array
) -> Array:
    """Return the squared error at `penalties` on rows whose cross-products are `held_out`."""
    errors = np.full(penalties.shape, np.inf)
    for segment in trace_path(tableau, weights, penalties[:, -1]):
        problems = segment.problems
        line = np.zeros((len(problems), 2, tableau.shape[1]))
        line[:, 0, :-1], line[:, 1, :-1], line[:, 0, -1] = segment.base, segment.slope, -1
        square = line @ held_out[problems] @ line.mT
        grid = penalties[problems]
        error = square[:, 0, :1] + grid * (2 * square[:, 0, 1:] + grid * square[:, 1, 1:])
        is_in_segment = (grid <= segment.high[:, None]) & (grid >= segment.low[:, None])
        updated: Array = np.where(is_in_segment, error, errors[problems])
        errors[problems] = updated
    return errors
