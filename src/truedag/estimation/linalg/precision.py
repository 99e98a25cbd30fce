"""Holding simulated rows in float32, while the small systems stay in float64."""

from collections.abc import Sequence

import numpy as np

from truedag.language.values import Array

# Beyond this, the rounding error of a sum over rows could reach 0.001 standard errors.
MAX_FLOAT32_ROWS = 16_384


def match_precision(values: Array, reference: Array) -> Array:
    """Return `values` as float32 if `reference` is, and otherwise unchanged."""
    return np.asarray(values, np.float32) if reference.dtype == np.float32 else values


def pack_columns(columns: Sequence[Array], dtype: type, replicate_count: int = 1) -> Array:
    """Copy `columns` into a (replicates, columns, rows) array in which each is contiguous.

    It has at least `replicate_count` replicates.
    """
    count = max(replicate_count, *map(len, columns))
    buffer: Array = np.empty((len(columns), count, columns[0].shape[1]), dtype)
    for target, column in zip(buffer, columns, strict=True):
        target[:] = column
    return buffer.swapaxes(0, 1)
