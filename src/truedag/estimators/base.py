"""The `Estimator` interface: options, capabilities, fitting and the graphical condition."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, ClassVar, Literal, Protocol

from pydantic import BaseModel, ConfigDict, Field

from truedag.curves import Curve
from truedag.estimand.definition import Estimand
from truedag.estimand.population import PopulationKind
from truedag.estimand.scale import SCALES, Summary
from truedag.estimation.batch import Batch
from truedag.estimation.estimates import Estimates
from truedag.estimation.formula.parser import Formula
from truedag.estimation.formula.references import VariableReference
from truedag.estimation.regression import Regression
from truedag.estimation.regression_fit import RegressionFit
from truedag.flags import Finding
from truedag.graph.dag import Dag
from truedag.language.values import Array

EFFECT = "(effect)"  # the estimand's key among term names; no term can have this name
INCLUSION_PREFIX = "kept:"  # of the public statistics of selection estimators


class EstimatorOptions(BaseModel):
    """The keys of a candidate's table that its estimator defines. These apply to every one."""

    model_config = ConfigDict(strict=True, extra="forbid", frozen=True, defer_build=True)

    missing: Literal["drop", "impute", "weight"] = Field(
        default="drop",
        description="Whether incomplete rows are dropped, imputed, or offset by weights.",
    )
    imputations: int | None = Field(
        default=None, ge=2, le=1000, description="The number of completed data sets; by default 10."
    )
    auxiliary: str | list[str] = Field(
        default_factory=list,
        description="Further variables or terms for the imputation or missingness models.",
    )


class Feature(Enum):
    """A feature of a `Regression` that an estimator may not support."""

    RANDOM_EFFECTS = auto()
    SMOOTHS = auto()
    WEIGHTS = auto()
    CUSTOM_SE = auto()
    NO_INTERCEPT = auto()
    NON_GAUSSIAN = auto()


@dataclass(frozen=True)
class Capabilities:
    """What an estimator does and supports. Callers test these, never its type or name.

    Attributes
    ----------
    plain_regression
        Its estimates are exactly those of `Estimator.regression`, so that results about
        regressions (analytic limits, deletion tests, interpretation of coefficients) apply.
    selects_terms
        It selects or shrinks covariates, and reports a ``kept:`` statistic for each.
    corrects_group_means
        ``between()`` terms are corrected for the sampling error of group means.
    corrects_measurement_error
        Classical measurement error in the exposure need not bias it.
    unsupported
        The features that it rejects. No remedy may propose them.
    effects
        The values of `Estimand.effect` that it estimates.
    populations
        The kinds of `Estimand.population` that it accepts; None is all rows.
    summaries, scales
        The values of `Estimand.summary` and `Estimand.scale` that it estimates.
    conditional
        It estimates conditional effects on a nonlinear scale.
    custom_families
        It accepts families with their own solver, such as the survival and ordinal ones.
    competing_risks
        It treats a competing event as such, and not as censoring.
    handles_missing
        It corrects for missing values, instead of dropping the incomplete rows.
    identified_by_assumptions
        Its identification condition is `Estimator.check_assumptions`, not a graphical one.
    """

    plain_regression: bool = False
    selects_terms: bool = False
    corrects_group_means: bool = False
    corrects_measurement_error: bool = False
    unsupported: Collection[Feature] = ()
    effects: Collection[str] = ("total", "direct", "indirect")
    populations: Collection[PopulationKind | None] = (None, PopulationKind.CONDITION)
    summaries: Collection[Summary] = (Summary.MEAN,)
    scales: Collection[str] = tuple(SCALES)
    conditional: bool = True
    custom_families: bool = False
    competing_risks: bool = False
    handles_missing: bool = False
    identified_by_assumptions: bool = False


@dataclass(frozen=True)
class IdentificationCheck:
    """The result of a graphical identification condition.

    Attributes
    ----------
    valid
        Whether the condition holds; None if the graph cannot decide.
    findings
        The violations and notes.
    adjustment_set
        The graph nodes that the candidate conditions on.
    """

    valid: bool | None
    findings: tuple[Finding, ...] = ()
    adjustment_set: frozenset[str] = frozenset()


@dataclass(frozen=True)
class EstimatorFit:
    """Everything that one pass of an estimator over a batch computes.

    Attributes
    ----------
    estimates
        The effect, the requested terms and the diagnostics of each replicate.
    model
        The regression behind predictions and residuals; None if the estimator has none.
    draws
        Posterior draws of shape (replicates, chains, draws), keyed by term and by `EFFECT`.
    compute_curves
        Returns the series of the estimator's own plot, averaged over the replicates.
    """

    estimates: Estimates
    model: RegressionFit | None = None
    draws: Mapping[str, Array] | None = None
    compute_curves: Callable[[], tuple[Curve, ...]] = tuple


class Simulator(Protocol):
    """The model's data under interventions."""

    def simulate(self, interventions: Mapping[str, Any], replicate_count: int) -> Batch:
        """Return all nodes, with the same noise under any `interventions`."""


class CandidateGraphProtocol(Protocol):
    """The graph on which one candidate is checked: unrolled in time, with selection and groups."""

    @property
    def dag(self) -> Dag:
        """The graph, including a node for each selection condition."""

    @property
    def exposures(self) -> tuple[str, ...]:
        """The exposures' nodes in the question's order, followed by their transforms."""

    @property
    def outcome(self) -> str:
        """The outcome's node."""

    @property
    def effect(self) -> str:
        """The value of `Estimand.effect`."""

    @property
    def selected(self) -> frozenset[str]:
        """The nodes that are conditioned on because only some rows are fitted."""

    def get_node(self, name: str, lag: int = 0) -> str:
        """Return the node of the variable `name` at `lag`."""

    def get_adjustment_set(self, formula: Formula) -> frozenset[str]:
        """Return the nodes, other than exposures, that `formula` conditions on."""

    def check_adjustment_set(self, nodes: Iterable[str], /) -> IdentificationCheck:
        """Apply the adjustment criterion to `nodes`."""

    def get_determined_nodes(self, name: str) -> frozenset[str]:
        """Return the nodes that `name` determines: for a group, all that are constant in it."""

    def get_measured_node(self, node: str) -> str | None:
        """Return the node of which `node` is an error-prone measurement, if any."""

    def get_dag_without_absorbed(self, nodes: Iterable[str]) -> Dag:
        """Return `dag`, with a node latent if its only proxy is a factor that absorbs `nodes`."""

    def without_missingness(self) -> CandidateGraphProtocol:
        """Return the graph of the same candidate on complete data."""

    def check_missing_at_random(self, nodes: Iterable[str], /) -> tuple[Finding, ...]:
        """Return the violations of missingness at random, given the used `nodes`."""


class Estimator(ABC):
    """The procedure that maps a batch of data sets to estimates for one candidate.

    Instances are immutable and picklable, and `estimate` runs on several threads at once.

    Attributes
    ----------
    name
        The value of the candidate's ``method`` key.
    summary
        A one-sentence description.
    options_type
        The pydantic model of its own candidate keys.
    capabilities
        What it does and supports.
    regression
        The outcome model. None only for a user's function.
    location
        The candidate's location in the spec, for error messages.
    """

    name: str
    summary: str
    options_type: ClassVar[type[EstimatorOptions]] = EstimatorOptions
    capabilities: Capabilities = Capabilities()
    regression: Regression | None = None
    options: EstimatorOptions
    location: str = ""

    @property
    def formula(self) -> Formula | None:
        """The formula of `regression`, if there is one."""
        return self.regression.formula if self.regression else None

    @property
    @abstractmethod
    def references(self) -> tuple[VariableReference, ...]:
        """Every variable that the estimator needs from the data."""

    @abstractmethod
    def fit(
        self, batch: Batch, estimand: Estimand | None, terms: Collection[str] = ()
    ) -> EstimatorFit:
        """Fit all replicates of `batch` in one pass, and keep the fitted model.

        Parameters
        ----------
        batch
            The data sets.
        estimand
            The effect to estimate; None to estimate only `terms`.
        terms
            The coefficients and fitted parameters to report; ``"*"`` requests all.

        Raises
        ------
        TruedagError
            If the estimator cannot estimate `estimand`, or the data are of the wrong type.
        """

    def estimate(
        self, batch: Batch, estimand: Estimand | None, terms: Collection[str] = ()
    ) -> Estimates:
        """Return the estimates of `fit`, in bounded memory and without keeping the model."""
        return self.fit(batch, estimand, terms).estimates

    def check_identification(
        self, graph: CandidateGraphProtocol, estimand: Estimand
    ) -> IdentificationCheck:
        """Decide from `graph` whether the estimator identifies `estimand`.

        It is called only if the formula contains every exposure. The default is undecided.
        """
        return IdentificationCheck(None)

    def check_assumptions(self, simulator: Simulator, estimand: Estimand) -> tuple[Finding, ...]:
        """Return the violations, in the model itself, of assumptions that no graph shows."""
        return ()

    def diagnose_estimates(self, estimates: Estimates) -> tuple[Finding, ...]:
        """Return the findings in the estimator's own statistics, over all replicates."""
        return ()


def get_inclusion_statistics[T](statistics: Mapping[str, T]) -> dict[str, T]:
    """Return the `statistics` that say how often a variable was selected, keyed by variable."""
    prefix = INCLUSION_PREFIX
    return {k.removeprefix(prefix): v for k, v in statistics.items() if k.startswith(prefix)}
