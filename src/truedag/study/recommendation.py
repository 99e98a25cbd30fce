"""The choice of the candidate that an analysis recommends, and its closing advice."""

import math
from collections.abc import Mapping, Sequence

from truedag.flags import FlagKind, Status
from truedag.messages import analysis_notes
from truedag.messages.design_advice import format_design_advice
from truedag.spec.equations import find_draws
from truedag.study.evidence import EFFECT_TERM, Evidence
from truedag.study.plan import AnalysisPlan
from truedag.study.records import CandidateResult, RepairAttempt

_MILD_FAULTS = {FlagKind.SMALL_SAMPLE, FlagKind.UNDERCOVERAGE}


def _rank_error(result: CandidateResult, evidence: Evidence) -> tuple[float, ...]:
    if not evidence.measures.spread and evidence.planned.identification.estimand is None:
        errors = [target.measures.rmse or 0.0 for term, target in evidence.targets.items() if term]
        return True, -len(errors), sum(errors)
    return False, result.estimate is None, math.hypot(result.bias or 0.0, result.spread)


def find_best_candidate(
    results: Sequence[CandidateResult], evidence: Mapping[str, Evidence]
) -> CandidateResult | None:
    """Return the candidate without a fault that has the lowest RMSE, a clearly sound one first."""
    usable = [
        item
        for item in results
        if not item.oracle
        and item.status in (Status.SOUND, Status.NO_BIAS_SEEN, Status.BIAS_UNKNOWN)
    ]
    has_question = any(item.planned.identification.estimand for item in evidence.values())
    return min(
        (item for item in usable if item.estimate is not None or not has_question),
        key=lambda item: (
            item.status is not Status.SOUND,
            evidence[item.name].is_borderline,
            *_rank_error(item, evidence[item.name]),
        ),
        default=None,
    )


def format_call(evidence: Evidence) -> str:
    """Return the candidate's formula and keys, or the name of its Python function."""
    candidate = evidence.planned.candidate
    return candidate.name if candidate.function else candidate.call_text


def advise_without_solution(
    plan: AnalysisPlan,
    results: Sequence[CandidateResult],
    evidence: Mapping[str, Evidence],
    attempts: Sequence[RepairAttempt] | None,
) -> str:
    """Return what was tried and what is left, when nothing is sound.

    `attempts` is None if no repair was sought.
    """

    def rank_faults(result: CandidateResult) -> tuple[float, ...]:
        is_far_off = abs((result.coverage or 0) - 0.95) > 0.2
        return (
            result.estimate is None,
            bool(result.biased),
            len(result.faults),
            is_far_off,
            *_rank_error(result, evidence[result.name]),
        )

    usable = [item for item in results if not item.oracle and item.status != Status.NO_ESTIMATE]
    # No remedy helps if the terms determine the exposure in every data set.
    collinear = [
        item for item in usable if item.estimate is None and [*item.failures] == ["collinear"]
    ]
    nearest = [item for item in usable if item.valid and item not in collinear]
    if not plan.proposals:
        nearest = [
            item
            for item in usable
            if {flag.kind for flag in item.faults} <= _MILD_FAULTS and item.faults
        ]
    if not (nearest or plan.proposals):
        return analysis_notes.NO_RECOVERY_ADVICE
    kinds, nearest_call, population = (
        [kind for item in attempts or () for kind in item.faults],
        None,
        None,
    )
    if nearest:
        best = min(nearest, key=rank_faults)
        kinds, nearest_call = (
            [str(flag.kind) for flag in best.faults],
            (format_call(evidence[best.name]), best.verdict),
        )
        population = _find_kept_population(plan, evidence[best.name])
    elif plan.proposals and not attempts:
        criterion = "is sound" if any(item.valid is None for item in usable) else "is valid"
        design = plan.proposals.suggest_alternative_design(
            [item.adjusted for item in collinear if item.valid]
        )
        # After a search, a design that was never simulated is one that its estimator refused.
        if attempts is None or not design.remedies:
            return format_design_advice(design, criterion)
        kinds = [str(flag.kind) for item in usable for flag in item.faults]
    tried = [(item.call, item.verdict) for item in attempts or ()]
    return analysis_notes.format_unsolved_advice(
        nearest_call, tried, kinds, population, has_groups=bool(plan.spec.groups)
    )


def _find_kept_population(plan: AnalysisPlan, evidence: Evidence) -> str | None:
    """Return the `population` whose effect the candidate estimates, or whose rows it fits."""
    target = evidence.targets.get(EFFECT_TERM)
    if (
        target
        and target.match
        and (matched := target.match.estimand.population)
        and plan.estimand
        and matched != plan.estimand.population
    ):
        return matched.text
    kept = target.limit.kept if target and target.limit else None
    population = kept.estimand.population if kept and kept.estimand is not plan.estimand else None
    if population and population.condition and not any(find_draws(population.condition)):
        return population.text
    return None
