"""The coding of an exposure with two values, whatever they are, as 0 and 1."""

import json
from dataclasses import dataclass

import numpy as np

from truedag.errors import TruedagError
from truedag.estimand.definition import Estimand
from truedag.estimation.batch import Batch
from truedag.language.values import Array, Column, Factor


def get_codes(column: Column) -> Array:
    """Return the level indices of a factor, or a numeric `column` itself."""
    return column.codes if isinstance(column, Factor) else column


def is_binary(column: Column) -> bool:
    """Whether `column` has two levels, or is 0 or 1 wherever it is not missing."""
    if isinstance(column, Factor):
        return len(column.levels) == 2
    return not np.any(np.abs(column - column * column) > 0)


@dataclass(frozen=True)
class BinaryExposure:
    """An exposure with two values.

    Attributes
    ----------
    name
        The variable.
    column
        Its values in a batch.
    codes
        The lower and the higher value; for a factor, the indices of its levels.
    """

    name: str
    column: Column
    codes: tuple[float, float]

    @classmethod
    def from_batch(cls, batch: Batch, name: str) -> BinaryExposure | None:
        """Return the coding of `name` in `batch`; None if it has more than two values."""
        column = batch.columns[name]
        if is_binary(column):
            return cls(name, column, (0, 1))
        if isinstance(column, Factor):
            return None
        low, high = float(np.nanmin(column)), float(np.nanmax(column))
        has_others = ((column > low) & (column < high)).any()
        return None if has_others else cls(name, column, (low, high))

    @property
    def indicator(self) -> Array:
        """Whether each row has the higher value."""
        return np.asarray(get_codes(self.column) == self.codes[1])

    def build_column(self, level: int) -> Column:
        """Return a constant column of the lower (`level` 0) or the higher (1) value."""
        if isinstance(self.column, Factor):
            return Factor(np.full((1, 1), level), self.column.levels)
        return np.full((1, 1), float(self.codes[level]))

    def get_levels(self, estimand: Estimand) -> tuple[int, int]:
        """Return which value, 0 or 1, the low and the high end of the contrast is.

        Raises
        ------
        TruedagError
            If the contrast is not between the two values.
        """
        low, high = (
            get_codes(estimand.evaluate_contrast({self.name: self.column}, side)[self.name])
            for side in (0, 1)
        )
        if any(end.size > 1 or end.item() not in self.codes for end in (low, high)):
            values = self.column.levels if isinstance(self.column, Factor) else self.codes
            raise TruedagError(
                f"this method compares the two values of {self.name}, but the contrast does not",
                hint=f"Set contrast = {json.dumps(list(values))} in [question].",
            )
        return self.codes.index(low.item()), self.codes.index(high.item())
