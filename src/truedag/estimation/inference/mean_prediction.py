"""Predicted means at both ends of a contrast, for a model with a link function."""

from typing import Any

import numpy as np

from truedag.estimation.design.matrix import Design
from truedag.estimation.design.model_data import ModelData
from truedag.estimation.glm.links import Link
from truedag.estimation.inference.contrast_plan import ContrastPlan
from truedag.estimation.inference.counterfactual_design import (
    ContrastDesign,
    CounterfactualDesign,
    check_contrast,
)
from truedag.estimation.inference.fitted_model import ContrastPrediction, Linearization, RowAverage
from truedag.estimation.linalg.cross_products import sum_weighted_rows
from truedag.estimation.solution import Solution
from truedag.language.syntax import Name
from truedag.language.values import Array


def predict_linear_contrast(
    design: Design, solution: Solution, link: Link, plan: ContrastPlan, average: RowAverage
) -> ContrastPrediction | None:
    """Predict each row's effect where it is linear in the coefficients.

    Only the changed columns are read, which saves time and rounding error.

    Parameters
    ----------
    design : Design
    solution : Solution
    link : Link
    plan : ContrastPlan
    average : RowAverage

    Returns
    -------
    ContrastPrediction or None
        None if the effect on the estimand's scale is not linear.
    """
    is_coefficient = plan.step is not None and _has_one_column(design, plan)
    multiplier = _get_multiplier(design, plan, link, is_constant=is_coefficient)
    if multiplier is None:
        return None
    if is_coefficient and plan.linear_term:
        multiplier, indices = multiplier * plan.step, design.term_indices[plan.linear_term]
        contrast, effects = np.eye(1, len(design.columns), indices[0]), solution.beta[:, indices]
        failure = check_contrast(solution, solution.failure, contrast, contrast, indices)
    else:
        ends = ContrastDesign(design, plan)
        contrast, effects = (
            ends.average_differences(average),
            ends.compute_difference(solution.beta),
        )
        failure = ends.check_estimability(solution, average)
    linearization = Linearization(contrast * multiplier)
    return ContrastPrediction(None, effects * multiplier, lambda *_: linearization, failure)


def _has_one_column(design: Design, plan: ContrastPlan) -> bool:
    term = plan.linear_term
    return term is not None and [design.names[j] for j in design.term_indices[term]] == [term.name]


def _get_multiplier(design: Design, plan: ContrastPlan, link: Link, *, is_constant: bool) -> Any:
    """Return the ratio of a row's effect to its change in the linear predictor, or None."""
    scale = plan.estimand.scale
    is_collapsible = is_constant or plan.estimand.conditional
    if not plan.has_exposure:
        return 0.0
    if plan.log_base:
        return plan.log_base if scale == "log_ratio" and is_collapsible else None
    if (link.name, scale) == ("identity", "difference"):
        return np.reshape(plan.compute_rescaling(design.frame)[1], (-1, 1))
    if not isinstance(plan.outcome, Name) or plan.changes_trials or plan.outcome_is_failures:
        return None
    if (link.name, scale) == ("log", "log_ratio") and is_collapsible:
        return 1.0
    return (
        1.0 if (link.name, scale) == ("logit", "log_odds") and plan.estimand.conditional else None
    )


def predict_mean_contrast(
    data: ModelData,
    solution: Solution,
    eta: Array,
    link: Link,
    plan: ContrastPlan,
    average: RowAverage,
) -> ContrastPrediction:
    """Predict each row's mean outcome at both ends of the contrast.

    A response of log(y) is transformed back by the smearing estimator of Duan (1983).

    Parameters
    ----------
    data : ModelData
    solution : Solution
    eta : (replicates, rows) array
        The fitted linear predictor.
    link : Link
        Only its inverse is used, so it may integrate over random effects.
    plan : ContrastPlan
    average : RowAverage

    Returns
    -------
    ContrastPrediction
    """
    ends, log_base = ContrastDesign(data.design, plan), plan.log_base
    low_eta, high_eta = ends.compute_predictors(eta, solution.beta)
    if log_base:
        factors = np.exp(log_base * (data.y - eta)) * data.frame.ones
        smearing = average(factors)[:, None]
        factors /= smearing
        low, high = np.exp(log_base * low_eta) * smearing, np.exp(log_base * high_eta) * smearing
        low_slope, high_slope = log_base * low, log_base * high
    else:
        low, low_slope = predict_outcome(data, link, plan, ends.low, low_eta)
        high, high_slope = predict_outcome(data, link, plan, ends.high, high_eta)

    def linearize(low_weights: Array, high_weights: Array) -> Linearization:
        low_weights, high_weights = low_weights * low_slope, high_weights * high_slope
        gradient = ends.compute_gradient(low_weights, high_weights)
        if not log_base and data.design.absorbed_groups is None:
            return Linearization(gradient)
        eta_gradient = low_weights + high_weights
        if not log_base:
            return Linearization(gradient, None, eta_gradient)
        # The statistic is proportional to the smearing factor, which the residuals estimate.
        total = (eta_gradient.sum(1) / average.total)[:, None]
        residual_gradient = total * average.apply_weights(factors)
        gradient -= sum_weighted_rows(data.design.matrix, residual_gradient)
        influence = average.apply_weights(total / log_base * (factors - 1))
        return Linearization(gradient, influence, eta_gradient - residual_gradient)

    return ContrastPrediction(low, high, linearize, ends.check_estimability(solution, average))


def predict_outcome(
    data: ModelData, link: Link, plan: ContrastPlan, end: CounterfactualDesign, eta: Array
) -> tuple[Array, Array]:
    """Return each row's mean outcome and its derivative with respect to `eta`."""
    mean, slope = link.compute_mean_and_slope(eta)
    if plan.outcome_is_failures:
        mean, slope = 1 - mean, -slope
    if (trials := data.trials) is not None and not plan.estimand.per_trial:
        if plan.changes_trials:
            counts = data.design.formula.binomial_counts or ()
            trials = np.add(*map(end.frame.evaluate_column, counts))
        mean, slope = mean * trials, slope * trials
    if not isinstance(plan.outcome, Name):
        shift, scale = plan.compute_rescaling(data.frame)
        mean, slope = shift + scale * mean, scale * slope
    return mean, slope
