"""The parts of an analysis record: each candidate's result, the truth and the notes."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from truedag.estimand.definition import Estimand
from truedag.estimand.scale import Summary
from truedag.flags import Status
from truedag.messages import analysis_notes
from truedag.messages.estimand import describe_truth, format_contrast_value, name_estimand
from truedag.simulation.streams import RandomStreams
from truedag.simulation.survival import compute_event_fractions
from truedag.study.classification import classify_candidate
from truedag.study.context import Study
from truedag.study.evidence import EFFECT_TERM, Evidence
from truedag.study.other_estimands import compute_natural_direct_effect
from truedag.study.plan import PlannedCandidate
from truedag.study.records import CandidateResult, Suggestion, TruthRecord
from truedag.study.runner import ReplicateRunner

_CURVE_REPLICATES = 100
_CURVE_ROWS = 50_000
_MAX_SE_RATIO = 1.3  # of the reported standard error to the estimates' sd


def add_curves[Result: CandidateResult](
    study: Study, result: Result, planned: PlannedCandidate
) -> Result:
    """Return `result` with the curves of the candidate's fits to the first few data sets."""
    estimand, estimator = planned.identification.estimand, planned.estimator
    if (
        study.is_preview
        or not estimand
        or result.estimate is None
        or planned.candidate.python_object is not None
    ):
        return result
    capabilities = estimator.capabilities
    if estimand.summary is Summary.MEAN and (
        capabilities.plain_regression or capabilities.selects_terms
    ):
        return result
    count = max(
        1,
        min(
            max(20, study.replicates // 10),
            _CURVE_REPLICATES,
            _CURVE_ROWS // study.sampler.structure.n,
        ),
    )
    columns = ReplicateRunner(study.sampler, {"": planned}, study.seed).list_required_columns()
    batch = study.sampler.sample_batch(
        RandomStreams(study.seed, study.sampler.structure.n, 0, count), columns
    )
    with np.errstate(all="ignore"):
        return replace(result, curves=tuple(estimator.fit(batch, estimand).compute_curves()))


def build_truth_record(study: Study, estimand: Estimand) -> TruthRecord:
    """Build the record of the question's `estimand` and its true value."""
    effect, outcome_type = study.truths[EFFECT_TERM], study.sampler.variable_types[estimand.outcome]
    low, high = next(iter(estimand.contrasts.values()))
    fractions: tuple[float | None, ...] = None, None
    if (
        outcome_type.is_event_time
        and f"{estimand.outcome}_event" in study.sampler.spec.derived_columns
    ):
        fractions = compute_event_fractions(study.sampler, estimand.outcome, study.seed)
    return TruthRecord(
        value=effect.value,
        mcse=None if math.isnan(effect.mcse) else effect.mcse,
        exact=effect.exact,
        settled=effect.settled,
        scale=estimand.scale,
        contrast=(format_contrast_value(low), format_contrast_value(high)),
        exposures=estimand.exposures,
        outcome=estimand.outcome,
        effect=estimand.effect,
        horizon=estimand.horizon,
        words=describe_truth(estimand, effect, outcome_type),
        name=name_estimand(estimand, outcome_type),
        ratio=math.exp(effect.value)
        if estimand.scale != "difference" and abs(effect.value) < 50
        else None,
        population=estimand.population.text if estimand.population else None,
        conditional=estimand.conditional,
        summary=estimand.summary.value,
        time_horizon=estimand.time_horizon,
        mediators=estimand.mediators,
        censored=fractions[0],
        event_fraction=fractions[1],
    )


def list_notes(
    study: Study,
    evidence: Mapping[str, Evidence],
    results: Sequence[CandidateResult],
    truth: TruthRecord | None,
    prevalence: float | None,
) -> list[str]:
    """Return the notes on the analysis as a whole. `prevalence` is a binary outcome's mean."""
    sampler, plan, estimand = study.sampler, study.plan, study.plan.estimand
    notes = analysis_notes.describe_model(
        sampler.spec, bool(plan.proposals and plan.proposals.is_truncated)
    )
    if (
        sampler.spec.drops_rows
        or sampler.missing
        or any(item.identification.drops_rows for item in plan.candidates.values())
    ):
        row_counts = {result.name: result.rows for result in results}
        is_terminal = bool(estimand and sampler.spec.nodes[estimand.outcome].terminal)
        notes += analysis_notes.describe_kept_rows(
            row_counts, sampler.structure.n, estimand, is_terminal=is_terminal
        )
    notes += [
        analysis_notes.describe_retest(name, term, target.measures.bias or 0.0, target.retest_bias)
        for name, item in evidence.items()
        for term, target in item.targets.items()
        if target.retest_bias is not None
    ]
    if not (estimand and truth):
        return notes
    notes += [
        analysis_notes.describe_unexplained_bias(
            item.name, item.limit, plan.candidates[item.name].estimator
        )
        for item in results
        if item.valid is None and item.has_unexplained_bias(study.replicates)
    ]
    notes += [
        analysis_notes.describe_conservative_errors(item.name, item.model_se / item.spread)
        for item in results
        if item.status is Status.SOUND
        and item.model_se
        and item.spread
        and item.model_se > _MAX_SE_RATIO * item.spread
        and (item.coverage or 0) > 0.98
        and study.replicates >= 100
    ]
    effect = study.truths[EFFECT_TERM]
    notes += analysis_notes.iterate_truth_notes(sampler, estimand, effect, prevalence)
    if truth.censored is not None and truth.event_fraction is not None:
        notes.append(analysis_notes.describe_censoring(truth.censored, truth.event_fraction))
    if not study.is_preview and (natural := compute_natural_direct_effect(study)):
        notes.append(analysis_notes.describe_natural_effect(natural.estimand, natural.effect))
    return notes


def build_suggestion(study: Study, evidence: Evidence, origin: str | None) -> Suggestion:
    """Build the result of a repair of the candidate `origin`; a learner is stored as its repr."""
    keys = json.loads(json.dumps(evidence.planned.keys, default=repr))
    suggestion = Suggestion(
        **vars(classify_candidate(study, evidence, None)), candidate=keys, repairs=origin
    )
    return add_curves(study, suggestion, evidence.planned)
