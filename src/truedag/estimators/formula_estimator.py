"""The base class of estimators that are specified by a regression formula."""

from abc import abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from truedag.curves import Curve
from truedag.errors import TruedagError, format_list
from truedag.estimand.definition import Estimand
from truedag.estimand.population import PopulationKind
from truedag.estimation.batch import Batch
from truedag.estimation.chunking import CHUNK_CELLS, estimate_in_chunks, get_chunk_size
from truedag.estimation.design.matrix import Design
from truedag.estimation.estimates import Estimates
from truedag.estimation.formula.references import VariableReference
from truedag.estimation.regression import Regression
from truedag.estimation.regression_fit import RegressionFit
from truedag.estimators.base import (
    CandidateGraphProtocol,
    Estimator,
    EstimatorFit,
    EstimatorOptions,
    Feature,
    IdentificationCheck,
)
from truedag.estimators.binary_exposure import BinaryExposure
from truedag.estimators.local_estimands import qualify_for_compliers
from truedag.estimators.option_parsing import parse_terms
from truedag.flags import Finding
from truedag.language.syntax import Name
lazy from truedag.estimation.survival.curves import compute_survival_curves
lazy from truedag.estimators.follow_up import diagnose_follow_up

_METHOD_BY_POPULATION: Mapping[PopulationKind | None, str] = {
    PopulationKind.COMPLIERS: "iv",
    PopulationKind.CUTOFF: "rd",
}
_FEATURE_ERRORS = {
    Feature.RANDOM_EFFECTS: ("does not support random effects", "Remove the random term."),
    Feature.SMOOTHS: ("does not support smooths", "Use poly() instead of s()."),
    Feature.WEIGHTS: ("does not support weights", "Remove the key weights."),
    Feature.CUSTOM_SE: ("computes its own standard errors", "Remove the key se."),
    Feature.NO_INTERCEPT: ("requires an intercept", "Remove -1 or 0 from the formula."),
    Feature.NON_GAUSSIAN: (
        "requires the gaussian family, not {family}",
        'Choose another method, or set family = "gaussian" for a response of one column.',
    ),
}


class FormulaEstimator(Estimator):
    """An estimator with an outcome regression. Subclasses implement `fit_chunk`.

    Parameters
    ----------
    regression
        The candidate's formula, family, link, standard errors, row filter and weights.
    options
        An instance of `options_type`.
    location
        The candidate's location in the spec, for error messages.

    Raises
    ------
    TruedagError
        If `regression` has a feature in `Capabilities.unsupported`.
    """

    regression: Regression
    variable_families: Mapping[str, str] = frozendict()  # set by `build_estimator`

    def __init__(
        self, regression: Regression, options: EstimatorOptions, location: str = ""
    ) -> None:
        self.regression, self.options, self.location = regression, options, location
        is_present = {
            Feature.RANDOM_EFFECTS: regression.formula.random,
            Feature.SMOOTHS: regression.formula.smooths,
            Feature.WEIGHTS: regression.weights,
            Feature.CUSTOM_SE: regression.se != "model",
            Feature.NO_INTERCEPT: not regression.formula.intercept,
            Feature.NON_GAUSSIAN: not regression.response_family.is_least_squares,
        }
        for feature in filter(is_present.get, self.capabilities.unsupported):
            message, hint = _FEATURE_ERRORS[feature]
            raise self.build_error(message.format(family=regression.family), hint)
        if regression.response_family.has_own_solver and not self.capabilities.custom_families:
            raise self.build_error(
                f"does not support the {regression.family} family",
                'Only a regression, "ipw" and "matching" do, for a total effect. Ask for that, '
                "or for an effect on a numeric outcome, such as an indicator of the event.",
            )

    @classmethod
    def find_option_references(
        cls, options: EstimatorOptions, location: str = ""
    ) -> tuple[VariableReference, ...]:
        """Return the variables that `options` name, including the auxiliary ones."""
        terms = parse_terms(options.auxiliary, "auxiliary", location)
        auxiliary = (reference for term in terms for reference in term.references)
        return (*cls.find_method_references(options, location), *auxiliary)

    @classmethod
    def find_method_references(
        cls, options: EstimatorOptions, location: str = ""
    ) -> tuple[VariableReference, ...]:
        """Return the variables of the estimator's own options, such as a propensity formula."""
        return ()

    @cached_property
    def references(self) -> tuple[VariableReference, ...]:
        """The variables of `regression` and of `options`."""
        option_references = self.find_method_references(self.options, self.location)
        return tuple(dict.fromkeys(self.regression.references + option_references))

    @abstractmethod
    def fit_chunk(
        self, batch: Batch, estimand: Estimand | None, terms: Collection[str]
    ) -> EstimatorFit:
        """Implement `fit`, with `estimand` validated and NumPy's warnings suppressed.

        If every referenced column is shared by all replicates, one replicate may be returned.
        """

    def fit(
        self, batch: Batch, estimand: Estimand | None, terms: Collection[str] = ()
    ) -> EstimatorFit:
        """Validate `estimand`, and fit all of `batch` as one chunk."""
        if estimand:
            self.validate_estimand(estimand)
        with np.errstate(all="ignore"):
            return self.fit_chunk(batch, estimand, terms)

    def estimate(
        self, batch: Batch, estimand: Estimand | None, terms: Collection[str] = ()
    ) -> Estimates:
        """Fit `batch` in chunks whose size follows from `count_cells`."""
        chunk_size = get_chunk_size(
            batch,
            self,
            lambda probe: self.count_cells(self.regression.build_data(probe).design, estimand),
            CHUNK_CELLS,
        )
        return estimate_in_chunks(
            batch, lambda chunk: self.fit(chunk, estimand, terms).estimates, chunk_size
        )

    def count_cells(self, design: Design, estimand: Estimand | None) -> int:
        """Return the approximate number of floats that one replicate of `design` needs."""
        width = len(design.columns) + 1
        return width * (design.frame.batch.row_count + 2 * width)

    def validate_estimand(self, estimand: Estimand) -> None:
        """Raise `TruedagError`, naming the nearest method, if `capabilities` exclude `estimand`."""
        capabilities, population = self.capabilities, estimand.population
        kind = population.kind if population else None
        if estimand.effect not in capabilities.effects:
            supported = format_list(capabilities.effects, "or")
            reason = f"estimates the {supported} effect, not the {estimand.effect} effect"
        elif kind not in capabilities.populations:
            rows = f'population = "{population.text}"' if population else "all rows"
            reason = f"cannot estimate the effect for {rows}"
        elif estimand.summary not in capabilities.summaries:
            reason = f"cannot estimate an effect on the {estimand.summary} of {estimand.outcome}"
        elif estimand.scale not in capabilities.scales:
            reason = f"cannot estimate an effect on the {estimand.scale} scale"
        elif (
            estimand.conditional and estimand.scale != "difference" and not capabilities.conditional
        ):
            reason = f"cannot estimate a conditional effect on the {estimand.scale} scale"
        else:
            return
        nearest = _METHOD_BY_POPULATION.get(kind, "regression")
        if estimand.mediators:
            nearest = "mediation"
        hints = [] if nearest == self.name else [f'Set method = "{nearest}".']
        if None not in capabilities.populations:
            hints.append('To keep this method, set population = "cutoff(r, 0)" in [question].')
        elif "total" not in capabilities.effects and not estimand.mediators:
            hints.append("To keep this method, ask for such an effect, and name its mediator.")
        elif estimand.scale not in capabilities.scales:
            hints.append('To keep this method, set scale = "difference" in [question].')
        raise self.build_error(reason, " ".join(hints) or "Remove that key from [question].")

    def require_linear_response(self) -> None:
        """Raise `TruedagError` for a formula that a linear fit would misread."""
        if self.regression.formula.binomial_counts or self.regression.formula.offsets:
            raise self.build_error(
                "is linear, and takes no cbind() or offset()",
                'Use the outcome itself, with family = "gaussian".',
            )

    def require_plain_response(self, estimand: Estimand) -> None:
        """Raise `TruedagError` unless the response is the untransformed outcome."""
        plan = self.regression.plan_contrast(estimand)
        if not isinstance(plan.outcome, Name) or plan.outcome_is_failures or plan.changes_trials:
            raise self.build_error(
                f"requires {estimand.outcome} itself as the response",
                "Write it untransformed before the ~, and choose a family for its distribution.",
            )

    def check_identification(
        self, graph: CandidateGraphProtocol, estimand: Estimand
    ) -> IdentificationCheck:
        """Apply the adjustment criterion to the formula's covariates."""
        check = graph.check_adjustment_set(graph.get_adjustment_set(self.regression.formula))
        return qualify_for_compliers(check, estimand)

    def diagnose_estimates(self, estimates: Estimates) -> tuple[Finding, ...]:
        """Report a horizon beyond the follow-up, for an event time."""
        return diagnose_follow_up(estimates) if self.regression.response_family.is_survival else ()

    def get_exposure(self, estimand: Estimand | None) -> str:
        """Return the question's first exposure or, without one, the formula's first variable."""
        names = (
            estimand.exposures if estimand else [r.name for r in self.regression.formula.references]
        )
        if not names:
            raise self.build_error("needs the exposure in the formula", "Write outcome ~ exposure.")
        return names[0]

    def encode_exposure(self, batch: Batch, name: str) -> BinaryExposure:
        """Return the coding of the exposure `name`, or raise `TruedagError` if it is not binary."""
        if name not in batch.columns or not (exposure := BinaryExposure.from_batch(batch, name)):
            raise self.build_error(
                f"needs an exposure with two values, but {name} takes more",
                "Adjust by regression, or ask about a node that dichotomizes it.",
            )
        return exposure

    def reject_learner_role(self, role: str) -> None:
        """Raise `TruedagError` if the key ``learner`` names `role`, a model that is not used."""
        learner = getattr(self.options, "learner", None)
        if isinstance(learner, Mapping) and role in learner:
            hint = f'Remove "{role}" from learner, or set method = "aipw".'
            raise self.build_error(f"takes no learner for the {role}", hint)

    def build_error(self, message: str, hint: str) -> TruedagError:
        """Return an error located at the formula, with the estimator's name before `message`."""
        return TruedagError(f"{self.name} {message}", self.regression.formula.response.span, hint)


def compute_outcome_curves(fit: RegressionFit, estimand: Estimand | None) -> tuple[Curve, ...]:
    """Return the standardized survival curves of `fit`, if it models an event time."""
    return compute_survival_curves(fit, estimand) if estimand and fit.family.is_survival else ()


def with_robust_errors(regression: Regression) -> Regression:
    """Return `regression` with HC3 standard errors in place of model-based ones."""
    return replace(regression, se="hc3") if regression.se == "model" else regression


def compute_median_statistic(estimates: Estimates, statistic: str) -> float:
    """Return the upper median of `statistic` over the successful fits; NaN if there are none."""
    values = estimates.statistics.get(statistic, np.full(len(estimates.failure), np.nan))
    values = values[(estimates.failure == 0) & ~np.isnan(values)]
    return float(np.sort(values)[len(values) // 2]) if len(values) else np.nan


def create_generators(batch: Batch, count: int, *key: int) -> list[np.random.Generator]:
    """Return a generator for each of the first `count` replicates of `batch`.

    A replicate's stream depends only on the seed, its index and `key`, and not on the chunking.
    """
    indices = range(batch.first_replicate, batch.first_replicate + count)
    return [np.random.Generator(np.random.SFC64([batch.seed, index, *key])) for index in indices]
