"""Comparisons between candidates: AIC, precision, amplification and noncollapsibility."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from truedag.estimand.definition import Estimand
from truedag.estimand.scale import SCALES
from truedag.estimators.base import Estimator
from truedag.flags import Finding, FlagKind
from truedag.language.evaluate import Evaluator
from truedag.language.syntax import Infix, String
from truedag.language.values import Array
from truedag.messages.findings import format_finding
from truedag.messages.simulation_flags import SimulationReason as Reason
from truedag.simulation.sampler import Sampler
from truedag.study.asymptotics import find_fixed_effect_groups
from truedag.study.evidence import EFFECT_TERM, Evidence
from truedag.study.linear_limit import compute_linear_limit
from truedag.study.records import CandidateResult

# A difference is reported only if it exceeds both.
_MIN_RELATIVE_CHANGE = 0.05
_Z_THRESHOLD = 4


def add_comparison_flags(
    sampler: Sampler, evidence: Mapping[str, Evidence], results: Sequence[CandidateResult]
) -> tuple[CandidateResult, ...]:
    """Return `results` with the notes on precision, amplification and noncollapsibility."""
    regressions = [
        result
        for result in results
        if evidence[result.name].planned.estimator.capabilities.plain_regression
        and result.estimate is not None
    ]
    annotated = {result.name: result for result in results}
    for result in regressions:
        findings = (
            _compare_precision(result, regressions),
            _detect_amplification(sampler, evidence[result.name], result, regressions),
            _detect_noncollapsibility(sampler, evidence[result.name], result),
        )
        flags = map(format_finding, filter(None, findings))
        annotated[result.name] = replace(result, flags=(*result.flags, *flags))
    return tuple(annotated.values())


def _is_valid_and_unbiased(result: CandidateResult) -> bool:
    return bool(result.valid and not result.biased and result.spread)


def _compare_precision(
    result: CandidateResult, others: Sequence[CandidateResult]
) -> Finding | None:
    """Compare with the candidates that adjust for a subset, the largest subset first."""
    if not _is_valid_and_unbiased(result):
        return None
    adjustment_set = set(result.adjusted)
    nested = [
        item
        for item in others
        if set(item.adjusted) < adjustment_set and item.family == result.family
    ]
    for other in sorted(
        filter(_is_valid_and_unbiased, nested), key=lambda item: -len(item.adjusted)
    ):
        ratio, error = result.spread / other.spread, (other.empirical_se_mcse or 0) / other.spread
        if abs(math.log(ratio)) > max(_MIN_RELATIVE_CHANGE, _Z_THRESHOLD * error):
            added = tuple(name for name in result.adjusted if name not in other.adjusted)
            details = {"other": other.name, "ratio": ratio}
            return Finding(FlagKind.PRECISION, Reason.PRECISION, added, details=details)
    return None


def _detect_amplification(
    sampler: Sampler, evidence: Evidence, result: CandidateResult, others: Sequence[CandidateResult]
) -> Finding | None:
    amplifiers = evidence.planned.identification.amplifiers
    if not (result.valid is False and result.biased and amplifiers):
        return None
    before, after, margin = (
        compute_linear_limit(sampler, evidence.planned, amplifiers),
        result.limit,
        0.0,
    )
    if before is None or after is None:
        remaining = set(result.adjusted) - set(amplifiers)
        before = next(
            (other.estimate for other in others if set(other.adjusted) == remaining), None
        )
        after, margin = result.estimate, _Z_THRESHOLD * (result.bias_mcse or 0)
    truth = evidence.targets[EFFECT_TERM].truth.value
    if before is None or after is None or abs(after - truth) <= 1.02 * abs(before - truth) + margin:
        return None
    details = {"before": before - truth, "after": after - truth}
    return Finding(FlagKind.AMPLIFICATION, Reason.AMPLIFICATION, amplifiers, details=details)


def _detect_noncollapsibility(
    sampler: Sampler, evidence: Evidence, result: CandidateResult
) -> Finding | None:
    estimator, estimand = evidence.planned.estimator, evidence.planned.identification.estimand
    coefficients, means = evidence.estimates.coefficient, evidence.targets[EFFECT_TERM].truth.means
    if (
        not (estimator.regression and estimator.regression.is_logistic)
        or not (_is_valid_and_unbiased(result) and result.adjusted and result.coefficient)
        # With a dummy for each group, part of the gap can be a real bias (Neyman and Scott, 1948).
        or find_fixed_effect_groups(sampler.spec, estimator)
        or (estimand and estimand.conditional)
        or not (means and all(0 < mean < 1 for mean in means))
        or not (estimand and (step := _get_contrast_step(estimand)))
        or coefficients is None
    ):
        return None
    low, high = map(SCALES["log_odds"].link, means)
    marginal, coefficients = float(high - low) / step, coefficients[evidence.estimates.failure == 0]
    mcse = float(coefficients.std()) / math.sqrt(len(coefficients))
    if abs(result.coefficient) <= (1 + _MIN_RELATIVE_CHANGE) * abs(marginal) + _Z_THRESHOLD * mcse:
        return None
    details = {"coefficient": result.coefficient, "marginal": marginal}
    return Finding(FlagKind.NONCOLLAPSIBLE, Reason.NONCOLLAPSIBLE, result.adjusted, details=details)


def _get_contrast_step(estimand: Estimand) -> float:
    """Return the high minus the low value; 0 if there are several exposures, or if it varies."""
    (name, (low, high)), *others = estimand.contrasts.items()
    if others or isinstance(low, String):
        return float(not others)
    with np.errstate(all="ignore"):
        steps = np.ravel(
            Evaluator({name: np.array([1.0, 2.0])}).evaluate_number(Infix((high, low), ("-",)))
        )
    return float(steps[0]) if np.allclose(steps, steps[0]) else 0.0


def compute_aic_win_fractions(
    sampler: Sampler, evidence: Mapping[str, Evidence]
) -> dict[str, float]:
    """Return how often each candidate has the lowest AIC among those comparable with it.

    Ties are split equally. A candidate that is comparable with no other has no entry.
    """
    aic_by_group: dict[Hashable, dict[str, Array]] = defaultdict(dict)
    for name, item in evidence.items():
        if (aic := item.estimates.aic) is not None:
            key = _get_comparison_key(sampler, item.planned.estimator)
            aic_by_group[key][name] = np.where(item.estimates.failure == 0, aic, np.inf)
    fractions: dict[str, float] = {}
    for aic_by_name in aic_by_group.values():
        if len(aic_by_name) > 1:
            scores = np.array([*aic_by_name.values()])
            wins = (scores <= np.fmin.reduce(scores) + 1e-7) & (scores < np.inf)
            split_wins = wins / np.maximum(wins.sum(axis=0), 1)
            fractions |= zip(aic_by_name, split_wins.mean(axis=1).tolist(), strict=True)
    return fractions


def _get_comparison_key(sampler: Sampler, estimator: Estimator) -> Hashable:
    """Return what fits must share for their AICs to compare: family, response and rows."""
    regression, references = estimator.regression, estimator.references
    assert regression
    formula, lags = regression.formula, frozenset(item.lag for item in references)
    return (
        regression.family,
        formula.response,
        regression.where,
        regression.weights,
        frozenset((item.name, item.lag) for item in references if item.name in sampler.missing),
        lags if sampler.select else max(lags),
        formula.terms if formula.random else None,  # REML needs the same fixed terms
    )
