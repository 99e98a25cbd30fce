"""The probability with which `select` keeps a row, and the weights that undo it."""

import numpy as np

from truedag.errors import TruedagError
from truedag.language.evaluate import Evaluator
from truedag.language.syntax import Call, Expr, Infix, Name, Number, Prefix, collect_names
from truedag.spec.algebra import build_mean_expression
from truedag.spec.equations import find_draws, find_equation_references
from truedag.spec.model import Spec

_ONE = Number(1)


def derive_selection_probability(spec: Spec) -> Expr | None:
    """Return P(selected) as a function of observed columns; None if there is none, or no draw."""
    if spec.select is None:
        return None
    condition = _inline_indicators(spec, spec.select)
    probability = _derive_probability(condition)
    is_observed = all(
        item.is_same_row and item.name in spec.columns
        for item in find_equation_references(probability)
    )
    return (
        probability
        if is_observed and any(find_draws(condition)) and not any(find_draws(probability))
        else None
    )


def _inline_indicators(spec: Spec, condition: Expr) -> Expr:
    """Replace a binary node that alone is the condition, as in ``s == 1``, by its equation."""
    match condition:
        case Name(name) | Infix((Name(name), Number(1)), ("==",)) if (
            name in spec.nodes and spec.variable_types[name].is_binary
        ):
            return _inline_indicators(spec, spec.nodes[name].equation)
    return condition


def _derive_probability(condition: Expr) -> Expr:
    """Apply the rules for independent events: each draw in a condition is separate."""
    if not any(find_draws(condition)):
        return condition
    match condition:
        case Prefix("not", operand):
            return Infix((_ONE, _derive_probability(operand)), ("-",))
        case Infix((first, *others), ("or" | "and" as operator, *_)):
            rest = (
                others[0]
                if len(others) == 1
                else Infix(tuple(others), (operator,) * (len(others) - 1))
            )
            left, right = _derive_probability(first), _derive_probability(rest)
            if operator == "and":
                return Infix((left, right), ("*",))
            if not any(find_draws(first)):
                return Call("ifelse", (first, _ONE, right))
            return Infix((left, Infix((Infix((_ONE, left), ("-",)), right), ("*",))), ("+",))
    return build_mean_expression(condition)


def is_inverse_probability(spec: Spec, weights: Expr) -> bool:
    """Return whether `weights` are proportional to 1 / P(selected), at arbitrary test values."""
    if (probability := derive_selection_probability(spec)) is None:
        return False
    rng, columns = np.random.default_rng(0), {}
    for name in dict.fromkeys((*collect_names(probability), *collect_names(weights))):
        if (variable_type := spec.variable_types.get(name)) is None or variable_type.levels:
            return False
        scales = 10.0 ** rng.integers(0, 3, (1, 300))  # so that thresholds of any size are crossed
        values = np.clip(rng.normal(size=(1, 300)) * scales, variable_type.low, variable_type.high)
        columns[name] = np.round(values) if variable_type.is_integer else values
    try:
        with np.errstate(all="ignore"):
            chance = np.ravel(Evaluator(columns).evaluate_number(probability))
            product = np.ravel(Evaluator(columns).evaluate_number(weights)) * chance
    except TruedagError:
        return False
    product = product[np.broadcast_to(chance > 1e-6, product.shape)]
    return bool(product.size and np.allclose(product, product[0], rtol=1e-6))
