"""The estimands other than the question's that a biased candidate may estimate.

Each is computed by intervention, as the truth is, before any message names it.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from truedag.estimand.definition import EffectKind, Estimand
from truedag.estimand.population import Population, PopulationKind
from truedag.estimand.scale import Summary
from truedag.flags import FlagKind
from truedag.language.syntax import (
    Expr,
    Infix,
    Name,
    Number,
    Prefix,
    String,
    collect_names,
    format_expression,
    quote_name,
)
from truedag.simulation.effect import Effect
from truedag.study.context import Study
from truedag.study.evidence import Match, Target
from truedag.study.measures import MIN_STANDARDIZED_BIAS
from truedag.study.plan import PlannedCandidate


def is_close(value: float, mcse: float, effect: Effect, gap: float) -> bool:
    """Return whether `value` equals `effect` within Monte Carlo error and 3% of `gap`."""
    return abs(value - effect.value) <= 3.5 * math.hypot(mcse, effect.mcse) + 0.03 * abs(gap)


def find_matching_estimand(study: Study, planned: PlannedCandidate, target: Target) -> Match | None:
    """Return the standard estimand that the candidate converges to instead of the truth, if any."""
    question, measures = study.plan.estimand, target.measures
    assert question
    value, mcse = target.asymptotic_value
    gap, is_regression = value - target.truth.value, planned.estimator.capabilities.plain_regression
    for estimand in _iterate_alternatives(study, planned):
        if not (effect := study.compute_other_truth(estimand, min(abs(gap), measures.spread) / 40)):
            continue
        error = abs(value - effect.value)
        is_match = error <= 3 * math.hypot(mcse, effect.mcse) + 1e-7 * abs(
            gap
        ) and error < 0.2 * abs(gap)
        # A regression's weighted average of effects can be near any population's by coincidence,
        # so its bias for that one must be shown to be under the threshold.
        if is_regression and estimand.population != question.population:
            bound = abs((measures.estimate or 0.0) - effect.value) + 2 * math.hypot(
                measures.bias_mcse or 0.0, effect.mcse
            )
            is_match &= bound <= MIN_STANDARDIZED_BIAS * measures.spread
        if is_match:
            return Match(estimand, effect)
    return None


def _iterate_alternatives(study: Study, planned: PlannedCandidate) -> Iterator[Estimand]:
    estimand, types = study.plan.estimand, study.sampler.variable_types
    assert estimand
    kinds = {finding.kind for finding in planned.identification.findings if finding.is_fault}
    if kinds == {FlagKind.MEDIATOR}:
        effect: EffectKind = "direct" if estimand.effect == "total" else "total"
        yield replace(estimand, effect=effect, mediators=(), mediator_value=None)
    if kinds - {FlagKind.NONCOLLAPSIBLE} or study.truths[""].exact:
        return
    if estimand.scale != "difference" and estimand.summary is not Summary.HAZARD:
        yield replace(estimand, conditional=not estimand.conditional)
    if estimand.population:
        yield replace(estimand, population=None)
    (exposure, contrast), *others = estimand.contrasts.items()
    if others or estimand.horizon or not all(isinstance(end, Number | String) for end in contrast):
        return
    for name in (
        planned.keys.get("instruments", ())
        if isinstance(planned.keys.get("instruments"), list)
        else [planned.keys.get("instruments")]
    ):
        if name in types and types[name].is_binary:
            text = f"compliers({quote_name(name)})"
            yield replace(
                estimand, population=Population(PopulationKind.COMPLIERS, text, variable=name)
            )
    for end in reversed(contrast):
        yield restrict_population(
            replace(estimand, population=None), [Infix((Name(exposure), end), ("==",))]
        )


def restrict_population(estimand: Estimand, conditions: list[Expr]) -> Estimand:
    """Return `estimand` in those rows of its population in which all `conditions` hold."""
    if estimand.population and estimand.population.condition:
        conditions = [estimand.population.condition, *conditions]
    condition = (
        conditions[0]
        if len(conditions) == 1
        else Infix(tuple(conditions), ("and",) * (len(conditions) - 1))
    )
    return replace(
        estimand,
        population=Population(PopulationKind.CONDITION, format_expression(condition), condition),
    )


def compute_kept_effect(study: Study, planned: PlannedCandidate, precision: float) -> Match | None:
    """Compute the effect in the rows that the candidate fits.

    Returns None if it fits all rows, reweights them, or keeps them by other rows' values.
    """
    sampler, estimand, regression = study.sampler, study.plan.estimand, planned.estimator.regression
    if (
        not (estimand and regression)
        or regression.weights
        or estimand.horizon
        or planned.keys.get("missing", "drop") != "drop"
    ):
        return None
    if estimand.population and estimand.population.condition is None:
        return None
    references = planned.estimator.references
    names = dict.fromkeys(item.name for item in references if item.name in sampler.missing)
    conditions = [
        *filter(None, (sampler.select, regression.where)),
        *(Prefix("not", sampler.missing[name]) for name in names),
    ]
    if not conditions or any(item.lag for item in references):
        return None
    kept = restrict_population(estimand, conditions)
    if any(
        name not in sampler.variable_types
        for condition in conditions
        for name in collect_names(condition)
    ):
        return None
    effect = study.compute_other_truth(kept, precision)
    return Match(kept, effect) if effect else None


def compute_natural_direct_effect(study: Study) -> Match | None:
    """Compute the natural direct effect, if the question's `direct` effect differs from it."""
    estimand, truth, spec = study.plan.estimand, study.truths[""], study.sampler.spec
    if not estimand or estimand.effect != "direct" or truth.exact or spec.is_temporal:
        return None
    affected = spec.dag.find_descendants(estimand.exposures) - {
        *estimand.exposures,
        *estimand.transforms,
        *spec.direct_nodes,
    }
    mediators = tuple(name for name in spec.dag.get_parents(estimand.outcome) if name in affected)
    natural = replace(estimand, effect="natural_direct", mediators=mediators)
    effect = study.compute_other_truth(natural, truth.mcse) if mediators else None
    return (
        Match(natural, effect)
        if effect and not is_close(truth.value, truth.mcse, effect, truth.value / 3)
        else None
    )
