"""The frozen results of a study. Their field names are the keys of the JSON."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from truedag.curves import Curve
from truedag.flags import Flag, FlagKind, Status, classify_status
from truedag.study.measures import MAX_FAILURE_FRACTION, Measures, Replicates

FORMAT = 1
# The faults that do not explain a bias.
NON_CAUSES = frozenset([FlagKind.FAILED_FITS, FlagKind.UNSTABLE, FlagKind.UNDERCOVERAGE])


@dataclass(frozen=True, kw_only=True)
class TruthRecord:
    """The true effect, and the estimand that it is the value of.

    Attributes
    ----------
    value, mcse
        The effect and its Monte Carlo error, which is None if it could not be estimated.
    exact
        Whether it was computed from the equations rather than simulated.
    settled
        Whether the simulation converged. If not, no bias is claimed.
    scale, contrast, exposures, outcome, effect, horizon
        The question's keys, with defaults filled in.
    words
        A sentence such as "Raising x by 1 raises y by 0.750 (exact).".
    name, ratio
        The field's name for the estimand, such as "ATT", and exp(`value`) on a log scale.
    population, conditional, summary, time_horizon, mediators
        The question's other keys; `time_horizon` is the `horizon` of an event time.
    censored, event_fraction
        For an event time, the fractions of rows that are censored and that have the event.
    """

    value: float
    mcse: float | None
    exact: bool
    settled: bool
    scale: str
    contrast: tuple[str, str]
    exposures: tuple[str, ...]
    outcome: str
    effect: str
    horizon: int
    words: str
    name: str = ""
    ratio: float | None = None
    population: str | None = None
    conditional: bool = False
    summary: str = "mean"
    time_horizon: float | None = None
    mediators: tuple[str, ...] = ()
    censored: float | None = None
    event_fraction: float | None = None


@dataclass(frozen=True)
class CoefficientMeaning:
    """Whether a covariate's coefficient is its "total" or "direct" effect, "both" or "neither"."""

    variable: str
    meaning: str


@dataclass(frozen=True)
class SelectionFrequency:
    """The fraction of replicates in which a selection method keeps a variable, and its role."""

    variable: str
    share: float
    role: str


@dataclass(frozen=True, kw_only=True)
class CandidateResult(Measures):
    """One candidate's verdict, with the `Measures` of its estimates of the effect.

    Attributes
    ----------
    name, formula, method, family
        The candidate. A Python function has no family.
    verdict
        The kinds of its faults or, with none, its `status`.
    valid
        Whether the graph identifies the estimand; None if no graphical condition applies.
    flags
        Its faults and notes.
    adjusted
        The nodes that it conditions on.
    proposed, oracle
        Whether the graph proposed it, and whether it uses a latent node.
    limit, limit_exact
        The estimate's probability limit, if it was computed, and whether that is exact.
    failed, failures
        The number of failed fits, in all and by cause.
    rows
        The mean number of rows in a fit.
    aic_best
        The fraction of replicates in which AIC selects it.
    coefficient, coefficients
        The mean of the exposure's coefficient, and the interpretation of the others.
    kept
        For a selection method, how often it keeps each variable.
    statistics
        The median of each of the method's own diagnostics.
    matches
        The name of another estimand that it was computed to estimate instead, such as "LATE".
    curves
        Its event-study, discontinuity, balance or survival curves, over a few replicates.
    """

    name: str
    formula: str
    method: str
    family: str | None
    verdict: str
    valid: bool | None
    flags: tuple[Flag, ...]
    adjusted: tuple[str, ...]
    proposed: bool
    oracle: bool
    limit: float | None
    limit_exact: bool
    failed: int
    failures: Mapping[str, int]
    rows: float
    aic_best: float | None
    coefficient: float | None
    coefficients: tuple[CoefficientMeaning, ...]
    kept: tuple[SelectionFrequency, ...]
    statistics: Mapping[str, float | None]
    matches: str | None = None
    curves: tuple[Curve, ...] = ()

    @property
    def faults(self) -> tuple[Flag, ...]:
        """The flags that count against the candidate."""
        return tuple(flag for flag in self.flags if flag.is_fault)

    @property
    def status(self) -> Status:
        """The verdict as an enum."""
        has_estimate = self.estimate is not None
        return classify_status(
            self.flags, valid=self.valid, biased=self.biased, has_estimate=has_estimate
        )

    @property
    def faulty(self) -> bool:
        """Whether the candidate has a fault, is biased or is invalid."""
        return self.status in (Status.FAULTY, Status.BIASED)

    def has_unexplained_bias(self, replicates: int) -> bool:
        """Return whether it is biased, and neither a flag nor its failed fits give the cause."""
        has_few_failures = self.failed <= MAX_FAILURE_FRACTION * replicates
        return (
            bool(self.biased)
            and has_few_failures
            and {flag.kind for flag in self.faults} <= NON_CAUSES
        )


@dataclass(frozen=True, kw_only=True)
class Suggestion(CandidateResult):
    """A repaired candidate that was simulated and found sound.

    Attributes
    ----------
    candidate
        Its keys, as an entry of [candidates].
    repairs
        The name of the listed candidate that it is an edit of; None if the graph proposed it.
    """

    candidate: Mapping[str, Any]
    repairs: str | None = None


@dataclass(frozen=True)
class RepairAttempt:
    """An edited candidate that was simulated and was not sound, with the kinds of its faults."""

    call: str
    faults: tuple[str, ...]

    @property
    def verdict(self) -> str:
        """The kinds of its faults, as in `CandidateResult`."""
        return ", ".join(self.faults)


@dataclass(frozen=True, kw_only=True)
class RecoveryResult(Measures):
    """The `Measures` of one candidate's estimates of a term of [recover], with its limit."""

    candidate: str
    term: str
    truth: float
    limit: float | None = None


@dataclass(frozen=True, kw_only=True)
class StudyRecord:
    """What repeats a study: the package versions, the spec as plain data, and the seed."""

    versions: Mapping[str, str]
    spec: Mapping[str, Any]
    title: str
    seed: int


@dataclass(frozen=True, kw_only=True)
class AnalysisRecord(StudyRecord):
    """The result of one analysis.

    Attributes
    ----------
    n, replicates
        The rows in a data set, before selection, and the number of data sets.
    truth
        None if the spec only recovers parameters.
    recommended, advice
        The name of the candidate to use, if any, and the closing advice.
    notes
        Sentences on the analysis as a whole.
    candidates, recovery
        The results for the effect, and for the terms of [recover].
    graph, lagged
        The graph as dagitty text, and each lagged edge as (parent, child, lag).
    suggestion, attempts
        If no listed candidate is sound: the repair that is, and those that were not.
    true_curves
        The model's own curves, to compare with the candidates'.
    solved_params
        The value of each param that is solved for a target.
    draws
        Every replicate's estimate, by candidate and term; the term "" is the effect.
    """

    n: int
    replicates: int
    truth: TruthRecord | None
    recommended: str | None
    advice: str
    notes: tuple[str, ...]
    candidates: tuple[CandidateResult, ...]
    recovery: tuple[RecoveryResult, ...]
    graph: str
    lagged: tuple[tuple[str, str, int], ...]
    suggestion: Suggestion | None = None
    attempts: tuple[RepairAttempt, ...] = ()
    true_curves: tuple[Curve, ...] = ()
    solved_params: Mapping[str, float] = field(default_factory=dict)
    draws: Mapping[tuple[str, str], Replicates] = field(
        default_factory=dict, compare=False, repr=False
    )

    @property
    def results(self) -> tuple[CandidateResult, ...]:
        """The rows of the table: the listed candidates, and then any suggestion."""
        return (*self.candidates, *filter(None, [self.suggestion]))

    @property
    def passes(self) -> bool:
        """For `--strict`: no listed candidate is faulty or, with none, some proposal is not."""
        if listed := [candidate for candidate in self.candidates if not candidate.proposed]:
            return not any(candidate.faulty for candidate in listed)
        return any(not (candidate.faulty or candidate.oracle) for candidate in self.candidates)


@dataclass(frozen=True)
class SweepCell:
    """The analysis at one combination of n and params."""

    settings: Mapping[str, float | int]
    analysis: AnalysisRecord


@dataclass(frozen=True, kw_only=True)
class SweepRecord(StudyRecord):
    """The result of a sweep, with the last varied setting changing fastest."""

    cells: tuple[SweepCell, ...]


@dataclass(frozen=True)
class PowerPoint:
    """The simulated power at one sample size; `value` is that in the search's unit."""

    n: int
    power: float
    power_mcse: float
    value: float | None = None


@dataclass(frozen=True, kw_only=True)
class SampleSize:
    """One candidate's result in a power search.

    Attributes
    ----------
    name, formula
        The candidate.
    n, low, high
        The sample size and its 95% Monte Carlo interval; None if the target is unreachable.
    power
        At `n`, or else at the largest size that was simulated.
    valid, biased, verdict, flags
        As in `CandidateResult`, at `n`; `flags` has only the faults.
    message
        A caveat, or the reason that there is no `n`.
    curve
        Every size that was simulated.
    value, value_low, value_high
        The answer and its interval in the search's unit: rows, clusters, cluster size or a param.
    truth
        The true effect at the answer.
    events
        For an event time, the expected number of events at the answer.
    """

    name: str
    formula: str
    n: int | None
    low: int | None
    high: int | None
    power: float | None
    valid: bool | None
    biased: bool | None
    verdict: str
    flags: tuple[Flag, ...]
    message: str
    curve: tuple[PowerPoint, ...]
    value: float | None = None
    value_low: float | None = None
    value_high: float | None = None
    truth: TruthRecord | None = None
    events: float | None = None

    @property
    def status(self) -> Status:
        """The verdict as an enum."""
        return classify_status(self.flags, valid=self.valid, biased=self.biased, has_estimate=True)


@dataclass(frozen=True, kw_only=True)
class PowerRecord(StudyRecord):
    """The result of a power search.

    Attributes
    ----------
    target
        The requested power.
    start, max_n
        The n at which the search began, and its upper bound.
    replicates
        Per step; None if the search chose them.
    truth
        The true effect at the answer of the first sound candidate, or else of the first with one.
    candidates
        Each candidate's sample size.
    over, unit
        What the search varied (None for n), and the label of each answer's `value`.
    alpha
        The level of the two-sided test.
    """

    target: float
    start: int
    max_n: int
    replicates: int | None
    truth: TruthRecord
    candidates: tuple[SampleSize, ...]
    over: str | None = None
    unit: str = "n"
    alpha: float = 0.05
