"""Kaplan-Meier and Aalen-Johansen estimates of a risk, with optional propensity weights."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from pydantic import Field

from truedag.curves import Curve
from truedag.errors import format_list
from truedag.estimand.definition import Estimand
from truedag.estimand.scale import Summary
from truedag.estimation.batch import Batch
from truedag.estimation.design.groups import get_groups
from truedag.estimation.design.matrix import Design
from truedag.estimation.design.model_data import ModelData
from truedag.estimation.estimates import Estimates, Failure, add_failure
from truedag.estimation.inference.fitted_model import (
    ContrastPrediction,
    FittedModel,
    Linearization,
    RowAverage,
)
from truedag.estimation.inference.sandwich import ClusterDependence, Dependence
from truedag.estimation.inference.standardization import (
    standardize_effect,
)
from truedag.estimation.regression import Regression
from truedag.estimation.survival.curves import compute_survival_curves
from truedag.estimation.survival.follow_up import evaluate_event_times
from truedag.estimation.survival.hazard_model import BEYOND_FOLLOW_UP, LATE_ENTRY
from truedag.estimation.survival.product_limit import ProductLimit
from truedag.estimation.survival.risk_sets import EventTimes
from truedag.estimators.base import (
    CandidateGraphProtocol,
    Capabilities,
    EstimatorFit,
    EstimatorOptions,
    Feature,
    IdentificationCheck,
)
from truedag.estimators.binary_exposure import get_codes
from truedag.estimators.composite import merge_failures
from truedag.estimators.follow_up import diagnose_follow_up
from truedag.estimators.formula_estimator import FormulaEstimator
from truedag.estimators.weighting.propensity import PropensityEstimator, PropensityOptions
from truedag.estimators.weighting.propensity_fit import PropensityFit, compute_overlap_statistics
from truedag.flags import Finding
from truedag.language.syntax import Name, collect_names, quote_name
from truedag.language.values import Array


class KaplanMeierOptions(PropensityOptions):
    """The keys of `kaplan_meier`."""

    propensity: str | list[str] = Field(
        [], description='A logistic model of the exposure, such as "x ~ z", that weights the rows.'
    )


@dataclass(eq=False)
class KaplanMeierFit(FittedModel):
    """A curve for each end of the contrast. It has no parameters, only each row's influence.

    Attributes
    ----------
    data : ModelData
    times : EventTimes
        Its strata are 0 at the low end and 1 at the high end.
    propensities : list of PropensityFit
    cluster : str or None
    """

    data: ModelData
    times: EventTimes
    propensities: list[PropensityFit]
    cluster: str | None

    @cached_property
    def curves(self) -> ProductLimit:
        """The product-limit estimator of both arms."""
        return ProductLimit(self.times)

    @cached_property
    def dependence(self) -> Dependence:
        """The clustering of the rows, if any."""
        if self.cluster is None:
            return Dependence()
        groups = get_groups(self.data.frame.batch, self.cluster)
        return ClusterDependence(groups, groups.count_nonempty(self.times.weights))

    def predict_contrast(self, estimand: Estimand, average: RowAverage) -> ContrastPrediction:
        """Estimate each arm's risk or restricted mean, which is the prediction for every row."""
        horizon, is_high, weights = estimand.time_horizon, self.times.strata, self.times.weights
        assert horizon is not None
        assert is_high is not None
        assert weights is not None
        integrate = estimand.summary is Summary.RESTRICTED_MEAN
        contributions, influence = self.curves.estimate_risk(horizon, integrate=integrate)
        low, high = (np.vecdot(contributions, arm)[:, None] for arm in (1 - is_high, is_high))
        if integrate:
            low, high, influence = horizon - low, horizon - high, -influence

        def linearize(low_weights: Array, high_weights: Array) -> Linearization:
            low_total, high_total = (
                np.broadcast_to(each, influence.shape).sum(1, keepdims=True)
                for each in (low_weights, high_weights)
            )
            terms = (influence * np.where(is_high, high_total, low_total))[:, None]
            corrections = (each.compute_influence_correction(terms) for each in self.propensities)
            return Linearization(np.zeros((len(terms), 0)), sum(corrections, terms)[:, 0])

        is_empty = (np.vecdot(weights, is_high) == 0) | (np.vecdot(weights, 1 - is_high) == 0)
        failure = np.where(is_empty, Failure.TOO_FEW_ROWS, Failure.NONE).astype(np.int8)
        failure = add_failure(failure, ~self.times.event.any(1), Failure.NO_EVENTS)
        failure = merge_failures(failure, *(each.failure for each in self.propensities))
        return ContrastPrediction(low, high, linearize, failure)

    def compute_influence(self, contrasts: Array) -> Array:
        """Return zeros, as there are no parameters."""
        return np.zeros((*contrasts.shape[:2], 1))


class KaplanMeierEstimator(PropensityEstimator):
    """The difference between the survival curves of the rows at each end of the contrast."""

    name = "kaplan_meier"
    summary = "Compares survival curves: Kaplan-Meier, or Aalen-Johansen under competing events."
    options_type = KaplanMeierOptions
    capabilities = Capabilities(
        unsupported=(Feature.RANDOM_EFFECTS, Feature.SMOOTHS),
        effects=("total",),
        summaries=(Summary.RISK, Summary.RESTRICTED_MEAN),
        conditional=False,
        custom_families=True,
        competing_risks=True,
    )

    def __init__(
        self, regression: Regression, options: EstimatorOptions, location: str = ""
    ) -> None:
        super().__init__(regression, options, location)
        self.reject_learner_role("outcome")
        formula = regression.formula
        if formula.survival is None:
            raise self.build_error(
                "requires an event time as the response",
                "Write Surv(time, event) ~ x, with no family.",
            )
        if not isinstance(formula.survival.event, Name):  # such as status == 1, which has no code 2
            self.capabilities = replace(self.capabilities, competing_risks=False)
        if formula.strata or formula.onset or formula.offsets or regression.se == "hac":
            raise self.build_error(
                'does not support strata(), after(), offset() or se = "hac"',
                "Remove the key method, to fit a Cox model.",
            )

    def validate_estimand(self, estimand: Estimand) -> None:
        """Also require two fixed exposure values, and a formula of the exposure alone."""
        if estimand.summary is Summary.HAZARD:
            raise self.build_error(
                "estimates a risk, not a hazard ratio",
                "Add a horizon to [question], or remove the key method.",
            )
        base = PropensityEstimator if self.propensity_models else FormulaEstimator
        base.validate_estimand(self, estimand)
        self.regression.plan_contrast(estimand)
        exposures = " + ".join(map(quote_name, estimand.exposures))
        if others := {
            item.name: None
            for item in self.regression.formula.references
            if item.name not in estimand.contrasts
        }:
            covariates = " + ".join(map(quote_name, others))
            raise self.build_error(
                f"takes the exposure alone in its formula, not {format_list(others)}",
                f'Move covariates to propensity = "{exposures} ~ {covariates}".',
            )
        if any(collect_names(end) for contrast in estimand.contrasts.values() for end in contrast):
            raise self.build_error(
                f"compares two fixed values of {exposures}, but the contrast is a shift",
                "Name two of its values, as in contrast = [0, 1], or remove the key method.",
            )

    def fit_chunk(
        self, batch: Batch, estimand: Estimand | None, terms: Collection[str]
    ) -> EstimatorFit:
        """Fit any propensities, and then the weighted curve of each arm."""
        if estimand is None:
            raise self.build_error(
                "has no coefficients", "Ask a question: name an exposure, an outcome and a horizon."
            )
        assert estimand.time_horizon is not None
        data = self.regression.build_data(batch, self.references)
        if missing := {*estimand.exposures} - {
            item.name for item in data.design.formula.references
        }:
            raise self.build_error(
                f"requires {format_list(sorted(missing))} in its formula", "Write it after the ~."
            )
        propensities = self.fit_propensities(batch, estimand)
        is_low, is_high = (_find_arm(batch, estimand, side) for side in (0, 1))
        weights = (data.frame.ones if data.weights is None else data.weights) * (is_low | is_high)
        for propensity in propensities:
            weights = weights * propensity.weights
        condition = estimand.population and estimand.population.condition
        if condition and not propensities and estimand.population_side is None:
            if {*collect_names(condition)} & {*estimand.exposures}:
                raise self.build_error(
                    "requires a propensity for a population that the exposure defines",
                    'Add one, if only "x ~ 1".',
                )
            weights = weights * data.frame.evaluate_condition(condition)
        times = evaluate_event_times(data.design.formula, data.frame, weights, 1)
        is_used = np.broadcast_to(weights > 0, times.stop.shape)
        times = replace(
            times,
            stop=times.stop * is_used,
            event=times.event & is_used,
            strata=np.broadcast_to(is_high * 1, times.stop.shape),
            competing=None if times.competing is None else times.competing & is_used,
        )
        model = KaplanMeierFit(data, times, propensities, self.regression.cluster)
        effect, failure = standardize_effect(model, estimand)
        statistics = {
            LATE_ENTRY: times.starts_late(estimand.time_horizon) * 1.0,
            "events": times.event.sum(1) * 1.0,
            BEYOND_FOLLOW_UP: model.curves.risk_sets.exceeds_follow_up(estimand.time_horizon) * 1.0,
        }
        if propensities:
            statistics |= compute_overlap_statistics(propensities)
        statistics = {
            key: np.broadcast_to(value, len(failure)) for key, value in statistics.items()
        }
        if effect.df is not None:
            effect = replace(effect, df=np.broadcast_to(effect.df, len(failure)))

        def compute_curves() -> tuple[Curve, ...]:
            balance = (
                curve
                for each in propensities[-1:]
                for curve in each.compute_balance_curves(each.weights)
            )
            return *compute_survival_curves(model, estimand), *balance

        row_counts = np.broadcast_to(data.frame.row_counts, len(failure))
        return EstimatorFit(
            Estimates(failure, row_counts, effect, statistics=statistics),
            compute_curves=compute_curves,
        )

    def count_cells(self, design: Design, estimand: Estimand | None) -> int:
        """Return the approximate number of floats that sorting and weighting a replicate needs."""
        return (16 + 2 * len(self.references)) * design.frame.batch.row_count

    def check_identification(
        self, graph: CandidateGraphProtocol, estimand: Estimand
    ) -> IdentificationCheck:
        """Apply the adjustment criterion to the covariates of the propensity, if there is one."""
        base = PropensityEstimator if self.propensity_models else FormulaEstimator
        return base.check_identification(self, graph, estimand)

    def diagnose_estimates(self, estimates: Estimates) -> tuple[Finding, ...]:
        """Report a horizon beyond the follow-up, and any violation of positivity."""
        return (
            super().diagnose_estimates(estimates)
            if self.propensity_models
            else diagnose_follow_up(estimates)
        )


def _find_arm(batch: Batch, estimand: Estimand, side: int) -> Array:
    """Return whether each row's exposures are at the low (`side` 0) or high (1) end."""
    values, is_member = estimand.evaluate_contrast(batch.columns, side), np.ones((1, 1), bool)
    for name in estimand.exposures:
        is_member = is_member & (get_codes(batch.columns[name]) == get_codes(values[name]))
    return is_member
