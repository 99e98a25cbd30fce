"""Equation resolution: name checks, param substitution, constant folding and stream naming."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count

import numpy as np

from truedag.distributions.base import ONE, ZERO, Process, RandomSource
from truedag.distributions.independent import DISTRIBUTIONS
from truedag.distributions.processes import PROCESSES
from truedag.distributions.randomization import RANDOMIZE
from truedag.errors import ErrorCollector, Span, TruedagError, suggest_closest_name
from truedag.estimation.formula.references import VariableReference
from truedag.language.evaluate import FORMULA_ONLY, Evaluator
from truedag.language.functions import (
    FUNCTIONS,
    IFELSE,
    Signature,
    bind_arguments,
    format_signature,
)
from truedag.language.syntax import (
    Call,
    Expr,
    Index,
    Infix,
    ListOf,
    Name,
    Number,
    String,
    get_children,
    map_children,
    walk_tree,
)
from truedag.language.values import Value
from truedag.spec.error_hints import suggest_function_fix, suggest_name_fix
from truedag.spec.limits import MAX_LAG

RANDOM_SOURCES: Mapping[str, RandomSource] = {**DISTRIBUTIONS, "randomize": RANDOMIZE, **PROCESSES}
SPECIAL_FORMS: Mapping[str, Signature] = {
    "ifelse": IFELSE,
    "standardize": {"x": None},
    "center": {"x": None},
    "lag": {"x": None, "k": ONE, "initial": ZERO},
    "group_mean": {"x": None, "group": None},
}
_CALLABLE_NAMES = (*FUNCTIONS, *SPECIAL_FORMS, *RANDOM_SOURCES)
_DRAW_SIGNATURES = {name: source.signature for name, source in RANDOM_SOURCES.items()}


@dataclass(frozen=True)
class Draw(Call):
    """A distribution call with positional arguments only, and the name of its random stream."""

    stream: str = ""

    @property
    def source(self) -> RandomSource:
        """The distribution or process that is sampled."""
        return RANDOM_SOURCES[self.function]

    @cached_property
    def has_constant_arguments(self) -> bool:
        """Whether every argument is a literal."""
        return all(map(is_constant, self.arguments))


@dataclass(frozen=True)
class GroupNumber(Name):
    """A group in a numeric context, where it stands for its cluster's number, from 1."""


def match_reference(expr: Expr) -> VariableReference | None:
    """Return the reference that `expr` is (a name, ``lag`` or ``group_mean``), or None."""
    match expr:
        case Name(name):
            return VariableReference(name)
        case Call("lag", (Name(name), Number(k), _)):
            return VariableReference(name, lag=int(k))
        case Call("group_mean", (Name(name), Name(group))):
            return VariableReference(name, role="between", group=group)
    return None


def find_equation_references(expr: Expr) -> tuple[VariableReference, ...]:
    """List the distinct variable references of a resolved equation, in source order."""
    if reference := match_reference(expr):
        return (reference,)
    return tuple(
        dict.fromkeys(
            reference
            for child in get_children(expr)
            for reference in find_equation_references(child)
        )
    )


def find_draws(expr: Expr) -> Iterator[Draw]:
    """Iterate over the distribution calls of a resolved equation, in source order."""
    return (node for node in walk_tree(expr) if isinstance(node, Draw))


def find_strata(expr: Expr) -> tuple[str, ...]:
    """List the variables that are blocks of a ``randomize`` call in a resolved equation."""
    blocks = (draw.arguments[2] for draw in find_draws(expr) if draw.source is RANDOMIZE)
    return tuple(block.value for block in blocks if isinstance(block, String))


def is_constant(expr: Expr) -> bool:
    """Test whether a resolved expression, whose constants are folded, is a literal."""
    if isinstance(expr, ListOf):
        return all(map(is_constant, expr.items))
    return isinstance(expr, Number | String)


def build_literal(value: Value | list[float], span: Span | None = None) -> Expr:
    """Convert a number, string or list to a literal expression; NaN and infinity are errors."""
    if isinstance(value, tuple | list):
        return ListOf(tuple(build_literal(item, span) for item in value), span=span)
    if isinstance(value, str):
        return String(value, span=span)
    assert isinstance(value, int | float | np.ndarray)
    if not math.isfinite(value):
        raise TruedagError(
            "this is not a finite number",
            span,
            hint="Look for an overflow, a division by 0, or the log or root of a negative number.",
        )
    return Number(float(value), span=span)


@dataclass(frozen=True)
class Namespace:
    """The params, variables and groups that an equation may reference."""

    params: Mapping[str, Expr]
    variables: Collection[str] = ()
    groups: Collection[str] = ()
    nodes: Collection[str] = ()

    def resolve_expression(self, expr: Expr, stream: str | None = None) -> Expr:
        """Check names and calls, substitute params, fold constants and name the draws' streams.

        Parameters
        ----------
        expr : Expr
            A parsed equation.
        stream : str, optional
            The prefix of the stream names. If None, a draw is an error.

        Returns
        -------
        Expr
            The resolved equation, with every distribution call replaced by a `Draw`.
        """
        errors = ErrorCollector()
        for node in walk_tree(expr):
            with errors.collect_errors():
                self._check_expression(node, may_draw=stream is not None)
        errors.raise_errors()
        with np.errstate(all="ignore"):
            return self._resolve_subtree(expr, (f"{stream}/{i}" for i in count()))

    def _check_expression(self, expr: Expr, *, may_draw: bool) -> None:
        match expr:
            case Name(name) if not (name in self.variables or name in self.params or name == "pi"):
                raise TruedagError(
                    f"{name} is not a node or a param",
                    expr.span,
                    hint=suggest_name_fix(name, [*self.variables, *self.params], _CALLABLE_NAMES),
                )
            case Infix(_, (operator, *_)) if operator in FORMULA_ONLY:
                message = f"{operator} has no meaning in an equation"
                raise TruedagError(message, expr.span, FORMULA_ONLY[operator])
            case Call(function) if function in RANDOM_SOURCES and not may_draw:
                raise TruedagError(
                    "a random draw is not allowed here",
                    expr.span,
                    hint="Make it a node, and name the node here.",
                )
            case Call(function) if function not in _CALLABLE_NAMES:
                known = [*self.variables, *self.params]
                raise TruedagError(
                    f"there is no function {function}",
                    expr.span,
                    hint=suggest_function_fix(function, known, _CALLABLE_NAMES, _DRAW_SIGNATURES),
                )

    def _resolve_subtree(self, expr: Expr, streams: Iterator[str]) -> Expr:
        if isinstance(expr, Name):
            if expr.name in self.variables:
                return expr
            return replace(self.params.get(expr.name, Number(math.pi)), span=expr.span)
        if isinstance(expr, Call):
            expr = _bind_arguments(expr, streams)
        match expr:
            case Draw("randomize", (levels, proportions, Name(name) as block)) if (
                name in self.variables
            ):
                # A block only balances the arms. As a string, it adds no edge to the graph.
                expr = replace(expr, arguments=(levels, proportions, String(name, span=block.span)))
            case Draw("randomize", (_, _, String(name) as block)) if name not in self.variables:
                hint = suggest_closest_name(name, self.variables)
                raise TruedagError(f"{name} is not a node or a group", block.span, hint)
        expr = map_children(expr, lambda child: self._resolve_subtree(child, streams))
        if self.groups and not _takes_factors(expr):
            expr = map_children(expr, self._to_group_number)
        match expr:
            case Call("clip", (_, Number(low), Number(high))) if low > high:
                raise TruedagError("clip: low is above high", expr.span, "Swap the two.")
        if isinstance(expr, Draw):
            _check_draw(expr)
        elif (
            isinstance(expr, Call) and expr.function in SPECIAL_FORMS and expr.function != "ifelse"
        ):
            self._check_special_form(expr)
        elif not is_constant(expr) and all(map(is_constant, get_children(expr))):
            return build_literal(Evaluator({})(expr), expr.span)
        return expr

    def _to_group_number(self, expr: Expr) -> Expr:
        is_group = isinstance(expr, Name) and expr.name in self.groups
        return (
            GroupNumber(expr.name, span=expr.span) if isinstance(expr, Name) and is_group else expr
        )

    def _check_special_form(self, call: Call) -> None:
        def build_error(message: str, argument: Expr, hint: str = "") -> TruedagError:
            hint = hint or f"Write {format_signature(call.function, SPECIAL_FORMS[call.function])}."
            return TruedagError(message, argument.span or call.span, hint)

        operand, *rest = call.arguments
        if is_constant(operand):
            raise build_error(f"{call.function} needs a variable, not a constant", operand)
        if rest and not isinstance(operand, Name):
            raise build_error(
                f"{call.function} takes the name of a node",
                operand,
                hint="Make this a node, and name the node here.",
            )
        if call.function == "lag":
            k, initial = rest
            if not (isinstance(k, Number) and k.value in range(1, MAX_LAG + 1)):
                raise build_error(f"lag's k must be an integer from 1 to {MAX_LAG}", k)
            if not isinstance(initial, Number | String):
                raise build_error("lag's initial must be a constant", initial)
        elif rest and not (isinstance(rest[0], Name) and rest[0].name in self.groups):
            raise build_error("this is not a group", rest[0], "Declare it under [groups].")


def _takes_factors(expr: Expr) -> bool:
    """Test whether a group among the children of `expr` is a label, not a number."""
    if isinstance(expr, Infix):
        return any(isinstance(operand, String) for operand in expr.operands)
    return isinstance(expr, Index) or match_reference(expr) is not None


def _bind_arguments(call: Call, streams: Iterator[str]) -> Call:
    name = call.function
    if name in RANDOM_SOURCES:
        return Draw(
            name,
            bind_arguments(call, RANDOM_SOURCES[name].signature),
            stream=next(streams),
            span=call.span,
        )
    arguments = (
        bind_arguments(call, SPECIAL_FORMS[name])
        if name in SPECIAL_FORMS
        else FUNCTIONS[name].get_arguments(call)
    )
    return Call(name, arguments, span=call.span)


def _check_draw(draw: Draw) -> None:
    values = [Evaluator({})(expr) if is_constant(expr) else None for expr in draw.arguments]
    if isinstance(draw.source, Process):
        for expr, value in zip(draw.arguments, values, strict=True):
            if value is None or (isinstance(value, tuple) and len(value) > MAX_LAG):
                message = f"{draw.function} takes numbers or params, at most {MAX_LAG} in a list"
                raise TruedagError(message, expr.span, "For time-varying coefficients, use lag().")
    if draw.source is RANDOMIZE:
        block = values[2]
        if None in values[:2]:
            hint = "For probabilities that vary, use bernoulli() or categorical()."
            raise TruedagError("randomize takes constant levels and proportions", draw.span, hint)
        if not (isinstance(block, str) or (isinstance(block, float) and block >= 0 == block % 1)):
            message = "randomize's block must be a block size, or the name of a group or a node"
            raise TruedagError(message, draw.arguments[2].span, "Write block=4 or block=site.")
    draw.source.check_arguments(draw, values)
