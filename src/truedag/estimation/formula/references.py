"""The functions that only formulas have, and the variables that an expression references."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

from truedag.errors import Span, TruedagError, suggest_closest_name
from truedag.language.evaluate import FORMULA_ONLY
from truedag.language.functions import FUNCTIONS, IFELSE, Signature, bind_arguments
from truedag.language.syntax import (
    Call,
    Expr,
    Infix,
    Name,
    Number,
    String,
    format_expression,
    get_children,
)

MAX_LAG = 10_000

type Role = Literal["plain", "factor", "smooth", "within", "between", "offset", "group", "onset"]

_UNARY_SIGNATURE: Signature = {"x": None}
_GROUPED_SIGNATURE: Signature = {"x": None, "group": None}
# These give one column, and are allowed in any expression.
ROW_FUNCTIONS: Mapping[str, Signature] = {
    "I": _UNARY_SIGNATURE,
    "standardize": _UNARY_SIGNATURE,
    "center": _UNARY_SIGNATURE,
    "lag": {"x": None, "k": Number(1)},
    "within": _GROUPED_SIGNATURE,
    "between": _GROUPED_SIGNATURE,
    "ifelse": IFELSE,
    "after": {"time": None},
}
# These make a whole term, so nothing can be applied to them.
TERM_FUNCTIONS: Mapping[str, Signature] = {
    "C": {"x": None, "ref": String("")},
    "strata": _UNARY_SIGNATURE,
    "offset": _UNARY_SIGNATURE,
    "poly": {"x": None, "degree": None, "raw": Number(0)},
    "s": {"x": None, "k": Number(10), "bs": String("ps"), "period": Number(0)},
}
_ROLES: Mapping[str, Role] = {"C": "factor", "strata": "factor", "s": "smooth", "offset": "offset"}
_RESPONSE_EXAMPLES = {"cbind": "cbind(hits, misses)", "Surv": "Surv(time, event)"}
_FUNCTION_REPLACEMENTS = {
    "factor": "C", "as.factor": "C", "scale": "standardize", "group_mean": "between", "ln": "log",
    "bs": "s", "ns": "s", "cr": "s", "te": "s", "relevel": "C",
}  # fmt: skip


@dataclass(frozen=True)
class VariableReference:
    """One use of a variable in a formula or an equation.

    Attributes
    ----------
    name : str
    lag : int
    role : str
        How it enters the model. With "group", the column is needed but not adjusted for.
        With "onset", it is the time in after(), and a missing value means never.
    group : str or None
        The grouping column of within(), between() or group_mean().
    span : Span or None
    """

    name: str
    lag: int = 0
    role: Role = "plain"
    group: str | None = None
    span: Span | None = field(default=None, compare=False, repr=False)

    @property
    def is_same_row(self) -> bool:
        """Whether the reference has neither a lag nor a grouping column."""
        return not self.lag and self.group is None

    @property
    def variable(self) -> VariableReference:
        """The variable that is referenced, with `role` reduced to "plain" or "between"."""
        if self.role == "between":
            return VariableReference(self.name, 0, "between", self.group, self.span)
        return VariableReference(self.name, self.lag, span=self.span)


def find_references(expr: Expr) -> tuple[VariableReference, ...]:
    """Return the distinct references in `expr`, in order. `pi` counts, as data may define it."""
    return tuple(dict.fromkeys(_iterate_references(expr, 0, "plain", None)))


def _iterate_references(
    expr: Expr, lag: int, role: Role, group: str | None
) -> Iterator[VariableReference]:
    match expr:
        case Name(name):
            yield VariableReference(name, lag, role, group, expr.span)
        case Call("lag"):
            inner, lag_count = parse_lag_arguments(expr)
            yield from _iterate_references(inner, lag + lag_count, role, group)
        case Call("within" | "between"):
            inner, column = parse_group_arguments(expr)
            role = "within" if expr.function == "within" else "between"
            yield from _iterate_references(inner, lag, role, column.name)
            yield VariableReference(column.name, 0, "group", None, column.span)
        case Call("after"):
            time = parse_onset_argument(expr)
            yield VariableReference(time.name, lag, "onset", None, time.span)
        case Call(function) if function in TERM_FUNCTIONS:
            inner = bind_arguments(expr, TERM_FUNCTIONS[function])[0]
            yield from _iterate_references(inner, lag, _ROLES.get(function, role), group)
        case _:
            for child in get_children(expr):
                yield from _iterate_references(child, lag, role, group)


def parse_lag_arguments(call: Call) -> tuple[Expr, int]:
    """Return the operand and the number of steps of lag()."""
    inner, lag_count = bind_arguments(call, ROW_FUNCTIONS["lag"])
    return inner, parse_integer(lag_count, "the lag", 0, MAX_LAG)


def parse_group_arguments(call: Call) -> tuple[Expr, Name]:
    """Return the operand and the grouping column of within() or between()."""
    inner, group = bind_arguments(call, _GROUPED_SIGNATURE)
    if not isinstance(group, Name):
        hint = f"Write {call.function}(x, school)."
        raise TruedagError("the group must be a column's name", group.span, hint)
    return inner, group


def parse_onset_argument(call: Call) -> Name:
    """Return the column of onset times in after()."""
    (time,) = bind_arguments(call, ROW_FUNCTIONS["after"])
    if not isinstance(time, Name):
        hint = "Write after(treated_time)."
        raise TruedagError("the time in after() must be a column's name", time.span, hint)
    return time


def parse_integer(expr: Expr, description: str, low: int, high: int) -> int:
    """Return the integer literal `expr`, or raise unless it is from `low` to `high`."""
    if isinstance(expr, Number) and expr.value % 1 == 0 and low <= expr.value <= high:
        return int(expr.value)
    raise TruedagError(
        f"{description} must be an integer from {low} to {high:,}, not {format_expression(expr)}",
        expr.span,
        "Write the number itself.",
    )


def check_expression(expr: Expr) -> None:
    """Raise TruedagError unless `expr` can be evaluated to one column."""
    if isinstance(expr, Infix) and (operator := expr.operators[0]) in FORMULA_ONLY:
        raise TruedagError(f"{operator} has no meaning here", expr.span, FORMULA_ONLY[operator])
    if isinstance(expr, Call):
        _check_call(expr)
    for child in get_children(expr):
        check_expression(child)


def _check_call(call: Call) -> None:
    name = call.function
    if name == "lag":
        parse_lag_arguments(call)
    elif name in ("within", "between"):
        parse_group_arguments(call)
    elif name in ROW_FUNCTIONS:
        bind_arguments(call, ROW_FUNCTIONS[name])
    elif name in FUNCTIONS:
        FUNCTIONS[name].get_arguments(call)
    elif name in TERM_FUNCTIONS:
        hint = "Make it a term of its own, on the right of the ~."
        raise TruedagError(f"{name}() is not allowed here", call.span, hint)
    elif name in _RESPONSE_EXAMPLES:
        hint = f"It is a response: {_RESPONSE_EXAMPLES[name]} ~ x."
        raise TruedagError(f"{name}() is not allowed here", call.span, hint)
    else:
        hint = suggest_closest_name(name, [*FUNCTIONS, *ROW_FUNCTIONS, *TERM_FUNCTIONS])
        if name in _FUNCTION_REPLACEMENTS:
            hint = f"Write {_FUNCTION_REPLACEMENTS[name]}() instead."
        raise TruedagError(f"a formula has no function {name}", call.span, hint)
