"""The settings that every stage of one analysis shares, and the simulations that they request."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

from truedag.errors import TruedagError
from truedag.estimand.definition import Estimand
from truedag.estimation.estimates import Estimates
from truedag.parallel import Workers
from truedag.simulation.effect import Effect, compute_true_effect
from truedag.simulation.sampler import Sampler
from truedag.study.formula_edits import CandidateKeys
from truedag.study.plan import AnalysisPlan, PlannedCandidate
from truedag.study.runner import ReplicateRunner

_MAX_OTHER_TRUTH_ROWS = 1_000_000
# Rough costs of one replicate, in those of a plain regression. They are constants, not timings, so
# that a seeded result is reproducible.
_IMPUTATION_COST = 4.0
_SMOOTH_COST = 4.0
_GENERALIZED_MIXED_COST = 6.0


def _estimate_fit_cost(planned: PlannedCandidate) -> float:
    cost, regression = 1.0, planned.estimator.regression
    if regression and planned.keys.get("missing") == "impute":
        cost *= _IMPUTATION_COST
    if regression and regression.formula.smooths:
        cost *= _SMOOTH_COST
    if regression and regression.formula.random and not regression.response_family.is_least_squares:
        cost *= _GENERALIZED_MIXED_COST
    return cost


@dataclass(eq=False)
class Study:
    """One analysis in progress.

    Attributes
    ----------
    sampler
        The model, compiled for the study's n.
    plan
        The estimand and the candidates.
    replicates, seed, workers
        The number of data sets, the seed of every stage's streams, and where replicates run.
    is_preview
        Whether to run no simulation beyond the replicates and the truth.
    truths
        By term, once the truth stage has run.
    magnitude
        The typical absolute value of the outcome, which sets the floating-point tolerance.
    rejected_keys
        The normalized keys of each repair that was simulated and failed. No hint offers them.
    extra_replicates
        The work of `simulate_candidate` so far, in data sets of the study's size and cost.
    """

    sampler: Sampler
    plan: AnalysisPlan
    replicates: int
    seed: int
    workers: Workers
    is_preview: bool = False
    truths: dict[str, Effect] = field(default_factory=dict)
    magnitude: float = 1.0
    rejected_keys: list[CandidateKeys] = field(default_factory=list)
    extra_replicates: float = 0.0
    _other_truths: dict[str, Effect | None] = field(default_factory=dict)

    def simulate_candidate(
        self,
        planned: PlannedCandidate,
        count: int,
        purpose: str,
        terms: Collection[str] = (),
        sampler: Sampler | None = None,
    ) -> Estimates:
        """Fit one candidate to `count` data sets of the streams `purpose`, from any `sampler`."""
        sampler = sampler or self.sampler
        relative_cost = _estimate_fit_cost(planned) / max(
            map(_estimate_fit_cost, self.plan.candidates.values())
        )
        self.extra_replicates += (
            max(1.0, relative_cost) * count * sampler.structure.n / self.sampler.structure.n
        )
        runner = ReplicateRunner(sampler, {"": planned}, self.seed, terms, purpose)
        return runner.run(count, replace(self.workers, progress=None))[""]

    def compute_other_truth(
        self, estimand: Estimand, precision: float, skip: int = 0
    ) -> Effect | None:
        """Compute the value of another estimand; None if the model gives it no settled value."""
        if (key := repr((estimand, skip))) not in self._other_truths:
            try:
                effect = compute_true_effect(
                    self.sampler,
                    estimand,
                    self.seed,
                    precision or None,
                    _MAX_OTHER_TRUTH_ROWS,
                    skip=skip,
                )
            except TruedagError:
                effect = None
            self._other_truths[key] = effect if effect and effect.settled else None
        return self._other_truths[key]
