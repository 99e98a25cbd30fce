"""The regression terms that a node's conditional mean needs, derived from the equations.

The mean of the node's equation is expanded into products of the available variables. A variable
that is not available is replaced by the mean of its own equation, and a nonlinear function of one
by a polynomial. The result only proposes terms: the repair stage simulates whether they suffice.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from itertools import combinations

from truedag.estimation.formula.references import VariableReference
from truedag.language.functions import FUNCTIONS
from truedag.language.syntax import (
    PRECEDENCE,
    Call,
    Expr,
    Infix,
    Name,
    Number,
    Pi,
    Prefix,
    format_expression,
    get_children,
    map_children,
    walk_tree,
)
from truedag.simulation.sampler import Sampler
from truedag.spec.algebra import build_mean_expression, prune_zero_terms
from truedag.spec.equations import Draw, find_draws, find_equation_references, match_reference

type _Monomial = tuple[Expr, ...]
type _Polynomial = list[_Monomial]

_MAX_PRODUCTS = 60
_MAX_DEPTH = 12
_LINKS_BY_INVERSE = {"logistic": "logit", "exp": "log"}


@dataclass(frozen=True)
class MeanModel:
    """The terms of a regression for one node.

    Attributes
    ----------
    terms
        As formula text, each after its marginal terms.
    is_exact
        Whether a regression on these terms is known to contain the node's conditional mean.
    """

    terms: tuple[str, ...]
    is_exact: bool


def find_true_link(sampler: Sampler, name: str) -> str:
    """Return the link under which the equation of the node `name` has a linear predictor."""
    return _split_link(_get_mean_expression(sampler, name))[0]


def derive_mean_model(
    sampler: Sampler,
    name: str,
    link: str,
    available: Collection[VariableReference],
    degree: int = 3,
    *,
    copies_indices: bool = False,
) -> MeanModel:
    """Derive the terms for a regression of the node `name` on the `available` variables.

    Parameters
    ----------
    sampler, name, available
        The model, the response, and the variables that the terms may reference.
    link
        The regression's link function.
    degree
        Of the polynomial that approximates a function which no term can express.
    copies_indices
        Whether a term may copy a weighted sum from the equation, as in ``tanh(0.3 * x + z)``.
        An analyst would not know those weights, so no remedy does.
    """
    mean = _get_mean_expression(sampler, name)
    true_link, predictor = _split_link(mean)
    # A mean passes through an identity link, unless the other variables reveal more of the node.
    is_collapsible = link == "identity" and not sampler.spec.drops_rows and not sampler.missing
    informative_nodes = (
        sampler.find_ancestors([item.name for item in available])
        if is_collapsible
        else sampler.spec.nodes
    )
    expander = _Expander(
        sampler, available, degree, copies_indices, informative_nodes, is_exact=true_link == link
    )
    monomials = expander.expand_expression(predictor if true_link == link else mean)
    terms: dict[str, None] = {}
    for monomial in sorted(monomials, key=len):
        parts = [_format_part(factor, power) for factor, power in Counter(monomial).items()]
        terms |= dict.fromkeys(_format_part(factor, 1) for factor in monomial)
        for size in range(1, len(parts) + 1):
            terms |= dict.fromkeys(map(":".join, combinations(parts, size)))
    return MeanModel(tuple(terms), expander.is_exact)


def _to_formula_expression(expr: Expr) -> Expr:
    """Rewrite the lags and group means of a resolved equation as a formula spells them."""
    if isinstance(expr, Number) and expr.value in (math.pi, 2 * math.pi):
        return Pi() if expr.value == math.pi else Infix((Number(2), Pi()), ("*",))
    reference = match_reference(expr)
    if reference is None:
        return map_children(expr, _to_formula_expression)
    if reference.group:
        return Call("between", (Name(reference.name), Name(reference.group)))
    return (
        Call("lag", (Name(reference.name), *[Number(reference.lag)] * (reference.lag > 1)))
        if reference.lag
        else Name(reference.name)
    )


def _get_mean_expression(sampler: Sampler, name: str) -> Expr:
    """Return the node's mean given its parents or, for an event time, its hazard rate."""
    equation = sampler.equations[name]
    if (
        isinstance(equation, Draw)
        and equation.source.mean is None
        and sampler.spec.nodes[name].event_time
    ):
        return equation.arguments[0]
    return prune_zero_terms(build_mean_expression(equation))


def _split_link(mean: Expr) -> tuple[str, Expr]:
    """Split a mean into a link and a linear predictor; other factors of exp() become logs."""
    is_product = isinstance(mean, Infix) and {*mean.operators} == {"*"}
    factors = [
        item
        for item in (get_children(mean) if is_product else [mean])
        if find_equation_references(item)
    ]
    for factor in factors:
        if isinstance(factor, Call) and (link := _LINKS_BY_INVERSE.get(factor.function)):
            logs = [
                Call("log", (item,)) for item in factors if item is not factor and link == "log"
            ]
            return link, Infix((factor.arguments[0], Number(0), *logs), ("+",) * (len(logs) + 1))
    return "identity", mean


def _format_part(factor: Expr, power: int) -> str:
    if power > 1:
        return f"I({format_expression(factor, PRECEDENCE['^'])}^{power})"
    is_bare = isinstance(factor, Name) or (
        isinstance(factor, Call) and factor.function in (*FUNCTIONS, "lag", "between")
    )
    return format_expression(factor) if is_bare else f"I({format_expression(factor)})"


@dataclass
class _Expander:
    sampler: Sampler
    available: Collection[VariableReference]
    degree: int
    copies_indices: bool
    informative_nodes: Collection[str]  # those whose mean cannot stand in for them
    is_exact: bool
    _depth: int = 0
    _by_node: dict[str, _Polynomial] = field(default_factory=dict)

    def expand_expression(self, expr: Expr) -> _Polynomial:
        """Return the products of which `expr` is a linear combination; () is the constant."""
        references = find_equation_references(expr)
        if not references:
            return [()]
        if reference := match_reference(expr):
            return (
                [(_to_formula_expression(expr),)]
                if reference in self.available
                else self._expand_node(reference)
            )
        match expr:
            case Prefix("+" | "-") | Infix(_, ("+" | "-", *_)):
                return self._expand_all(get_children(expr))
            case Infix(operands, operators) if {*operators} <= {"*", "/"}:
                product: _Polynomial = [()]
                for operator, operand in zip(("*", *operators), operands, strict=True):
                    factor = (
                        operand
                        if operator == "*"
                        else Call("I", (Infix((Number(1), operand), ("/",)),))
                    )
                    product = self._multiply_polynomials(product, self.expand_expression(factor))
                return product
            case Infix((base, Number(2 | 3 as power)), ("^",)):
                return self.expand_expression(
                    Infix((base,) * int(power), ("*",) * (int(power) - 1))
                )
            case Call("ifelse", (condition, *branches)):
                return self._multiply_polynomials(
                    [(), *self.expand_expression(condition)], self._expand_all(branches)
                )
        return self._expand_function(expr, references)

    def _expand_all(self, exprs: Iterable[Expr]) -> _Polynomial:
        return [*dict.fromkeys(item for expr in exprs for item in self.expand_expression(expr))]

    def _expand_node(self, reference: VariableReference) -> _Polynomial:
        name, node = reference.name, self.sampler.spec.nodes.get(reference.name)
        if not reference.is_same_row or node is None or node.onset or self._depth >= _MAX_DEPTH:
            self.is_exact = False
            return [()]
        self.is_exact &= name not in self.informative_nodes
        if name not in self._by_node:
            self._depth += 1
            self._by_node[name] = [
                (),
                *self.expand_expression(_get_mean_expression(self.sampler, name)),
            ]
            self._depth -= 1
        return self._by_node[name]

    def _expand_function(
        self, expr: Expr, references: tuple[VariableReference, ...]
    ) -> _Polynomial:
        """Copy a nonlinear function as one term, or else approximate it by a polynomial."""
        nodes = [*walk_tree(expr)]
        has_weights = len(references) > 1 and any(
            isinstance(item, Number) and item.value % 1 for item in nodes
        )
        is_expressible = not any(find_draws(expr)) and all(
            item.function in (*FUNCTIONS, "ifelse", "I", "lag", "group_mean")
            for item in nodes
            if isinstance(item, Call)
        )
        if is_expressible and all(item in self.available for item in references):
            if (
                len(references) == 1
                and references[0].is_same_row
                and self._is_categorical(Name(references[0].name))
            ):
                return [(), (Name(references[0].name),)]
            if self.copies_indices or not has_weights:
                return [
                    (
                        _to_formula_expression(
                            expr.arguments[0]
                            if isinstance(expr, Call) and expr.function == "I"
                            else expr
                        ),
                    )
                ]
        self.is_exact = False
        base = power = [(), *self._expand_all(get_children(expr))]
        for _ in range(self.degree - 1):
            if len(higher := self._multiply_polynomials(power, base)) < _MAX_PRODUCTS // 2:
                power = higher
        return power

    def _is_categorical(self, factor: Expr) -> bool:
        """Return whether the powers of `factor` add nothing to it."""
        if isinstance(factor, Infix):
            return PRECEDENCE[factor.operators[0]] <= PRECEDENCE["=="]
        variable_type = (
            self.sampler.variable_types.get(factor.name) if isinstance(factor, Name) else None
        )
        return bool(variable_type and (variable_type.is_binary or variable_type.levels))

    def _multiply_polynomials(self, left: _Polynomial, right: _Polynomial) -> _Polynomial:
        if left == [()] or right == [()]:
            return right if left == [()] else left
        products = dict.fromkeys(
            tuple(
                sorted(
                    (*a, *(item for item in b if item not in a or not self._is_categorical(item))),
                    key=format_expression,
                )
            )
            for a in left[:_MAX_PRODUCTS]
            for b in right[:_MAX_PRODUCTS]
        )
        self.is_exact &= max(len(products), len(left), len(right)) <= _MAX_PRODUCTS
        return sorted(products, key=len)[:_MAX_PRODUCTS]
