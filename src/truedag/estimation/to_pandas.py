"""One replicate of a batch as a pandas DataFrame."""

from collections.abc import Iterable
from typing import Any

import numpy as np
lazy import pandas as pd

from truedag.estimation.batch import Batch
from truedag.language.values import Array, Factor

_MAX_EXACT_INTEGER = 2.0**53


def to_dataframe(
    batch: Batch, replicate: int = 0, names: Iterable[str] | None = None, *, copy: bool = True
) -> pd.DataFrame:
    """Convert one replicate to a DataFrame of the rows that `batch.mask` keeps.

    Parameters
    ----------
    batch : Batch
    replicate : int
    names : iterable of str, optional
        The columns; by default all.
    copy : bool
        If false, the DataFrame shares the memory of `batch`.

    Returns
    -------
    DataFrame
    """

    def select_replicate(values: Array) -> Array:
        if values.shape == (batch.replicate_count, batch.row_count):
            return np.asarray(values[replicate])
        return np.array(
            np.broadcast_to(values, (batch.replicate_count, batch.row_count))[replicate]
        )

    row_mask = slice(None) if batch.mask is None else select_replicate(batch.mask)
    columns: dict[str, Any] = {}
    for name in batch.columns if names is None else names:
        column = batch.columns[name]
        if not isinstance(column, Factor):
            values = select_replicate(column)[row_mask]
            is_integer = name in batch.integer_columns and np.all(
                (np.abs(values) < _MAX_EXACT_INTEGER) & (values == np.floor(values))
            )
            columns[name] = values.astype(np.int64) if is_integer else values
        elif name in batch.integer_columns:  # groups, which are numbered from 1
            columns[name] = select_replicate(column.codes)[row_mask] + 1
        else:
            levels = pd.Index(column.levels)
            columns[name] = pd.Categorical.from_codes(
                select_replicate(column.codes)[row_mask], levels
            )
    return pd.DataFrame(columns, copy=copy)
