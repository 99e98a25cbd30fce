"""A user's own Python function as a candidate."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from truedag.errors import TruedagError, format_list
from truedag.estimand.definition import Estimand
from truedag.estimation.batch import Batch
from truedag.estimation.estimates import Estimate, Estimates, Failure, compute_interval
from truedag.estimation.formula.references import VariableReference
from truedag.estimation.to_pandas import to_dataframe
from truedag.estimators.base import EFFECT, Estimator, EstimatorFit, EstimatorOptions
from truedag.language.syntax import Expr, String, format_expression
from truedag.language.values import Array, Column, Factor

_RETURN_HINT = (
    "Return (estimate, se), (estimate, low, high), or a mapping from terms to such tuples: "
    '{"x": (0.5, 0.1)}.'
)
_PROBE_VALUES = np.array([[0.0, -1.7, 9.1]])  # values of the exposure
_NORMAL_CRITICAL_VALUE = 1.959963984540054


class _Result(NamedTuple):
    """One estimate. The ends of its interval are NaN unless the function gave them."""

    value: float
    se: float
    low: float = math.nan
    high: float = math.nan

    def multiply_by(self, factor: float) -> _Result:
        low, high = sorted((self.low * factor, self.high * factor))
        return _Result(self.value * factor, self.se * abs(factor), low, high)


class FunctionEstimator(Estimator):
    """An estimator that calls a function once for each replicate.

    Parameters
    ----------
    function
        Takes a DataFrame of the selected rows, and returns ``(estimate, se)``,
        ``(estimate, low, high)``, or a mapping from terms to such tuples.
    columns
        The variables of the DataFrame.
    """

    name = "function"
    summary = "Any Python function from a DataFrame to an estimate and its standard error."

    def __init__(self, function: Callable[[Any], Any], columns: Iterable[str]) -> None:
        self.function = function
        self.columns = tuple(columns)
        self.options = EstimatorOptions()
        self.location = f"the function {getattr(function, '__name__', type(function).__name__)}"

    @property
    def references(self) -> tuple[VariableReference, ...]:
        """The variables in `columns`."""
        return tuple(map(VariableReference, self.columns))

    def fit(
        self, batch: Batch, estimand: Estimand | None, terms: Collection[str] = ()
    ) -> EstimatorFit:
        """Call the function on each replicate. An exception is a failed fit."""
        missing_values = np.full((4, batch.replicate_count), np.nan)
        required_terms = [*(term for term in terms if term != "*"), *([EFFECT] if estimand else [])]
        values_by_term = {EFFECT: missing_values.copy()}
        failure, row_counts = (
            np.zeros(batch.replicate_count, np.int8),
            np.zeros(batch.replicate_count, int),
        )
        detail = ""
        for i in range(batch.replicate_count):
            frame = to_dataframe(batch, i, self.columns)
            row_counts[i] = len(frame)
            try:
                result = self.function(frame)
            except Exception as error:
                failure[i], detail = Failure.RAISED, detail or f"{type(error).__name__}: {error}"
                continue
            for term, pair in self._parse_result(result, estimand, required_terms, batch).items():
                if term in required_terms or "*" in terms:
                    values_by_term.setdefault(term, missing_values.copy())[:, i] = pair
                if term in required_terms and not math.isfinite(pair[0]):
                    failure[i] = Failure.NOT_FINITE
        estimates = {term: _build_estimate(*rows) for term, rows in values_by_term.items()}
        effect = estimates.pop(EFFECT)
        return EstimatorFit(
            Estimates(failure, row_counts, effect if estimand else None, estimates, detail=detail)
        )

    def _parse_result(
        self, result: Any, estimand: Estimand | None, required_terms: list[str], batch: Batch
    ) -> dict[str, _Result]:
        if not isinstance(result, Mapping):
            # With no question and one term to recover, a lone pair can only be that term's.
            if not estimand and len(required_terms) > 1:
                names = format_list(required_terms)
                message = f"{self.location} returned one estimate, but {names} are required"
                raise TruedagError(message, hint=_RETURN_HINT)
            return {
                required_terms[0]
                if required_terms and not estimand
                else EFFECT: self._parse_estimate(result)
            }
        pairs = {str(term): self._parse_estimate(pair) for term, pair in result.items()}
        if estimand:
            exposure, *others = estimand.exposures
            if others:
                message = f"{self.location} returned terms, but the question has several exposures"
                raise TruedagError(message, hint="Return their joint effect as (estimate, se).")
            pairs[EFFECT] = self._derive_effect(pairs, estimand, batch.columns.get(exposure))
        return pairs

    def _derive_effect(
        self, pairs: Mapping[str, _Result], estimand: Estimand, column: Column | None
    ) -> _Result:
        ((name, contrast),) = estimand.contrasts.items()
        if name in pairs:
            return pairs[name].multiply_by(self._compute_contrast_width(estimand, column))
        levels = column.levels if isinstance(column, Factor) else ()
        dummies = {level: pairs[key] for level in levels if (key := f"{name}[T.{level}]") in pairs}
        if not dummies or len(dummies) != len(levels) - 1:
            message = f"{self.location} returned no entry for the exposure, {name}"
            raise TruedagError(message, hint=_RETURN_HINT)
        low, high = (dummies.get(_get_level_name(end)) for end in contrast)
        if low and high:  # their covariance is not known
            return _Result(high.value - low.value, math.nan)
        return low.multiply_by(-1) if low else high or _Result(0.0, 0.0)

    def _compute_contrast_width(self, estimand: Estimand, column: Column | None) -> float:
        """Return the contrast's width, by which the exposure's coefficient is multiplied."""
        ((name, contrast),) = estimand.contrasts.items()
        if any(isinstance(end, String) for end in contrast):
            levels = column.levels if isinstance(column, Factor) else ()
            return -1.0 if tuple(levels) == tuple(map(_get_level_name, contrast[::-1])) else 1.0
        with np.errstate(all="ignore"):
            low, high = (
                np.asarray(estimand.evaluate_contrast({name: _PROBE_VALUES}, s)[name])
                for s in (0, 1)
            )
        steps = (high - low).ravel()
        if not np.allclose(steps, steps[0], atol=0):
            message = f"{self.location} returned terms, but the contrast is no fixed step in {name}"
            raise TruedagError(message, hint="Return the effect itself, as (estimate, se).")
        return float(steps[0])

    def _parse_estimate(self, result: Any) -> _Result:
        """Parse one tuple. None or NaN means no standard error; an interval implies one."""
        is_sequence = isinstance(result, tuple | list | np.ndarray) and _count_items(result) in (
            2,
            3,
        )
        items: list[Any] = (
            [math.nan if item is None else item for item in result] if is_sequence else [None]
        )
        if not all(map(_is_number, items)):
            text = " ".join(repr(result).split())[:60]
            message = f"{self.location} returned {text}, not two numbers or three"
            raise TruedagError(message, hint=_RETURN_HINT)
        value, *rest = map(float, items)
        se = rest[0] if len(rest) == 1 else (rest[1] - rest[0]) / (2 * _NORMAL_CRITICAL_VALUE)
        if se < 0:
            fault = f"a negative standard error, {se:g}"
            if len(rest) == 2:
                fault = (
                    f"an interval whose low end, {rest[0]:g}, is above its high end, {rest[1]:g}"
                )
            raise TruedagError(f"{self.location} returned {fault}", hint=_RETURN_HINT)
        return _Result(value, se) if len(rest) == 1 else _Result(value, se, *rest)


def _get_level_name(end: Expr) -> str:
    return end.value if isinstance(end, String) else format_expression(end)


def _count_items(items: Any) -> int:
    return len(items) if getattr(items, "ndim", 1) else 0


def _is_number(item: Any) -> bool:
    if isinstance(item, bool):
        return False
    return isinstance(item, Real) or (getattr(item, "shape", None) == () and item.dtype.kind == "f")


def _build_estimate(value: Array, se: Array, low: Array, high: Array) -> Estimate:
    if np.isnan(low).all():
        return Estimate(value, se)
    normal_low, normal_high = compute_interval(Estimate(value, se))
    is_absent = np.isnan(low)
    return Estimate(
        value,
        se,
        None,
        np.where(is_absent, normal_low, low),
        np.where(is_absent, normal_high, high),
    )
