"""Augmented inverse probability weighting (Robins, Rotnitzky and Zhao 1994)."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from truedag.estimand.definition import Estimand
from truedag.estimand.population import PopulationKind
from truedag.estimation.batch import Batch
from truedag.estimation.design.model_data import ModelData
from truedag.estimation.inference.counterfactual_design import ContrastDesign
from truedag.estimation.inference.fitted_model import ContrastPrediction, Linearization, RowAverage
from truedag.estimation.regression import Regression
from truedag.estimators.base import Capabilities, EstimatorFit, EstimatorOptions, Feature
from truedag.estimators.composite import (
    CompositeModel,
    build_counterfactual_design,
    get_term_failures,
    merge_failures,
)
from truedag.estimators.learners import LearnedPredictions, accepts_response, predict_with_learner
from truedag.estimators.weighting.propensity import PropensityEstimator
from truedag.estimators.weighting.propensity_fit import PropensityFit, compute_overlap_statistics
from truedag.language.values import Array


@dataclass(eq=False)
class _AugmentedModel(CompositeModel):
    """Predictions plus the mean weighted residual. The variance holds if one model is correct."""

    propensity: PropensityFit
    learned: LearnedPredictions | None  # replaces the predictions of `outcome_fit`

    def predict_contrast(self, estimand: Estimand, average: RowAverage) -> ContrastPrediction:
        fit, data, propensity = self.outcome_fit, self.data, self.propensity
        trials = data.frame.ones if data.trials is None else data.trials
        row_weights, total = propensity.weights * trials, average.total[:, None]
        if propensity.fit.data.weights is not None:
            row_weights = row_weights * propensity.fit.data.weights
        levels, plan = propensity.exposure.get_levels(estimand), fit.plan_contrast(estimand)
        if self.learned:
            design, predictions = None, [(mean, np.zeros(1)) for mean in self.learned.values]
        else:
            design = ContrastDesign(fit.design, plan)
            predictions = [
                fit.link.compute_mean_and_slope(data.fill_masked(eta, 1.0))
                for eta in design.compute_predictors(fit.eta, fit.solution.beta)
            ]
        outcomes, residuals, corrections, slopes = [], [], [], []
        for level, (mean, slope) in zip(levels, predictions, strict=True):
            weights = row_weights * (propensity.fit.data.y == level)
            residuals.append(weights * (data.y - mean))
            corrections.append(residuals[-1].sum(1, keepdims=True) / total)
            outcomes.append(mean * trials + corrections[-1])
            slopes.append(slope * (average.weights * trials - weights))

        def linearize(low_weights: Array, high_weights: Array) -> Linearization:
            # The weights are those of `average`, times one factor for each replicate.
            low, high = (
                each.sum(1, keepdims=True) / total if each.shape[1] > 1 else each
                for each in (low_weights, high_weights)
            )
            residual = low * residuals[0] + high * residuals[1]
            influence = propensity.compute_influence_correction(residual[:, None])[:, 0]
            influence = influence - (low * corrections[0] + high * corrections[1]) * average.weights
            if design is None:
                return Linearization(np.zeros_like(fit.solution.beta), influence + residual)
            # A row with high leverage shrinks its own residual, as HC3 corrects in a regression.
            influence = influence + residual / np.maximum(1 - fit.leverage, 0.1)
            gradient = design.compute_gradient(low * slopes[0], high * slopes[1])
            return Linearization(gradient, influence)

        failure = self.learned.failure if self.learned else get_term_failures(fit, plan.terms)
        failure = merge_failures(propensity.failure, failure)
        return ContrastPrediction(outcomes[0], outcomes[1], linearize, failure)


class AipwEstimator(PropensityEstimator):
    """The doubly robust estimator of one binary exposure's effect. Learners are cross-fitted."""

    name = "aipw"
    summary = "Regression predictions plus weighted residuals: consistent if either model is right."
    capabilities = Capabilities(
        unsupported=(Feature.RANDOM_EFFECTS,),
        populations=(None, PopulationKind.CONDITION, PopulationKind.COMPLIERS),
        conditional=False,
    )

    def __init__(
        self, regression: Regression, options: EstimatorOptions, location: str = ""
    ) -> None:
        super().__init__(regression, options, location)
        self.require_one_exposure()

    def validate_estimand(self, estimand: Estimand) -> None:
        """Also require an untransformed response."""
        super().validate_estimand(estimand)
        self.require_plain_response(estimand)

    def fit_chunk(
        self, batch: Batch, estimand: Estimand | None, terms: Collection[str]
    ) -> EstimatorFit:
        """Fit the propensity and the outcome model to the same rows, and combine them."""
        (propensity,) = self.fit_propensities(batch, estimand)
        fit = self.regression.fit(batch, self.references)
        learned = self._learn_outcomes(fit.data, propensity, estimand) if estimand else None
        model = _AugmentedModel(fit, propensity, learned)
        estimates = model.summarize(estimand, terms, compute_overlap_statistics([propensity]))
        details = (each.detail for each in (propensity.learned, learned) if each and each.detail)
        return EstimatorFit(
            replace(estimates, detail=next(details, "")),
            compute_curves=partial(propensity.compute_balance_curves, propensity.weights),
        )

    def _learn_outcomes(
        self, data: ModelData, propensity: PropensityFit, estimand: Estimand
    ) -> LearnedPredictions | None:
        """Cross-fit the outcome's learner, if there is one, in each exposure group."""
        learner = self.options.get_learner("outcome")
        if learner is not None and not accepts_response(learner, data):
            if learner is not self.options.learner:
                message = (
                    f"has a classifier as its outcome model, but {estimand.outcome} is not 0 or 1"
                )
                raise self.build_error(message, "Use a regressor.")
            learner = None  # a lone classifier is the propensity model
        if learner is None:
            return None
        columns = data.frame.batch.columns
        designs = (
            build_counterfactual_design(data, estimand.evaluate_contrast(columns, side), estimand)
            for side in (0, 1)
        )
        levels = propensity.exposure.get_levels(estimand)
        return predict_with_learner(
            learner,
            data,
            [design.matrix for design in designs],
            training_masks=[propensity.fit.data.y == level for level in levels],
            cluster=self.regression.cluster,
        )
