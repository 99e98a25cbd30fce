"""The random-effects design matrix Z of a generalized linear mixed model, as a linear operator.

The random effects form independent blocks of equal size q. Arrays of effects have the shape
(replicates, k, blocks, q), and arrays of rows (replicates, k, rows), for any k.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol, Self

import numpy as np

from truedag.estimation.design.groups import Groups
from truedag.estimation.linalg.cross_products import select_replicates
from truedag.language.values import Array, Numeric


class RandomDesign(Protocol):
    """Products with Z, whose columns have a mean square of about 1."""

    @property
    def basis(self) -> Array:
        """(m, q, q): a block's covariance is L L', where L is a linear combination of these."""

    def project_rows(self, values: Array) -> Array:
        """Return Z' `values`."""

    def expand_effects(self, effects: Array) -> Array:
        """Return Z `effects`."""

    def compute_cross_products(self, weights: Array) -> Array:
        """Return the blocks of Z' diag(`weights`) Z, of shape (replicates, k, blocks, q, q)."""

    def compute_row_variances(self, covariance: Array) -> Array:
        """Return the diagonal of Z `covariance` Z', from (replicates, 1, blocks, q, q)."""

    def bound_changes(self, effects: Array) -> Array:
        """Return a bound on the rows of Z `effects` in each block: (replicates, k, blocks, 1)."""

    def select_replicates(self, indices: Array) -> Self:
        """Return the design of the replicates at `indices`."""


@dataclass(frozen=True)
class GroupedDesign:
    """One grouping factor with correlated coefficients. Each group is a block.

    Attributes
    ----------
    groups : Groups
    columns : (replicates or 1, q, rows) array, optional
        None for a random intercept alone.
    """

    groups: Groups
    columns: Array | None = None

    @cached_property
    def basis(self) -> Array:
        """The unit matrices of the lower triangle."""
        size = 1 if self.columns is None else self.columns.shape[1]
        return np.eye(size * size).reshape(size, size, size, size)[np.tril_indices(size)]

    def project_rows(self, values: Array) -> Array:
        """Return Z' `values`."""
        if self.columns is None:
            return self.groups.sum_by_group(values)[..., None]
        columns = self.columns.swapaxes(0, 1)[:, :, None]
        return np.stack([self.groups.sum_by_group(values * column) for column in columns], -1)

    def expand_effects(self, effects: Array) -> Array:
        """Return Z `effects`."""
        values = self.groups.expand_to_rows(effects[..., 0])
        if self.columns is not None:
            values *= self.columns[:, :1]
            for index in range(1, effects.shape[-1]):
                values += (
                    self.groups.expand_to_rows(effects[..., index]) * self.columns[:, index, None]
                )
        return values

    def compute_cross_products(self, weights: Array) -> Array:
        """Return each group's Z' diag(`weights`) Z."""
        if self.columns is None:
            return self.project_rows(weights)[..., None]
        columns = self.columns.swapaxes(0, 1)[:, :, None]
        return np.stack([self.project_rows(weights * column) for column in columns], -1)

    def compute_row_variances(self, covariance: Array) -> Array:
        """Return the diagonal of Z `covariance` Z'."""
        products = self.expand_effects(covariance[:, 0].swapaxes(1, 2))
        return products if self.columns is None else (products * self.columns).sum(1, keepdims=True)

    @cached_property
    def _magnitudes(self) -> Array:
        assert self.columns is not None
        return np.abs(self.columns).max(2)[:, None, None]

    def bound_changes(self, effects: Array) -> Array:
        """Return a bound on the rows of Z `effects` in each group."""
        if self.columns is None:
            return np.abs(effects)
        return (np.abs(effects) * self._magnitudes).sum(-1, keepdims=True)

    def select_replicates(self, indices: Array) -> GroupedDesign:
        """Return the design of the replicates at `indices`."""
        columns = None if self.columns is None else select_replicates(self.columns, indices)
        return GroupedDesign(select_replicates(self.groups, indices), columns)


@dataclass(frozen=True)
class CrossedDesign:
    """Random intercepts of several factors, crossed or nested. All their levels are one block.

    Attributes
    ----------
    factors : sequence of Groups
    """

    factors: Sequence[Groups]

    @cached_property
    def _slices(self) -> list[slice]:
        stops = np.cumsum([factor.count for factor in self.factors]).tolist()
        return [
            slice(stop - factor.count, stop)
            for factor, stop in zip(self.factors, stops, strict=True)
        ]

    @cached_property
    def _cells(self) -> list[tuple[slice, slice, Groups]]:
        """For each pair of factors: their effects' indices, and the groups of their level pairs."""
        pairs = list(zip(self._slices, self.factors, strict=True))
        return [
            (rows, columns, cross_groups(first, second))
            for index, (rows, first) in enumerate(pairs)
            for columns, second in pairs[: index + 1]
        ]

    @cached_property
    def basis(self) -> Array:
        """For each factor, the diagonal matrix that selects its levels."""
        indicators = np.repeat(np.eye(len(self.factors)), [f.count for f in self.factors], 1)
        return indicators[:, :, None] * np.eye(indicators.shape[1])

    def project_rows(self, values: Array) -> Array:
        """Return Z' `values`."""
        return np.concatenate([f.sum_by_group(values) for f in self.factors], -1)[:, :, None]

    def expand_effects(self, effects: Array) -> Array:
        """Return Z `effects`."""
        pairs = zip(self._slices, self.factors, strict=True)
        return np.sum([factor.expand_to_rows(effects[:, :, 0, part]) for part, factor in pairs], 0)

    def compute_cross_products(self, weights: Array) -> Array:
        """Return Z' diag(`weights`) Z."""
        size = self._slices[-1].stop
        products = np.empty((*weights.shape[:2], 1, size, size))
        for rows, columns, cells in self._cells:
            block = cells.sum_by_group(weights).reshape(products[..., rows, columns].shape)
            products[..., rows, columns], products[..., columns, rows] = block, block.mT
        return products

    def compute_row_variances(self, covariance: Array) -> Array:
        """Return the diagonal of Z `covariance` Z'."""
        parts = [
            cells.expand_to_rows(covariance[..., rows, columns].reshape(len(covariance), 1, -1))
            * (1 if rows == columns else 2)
            for rows, columns, cells in self._cells
        ]
        return np.sum(parts, 0)

    def bound_changes(self, effects: Array) -> Array:
        """Return a bound on the rows of Z `effects`."""
        return np.sum(
            [np.abs(effects[..., part]).max(-1, keepdims=True) for part in self._slices], 0
        )

    def select_replicates(self, indices: Array) -> CrossedDesign:
        """Return the design of the replicates at `indices`."""
        return CrossedDesign([select_replicates(factor, indices) for factor in self.factors])


def cross_groups(first: Groups, second: Groups) -> Groups:
    """Return a group for each pair of levels, empty ones included, in row-major order."""
    return Groups(first.codes * second.count + second.codes, first.count * second.count)


class RandomFactor(NamedTuple):
    """A grouping factor, with the columns whose coefficients vary between its groups.

    Each column broadcasts to (replicates, rows).
    """

    groups: Groups
    columns: Sequence[Numeric] = (1.0,)
