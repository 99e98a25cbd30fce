"""What the simulation stages have measured for a candidate, as the input of classification."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy.special import bdtr

from truedag.estimand.definition import Estimand
from truedag.estimation.estimates import Estimates, Failure
from truedag.flags import Finding
from truedag.simulation.effect import Effect
from truedag.study.measures import (
    MAX_FAILURE_FRACTION,
    MAX_HARMLESS_FAILURE_FRACTION,
    MIN_COVERAGE,
    Measures,
    Replicates,
    compute_measures,
)
from truedag.study.plan import PlannedCandidate

EFFECT_TERM = ""  # the key of the question's effect, beside the terms of [recover]

type Draws = Mapping[str, Replicates]  # by term


@dataclass(frozen=True)
class Match:
    """An estimand other than the question's, with its computed value."""

    estimand: Estimand
    effect: Effect


@dataclass(frozen=True)
class Limit:
    """The probability limit of an estimate.

    Attributes
    ----------
    value, mcse
        The limit, and its Monte Carlo error.
    is_inconsistent
        Whether it differs from the truth.
    exact
        Whether it was computed from the equations rather than simulated.
    kept
        The effect in the rows that the candidate fits, if that differs from the truth.
    is_due_to_selection
        Whether the selection of rows accounts for all of the difference from the truth.
    """

    value: float
    mcse: float
    is_inconsistent: bool
    exact: bool = False
    kept: Match | None = None
    is_due_to_selection: bool = False


@dataclass(frozen=True)
class Target:
    """One estimated quantity: the question's effect, or a `term` of [recover].

    Attributes
    ----------
    term, truth, measures, limit
        The quantity, its true value, the estimates' performance, and their limit if it is known.
    retest_bias
        The bias in fresh replicates, if they refuted an apparent one.
    is_borderline
        Whether a bias passes, but is so near the threshold that another seed could flag it.
    match
        Another estimand that the candidate estimates.
    trend_violations
        For a regression that is a difference in differences, the finding that trends differ.
    """

    term: str
    truth: Effect
    measures: Measures
    limit: Limit | None = None
    retest_bias: float | None = None
    is_borderline: bool = False
    match: Match | None = None
    trend_violations: tuple[Finding, ...] = ()

    @property
    def is_off_target(self) -> bool:
        """Whether the estimates are biased, or converge to another value than the truth."""
        return bool(self.measures.biased or (self.limit and self.limit.is_inconsistent))

    @property
    def asymptotic_value(self) -> tuple[float, float]:
        """The limit if it is known, or else the study's estimate, and its Monte Carlo error."""
        if self.limit:
            return self.limit.value, self.limit.mcse
        return self.measures.estimate or 0.0, self.measures.bias_mcse or 0.0


@dataclass(frozen=True)
class Evidence:
    """One candidate's estimates over the replicates, and their comparison with each truth.

    Attributes
    ----------
    planned, estimates
        The candidate, and its result in each replicate.
    draws, targets
        By term.
    diagnostics
        The findings of the estimator's own statistics and assumptions.
    """

    planned: PlannedCandidate
    estimates: Estimates
    draws: Draws
    targets: Mapping[str, Target]
    diagnostics: tuple[Finding, ...] = ()

    @property
    def has_known_cause(self) -> bool:
        """Whether the graph or the estimator's diagnostics already explain any bias."""
        return self.planned.has_graph_fault or any(item.is_fault for item in self.diagnostics)

    @property
    def has_borderline_coverage(self) -> bool:
        """Whether the coverage passes, but is so low that another seed could flag it."""
        coverage, count = self.measures.coverage, int(np.count_nonzero(self.estimates.failure == 0))
        if coverage is None or self.measures.undercovers:
            return False
        covered_count = round(coverage * count)
        return bool(
            bdtr(covered_count, count, MIN_COVERAGE) < 0.35
            and bdtr(covered_count, count, 0.95) < 0.001
        )

    @property
    def is_borderline(self) -> bool:
        """Whether the bias, the coverage or the fraction of failed fits is near its threshold."""
        failure_fraction = np.mean(self.estimates.failure != 0)
        return (
            bool(failure_fraction > MAX_HARMLESS_FAILURE_FRACTION / 3)
            or self.has_borderline_coverage
            or any(item.is_borderline for item in self.targets.values())
        )

    @property
    def measures(self) -> Measures:
        """The measures of the question's effect; undefined ones without a question."""
        return self.targets[EFFECT_TERM].measures if EFFECT_TERM in self.targets else Measures()

    @property
    def failure_counts(self) -> dict[str, int]:
        """The number of failed fits, by the lowercase name of the `Failure`."""
        counts = enumerate(np.bincount(self.estimates.failure).tolist())
        return {Failure(code).name.lower(): count for code, count in counts if code and count}

    @property
    def has_few_failures(self) -> bool:
        """Whether the successful fits represent all replicates."""
        return bool(np.mean(self.estimates.failure != 0) <= MAX_FAILURE_FRACTION)


def collect_draws(estimates: Estimates) -> Draws:
    """Return the replicates of the effect and of each term that `estimates` contains."""
    return {
        term: Replicates.from_estimate(estimate, estimates.failure)
        for term, estimate in {EFFECT_TERM: estimates.effect, **estimates.terms}.items()
        if estimate is not None
    }


def measure_targets(
    draws: Draws, truths: Mapping[str, Effect], magnitude: float
) -> dict[str, Target]:
    """Compare `draws` with `truths`, by term. The effect is a target even without draws."""
    return {
        term: Target(
            term,
            truth,
            compute_measures(draws[term], truth, magnitude) if term in draws else Measures(),
        )
        for term, truth in truths.items()
        if term in draws or term == EFFECT_TERM
    }
