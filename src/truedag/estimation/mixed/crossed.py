"""Linear mixed models with several grouping factors that are crossed or have slopes.

Write V = V1 + Z2 Psi2 Z2', where V1 is the block-diagonal covariance of the first factor, and Z2
has a column for each level of each coefficient of the other factors. Those Q columns are put
before W and reduced by the first factor's groups, as fixed columns are. Woodbury's identity,

    V⁻¹ = V1⁻¹ - V1⁻¹ Z2 M Z2' V1⁻¹,    M = Psi2 (I + Z2' V1⁻¹ Z2 Psi2)⁻¹,

then gives V's derivatives from V1's. For G groups, an evaluation takes O(G Q² + Q³) operations.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from truedag.estimation.design.groups import Groups
from truedag.estimation.maximization import sum_row_products
from truedag.estimation.mixed.derivatives import (
    CovarianceDerivatives,
    differentiate_correlated,
    list_free_entries,
)
from truedag.estimation.mixed.random_design import cross_groups
from truedag.estimation.mixed.sufficient_statistics import SufficientStatistics, decompose_groups
from truedag.language.values import Array


def compute_crossed_statistics(
    data: Array, designs: Sequence[Array], groups: Sequence[Groups]
) -> SufficientStatistics:
    """Reduce W and each factor's random columns, all (replicates, columns, rows) and weighted."""
    effects = [
        (column, factor)
        for design, factor in zip(designs[1:], groups[1:], strict=True)
        for column in design.swapaxes(0, 1)
    ]

    def multiply_by_levels(column: Array, factor: Groups) -> Array:
        """Return [Z2 W]' times `column` restricted to each level of `factor`."""
        tables = [
            cross_groups(levels, factor)
            .sum_by_group(other * column)
            .reshape(-1, levels.count, factor.count)
            for other, levels in effects
        ]
        tables = [np.broadcast_to(table, (len(data), *table.shape[1:])) for table in tables]
        return np.concatenate([*tables, factor.sum_by_group(data * column[:, None])], 1)

    by_effects = np.concatenate([multiply_by_levels(*effect) for effect in effects], 2)
    by_data = np.concatenate([by_effects[:, by_effects.shape[2] :].mT, data @ data.mT], 1)
    statistics = decompose_groups(
        np.concatenate([by_effects, by_data], 2),
        (multiply_by_levels(column, groups[0]) for column in designs[0].swapaxes(0, 1)),
        designs[0],
        groups[0],
    )
    pairs = zip(designs[1:], groups[1:], strict=True)
    return replace(
        statistics, crossed_shape=tuple((design.shape[1], factor.count) for design, factor in pairs)
    )


@cache
def _list_permutations(shape: tuple[tuple[int, int], ...]) -> tuple[Array, Array]:
    """Return `sources` and `masks`, (m, Q) each: dPsi_m @ v is ``masks[m] * v[sources[m]]``."""
    level_counts = [levels for size, levels in shape for _ in range(size)]
    indices = np.split(np.arange(sum(level_counts)), np.cumsum(level_counts)[:-1])
    rows, columns, _ = list_free_entries(tuple(size for size, _ in shape))
    sources, masks = (
        np.zeros((len(rows), sum(level_counts)), np.intp),
        np.zeros((len(rows), sum(level_counts))),
    )
    for entry, (row, column) in enumerate(zip(rows, columns, strict=True)):
        sources[entry, indices[row]], sources[entry, indices[column]] = (
            indices[column],
            indices[row],
        )
        masks[entry, indices[row]] = masks[entry, indices[column]] = 1
    return sources, masks


def _join_symmetric(first: Array, cross: Array, second: Array) -> Array:
    return np.block([[first, cross], [cross.mT, second]])


def differentiate_crossed(statistics: SufficientStatistics, factor: Array) -> CovarianceDerivatives:
    """Differentiate for the block-diagonal covariance ``factor @ factor.T`` of all coefficients."""
    q = statistics.blocks.shape[1]
    first = differentiate_correlated(statistics, factor[:, :q, :q])
    sources, masks = _list_permutations(statistics.crossed_shape)
    rows, columns, _ = list_free_entries(statistics.block_sizes[1:])
    entries, size = (factor @ factor.mT)[:, q + rows, q + columns], masks.shape[1]
    products, slopes = first.products, first.first_order

    def apply_derivatives(values: Array) -> Array:
        return values[:, sources] * masks[:, :, None]

    def apply_covariance(values: Array) -> Array:
        return np.einsum("rm,rmij->rij", entries, apply_derivatives(values))

    inner = np.eye(size) + apply_covariance(products[:, :size, :size])
    sign, log_det = np.linalg.slogdet(inner)
    inner[~(sign > 0)] = np.eye(size)  # LAPACK would fail the whole batch
    shrinkage = np.linalg.inv(inner)  # V⁻¹ Z2 = V1⁻¹ Z2 shrinkage
    posterior = apply_covariance(shrinkage.mT)  # M
    transform = np.tile(np.eye(products.shape[1])[:, size:], (len(products), 1, 1))
    transform[:, :size] = -posterior @ products[:, :size, size:]  # V⁻¹ W = V1⁻¹ [Z2 W] transform
    solved = products @ transform  # [Z2 W]' V⁻¹ W
    precision = products[:, :size, :size] @ shrinkage  # Z2' V⁻¹ Z2

    by_precision, by_solved = apply_derivatives(precision), apply_derivatives(solved[:, :size])
    moved = slopes @ transform[:, None]
    turned = posterior[:, None] @ slopes[..., :size, :size]
    shrunk = shrinkage.mT[:, None] @ slopes[..., :size, :size] @ shrinkage[:, None]
    padded = np.zeros(products.shape)
    padded[:, :size, :size] = posterior

    def compute_second_order(matrix: Array) -> Array:
        left, right = moved[:, :, :size] @ matrix[:, None], moved[:, :, :size]
        return _join_symmetric(
            first.second_order(transform @ matrix @ transform.mT)
            - sum_row_products(left, posterior[:, None] @ right),
            sum_row_products(left, shrinkage[:, None] @ by_solved),
            sum_row_products(by_solved @ matrix[:, None], precision[:, None] @ by_solved),
        )

    return CovarianceDerivatives(
        products=solved[:, size:],
        log_det=first.log_det + np.where(sign > 0, log_det, np.nan),
        traces=np.hstack(
            [first.traces - np.einsum("rmii->rm", turned), np.einsum("rmii->rm", by_precision)]
        ),
        pair_traces=_join_symmetric(
            first.pair_traces
            - 2 * first.second_order(padded)
            + sum_row_products(turned, turned.mT),
            (shrunk[:, :, np.arange(size), sources] * masks).sum(-1),
            sum_row_products(by_precision, by_precision.mT),
        ),
        first_order=np.hstack(
            [transform.mT[:, None] @ moved, solved[:, None, :size].mT @ by_solved]
        ),
        second_order=compute_second_order,
    )
