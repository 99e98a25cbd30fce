"""Static type inference for nodes. Types determine the default contrast, scale and family."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from truedag.errors import TruedagError
from truedag.language.evaluate import Evaluator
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
    collect_names,
)
from truedag.language.values import Column, Factor
from truedag.spec.equations import Draw, GroupNumber

_COUNT_FAMILIES = ("negbin", "poisson", "binomial")


@dataclass(frozen=True)
class VariableType:
    """The support of a variable.

    Attributes
    ----------
    low, high : float
        Bounds on the values.
    is_integer : bool
        Whether every value is an integer.
    levels : tuple of str
        The levels of a factor; empty for a numeric variable.
    source_family : str
        The regression family of the distribution that generates the values.
    trials : Expr or None
        The number of trials of a binomial count.
    is_lattice : bool
        Whether the values are discrete although not all are integers, as in ``0.5 * poisson(2)``.
    is_event_time : bool
        Whether the data hold this variable as a censored time with an event indicator.
    """

    low: float = -math.inf
    high: float = math.inf
    is_integer: bool = False
    levels: tuple[str, ...] = ()
    source_family: str = "gaussian"  # the family of the distribution that the values come from
    trials: Expr | None = None  # of a binomial count

    is_lattice: bool = False
    is_event_time: bool = False

    @property
    def is_discrete(self) -> bool:
        """Whether the variable is numeric with a countable support."""
        return self.is_integer or self.is_lattice

    @property
    def is_binary(self) -> bool:
        """Whether the only values are 0 and 1."""
        return self.is_integer and self.low >= 0 and self.high <= 1

    @property
    def is_count(self) -> bool:
        """Whether the values are non-negative integers from a count distribution."""
        return (
            self.is_integer
            and self.low >= 0
            and not self.is_binary
            and self.source_family in _COUNT_FAMILIES
        )

    @property
    def default_family(self) -> str:
        """The family of a regression on this variable, if the candidate names none."""
        if self.is_binary or len(self.levels) == 2:
            return "binomial"
        if self.is_count:
            return "negbin" if self.source_family == "negbin" else "poisson"
        return self.source_family if self.source_family not in _COUNT_FAMILIES else "gaussian"


REAL = VariableType()
BINARY = VariableType(0, 1, is_integer=True)
TIME = VariableType(1, is_integer=True)


def infer_expression_type(expr: Expr, known_types: Mapping[str, VariableType]) -> VariableType:
    """Infer an expression's type by interval arithmetic on the types of its variables.

    A sample is not used, because a rare count would be classified as binary.
    """
    match expr:
        case Number(value):
            return VariableType(value, value, value % 1 == 0, is_lattice=value % 1 != 0)
        case String(level):
            return VariableType(levels=(level,))
        case GroupNumber():
            return TIME
        case Name(name):
            variable_type = known_types.get(name, REAL)
            return VariableType(0) if variable_type.is_event_time else variable_type
        case Draw("categorical" | "randomize", (ListOf(options), *_)) | Index(ListOf(options), _):
            return _unify_types(infer_expression_type(option, known_types) for option in options)
        case Draw():
            return _infer_draw_type(expr, known_types)
        case Call(function, arguments) if arguments:
            return _infer_call_type(
                function, [infer_expression_type(argument, known_types) for argument in arguments]
            )
        case Prefix("not", _):
            return BINARY
        case Prefix(sign, operand):
            return _infer_operator_type(
                VariableType(0, 0, True), sign, infer_expression_type(operand, known_types)
            )
        case Infix(operands, operators):
            variable_type = infer_expression_type(operands[0], known_types)
            for operator, operand in zip(operators, operands[1:], strict=True):
                variable_type = _infer_operator_type(
                    variable_type, operator, infer_expression_type(operand, known_types)
                )
            return variable_type
    return REAL


def infer_node_type(equation: Expr, known_types: Mapping[str, VariableType]) -> VariableType:
    """Infer a node's type. In a two-level ``ifelse``, the false branch is the reference level."""
    match equation:
        case Call("ifelse", (_, String() as yes, String() as no)):
            return _unify_types(infer_expression_type(level, known_types) for level in (no, yes))
    return infer_expression_type(equation, known_types)


def infer_column_type(column: Column) -> VariableType:
    """Infer a type from values that have no equation: real data or a Python function's output."""
    if isinstance(column, Factor):
        return VariableType(levels=column.levels)
    values = column[np.isfinite(column)]
    if not values.size or np.any(values != np.floor(values)):
        return REAL
    if values.min() < 0:
        return VariableType(is_integer=True)
    return (
        BINARY if values.max() <= 1 else VariableType(0, is_integer=True, source_family="poisson")
    )


def evaluate_at_both_levels(
    expr: Expr, known_types: Mapping[str, VariableType]
) -> list[float] | None:
    """Evaluate a function of one two-valued variable at both values; None for other expressions."""
    variables = collect_names(expr)
    variable_type = known_types.get(variables[0], REAL) if len(variables) == 1 else REAL
    if not (variable_type.is_binary or len(variable_type.levels) == 2):
        return None
    both = np.array([[0, 1]])
    column = Factor(both, variable_type.levels) if variable_type.levels else both * 1.0
    try:
        with np.errstate(all="ignore"):
            value: Any = Evaluator({variables[0]: column})(expr)
    except TruedagError:  # it reads other rows, or is a Python function
        return None
    values = np.ravel(value.codes if isinstance(value, Factor) else value)
    return values.tolist() if len(values) == 2 else None


def _infer_draw_type(draw: Draw, known_types: Mapping[str, VariableType]) -> VariableType:
    support = draw.source.support
    variable_type = VariableType(
        support.low, support.high, support.is_integer, source_family=draw.source.family
    )
    match draw:
        case Draw("binomial", (trials, _)):
            return replace(
                variable_type, high=infer_expression_type(trials, known_types).high, trials=trials
            )
        case Draw("uniform", (low, high)):
            return VariableType(
                infer_expression_type(low, known_types).low,
                infer_expression_type(high, known_types).high,
            )
        case Draw("ordinal", (_, ListOf(cutpoints))):
            return replace(variable_type, high=len(cutpoints))
    return variable_type


def _unify_types(options: Iterable[VariableType]) -> VariableType:
    option_types = list(options) or [REAL]
    if levels := tuple(
        dict.fromkeys(level for variable_type in option_types for level in variable_type.levels)
    ):
        return VariableType(levels=levels)
    families = {variable_type.source_family for variable_type in option_types}
    return VariableType(
        min(variable_type.low for variable_type in option_types),
        max(variable_type.high for variable_type in option_types),
        all(variable_type.is_integer for variable_type in option_types),
        is_lattice=all(option.is_discrete for option in option_types)
        and any(option.is_lattice for option in option_types),
        source_family=families.pop() if len(families) == 1 else _select_count_family(option_types),
    )


def _select_count_family(option_types: Iterable[VariableType]) -> str:
    families = {
        variable_type.source_family for variable_type in option_types if variable_type.is_count
    }
    return next((family for family in _COUNT_FAMILIES if family in families), "gaussian")


def _infer_call_type(function: str, arguments: list[VariableType]) -> VariableType:
    first = arguments[0]
    match function:
        case "ifelse":
            return _unify_types(arguments[1:])
        case "lag":
            return first if first.levels else _unify_types([first, arguments[2]])
        case "min" | "max":
            extremum = min if function == "min" else max
            low, high = extremum(k.low for k in arguments), extremum(k.high for k in arguments)
            return replace(_unify_types(arguments), low=low, high=high)
        case "clip":
            return _infer_call_type("min", [_infer_call_type("max", arguments[:2]), arguments[2]])
        case "round" | "floor":
            is_integer = function == "floor" or arguments[1].high <= 0
            return VariableType(float(np.floor(first.low)), float(np.ceil(first.high)), is_integer)
        case "abs" | "exp" | "sqrt" | "logistic":
            return VariableType(0, is_integer=function == "abs" and first.is_integer)
    return REAL


def _infer_operator_type(left: VariableType, operator: str, right: VariableType) -> VariableType:
    if operator in COMPARISONS or operator in ("and", "or"):
        return BINARY
    is_integer = left.is_integer and right.is_integer
    match operator:
        case "+":
            bounds = [left.low + right.low, left.high + right.high]
        case "-":
            bounds = [left.low - right.high, left.high - right.low]
        case "*":
            pairs = ((a, b) for a in (left.low, left.high) for b in (right.low, right.high))
            bounds = [a * b if a and b else 0.0 for a, b in pairs]
        case "%" if right.low > 0:
            return VariableType(0, right.high - is_integer, is_integer)
        case _:
            return (
                VariableType(0) if operator in "/^" and left.low >= 0 and right.low >= 0 else REAL
            )
    return VariableType(
        min(bounds),
        max(bounds),
        is_integer,
        source_family=_select_count_family([left, right]),
        is_lattice=left.is_discrete and right.is_discrete and not is_integer,
    )
