"""Operations across rows, shared by equations and formulas: lags and group means."""

from functools import cached_property

import numpy as np

from truedag.language.values import Array, Column, Factor


class Grouping:
    """The assignment of rows to groups, which is the same in every replicate.

    Parameters
    ----------
    codes : ndarray of int, shape (rows,)
        Each row's group. Every code from 0 to the maximum must occur.
    """

    def __init__(self, codes: Array) -> None:
        self.codes = codes
        self.sizes = np.bincount(codes)
        self.count = len(self.sizes)
        self.starts = np.cumsum(self.sizes) - self.sizes
        self.consecutive = bool(np.all(codes[1:] >= codes[:-1]))
        self.balanced = self.consecutive and bool(np.all(self.sizes == self.sizes[0]))

    @cached_property
    def order(self) -> Array:
        """The row indices, sorted by group."""
        return np.argsort(self.codes, kind="stable")

    @cached_property
    def steps(self) -> Array:
        """Each row's zero-based index within its group."""
        steps = np.empty(len(self.codes), np.intp)
        steps[self.order] = np.arange(len(steps)) - np.repeat(self.starts, self.sizes)
        return steps

    def sum_by_group(self, values: Array) -> Array:
        """Sum `values` of shape (..., rows) to the shape (..., groups)."""
        if self.balanced:
            # A matrix product is far quicker than a sum over a short axis.
            size = int(self.sizes[0])
            totals: Array = values.reshape(-1, size) @ np.ones(
                size, values.dtype if values.dtype.kind == "f" else float
            )
            return totals.reshape(*values.shape[:-1], self.count)
        ordered = values if self.consecutive else values[..., self.order]
        return np.add.reduceat(ordered, self.starts, axis=-1, dtype=float)

    def broadcast_to_rows(self, values: Array) -> Array:
        """Repeat `values` of shape (..., groups) to the shape (..., rows)."""
        if self.balanced:  # several times faster
            return values.repeat(int(self.sizes[0]), axis=-1)
        return values.take(self.codes, axis=-1)

    def compute_group_means(self, values: Array, mask: Array | None = None) -> Array:
        """Return each row's group mean of `values`, over the rows where `mask` is true."""
        if mask is None:
            return self.broadcast_to_rows(self.sum_by_group(values) / self.sizes)
        return self.broadcast_to_rows(
            self.sum_by_group(np.where(mask, values, 0.0)) / self.sum_by_group(mask * 1.0)
        )

    def lag_column(self, column: Column, k: int, initial: float = np.nan) -> Column:
        """Lag by `k` rows within each group, starting from `initial` or from a missing level."""
        if isinstance(column, Factor):
            return Factor(self._shift_rows(column.codes, k, -1), column.levels)
        return self._shift_rows(column, k, initial)

    def _shift_rows(self, values: Array, k: int, initial: float) -> Array:
        values = np.broadcast_to(values, (*values.shape[:-1], len(self.codes)))
        if self.consecutive:
            shifted = np.roll(values, k, axis=-1)
        else:
            shifted = np.empty_like(values)
            shifted[..., self.order] = values[..., np.roll(self.order, k)]
        shifted[..., self.steps < k] = initial
        return shifted
