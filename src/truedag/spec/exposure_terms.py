"""Recognition of a formula term that spells out the equation of a deterministic exposure."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace

from truedag.estimation.formula.parser import Formula
from truedag.estimation.formula.terms import Term
from truedag.language.syntax import Call, Expr, Infix, Name
from truedag.spec.nodes import Node
from truedag.spec.variable_types import VariableType, infer_expression_type


def substitute_exposure_terms(
    formula: Formula,
    exposures: Iterable[str],
    nodes: Mapping[str, Node],
    variable_types: Mapping[str, VariableType],
) -> Formula:
    """Replace each product of factors that equals an exposure by the exposure's name.

    With the exposure ``d = treated * post``, ``y ~ treated * post`` becomes
    ``y ~ treated + post + d``. The fit is the same, and the contrast now changes that one column.
    An exposure that `formula` already references is left alone.
    """

    def list_factors(expression: Expr) -> list[Expr]:
        match expression:
            case Name(name) if (node := nodes.get(name)) and _is_closed_form(node):
                return list_factors(node.equation)
            case Call("I" | "C" as function, (argument,)) if function == "I" or is_binary(argument):
                return list_factors(argument)
            case Infix(operands, operators) if {*operators} == {"*"} or (
                {*operators} == {"and"} and all(map(is_binary, operands))
            ):
                return [factor for operand in operands for factor in list_factors(operand)]
        return [expression]

    def is_binary(expression: Expr) -> bool:
        return infer_expression_type(expression, variable_types).is_binary

    terms = list(formula.terms)
    for name in exposures:
        is_referenced = any(reference.name == name for reference in formula.references)
        if is_referenced or nodes[name].latent or not _is_closed_form(nodes[name]):
            continue
        expected = Counter(list_factors(Name(name)))
        for index, term in enumerate(terms):
            factors = {part: Counter(list_factors(part)) for part in term.parts}
            matching = [part for part in factors if factors[part] <= expected]
            if sum((factors[part] for part in matching), Counter[Expr]()) == expected:
                others = (part for part in term.parts if part not in matching)
                terms[index] = Term((Name(name, span=matching[0].span), *others))
    return formula if tuple(terms) == formula.terms else replace(formula, terms=tuple(terms))


def _is_closed_form(node: Node) -> bool:
    """Return whether `node` is a formula-like function of variables in the same row."""
    is_same_row = all(reference.is_same_row for reference in node.references)
    return is_same_row and not (node.is_random or node.function)
