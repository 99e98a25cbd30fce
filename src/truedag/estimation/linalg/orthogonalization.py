"""Orthogonalizing a design, which also finds its rank.

The cross-products give the answer at once for most replicates. Where rounding could have cost
digits, the columns are transformed by that answer and the work is repeated on them, which is as
accurate as a QR decomposition (Fukaya and others 2014, CholeskyQR2).
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from truedag.estimation.linalg.cross_products import compute_stacked_products, select_replicates
from truedag.estimation.linalg.elimination import eliminate_columns, normalize_steps, view_diagonal
from truedag.language.values import Array

# A pivot this small beside the sums that gave it has about ten good digits.
MIN_RELATIVE_PIVOT = 1e-6
_ALIASING_TOLERANCE = 1e-14  # of a column's centered sum of squares: the square of R's tolerance
_CONSTANT_TOLERANCE = 1e-24  # of its raw sum of squares
_MAX_PASSES = 4


@dataclass(frozen=True, eq=False)
class Orthogonalization:
    """The Gram-Schmidt decomposition of a batch of designs.

    Attributes
    ----------
    steps : (replicates, columns, columns) array
        Row j combines the columns into the residual of column j on the earlier ones.
    pivots : (replicates, columns) array
        The residual sums of squares.
    aliased : (replicates, columns) bool array
    raw_squares, centered_squares : (replicates, columns) array
        Each column's sum of squares about 0 and about its mean.
    """

    steps: Array
    pivots: Array
    aliased: Array
    raw_squares: Array
    centered_squares: Array

    def select_leading(self, count: int) -> Orthogonalization:
        """Return the decomposition of the first `count` columns."""
        vectors = (self.pivots, self.aliased, self.raw_squares, self.centered_squares)
        return Orthogonalization(
            self.steps[:, :count, :count], *(values[:, :count] for values in vectors)
        )

    @property
    def root(self) -> Array:
        """From the columns to orthonormal ones, with a row of 0 for each aliased column."""
        return normalize_steps(self.steps, self.pivots, self.aliased)

    @property
    def null_directions(self) -> Array | None:
        """For each aliased column, the combination of columns that vanishes; else a row of 0."""
        if not self.aliased.any():
            return None
        sizes = np.abs(self.steps)
        spread, level = np.sqrt(self.centered_squares)[:, None], np.sqrt(self.raw_squares)[:, None]
        noise = 1e-6 * (sizes * spread).max(-1) + 1e-12 * (sizes * level).max(-1)
        scale: Array = np.where(spread > 1e-7 * level, spread, level)
        is_significant = sizes * scale > noise[:, :, None]
        view_diagonal(is_significant)[:] = True
        return np.where(is_significant & self.aliased[:, :, None], self.steps, 0)


def orthogonalize_columns(
    products: Array,
    columns: Sequence[Array],
    weights: Array | None,
    intercept: bool,
    min_pivot: float = MIN_RELATIVE_PIVOT,
) -> Orthogonalization:
    """Decompose `columns` from their weighted cross-`products`; an `intercept` is the first.

    A replicate with a relative pivot below `min_pivot` is refined from the columns themselves.
    """
    raw = centered = view_diagonal(products)
    if intercept:
        centered = np.fmax(raw - products[:, 0] ** 2 / raw[:, :1], 0)
    threshold = _ALIASING_TOLERANCE * centered + _CONSTANT_TOLERANCE * raw
    steps, pivots, is_inexact = _run_elimination_pass(products, threshold, min_pivot)
    pending = np.flatnonzero(is_inexact)
    for _ in range(_MAX_PASSES):
        if not len(pending):
            break
        pending_columns = [select_replicates(column, pending) for column in columns]
        pending_weights = None if weights is None else select_replicates(weights, pending)
        products = compute_stacked_products(pending_columns, pending_weights, steps[pending])
        correction, pivots[pending], is_inexact = _run_elimination_pass(
            products, threshold[pending]
        )
        steps[pending] = correction @ steps[pending]
        pending = pending[is_inexact]
    return Orthogonalization(steps, pivots, ~(pivots > threshold), raw, centered)


def _run_elimination_pass(
    products: Array, threshold: Array, min_pivot: float = MIN_RELATIVE_PIVOT
) -> tuple[Array, Array, Array]:
    squares = view_diagonal(products)
    steps, pivots = eliminate_columns(products, np.maximum(threshold, 1e-12 * squares))
    magnitude = np.einsum("rjk,rjk,rk->rj", steps, steps, squares)
    return (
        steps,
        pivots,
        (np.maximum(pivots, 1e3 * threshold) < min_pivot * magnitude).any(1),
    )


def depends_on_directions(directions: Array, contrast: Array, magnitude: Array) -> Array:
    """Whether `contrast @ beta` moves along any direction; `size` bounds the contrast's entries."""
    changes = (
        np.abs(directions @ contrast[..., None]) > 1e-6 * np.abs(directions) @ magnitude[..., None]
    )
    return changes.any((1, 2))
