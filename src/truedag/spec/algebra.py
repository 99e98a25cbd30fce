"""Symbolic analysis of resolved equations: affine forms, conditional means and invertibility."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from truedag.distributions.base import Distribution
from truedag.distributions.hazards import HazardDistribution
from truedag.estimation.formula.references import VariableReference
from truedag.language.evaluate import Evaluator
from truedag.language.functions import FUNCTIONS
from truedag.language.parser import parse_expression
from truedag.language.syntax import (
    Call,
    Expr,
    Infix,
    Number,
    Prefix,
    get_children,
    map_children,
    substitute_names,
)
from truedag.spec.equations import (
    Draw,
    find_draws,
    find_equation_references,
    is_constant,
    match_reference,
)

_parse_cached = cache(parse_expression)


@dataclass(frozen=True)
class AffineForm:
    """A weighted sum of variables and centered draws, plus a constant.

    Attributes
    ----------
    weights : mapping
        The coefficient of each variable reference or draw.
    constant : float or None
        None if the remainder varies, but does not depend on the selected variables.
    """

    weights: Mapping[VariableReference | Draw, float]
    constant: float | None = 0.0

    def scale_by(self, factor: float) -> AffineForm:
        """Multiply every weight and the constant by `factor`."""
        constant = None if self.constant is None else self.constant * factor
        return AffineForm({key: weight * factor for key, weight in self.weights.items()}, constant)


def to_affine_form(
    expr: Expr, is_selected: Callable[[VariableReference], bool] = lambda reference: True
) -> AffineForm | None:
    """Express an equation as an affine function of the selected variables, row by row.

    Parameters
    ----------
    expr : Expr
        A resolved equation.
    is_selected : callable
        Selects the references in which the equation must be affine; all by default.

    Returns
    -------
    AffineForm or None
        None if the equation is not affine in the selected references.
    """
    if isinstance(expr, Number):
        return AffineForm({}, expr.value)
    if reference := match_reference(expr):
        return AffineForm({reference: 1.0}) if is_selected(reference) else AffineForm({}, None)
    form = _combine_affine_forms(expr, is_selected)
    if form is None and not any(map(is_selected, find_equation_references(expr))):
        return AffineForm({}, None)
    return form


def _combine_affine_forms(
    expr: Expr, is_selected: Callable[[VariableReference], bool]
) -> AffineForm | None:
    match expr:
        case Draw():
            return _draw_to_affine_form(expr, is_selected)
        case Prefix("-" | "+" as sign, operand):
            return _sum_affine_forms([to_affine_form(operand, is_selected)], (sign,))
        case Infix(operands, ("+" | "-", *_)):
            return _sum_affine_forms(
                [to_affine_form(operand, is_selected) for operand in operands],
                ("+", *expr.operators),
            )
        case Infix(operands, operators) if {*operators} <= {"*", "/"}:
            factor, varying = 1.0, []
            for operator, operand in zip(("*", *operators), operands, strict=True):
                if isinstance(operand, Number) and (operator == "*" or operand.value):
                    factor *= operand.value if operator == "*" else 1 / operand.value
                else:
                    varying.append(
                        to_affine_form(operand, is_selected) if operator == "*" else None
                    )
            if not varying:
                return AffineForm({}, factor)
            return varying[0].scale_by(factor) if len(varying) == 1 and varying[0] else None
    return None


def _sum_affine_forms(forms: list[AffineForm | None], signs: tuple[str, ...]) -> AffineForm | None:
    weights: dict[VariableReference | Draw, float] = {}
    constant: float | None = 0.0
    for form, sign in zip(forms, signs, strict=True):
        if form is None:
            return None
        signed = form.scale_by(-1.0) if sign == "-" else form
        for key, weight in signed.weights.items():
            weights[key] = weights.get(key, 0.0) + weight
        constant = (
            None if constant is None or signed.constant is None else constant + signed.constant
        )
    return AffineForm(weights, constant)


def _draw_to_affine_form(
    draw: Draw, is_selected: Callable[[VariableReference], bool]
) -> AffineForm | None:
    source = draw.source
    if all(map(is_constant, draw.arguments)):
        return AffineForm({draw: 1.0}, evaluate_moment(draw, source.mean))
    if not isinstance(source, Distribution) or source.location is None:
        return None
    index = list(source.signature).index(source.location)
    centered_arguments = (*draw.arguments[:index], Number(0), *draw.arguments[index + 1 :])
    noise = (
        to_affine_form(replace(draw, arguments=centered_arguments), is_selected)
        if centered_arguments != draw.arguments
        else None
    )
    return _sum_affine_forms(
        [to_affine_form(draw.arguments[index], is_selected), noise], ("+", "+")
    )


def _instantiate_moment_formula(draw: Draw, text: str) -> Expr:
    return substitute_names(
        _parse_cached(text), dict(zip(draw.source.signature, draw.arguments, strict=True))
    )


def evaluate_moment(draw: Draw, formula: str | None) -> float | None:
    """Evaluate a draw's mean or variance `formula` at its constant arguments.

    Returns None if the distribution declares no formula or the value is not finite.
    """
    if formula is None:
        return None
    with np.errstate(all="ignore"):
        value = float(Evaluator({}).evaluate_number(_instantiate_moment_formula(draw, formula)))
    return value if np.isfinite(value) else None


def build_mean_expression(expr: Expr) -> Expr:
    """Build an expression with the same mean given the parents, and as few draws as possible.

    Each distribution call is an independent draw, so the expectation distributes over sums,
    products and the branches of ``ifelse``. Other draws are left in the result.
    """
    match expr:
        case Draw() if expr.source.mean is not None:
            return build_mean_expression(_instantiate_moment_formula(expr, expr.source.mean))
        case Prefix("-" | "+", _) | Infix(_, ("+" | "-", *_)):
            return map_children(expr, build_mean_expression)
        case Infix(operands, operators) if {*operators} <= {"*", "/"}:
            parts = zip(("*", *operators), operands, strict=True)
            return replace(
                expr,
                operands=tuple(build_mean_expression(x) if op == "*" else x for op, x in parts),
            )
        case Call("ifelse", (condition, yes, no)):
            return replace(
                expr, arguments=(condition, build_mean_expression(yes), build_mean_expression(no))
            )
    return expr


def build_variance_expression(equation: Expr) -> Expr | None:
    """Build the variance given the parents of an equation that is one draw; None if not known."""
    if not isinstance(equation, Draw) or equation.source.variance is None:
        return None
    has_nested_draws = any(any(find_draws(argument)) for argument in equation.arguments)
    return (
        None
        if has_nested_draws
        else _instantiate_moment_formula(equation, equation.source.variance)
    )


def apply_link(mean: Expr, scale: str) -> Expr:
    """Build the expression for a scale's link of `mean`, cancelling exp() and logistic()."""
    match scale, mean:
        case "difference", _:
            return mean
        case ("log_ratio", Call("exp", (operand,))) | ("log_odds", Call("logistic", (operand,))):
            return operand
        case "log_ratio", Infix(operands, operators) if {*operators} <= {"*", "/"}:
            signs = tuple("+" if operator == "*" else "-" for operator in operators)
            return Infix(tuple(apply_link(operand, scale) for operand in operands), signs)
    return Call("log" if scale == "log_ratio" else "logit", (mean,))


def build_log_hazard(equation: Expr) -> Expr | None:
    """Build an event time's log hazard up to a function of time; None if it is not known."""
    if not isinstance(equation, Draw) or not isinstance(equation.source, HazardDistribution):
        return None
    arguments = dict(zip(equation.source.signature, equation.arguments, strict=True))
    if equation.source.log_rate is None or not is_constant(arguments.get("shape", Number(1))):
        return None

    def expand_logarithms(expr: Expr) -> Expr:
        if isinstance(expr, Call) and expr.function == "log":
            return apply_link(expr.arguments[0], "log_ratio")
        return map_children(expr, expand_logarithms)

    return expand_logarithms(_instantiate_moment_formula(equation, equation.source.log_rate))


def prune_zero_terms(expr: Expr) -> Expr:
    """Remove products with a factor of 0, and ``ifelse`` branches that a constant excludes."""
    expr = map_children(expr, prune_zero_terms)
    match expr:
        case Infix(operands, operators) if {*operators} <= {"*", "/"}:
            if ("*", Number(0)) in zip(("*", *operators), operands, strict=True):
                return Number(0)
        case Call("ifelse", (Number(condition), yes, no)):
            return yes if condition else no
    return expr


def compute_slopes(expr: Expr) -> dict[VariableReference, float]:
    """Compute the coefficient of each variable in which the equation's mean is affine."""
    mean = build_mean_expression(expr)
    joint_form = to_affine_form(mean)
    return {
        reference: form.weights.get(reference, 0.0)
        for reference in find_equation_references(expr)
        if (form := joint_form or to_affine_form(mean, reference.__eq__))
    }


def is_one_to_one(expr: Expr, positive: Collection[str] = ()) -> bool:
    """Test whether an equation is an injective function of its only varying input.

    Parameters
    ----------
    expr : Expr
        A resolved equation.
    positive : collection of str
        Variables known to be positive, for which even powers are injective.
    """
    if match_reference(expr) or (
        isinstance(expr, Draw) and not any(map(_is_varying, expr.arguments))
    ):
        return True
    varying = [child for child in get_children(expr) if _is_varying(child)]
    if len(varying) > 1:
        form = to_affine_form(expr)
        return form is not None and len(form.weights) == 1 and any(form.weights.values())
    match expr:
        case Call(function) if not isinstance(expr, Draw):
            is_injective = function in ("standardize", "center") or (
                function in FUNCTIONS and FUNCTIONS[function].one_to_one
            )
        case Prefix(operator):
            is_injective = operator != "not"
        case Infix((base, Number(power)), ("^",)):
            reference = match_reference(base)
            is_injective = power % 2 != 0 or (
                power != 0 and reference is not None and reference.name in positive
            )
        case Infix((Number(base), _), ("^",)):
            is_injective = base > 0 and base != 1
        case Infix(_, operators):
            is_injective = {*operators} <= {"+", "-", "*", "/"} and _is_varying(
                prune_zero_terms(expr)
            )
        case _:
            is_injective = False
    return is_injective and bool(varying) and is_one_to_one(varying[0], positive)


def _is_varying(expr: Expr) -> bool:
    return bool(find_equation_references(expr)) or any(find_draws(expr))
