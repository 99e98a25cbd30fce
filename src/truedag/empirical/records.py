"""The results of work on real data. Field names are JSON keys, and None means undefined."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from truedag.curves import Curve
from truedag.flags import Flag
from truedag.language.values import Array


@dataclass(frozen=True)
class Coefficient:
    """A coefficient or another fitted parameter, with its 95% interval."""

    term: str
    estimate: float | None
    se: float | None
    statistic: float | None
    p: float | None
    low: float | None
    high: float | None
    ess: float | None = None  # of a posterior's draws
    rhat: float | None = None


@dataclass(frozen=True, kw_only=True)
class Sensitivity:
    """How strong an unmeasured confounder must be to explain an estimate away.

    Each `_limit` is the strength at which the 95% interval reaches no effect.

    Attributes
    ----------
    robustness_value, robustness_value_limit : float or None
        The fraction of the residual variance of both exposure and outcome that it must explain.
    partial_r2 : float or None
        The fraction of the outcome's residual variance that the exposure explains.
    e_value, e_value_limit : float or None
        The risk ratio by which it must be associated with both exposure and outcome.
    """

    robustness_value: float | None = None
    robustness_value_limit: float | None = None
    partial_r2: float | None = None
    e_value: float | None = None
    e_value_limit: float | None = None


@dataclass(frozen=True, kw_only=True)
class CandidateFit(Sensitivity):
    """One candidate's estimate on real data, and the graph's verdict on it.

    It also has the attributes of `Sensitivity`.

    Attributes
    ----------
    valid : bool or None
        Whether the graph identifies the estimand; None if no graphical condition applies.
    flags : tuple of Flag
        Faults and notes.
    rows, dropped : int
        The counts of rows that were and were not fitted.
    estimate, se, low, high, p : float or None
        The estimate of the estimand, its standard error, 95% interval and p-value.
    coefficient : float or None
        The exposure's coefficient, if it has exactly one.
    ess, rhat : float or None
        MCMC diagnostics of the estimate.
    ratio : float or None
        The exponential of an estimate on a logarithmic scale.
    curves : tuple of Curve
        The data of the method's own plots.
    """

    name: str
    formula: str
    method: str
    family: str | None = None
    errors: str | None = None  # the kind of standard error
    valid: bool | None
    flags: tuple[Flag, ...]
    adjusted: tuple[str, ...]
    proposed: bool
    failure: str | None = None  # why there is no estimate
    rows: int = 0
    dropped: int = 0
    estimate: float | None = None
    se: float | None = None
    low: float | None = None
    high: float | None = None
    p: float | None = None
    coefficient: float | None = None
    aic: float | None = None
    ess: float | None = None
    rhat: float | None = None
    terms: tuple[Coefficient, ...] = ()
    statistics: Mapping[str, float | None] = field(default_factory=dict)
    ratio: float | None = None
    curves: tuple[Curve, ...] = ()
    # A posterior, as (chains, draws) for each term and for the estimand.
    draws: Mapping[str, Array] | None = field(default=None, repr=False, compare=False)

    @property
    def faults(self) -> tuple[Flag, ...]:
        """The flags that count against the candidate."""
        return tuple(flag for flag in self.flags if flag.is_fault)


@dataclass(frozen=True)
class EstimandRecord:
    """The estimand of a fit, with its description in `words`."""

    exposures: tuple[str, ...]
    outcome: str
    effect: str
    scale: str
    contrast: tuple[str, str]
    horizon: int
    words: str
    name: str = "ATE"
    population: str | None = None
    mediators: tuple[str, ...] = ()
    conditional: bool = False
    summary: str = "mean"
    time_horizon: float | None = None


@dataclass(frozen=True, kw_only=True)
class FitRecord:
    """The result of fitting every candidate to one table."""

    title: str
    data: str  # the file's name, if there is one
    rows: int
    missing: Mapping[str, int]  # by column
    seed: int
    estimand: EstimandRecord | None
    candidates: tuple[CandidateFit, ...]
    notes: tuple[str, ...]
    advice: str
    spec: Mapping[str, Any]
    read_options: Mapping[str, Any] = field(default_factory=dict)  # those that were set


@dataclass(frozen=True)
class IndependenceTest:
    """The test of whether `x` and `y` are independent, conditional on `given`."""

    x: str
    y: str
    given: tuple[str, ...]
    rows: int
    effect: float  # the partial correlation; with a factor of several levels, the canonical one
    shape: str  # "trend", or "curve" where one variable follows the other's distance from its mean
    p: float
    p_holm: float = 1.0
    rejected: bool = False


@dataclass(frozen=True)
class UntestedImplication:
    """An implied independence that could not be tested."""

    x: str
    y: str
    given: tuple[str, ...]
    reason: str


@dataclass(frozen=True)
class MissingEdge:
    """An edge that would explain some rejected independencies."""

    parent: str
    child: str
    directed: bool  # False where the other direction explains the data as well
    explains: int  # rejected independencies


@dataclass(frozen=True, kw_only=True)
class GraphTestRecord:
    """The result of testing a graph on one table."""

    title: str
    data: str
    rows: int
    missing: Mapping[str, int]
    alpha: float
    tests: tuple[IndependenceTest, ...]
    untested: tuple[UntestedImplication, ...]
    missing_edges: tuple[MissingEdge, ...]
    capped: bool  # whether the graph implies more than was tried
    notes: tuple[str, ...]
