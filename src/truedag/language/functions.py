"""The functions that equations and formulas share, and how a call's arguments are matched."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
lazy from scipy.special import ndtri

from truedag.errors import TruedagError, suggest_closest_name
from truedag.language.syntax import Call, Expr, Number, format_expression
from truedag.language.values import Numeric

# Parameter names in order, each with its default or None.
type Signature = Mapping[str, Expr | None]


def bind_arguments(call: Call, signature: Signature) -> tuple[Expr, ...]:
    """Return the arguments of `call` in the order of `signature`, with defaults filled in."""

    def create_error(message: str, hint: str = "") -> TruedagError:
        full_hint = f"{hint} Write {format_signature(call.function, signature)}.".strip()
        return TruedagError(message, call.span, full_hint)

    if len(call.arguments) > len(signature):
        raise create_error(f"{call.function} has too many arguments")
    given = dict(zip(signature, call.arguments, strict=False))
    for key, value in call.keywords:
        if key not in signature:
            raise create_error(
                f"{call.function} has no argument {key}", suggest_closest_name(key, signature)
            )
        if key in given:
            raise create_error(f"{call.function} is given {key} twice")
        given[key] = value
    bound = []
    for key, default in signature.items():
        if (argument := given.get(key, default)) is None:
            raise create_error(f"{call.function} needs its argument {key}")
        bound.append(argument)
    return tuple(bound)


def format_signature(name: str, signature: Signature) -> str:
    """Format a call's usage, such as "round(x, digits=0)"."""
    parts = (
        k if default is None else f"{k}={format_expression(default)}"
        for k, default in signature.items()
    )
    return f"{name}({', '.join(parts)})"


@dataclass(frozen=True)
class Function:
    """A function of numbers, applied row by row."""

    apply: Callable[..., Any]
    signature: Signature | None  # None takes two or more arguments
    summary: str
    one_to_one: bool = False

    def get_arguments(self, call: Call) -> tuple[Expr, ...]:
        """Return the validated arguments of `call`, in the order that `apply` takes."""
        if self.signature is not None:
            return bind_arguments(call, self.signature)
        if call.keywords or len(call.arguments) < 2:
            message = f"{call.function} compares two or more values, row by row"
            raise TruedagError(message, call.span, f"Write {call.function}(a, b).")
        return call.arguments


@dataclass(frozen=True, kw_only=True)
class UserFunctionCall(Call):
    """A call that carries its own definition: a user's Python function as a node of a tree."""

    definition: Function


def logistic(x: Numeric) -> Any:
    """Return 1 / (1 + exp(-x))."""
    # Several times faster than scipy's expit, which does not use NumPy's vectorized exp.
    return 1.0 / (1.0 + np.exp(-x))


def _probit(p: Numeric) -> Any:
    return ndtri(p)


def _round_to_digits(x: Numeric, digits: Numeric) -> Any:
    scale: Any = 10.0 ** np.floor(digits)
    return np.round(x * scale) / scale


_X: Signature = {"x": None}
IFELSE: Signature = {"condition": None, "yes": None, "no": None}

FUNCTIONS: Mapping[str, Function] = {
    "exp": Function(np.exp, _X, "e to the power x", one_to_one=True),
    "log": Function(np.log, _X, "the natural logarithm", one_to_one=True),
    "log10": Function(np.log10, _X, "the logarithm to base 10", one_to_one=True),
    "sqrt": Function(np.sqrt, _X, "the square root", one_to_one=True),
    "abs": Function(np.abs, _X, "the absolute value"),
    "sin": Function(np.sin, _X, "the sine, in radians"),
    "cos": Function(np.cos, _X, "the cosine, in radians"),
    "tanh": Function(np.tanh, _X, "the hyperbolic tangent", one_to_one=True),
    "logistic": Function(logistic, _X, "log odds to a probability", one_to_one=True),
    "logit": Function(
        lambda p: np.log(p) - np.log1p(-p), {"p": None}, "a probability to log odds", True
    ),
    "probit": Function(_probit, {"p": None}, "a probability to its normal quantile", True),
    "min": Function(lambda *xs: reduce(np.minimum, xs), None, "the smallest, in each row"),
    "max": Function(lambda *xs: reduce(np.maximum, xs), None, "the largest, in each row"),
    "clip": Function(
        np.clip, {"x": None, "low": None, "high": None}, "x limited to the range from low to high"
    ),
    "round": Function(
        _round_to_digits, {"x": None, "digits": Number(0)}, "x rounded, halves to even"
    ),
    "floor": Function(np.floor, _X, "x rounded down"),
}
