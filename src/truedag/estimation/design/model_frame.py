"""The fitted rows of a batch, and the value of any formula expression on them."""

import copy
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import lru_cache
from typing import Any, override

import numpy as np

from truedag.errors import TruedagError, suggest_closest_name
from truedag.estimand.definition import Estimand
from truedag.estimation.batch import Batch
from truedag.estimation.design.groups import (
    GroupMeans,
    broadcast_rows,
    get_groups,
    remove_rounding_error,
)
from truedag.estimation.formula.references import (
    ROW_FUNCTIONS,
    VariableReference,
    find_references,
    parse_group_arguments,
    parse_lag_arguments,
    parse_onset_argument,
)
from truedag.language.evaluate import Evaluator, require_numeric
from truedag.language.functions import bind_arguments
from truedag.language.grouping import Grouping
from truedag.language.syntax import Call, Expr, Name, format_expression
from truedag.language.values import Array, Column, Factor, Value, is_missing


@lru_cache(maxsize=4)
def _get_ones(rows: int) -> Array:
    ones = np.ones((1, rows))
    ones.flags.writeable = False
    return ones


def get_series(batch: Batch) -> Grouping:
    """Return the time series of `batch`; all rows form one if it declares none."""
    if batch.series is not None:
        return batch.series
    key = ("one series", batch.row_count)
    if key not in batch.study_cache:
        batch.study_cache[key] = Grouping(np.zeros(batch.row_count, np.intp))
    return batch.study_cache[key]


class ModelFrame(Evaluator):
    """Evaluates expressions on the fitted rows of a batch, memoizing means, scales and bases.

    Rows are masked, never removed. Callers disable NumPy's warnings.

    Attributes
    ----------
    batch : Batch
    mask : (replicates or 1, rows) bool array or None
        Whether each row is fitted; None if all are.
    cache : dict
        Results shared by the candidates that fit the same rows.
    ones : (replicates or 1, rows) array
        1 in fitted rows and 0 in the others.
    row_counts : (replicates or 1,) array
    fitted_state : dict
        The means, scales, levels and knots of the fitted rows.
    is_original : bool
        False for counterfactual values and for new rows.
    """

    def __init__(self, batch: Batch, mask: Array | None, cache: dict[Hashable, Any]) -> None:
        super().__init__(batch.columns)
        self.batch = batch
        self.mask = mask
        self.cache = cache  # work shared by the candidates that fit these same rows
        self.fitted_state: dict[Hashable, Any] = {}
        self.lag = 0
        self.counterfactual_columns: Mapping[str, Column] = {}
        self.horizon = 0
        # Whether a group's means follow the columns, instead of being memoized.
        self.recomputes_group_means: Callable[[str], bool] = lambda group: False
        self.is_original = True
        if "rows" not in cache:
            ones = _get_ones(batch.row_count) if mask is None else mask.astype(float)
            cache["rows"] = ones, np.full(1, batch.row_count) if mask is None else mask.sum(-1)
        self.ones: Array = cache["rows"][0]  # 1 in fitted rows and 0 in the others
        self.row_counts: Array = cache["rows"][1]  # how many are fitted

    @classmethod
    def from_batch(
        cls, batch: Batch, references: Iterable[VariableReference], conditions: Iterable[Expr] = ()
    ) -> ModelFrame:
        """Select the rows of `batch.mask` with no missing reference and every condition nonzero."""
        incomplete = set()
        for reference in references:
            if reference.name not in batch.columns and reference.name != "pi":
                hint = suggest_closest_name(reference.name, batch.columns)
                raise TruedagError(
                    f"the data have no column {reference.name}", reference.span, hint
                )
            if reference.role == "onset":
                continue
            if reference.lag or reference.name in batch.incomplete_columns:
                incomplete.add(
                    (
                        reference.name if reference.name in batch.incomplete_columns else "",
                        reference.lag,
                    )
                )
        # A copy of the batch with other columns or rows may share its cache.
        key: Hashable = (id(batch.columns), id(batch.mask), frozenset(incomplete))
        if key not in batch.cache:
            batch.cache[key] = {
                "mask": _find_complete_rows(batch, incomplete),
                "ids": (batch.columns, batch.mask),
            }
        cache = batch.cache[key]
        for condition in conditions:
            if (key := ("where", condition)) not in cache:
                is_true = cls(batch, cache["mask"], cache).evaluate_column(condition) != 0
                cache[key] = {"mask": None if is_true.all() else is_true}
            cache = cache[key]
        return cls(batch, cache["mask"], cache)

    def with_counterfactual(
        self, columns: Mapping[str, Column], estimand: Estimand | None
    ) -> ModelFrame:
        """Return the same rows and bases, with `columns` replaced at the estimand's horizon."""
        frame = copy.copy(self)
        frame.counterfactual_columns = columns
        if estimand:
            frame.horizon, frame.recomputes_group_means = (
                estimand.horizon,
                estimand.changes_group_mean,
            )
        frame.is_original = False
        return frame

    def with_batch(self, batch: Batch, references: Iterable[VariableReference]) -> ModelFrame:
        """Return the rows of `batch` under the fitted bases. Group means are recomputed."""
        frame = ModelFrame.from_batch(batch, references)
        frame.fitted_state, frame.recomputes_group_means, frame.is_original = (
            self.fitted_state,
            lambda group: True,
            False,
        )
        return frame

    def memoize_state[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return the fitted rows' value for `key`, calling `compute` on first use."""
        key = (key, self.lag)
        if key not in self.fitted_state:
            self.fitted_state[key] = compute()
        return self.fitted_state[key]

    def compute_mean(self, values: Array) -> Array:
        """Average `values` over each replicate's fitted rows; the other rows must be finite."""
        if values.shape[-1] == 1:
            return values[..., 0]
        return np.vecdot(values, self.ones) / np.maximum(self.row_counts, 1)

    def evaluate_column(self, expr: Expr) -> Array:
        """Evaluate `expr` to a number per row: finite in fitted rows, and 0 in the others."""
        if not (isinstance(expr, Name) and self.is_original and not self.lag):
            return self.mask_values(self(expr), expr)
        if (column := self.cache.get(key := (expr.name,))) is None:
            column = self.cache[key] = self.mask_values(self.evaluate_name(expr), expr)
        return column

    def evaluate_condition(self, expr: Expr) -> Array:
        """Return whether `expr` is true in each fitted row; it is false where it is missing."""
        frame = ModelFrame.from_batch(self.batch, find_references(expr))
        return (frame.evaluate_column(expr) != 0) & (self.ones > 0)

    def mask_values(self, value: Value, expr: Expr) -> Array:
        """As `evaluate_column`, for the `value` that `expr` has already been evaluated to."""
        values = np.asarray(require_numeric(value, expr), float)
        if values.ndim < 2 or values.shape[1] != self.batch.row_count:
            values = values * _get_ones(self.batch.row_count)
        masked = values if self.mask is None else values * self.ones
        if self.batch.is_simulated and self._is_complete_variable(expr):
            return masked  # the sampler has checked that it is finite
        totals = np.vecdot(masked, self.ones)
        if not np.isfinite(totals.sum()):
            masked = values if self.mask is None else np.where(self.mask, values, 0.0)
            totals = np.vecdot(masked, self.ones)
            if not np.isfinite(totals.sum()) and not np.isfinite(masked).all():
                raise self._make_not_finite_error(expr, ~np.isfinite(masked))
        if isinstance(expr, Name) and self.is_original and not self.lag:
            self.cache["", expr.name] = totals  # its cross-product with the intercept
        return masked

    def _is_complete_variable(self, expr: Expr) -> bool:
        is_variable = isinstance(expr, Name) and expr.name not in self.batch.incomplete_columns
        return is_variable and self.is_original and not self.lag and self.mask is None

    def format_row_fraction(self, rows: Array) -> str:
        """Format the fraction of the fitted rows in which `rows` is true."""
        fraction = float(np.mean(rows * self.ones) / np.mean(self.ones))
        return "under 0.1% of rows" if fraction < 0.001 else f"{fraction:.1%} of rows"

    def _make_not_finite_error(self, expr: Expr, rows: Array) -> TruedagError:
        message = (
            f"{format_expression(expr)} is not a finite number in {self.format_row_fraction(rows)}"
        )
        if self.counterfactual_columns:
            hint = "Choose a contrast in [question] that stays within this term's domain."
            return TruedagError(f"under the contrast, {message}", expr.span, hint)
        hint = "Use a function that is defined for every value, or drop those rows with where."
        return TruedagError(message, expr.span, hint)

    @override
    def evaluate_name(self, expr: Name) -> Value:
        if self.lag == self.horizon and expr.name in self.counterfactual_columns:
            column = self.counterfactual_columns[expr.name]
        elif expr.name in self.batch.columns:
            column = self.batch.columns[expr.name]
        else:
            return super().evaluate_name(expr)
        return get_series(self.batch).lag_column(column, self.lag) if self.lag else column

    @override
    def evaluate_call(self, expr: Call) -> Value:
        match expr.function:
            case "I":
                return self(bind_arguments(expr, ROW_FUNCTIONS["I"])[0])
            case "lag":
                # Only variables are shifted, so all else is computed in line with the fitted rows.
                inner, steps = parse_lag_arguments(expr)
                lagged_frame = copy.copy(self)
                lagged_frame.lag += steps
                return lagged_frame(inner)
            case "standardize" | "center":
                inner = bind_arguments(expr, ROW_FUNCTIONS[expr.function])[0]
                center, scale = self.compute_moments(inner)
                values = self.evaluate_column(inner) - center
                return values / scale if expr.function == "standardize" else values
            case "after":
                time = parse_onset_argument(expr)
                return 1.0 - np.isnan(require_numeric(self(time), time))
            case "within" | "between":
                return self._evaluate_group_call(expr)
        return super().evaluate_call(expr)

    def compute_moments(self, expr: Expr) -> tuple[Array, Array]:
        """Return the mean and sd of `expr` as (replicates, 1). A constant's sd is 1."""

        def compute_fitted_moments() -> tuple[Array, Array]:
            values = self.evaluate_column(expr)
            center = self.compute_mean(values)[:, None]
            deviations = remove_rounding_error((values - center) * self.ones, values)
            sd = np.sqrt(np.vecdot(deviations, deviations) / np.maximum(self.row_counts - 1, 1))
            scale: Array = np.where(sd > 0, sd, 1)
            return center, scale[:, None]

        return self.memoize_state(("moments", expr), compute_fitted_moments)

    def _evaluate_group_call(self, expr: Call) -> Array:
        inner, group = parse_group_arguments(expr)
        values = self.evaluate_column(inner)

        def compute_means() -> Array:
            weights = None if self.mask is None else self.ones
            return GroupMeans(get_groups(self.batch, group.name), weights)(values)

        means = (
            compute_means()
            if self.recomputes_group_means(group.name)
            else self.memoize_state(("means", inner, group), compute_means)
        )
        if expr.function == "between":
            return means
        return remove_rounding_error(self.mask_values(values - means, expr), values)

    def to_categorical(self, value: Value) -> Column:
        """Convert `value` to a column with an entry for each row, for use as a factor."""
        column = value if isinstance(value, Factor) else np.atleast_2d(np.asarray(value, float))
        return broadcast_rows(column, self.batch.row_count)


def _find_complete_rows(batch: Batch, incomplete: Iterable[tuple[str, int]]) -> Array | None:
    """The rows for which each (column, lag) is known; the column "" has no missing values."""
    if batch.mask is None and not incomplete:
        return None
    mask = selected = _get_ones(batch.row_count) > 0
    if batch.mask is not None:
        mask = selected = mask & np.asarray(batch.mask, bool)
    for name, lag in incomplete:
        is_present = selected & ~is_missing(batch.columns[name]) if name else selected
        if lag:
            is_present = np.asarray(get_series(batch).lag_column(is_present, lag, False))
        mask = mask & is_present
    return None if mask.all() else mask
