"""Adaptive piecewise linear regression, for kinks and steps that no fixed basis resolves."""

from itertools import combinations

import numpy as np

from truedag.language.values import Array

_PIECE_COUNT = 5
_START_COUNT = 4
_ITERATION_COUNT = 20
_MAX_FITTED_ROWS = 2_000


def build_piecewise_basis(predictors: Array, values: Array) -> Array:
    """Fit ``max_k(u_k . z) - max_k(v_k . z)`` to `values`, and return its linear pieces.

    With enough pieces, this difference of convex functions represents any continuous piecewise
    linear function, such as a maximum, an absolute difference or a clipped sum. It is fitted by
    damped Gauss-Newton steps from several random starts.

    Parameters
    ----------
    predictors : (columns, rows) array
        In their own units.
    values : (rows,) array

    Returns
    -------
    (features, rows) array
        Each predictor within the rows where each piece is active, and on one side of a
        discontinuity.
    """
    rng = np.random.default_rng(0)
    centered = predictors - predictors.mean(1, keepdims=True)
    design = np.vstack([np.ones(len(values)), centered / (centered.std(1, keepdims=True) + 1e-300)])
    rows = rng.permutation(len(values))[:_MAX_FITTED_ROWS]
    target = (values[rows] - values.mean()) / values.std()
    starts = rng.normal(0, 0.3, (_START_COUNT, 2, _PIECE_COUNT, len(design)))
    fits = [_fit_pieces(weights, design[:, rows], target) for weights in starts]
    kinks = _compute_jacobian(min(fits, key=lambda fit: fit[0])[1], design)
    differences = (first - second for first, second in combinations(predictors, 2))
    sums = (first + second for first, second in combinations(predictors, 2))
    splits = [
        (*_find_split(axis[rows], design[:, rows], target), axis)
        for axis in (*predictors, *differences, *sums)
    ]
    _, threshold, axis = max(splits, key=lambda split: split[0])
    return np.vstack([kinks, design * (axis <= threshold)])


def _find_split(axis: Array, design: Array, target: Array) -> tuple[float, float]:
    """Return the explained sum of squares and the threshold of the best two linear fits."""
    order = np.argsort(axis)
    rows, ridge = design.T[order], 1e-6 * np.eye(len(design))
    grams = np.cumsum(rows[:, :, None] * rows[:, None], 0)
    moments = np.cumsum(rows * target[order, None], 0)[..., None]
    explained = np.zeros(len(rows))
    for gram, moment in ((grams, moments), (grams[-1] - grams, moments[-1] - moments)):
        coefficients: Array = np.linalg.solve(gram + ridge, moment)
        explained += (moment * coefficients).sum((1, 2))
    best = int(explained.argmax())
    return float(explained[best]), float(axis[order[best]])


def _fit_pieces(weights: Array, design: Array, target: Array) -> tuple[float, Array]:
    """Return the smallest residual sum of squares that the iteration visits, and its weights."""
    best = np.inf, weights
    for _ in range(_ITERATION_COUNT):
        jacobian = _compute_jacobian(weights, design)
        residuals = target - weights.ravel() @ jacobian  # the function is homogeneous in weights
        best = min(best, (residuals @ residuals, weights), key=lambda fit: fit[0])
        damped = jacobian @ jacobian.T + 0.005 * len(target) * np.eye(len(jacobian))
        weights = weights + np.linalg.solve(damped, jacobian @ residuals).reshape(weights.shape)
    return best


def _compute_jacobian(weights: Array, design: Array) -> Array:
    is_active = (weights @ design).argmax(1)[:, None] == np.arange(_PIECE_COUNT)[:, None]
    signed: Array = is_active * np.array([1.0, -1.0])[:, None, None]
    return (signed[:, :, None] * design).reshape(-1, design.shape[1])
