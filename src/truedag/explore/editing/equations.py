"""Edits to one equation or formula. Each replaces a substring, and keeps the rest as typed."""

import math
from collections.abc import Collection, Iterator
from itertools import pairwise
from typing import NamedTuple

from truedag.distributions.independent import DISTRIBUTIONS
from truedag.errors import TruedagError
from truedag.language.parser import parse_expression
from truedag.language.syntax import (
    COMPARISONS,
    Call,
    Expr,
    Infix,
    Name,
    Number,
    Prefix,
    get_children,
    quote_name,
    walk_tree,
)

NOISE = "normal(0, 1)"
# The equation of each node type, given its linear predictor.
NODE_TYPES = {
    "continuous": "{} + normal(0, 1)",
    "binary": "bernoulli(logistic({}))",
    "count": "poisson(exp({}))",
    "positive": "gamma(exp({}), 2)",
    "proportion": "beta(logistic({}), 10)",
}
MANUAL_EDIT_HINT = "Edit the equation instead."


class _Location(NamedTuple):
    """The argument of a distribution that its parents act on."""

    position: int
    inverse_link: str  # empty for the identity
    node_type: str


_LOCATIONS = {
    "bernoulli": _Location(0, "logistic", "binary"),
    "binomial": _Location(1, "logistic", ""),
    "beta": _Location(0, "logistic", "proportion"),
    "poisson": _Location(0, "exp", "count"),
    "negbin": _Location(0, "exp", "count"),
    "gamma": _Location(0, "exp", "positive"),
    "exponential": _Location(0, "exp", "positive"),
    "lognormal": _Location(0, "", "positive"),
    "ordinal": _Location(0, "", ""),
    "weibull": _Location(1, "exp", ""),
    "weibull_ph": _Location(0, "exp", ""),
    "gompertz": _Location(0, "exp", ""),
}


class Coefficient(NamedTuple):
    """A parent's multiplier: a number, or the name of a param times `value`, which is ±1."""

    value: float
    param: str | None
    term: Expr


def infer_node_type(equation: str) -> str:
    """Return the key of `NODE_TYPES` that describes `equation`, or an empty string."""
    root = parse_expression(equation)
    if isinstance(root, Call) and root.function in _LOCATIONS:
        return _LOCATIONS[root.function].node_type
    if _is_comparison(root):
        return "binary"
    terms = root.operands if _is_sum(root) and isinstance(root, Infix) else (root,)
    return "continuous" if any(_is_call(term, ["normal"]) for term in terms) else ""


def add_term(equation: str, name: str, coefficient: float) -> str:
    """Add ``coefficient * name`` to the equation's linear predictor."""
    equation = _make_link_explicit(equation)
    predictor = _find_predictor(parse_expression(equation))
    if predictor is None:
        raise TruedagError(f"{equation} has no linear predictor", hint=MANUAL_EDIT_HINT)
    terms = _split_sum(predictor)
    terms = [] if terms == [("+", "0")] else terms
    is_noise_last = bool(terms) and _contains_draw(parse_expression(terms[-1][1]))
    terms.insert(len(terms) - is_noise_last, _format_term(coefficient, name))
    return _replace_span(equation, predictor, _join_sum(terms))


def remove_references(equation: str, name: str, node_names: Collection[str], lags: bool) -> str:
    """Remove the smallest term or factor around each reference to `name`.

    Parameters
    ----------
    equation : str
        An equation, or a formula.
    name : str
        The node to remove.
    node_names : collection of str
        All nodes. A product that refers to another of these loses only the factor with `name`.
    lags : bool
        Whether to remove references inside ``lag()`` too.

    Returns
    -------
    str
    """
    while ancestry := next(_iterate_ancestries(parse_expression(equation), name, lags), None):
        equation = _remove_reference(equation, ancestry, node_names)
    return equation


def _remove_reference(equation: str, ancestry: list[Expr], node_names: Collection[str]) -> str:
    for child, parent in zip(ancestry[::-1], ancestry[-2::-1], strict=False):
        if isinstance(parent, Call) and parent.function in (*DISTRIBUTIONS, "logistic", "exp"):
            location = _LOCATIONS.get(parent.function)
            if location and location.inverse_link:
                return _replace_span(equation, child, "0.5" if _is_logit(location) else "1")
            is_first = bool(parent.arguments) and child is parent.arguments[0]
            return _replace_span(equation, child, "0" if is_first else "1")
        if not isinstance(parent, Infix):
            continue
        operands = list(zip(parent.operands, _split_operands(parent), strict=True))
        others = [(operand, part) for operand, part in operands if operand is not child]
        has_other_inputs = any(
            _contains_draw(operand) or any(_is_name(e, node_names) for e in walk_tree(operand))
            for operand, _ in others
        )
        # Within a transform such as (a - 3)^2, the constant goes with the node.
        if _is_sum(parent) and (has_other_inputs or not _is_within_transform(parent, ancestry)):
            return _replace_span(equation, parent, _join_sum([part for _, part in others]))
        if parent.operators[0] == "~" and child is parent.operands[1]:
            return _replace_span(equation, child, "1")
        if parent.operators[0] in ("*", "and") and has_other_inputs:
            (operator, first), *rest = (part for _, part in others)
            text = " ".join([f"1 / {first}" if operator == "/" else first, *map(" ".join, rest)])
            return _replace_span(equation, parent, text)
    return NOISE


def _is_within_transform(expr: Expr, ancestry: list[Expr]) -> bool:
    outer = next((a for a, b in pairwise(ancestry) if b is expr), None)
    is_link = _is_call(outer or expr, (*DISTRIBUTIONS, "logistic", "exp"))
    is_formula = isinstance(outer, Infix) and outer.operators[0] == "~"
    return outer is not None and not is_link and not is_formula


def find_coefficient(equation: str, name: str, params: Collection[str]) -> Coefficient | None:
    """Return the multiplier of `name`, if it occurs once, as a term of the linear predictor."""
    ancestries = list(_iterate_ancestries(parse_expression(equation), name, lags=False))
    if len(ancestries) != 1:
        return None
    *outer, term = ancestries[0]
    value, param = 1.0, None
    if outer and isinstance(product := outer[-1], Infix) and product.operators == ("*",):
        factor = product.operands[product.operands[0] is term]
        term = outer.pop()
        if isinstance(factor, Prefix) and factor.operator == "-":
            value, factor = -1.0, factor.operand
        if isinstance(factor, Number):
            value *= factor.value
        elif isinstance(factor, Name) and factor.name in params:
            param = factor.name
        else:
            return None
    if outer and isinstance(outer[-1], Prefix) and outer[-1].operator == "-":
        value, term = -value, outer.pop()
    for parent, child in zip(outer, [*outer[1:], term], strict=False):
        if _is_sum(parent):
            if _split_sum(parent)[_find_index(parent, child)][0] == "-":
                if child is not term:
                    return None
                value = -value
        elif not _is_location_argument(parent, child):
            return None
    return Coefficient(value, param, term)


def replace_coefficient(equation: str, term: Expr, name: str, value: float) -> str:
    """Replace `term`, as returned by `find_coefficient`, with ``value * name``."""
    for parent in filter(_is_sum, walk_tree(parse_expression(equation))):
        if term in get_children(parent):
            terms = _split_sum(parent)
            terms[get_children(parent).index(term)] = _format_term(value, name)
            return _replace_span(equation, parent, _join_sum(terms))
    return _replace_span(equation, term, _join_sum([_format_term(value, name)]))


def convert_node_type(equation: str, node_type: str) -> str:
    """Rewrite `equation` as one of `NODE_TYPES`, keeping its linear predictor."""
    root = parse_expression(_make_link_explicit(equation))
    terms = []
    for sign, text in _split_sum(predictor) if (predictor := _find_predictor(root)) else ():
        term = parse_expression(text)
        if isinstance(term, Call) and term.function in ("normal", "student_t"):
            mean = dict(term.keywords).get("mean")
            mean = mean or next(iter(term.arguments[term.function == "student_t" :]), Number(0))
            if mean != Number(0):
                terms += _split_sum(mean) if sign == "+" else [(sign, f"({_get_text(mean)})")]
        elif not _is_call(term, DISTRIBUTIONS) and term != Number(0):
            terms.append((sign, text))
    return NODE_TYPES[node_type].format(_join_sum(terms)).removeprefix("0 + ")


def rename_references(expression: str, old_name: str, new_name: str) -> str:
    """Replace each reference to `old_name`. Text that does not parse is returned unchanged."""
    try:
        root = parse_expression(expression)
    except TruedagError:
        return expression
    for reference in reversed([expr for expr in walk_tree(root) if _is_name(expr, [old_name])]):
        expression = _replace_span(expression, reference, quote_name(new_name))
    return expression


def _find_predictor(root: Expr) -> Expr | None:
    """Return the subexpression to which a parent's term can be added."""
    if isinstance(root, Call) and (location := _LOCATIONS.get(root.function)):
        argument = next(iter(root.arguments[location.position :]), None)
        if argument is None or not location.inverse_link:
            return argument
        is_product = isinstance(argument, Infix) and set(argument.operators) == {"*"}
        factors = get_children(argument) if is_product and not _is_logit(location) else [argument]
        links = (factor for factor in factors if _is_call(factor, [location.inverse_link]))
        return next((get_children(link)[0] for link in links), None)
    if _is_comparison(root):
        return get_children(root)[0]
    is_logical = isinstance(root, Infix) and root.operators[0] in ("and", "or")
    is_negation = isinstance(root, Prefix) and root.operator == "not"
    is_categorical = _is_call(root, ["categorical", "randomize", "piecewise_exponential"])
    return None if is_logical or is_negation or is_categorical else root


def _make_link_explicit(equation: str) -> str:
    """Rewrite, for example, ``bernoulli(0.5)`` as the equivalent ``bernoulli(logistic(0))``."""
    root = parse_expression(equation)
    if not isinstance(root, Call) or root.function not in _LOCATIONS or _find_predictor(root):
        return equation
    location = _LOCATIONS[root.function]
    for argument in root.arguments[location.position :][:1]:
        link, neutral_value = ("logit", 0.5) if _is_logit(location) else ("log", 1)
        predictor = "0" if argument == Number(neutral_value) else f"{link}({_get_text(argument)})"
        return _replace_span(equation, argument, f"{location.inverse_link}({predictor})")
    return equation


def _iterate_ancestries(expr: Expr, name: str, lags: bool) -> Iterator[list[Expr]]:
    """Yield the subexpressions from `expr` down to each reference to `name`."""
    if _is_name(expr, [name]):
        yield [expr]
    elif lags or not _is_call(expr, ["lag"]):
        for child in get_children(expr):
            yield from ([expr, *ancestry] for ancestry in _iterate_ancestries(child, name, lags))


def _split_operands(expr: Infix) -> list[tuple[str, str]]:
    """Return each operand's source text, with its parentheses and its preceding operator."""
    assert expr.span
    source, start, texts = expr.span.source.text, expr.span.start, []
    for operand, operator in zip(expr.operands, expr.operators, strict=False):
        assert operand.span
        end = source.index(operator, operand.span.end)
        texts.append(source[start:end].strip())
        start = end + len(operator)
    texts.append(source[start : expr.span.end].strip())
    return list(zip(("+", *expr.operators), texts, strict=True))


def _split_sum(expr: Expr) -> list[tuple[str, str]]:
    if isinstance(expr, Infix) and _is_sum(expr):
        return _split_operands(expr)
    return [("+", f"({_get_text(expr)})" if _is_comparison(expr) else _get_text(expr))]


def _join_sum(terms: list[tuple[str, str]]) -> str:
    (sign, first), *rest = terms or [("+", "0")]
    return " ".join([f"-{first}" if sign == "-" else first, *map(" ".join, rest)])


def _format_term(coefficient: float, name: str) -> tuple[str, str]:
    sign = "-" if math.copysign(1, coefficient) < 0 else "+"
    return sign, f"{abs(coefficient):.12g} * {quote_name(name)}"


def _replace_span(text: str, expr: Expr, replacement: str) -> str:
    assert expr.span
    return text[: expr.span.start] + replacement + text[expr.span.end :]


def _get_text(expr: Expr) -> str:
    assert expr.span
    return expr.span.text


def _find_index(parent: Expr, child: Expr) -> int:
    return next(index for index, other in enumerate(get_children(parent)) if other is child)


def _is_location_argument(parent: Expr, child: Expr) -> bool:
    """Return whether `child` is a distribution's location, or the argument of its inverse link."""
    if isinstance(parent, Call) and parent.function in _LOCATIONS:
        return _find_index(parent, child) == _LOCATIONS[parent.function].position
    return _is_call(parent, ["normal", "logistic", "exp"]) and _find_index(parent, child) == 0


def _is_logit(location: _Location) -> bool:
    return location.inverse_link == "logistic"


def _is_sum(expr: Expr) -> bool:
    return isinstance(expr, Infix) and expr.operators[0] in ("+", "-")


def _is_comparison(expr: Expr) -> bool:
    return isinstance(expr, Infix) and expr.operators[0] in COMPARISONS


def _is_call(expr: Expr, functions: Collection[str]) -> bool:
    return isinstance(expr, Call) and expr.function in functions


def _is_name(expr: Expr, names: Collection[str]) -> bool:
    return isinstance(expr, Name) and expr.name in names


def _contains_draw(expr: Expr) -> bool:
    return any(_is_call(child, DISTRIBUTIONS) for child in walk_tree(expr))
