"""R's model formulas: from a syntax tree to a list of terms."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from truedag.errors import TruedagError
from truedag.estimation.formula.references import (
    VariableReference,
    check_expression,
    find_references,
    parse_integer,
)
from truedag.estimation.formula.terms import (
    RandomTerm,
    Smooth,
    Term,
    check_term_part,
    is_call,
    parse_smooth,
)
from truedag.language.functions import bind_arguments
from truedag.language.parser import parse_expression
from truedag.language.syntax import (
    Call,
    Expr,
    Infix,
    Name,
    Number,
    Prefix,
    format_expression,
    get_children,
    substitute_names,
)

MAX_TERMS = 2_000
MAX_SMOOTHS = 20

# Each term's parts in the order written, keyed by their set, since a:b is b:a.
type _Terms = dict[frozenset[Expr], tuple[Expr, ...]]


_QUOTED_PATTERN = re.compile(r"""`[^`]*`|"[^"]*"|'[^']*'""")


class SurvivalResponse(NamedTuple):
    """The arguments of Surv(): a row is at risk on (start, stop], and `event` is its status."""

    start: Expr | None
    stop: Expr
    event: Expr


@dataclass(frozen=True)
class Formula:
    """A parsed model formula.

    Attributes
    ----------
    text : str
    response : Expr
    intercept : bool
    terms : tuple of Term
        Main effects first, as R orders them.
    smooths : tuple of Smooth
    offsets : tuple of Call
    random : tuple of RandomTerm
    strata : tuple of Expr
        The arguments of strata().
    zero : Formula or None
        The terms after a top-level `|`, which model the probability of a structural zero.
    """

    text: str
    response: Expr
    intercept: bool = True
    terms: tuple[Term, ...] = ()
    smooths: tuple[Smooth, ...] = ()
    offsets: tuple[Call, ...] = ()
    random: tuple[RandomTerm, ...] = ()
    strata: tuple[Expr, ...] = ()
    zero: Formula | None = None

    @cached_property
    def references(self) -> tuple[VariableReference, ...]:
        """The variables of the right-hand side."""
        references = [reference for term in self.terms for reference in term.references]
        references += [reference for smooth in self.smooths for reference in smooth.references]
        references += [
            reference for offset in self.offsets for reference in find_references(offset)
        ]
        for stratum in self.strata:
            references += [replace(item, role="factor") for item in find_references(stratum)]
        references += self.zero.references if self.zero else ()
        fixed = set(references)
        for random in self.random:
            slopes = (
                reference
                for slope in random.slopes
                for reference in slope.references
                if reference not in fixed
            )
            references += [replace(reference, role="group", group=None) for reference in slopes]
            references += [
                VariableReference(name.name, role="group", span=name.span)
                for name in random.columns
            ]
        return tuple(dict.fromkeys(references))

    @property
    def fixed_part(self) -> Formula:
        """The formula without its random terms."""
        return replace(self, random=())

    @cached_property
    def response_references(self) -> tuple[VariableReference, ...]:
        """The variables of the left-hand side."""
        return find_references(self.response)

    @cached_property
    def binomial_counts(self) -> tuple[Expr, ...] | None:
        """The successes and failures of a cbind() response, or None."""
        if isinstance(self.response, Call) and self.response.function == "cbind":
            return bind_arguments(self.response, {"hits": None, "misses": None})
        return None

    @cached_property
    def survival(self) -> SurvivalResponse | None:
        """The parts of a Surv() response, or None."""
        call = self.response
        if not (isinstance(call, Call) and call.function == "Surv"):
            return None
        if len(call.arguments) + len(call.keywords) < 3:
            return SurvivalResponse(None, *bind_arguments(call, {"time": None, "event": Number(1)}))
        return SurvivalResponse(*bind_arguments(call, {"time": None, "time2": None, "event": None}))

    @cached_property
    def onset(self) -> str | None:
        """The column of onset times in after(), or None."""
        return next((item.name for item in self.references if item.role == "onset"), None)


def parse_formula(
    text: str, location: str = "", constants: Mapping[str, Expr] | None = None
) -> Formula:
    """Parse an R-style model formula.

    Parameters
    ----------
    text : str
    location : str
        The prefix of any error about the formula, now or when it is fitted.
    constants : mapping of str to Expr, optional
        Values to substitute for names.

    Returns
    -------
    Formula
    """
    tree = substitute_names(parse_expression(text, location), constants or {})
    if not isinstance(tree, Infix) or tree.operators != ("~",):
        raise TruedagError("a formula has one ~", tree.span, "Write outcome ~ exposure + others.")
    response, right = tree.operands
    sides = get_children(right) if _has_top_level_bar(text) else (right,)
    if len(sides) > 2:
        hint = "Write y ~ count terms | zero terms, and random effects in brackets: (1 | school)."
        raise TruedagError("a formula has at most one | outside brackets", right.span, hint)
    formula, *zero = (_build_formula(text, response, side) for side in sides)
    formula = replace(formula, zero=zero[0]) if zero else formula
    for expr in filter(None, formula.binomial_counts or formula.survival or (response,)):
        check_expression(expr)
    onsets = [item for item in formula.references if item.role == "onset"]
    if len(onsets) > 1 or (onsets and onsets[0].lag):
        hint = "Keep one after() term, without a lag."
        raise TruedagError("a formula takes one onset time", onsets[-1].span, hint)
    if not formula.response_references:
        raise TruedagError("the response contains no variable", response.span, "Name the outcome.")
    for term in formula.terms:
        if response in term.parts:
            span = term.parts[term.parts.index(response)].span
            hint = f"Remove it, or use its past: lag({format_expression(response)})."
            raise TruedagError("the response cannot also be a predictor", span, hint)
    return formula


def _has_top_level_bar(text: str) -> bool:
    prefixes = _QUOTED_PATTERN.sub("", text).split("|")[:-1]
    return 0 in accumulate(prefix.count("(") - prefix.count(")") for prefix in prefixes)


def _build_formula(text: str, response: Expr, side: Expr) -> Formula:
    collector = _TermCollector()
    collector.add_expression(side)
    return collector.build_formula(text, response)


@dataclass
class _TermCollector:
    """A sum of terms, read from left to right."""

    intercept: bool = True
    terms: _Terms = field(default_factory=dict)
    random: list[RandomTerm] = field(default_factory=list)

    def add_expression(self, expr: Expr) -> None:
        for is_added, item in _iterate_signed_items(expr):
            if isinstance(item, Number) and item.value in (0, 1):
                self.intercept = is_added == bool(item.value)
            elif is_added and _has_operator(item, "+", "-"):
                self.add_expression(item)
            elif is_added and isinstance(item, Infix) and _has_operator(item, "|"):
                self.random += _parse_random_terms(item)
            else:
                _update_terms(self.terms, is_added, item)

    def sort_terms(self) -> list[tuple[Expr, ...]]:
        return sorted(self.terms.values(), key=len)

    def build_formula(self, text: str, response: Expr) -> Formula:
        terms: list[Term] = []
        smooths: dict[Expr, Smooth] = {}
        offsets: list[Call] = []
        strata: list[Expr] = []
        for parts in self.sort_terms():
            special = _find_special_call(parts)
            if special is None:
                terms.append(Term(parts))
            elif len(parts) > 1:
                message = f"{special.function}() cannot be part of an interaction"
                raise TruedagError(message, special.span, "Add it with +; poly() can interact.")
            elif special.function == "offset":
                offsets.append(special)
            elif special.function == "strata":
                strata += get_children(special)
            else:
                smooth = parse_smooth(special)
                if smooth.argument in smooths or len(smooths) == MAX_SMOOTHS:
                    message = f"a formula takes one smooth a variable, and {MAX_SMOOTHS} in all"
                    raise TruedagError(message, special.span, "Remove this one.")
                smooths[smooth.argument] = smooth
        if not (self.intercept or terms or smooths):
            raise TruedagError("the formula has nothing to fit", response.span, "Add a term, or 1.")
        return Formula(
            text, response, self.intercept, (*terms,), (*smooths.values(),), (*offsets,),
            (*dict.fromkeys(self.random),), (*strata,),
        )  # fmt: skip


def _find_special_call(parts: Iterable[Expr]) -> Call | None:
    calls = (part for part in parts if isinstance(part, Call))
    return next((call for call in calls if call.function in ("s", "offset", "strata")), None)


def _has_operator(expr: Expr, *operators: str) -> bool:
    return isinstance(expr, Infix) and expr.operators[0] in operators


def _iterate_signed_items(expr: Expr) -> Iterator[tuple[bool, Expr]]:
    """The items of a sum, each with whether it is added rather than removed."""
    items = [("+", expr)]
    if isinstance(expr, Infix) and _has_operator(expr, "+", "-"):
        items = list(zip(("+", *expr.operators), expr.operands, strict=True))
    for sign, item in items:
        is_added = sign == "+"
        while isinstance(item, Prefix) and item.operator != "not":
            is_added, item = is_added == (item.operator == "+"), item.operand
        yield is_added, item


def _update_terms(terms: _Terms, is_added: bool, item: Expr) -> None:
    if is_added:
        _extend_terms(terms, _expand_terms(item).values(), item)
    else:
        for key in _expand_terms(item):
            terms.pop(key, None)


def _extend_terms(terms: _Terms, new_terms: Iterable[tuple[Expr, ...]], expr: Expr) -> _Terms:
    for parts in new_terms:
        terms.setdefault(frozenset(parts), tuple(dict.fromkeys(parts)))
    _check_term_count(len(terms), expr)
    return terms


def _check_term_count(count: int, expr: Expr) -> None:
    if count > MAX_TERMS:
        message = f"this expands beyond the limit of {MAX_TERMS:,} terms"
        raise TruedagError(message, expr.span, "Write out only the interactions that you need.")


def _expand_terms(expr: Expr) -> _Terms:
    terms: _Terms = {}
    if isinstance(expr, Name | Call):
        # strata(a, b) stratifies by every combination.
        is_strata = is_call(expr, "strata") and len(get_children(expr)) > 1
        for part in get_children(expr) if is_strata else (expr,):
            check_term_part(Call("strata", (part,)) if is_strata else part)
        return {frozenset([expr]): (expr,)}
    if _has_operator(expr, "+", "-"):
        for is_added, item in _iterate_signed_items(expr):
            _update_terms(terms, is_added, item)
        return terms
    if isinstance(expr, Infix) and _has_operator(expr, "^"):
        return _expand_power(expr)
    if isinstance(expr, Infix) and set(expr.operators) <= {"*", ":", "/"}:
        terms = _expand_terms(expr.operands[0])
        for operator, operand in zip(expr.operators, expr.operands[1:], strict=True):
            terms = _combine_terms(terms, operator, _expand_terms(operand), expr)
        return terms
    hint = "To calculate with a variable, wrap the calculation in I(): I(2 * x), I(x > 0)."
    if _has_operator(expr, "|"):
        hint = "Add a random effect on its own: y ~ x + (1 | school)."
    raise TruedagError(f"{format_expression(expr)} is not a term", expr.span, hint)


def _combine_terms(left: _Terms, operator: str, right: _Terms, expr: Expr) -> _Terms:
    if len(left) == 1 and left == right:
        raise _make_power_error(
            ":".join(map(format_expression, *left.values(), strict=True)), "2", expr
        )
    outer = list(left.values())
    if operator == "/":
        outer = [tuple(part for parts in outer for part in parts)]
    # Checked before expanding, with a margin, as many products may coincide.
    _check_term_count(len(outer) * len(right) // 10, expr)
    main_terms = {"*": [*left.values(), *right.values()], "/": [*left.values()], ":": []}[operator]
    return _extend_terms({}, [*main_terms, *(a + b for a in outer for b in right.values())], expr)


def _expand_power(expr: Infix) -> _Terms:
    base, exponent = expr.operands[:2]
    terms = crossed = _expand_terms(base)
    if len(terms) < 2:
        raise _make_power_error(format_expression(base), format_expression(exponent), expr)
    for _ in range(min(parse_integer(exponent, "the order", 1, MAX_TERMS), len(terms)) - 1):
        crossed = _combine_terms(crossed, "*", terms, expr)
    return crossed


def _make_power_error(base: str, exponent: str, expr: Expr) -> TruedagError:
    message = f"in a formula this would cross {base} with itself, which is just {base}"
    return TruedagError(message, expr.span, f"For the power, write I({base}^{exponent}).")


def _parse_random_terms(expr: Infix) -> list[RandomTerm]:
    hint = "Write (1 | school) or (1 + x | school)."
    span = expr.span
    left, group, *extra = expr.operands
    nested = isinstance(group, Infix) and set(group.operators) in ({"/"}, {":"})
    operands = get_children(group) if nested else (group,)
    columns = [name for name in operands if isinstance(name, Name)]
    if extra or len(set(columns)) < len(operands):
        hint += " For nested groups, write (1 | district/school)."
        raise TruedagError("one grouping column must follow the |", group.span, hint)
    collector = _TermCollector()
    collector.add_expression(left)
    parts = [part for parts in collector.sort_terms() for part in parts]
    is_unsupported = _find_special_call(parts) or any(is_call(part, "poly") for part in parts)
    if collector.random or is_unsupported or not (collector.intercept or parts):
        raise TruedagError("only the intercept and plain slopes can vary by group", span, hint)
    slopes, first = (
        tuple(map(Term, collector.sort_terms())),
        0 if _has_operator(group, "/") else len(columns) - 1,
    )
    return [
        RandomTerm(columns[depth], collector.intercept, slopes, tuple(columns[:depth]))
        for depth in range(first, len(columns))
    ]
