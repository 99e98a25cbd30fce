"""Building blocks of estimators that combine several fitted regressions."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from truedag.estimand.definition import Estimand
from truedag.estimation.design.matrix import Design, build_design
from truedag.estimation.design.model_data import ModelData
from truedag.estimation.estimates import Estimates, Failure, add_failure
from truedag.estimation.formula.terms import Term
from truedag.estimation.inference.fitted_model import FittedModel
from truedag.estimation.inference.standardization import standardize_effect
from truedag.estimation.regression_fit import RegressionFit
from truedag.language.values import Array, Column


@dataclass(eq=False)
class CompositeModel(FittedModel):
    """A model whose parameters are those of `outcome_fit`.

    Subclasses implement `predict_contrast`, and add the other models' sampling error to the
    `influence` of its linearization.
    """

    outcome_fit: RegressionFit

    def __post_init__(self) -> None:
        self.data = self.outcome_fit.data

    def compute_influence(self, contrasts: Array) -> Array:
        """Return the influence in `outcome_fit`."""
        return self.outcome_fit.compute_influence(contrasts)

    def compute_variance(
        self,
        gradient: Array,
        influence: Array | None = None,
        linear_predictor_gradient: Array | None = None,
    ) -> Array:
        """Return the variance by the standard error type of `outcome_fit`."""
        return self.outcome_fit.compute_variance(gradient, influence)

    def compute_df(self, contrast: Array) -> Array | None:
        """Return the degrees of freedom in `outcome_fit`."""
        return self.outcome_fit.compute_df(contrast)

    def summarize(
        self, estimand: Estimand | None, terms: Collection[str], statistics: Mapping[str, Array]
    ) -> Estimates:
        """Return this model's estimate of `estimand`, with the `terms` of `outcome_fit`."""
        estimates = self.outcome_fit.summarize(None, terms, statistics)
        if estimand is None:
            return estimates
        # Prior weights are sampling weights here, as they are in the other models.
        effect, failure = standardize_effect(self, replace(estimand, weighted=True))
        return replace(estimates, effect=effect, failure=failure)


def merge_failures(*failures: Array) -> Array:
    """Return each replicate's first nonzero code among `failures`."""
    return reduce(lambda first, second: np.where(first == 0, second, first), failures)


def get_term_failures(fit: RegressionFit, terms: Iterable[Term]) -> Array:
    """Return the failure codes of `fit`, counting collinearity and separation only in `terms`."""
    columns = [j for term in terms for j in fit.design.term_indices[term]]
    is_separated = fit.diverging.any(1) & (fit.failure == Failure.NO_CONVERGENCE)
    failure: Array = np.where(is_separated, 0, fit.failure)
    if (directions := fit.solution.null_directions) is not None:
        failure = add_failure(failure, directions[:, :, columns].any((1, 2)), Failure.COLLINEAR)
    return add_failure(failure, fit.diverging[:, columns].any(1), Failure.SEPARATION)


def build_counterfactual_design(
    data: ModelData, columns: Mapping[str, Column], estimand: Estimand | None = None
) -> Design:
    """Return the design of `data` with `columns` replaced, as in `predict_response`."""
    return build_design(data.design.formula, data.frame.with_counterfactual(columns, estimand))


def predict_response(
    fit: RegressionFit, columns: Mapping[str, Column], estimand: Estimand | None = None
) -> tuple[Array, Array, Array]:
    """Predict the response with some variables set to other values.

    Parameters
    ----------
    fit
        The fitted regression.
    columns
        The variables' new values.
    estimand
        If given, `columns` replace the variables at its horizon; otherwise at lag 0.

    Returns
    -------
    mean, slope
        The expected response and its derivative by the linear predictor; 0 in unfitted rows.
    matrix
        The counterfactual design, of shape (replicates, columns, rows).
    """
    frame = fit.design.frame
    design = build_counterfactual_design(fit.data, columns, estimand)
    eta = fit.data.fill_masked(design.compute_linear_predictor(fit.solution.beta), 1.0)
    mean, slope = fit.link.compute_mean_and_slope(eta)
    trials = frame.ones if fit.data.trials is None else fit.data.trials
    return mean * trials, slope * trials, design.matrix
