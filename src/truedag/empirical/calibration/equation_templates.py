"""The template of a node's equation: its distribution, and the terms that get coefficients."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import product

from truedag.estimation.formula.references import VariableReference
from truedag.language.syntax import Call, Expr, Index, Infix, Name, Number, Prefix, String
from truedag.spec.equations import Draw, find_draws, find_equation_references, match_reference
from truedag.spec.variable_types import VariableType

type _Summands = list[tuple[tuple[Expr, ...], tuple[Expr, ...]]]

_MAX_TERMS = 500
# The function that maps each distribution's linear predictor to its mean.
INVERSE_LINKS = {
    **dict.fromkeys(("bernoulli", "binomial", "beta"), "logistic"),
    **dict.fromkeys(("poisson", "negbin", "gamma", "exponential", "weibull_ph"), "exp"),
}
_NOISE_MEAN_INDEX = {
    "normal": 0,
    "student_t": 1,
    "ar1": None,
}


@dataclass(frozen=True)
class EquationTemplate:
    """An equation with its coefficients left free.

    Attributes
    ----------
    distribution
        The name of a distribution, or "" if it is to be selected from the data.
    terms
        The predictors.
    trials
        A binomial's number of trials.
    exposure
        A multiplier of the mean, such as the time at risk.
    noise_scale
        An expression to which the noise's sd is proportional.
    constants
        The spec's numbers, by term (None for the intercept) or by argument name.
    has_declared_terms
        Whether `terms` come from the spec's equation.
    is_link_replaced
        Whether the equation's link has been replaced by the default one.
    shift, multiplier
        Constants outside the draw, as in ``1 + poisson(8)``, which are not fitted.
    """

    distribution: str
    terms: tuple[Expr, ...]
    trials: Expr | None = None
    exposure: Expr | None = None
    noise_scale: Expr | None = None
    constants: Mapping[Expr | str | None, Expr] = field(default_factory=dict)
    has_declared_terms: bool = False
    is_link_replaced: bool = False
    shift: float = 0.0
    multiplier: float = 1.0


class _UnsupportedEquationError(Exception):
    pass


def extract_template(
    equation: Expr, variable_types: Mapping[str, VariableType]
) -> EquationTemplate:
    """Return the equation's own template if it is a regression, or else a main-effects one."""
    try:
        template = _parse_template(equation)
    except _UnsupportedEquationError:
        return build_main_effects_template(equation, variable_types)
    terms = [
        dummy_term
        for term in template.terms
        for dummy_term in _expand_dummies(term, variable_types)
    ]
    return replace(template, terms=tuple(dict.fromkeys(terms)), has_declared_terms=True)


def build_main_effects_template(
    equation: Expr, variable_types: Mapping[str, VariableType]
) -> EquationTemplate:
    """Return a template with one linear term, or one set of dummies, for each parent."""
    terms = (
        dummy_term
        for reference in find_equation_references(equation)
        for dummy_term in _expand_dummies(_to_expression(reference), variable_types)
    )
    return EquationTemplate("", tuple(terms))


def _to_expression(reference: VariableReference) -> Expr:
    if reference.group:
        return Call("group_mean", (Name(reference.name), Name(reference.group)))
    return (
        Call("lag", (Name(reference.name), Number(reference.lag), Number(0)))
        if reference.lag
        else Name(reference.name)
    )


def multiply_factors(factors: tuple[Expr, ...]) -> Expr:
    """Return the product of `factors` as an expression."""
    return factors[0] if len(factors) == 1 else Infix(factors, ("*",) * (len(factors) - 1))


def _split_factors(expr: Expr) -> tuple[Expr, ...]:
    return expr.operands if isinstance(expr, Infix) and {*expr.operators} == {"*"} else (expr,)


def _expand_dummies(term: Expr, variable_types: Mapping[str, VariableType]) -> Iterator[Expr]:
    """Expand each factor that is used as a number or as a list index into its dummies."""

    def expand_factor(part: Expr) -> list[Expr]:
        inner = part.position if isinstance(part, Index) else part
        reference = match_reference(inner)
        if not (reference and (levels := variable_types[reference.name].levels)):
            return [part]
        return [Infix((inner, String(level)), ("==",)) for level in levels[1:]]

    return map(multiply_factors, product(*map(expand_factor, _split_factors(term))))


def _parse_template(equation: Expr) -> EquationTemplate:
    summands = [] if isinstance(equation, Draw) else _expand_summands(equation)
    variable = [(constants, factors) for constants, factors in summands if factors]
    match variable:
        case [(constants, (Draw() as draw,))] if draw.function in INVERSE_LINKS:
            shift = sum(_multiply_constants(summand[0]) for summand in summands if not summand[1])
            multiplier = _multiply_constants(constants) or 1.0
            return replace(_parse_template(draw), shift=shift, multiplier=multiplier)
    if not isinstance(equation, Draw) or equation.function in _NOISE_MEAN_INDEX:
        return _parse_additive_noise(equation)
    distribution, arguments = equation.function, equation.arguments
    named_arguments = dict(zip(equation.source.signature, arguments, strict=True))
    if distribution in ("lognormal", "ordinal"):
        return _parse_linear_predictor(distribution, arguments[0], named_arguments)
    if distribution not in INVERSE_LINKS:
        if find_equation_references(equation):
            raise _UnsupportedEquationError
        return EquationTemplate(distribution, ())
    trials, mean = arguments if distribution == "binomial" else (None, arguments[0])
    if trials and any(find_draws(trials)):
        raise _UnsupportedEquationError
    inverse = INVERSE_LINKS[distribution]
    linked = [f for f in _split_factors(mean) if isinstance(f, Call) and f.function == inverse]
    others = tuple(f for f in _split_factors(mean) if f not in linked and not isinstance(f, Number))
    if len(linked) != 1 or (others and inverse != "exp") or any(find_draws(mean)):
        # Such as a probability that is linear, which fitted numbers could push outside 0 to 1.
        terms = _parse_linear_predictor(distribution, mean, {}).terms
        return EquationTemplate(
            distribution,
            terms,
            trials,
            constants=dict(named_arguments.items()),
            is_link_replaced=True,
        )
    template = _parse_linear_predictor(distribution, linked[0].arguments[0], named_arguments)
    return replace(template, trials=trials, exposure=multiply_factors(others) if others else None)


def _multiply_constants(constants: tuple[Expr, ...]) -> float:
    return math.prod(constant.value for constant in constants if isinstance(constant, Number))


def _parse_linear_predictor(
    distribution: str, predictor: Expr, named_arguments: Mapping[str, Expr]
) -> EquationTemplate:
    numbers: dict[Expr | str | None, Expr] = dict(named_arguments.items())
    terms = []
    for constants, factors in _expand_summands(predictor):
        term = multiply_factors(factors) if factors else None
        if term and any(find_draws(term)):
            raise _UnsupportedEquationError
        terms += [term] if term else []
        numbers[term] = constants[0] if len(constants) == 1 and term not in numbers else Number(1)
    return EquationTemplate(distribution, tuple(dict.fromkeys(terms)), constants=numbers)


def _parse_additive_noise(equation: Expr) -> EquationTemplate:
    """Parse a sum of terms and at most one noise draw."""
    parts, noises = [], []
    for constants, factors in _expand_summands(equation):
        draws = [part for part in factors if isinstance(part, Draw)]
        if not draws:
            parts.append(multiply_factors((*constants, *factors)))
            continue
        noise, rest = draws[0], tuple(part for part in factors if part is not draws[0])
        if len(draws) > 1 or noise.function not in _NOISE_MEAN_INDEX:
            raise _UnsupportedEquationError
        if (mean_index := _NOISE_MEAN_INDEX[noise.function]) is not None and noise.arguments[
            mean_index
        ] != Number(0):
            parts.append(multiply_factors((*constants, *rest, noise.arguments[mean_index])))
        noises.append((noise, constants, (*rest, *_split_factors(noise.arguments[-1]))))
    total = Infix(tuple(parts), ("+",) * (len(parts) - 1)) if parts[1:] else [*parts, Number(0)][0]
    if len(noises) > 1:
        raise _UnsupportedEquationError
    if not noises:
        return _parse_linear_predictor("", total, {})
    noise, constants, scale = noises[0]
    varying = tuple(part for part in scale if not isinstance(part, Number))
    if any(draw for part in varying for draw in find_draws(part)):
        raise _UnsupportedEquationError
    named_arguments = dict(zip(noise.source.signature, noise.arguments, strict=True))
    template = _parse_linear_predictor(noise.function, total, {} if constants else named_arguments)
    return replace(template, noise_scale=multiply_factors(varying) if varying else None)


def _expand_summands(expr: Expr) -> _Summands:
    """Multiply out parentheses, and return each summand's constant and variable factors."""
    minus = (Number(-1),)
    match expr:
        case Number():
            return [((expr,), ())]
        case Prefix("-" | "+" as sign, operand):
            return [(minus * (sign == "-") + c, f) for c, f in _expand_summands(operand)]
        case Infix(operands, ("+" | "-", *_)):
            signed = zip(("+", *expr.operators), operands, strict=True)
            return [
                (minus * (sign == "-") + c, f) for sign, x in signed for c, f in _expand_summands(x)
            ]
        case Infix(operands, operators) if {*operators} <= {"*", "/"}:
            summands: _Summands = [((), ())]
            for operator, operand in zip(("*", *operators), operands, strict=True):
                operand_summands = (
                    _expand_summands(operand) if operator == "*" else _expand_reciprocal(operand)
                )
                summands = [(c + d, f + g) for c, f in summands for d, g in operand_summands]
                if len(summands) > _MAX_TERMS:
                    raise _UnsupportedEquationError
            return summands
    return [((), (expr,))]


def _expand_reciprocal(expr: Expr) -> _Summands:
    if isinstance(expr, Number):
        return [((Number(1 / (expr.value or 1)),), ())]
    return [((), (Infix((Number(1), expr), ("/",)),))]
