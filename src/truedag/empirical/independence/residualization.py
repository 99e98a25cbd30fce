"""Flexible regression on the conditioning columns, which yields the residuals to be tested."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, combinations, combinations_with_replacement, islice

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from truedag.language.grouping import Grouping
from truedag.language.values import Array, Column, Factor

_MAX_COLUMNS = 120
_MAX_EQUATION_FEATURES = 12
_MAX_JUMPS = 3  # in each column
_JUMP_THRESHOLD = 12  # chi-squared, allowing for the search over thresholds
_RANK_TOLERANCE = 1e-10  # as a fraction of a column's sum of squares


class Residualizer:
    """Least squares on an orthonormal basis of linear, curved and interaction terms.

    Arrays of columns have the shape (columns, rows).

    Parameters
    ----------
    given
        The conditioning columns.
    features
        Further candidate regressors, in order of preference.
    rows
        The row count.
    unit_count
        The count of independent units, which limits the basis to one column for every six.
    within
        Groups whose means are absorbed.
    """

    def __init__(
        self, given: Sequence[Column], features: Iterable[Array], rows: int, unit_count: int,
        within: Grouping | None,
    ) -> None:  # fmt: skip
        self.given, self.rows, self.within = given, rows, within
        blocks = [encode_column(column) for column in given]
        self.linear_basis = self.orthonormalize_columns(
            [line for block in blocks for line in block]
        )
        max_columns = min(unit_count // 6, _MAX_COLUMNS)
        novel_features = self._filter_independent(
            islice(features, 20 * _MAX_EQUATION_FEATURES), self.linear_basis
        )
        extras = chain(
            islice(novel_features, _MAX_EQUATION_FEATURES),
            _generate_nonlinear_features(blocks, rows),
        )
        added = self.orthonormalize_columns(
            [*islice(extras, max(max_columns - len(self.linear_basis), 0))], self.linear_basis
        )
        self.basis = np.vstack([self.linear_basis, added])
        self._index_size = (
            min(_choose_frequency_count(rows), unit_count // 30) if len(given) > 1 else 0
        )
        self._axes: list[Array] = []  # the columns in which jumps are sought
        self._clip_fraction = 1.0  # of the bound, at which residuals are clipped

    def center_columns(self, values: Array) -> Array:
        """Subtract the overall mean, or the group means if `within` is set."""
        means = (
            self.within.compute_group_means(values)
            if self.within
            else values.mean(-1, keepdims=True)
        )
        return np.asarray(values - means)

    def orthonormalize_columns(
        self, columns: Sequence[Array] | Array, existing: Array | None = None
    ) -> Array:
        """Return an orthonormal basis of `columns`, orthogonal to the mean and to `existing`."""
        if not len(columns):
            return np.empty((0, self.rows))
        matrix = np.array(columns, float)
        matrix -= matrix.mean(1, keepdims=True)
        matrix /= np.linalg.norm(matrix, axis=1, keepdims=True) + 1e-300
        matrix = self.center_columns(matrix) if self.within else matrix
        if existing is not None:
            matrix -= matrix @ existing.T @ existing
        values, vectors = np.linalg.eigh(matrix @ matrix.T)
        is_independent = values > _RANK_TOLERANCE
        return np.asarray((vectors[:, is_independent] / np.sqrt(values[is_independent])).T @ matrix)

    def _filter_independent(self, columns: Iterable[Array], existing: Array) -> Iterator[Array]:
        for column in columns:
            if len(added := self.orthonormalize_columns([column], existing)):
                existing = np.vstack([existing, added])
                yield added[0]

    def build_basis(self, values: Array) -> Array:
        """Extend the basis for one response, with curves of its linear predictor and steps."""
        basis, axes = self.basis, self._axes
        if self._index_size:
            index = self.linear_basis @ compute_ranks(values) @ self.linear_basis
            curves = self.orthonormalize_columns(
                [index**3, *islice(_generate_cosines(index), self._index_size)], basis
            )
            basis, axes = np.vstack([basis, curves]), axes and [*axes, index]
        for axis in axes:
            for _ in range(_MAX_JUMPS):
                if (jump := self._find_jump(values, basis, axis)) is None:
                    break
                basis = np.vstack([basis, self.orthonormalize_columns([jump], basis)])
        return basis

    def _find_jump(self, values: Array, basis: Array, axis: Array) -> Array | None:
        """Return the indicator of the rows below a significant step along `axis`, if any."""
        residuals, count = self.compute_residuals(values, basis), np.arange(1, self.rows + 1)
        order = np.argsort(axis)
        fitted = sum(np.cumsum(column[order]) ** 2 for column in basis)
        gains = np.cumsum(residuals[order]) ** 2 / (count * (1 - count / self.rows) - fitted + 1e-3)
        gains[np.diff(axis[order], append=axis.max()) == 0] = 0  # ties cannot be split
        if gains.max() <= _JUMP_THRESHOLD * residuals @ residuals / (self.rows - len(basis)):
            return None
        threshold = float(axis[order[gains.argmax()]])
        return axis <= threshold

    def compute_residuals(self, values: Array, basis: Array) -> Array:
        """Return the least-squares residuals of `values` on the orthonormal `basis`."""
        centered = self.center_columns(values)
        return np.asarray(centered - centered @ basis.T @ basis)

    def compute_robust_residuals(self, values: Array, basis: Array) -> Array:
        """Return clipped Huber residuals, so that one outlier does not shift all the others."""
        residuals = self.compute_residuals(values, basis)
        if np.abs(residuals).max() > 3 * _compute_clip_bound(residuals) > 0 and not self.within:
            design = np.vstack([np.full(self.rows, self.rows**-0.5), basis])
            residuals = values - np.median(values)
            for _ in range(6):
                sizes: Array = np.abs(residuals)
                floor = _compute_clip_bound(residuals) / 4 + 1e-12 * float(sizes.max())
                weights: Array = 1 / sizes.clip(floor)
                weighted = design * (weights / weights.max())
                residuals = (
                    values - np.linalg.lstsq(weighted @ design.T, weighted @ values)[0] @ design
                )
        bound = self._clip_fraction * _compute_clip_bound(residuals) or np.inf
        return np.clip(residuals, -bound, bound)

    def add_radial_basis(self, points: Array, count: int) -> Residualizer:
        """Return a copy whose basis also has the distances to `count` random rows of `points`."""
        centers = np.random.default_rng(0).permutation(self.rows)[:count]
        refined = copy.copy(self)
        refined._clip_fraction = 0.4  # downweights the few rows that are still fitted badly
        refined._axes = [*points.T]
        added = self.orthonormalize_columns(cdist(points[centers], points), self.basis)
        refined.basis = np.vstack([self.basis, added])
        return refined

    def add_columns(self, columns: Array) -> Residualizer:
        """Return a copy whose basis also spans `columns`."""
        extended = copy.copy(self)
        extended.basis = np.vstack([self.basis, self.orthonormalize_columns(columns, self.basis)])
        return extended


def compute_coordinates(columns: Sequence[Column]) -> Array:
    """Return coordinates of shape (rows, columns), scaled for a nearest-neighbor search."""
    axes = [c.codes[0] * 2.0 if isinstance(c, Factor) else _blend_with_ranks(c[0]) for c in columns]
    return np.column_stack(axes)


def find_neighbors(points: Array, count: int) -> Array:
    """Return the indices of each row's nearest other rows, with the shape (count, rows)."""
    # Ties would all share the same few neighbours.
    points = points + np.random.default_rng(0).uniform(0, 1e-9, points.shape)
    # An exact search slows steeply with each dimension, and approximate neighbors suffice.
    indices = KDTree(points).query(points, count + 1, eps=points.shape[1] // 2)[1]
    return np.asarray(indices[:, 1:].T)


def _compute_clip_bound(residuals: Array) -> float:
    """Return a robust bound, about 3.3 sds for normal residuals."""
    return 2 * float(np.quantile(np.abs(residuals), 0.9))


def encode_column(column: Column) -> Array:
    """Return a factor's dummies or a standardized numeric column, as (columns, rows)."""
    if isinstance(column, Factor):
        return np.asarray(column.codes == np.unique(column.codes)[1:, None], float)
    centered = column - column.mean()
    return np.asarray(centered / (centered.std() or 1))


def compute_ranks(values: Array) -> Array:
    """Return midranks, scaled to lie between 0 and 1."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray(((np.cumsum(counts) - counts / 2) / len(values))[inverse])


def _blend_with_ranks(values: Array) -> Array:
    """Average the rescaled values with their ranks, to resolve both the center and the tails."""
    return np.asarray((compute_ranks(values) + (values - values.min()) / (np.ptp(values) or 1)) / 2)


def _choose_frequency_count(rows: int) -> int:
    return min(round(rows ** (1 / 3)), 24)


def _generate_cosines(values: Array) -> Iterator[Array]:
    position = _blend_with_ranks(values)
    yield position
    for frequency in range(2, len(np.unique(values))):
        yield np.cos(np.pi * frequency * position, dtype=np.float32)  # several times faster


def _generate_nonlinear_features(blocks: Sequence[Array], rows: int) -> Iterator[Array]:
    """Yield curves and interactions in order of priority, as the basis size is limited."""
    curved = [b[0] for b in blocks if len(b) == 1 and len(np.unique(b[0][:1000])) > 2]
    cosines = [_generate_cosines(values) for values in curved]

    def take_cosines(count: int) -> Iterator[Array]:
        return (
            cosine for _ in range(count) for generator in cosines for cosine in islice(generator, 1)
        )

    yield from (values * values for values in curved)
    yield from take_cosines(2)
    yield from (a * b for one, other in combinations(blocks, 2) for a in one for b in other)
    yield from take_cosines(_choose_frequency_count(rows) // 2)
    for i, j, k in combinations_with_replacement(range(len(blocks)), 3):
        if (i < j or len(blocks[i]) == 1) and (j < k or len(blocks[k]) == 1):
            yield from (a * b * c for a in blocks[i] for b in blocks[j] for c in blocks[k])
    yield from take_cosines(_choose_frequency_count(rows) // 2)
