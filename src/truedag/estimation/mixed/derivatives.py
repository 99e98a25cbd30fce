"""Derivatives involving the rows' covariance V, for each structure that V can have.

V is linear in m unknowns, the free entries of Psi; dV is its derivative by one of them, and W holds
the k fixed columns with the response.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from truedag.estimation.mixed.sufficient_statistics import SufficientStatistics
from truedag.language.values import Array


class CovarianceDerivatives(NamedTuple):
    """Every array's first axis is the replicate."""

    products: Array  # W' V⁻¹ W
    log_det: Array
    traces: Array  # tr(V⁻¹ dV): m
    pair_traces: Array  # tr(V⁻¹ dV V⁻¹ dV): m x m
    first_order: Array  # W' V⁻¹ dV V⁻¹ W: m x k x k
    second_order: Callable[[Array], Array]  # M -> tr(M W' V⁻¹ dV V⁻¹ dV V⁻¹ W): m x m


@cache
def list_free_entries(block_sizes: tuple[int, ...]) -> tuple[Array, Array, Array]:
    """Return the row and column indices of Psi's free entries, and dPsi for each, flattened."""
    q, block_indices = sum(block_sizes), np.repeat(np.arange(len(block_sizes)), block_sizes)
    rows, columns = np.nonzero(np.tril(block_indices[:, None] == block_indices))
    units = np.zeros((len(rows), q, q))
    units[range(len(rows)), rows, columns] = units[range(len(rows)), columns, rows] = 1
    return rows, columns, units.reshape(-1, q * q)


def differentiate_correlated(
    statistics: SufficientStatistics, factor: Array
) -> CovarianceDerivatives:
    """Differentiate for one factor whose q effects have covariance ``factor @ factor.T``."""
    replicates, q, k, count = statistics.blocks.shape
    units = list_free_entries((q,))[2]
    triangles, blocks, log_det = _whiten_blocks(statistics, factor)
    zz = np.einsum("rcag,rcbg->rabg", triangles, triangles)  # Z' V⁻¹ Z
    zw = np.einsum("rcag,rcig->raig", triangles, blocks)  # Z' V⁻¹ W
    flat = zw.reshape(replicates, q * k, count)
    moments = (flat @ flat.mT).reshape(replicates, q, k, q, k).swapaxes(2, 3)

    def sum_pair_traces(matrices: Array) -> Array:
        """The sum over groups of tr(matrix dPsi Z'V⁻¹Z dPsi), for each pair of entries."""
        both = matrices.reshape(replicates, q * q, -1) @ zz.reshape(replicates, q * q, -1).mT
        both = both.reshape(replicates, q, q, q, q).swapaxes(2, 3)
        return units @ both.reshape(replicates, q * q, q * q) @ units.T

    return CovarianceDerivatives(
        products=statistics.within + (blocks @ blocks.mT).sum(1),
        log_det=log_det,
        traces=(zz @ statistics.counts).reshape(replicates, q * q) @ units.T,
        pair_traces=sum_pair_traces(zz * statistics.counts),
        first_order=(units @ moments.reshape(replicates, q * q, k * k)).reshape(
            replicates, -1, k, k
        ),
        second_order=lambda matrix: sum_pair_traces(
            np.einsum("raig,rbig->rabg", matrix[:, None] @ zw, zw)
        ),
    )


def _whiten_blocks(statistics: SufficientStatistics, factor: Array) -> tuple[Array, Array, Array]:
    """C⁻¹T and C⁻¹U for each group, where C C' = I + T Psi T'; and log det V."""
    replicates, q, k, count = statistics.blocks.shape
    scaled = factor.swapaxes(1, 2)[:, None] @ statistics.triangles
    inner = np.einsum("racg,rbcg->rabg", scaled, scaled)
    solved = np.empty((replicates, q, q + k, count))
    solved[:, :, :q], solved[:, :, q:] = statistics.triangles, statistics.blocks
    log_det = np.zeros(replicates)
    for a in range(q):
        pivot = 1 + inner[:, a, a]
        log_det += np.vecdot(np.log(pivot), statistics.counts)
        for b in range(a + 1, q):
            multiplier = (inner[:, b, a] / pivot)[:, None]
            inner[:, b] -= multiplier * inner[:, a]
            solved[:, b] -= multiplier * solved[:, a]
        solved[:, a] /= np.sqrt(pivot)[:, None]
    return solved[:, :, :q], solved[:, :, q:], log_det


def differentiate_nested(statistics: SufficientStatistics, factor: Array) -> CovarianceDerivatives:
    """Differentiate for an intercept at each nested level, innermost first. Psi is diagonal.

    Each innermost group is one row here. Each further level adds to V a rank-one matrix for each
    of its groups, which is applied to V⁻¹ by the Sherman-Morrison formula.
    """
    variances = np.vecdot(factor, factor)[:, :, None, None]
    ones, data = (
        statistics.triangles[:, 0],
        statistics.blocks[:, 0],
    )  # the intercept and W, on those rows

    def aggregate_levels(values: Array, level: int) -> Array:
        for parent in statistics.parents[:level]:
            values = parent.sum_by_group(values)
        return values

    def expand_levels(values: Array, level: int) -> Array:
        for parent in reversed(statistics.parents[:level]):
            values = parent.expand_to_rows(values)
        return values

    diagonal = 1 / (1 + variances[:, 0] * ones * ones)
    direction, updates = ones * diagonal, []
    for level in range(1, variances.shape[1]):
        shrink = 1 / (1 + variances[:, level] * aggregate_levels(ones * direction, level))
        updates.append((level, direction, variances[:, level] * shrink))
        direction = direction * expand_levels(shrink, level)

    def apply_inverse(values: Array) -> Array:
        solved: Array = values * diagonal
        for level, vector, multiplier in updates:
            solved -= vector * expand_levels(
                multiplier * aggregate_levels(vector * values, level), level
            )
        return solved

    solved = apply_inverse(data)
    totals = [aggregate_levels(ones * solved, level) for level in range(variances.shape[1])]
    expanded = [ones * expand_levels(total, level) for level, total in enumerate(totals)]
    left, right = np.stack(expanded, 1), np.stack([apply_inverse(values) for values in expanded], 1)
    shape = (*left.shape[:2], -1)
    return CovarianceDerivatives(
        statistics.within + solved @ data.mT,
        *_differentiate_log_det(statistics, variances[:, :, 0]),
        first_order=np.stack([total @ total.mT for total in totals], 1),
        second_order=lambda matrix: (
            (matrix[:, None] @ left).reshape(shape) @ right.reshape(shape).mT
        ),
    )


def _differentiate_log_det(
    statistics: SufficientStatistics, variances: Array
) -> tuple[Array, Array, Array]:
    """Log det V, its gradient and its negated Hessian, carried up through the levels.

    A group whose mean has the precision w adds log(1 + variance * w), and hands on to its parent
    the precision w / (1 + variance * w).
    """
    replicates, m = variances.shape[:2]
    precision = np.broadcast_to(
        statistics.triangles[:, 0, 0] ** 2, (replicates, len(statistics.counts))
    )
    d_precision, d2_precision = (
        np.zeros((replicates, 0, precision.shape[1])),
        np.zeros((replicates, 0, 0, precision.shape[1])),
    )
    value, traces, pairs = (
        np.zeros(replicates),
        np.zeros((replicates, m)),
        np.zeros((replicates, m, m)),
    )
    for j in range(m):
        # `d_precision` and `d2_precision` are the derivatives of w by the j earlier variances.
        shrinkage = 1 / (1 + variances[:, j] * precision)
        multiplier, parent_precision = variances[:, j] * shrinkage, precision * shrinkage
        scaled = d_precision * (shrinkage * shrinkage)[:, None]
        outer = d_precision[:, None] * d_precision[:, :, None] * multiplier[:, None, None]
        value -= np.log(shrinkage).sum(-1)
        traces[:, :j] += np.vecdot(d_precision, multiplier[:, None])
        traces[:, j] = parent_precision.sum(-1)
        pairs[:, :j, :j] += np.vecdot(outer - d2_precision, multiplier[:, None, None])
        pairs[:, j, :j] = pairs[:, :j, j] = -scaled.sum(-1)
        pairs[:, j, j] = np.vecdot(parent_precision, parent_precision)
        if j + 1 < m:
            parent, extended = (
                statistics.parents[j],
                np.empty((replicates, j + 1, j + 1, precision.shape[1])),
            )
            extended[:, :j, :j] = (d2_precision - 2 * outer) * (shrinkage * shrinkage)[
                :, None, None
            ]
            extended[:, j, :j] = extended[:, :j, j] = -2 * scaled * parent_precision[:, None]
            extended[:, j, j] = 2 * parent_precision * parent_precision * parent_precision
            d2_precision = parent.sum_by_group(extended.reshape(replicates, -1, precision.shape[1]))
            d2_precision = d2_precision.reshape(replicates, j + 1, j + 1, -1)
            d_precision = parent.sum_by_group(
                np.concatenate([scaled, -(parent_precision * parent_precision)[:, None]], 1)
            )
            precision = parent.sum_by_group(parent_precision)
    return value, traces, pairs
