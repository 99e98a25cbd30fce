"""The default estimator: one regression, standardized to the estimand."""

from collections.abc import Collection
from functools import partial

import numpy as np

from truedag.estimand.definition import Estimand
from truedag.estimand.population import PopulationKind
from truedag.estimand.scale import Summary
from truedag.estimation.batch import Batch
from truedag.estimation.estimates import Estimate, Estimates, Failure, add_failure
from truedag.estimation.inference.standardization import build_population_average
from truedag.estimation.regression import Regression
from truedag.estimators.base import Capabilities, EstimatorFit, EstimatorOptions, Feature
from truedag.estimators.composite import build_counterfactual_design
from truedag.estimators.formula_estimator import FormulaEstimator, compute_outcome_curves
from truedag.estimators.learners import LearnerOptions, accepts_response, predict_with_learner
from truedag.estimators.local_estimands import fix_held_variables


class RegressionEstimator(FormulaEstimator):
    """The candidate's regression as it is written, or a learner on the formula's columns."""

    name = "regression"
    summary = "One regression, standardized to the question's estimand."
    options_type = LearnerOptions
    capabilities = Capabilities(
        plain_regression=True,
        effects=("total", "direct", "indirect", "natural_direct", "controlled_direct"),
        populations=(None, *PopulationKind),
        summaries=tuple(Summary),
        custom_families=True,
    )

    def __init__(
        self, regression: Regression, options: EstimatorOptions, location: str = ""
    ) -> None:
        self.learner = None
        if isinstance(options, LearnerOptions) and options.learner is not None:
            self.learner = options.get_learner("outcome")
            self.capabilities = Capabilities(
                unsupported=(Feature.RANDOM_EFFECTS, Feature.CUSTOM_SE),
                effects=self.capabilities.effects,
                conditional=False,
            )
        super().__init__(regression, options, location)
        self.reject_learner_role("propensity")

    def fit_chunk(
        self, batch: Batch, estimand: Estimand | None, terms: Collection[str]
    ) -> EstimatorFit:
        """Fit the regression, absorbing a factor whose coefficients are not requested."""
        estimand = estimand and fix_held_variables(estimand)
        if self.learner is not None:
            return EstimatorFit(self._standardize_learner(batch, estimand))
        model, estimates = self.regression.fit_and_estimate(batch, estimand, terms)
        curves = partial(compute_outcome_curves, model, estimand)
        return EstimatorFit(estimates, model, compute_curves=curves)

    def estimate(
        self, batch: Batch, estimand: Estimand | None, terms: Collection[str] = ()
    ) -> Estimates:
        """Delegate to `Regression.estimate`, whose chunk size allows for absorption."""
        if self.learner is not None:
            return super().estimate(batch, estimand, terms)
        if estimand:
            self.validate_estimand(estimand)
        return self.regression.estimate(batch, estimand and fix_held_variables(estimand), terms)

    def _standardize_learner(self, batch: Batch, estimand: Estimand | None) -> Estimates:
        """Average the learner's predictions. The plug-in estimate has no standard error."""
        if estimand is None:
            raise self.build_error(
                "with a learner has no coefficients",
                "Ask a question: name an exposure and outcome.",
            )
        self.require_plain_response(estimand)
        data = self.regression.build_data(batch)
        if not accepts_response(self.learner, data):
            raise self.build_error(
                f"has a classifier as its learner, but {estimand.outcome} is not 0 or 1",
                "Use a regressor.",
            )
        matrices = [
            build_counterfactual_design(
                data, estimand.evaluate_contrast(batch.columns, side), estimand
            ).matrix
            for side in (0, 1)
        ]
        learned = predict_with_learner(self.learner, data, matrices, cross_fit=False)
        average, trials = build_population_average(data, estimand), data.trials
        low, high = learned.values if trials is None else learned.values * trials
        value = estimand.compare_means(average(low), average(high))
        return Estimates(
            add_failure(learned.failure, ~np.isfinite(value), Failure.NOT_FINITE),
            np.broadcast_to(data.frame.row_counts, len(value)),
            Estimate(value, value * np.nan),
            detail=learned.detail,
        )
