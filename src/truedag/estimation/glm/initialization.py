"""The working columns and initial coefficients of IRLS.

The unpenalized columns are orthonormalized, so that aliasing and scaling are handled once.
"""

from typing import NamedTuple

import numpy as np

from truedag.estimation.design.groups import GroupMeans, Groups
from truedag.estimation.design.matrix import Design, stack_columns
from truedag.estimation.design.model_data import ModelData
from truedag.estimation.glm.families.base import Family
from truedag.estimation.glm.line_search import IRLSState, compute_max_norm
from truedag.estimation.glm.links import Link
from truedag.estimation.glm.working_matrix import SharedColumns, WorkingMatrix
from truedag.estimation.linalg.cross_products import (
    compute_cross_products,
    sum_weighted_rows,
)
from truedag.estimation.linalg.elimination import view_diagonal
from truedag.estimation.linalg.orthogonalization import orthogonalize_columns
from truedag.language.values import Array

_MAX_INITIAL_LOGIT = 6.0  # on the logit scale
_BOUNDARY_MARGIN = 1e-13  # how near the mean of a level without events is put to 0


class Initialization(NamedTuple):
    """The initial state, with the `transform` from the design's columns to the working ones."""

    state: IRLSState
    transform: Array  # from the design's columns to the working ones
    aliased: Array
    null_directions: Array | None


def initialize_irls(data: ModelData, family: Family, link: Link) -> Initialization:
    """Orthonormalize the design, and compute initial coefficients and tolerances."""
    design, row_counts = data.design, data.frame.row_counts
    y, prior_weights = data.fill_masked(data.y, family.fill_value), data.prior_weights
    total_weight = row_counts if data.weights is None else data.weights.sum(-1)
    average, mean_weight = (
        (data.sum_weighted(y) / total_weight)[:, None],
        np.fmin(total_weight / row_counts, 1),
    )
    if design.absorbed_groups is None:
        columns, transform, aliased, null_directions = _orthonormalize_columns(
            data, design.columns, data.weights
        )
        beta = _compute_initial_coefficients(data, family, link, columns, y, average, total_weight)
        eta = columns.combine_columns(beta)
        if len(family.bounds) == 2 and design.has_intercept:
            _shrink_initial_slopes(data, columns, transform, beta, eta)
        if design.offset is not None:
            eta += design.offset
    else:
        eta, prior_weights = _initialize_absorbed_intercepts(
            data, family, link, design.absorbed_groups
        )
        means = GroupMeans(design.absorbed_groups, prior_weights)
        deviations = [means.subtract_means(column) for column in design.columns]
        columns, transform, aliased, null_directions = _orthonormalize_columns(
            data, deviations, prior_weights
        )
        beta, eta = np.zeros(aliased.shape), eta * np.ones((len(aliased), 1))
    # The decrement is the squared length of a step in standard errors. Newton's method squares it
    # again in that last step; plain scoring does not, so it must go further.
    if link.name == "identity":
        mean_weight = data.sum_weighted((y - average) ** 2 + 1e-12 * y * y) / row_counts
    tolerance = mean_weight * (1e-10 if link.name == family.canonical_link else 1e-12)
    # With more rows, a standard error is a smaller move.
    tolerance *= np.clip(row_counts / 200, 1, 20)
    index, rank, eta = (
        np.arange(len(beta)),
        data.compute_rank(aliased),
        data.fill_masked(eta, link.fill_value),
    )
    state = IRLSState(
        index,
        columns,
        y,
        prior_weights,
        row_counts,
        total_weight,
        rank,
        tolerance,
        beta,
        eta,
        design.absorbed_groups,
    )
    return Initialization(state, transform, aliased, null_directions)


def _orthonormalize_columns(
    data: ModelData, columns: list[Array], weights: Array | None
) -> tuple[WorkingMatrix, Array, Array, Array | None]:
    """Return the working columns, their transform, the aliased columns and the null directions."""
    design = data.design
    unpenalized_count, width, original = (
        design.unpenalized_count,
        len(columns),
        columns is design.columns,
    )
    arrays = (data.y, weights, design.offset, *columns)
    count = max(len(values) for values in arrays if values is not None)
    transform, aliased = np.zeros((count, width, width)), np.zeros((count, width), bool)
    view_diagonal(transform)[:] = 1
    shared_columns = _get_shared_columns(design) if original and count > 1 else None
    split = width if shared_columns is None else width - len(shared_columns.matrix)
    per_replicate, null_directions = np.empty((count, split, data.frame.batch.row_count)), None
    for j in range(unpenalized_count, split):
        per_replicate[:, j] = columns[j]
    if unpenalized_count:
        keys = design.cache_keys[:unpenalized_count] if original else [None] * unpenalized_count
        products = compute_cross_products(data.frame, columns[:unpenalized_count], keys, weights)
        basis = orthogonalize_columns(
            products, columns[:unpenalized_count], weights, design.has_intercept
        )
        transform[:, :unpenalized_count, :unpenalized_count], aliased[:, :unpenalized_count] = (
            basis.root,
            basis.aliased,
        )
        matrix = (
            design.matrix
            if original and unpenalized_count == width
            else stack_columns(columns[:unpenalized_count])
        )
        np.matmul(
            transform[:, :unpenalized_count, :unpenalized_count],
            matrix,
            out=per_replicate[:, :unpenalized_count],
        )
        if (null_directions := basis.null_directions) is not None:
            null_directions = np.pad(
                null_directions,
                ((0, 0), (0, width - unpenalized_count), (0, width - unpenalized_count)),
            )
    return WorkingMatrix(per_replicate, shared_columns), transform, aliased, null_directions


def _get_shared_columns(design: Design) -> SharedColumns | None:
    """The last of the penalized columns, as far as they are the same in every replicate."""
    first = len(design.columns)
    while first > design.unpenalized_count and len(design.columns[first - 1]) == 1:
        first -= 1
    if first == len(design.columns):
        return None
    matrix, shared = np.concatenate(design.columns[first:]), design.frame.batch.study_cache
    cached: SharedColumns | None = shared.get(key := ("common", *design.penalty_blocks))
    if cached is None or not np.array_equal(cached.matrix, matrix):
        cached = shared[key] = SharedColumns(matrix)
    return cached


def _compute_initial_coefficients(
    data: ModelData,
    family: Family,
    link: Link,
    columns: WorkingMatrix,
    y: Array,
    average: Array,
    total_weight: Array,
) -> Array:
    """Coefficients by least squares on the family's initial values of the linear predictor."""
    design, prior_weights, unpenalized_count = (
        data.design,
        data.prior_weights,
        data.design.unpenalized_count,
    )
    target = family.initialize_predictor(y, average, link)
    if design.offset is not None:
        target = target - design.offset
    beta = np.zeros((len(columns), len(design.columns)))
    beta[:, :unpenalized_count] = sum_weighted_rows(
        columns.per_replicate[:, :unpenalized_count],
        target if prior_weights is None else target * prior_weights,
    )
    if len(family.bounds) == 2 and design.has_intercept and design.offset is None:
        # A line through proportions is flatter than the curve, by the factor that linear
        # discriminant analysis gives: one less the share of variance that it explains.
        slope = link.compute_mean_and_slope(link.transform(average))[1][:, 0]
        explained = np.vecdot(beta[:, 1:], beta[:, 1:]) * slope**2 / total_weight
        beta[:, 1:] /= 1 - np.fmin(explained / family.compute_variance(average[:, 0]), 0.5)[:, None]
    return beta


def _shrink_initial_slopes(
    data: ModelData, columns: WorkingMatrix, transform: Array, beta: Array, eta: Array
) -> None:
    """Shrink, in place, initial logistic slopes that are far too large, as for a rare group."""
    distance = compute_max_norm(eta - beta[:, :1] * transform[:, 0, :1] * data.frame.ones)
    if len(indices := np.flatnonzero(distance > _MAX_INITIAL_LOGIT)):
        beta[indices, 1:] *= _MAX_INITIAL_LOGIT / distance[indices, None]
        eta[indices] = columns[indices].combine_columns(beta[indices])


def _initialize_absorbed_intercepts(
    data: ModelData, family: Family, link: Link, groups: Groups
) -> tuple[Array, Array | None]:
    """The linear predictor from each absorbed level's mean, and the weights to go on with.

    A level whose responses are all at a bound has an infinite intercept, and carries no
    information about the other coefficients. It is set to that limit and given no weight.
    """
    prior_weights, offset = data.prior_weights, data.design.offset
    means = GroupMeans(groups, prior_weights)
    level = data.fill_masked(means(data.y), 0.5)
    low, high, *_ = (*family.bounds, np.inf) if family.bounds else (-np.inf, np.inf)
    clipped = level.clip(low + _BOUNDARY_MARGIN, high - _BOUNDARY_MARGIN)
    eta, informative = link.transform(clipped), clipped == level
    if offset is not None:
        eta = eta + (offset - means(offset)) * informative
    if not informative.all():
        prior_weights = informative * (1.0 if prior_weights is None else prior_weights)
    return eta, prior_weights
