"""The kinds of term in a formula, with their arguments checked."""

from dataclasses import dataclass
from functools import cached_property

from truedag.errors import TruedagError, suggest_closest_name
from truedag.estimation.formula.references import (
    TERM_FUNCTIONS,
    VariableReference,
    check_expression,
    find_references,
    parse_integer,
)
from truedag.language.functions import bind_arguments
from truedag.language.syntax import Call, Expr, Name, Number, Prefix, String, format_expression

MAX_DEGREE = 20
MAX_BASIS_SIZE = 200

# mgcv's other bases differ little from P-splines once penalized, so they are read as those.
_IS_CYCLIC_BY_BASIS = {"ps": False, "tp": False, "cr": False, "cc": True, "cp": True}
_BOOLEAN_LITERALS = {
    "TRUE": True,
    "True": True,
    "true": True,
    "FALSE": False,
    "False": False,
    "false": False,
}


def format_label(expr: Expr) -> str:
    """Format `expr` as it appears in the names of coefficients."""
    return expr.name if isinstance(expr, Name) else format_expression(expr)


@dataclass(frozen=True)
class Term:
    """A product of variables or of functions of them: `x`, `log(age)`, `x:C(site)`."""

    parts: tuple[Expr, ...]

    @cached_property
    def name(self) -> str:
        """The term as it appears in the names of coefficients."""
        return ":".join(map(format_label, self.parts))

    @cached_property
    def quoted_name(self) -> str:
        """The name with backquotes, which makes it unique."""
        return ":".join(map(format_expression, self.parts))

    @cached_property
    def references(self) -> tuple[VariableReference, ...]:
        """The variables of every part."""
        return tuple(reference for part in self.parts for reference in find_references(part))


@dataclass(frozen=True)
class Smooth:
    """`s(x, k=10)`: a penalized spline of `size` basis functions."""

    call: Call
    argument: Expr
    size: int
    cyclic: bool
    period: float | None

    @cached_property
    def name(self) -> str:
        """The smooth without its options, as in `s(x)`."""
        return f"s({format_expression(self.argument)})"

    @cached_property
    def references(self) -> tuple[VariableReference, ...]:
        """The variables of the argument."""
        return find_references(self.call)


@dataclass(frozen=True)
class RandomTerm:
    """`(1 + x | school)`: coefficients that vary by group, and may be correlated."""

    group: Name
    intercept: bool
    slopes: tuple[Term, ...]
    # In `(1 | district:school)`, what the groups are also split by.
    outer_groups: tuple[Name, ...] = ()

    @property
    def columns(self) -> tuple[Name, ...]:
        """The columns whose combinations define the groups."""
        return (*self.outer_groups, self.group)

    @property
    def name(self) -> str:
        """The grouping factor, as in `district:school`."""
        return ":".join(column.name for column in self.columns)


def parse_smooth(call: Call) -> Smooth:
    """Validate the arguments of s(), and return the smooth."""
    if len(call.arguments) > 1:
        hint = "Name the other arguments, as in s(x, k=20), or add one smooth a variable."
        raise TruedagError("s() smooths one variable", call.span, hint)
    argument, size, basis, period = bind_arguments(call, TERM_FUNCTIONS["s"])
    if not isinstance(basis, String) or basis.value not in _IS_CYCLIC_BY_BASIS:
        hint = 'Write bs="cc" for a cyclic smooth, or leave bs out.'
        if isinstance(basis, String):
            hint = f"{suggest_closest_name(basis.value, _IS_CYCLIC_BY_BASIS)} {hint}"
        raise TruedagError(f"there is no basis {format_expression(basis)}", basis.span, hint)
    cyclic, length = _IS_CYCLIC_BY_BASIS[basis.value], None
    if "period" in dict(call.keywords):
        if not (cyclic and isinstance(period, Number) and period.value > 0):
            message = "a period is a positive number, for a cyclic smooth"
            raise TruedagError(message, period.span, 'Write s(month, bs="cc", period=12).')
        length = period.value
    return Smooth(call, argument, parse_integer(size, "k", 4, MAX_BASIS_SIZE), cyclic, length)


def parse_poly_arguments(call: Call) -> tuple[Expr, int, bool]:
    """Return the operand and degree of poly(), and whether its powers are raw."""
    argument, degree, raw = bind_arguments(call, TERM_FUNCTIONS["poly"])
    if isinstance(raw, Name) and raw.name in _BOOLEAN_LITERALS:
        is_raw = _BOOLEAN_LITERALS[raw.name]
    elif isinstance(raw, Number):
        is_raw = bool(raw.value)
    else:
        raise TruedagError("raw is TRUE or FALSE", raw.span, "Write poly(x, 2, raw=TRUE).")
    return argument, parse_integer(degree, "the degree", 1, MAX_DEGREE), is_raw


def parse_reference_level(part: Expr) -> str | None:
    """Return the label of the `ref` level if `part` is a call of C() that gives one."""
    if not (isinstance(part, Call) and part.function == "C"):
        return None
    match level := bind_arguments(part, TERM_FUNCTIONS["C"])[1]:
        case String(label):
            return label or None
        case Number(value):
            return format_level(value)
        case Prefix("-", Number(value)):
            return format_level(-value)
    hint = 'Write C(soil, ref="clay") or C(site, ref=2).'
    raise TruedagError("ref must be a level, as a quoted string or a number", level.span, hint)


def format_level(value: float) -> str:
    """Format a number as the label of a factor level."""
    return repr(value + 0.0).removesuffix(".0")


def check_term_part(expr: Expr) -> None:
    """Raise TruedagError unless `expr` can be one part of a term."""
    inner = expr
    if isinstance(expr, Call) and expr.function in TERM_FUNCTIONS:
        if expr.function == "s":
            parse_smooth(expr)
        elif expr.function == "poly":
            parse_poly_arguments(expr)
        elif expr.function == "C":
            parse_reference_level(expr)
        inner = bind_arguments(expr, TERM_FUNCTIONS[expr.function])[0]
    check_expression(inner)
    if not find_references(expr) and not is_call(expr, "offset"):
        raise TruedagError(
            f"{format_expression(expr)} contains no variable", expr.span, "Remove it."
        )


def is_call(expr: Expr, function: str) -> bool:
    """Return whether `expr` is a call of `function`."""
    return isinstance(expr, Call) and expr.function == function
