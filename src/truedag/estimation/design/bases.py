"""Polynomial and spline bases, defined by the fitted rows and evaluated on any rows."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from truedag.estimation.design.model_frame import ModelFrame
from truedag.estimation.formula.terms import Smooth, parse_poly_arguments
from truedag.language.syntax import Call
from truedag.language.values import Array


def build_polynomial_basis(frame: ModelFrame, call: Call) -> list[Array]:
    """Return the columns of R's poly(), orthonormal over the fitted rows unless `raw` is set."""
    argument, degree, raw = parse_poly_arguments(call)
    x = frame.evaluate_column(argument)
    if raw:
        return [frame.mask_values(x**power, call) for power in range(1, degree + 1)]
    center, scale = frame.compute_moments(argument)
    x = (x - center) / scale
    unit = frame.memoize_state(
        "unit", lambda: 1 / np.sqrt(np.maximum(frame.row_counts, 1))[:, None]
    )
    columns = [0 * frame.ones, unit * frame.ones]
    for power in range(degree):
        columns.append(_compute_next_polynomial(frame, (call, power), x, *columns[-2:]))
    return columns[2:]


def _compute_next_polynomial(
    frame: ModelFrame, key: tuple[Call, int], x: Array, previous: Array, last: Array
) -> Array:
    product = x * last
    a, b = frame.memoize_state(
        key, lambda: [np.vecdot(product, v)[:, None] for v in (last, previous)]
    )
    column: Array = product - a * last - b * previous
    norm = frame.memoize_state((key, "norm"), lambda: np.sqrt(np.vecdot(column, column))[:, None])
    if (is_degenerate := norm < 1e-9).any():
        # With too few distinct values the column vanishes at them, and only at them.
        return np.where(is_degenerate, np.where(np.abs(column) < 1e-9, 0, column), column / norm)
    column /= norm
    return column


@dataclass(frozen=True, eq=False)
class _KnotRange:
    low: Array
    width: Array


def build_spline_basis(frame: ModelFrame, smooth: Smooth) -> list[Array]:
    """Return a cubic P-spline basis on evenly spaced knots.

    The columns are rotated so that the integrated squared curvature is the sum of their squared
    coefficients. Unless the smooth is cyclic, the first column is linear and unpenalized.

    Parameters
    ----------
    frame : ModelFrame
    smooth : Smooth

    Returns
    -------
    list of (replicates or 1, rows) array
        Each sums to 0 over the fitted rows.
    """
    x = frame.evaluate_column(smooth.argument)
    is_cacheable = frame.is_original and len(x) == 1
    cached = frame.batch.study_cache.get(smooth) if is_cacheable else None
    if cached and np.array_equal(cached[0], x) and np.array_equal(cached[1], frame.ones):
        frame.memoize_state((smooth, "range"), lambda: cached[2])
        frame.memoize_state((smooth, "means"), lambda: cached[3])
        return list(cached[4])
    knots = frame.memoize_state(
        (smooth, "range"), lambda: _compute_knot_range(frame, x, smooth.period)
    )
    basis = _evaluate_basis((x - knots.low) / knots.width, smooth.size, smooth.cyclic)
    means = frame.memoize_state((smooth, "means"), lambda: frame.compute_mean(basis)[..., None])
    basis -= means
    if frame.mask is not None:
        basis *= frame.ones
    if is_cacheable:
        frame.batch.study_cache[smooth] = (x, frame.ones, knots, means, basis)
    return list(basis)


def _compute_knot_range(frame: ModelFrame, x: Array, period: float | None) -> _KnotRange:
    row_mask = True if frame.mask is None else frame.mask
    low = x.min(-1, keepdims=True, where=row_mask, initial=np.inf)
    width = x.max(-1, keepdims=True, where=row_mask, initial=-np.inf) - low
    low = np.where(np.isfinite(low), low, 0)
    return _KnotRange(low, np.full_like(low, period) if period else np.where(width > 0, width, 1))


def _evaluate_basis(position: Array, size: int, cyclic: bool) -> Array:
    """Return the basis as (columns, replicates, rows); the fitted range is `position` 0 to 1."""
    interval_count = size - 1
    scaled = (position % 1 if cyclic else position) * interval_count
    interval = scaled.clip(0, interval_count - 1).astype(np.intp)
    scaled -= interval
    t = scaled.clip(0, 1)
    s = 1 - t
    first, last = s * s * s / 6, t * t * t / 6
    values = [first, 2 / 3 - t * t + 3 * last, 2 / 3 - s * s + 3 * first, last]
    if (excess := scaled - t).any():  # outside the data, extrapolate linearly
        slopes = (-s * s / 2, t * (1.5 * t - 2), s * (2 - 1.5 * s), t * t / 2)
        values = [height + excess * slope for height, slope in zip(values, slopes, strict=True)]
    count = size + 2
    splines, cells = np.zeros(position.size * count), interval.ravel()
    cells += np.arange(0, len(splines), count)
    for step, height in enumerate(values):
        splines[step:][cells] = height.ravel()
    rotation = _compute_rotation(size, cyclic).take(range(count), 1, mode="wrap")
    rotated: Array = rotation @ splines.reshape(-1, count).T
    return rotated.reshape(-1, *position.shape)


@lru_cache(maxsize=64)
def _compute_rotation(size: int, cyclic: bool) -> Array:
    """From B-splines on `size` knots to columns on which the penalty is the identity.

    The second differences of the coefficients are the curve's second derivatives at the knots.
    Holding those at the two ends to 0 makes the spline natural.
    """
    if cyclic:
        identity = np.eye(size - 1)
        adjacency = np.roll(identity, 1, 0) + np.roll(identity, -1, 0)
        coefficients = np.linalg.pinv(adjacency - 2 * identity, rtol=1e-10)
    else:
        identity = np.eye(size - 2)
        adjacency = np.eye(size - 2, k=1) + np.eye(size - 2, k=-1)
        coefficients = np.linalg.pinv(np.diff(np.eye(size + 2), 2, axis=0))[:, 1:-1]
    integral = (4 * identity + adjacency) / 6  # of the squared second derivative
    whitened = np.linalg.solve(np.linalg.cholesky(integral), coefficients.T)
    _, values, vectors = np.linalg.svd(whitened)
    penalized: Array = vectors[: size - 2] * values[: size - 2, None]
    return penalized if cyclic else np.vstack([np.linspace(-1, 1, size + 2), penalized])
