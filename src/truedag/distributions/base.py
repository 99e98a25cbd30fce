"""What a distribution declares. Validation, errors and the reference docs derive from it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.random import Generator

from truedag.errors import TruedagError
from truedag.language.evaluate import require_numeric
from truedag.language.functions import Signature
from truedag.language.syntax import Call, Expr, Number, format_expression
from truedag.language.values import Array, Value


@dataclass(frozen=True)
class Range:
    """The values that an argument may take, or that a draw can have."""

    text: str
    low: float = -math.inf
    high: float = math.inf
    is_open: bool = False  # the ends themselves are left out
    is_integer: bool = False
    hint: str = ""

    def contains_each(self, values: Any) -> Any:
        """Return, for each of `values`, whether it is in the range."""
        if self.is_open:
            return (values > self.low) & (values < self.high)
        inside = (values >= self.low) & (values <= self.high) & np.isfinite(values)
        return inside & (values == np.floor(values)) if self.is_integer else inside

    def contains_all(self, values: Any) -> bool:
        """Return whether all `values` are in the range."""
        if isinstance(values, np.ndarray) and not self.is_integer:
            values = np.array([values.min(), values.max()])  # the extremes decide
        return bool(np.all(self.contains_each(values)))


_USE_EXP = "exp() keeps a value positive."
_USE_LOGISTIC = "logistic() keeps a value between 0 and 1."
REAL = Range("any number")
POSITIVE = Range("above 0", 0, is_open=True, hint=_USE_EXP)
NOT_NEGATIVE = Range("0 or more", 0, hint=_USE_EXP)
PROBABILITY = Range("from 0 to 1", 0, 1, hint=_USE_LOGISTIC)
PROPORTION = Range("strictly between 0 and 1", 0, 1, is_open=True, hint=_USE_LOGISTIC)
BINARY = Range("0 or 1", 0, 1, is_integer=True)
COUNT = Range("an integer from 0 to 1e15", 0, 1e15, is_integer=True, hint="Use round() or max().")
RATE = Range("from 0 to 1e15", 0, 1e15, hint="Use exp(), with coefficients on the log scale.")


@dataclass(frozen=True)
class Parameter:
    """One parameter of a distribution, with its allowed values and its default."""

    name: str
    allowed: Range | None = REAL  # None takes anything, labels included
    default: Expr | None = None
    is_list: bool = False


@dataclass(frozen=True)
class Constraint:
    """A predicate on all the arguments of a call, with the error for its violation."""

    predicate: Callable[..., Any]
    message: str
    hint: str


@dataclass(frozen=True, kw_only=True)
class RandomSource:
    """A distribution or a stochastic process that an equation can draw from."""

    name: str
    parameters: tuple[Parameter, ...]
    summary: str
    support: Range = REAL
    # Equations in the parameters' names, where there is a closed form.
    mean: str | None = None
    variance: str | None = None
    family: str = "gaussian"  # the regression family that suits such an outcome
    constraint: Constraint | None = None

    @property
    def signature(self) -> Signature:
        """The parameter names, each with its default or None."""
        return {parameter.name: parameter.default for parameter in self.parameters}

    def check_arguments(self, call: Call, values: Sequence[Value | None]) -> None:
        """Raise a TruedagError for invalid `values`. None is an argument that is not yet known."""
        for parameter, expr, value in zip(self.parameters, call.arguments, values, strict=True):
            if value is not None:
                self._check_argument(parameter, expr, value)
        if self.constraint and all(value is not None for value in values):
            is_satisfied = self.constraint.predicate(*values)
            if not np.all(is_satisfied):
                message = (
                    f"{self.name}: {self.constraint.message}{format_violation_rate(is_satisfied)}"
                )
                raise TruedagError(message, call.span, self.constraint.hint)

    def _check_argument(self, parameter: Parameter, expr: Expr, value: Value) -> None:
        subject = f"{self.name}'s {parameter.name}"
        if parameter.is_list and not isinstance(value, tuple):
            raise TruedagError(
                f"{subject} must be a list", expr.span, f"Write [{format_expression(expr)}]."
            )
        allowed = parameter.allowed
        # A value that is not finite reaches the node, which is checked in any case.
        if allowed is None or (allowed is REAL and isinstance(value, np.ndarray)):
            return
        for item in value if parameter.is_list and isinstance(value, tuple) else (value,):
            number = require_numeric(item, expr)
            if not allowed.contains_all(number):
                violation_rate = format_violation_rate(allowed.contains_each(number))
                observed = (
                    f"is not{violation_rate}" if violation_rate else f"is {np.ravel(number)[0]:g}"
                )
                message = f"{subject} must be {allowed.text}, but {observed}"
                raise TruedagError(message, expr.span, allowed.hint)


def draw_uniform_noise(rng: Generator, out: Array) -> None:
    """Fill `out` with draws that are uniform on [0, 1)."""
    rng.random(out=out)


def draw_normal_noise(rng: Generator, out: Array) -> None:
    """Fill `out` with standard normal draws."""
    rng.standard_normal(out=out)


@dataclass(frozen=True, kw_only=True)
class Distribution(RandomSource):
    """Independent rows, drawn as `quantile(noise, *arguments)`: interventions share the noise."""

    quantile: Callable[..., Any]
    noise: Callable[[Generator, Array], object] = draw_uniform_noise  # fills the array
    # `draw(rng, shape, *arguments)`: a faster draw, for noise that no intervention shares.
    draw: Callable[..., Array] | None = None
    location: str | None = None  # the parameter that only shifts the draw


@dataclass(frozen=True, kw_only=True)
class Process(RandomSource):
    """Noise that is correlated along a series. Its arguments are constants."""

    # `generate(normals, *arguments)`: `normals(k)` gives each series k draws more than its length.
    generate: Callable[..., Array]
    # From the arguments: how many earlier values, and earlier innovations, enter each value.
    orders: Callable[..., tuple[int, int]]


ZERO, ONE = Number(0.0), Number(1.0)


def format_violation_rate(is_satisfied: Any) -> str:
    """Format the fraction of false values as " in 3.0% of rows"; "" for a single value."""
    if np.size(is_satisfied) == 1:
        return ""
    percent = 100 * (1 - float(np.mean(is_satisfied)))
    return f" in {percent:.1f}% of rows" if percent >= 0.1 else f" in {percent:.1g}% of rows"
