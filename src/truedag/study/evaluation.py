"""The stages between a candidate's estimates and its classification: measure, retest and limit."""

from dataclasses import replace

import numpy as np

from truedag.estimation.estimates import Estimates
from truedag.estimators.assumptions import check_placebo_effect
from truedag.estimators.reasons import EstimatorReason
from truedag.flags import Finding, FlagKind
from truedag.simulation.effect import compute_true_effect
from truedag.simulation.simulator import InterventionSimulator
from truedag.study.asymptotics import attach_limit
from truedag.study.context import Study
from truedag.study.evidence import (
    EFFECT_TERM,
    Draws,
    Evidence,
    Target,
    collect_draws,
    measure_targets,
)
from truedag.study.measures import (
    BIAS_Z_THRESHOLD,
    MIN_STANDARDIZED_BIAS,
    Measures,
    compute_measures,
)
from truedag.study.other_estimands import find_matching_estimand
from truedag.study.plan import PlannedCandidate

CERTAIN_Z = 6.0  # a bias of more Monte Carlo errors needs no retest
RETEST_Z_THRESHOLD = 2.6  # one-sided
_BORDERLINE_FRACTION = 0.6  # of the threshold for a bias


def measure_candidate(
    study: Study, planned: PlannedCandidate, estimates: Estimates, draws: Draws | None = None
) -> Evidence:
    """Compare `estimates` with each truth, and check the estimator's own assumptions."""
    draws, estimand = draws or collect_draws(estimates), planned.identification.estimand
    diagnostics = planned.estimator.diagnose_estimates(estimates)
    if estimand:
        simulator = InterventionSimulator(study.sampler, study.seed)
        violations = tuple(planned.estimator.check_assumptions(simulator, estimand))
        diagnostics += violations
        if (
            planned.estimator.capabilities.identified_by_assumptions
            and planned.identification.valid is None
        ):
            valid = not any(finding.is_fault for finding in violations)
            planned = replace(planned, identification=replace(planned.identification, valid=valid))
    return Evidence(
        planned,
        estimates,
        draws,
        measure_targets(draws, study.truths, study.magnitude),
        diagnostics,
    )


def investigate_bias(study: Study, evidence: Evidence, *, explains: bool = True) -> Evidence:
    """Retest each bias near the threshold, and find each limit that a verdict depends on.

    Unless `explains`, an apparent bias is neither retested nor explained.
    """
    planned, targets = evidence.planned, {}
    for term, target in evidence.targets.items():
        is_rejected = target.measures.biased and not explains
        if not (evidence.has_known_cause or study.is_preview or is_rejected):
            target = _retest_bias(study, planned, target)
        if not is_rejected:
            target = attach_limit(study, evidence, target)
        seeks_match = explains and term == EFFECT_TERM and not study.is_preview
        if seeks_match and target.is_off_target and planned.estimator.formula:
            target = replace(target, match=find_matching_estimand(study, planned, target))
            if not evidence.has_known_cause:
                target = replace(target, trend_violations=_check_parallel_trends(study, planned))
        targets[term] = target
    return replace(evidence, targets=targets)


def _check_parallel_trends(study: Study, planned: PlannedCandidate) -> tuple[Finding, ...]:
    """Run a placebo test, if the candidate is a regression on unit and period terms."""
    spec, estimand, estimator = (
        study.sampler.spec,
        planned.identification.estimand,
        planned.estimator,
    )
    units = {name for name, group in spec.groups.items() if group.series}
    if not (units and estimand and estimator.formula and estimator.capabilities.plain_regression):
        return ()
    names = {item.name for item in estimator.formula.references if item.role != "group"} - {
        *estimand.exposures
    }
    has_unit_term = any(
        name in units or (name in spec.nodes and spec.nodes[name].per in units) for name in names
    )
    exposure_causes = study.sampler.find_ancestors(estimand.exposures)
    has_period_term = "time" in study.sampler.find_ancestors(names) and "time" in exposure_causes
    if not (
        has_unit_term and has_period_term and spec.variable_types[estimand.exposures[0]].is_binary
    ):
        return ()
    finding = Finding(FlagKind.NONPARALLEL_TRENDS, EstimatorReason.NONPARALLEL_TRENDS)
    return check_placebo_effect(
        estimator, InterventionSimulator(study.sampler, study.seed), estimand, finding
    )


def _retest_bias(study: Study, planned: PlannedCandidate, target: Target) -> Target:
    """Repeat the study and any simulated truth on fresh streams, for a bias near the threshold.

    The bias stands only if the repetition shows it too, with the same sign.
    """
    first, term, truth = target.measures, target.term, target.truth
    if first.biased is None or not first.bias or not first.bias_mcse:
        return target
    threshold = max(BIAS_Z_THRESHOLD * first.bias_mcse, MIN_STANDARDIZED_BIAS * first.spread)
    is_near = _BORDERLINE_FRACTION * threshold < abs(first.bias) < CERTAIN_Z * first.bias_mcse
    if not is_near or first.spread < 1e-9 * study.magnitude:
        return target
    draws = collect_draws(
        study.simulate_candidate(planned, study.replicates, "retest", [term] if term else ())
    )
    if study.plan.estimand and not truth.exact and truth.mcse > 0.1 * first.bias_mcse:
        max_rows = max(2_000_000, study.sampler.structure.n * study.replicates)
        truth = compute_true_effect(
            study.sampler, study.plan.estimand, study.seed ^ 1, truth.mcse * 1.2, max_rows
        )
    second = compute_measures(draws[term], truth, study.magnitude) if term in draws else Measures()
    if second.bias is None or not second.bias_mcse:
        return target
    pooled_bias = abs(first.bias + second.bias) / 2
    is_confirmed = (
        second.bias * float(np.sign(first.bias)) > RETEST_Z_THRESHOLD * second.bias_mcse
        and pooled_bias > MIN_STANDARDIZED_BIAS * first.spread
    )
    biased = bool(first.biased and is_confirmed)
    return replace(
        target,
        measures=replace(first, biased=biased),
        retest_bias=second.bias if first.biased and not biased else None,
        is_borderline=not biased and pooled_bias > _BORDERLINE_FRACTION * threshold,
    )
