"""Descriptions of an estimand and of its true value."""

import math

from truedag.errors import format_list
from truedag.estimand.definition import Contrast, Estimand
from truedag.estimand.population import PopulationKind
from truedag.estimand.scale import Summary
from truedag.formatting import format_number
from truedag.language.syntax import Expr, Infix, Name, Number, String, format_expression
from truedag.simulation.effect import Effect
from truedag.spec.variable_types import VariableType

_SCALE_NAMES = {
    "difference": "risk difference",
    "log_ratio": "risk ratio",
    "log_odds": "odds ratio",
}


def name_scale(estimand: Estimand, outcome_type: VariableType) -> str:
    """Return the field's name for the measure of effect, such as "risk ratio"."""
    is_ratio = estimand.scale != "difference"
    if estimand.summary is Summary.HAZARD:
        return "hazard ratio"
    if estimand.summary is Summary.RESTRICTED_MEAN:
        return f"restricted mean {'ratio' if is_ratio else 'difference'}"
    if (
        estimand.summary is Summary.RISK
        or outcome_type.is_binary
        or outcome_type.levels
        or estimand.scale == "log_odds"
    ):
        return _SCALE_NAMES[estimand.scale]
    if not is_ratio:
        return "mean difference"
    return "rate ratio" if outcome_type.is_count else "ratio of means"


def name_estimand(estimand: Estimand, outcome_type: VariableType) -> str:
    """Return the field's name for the estimand, such as "ATT" or "conditional odds ratio"."""
    is_conditional = (
        estimand.conditional
        and estimand.summary is not Summary.HAZARD
        and estimand.scale != "difference"
    )
    if estimand.name != "ATE" or (
        estimand.scale == "difference" and estimand.summary is Summary.MEAN
    ):
        return estimand.name
    return f"{'conditional ' if is_conditional else ''}{name_scale(estimand, outcome_type)}"


def describe_intervention(estimand: Estimand) -> str:
    """Return the subject of a sentence about the effect, such as "Raising x by 1".

    It starts with the estimand's abbreviation and population, unless that is the ATE.
    """
    return _add_population(estimand, _describe_change(estimand))


def _describe_change(estimand: Estimand) -> str:
    text = format_list(_describe_contrast(*item) for item in estimand.contrasts.items())
    mediators = format_list(estimand.mediators)
    value = format_contrast_value(estimand.mediator_value or Number(0))
    return text + {
        "direct": ", with all else held as it was,",
        "natural_direct": f", with {mediators} as it would be without the change,",
        "natural_indirect": f", through {mediators} alone,",
        "controlled_direct": f", with {mediators} fixed at {value},",
    }.get(estimand.effect, "")


def _add_population(estimand: Estimand, text: str) -> str:
    if population := estimand.population:
        rows = {
            PopulationKind.CONDITION: f"where {population.text}",
            PopulationKind.COMPLIERS: f"among the compliers with {population.variable}",
            PopulationKind.CUTOFF: f"at the cutoff {population.variable} = {population.cutoff:g}",
        }[population.kind]
        text = f"{rows}, {text}"
    if estimand.name.isupper() and estimand.name != "ATE":
        text = f"{estimand.name}: {text}"
    return text[0].upper() + text[1:]


def _describe_contrast(name: str, contrast: Contrast) -> str:
    match contrast:
        case Name(), Infix((Name(), Number(step)), ("+",)) if step > 0:
            return f"raising {name} by {step:g}"
    low, high = map(format_contrast_value, contrast)
    return f"changing {name} from {low} to {high}"


def format_contrast_value(value: Expr) -> str:
    """Format one end of a contrast; a level has no quotes."""
    return value.value if isinstance(value, String) else format_expression(value)


def describe_outcome(estimand: Estimand, outcome_type: VariableType) -> str:
    """Return the outcome on the estimand's scale, such as "the log odds of y"."""
    levels = outcome_type.levels
    name = f"{estimand.outcome} = {levels[1]}" if levels else estimand.outcome
    if estimand.summary is Summary.HAZARD:
        return f"the log hazard of {name}"
    is_probability = outcome_type.is_binary or levels
    quantity = f"the probability of {name}" if is_probability else f"the mean of {name}"
    if estimand.summary is not Summary.MEAN:
        horizon = f"{estimand.time_horizon:g}"
        name += f" by time {horizon}"
        quantity = f"the risk of {name}"
        if estimand.summary is Summary.RESTRICTED_MEAN:
            quantity = f"the restricted mean time to {estimand.outcome}, up to {horizon},"
    text = {
        "difference": quantity if is_probability or estimand.summary is not Summary.MEAN else name,
        "log_ratio": f"the log of {quantity}",
        "log_odds": f"the log odds of {name}",
    }[estimand.scale]
    if estimand.conditional and estimand.scale != "difference":
        text = f"{text.rstrip(',')}, given its causes,"
    steps = estimand.horizon
    return f"{text}, {steps} step{'s' * (steps > 1)} later," if steps else text


def describe_truth(estimand: Estimand, effect: Effect, outcome_type: VariableType) -> str:
    """Return a sentence such as "Raising x by 1 raises y by 0.750 (exact)."."""
    value, outcome = effect.value, describe_outcome(estimand, outcome_type)
    result = f"{'raises' if value > 0 else 'lowers'} {outcome} by {format_number(abs(value))}"
    if value == 0:
        verb = "does not change" if effect.exact else "was not seen to change"
        result = f"{verb} {outcome.rstrip(',')}"
    elif estimand.scale != "difference" and abs(value) < 50:
        name = name_scale(estimand, outcome_type)
        result += f", {'an' if name[0] == 'o' else 'a'} {name} of {format_number(math.exp(value))}"
    if estimand.effect == "indirect":
        result += " through its mediators"
    method = "exact" if effect.exact else "simulated"
    if effect.mcse > 1e-9 * abs(value):
        method += f", ± {effect.mcse:.1g}"
    return f"{describe_intervention(estimand)} {result} ({method})."


def describe_estimand(estimand: Estimand, outcome_type: VariableType) -> str:
    """Return a sentence that states the estimand without its value."""
    outcome = describe_outcome(estimand, outcome_type).rstrip(",")
    return _add_population(estimand, f"the effect of {_describe_change(estimand)} on {outcome}.")
