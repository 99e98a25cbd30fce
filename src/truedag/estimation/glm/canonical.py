"""Plain Newton iterations for logistic and Poisson regression.

There is no orthogonalization, line search or separation test. A replicate is accepted only if
it is well conditioned and its last step proves the estimate finite; the caller passes the others
to the safeguarded solver. Simulated rows are held in float32, and the small systems are always
solved in float64.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from truedag.estimation.design.model_data import ModelData
from truedag.estimation.glm.families.base import Family
from truedag.estimation.glm.links import Link
from truedag.estimation.glm.working_matrix import compute_weighted_products
from truedag.estimation.linalg.cross_products import select_replicates, sum_weighted_rows
from truedag.estimation.linalg.elimination import (
    compute_inverse_root,
    multiply_vectors,
    view_diagonal,
)
from truedag.estimation.linalg.precision import MAX_FLOAT32_ROWS, pack_columns
from truedag.estimation.solution import Solution
from truedag.language.values import Array

_MAX_ITERATIONS = 9
_MIN_QUASI_NEWTON_COLUMNS = 6
# Beyond these, float32 rounding could move an estimate by 0.001 standard errors.
_MAX_FLOAT32_MEAN = 100
_MAX_FLOAT32_INFORMATION = 1e7
_MAX_FLOAT32_ACCUMULATION = 1e6
# The largest uncentered variance inflation factor, in float32 and in float64.
_MAX_INFLATION = {4: 2e3, 8: 1e6}
# Under separation, every step changes some row's linear predictor by about 1.
_MAX_SQUARED_CHANGE = 0.02


def has_plain_solver(family: Family, link: Link) -> bool:
    """Return whether `fit_canonical` applies to `family` with `link`."""
    return link.name == family.canonical_link and family.has_fixed_variance


def fit_canonical(data: ModelData, family: Family, link: Link) -> tuple[Solution, Array]:
    """Fit an unpenalized GLM that has a canonical link and no dispersion.

    Parameters
    ----------
    data : ModelData
    family : Family
    link : Link

    Returns
    -------
    solution : Solution
    is_accepted : (replicates,) bool array
        Where it is false, the values of `solution` are undefined.
    """
    row_counts = data.frame.row_counts
    total_weight = row_counts if data.weights is None else data.weights.sum(-1)
    average = data.sum_weighted(data.y) / total_weight
    batch = data.frame.batch
    is_single = batch.is_simulated and _is_float32_sufficient(family, average, batch.row_count)
    working, matrix = _convert_data(data, np.float32 if is_single else np.float64)
    count, width = matrix.shape[:2]
    max_inflation = _MAX_INFLATION[matrix.itemsize]

    gram = compute_weighted_products(matrix, None)
    products = gram if data.weights is None else compute_weighted_products(matrix, working.weights)
    root = compute_inverse_root(products)
    beta = _initialize_coefficients(working, matrix, family, link, root, average, total_weight)
    is_active = _compute_inflation(products, root) < max_inflation
    tolerance = 1e-11 * np.fmin(total_weight / row_counts, 1) * np.ones(count)
    if is_single:
        # The decrement is a step's squared length in standard errors. With the information I, a
        # step of d leaves errors of order d² / √I in the estimate and d / √I in its log se.
        null_information = total_weight * family.compute_variance(average)
        tolerance = np.fmin(1e-5 * null_information, 4e8 * tolerance)

    max_change = min(2e-5 * batch.row_count, _MAX_SQUARED_CHANGE)
    is_accepted, indices = np.zeros(count, bool), np.arange(count)
    arrays: list[Any] = [matrix, working.y, working.weights, working.design.offset]
    has_intercept = data.design.has_intercept
    if width >= _MIN_QUASI_NEWTON_COLUMNS and family.is_binomial and has_intercept:
        # With the mean weight for every row, a step needs no cross-products, and often saves one.
        score, weight = _compute_working_values(family, link, beta, *arrays)
        whitened = multiply_vectors(root, sum_weighted_rows(matrix, score))
        mean_weight = np.vecdot(weight, matrix[:, 0]) / total_weight
        beta += multiply_vectors(root.mT, whitened) / mean_weight[:, None]
    for _ in range(_MAX_ITERATIONS):
        if not is_active.any():
            break
        if is_active.mean() < 0.6:  # until then, copying costs more than it saves
            arrays = [x if x is None else select_replicates(x, is_active) for x in arrays]
            indices, is_active = indices[is_active], is_active[is_active]
        score, weight = _compute_working_values(family, link, beta[indices], *arrays)
        information = compute_weighted_products(arrays[0], weight, has_intercept=has_intercept)
        gradient = sum_weighted_rows(arrays[0], score)
        step_root = compute_inverse_root(information)
        whitened = multiply_vectors(step_root, gradient)
        step, decrement = multiply_vectors(step_root.mT, whitened), np.vecdot(whitened, whitened)
        beta[indices[is_active]] += step[is_active]
        is_finished = is_active & (decrement < tolerance[indices])
        if is_finished.any():
            is_finished &= np.vecdot(step, multiply_vectors(gram[indices], step)) < max_change
            is_accurate = _compute_inflation(information, step_root) < max_inflation
            if is_single:
                magnitude = np.vecdot(view_diagonal(information), beta[indices] ** 2)
                is_accurate &= magnitude < _MAX_FLOAT32_INFORMATION
            root[indices[is_finished]] = step_root[is_finished]
            is_accepted[indices[is_finished & is_accurate]] = True
        is_active &= ~is_finished & np.isfinite(decrement)

    eta = _compute_predictor(matrix, beta, working.design.offset)

    def compute_loglik() -> Array:
        loglik = family.compute_loglik(working, working.y, link.compute_mean(eta), None)
        if np.isfinite(loglik[is_accepted]).all():
            return loglik.astype(float)
        # In float32, a probability can round to 0 or 1.
        return family.compute_loglik(data, data.y, link.compute_mean(eta.astype(float)), None)

    solution = Solution(
        np.zeros(count, np.int8),
        beta,
        root,
        dispersion=np.ones(count),
        aliased=np.zeros((count, width), bool),
        edf=np.full(count, float(width)),
        loglik=compute_loglik,
        eta=None if is_single else data.fill_masked(eta, link.fill_value),
        single_precision=(working, eta) if is_single else None,
    )
    return solution, is_accepted


def _is_float32_sufficient(family: Family, averages: Array, row_count: int) -> bool:
    average: Any = np.fmax(averages, 0).sum() / len(averages)  # an empty replicate counts as 0
    # The rounding error of a mean grows with the row count, while its standard error shrinks.
    accumulation = row_count**1.5 * average / np.sqrt(family.compute_variance(average))
    is_small = row_count <= MAX_FLOAT32_ROWS and average <= _MAX_FLOAT32_MEAN
    return bool(is_small and accumulation < _MAX_FLOAT32_ACCUMULATION)


def _convert_data(data: ModelData, dtype: type) -> tuple[ModelData, Array]:
    """Copy `data` to `dtype`; also return its design as one (replicates, columns, rows) view."""
    design = data.design
    inputs = (data.y, data.weights, data.trials, design.offset)
    converted: list[Any] = [x if x is None else x.astype(dtype, copy=False) for x in inputs]
    y, weights, trials, offset = converted
    count = max(len(values) for values in (y, weights, offset) if values is not None)
    matrix = pack_columns(design.columns, dtype, count)
    design = replace(design, columns=list(matrix.swapaxes(0, 1)), offset=offset)
    return ModelData(design, y, weights, trials), matrix


def _initialize_coefficients(
    data: ModelData,
    matrix: Array,
    family: Family,
    link: Link,
    root: Array,
    average: Array,
    total_weight: Array,
) -> Array:
    """Return starting values by least squares, given the inverse `root` of the cross-products."""

    def regress_target(target: Array) -> tuple[Array, Array]:
        target = np.asarray(target if data.weights is None else target * data.weights, matrix.dtype)
        whitened = multiply_vectors(root, sum_weighted_rows(matrix, target))
        return whitened, multiply_vectors(root.mT, whitened)

    def regress_transformed() -> Array:
        target = family.initialize_predictor(data.y, average[:, None].astype(matrix.dtype), link)
        offset = data.design.offset
        return regress_target(target if offset is None else target - offset)[1]

    if data.design.offset is not None or not data.design.has_intercept:
        return regress_transformed()
    # One scoring step from the null model, corrected to second order for the spread of the linear
    # predictor. For a normal design, the slopes are then consistent (Stein's lemma).
    whitened, beta = regress_target(data.y)
    weight = family.compute_variance(average)
    explained = np.vecdot(whitened[:, 1:], whitened[:, 1:]) / total_weight
    curvature: Any = 1.0
    if family.is_binomial:
        weight, curvature = np.fmax(weight - explained, weight / 2), 1 - 2 * average
    spread = explained / weight**2
    beta[:, 0] -= average
    beta /= weight[:, None]
    beta[:, 0] += link.transform(average) - np.fmin(spread, 2) * curvature / 2
    if not family.is_binomial and (spread > 1).any():  # an exponential would overshoot
        beta = np.where(spread[:, None] > 1, regress_transformed(), beta)
    return beta


def _compute_predictor(matrix: Array, beta: Array, offset: Array | None) -> Array:
    eta = (beta.astype(matrix.dtype)[:, None] @ matrix)[:, 0]
    return eta if offset is None else np.add(eta, offset, out=eta)


def _compute_working_values(
    family: Family,
    link: Link,
    beta: Array,
    matrix: Array,
    y: Array,
    weights: Array | None,
    offset: Array | None,
) -> tuple[Array, Array]:
    """Return each row's weighted score and information. Masked rows are 0 in every column."""
    eta = _compute_predictor(matrix, beta, offset)
    score, weight, *_ = family.compute_working_values(y, eta, link, None)
    return (score, weight) if weights is None else (score * weights, weight * weights)


def _compute_inflation(products: Array, root: Array) -> Array:
    """Return each replicate's largest variance inflation factor; infinite if it is singular."""
    factors = np.einsum("rij,rij,rjj->jr", root, root, products)
    return np.where(view_diagonal(root).T.all(0), factors.max(0), np.inf)
