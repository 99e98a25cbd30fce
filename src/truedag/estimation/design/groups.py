"""Groups of rows defined by a column, which may differ between replicates."""

import numpy as np

from truedag.estimation.batch import Batch
from truedag.language.grouping import Grouping
from truedag.language.values import Array, Column, Factor


class Groups:
    """A partition of the rows of each replicate.

    Parameters
    ----------
    codes : (replicates or 1, rows) int array
        Each row's group, from 0. A group may be empty in some replicates unless `shared` is given.
    count : int
        The number of groups.
    shared : Grouping, optional
        A faster representation of groups that are the same in every replicate.
    """

    def __init__(self, codes: Array, count: int, shared: Grouping | None = None) -> None:
        self.codes = codes
        self.count = count
        self.shared = shared  # the faster form, for groups that every replicate shares
        self._flat_indices: Array = np.empty(0)

    @classmethod
    def from_grouping(cls, grouping: Grouping) -> Groups:
        """Wrap a partition that is the same in every replicate."""
        return cls(grouping.codes[None], grouping.count, grouping)

    @classmethod
    def from_column(cls, column: Column) -> Groups:
        """Group the rows by the values of `column`. Missing values form a group of their own."""
        values = column.codes if isinstance(column, Factor) else np.nan_to_num(column, nan=np.inf)
        if len(values) == 1:
            return cls.from_grouping(Grouping(np.unique(values[0], return_inverse=True)[1]))
        low, high = values.min(), values.max()
        if high < low + values.shape[1]:
            codes = (values - low).astype(np.intp)
            if np.array_equal(codes + low, values):
                return cls(codes, int(high - low) + 1)
        # Ranks within each replicate, so that its groups do not depend on the others'.
        order = np.argsort(values, axis=-1)
        ordered = np.take_along_axis(values, order, -1)
        codes = np.zeros(values.shape, np.intp)
        is_new: Array = ordered[:, 1:] != ordered[:, :-1]
        ranks: Array = is_new.cumsum(-1)
        np.put_along_axis(codes, order[:, 1:], ranks, -1)
        return cls(codes, int(codes.max()) + 1)

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, replicates: slice | Array) -> Groups:
        return Groups(self.codes[replicates], self.count)

    def _get_flat_indices(self, replicates: int) -> Array:
        """Return each row's flat index into an array of (replicates, groups)."""
        if len(self._flat_indices) != replicates:
            self._flat_indices = self.codes + self.count * np.arange(replicates)[:, None]
        return self._flat_indices

    def sum_by_group(self, values: Array) -> Array:
        """Sum (replicates, [k,] rows) `values`, which are 0 in unfitted rows, to (…, groups)."""
        if self.shared is not None:
            return self.shared.sum_by_group(values if values.dtype.kind == "f" else 1.0 * values)
        if values.ndim == 3:
            return np.stack([self.sum_by_group(column) for column in values.swapaxes(0, 1)], 1)
        count = max(len(self), len(values))
        flat = np.broadcast_to(values, (count, values.shape[1])).ravel()
        return np.bincount(self._get_flat_indices(count).ravel(), flat, count * self.count).reshape(
            count, -1
        )

    def expand_to_rows(self, values: Array) -> Array:
        """Repeat (replicates, [k,] groups) `values` for the rows of each group."""
        if self.shared is not None:
            return self.shared.broadcast_to_rows(values)
        if values.ndim == 3:
            return np.stack([self.expand_to_rows(column) for column in values.swapaxes(0, 1)], 1)
        return values.take(self._get_flat_indices(len(values)) if len(values) > 1 else self.codes)

    def compute_sizes(self, weights: Array | None) -> Array:
        """Return each group's total weight, or its row count if `weights` is None."""
        if weights is None and self.shared is not None:
            return self.shared.sizes[None]
        return self.sum_by_group(np.ones(self.codes.shape) if weights is None else weights)

    def count_nonempty(self, weights: Array | None) -> Array:
        """Count the groups with nonzero total weight in each replicate."""
        return np.count_nonzero(self.compute_sizes(weights), axis=-1)

    def find_parents(self, outer: Groups, mask: Array | None) -> tuple[Array, Array]:
        """Find the group of `outer` that contains each group's rows in `mask`.

        Returns
        -------
        parents : (replicates or 1, groups) int array
        is_nested : (replicates or 1,) bool array
            False if some group has rows in two groups of `outer`.
        """
        codes = self.codes if mask is None else np.where(mask, self.codes, self.count)
        codes, outer_codes = np.broadcast_arrays(codes, outer.codes)
        parents = np.zeros((len(codes), self.count + 1), np.intp)
        np.put_along_axis(parents, codes, outer_codes, 1)
        agrees = (np.take_along_axis(parents, codes, 1) == outer_codes) | (codes == self.count)
        return parents[:, :-1], np.asarray(agrees.all(1))


class GroupMeans:
    """Weighted means within groups. A group without weight has the mean 0."""

    def __init__(self, groups: Groups, weights: Array | None) -> None:
        self.groups, self.weights = groups, weights
        sizes = groups.compute_sizes(weights)
        self._inverse_sizes = 1 / np.where(sizes > 0, sizes, np.inf)

    def __call__(self, values: Array) -> Array:
        """Return each row's group mean of (replicates, [k,] rows) `values`."""
        if self.weights is not None:
            values = values * (self.weights[:, None] if values.ndim == 3 else self.weights)
        return self.divide_totals(values)

    def divide_totals(self, values: Array) -> Array:
        """Return, for each row, its group's unweighted sum of `values` over the group's weight."""
        inverse = self._inverse_sizes[:, None] if values.ndim == 3 else self._inverse_sizes
        return self.groups.expand_to_rows(self.groups.sum_by_group(values) * inverse)

    @property
    def leverage(self) -> Array:
        """Each row's fraction of its group's weight."""
        fractions = self.groups.expand_to_rows(self._inverse_sizes)
        return fractions if self.weights is None else fractions * self.weights

    def subtract_means(self, values: Array) -> Array:
        """Return the deviations of `values` from the group means; 0 in rows of weight 0."""
        deviations = self(values)
        np.subtract(values, deviations, out=deviations)
        if self.weights is not None:
            deviations *= (self.weights[:, None] if values.ndim == 3 else self.weights) > 0
        return remove_rounding_error(deviations, values)


def get_groups(batch: Batch, name: str) -> Groups:
    """Return the groups defined by the column `name`, cached in `batch`."""
    if (grouping := batch.groups.get(name)) is not None:
        return Groups.from_grouping(grouping)
    column = batch.columns[name]
    key = ("groups", id(column))
    if key not in batch.cache:
        batch.cache[key] = (Groups.from_column(broadcast_rows(column, batch.row_count)), column)
    return batch.cache[key][0]


def broadcast_rows(column: Column, rows: int) -> Column:
    """Broadcast a constant column of shape (replicates, 1) to all rows."""
    if isinstance(column, Factor):
        return Factor(np.broadcast_to(column.codes, (len(column.codes), rows)), column.levels)
    return column if column.shape[1] == rows else np.broadcast_to(column, (len(column), rows))


def remove_rounding_error(deviations: Array, values: Array) -> Array:
    """Set `deviations` to 0 in replicates where they are only the rounding error of `values`."""
    is_rounding_error = np.vecdot(deviations, deviations) < 1e-26 * np.vecdot(values, values)
    return (
        np.where(is_rounding_error[..., None], 0.0, deviations)
        if is_rounding_error.any()
        else deviations
    )
