"""What expressions evaluate to. A column's shape broadcasts to (replicates, rows)."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]


@dataclass(frozen=True, eq=False)
class Factor:
    """A categorical column: integer codes into `levels`, with -1 where the value is missing."""

    codes: Array
    levels: tuple[str, ...]


# Numbers are float64, truth values included (0 and 1), with NaN where missing.
type Column = Array | Factor
type Numeric = float | Array
type Value = float | str | Array | Factor | tuple["Value", ...]


def as_factor(value: str | Factor) -> Factor:
    """Convert a single level to a factor of shape (1, 1). A factor is returned unchanged."""
    return value if isinstance(value, Factor) else Factor(np.zeros((1, 1), np.intp), (value,))


def recode_factor(factor: Factor, levels: tuple[str, ...]) -> Array:
    """Return the codes of `factor` within `levels`, with -1 for a level that is not in them."""
    code_by_level = {level: code for code, level in enumerate(levels)}
    return np.array([*(code_by_level.get(level, -1) for level in factor.levels), -1])[factor.codes]


def is_missing(column: Column) -> Array:
    """Return a boolean array that is true where `column` is missing."""
    return column.codes < 0 if isinstance(column, Factor) else np.isnan(column)


def set_missing(column: Column, where: Array) -> Column:
    """Return a copy of `column` that is missing where `where` is true."""
    if isinstance(column, Factor):
        return Factor(np.where(where, -1, column.codes), column.levels)
    return np.where(where, np.nan, column)
