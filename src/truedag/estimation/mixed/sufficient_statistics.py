"""The sufficient statistics of a linear mixed model: the only pass over the rows.

Write W = [X y] for the k fixed columns with the response, and Z for the q random ones. A QR
decomposition of each group's Z leaves a q x q triangle T and a q x k block U = Q'W. With
Var(group effects) = sigma² Psi, and V = I + Z Psi Z',

    W' V⁻¹ W = within + sum of U' (I + T Psi T')⁻¹ U,

where `within` is what remains of W'W after each group's own regression on Z.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from truedag.estimation.design.groups import Groups
from truedag.estimation.linalg.cross_products import select_replicates
from truedag.estimation.linalg.elimination import compute_inverse_root, view_diagonal
from truedag.language.values import Array, Numeric

_MAX_PAIRWISE_COLUMNS = 10  # with more, one matrix product is faster
_RANK_TOLERANCE = 1e-10  # of a column's sum of squares: less than this left over is rounding error


@dataclass(frozen=True)
class SufficientStatistics:
    """Groups lie along the last axis, so that arithmetic on their small matrices is vectorised."""

    within: Array  # (replicates, k, k)
    triangles: Array  # (replicates or 1, q, q, groups)
    blocks: Array  # (replicates, q, k, groups)
    counts: Array  # (groups,): how many real groups each one stands for
    # For nested intercepts: how these groups form larger ones, those still larger ones, and so on.
    parents: tuple[Groups, ...] = ()
    # The coefficient count and level count of each further, crossed factor. A column for each of
    # their effects precedes those of W in `within` and `blocks`.
    crossed_shape: tuple[tuple[int, int], ...] = ()

    @property
    def block_sizes(self) -> tuple[int, ...]:
        """The sizes of the diagonal blocks of Psi: the coefficient count of each factor."""
        if self.crossed_shape:
            return self.blocks.shape[1], *(size for size, _ in self.crossed_shape)
        return (self.blocks.shape[1],) * (len(self.parents) + 1)

    @cached_property
    def total(self) -> Array:
        """W'W."""
        start = sum(size * count for size, count in self.crossed_shape)
        return self.within[:, start:, start:] + _sum_cross_products(self.blocks[:, :, start:])

    def select_replicates(self, replicates: Array) -> SufficientStatistics:
        """Return the statistics of the replicates at the ascending indices `replicates`."""
        if len(replicates) == len(self.within):
            return self
        within, triangles = self.within[replicates], select_replicates(self.triangles, replicates)
        parents = tuple(select_replicates(parent, replicates) for parent in self.parents)
        return SufficientStatistics(
            within, triangles, self.blocks[replicates], self.counts, parents, self.crossed_shape
        )

    def scale_columns(self, factors: Array) -> SufficientStatistics:
        """Return the statistics of W's columns times `factors`, of shape (replicates, k)."""
        factors = np.hstack(
            [np.ones((len(factors), self.within.shape[1] - factors.shape[1])), factors]
        )
        within = self.within * factors[:, :, None] * factors[:, None, :]
        return replace(self, within=within, blocks=self.blocks * factors[:, None, :, None])

    def pool_groups(self) -> SufficientStatistics:
        """The same likelihood from fewer groups, where the design is alike in every replicate.

        Groups with one triangle matter only through the cross-products of their blocks, so any
        square root of those, which has q * k columns, can stand in for all of them.
        """
        replicates, q, k, count = self.blocks.shape
        width = q * k
        if len(self.triangles) > 1 or self.parents or self.crossed_shape or count <= 2 * width:
            return self
        keys = self.triangles.reshape(q * q, count)
        flat = self.blocks.reshape(replicates, width, count)
        if (keys == keys[:, :1]).all():
            first, roots, counts = [0] * width, [_compress_columns(flat)], [count / width] * width
        else:
            _, patterns, sizes = np.unique(keys, axis=1, return_inverse=True, return_counts=True)
            patterns, common = patterns.ravel(), sizes > 2 * width
            first = np.flatnonzero(~common[patterns]).tolist()
            roots, counts = [flat[..., first]], [1.0] * len(first)
            for pattern in np.flatnonzero(common):
                members = np.flatnonzero(patterns == pattern)
                roots.append(_compress_columns(flat[..., members]))
                first += [int(members[0])] * width
                counts += [len(members) / width] * width
        blocks = np.concatenate(roots, -1).reshape(replicates, q, k, -1)
        return SufficientStatistics(
            self.within, self.triangles[..., first], blocks, np.array(counts)
        )


def _sum_cross_products(blocks: Array) -> Array:
    return (blocks @ blocks.swapaxes(-1, -2)).sum(1)


def _compress_columns(columns: Array) -> Array:
    """A square matrix with the same cross-products of rows."""
    products = columns @ columns.swapaxes(1, 2)
    return (compute_inverse_root(products, 1e-15) @ products).mT


def stack_columns(columns: Sequence[Numeric], rows: int, weights: Array | None) -> Array:
    """A new (replicates or 1, columns, rows) array, with zeros in the rows of no weight."""
    shape = np.broadcast_shapes(
        (1, rows), () if weights is None else weights.shape, *map(np.shape, columns)
    )
    stack = np.empty((shape[0], len(columns), rows))
    for j, column in enumerate(columns):
        stack[:, j] = column
    if weights is not None:
        np.copyto(stack, 0.0, where=weights[:, None] == 0)
    return stack


def orthonormalize_columns(random: Array, rows: Array) -> Array:
    """Turn Z in place into Z B, whose columns have mean square 1 and are orthogonal; return B.

    A full covariance is the same model in any basis, and in this one its entries are of one size.
    """
    replicates, q, _ = random.shape
    basis = np.tile(np.eye(q), (replicates, 1, 1))
    before = np.vecdot(random, random)
    for a in range(q):
        for b in range(a):
            projection = (np.vecdot(random[:, a], random[:, b]) / rows)[:, None]
            random[:, a] -= projection * random[:, b]
            basis[:, :, a] -= projection * basis[:, :, b]
        residual_squares = np.vecdot(random[:, a], random[:, a])
        scale = np.where(
            residual_squares > _RANK_TOLERANCE**2 * before[:, a],
            np.sqrt(rows / residual_squares),
            np.nan,
        )[:, None]
        random[:, a] *= scale
        basis[:, :, a] *= scale
    return basis


def compute_sufficient_statistics(
    data: Array, random: Array, groups: Groups
) -> SufficientStatistics:
    """Reduce W and Z, each (replicates, columns, rows) and already weighted, by group."""
    sums = (
        groups.sum_by_group(
            data if len(column) == 1 and (column == 1).all() else column[:, None] * data
        )
        for column in random.swapaxes(0, 1)
    )
    return decompose_groups(data @ data.mT, sums, random, groups)


def decompose_groups(
    total: Array, sums: Iterable[Array], random: Array, groups: Groups
) -> SufficientStatistics:
    """Return the statistics from W'W, each group's Z'W, column by column of Z, and Z itself."""
    q = random.shape[1]
    triangles = np.zeros((len(random), q, q, groups.count))
    blocks = np.empty((len(total), q, total.shape[1], groups.count))
    # Cholesky's recursion, for all groups at once. One with too few rows gets rows of zeros.
    for a, block in enumerate(sums):
        row = groups.sum_by_group(random[:, a, None] * random[:, a:])
        floor, blocks[:, a] = _RANK_TOLERANCE * row[:, :1], block
        for b in range(a):
            row -= triangles[:, b, a, None] * triangles[:, b, a:]
            blocks[:, a] -= triangles[:, b, a, None] * blocks[:, b]
        scale = np.where(row[:, :1] > floor, row[:, :1], np.inf) ** -0.5
        triangles[:, a, a:] = row * scale
        blocks[:, a] *= scale
    return SufficientStatistics(
        total - _sum_cross_products(blocks), triangles, blocks, np.ones(groups.count)
    )


def compute_intercept_statistics(
    columns: Sequence[Numeric], groups: Groups
) -> SufficientStatistics | None:
    """Reduce the columns of W for an unweighted random intercept, without copying the rows.

    Return None if that is slower, or if a column's mean is so large that it needs centering.
    """
    if groups.shared is None or len(columns) > _MAX_PAIRWISE_COLUMNS:
        return None
    row_count, roots = groups.codes.shape[1], np.sqrt(groups.shared.sizes)
    arrays = [np.asarray(column, float) for column in columns]
    arrays = [a if a.shape[1:] == (row_count,) else a * np.ones((1, row_count)) for a in arrays]
    count, size = max(map(len, arrays)), len(arrays)
    blocks, total = np.empty((count, 1, size, groups.count)), np.empty((count, size, size))
    for i, array in enumerate(arrays):
        blocks[:, 0, i] = groups.sum_by_group(array) / roots
        for j in range(i + 1):
            total[:, i, j] = total[:, j, i] = np.vecdot(array, arrays[j])
    is_variable = np.array([np.ndim(column) > 0 for column in columns])
    mean_fractions = (blocks[:, 0] @ roots) ** 2 / row_count / view_diagonal(total)
    if not (mean_fractions[:, is_variable] < 0.999).all():
        return None
    within = total - _sum_cross_products(blocks)
    return SufficientStatistics(within, roots[None, None, None], blocks, np.ones(groups.count))
