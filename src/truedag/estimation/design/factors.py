"""Dummy columns for a categorical part of a term."""

from dataclasses import dataclass

import numpy as np

from truedag.errors import TruedagError, suggest_closest_name
from truedag.estimation.design.model_frame import ModelFrame
from truedag.estimation.formula.terms import format_level, parse_reference_level
from truedag.language.syntax import Expr, format_expression
from truedag.language.values import Array, Column, Factor, recode_factor

MAX_LEVELS = 5_000


@dataclass(frozen=True, eq=False)
class FactorLevels:
    """The levels of a factor that have fitted rows in some replicate of the batch.

    Attributes
    ----------
    labels : tuple of str
    numeric_values : array or None
        The value of each level, for C() of a numeric column.
    present : (replicates, levels) bool array
        Whether the level has fitted rows in that replicate.
    empty_labels : tuple of str
        Declared levels without any fitted rows.
    reference : str or None
        The level that `ref` names; None for the first with rows.
    """

    labels: tuple[str, ...]
    numeric_values: Array | None
    present: Array
    empty_labels: tuple[str, ...] = ()
    reference: str | None = None

    @classmethod
    def from_column(cls, frame: ModelFrame, column: Column, expr: Expr) -> FactorLevels:
        """Find the levels of `column`, the value of `expr`, in the fitted rows of `frame`."""
        if isinstance(column, Factor):
            labels, numeric_values = column.levels, None
        else:
            column = frame.mask_values(column, expr)
            fitted_values = column[np.broadcast_to(frame.ones > 0, column.shape)]
            numeric_values = np.unique(fitted_values) if fitted_values.size else np.zeros(1)
            _check_level_count(len(numeric_values), expr)
            labels = tuple(map(format_level, numeric_values.tolist()))
        if (reference := parse_reference_level(expr)) is not None and reference not in labels:
            message = f"{format_expression(expr)} has no level {reference}"
            raise TruedagError(message, expr.span, suggest_closest_name(reference, labels))
        codes = cls(labels, numeric_values, np.empty(0)).encode_column(frame, column)
        present = np.zeros((len(codes), len(labels) + 1), bool)
        present[np.arange(len(codes))[:, None], codes] = True
        is_nonempty: Array = np.asarray(present[:, :-1].any(0))
        is_nonempty[0] |= not is_nonempty.any()
        _check_level_count(is_nonempty.sum(), expr)
        return cls(
            tuple(label for label, keep in zip(labels, is_nonempty, strict=True) if keep),
            numeric_values,
            present[:, :-1][:, is_nonempty],
            tuple(label for label, keep in zip(labels, is_nonempty, strict=True) if not keep),
            reference,
        )

    def encode_column(self, frame: ModelFrame, column: Column) -> Array:
        """Return each row's index in `labels`; -1 for other values and for unfitted rows."""
        if isinstance(column, Factor):
            codes = recode_factor(column, self.labels)
        elif self.numeric_values is None:
            codes = np.full(column.shape, -1)
        else:
            codes = np.searchsorted(self.numeric_values, column).clip(
                max=len(self.numeric_values) - 1
            )
            codes = np.where(self.numeric_values[codes] == column, codes, -1)
        return codes if frame.mask is None else np.where(frame.mask, codes, -1)

    def find_unseen_rows(self, frame: ModelFrame, codes: Array) -> Array:
        """Return whether each row has a level without fitted rows in its own replicate."""
        has_rows = np.pad(self.present, ((0, 0), (0, 1)))
        return ~has_rows[np.arange(len(has_rows))[:, None], codes] & (frame.ones > 0)

    def build_dummies(self, codes: Array, contrasts: bool) -> list[tuple[str, Array]]:
        """Return (name suffix, bool column) pairs; with `contrasts`, omit the reference level."""
        if not contrasts:
            return [(f"[{label}]", codes == code) for code, label in enumerate(self.labels)]
        if self.reference is not None:
            labels = [item for item in enumerate(self.labels) if item[1] != self.reference]
            return [(f"[T.{label}]", codes == code) for code, label in labels]
        if not self.present[:, 0].all():
            # Each replicate's reference is its own first level with rows.
            first: Array = self.present.argmax(1)
            is_reference: Array = codes == first[:, None]
            codes = np.where(is_reference, -1, codes)
        return [(f"[T.{label}]", codes == code) for code, label in enumerate(self.labels) if code]


def _check_level_count(count: int, expr: Expr) -> None:
    if count > MAX_LEVELS:
        raise TruedagError(
            f"{format_expression(expr)} has over {MAX_LEVELS:,} levels",
            expr.span,
            "Enter a continuous variable as a number, and many groups through within().",
        )
