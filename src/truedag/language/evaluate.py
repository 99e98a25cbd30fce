"""Evaluating syntax trees over whole columns. Nothing is handed to Python's own evaluator."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from truedag.errors import TruedagError, suggest_closest_name
from truedag.language.functions import FUNCTIONS, IFELSE, Function, UserFunctionCall, bind_arguments
from truedag.language.syntax import (
    COMPARISONS,
    Call,
    Expr,
    Index,
    Infix,
    ListOf,
    Name,
    Number,
    Prefix,
    String,
    format_expression,
)
from truedag.language.values import Array, Factor, Numeric, Value, as_factor, recode_factor


def _propagate_missing(test: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Wrap a predicate so that it returns 1 or 0, and NaN where an operand is NaN."""

    def apply(left: Any, right: Any) -> Any:
        result = test(left, right) * 1.0
        if np.isnan(np.sum(left) + np.sum(right)):
            return np.where(np.isnan(left) | np.isnan(right), np.nan, result)
        return result

    return apply


def _raise_to_power(base: Any, exponent: Any) -> Any:
    # The operator, unlike np.power, has a fast path for squares.
    return np.asarray(base, float)[()] ** exponent


_OPERATORS: Mapping[str, Callable[..., Any]] = {
    "+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide, "%": np.mod,
    "^": _raise_to_power,
    "==": _propagate_missing(np.equal), "!=": _propagate_missing(np.not_equal),
    "<": _propagate_missing(np.less), "<=": _propagate_missing(np.less_equal),
    ">": _propagate_missing(np.greater), ">=": _propagate_missing(np.greater_equal),
    "and": _propagate_missing(np.logical_and), "or": _propagate_missing(np.logical_or),
}  # fmt: skip
FORMULA_ONLY = {
    "~": "Write the right-hand side alone.",
    "|": "Write or instead.",
    ":": "Write * to multiply.",
}


class Evaluator:
    """Evaluates syntax trees against named values.

    Subclasses override `evaluate_name` and `evaluate_call`. Callers suppress NumPy's warnings
    with `np.errstate`, and validate the results.

    Parameters
    ----------
    values : mapping of str to Value
    functions : mapping of str to Function
    """

    def __init__(
        self, values: Mapping[str, Value], functions: Mapping[str, Function] = FUNCTIONS
    ) -> None:
        self.values = values
        self.functions = functions

    def __call__(self, expr: Expr) -> Value:
        """Return the value of `expr`."""
        match expr:
            case Name():
                return self.evaluate_name(expr)
            case Number() | String():
                return expr.value
            case Infix():
                return self._evaluate_infix(expr)
            case Call():
                return self.evaluate_call(expr)
            case Prefix():
                operand = self.evaluate_number(expr.operand)
                if expr.operator == "not":
                    return _OPERATORS["=="](operand, 0.0)
                return -operand if expr.operator == "-" else operand
            case ListOf():
                return tuple(map(self, expr.items))
            case Index():
                return self._evaluate_index(expr)

    def evaluate_number(self, expr: Expr) -> Numeric:
        """Evaluate `expr`, which must be numeric."""
        return require_numeric(self(expr), expr)

    def evaluate_name(self, expr: Name) -> Value:
        """Return the value of a variable or of `pi`."""
        if expr.name in self.values:
            return self.values[expr.name]
        if expr.name == "pi":
            return math.pi
        raise TruedagError(
            f"{expr.name} is not defined", expr.span, suggest_closest_name(expr.name, self.values)
        )

    def evaluate_call(self, expr: Call) -> Value:
        """Evaluate a call of `ifelse` or of one of `functions`."""
        if expr.function == "ifelse":
            condition, yes, no = bind_arguments(expr, IFELSE)
            test = self.evaluate_number(condition)
            return _select_by_index((test == 0) + 0 * test, (self(yes), self(no)), expr)
        function = (
            expr.definition
            if isinstance(expr, UserFunctionCall)
            else self.functions.get(expr.function)
        )
        if function is None:
            hint = suggest_closest_name(expr.function, [*self.functions, "ifelse"])
            raise TruedagError(f"there is no function {expr.function}", expr.span, hint)
        return function.apply(*map(self.evaluate_number, function.get_arguments(expr)))

    def _evaluate_infix(self, expr: Infix) -> Value:
        first = expr.operators[0]
        if first in FORMULA_ONLY:
            raise TruedagError(f"{first} is not valid here", expr.span, FORMULA_ONLY[first])
        if first in COMPARISONS:
            return self._evaluate_comparison(expr)
        result: Any = self.evaluate_number(expr.operands[0])
        # An intermediate result belongs to this loop, so the next operator may overwrite it.
        is_temporary = isinstance(expr.operands[0], Infix) and isinstance(result, np.ndarray)
        for operator, operand in zip(expr.operators, expr.operands[1:], strict=True):
            apply, right = _OPERATORS[operator], self.evaluate_number(operand)
            if (
                is_temporary
                and isinstance(apply, np.ufunc)
                and np.shape(right) in ((), result.shape)
            ):
                apply(result, right, out=result)
            else:
                result = apply(result, right)
                is_temporary = isinstance(apply, np.ufunc) and isinstance(result, np.ndarray)
        return result

    def _evaluate_comparison(self, expr: Infix) -> Numeric:
        values = [self(operand) for operand in expr.operands]
        result: Any = None
        for i, operator in enumerate(expr.operators):
            left, right = values[i : i + 2]
            if isinstance(left, str | Factor) and isinstance(right, str | Factor):
                left, right = _align_levels(left, right, expr)
            comparison = _OPERATORS[operator](
                require_numeric(left, expr.operands[i]),
                require_numeric(right, expr.operands[i + 1]),
            )
            result = comparison if result is None else result * comparison
        return result

    def _evaluate_index(self, expr: Index) -> Value:
        values, index = self(expr.values), self(expr.position)
        if not isinstance(values, tuple):
            message = f"{format_expression(expr.values)} is not a list"
            raise TruedagError(message, expr.span, "Only a list takes [ ].")
        if isinstance(index, Factor):
            index = _codes_to_numbers(index.codes)
        index = require_numeric(index, expr.position)
        if np.any((index < 0) | (index >= len(values)) | (index % 1 > 0)):
            message = f"the index must be an integer from 0 to {len(values) - 1}"
            raise TruedagError(message, expr.position.span, "The first item has the index 0.")
        return _select_by_index(index, values, expr)


def require_numeric(value: Value, expr: Expr) -> Numeric:
    """Return `value`, the value of `expr`, or raise a TruedagError if it is not numeric."""
    if isinstance(value, tuple):
        message = f"{format_expression(expr)} is a list, but a number is needed"
        raise TruedagError(message, expr.span, "Pick one item, as in values[0].")
    if isinstance(value, str | Factor):
        example = value if isinstance(value, str) else next(iter(value.levels), "level")
        hint = f'Compare a category with one of its levels: (x == "{example}").'
        raise TruedagError(
            f"{format_expression(expr)} is a category, not a number", expr.span, hint
        )
    return value


def _codes_to_numbers(codes: Array) -> Array:
    return np.where(codes < 0, np.nan, codes)


def _align_levels(left: str | Factor, right: str | Factor, expr: Expr) -> tuple[Numeric, Numeric]:
    """Encode two categorical operands as numbers on one scale, in the order of their levels."""
    if isinstance(left, str) and isinstance(right, str):
        return 0.0, float(left != right)
    for factor, level in ((left, right), (right, left)):
        if isinstance(factor, Factor) and isinstance(level, str) and level not in factor.levels:
            raise TruedagError(
                f'there is no level "{level}"',
                expr.span,
                suggest_closest_name(level, factor.levels),
            )
    ordered = (right, left) if isinstance(left, str) else (left, right)
    levels = tuple(dict.fromkeys(level for side in ordered for level in as_factor(side).levels))
    return _codes_to_numbers(recode_factor(as_factor(left), levels)), _codes_to_numbers(
        recode_factor(as_factor(right), levels)
    )


def _select_by_index(index: Any, options: tuple[Value, ...], expr: Expr) -> Value:
    """Select each row's option by its zero-based `index`. A missing index gives a missing value."""
    if np.ndim(index) == 0:
        return math.nan if math.isnan(index) else options[int(index)]
    labels = [as_factor(option) for option in options if isinstance(option, str | Factor)]
    if any(isinstance(option, tuple) for option in options) or 0 < len(labels) < len(options):
        message = "the choices must be all numbers or all categories"
        raise TruedagError(message, expr.span, "Quote every level, or none.")
    levels = tuple(dict.fromkeys(level for label in labels for level in label.levels))
    choices: list[Any] = [recode_factor(label, levels) for label in labels] or list(options)
    if all(np.size(choice) == 1 for choice in choices):
        table = np.array([*(np.ravel(choice)[0] for choice in choices), -1 if labels else np.nan])
        chosen = table[np.nan_to_num(index, nan=-1).astype(np.intp)]
    else:
        conditions = [index == i for i in range(len(choices))]
        chosen = np.select(conditions, choices, -1 if labels else np.nan)
    return Factor(chosen, levels) if labels else chosen
