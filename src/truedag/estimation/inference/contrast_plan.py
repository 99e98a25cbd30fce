"""How an estimand's contrast acts on a formula, independent of any data."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from truedag.errors import TruedagError
from truedag.estimand.definition import Contrast, Estimand
from truedag.estimation.design.model_frame import ModelFrame
from truedag.estimation.formula.parser import Formula
from truedag.estimation.formula.references import (
    VariableReference,
    find_references,
    parse_lag_arguments,
)
from truedag.estimation.formula.terms import Smooth, Term, is_call
from truedag.language.syntax import (
    Call,
    Expr,
    Infix,
    Name,
    Number,
    Prefix,
    collect_names,
    format_expression,
    get_children,
    quote_name,
)
from truedag.language.values import Numeric

_LOG_BASES = {"log": 1.0, "log10": math.log(10)}
_MAX_CACHED_PLANS = 128
# Each entry keeps its formula and estimand alive, so that their ids are not reused.
_PLANS: dict[tuple[int, int, str], tuple[ContrastPlan, Formula, Estimand]] = {}


@dataclass(frozen=True, eq=False)
class ContrastPlan:
    """The parts of a formula that a contrast changes, and the response's relation to the outcome.

    Attributes
    ----------
    estimand : Estimand
    terms : tuple of Term
    smooths : tuple of Smooth
    changes_offset, changes_trials : bool
        Whether the contrast changes an offset, or the total of a cbind().
    outcome : Expr
        The response, or the part of a cbind(), that holds the outcome.
    outcome_is_failures : bool
        Whether that is the second part of a cbind().
    log_base : float or None
        The natural logarithm of the base, for a response of log(y).
    linear_term : Term or None
        The exposure's only term, if that is the variable itself.
    step : float or None
        The change in `linear_term`, if it is the same in every row.
    """

    estimand: Estimand
    terms: tuple[Term, ...]
    smooths: tuple[Smooth, ...]
    changes_offset: bool
    changes_trials: bool
    outcome: Expr
    outcome_is_failures: bool
    log_base: float | None
    linear_term: Term | None
    step: float | None

    @property
    def has_exposure(self) -> bool:
        """Whether the contrast changes any part of the formula."""
        return bool(self.terms or self.smooths or self.changes_offset or self.changes_trials)

    def compute_rescaling(self, frame: ModelFrame) -> tuple[Numeric, Numeric]:
        """Return (shift, scale) such that the outcome is ``shift + scale * response``."""
        if self.log_base:
            return 0.0, 1.0
        return _invert_rescaling(self.outcome, self.estimand.outcome, frame)


def build_contrast_plan(formula: Formula, estimand: Estimand, link: str) -> ContrastPlan:
    """Find the parts of `formula` that the contrast of `estimand` changes.

    Raises
    ------
    TruedagError
        If predictions under `link` cannot be transformed back to the mean of the outcome.
    """
    # Every chunk needs the plan, and hashing a formula costs as much as planning it.
    if (entry := _PLANS.get(key := (id(formula), id(estimand), link))) is None:
        if len(_PLANS) >= _MAX_CACHED_PLANS:
            _PLANS.clear()
        entry = _PLANS[key] = _build_plan(formula, estimand, link), formula, estimand
    return entry[0]


def _build_plan(formula: Formula, estimand: Estimand, link: str) -> ContrastPlan:
    estimand = _add_onset_contrast(estimand, formula.onset)
    changed_names = {*estimand.contrasts, *estimand.transforms}

    def is_changed(references: Iterable[VariableReference]) -> bool:
        at_horizon = (reference for reference in references if reference.lag == estimand.horizon)
        return any(
            reference.name in changed_names and reference.role != "group"
            for reference in at_horizon
        )

    outcome, log_base = _find_outcome_expression(formula, estimand.outcome, link)
    if not formula.binomial_counts and is_changed(find_references(outcome)):
        message = f"the contrast changes the response {format_expression(outcome)} itself"
        raise TruedagError(message, outcome.span, "Move the exposure to the right of the ~.")
    terms = tuple(term for term in formula.terms if is_changed(term.references))
    smooths = tuple(smooth for smooth in formula.smooths if is_changed(smooth.references))
    changes_offset = any(is_changed(find_references(call)) for call in formula.offsets)
    is_count = formula.binomial_counts is not None and not estimand.per_trial
    changes_trials = is_count and is_changed(formula.response_references)
    linear_term, step = None, None
    if (
        len(terms) == 1
        and len(terms[0].parts) == 1
        and not (smooths or changes_offset or changes_trials)
    ):
        variable = terms[0].parts[0]
        if isinstance(variable, Call) and variable.function == "lag":
            variable = parse_lag_arguments(variable)[0]
        if is_call(variable, "after"):
            variable = Name(str(formula.onset).removesuffix("_time"))
        if isinstance(variable, Name) and variable.name in estimand.contrasts:
            linear_term, step = (
                terms[0],
                _compute_contrast_step(variable, estimand.contrasts[variable.name]),
            )
    outcome_is_failures = (
        formula.binomial_counts is not None and outcome is not formula.binomial_counts[0]
    )
    return ContrastPlan(
        estimand,
        terms,
        smooths,
        changes_offset,
        changes_trials,
        outcome,
        outcome_is_failures,
        log_base,
        linear_term,
        step,
    )


def _add_onset_contrast(estimand: Estimand, onset: str | None) -> Estimand:
    """Translate an exposure's contrast to its `onset` time: 0 if exposed, and missing if never."""
    if onset and (contrast := estimand.contrasts.get(onset.removesuffix("_time"))):
        low, high = (Number(math.nan if end == Number(0) else 0) for end in contrast)
        return replace(estimand, contrasts={**estimand.contrasts, onset: (low, high)})
    return estimand


def _find_outcome_expression(
    formula: Formula, outcome: str, link: str
) -> tuple[Expr, float | None]:
    response = formula.survival.stop if formula.survival else formula.response
    for expr in formula.binomial_counts or (response,):
        is_plain = expr == Name(outcome)
        if is_plain or (not formula.survival and _is_rescaled(expr, outcome)):
            return expr, None
    base = _LOG_BASES.get(response.function) if isinstance(response, Call) else None
    if base and link == "identity" and get_children(response) == (Name(outcome),):
        return response, base
    name = quote_name(outcome)
    if outcome not in collect_names(response):
        message = (
            f"the response is {format_expression(response)}, but the question's outcome is {name}"
        )
        raise TruedagError(message, response.span, f"Write {name} ~ …, or change the question.")
    raise TruedagError(
        f"a fit of {format_expression(response)} cannot be transformed back to the mean of {name}",
        response.span,
        f"Make it a node and ask about that, or use {name}, a rescaling of it, a change score "
        f"such as I({name} - baseline), or log({name}) with the gaussian family.",
    )


def _is_rescaled(expr: Expr, outcome: str) -> bool:
    match expr:
        case Name(name):
            return name == outcome
        case Call("I" | "standardize" | "center") | Prefix("-" | "+"):
            return _is_rescaled(get_children(expr)[0], outcome)
        case Infix(operands, operators) if set(operators) <= {"+", "-", "*", "/"}:
            # Only a sum, as in a change score, may involve other variables.
            is_sum = set(operators) <= {"+", "-"}
            varying = [
                i
                for i, operand in enumerate(operands)
                if (_has_outcome(operand, outcome) if is_sum else collect_names(operand))
            ]
            if len(varying) == 1 and ("", *operators)[varying[0]] != "/":
                return _is_rescaled(operands[varying[0]], outcome)
    return False


def _has_outcome(expr: Expr, outcome: str) -> bool:
    return any(item.name == outcome and not item.lag for item in find_references(expr))


def _invert_rescaling(expr: Expr, outcome: str, frame: ModelFrame) -> tuple[Numeric, Numeric]:
    """Return the shift and scale that transform `expr` back to the variable `outcome`."""
    if isinstance(expr, Name):
        return 0.0, 1.0
    inner = next(child for child in get_children(expr) if _has_outcome(child, outcome))
    shift: Numeric = 0.0
    scale: Numeric = -1.0 if isinstance(expr, Prefix) and expr.operator == "-" else 1.0
    if isinstance(expr, Call) and expr.function != "I":
        shift, sd = frame.compute_moments(inner)
        scale = sd if expr.function == "standardize" else 1.0
    elif isinstance(expr, Infix):
        at_zero, at_one = (
            replace(expr, operands=tuple(Number(x) if e is inner else e for e in expr.operands))
            for x in (0, 1)
        )
        if collect_names(at_zero):
            scale = -1.0 if ("", *expr.operators)[expr.operands.index(inner)] == "-" else 1.0
            shift = -scale * frame.evaluate_column(at_zero)
        else:
            scale = 1 / (frame.evaluate_number(at_one) - frame.evaluate_number(at_zero))
            shift = -scale * frame.evaluate_number(at_zero)
    inner_shift, inner_scale = _invert_rescaling(inner, outcome, frame)
    return inner_shift + inner_scale * shift, inner_scale * scale


def _compute_contrast_step(variable: Name, contrast: Contrast) -> float | None:
    (low_kind, low), (high_kind, high) = (
        _classify_contrast_value(variable, end) for end in contrast
    )
    return high - low if low_kind and low_kind == high_kind else None


def _classify_contrast_value(variable: Name, end: Expr) -> tuple[str, float]:
    """One end of a contrast as ("fixed", value), ("shifted", by how much) or ("", 0)."""
    match end:
        case Number(value):
            return "fixed", value
        case Name() if end == variable:
            return "shifted", 0.0
        case Infix((first, Number(value)), ("+" | "-" as sign,)) if first == variable:
            return "shifted", value if sign == "+" else -value
    return "", 0.0
