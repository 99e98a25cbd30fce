"""Syntax trees. Each node keeps its span, so that a later error can underline its cause."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from truedag.errors import INVISIBLE_CHARACTERS, Span

# From the loosest to the tightest. "not" and "sign" are the prefix operators.
PRECEDENCE = {
    "~": 1, "|": 2, "or": 3, "and": 4, "not": 5,
    "==": 6, "!=": 6, "<": 6, "<=": 6, ">": 6, ">=": 6,
    "+": 7, "-": 7, "*": 8, "/": 8, "%": 8, ":": 9, "sign": 10, "^": 11,
}  # fmt: skip
COMPARISONS = frozenset({"==", "!=", "<", "<=", ">", ">="})
KEYWORDS = frozenset({"and", "or", "not"})
# Pasted from a word processor, these would otherwise pass for letters.
LOOKALIKES = {
    "−": "-", "–": "-", "—": "-", "×": "*", "·": "*", "÷": "/", "≤": "<=", "≥": ">=", "≠": "!=",
    "“": '"', "”": '"', "‘": "'", "’": "'", "∼": "~", "⋅": "*", "∗": "*", "√": "sqrt()",
}  # fmt: skip
_LETTER = rf"[A-Za-z_]|[^\x00-\x9f\s{INVISIBLE_CHARACTERS}{''.join(LOOKALIKES)}]"
NAME = re.compile(rf"(?:{_LETTER})(?:{_LETTER}|[0-9.])*")


@dataclass(frozen=True)
class _Node:
    span: Span | None = field(default=None, compare=False, repr=False, kw_only=True)


@dataclass(frozen=True)
class Number(_Node):
    """A numeric literal."""

    value: float


@dataclass(frozen=True)
class Pi(Number):
    """The constant pi, which is written as a name but is not a variable."""

    value: float = 3.141592653589793


@dataclass(frozen=True)
class String(_Node):
    """A quoted level."""

    value: str


@dataclass(frozen=True)
class Name(_Node):
    """A reference to a variable or a param."""

    name: str


@dataclass(frozen=True)
class ListOf(_Node):
    """A list literal."""

    items: tuple[Expr, ...]


@dataclass(frozen=True)
class Prefix(_Node):
    """A unary operator and its operand."""

    operator: str  # "-", "+" or "not"
    operand: Expr


@dataclass(frozen=True)
class Infix(_Node):
    """A run of operators of one precedence, kept flat so that a long sum is not a deep tree."""

    operands: tuple[Expr, ...]
    operators: tuple[str, ...]


@dataclass(frozen=True)
class Call(_Node):
    """A function call, with positional and keyword arguments."""

    function: str
    arguments: tuple[Expr, ...]
    keywords: tuple[tuple[str, Expr], ...] = ()


@dataclass(frozen=True)
class Index(_Node):
    """The subscript `values[position]`."""

    values: Expr
    position: Expr


type Expr = Number | String | Name | ListOf | Prefix | Infix | Call | Index


def get_children(expr: Expr) -> tuple[Expr, ...]:
    """Return the direct subexpressions of `expr`, from left to right."""
    match expr:
        case Infix():
            return expr.operands
        case Call():
            return expr.arguments + tuple(value for _, value in expr.keywords)
        case Prefix():
            return (expr.operand,)
        case ListOf():
            return expr.items
        case Index():
            return (expr.values, expr.position)
    return ()


def map_children(expr: Expr, transform: Callable[[Expr], Expr]) -> Expr:
    """Return a copy of `expr` with `transform` applied to each child."""
    match expr:
        case Infix():
            return Infix(tuple(map(transform, expr.operands)), expr.operators, span=expr.span)
        case Call():
            arguments = tuple(map(transform, expr.arguments))
            keywords = tuple((key, transform(value)) for key, value in expr.keywords)
            return replace(expr, arguments=arguments, keywords=keywords)
        case Prefix():
            return replace(expr, operand=transform(expr.operand))
        case ListOf():
            return replace(expr, items=tuple(map(transform, expr.items)))
        case Index():
            return replace(expr, values=transform(expr.values), position=transform(expr.position))
    return expr


def walk_tree(expr: Expr) -> Iterator[Expr]:
    """Yield every node of `expr` in preorder."""
    stack = [expr]
    while stack:
        node = stack.pop()
        yield node
        stack.extend(reversed(get_children(node)))


def collect_names(expr: Expr) -> tuple[str, ...]:
    """Return the distinct variable names in `expr`, in order of appearance."""
    return tuple(dict.fromkeys(node.name for node in walk_tree(expr) if isinstance(node, Name)))


def substitute_names(expr: Expr, values: Mapping[str, Expr]) -> Expr:
    """Replace each name that is in `values` by its expression."""
    if isinstance(expr, Name):
        return replace(values[expr.name], span=expr.span) if expr.name in values else expr
    return map_children(expr, lambda child: substitute_names(child, values))


def quote_name(name: str) -> str:
    """Return `name`, in backquotes if it is not a valid identifier of the language."""
    return name if NAME.fullmatch(name) and name not in KEYWORDS else f"`{name}`"


def format_expression(expr: Expr, outer_precedence: int = 0) -> str:
    """Return text that parses to `expr`, in parentheses if `outer_precedence` requires them."""
    match expr:
        case Pi():
            return "pi"
        case Number(value):
            text, precedence = repr(float(value)).removesuffix(".0"), PRECEDENCE["sign"]
            if value >= 0:
                return text
        case String(value):
            return f"'{value}'" if '"' in value else f'"{value}"'
        case Name(name):
            return quote_name(name)
        case ListOf(items):
            return f"[{', '.join(map(format_expression, items))}]"
        case Index(values, index):
            return f"{format_expression(values, PRECEDENCE['^'])}[{format_expression(index)}]"
        case Call(function, arguments, keywords):
            parts = [
                *map(format_expression, arguments),
                *(f"{k}={format_expression(v)}" for k, v in keywords),
            ]
            return f"{function}({', '.join(parts)})"
        case Prefix(operator, operand):
            precedence = PRECEDENCE["not" if operator == "not" else "sign"]
            text = ("not " if operator == "not" else operator) + format_expression(
                operand, precedence
            )
        case Infix(operands, operators):
            precedence = PRECEDENCE[operators[0]]
            text = format_expression(operands[0], precedence) + "".join(
                (operator if operator in "^:" else f" {operator} ")
                + format_expression(operand, precedence)
                for operator, operand in zip(operators, operands[1:], strict=True)
            )
    return f"({text})" if precedence <= outer_precedence else text
