"""Zero-inflated count models (Lambert 1992), parameterized as in R's `pscl::zeroinfl`.

A row is a structural zero with probability ``logistic(zero predictor)``, and otherwise a count
with mean ``exp(count predictor)``.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, override

import numpy as np

from truedag.estimand.definition import Estimand
from truedag.estimation.design.matrix import Design, build_design
from truedag.estimation.design.model_data import ModelData
from truedag.estimation.estimates import Estimate, Failure, add_failure
from truedag.estimation.glm.families import FAMILIES
from truedag.estimation.glm.irls import fit_irls
from truedag.estimation.glm.links import LINKS, Link
from truedag.estimation.glm.row_likelihood import (
    Likelihood,
    LikelihoodFit,
    Predictor,
    RowDerivatives,
    build_solution,
    decompose_design,
    maximize_free_parameters,
)
from truedag.estimation.inference.contrast_plan import build_contrast_plan
from truedag.estimation.inference.counterfactual_design import ContrastDesign
from truedag.estimation.inference.fitted_model import ContrastPrediction, Linearization, RowAverage
from truedag.estimation.linalg.orthogonalization import depends_on_directions
from truedag.language.values import Array

if TYPE_CHECKING:
    from truedag.estimation.regression import Regression


@dataclass(eq=False, kw_only=True)
class ZeroInflatedFit(LikelihoodFit):
    """A fitted zero-inflated model. Its coefficients are the count's; the rest are `parameters`.

    Attributes
    ----------
    zero_design : Design
    zero_null_directions : array or None
        As `Solution.null_directions`, for `zero_design`.
    """

    zero_design: Design
    zero_null_directions: Array | None

    @cached_property
    @override
    def parameters(self) -> dict[str, Estimate]:
        estimates = dict(super().parameters)
        if logarithm := estimates.pop("log(theta)", None):
            theta = np.exp(self.maximum.parameters[:, -1])
            estimates["theta"] = replace(logarithm, value=theta, se=theta * logarithm.se)
        return estimates

    @override
    def compute_moments(self) -> tuple[Array, Array]:
        parameters = self.maximum.parameters
        eta, zero_eta, *log_theta = (p.evaluate_at(parameters) for p in self.likelihood.predictors)
        count_mean, zero_probability = np.exp(eta), LINKS["logit"].compute_mean(zero_eta)
        mean = count_mean * (1 - zero_probability)
        excess = zero_probability + (np.exp(-log_theta[0]) if log_theta else 0)
        return mean, mean * (1 + count_mean * excess)

    @override
    def predict_contrast(self, estimand: Estimand, average: RowAverage) -> ContrastPrediction:
        plan, parameters = self.plan_contrast(estimand), self.maximum.parameters
        count_ends = ContrastDesign(self.design, plan)
        zero_plan = build_contrast_plan(self.zero_design.formula, estimand, self.link.name)
        zero_ends, predictor = (
            ContrastDesign(self.zero_design, zero_plan),
            self.likelihood.predictors[1],
        )
        etas = count_ends.compute_predictors(self.eta, self.solution.beta)
        zero_etas = zero_ends.compute_predictors(
            predictor.evaluate_at(parameters), parameters[:, predictor.block]
        )
        shift, scale = plan.compute_rescaling(self.data.frame)
        low_count, high_count = (LINKS["logit"].compute_mean(-eta) for eta in zero_etas)
        low, high = scale * np.exp(etas[0]) * low_count, scale * np.exp(etas[1]) * high_count

        def linearize(low_weights: Array, high_weights: Array) -> Linearization:
            low_weights, high_weights = low_weights * low, high_weights * high
            count_gradient = count_ends.compute_gradient(low_weights, high_weights)
            zero_gradient = zero_ends.compute_gradient(
                low_weights * (low_count - 1), high_weights * (high_count - 1)
            )
            return Linearization(np.hstack([count_gradient, zero_gradient]))

        failure = count_ends.check_estimability(self.solution, average)
        is_collinear = zero_ends.low.has_unseen_level | zero_ends.high.has_unseen_level
        if self.zero_null_directions is not None:
            is_collinear = is_collinear | depends_on_directions(
                self.zero_null_directions,
                zero_ends.average_differences(average),
                zero_ends.average_differences(average, absolute=True),
            )
        failure = add_failure(failure, is_collinear, Failure.COLLINEAR)
        return ContrastPrediction(shift + low, shift + high, linearize, failure)


def fit_zero_inflated(
    data: ModelData,
    link: Link,
    regression: Regression,
    differentiate_count: Callable[..., RowDerivatives],
    *,
    has_theta: bool = False,
) -> ZeroInflatedFit:
    """Fit a zero-inflated model by maximum likelihood.

    Parameters
    ----------
    data : ModelData
        If its formula has no zero terms, they are the count terms, without any offset.
    link : Link
    regression : Regression
    differentiate_count : callable
        From the counts, the log mean and, with `has_theta`, log(theta) to `RowDerivatives`.
    has_theta : bool
        Whether the count distribution has a dispersion parameter.

    Returns
    -------
    ZeroInflatedFit
    """
    design, frame = data.design, data.frame
    zero_design = build_design(design.formula.zero or replace(design.formula, offsets=()), frame)
    weights = frame.ones if data.weights is None else data.weights
    poisson = fit_irls(data, FAMILIES["poisson"], link)
    zero_decomposition = decompose_design(zero_design, weights)
    width, zero_width = len(design.columns), len(zero_design.columns)
    inputs = (poisson.beta, zero_design.matrix, zero_design.offset)
    count = max(len(values) for values in inputs if values is not None)
    predictors = [
        Predictor(design.matrix, slice(width), design.offset),
        Predictor(zero_design.matrix, slice(width, width + zero_width), zero_design.offset),
    ]
    names = [f"zero_{name}" for name in zero_design.names]
    if has_theta:
        predictors.append(Predictor(np.ones((1, 1, frame.batch.row_count)), slice(-1, None)))
        names.append("log(theta)")
    start = np.zeros((count, width + len(names)))
    is_free = np.ones(start.shape, bool)
    start[:, :width] = poisson.beta
    is_free[:, :width] = ~poisson.aliased
    is_free[:, width : width + zero_width] = ~zero_decomposition.aliased
    if design.has_intercept and zero_design.has_intercept:
        # Start with half of the zeros as structural ones.
        fraction = np.clip(data.sum_weighted(1.0 * (data.y == 0)) / weights.sum(1) / 2, 0.01, 0.5)
        start[:, 0] -= np.log1p(-fraction)
        start[:, width] = LINKS["logit"].transform(fraction)
    likelihood = Likelihood(
        predictors, partial(_differentiate_rows, differentiate_count), data.y, weights
    )
    maximum = maximize_free_parameters(likelihood, start, is_free, data.frame.batch)
    solution = build_solution(data, maximum, is_free, poisson.null_directions, names)
    if poisson.separation_directions is not None:
        # The start is already at the limit along these, so the last step need not show them.
        directions = [maximum.divergence[:, None, :width], poisson.separation_directions]
        solution.separation_directions = np.concatenate(directions, 1)
    return ZeroInflatedFit(
        data,
        solution,
        regression.response_family,
        link,
        regression.se_type,
        regression.cluster,
        likelihood=likelihood,
        maximum=maximum,
        zero_design=zero_design,
        zero_null_directions=zero_decomposition.null_directions,
    )


def _differentiate_rows(
    differentiate_count: Callable[..., RowDerivatives],
    y: Array,
    eta: Array,
    zero_eta: Array,
    *log_theta: Array,
) -> RowDerivatives:
    """Mix the count distribution with a point mass at 0; the zero predictor has the index 1."""
    log_density, scores, information = differentiate_count(y, eta, *log_theta)
    odds = np.exp(zero_eta.clip(-300, 300))
    prior, mass = odds / (1 + odds), odds * (y == 0)
    total = mass + np.exp(log_density) + 1e-300
    posterior = mass / total  # of being a structural zero
    uncertainty = posterior * (1 - posterior)
    mixed = {(1, 1): prior * (1 - prior) - uncertainty, (0, 1): uncertainty * scores[0]}
    for (i, j), values in information.items():
        mixed[2 * i, 2 * j] = (1 - posterior) * values - uncertainty * scores[i] * scores[j]
    if log_theta:
        mixed[1, 2] = uncertainty * scores[1]
    count_score, *theta_score = (score * (1 - posterior) for score in scores)
    log_density = np.where(y == 0, np.log(total), log_density) - np.log1p(odds)
    return RowDerivatives(log_density, (count_score, posterior - prior, *theta_score), mixed)
