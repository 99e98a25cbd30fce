"""The columns that IRLS works on, with the three products that each iteration needs of them."""

from functools import cache

import numpy as np

from truedag.estimation.linalg.cross_products import (
    iterate_blocks,
    select_replicates,
    sum_weighted_rows,
)
from truedag.language.values import Array

# Up to these widths, by item size, a dot product for each pair of columns beats a matrix product.
_MAX_DOT_PRODUCT_COLUMNS = {4: 14, 8: 9}
_MAX_BROADCAST_COLUMNS = 4
_GIL_THRESHOLD = 500  # NumPy's vecdot holds the GIL unless it has more results than this
_MAX_PAIRED_CELLS = 1 << 22


@cache
def _get_pair_indices(width: int) -> tuple[Array, Array, Array]:
    """The two columns of each pair, and which pair each entry of a symmetric matrix is."""
    left, right = np.triu_indices(width)
    pair_indices = np.empty((width, width), np.intp)
    pair_indices[left, right] = pair_indices[right, left] = np.arange(len(left))
    return left, right, pair_indices


class SharedColumns:
    """Columns that every replicate shares, such as a basis of time, as (columns, rows)."""

    def __init__(self, matrix: Array) -> None:
        self.matrix = matrix
        left, right, self.pair_indices = _get_pair_indices(len(matrix))
        is_small = len(left) * matrix.shape[1] <= _MAX_PAIRED_CELLS
        # With each pair multiplied out once, one matrix product serves all replicates.
        self.pair_products = matrix[left] * matrix[right] if is_small else None

    def compute_products(self, weights: Array) -> Array:
        """Return the cross-products under each replicate's `weights`."""
        if self.pair_products is None:
            return compute_weighted_products(self.matrix[None], weights)
        return (weights @ self.pair_products.T).take(self.pair_indices, 1)


class WorkingMatrix:
    """Per-replicate columns as (replicates, columns, rows), followed by any shared ones."""

    def __init__(self, per_replicate: Array, shared: SharedColumns | None = None) -> None:
        self.per_replicate, self.shared = per_replicate, shared

    def __len__(self) -> int:
        return len(self.per_replicate)

    def __getitem__(self, replicates: Array) -> WorkingMatrix:
        return WorkingMatrix(self.per_replicate[replicates], self.shared)

    def compute_products(self, weights: Array | None) -> Array:
        """The cross-products under weights of 0 or more."""
        count, split, rows = self.per_replicate.shape
        weights = np.ones((1, rows)) if weights is None else weights
        first = compute_weighted_products(self.per_replicate, weights)
        if self.shared is None:
            return first
        width = split + len(self.shared.matrix)
        weighted = (self.per_replicate * weights[:, None]).reshape(-1, rows)
        products = np.empty((count, width, width))
        products[:, :split, :split] = first
        cross = (weighted @ self.shared.matrix.T).reshape(count, split, width - split)
        products[:, :split, split:], products[:, split:, :split] = cross, cross.mT
        products[:, split:, split:] = self.shared.compute_products(weights)
        return products

    def sum_weighted(self, weights: Array) -> Array:
        """Each column's weighted sum over rows."""
        sums = sum_weighted_rows(self.per_replicate, weights)
        return sums if self.shared is None else np.hstack([sums, weights @ self.shared.matrix.T])

    def combine_columns(self, coefficients: Array) -> Array:
        """Return the columns' linear combination with (replicates, columns) `coefficients`."""
        split = self.per_replicate.shape[1]
        values: Array = (coefficients[:, None, :split] @ self.per_replicate)[:, 0]
        if self.shared is not None:
            values += coefficients[:, split:] @ self.shared.matrix
        return values


def compute_weighted_products(
    matrix: Array, weights: Array | None, *, has_intercept: bool = False
) -> Array:
    """Compute weighted cross-products, with the kernel that is fastest for their size.

    Parameters
    ----------
    matrix : (replicates or 1, columns, rows) array
    weights : (replicates or 1, rows) array or None
    has_intercept : bool
        Whether the first column is 1, except in rows where every column is 0.

    Returns
    -------
    (replicates, columns, columns) float64 array
    """
    width, rows = matrix.shape[1:]
    count = max(len(matrix), 1 if weights is None else len(weights))
    columns = matrix.swapaxes(0, 1)
    if width <= _MAX_BROADCAST_COLUMNS and 2 * count <= _GIL_THRESHOLD < count * width**2:
        # Every pair twice, but in one call that is large enough for NumPy to release the GIL.
        weighted = columns if weights is None else columns * weights
        return np.vecdot(weighted[:, None], columns).astype(float).transpose(2, 0, 1)
    if width <= _MAX_DOT_PRODUCT_COLUMNS[matrix.itemsize]:
        products = np.empty((width, width, count))
        for j, column in enumerate(columns):
            if weights is not None:
                column = weights if has_intercept and not j else column * weights
            products[j, j:] = products[j:, j] = np.vecdot(columns[j:], column)
        return products.transpose(2, 0, 1)
    products = np.zeros((count, width, width))
    roots = None if weights is None else np.sqrt(weights)
    for replicates, row_slice in iterate_blocks(count, width // 4, rows):
        block = select_replicates(matrix, replicates)[:, :, row_slice]
        if roots is not None:
            block = block * select_replicates(roots, replicates)[:, None, row_slice]
        products[replicates] += block @ block.mT
    return products
