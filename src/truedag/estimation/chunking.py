"""Fitting a batch in chunks of replicates, to bound memory."""

from collections.abc import Callable, Hashable
from dataclasses import replace

import numpy as np

from truedag.estimation.batch import Batch
from truedag.estimation.estimates import Estimates, concatenate_estimates
from truedag.estimation.linalg.cross_products import select_replicates
from truedag.language.values import Column, Factor

CHUNK_CELLS = 1 << 22


def slice_batch(batch: Batch, start: int, stop: int) -> Batch:
    """Return a view of the replicates of `batch` from `start` up to `stop`."""
    replicates = slice(start, stop)

    def slice_column(column: Column) -> Column:
        if isinstance(column, Factor):
            return Factor(select_replicates(column.codes, replicates), column.levels)
        return select_replicates(column, replicates)

    mask = None if batch.mask is None else select_replicates(np.atleast_2d(batch.mask), replicates)
    return replace(
        batch,
        columns={name: slice_column(column) for name, column in batch.columns.items()},
        replicate_count=min(stop, batch.replicate_count) - start,
        mask=mask,
        first_replicate=batch.first_replicate + start,
        cache={},
    )


def get_chunk_size(
    batch: Batch,
    cache_key: Hashable,
    count_cells: Callable[[Batch], int],
    max_cells: int = CHUNK_CELLS,
) -> int:
    """Return the number of replicates to fit at once.

    Parameters
    ----------
    batch : Batch
    cache_key : hashable
        Identifies the model in `batch.study_cache`, so that it is measured once in a study.
    count_cells : callable
        From a batch of two replicates, the number of array elements that one replicate needs.
    max_cells : int
        The number of array elements in a chunk.

    Returns
    -------
    int
        A power of two, so that it rarely depends on which batch was measured.
    """
    if batch.replicate_count == 1:
        return 1
    if (size := batch.study_cache.get(key := ("chunk size", cache_key))) is None:
        with np.errstate(all="ignore"):
            count = max_cells // count_cells(slice_batch(batch, 0, 2))
        size = batch.study_cache[key] = 1 << max(count * 3 // 4, 0).bit_length()
    return int(size)


@np.errstate(all="ignore")
def estimate_in_chunks(
    batch: Batch, estimate_chunk: Callable[[Batch], Estimates], chunk_size: int
) -> Estimates:
    """Apply `estimate_chunk` to equal chunks of at most `chunk_size` replicates, and concatenate.

    NumPy's warnings are disabled. A result with one replicate, from columns that all replicates
    share, is repeated for its chunk.
    """
    count = -(-batch.replicate_count // chunk_size)
    size, results = -(-batch.replicate_count // count), []
    for start in range(0, batch.replicate_count, size):
        chunk = batch if count == 1 else slice_batch(batch, start, start + size)
        estimates = estimate_chunk(chunk)
        results += [estimates] * (chunk.replicate_count // len(estimates.failure))
    return concatenate_estimates(results)
