"""Inverse probability weighting, for one exposure or several in sequence."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from truedag.estimand.definition import Estimand
from truedag.estimand.population import PopulationKind
from truedag.estimand.scale import Summary
from truedag.estimation.batch import Batch
from truedag.estimation.design.model_data import ModelData
from truedag.estimation.estimates import Estimate
from truedag.estimation.regression import Regression
from truedag.estimation.regression_fit import RegressionFit
from truedag.estimators.base import Capabilities, EstimatorFit, EstimatorOptions, Feature
from truedag.estimators.composite import merge_failures
from truedag.estimators.formula_estimator import compute_outcome_curves
from truedag.estimators.local_estimands import fix_held_variables
from truedag.estimators.weighting.propensity import PropensityEstimator
from truedag.estimators.weighting.propensity_fit import PropensityFit, compute_overlap_statistics
from truedag.language.values import Array


@dataclass(eq=False)
class WeightedFit(RegressionFit):
    """A fit whose sandwich stacks the outcome's and the propensities' estimating equations."""

    propensities: Sequence[PropensityFit] = ()

    def compute_influence(self, contrasts: Array, levels: Array | None = None) -> Array:
        """Add the influence of estimating the weights."""
        influence = super().compute_influence(contrasts, levels)
        corrections = (each.compute_influence_correction(influence) for each in self.propensities)
        return sum(corrections, influence)

    @cached_property
    def parameters(self) -> dict[str, Estimate]:
        """Empty: weighted residuals do not estimate scale parameters."""
        return {}


class IpwEstimator(PropensityEstimator):
    """The formula, fitted with each row weighted by 1 / P(its own exposures | covariates).

    For a subpopulation, the weights are multiplied by P(in the population | covariates).
    """

    name = "ipw"
    summary = "Weights each row by the inverse probability of its observed exposure."
    capabilities = Capabilities(
        unsupported=(Feature.RANDOM_EFFECTS, Feature.SMOOTHS),
        effects=("total", "direct", "indirect", "natural_direct", "controlled_direct"),
        populations=(None, PopulationKind.CONDITION, PopulationKind.COMPLIERS),
        summaries=tuple(Summary),
        custom_families=True,
    )

    def __init__(
        self, regression: Regression, options: EstimatorOptions, location: str = ""
    ) -> None:
        # A beta likelihood fits the mean of logit(y), which weights would balance instead of y's.
        family = regression.response_family.mean_family or regression.family
        super().__init__(replace(regression, family=family), options, location)
        self.reject_learner_role("outcome")

    def fit_chunk(
        self, batch: Batch, estimand: Estimand | None, terms: Collection[str]
    ) -> EstimatorFit:
        """Fit the propensities, and then the weighted outcome model."""
        propensities = self.fit_propensities(batch, estimand)
        data = self.regression.build_data(batch, self.references)
        weights = data.frame.ones if data.weights is None else data.weights
        for propensity in propensities:
            weights = weights * propensity.weights
        fit = self.fit_weighted(replace(data, weights=weights), propensities, WeightedFit)
        estimates = fit.summarize(
            estimand and fix_held_variables(estimand),
            terms,
            compute_overlap_statistics(propensities),
        )
        last = propensities[-1]
        return EstimatorFit(
            replace(estimates, detail=last.learned.detail if last.learned else ""),
            compute_curves=lambda: (
                *compute_outcome_curves(fit, estimand),
                *last.compute_balance_curves(last.weights),
            ),
        )

    def fit_weighted(
        self,
        data: ModelData,
        propensities: Sequence[PropensityFit],
        build_fit: Callable[..., WeightedFit],
    ) -> RegressionFit:
        """Fit the outcome model to `data`, and convert it with `build_fit`, a `WeightedFit` class.

        A family with its own solver keeps its own fit, whose sandwich takes the weights as known.
        """
        fit = self.regression.fit_data(data)
        failures = (propensity.failure for propensity in propensities)
        fit.solution.failure = merge_failures(*failures, fit.failure)
        if fit.family.has_own_solver:
            return fit
        return build_fit(
            fit.data, fit.solution, fit.family, fit.link, fit.se_type, fit.cluster, propensities
        )
