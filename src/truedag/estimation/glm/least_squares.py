"""Weighted least squares for a batch."""

import numpy as np

from truedag.estimation.design.groups import GroupMeans
from truedag.estimation.design.model_data import ModelData
from truedag.estimation.estimates import Failure
from truedag.estimation.glm.families.base import compute_gaussian_loglik
from truedag.estimation.glm.working_matrix import compute_weighted_products
from truedag.estimation.linalg.cross_products import compute_cross_products
from truedag.estimation.linalg.orthogonalization import MIN_RELATIVE_PIVOT, orthogonalize_columns
from truedag.estimation.linalg.precision import MAX_FLOAT32_ROWS, pack_columns
from truedag.estimation.solution import Solution
from truedag.language.values import Array

_MIN_FLOAT32_COLUMNS = 6  # with fewer, the copy costs more than it saves


def fit_least_squares(data: ModelData, products: Array | None = None) -> Solution:
    """Solve the weighted normal equations of every replicate, detecting aliased columns.

    `products` are the cross-products of the columns and the response less any offset, if known.
    """
    design, frame = data.design, data.frame
    y, key = data.y, data.response_key
    if design.offset is not None:
        y, key = y - design.offset, None
    # With the response as a last column, its step holds the coefficients and its pivot the RSS.
    columns, keys = [*design.columns, y], [*design.cache_keys, key]
    if design.absorbed_groups is not None:
        means = GroupMeans(design.absorbed_groups, data.prior_weights)
        columns, keys = [means.subtract_means(column) for column in columns], [None] * len(keys)
    min_pivot = _choose_float32_pivot(data, columns) if products is None else None
    if min_pivot:
        products = compute_weighted_products(pack_columns(columns, np.float32), None)
    elif products is None:
        products = compute_cross_products(frame, columns, keys, data.weights)
    augmented = orthogonalize_columns(
        products, columns, data.weights, design.has_intercept, min_pivot or MIN_RELATIVE_PIVOT
    )
    basis = augmented.select_leading(len(design.columns))
    rss = np.maximum(augmented.pivots[:, -1], 0)
    rank = data.compute_rank(basis.aliased)
    df = frame.row_counts - rank
    failure = np.zeros(len(rss), np.int8)
    failure[~np.isfinite(augmented.raw_squares.sum(1))] = Failure.NOT_FINITE
    failure[df < 1] = Failure.TOO_FEW_ROWS
    return Solution(
        failure,
        beta=-augmented.steps[:, -1, :-1],
        root=basis.root,
        dispersion=rss / df,
        aliased=basis.aliased,
        edf=rank,
        loglik=compute_gaussian_loglik(data, rss),
        extra_parameter_count=1,
        null_directions=basis.null_directions,
    )


def _choose_float32_pivot(data: ModelData, columns: list[Array]) -> float | None:
    """Return the smallest relative pivot that float32 cross-products resolve, or None not to try.

    Replicates with smaller pivots are refined in float64, so float32 pays only if they are rare.
    Candidates that are compared share their cross-products instead.
    """
    batch = data.frame.batch
    if not batch.is_simulated or batch.needs_aic or data.weights is not None:
        return None
    if (
        sum(len(column) > 1 for column in columns) < _MIN_FLOAT32_COLUMNS
        or not 4 * len(columns) < batch.row_count <= MAX_FLOAT32_ROWS
    ):
        return None
    min_pivot, probe = (
        5e-4 * batch.row_count**0.5,
        np.array([column[0] for column in columns], float),
    )
    norms = np.linalg.norm(probe, axis=1, keepdims=True)
    if not (norms.min() > 1e-9 and norms.max() < 1e9):
        return None
    probe /= norms
    return min_pivot if np.linalg.eigvalsh(probe @ probe.T)[0] > min_pivot else None
