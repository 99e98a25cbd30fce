"""Sums of products of columns, shared between the candidates that fit the same rows."""

from collections.abc import Iterator, Sequence

import numpy as np

from truedag.estimation.design.groups import Groups
from truedag.estimation.design.matrix import stack_columns
from truedag.estimation.design.model_frame import ModelFrame
from truedag.estimation.linalg.precision import match_precision
from truedag.language.values import Array, Factor

# Up to here, a product for each pair of columns beats copying them into a matrix.
_MAX_PAIRWISE_COLUMNS = 6
_MAX_CACHED_COLUMNS = 16  # up to here, looking each pair up is faster than recomputing it
_BLOCK_CELLS = 1 << 16  # of a block that stays in the processor's cache


def compute_cross_products(
    frame: ModelFrame, columns: Sequence[Array], keys: Sequence[str | None], weights: Array | None
) -> Array:
    """Compute the weighted cross-products of `columns`, caching them in `frame`.

    Parameters
    ----------
    frame : ModelFrame
    columns : sequence of (replicates or 1, rows) array
    keys : sequence of str or None
        For each column, the name of its variable, "" for the intercept, another unique string, or
        None if it must not be cached.
    weights : (replicates or 1, rows) array or None

    Returns
    -------
    (replicates, columns, columns) array
    """
    width, cache = len(columns), frame.cache
    # The longer the rows, the less the overhead of a call for each pair matters.
    is_wide = width > _MAX_PAIRWISE_COLUMNS + 4 * (frame.batch.row_count >= 300)
    if weights is not None:
        cache = cache.setdefault(("weighted", id(weights)), {"weights": weights})
    elif is_wide and (shared := _select_from_batch_products(frame, keys)) is not None:
        return shared
    if width > _MAX_CACHED_COLUMNS:
        return compute_stacked_products(columns, weights)
    cache.setdefault(("", ""), frame.row_counts if weights is None else weights.sum(-1))
    pairs = [(i, j, _make_pair_key(keys[j], keys[i])) for i in range(width) for j in range(i + 1)]
    if is_wide and 2 * sum(key in cache for _, _, key in pairs) < len(pairs):
        products = compute_stacked_products(columns, weights)
        for i, j, key in pairs:
            if key and key not in cache:
                # Copied, since callers may write to the matrix.
                cache[key] = products[
                    : _count_replicates(columns[i], columns[j], weights), i, j
                ].copy()
        return products
    products = np.empty((width, width, _count_replicates(*columns, weights)))
    weighted_index, left = -1, columns[0]
    for i, j, key in pairs:
        if (total := cache.get(key)) is None:
            if i != weighted_index:
                weighted_index, left = i, columns[i] if weights is None else columns[i] * weights
            total = np.vecdot(left, columns[j], dtype=float)
            if key:
                cache[key] = total
        products[i, j] = products[j, i] = total
    return products.transpose(2, 0, 1)


def _make_pair_key(a: str | None, b: str | None) -> tuple[str, str] | None:
    return None if a is None or b is None else (a, b) if a < b else (b, a)


def _count_replicates(*arrays: Array | None) -> int:
    """Return the broadcast number of replicates of `arrays`."""
    return max(len(values) for values in arrays if values is not None)


def _select_from_batch_products(frame: ModelFrame, keys: Sequence[str | None]) -> Array | None:
    """Select from the cross-products of all the batch's variables, unless most are unused."""
    batch = frame.batch
    if frame.mask is not None or not all(key == "" or key in batch.columns for key in keys):
        return None
    if "all" not in frame.cache:
        numeric = {"": frame.ones} | {
            name: column
            for name, column in batch.columns.items()
            if not isinstance(column, Factor) and column.shape[1] == batch.row_count
        }
        if len(numeric) > 2 * len(keys):
            return None
        order = {name: index for index, name in enumerate(numeric)}
        frame.cache["all"] = order, compute_stacked_products(list(numeric.values()))
    order, products = frame.cache["all"]
    if not all(key in order for key in keys):
        return None
    indices = np.array([order[key] for key in keys])
    return products.take(indices, 1).take(indices, 2)


def iterate_blocks(replicates: int, width: int, rows: int) -> Iterator[tuple[slice, slice]]:
    """Yield (replicate, row) slices that fit the CPU cache. Row slices ignore the batch size."""
    length = min(rows, max(_BLOCK_CELLS // width, 2048))
    count = max(_BLOCK_CELLS // (width * length), 1)
    for first in range(0, replicates, count):
        for start in range(0, rows, length):
            yield slice(first, first + count), slice(start, start + length)


def select_replicates[Replicated: (Array, Groups)](
    values: Replicated, replicates: slice | Array
) -> Replicated:
    """Index the first axis of `values`, unless it has length 1 and is shared by all replicates."""
    return values if len(values) == 1 else values[replicates]


def compute_stacked_products(
    columns: Sequence[Array], weights: Array | None = None, steps: Array | None = None
) -> Array:
    """The cross-products of the columns, or of the combinations of them that `steps` gives."""
    count = _count_replicates(*columns, weights, steps)
    products = np.zeros((count, len(columns), len(columns)))
    is_shared = np.array([len(column) == 1 for column in columns])
    if (
        steps is None
        and count > 1
        and is_shared.sum() > 3
        and (weights is None or len(weights) == 1)
    ):
        # Columns that all replicates share, such as dummies of time, are not copied for each.
        shared, varying = np.flatnonzero(is_shared), np.flatnonzero(~is_shared)
        matrix: Array = np.concatenate([columns[j] for j in shared.tolist()], dtype=np.float64)
        weighted = matrix if weights is None else matrix * weights
        products[:, shared[:, None], shared] = weighted @ matrix.T
        for j in varying.tolist():
            products[:, j, shared] = products[:, shared, j] = columns[j] @ weighted.T
        inner = compute_stacked_products([columns[j] for j in varying.tolist()], weights)
        products[:, varying[:, None], varying] = inner
        return products
    roots = None if weights is None else np.sqrt(weights)
    # Stacking costs a call for each column, so wide designs take larger blocks.
    for replicates, rows in iterate_blocks(count, min(len(columns), 8), columns[0].shape[1]):
        block = stack_columns(
            [select_replicates(column, replicates)[:, rows] for column in columns]
        )
        if steps is not None:
            block = steps[replicates] @ block
        if roots is not None:
            block = block * select_replicates(roots, replicates)[:, None, rows]
        products[replicates] += block @ block.mT
    return products


def sum_weighted_rows(matrix: Array, weights: Array) -> Array:
    """Sum each column of a (replicates, columns, rows) `matrix` over rows with `weights`."""
    return np.vecdot(matrix, weights[:, None])


def sum_rows(column: Array, weights: Array) -> Array:
    """Return the weighted sum over rows of a (replicates or 1, rows or 1) `column`."""
    if column.size == 1 and not column.item():
        return np.zeros(len(weights))
    if column.shape[1] == 1:
        column = column * np.ones(weights.shape[1], weights.dtype)
    return np.vecdot(match_precision(column, weights), weights)
