"""The cumulative link model for ordered levels (McCullagh 1980).

``link(P(Y <= level k)) = threshold[k] - eta``, as in R's `MASS::polr`.
"""

from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, override

import numpy as np

from truedag.errors import TruedagError
from truedag.estimand.definition import Estimand
from truedag.estimation.design.model_data import ModelData
from truedag.estimation.estimates import Failure, add_failure
from truedag.estimation.formula.terms import format_level
from truedag.estimation.glm.links import Link
from truedag.estimation.glm.row_likelihood import (
    Likelihood,
    LikelihoodFit,
    Predictor,
    RowDerivatives,
    build_solution,
    decompose_design,
    maximize_free_parameters,
)
from truedag.estimation.inference.counterfactual_design import ContrastDesign
from truedag.estimation.inference.fitted_model import ContrastPrediction, Linearization, RowAverage
from truedag.estimation.inference.mean_prediction import predict_linear_contrast
from truedag.language.syntax import Name, format_expression
from truedag.language.values import Array, Factor

if TYPE_CHECKING:
    from truedag.estimation.regression import Regression

MAX_ORDINAL_LEVELS = 50
_INFINITE_THRESHOLD = 300.0


@dataclass(eq=False, kw_only=True)
class OrdinalFit(LikelihoodFit):
    """A fitted cumulative link model. Its mean scores named levels as 0, 1, 2 and so on.

    Attributes
    ----------
    lowest : (replicates, 1) array
        The score of the lowest level with rows.
    increments : (replicates, thresholds) array
        The rise in the score at each threshold; 0 above a level without rows.
    """

    lowest: Array
    increments: Array

    def _predict_exceedance(self, eta: Array) -> tuple[Array, Array]:
        """Return P(Y > level k) and its derivative by `eta`, as (replicates, thresholds, rows)."""
        thresholds = self.maximum.parameters[:, len(self.names) :, None]
        return self.link.compute_mean_and_slope(eta[:, None] - thresholds)

    def _sum_increments(self, increments: Array, values: Array) -> Array:
        return (increments[:, None] @ values)[:, 0]

    @override
    def compute_moments(self) -> tuple[Array, Array]:
        exceedance, increments = self._predict_exceedance(self.eta)[0], self.increments
        mean = self._sum_increments(increments, exceedance)
        squares = increments * (2 * increments.cumsum(1) - increments)
        return self.lowest + mean, self._sum_increments(squares, exceedance) - mean**2

    @override
    def predict_contrast(self, estimand: Estimand, average: RowAverage) -> ContrastPrediction:
        plan, solution = self.plan_contrast(estimand), self.solution
        if estimand.scale == "log_odds" and (  # the conditional one is the cumulative odds ratio
            linear := predict_linear_contrast(self.design, solution, self.link, plan, average)
        ):
            return linear
        ends, (shift, scale) = (
            ContrastDesign(self.design, plan),
            plan.compute_rescaling(self.data.frame),
        )
        means, slopes = [], []
        for eta in ends.compute_predictors(self.eta, solution.beta):
            exceedance, slope = self._predict_exceedance(eta)
            mean = self.lowest + self._sum_increments(self.increments, exceedance)
            means.append(shift + scale * mean)
            slopes.append(slope * self.increments[:, :, None])

        def linearize(*weights: Array) -> Linearization:
            low, high = (
                slope * (scale * weight)[:, None]
                for slope, weight in zip(slopes, weights, strict=True)
            )
            gradient = ends.compute_gradient(low.sum(1), high.sum(1))
            return Linearization(np.hstack([gradient, -low.sum(2) - high.sum(2)]))

        return ContrastPrediction(
            means[0], means[1], linearize, ends.check_estimability(solution, average)
        )


def fit_ordinal(data: ModelData, link: Link, regression: Regression) -> OrdinalFit:
    """Fit a cumulative link model by maximum likelihood.

    Parameters
    ----------
    data : ModelData
        Its design has an intercept, which the thresholds replace.
    link : Link
        Its inverse must be symmetric about 0.
    regression : Regression

    Returns
    -------
    OrdinalFit

    Raises
    ------
    TruedagError
        If the response has more than `MAX_ORDINAL_LEVELS` values.
    """
    weights = data.frame.ones if data.weights is None else data.weights
    scores, labels = _find_levels(data)
    if len(scores) == 1:  # every replicate will fail, but needs a parameter
        scores, labels = np.append(scores, scores + 1), [*labels, ""]
    codes = np.searchsorted(scores, data.y).clip(max=len(scores) - 1)
    decomposition = decompose_design(data.design, weights)
    data = replace(data, design=data.design.drop_intercept())
    inputs = (codes, decomposition.aliased, data.design.offset)
    count, width = max(len(x) for x in inputs if x is not None), len(data.design.columns)
    levels = np.arange(len(scores))
    is_level = np.broadcast_to(codes, (count, codes.shape[1]))[:, None] == levels[:, None]
    totals = np.vecdot(is_level, weights[:, None], dtype=float)

    # A replicate has a threshold above each of its levels with rows, except the highest.
    is_present = totals > 0
    previous = np.maximum.accumulate(np.where(is_present, levels, -1), 1)
    following = np.minimum.accumulate(np.where(is_present, levels, len(levels))[:, ::-1], 1)[
        :, ::-1
    ]
    has_threshold = is_present[:, :-1] & (following[:, 1:] < len(levels))
    increments = has_threshold * (scores.take(following[:, 1:], mode="clip") - scores[:-1])
    upper = is_level[:, :-1] & has_threshold[:, :, None]
    below = np.take_along_axis(np.hstack([np.full((count, 1), -1), previous]), codes, 1)
    lower = below[:, None] == levels[:-1, None]
    negated = np.zeros((count, width, codes.shape[1]))
    for j, column in enumerate(data.design.columns):
        negated[:, j] -= column
    offset = 0.0 if data.design.offset is None else data.design.offset
    predictors = [
        Predictor(
            np.concatenate([negated, indicators], 1),
            slice(None),
            sign * _INFINITE_THRESHOLD * ~indicators.any(1) - offset,
        )
        for indicators, sign in ((upper, 1), (lower, -1))
    ]
    for predictor in predictors:  # an infinite threshold does not move with the coefficients
        predictor.matrix[:, :width] *= predictor.matrix[:, width:].any(1)[:, None]
    likelihood = Likelihood(predictors, partial(_differentiate_rows, link), data.y, weights)

    thresholds = link.transform(totals.cumsum(1)[:, :-1] / totals.sum(1, keepdims=True))
    thresholds += np.reshape(data.sum_weighted(offset + 0 * weights) / weights.sum(1), (-1, 1))
    start = np.hstack([np.zeros((count, width)), np.where(has_threshold, thresholds, 0)])
    is_free = np.hstack(
        [np.broadcast_to(~decomposition.aliased[:, 1:], (count, width)), has_threshold]
    )
    maximum = maximize_free_parameters(likelihood, start, is_free, data.frame.batch)
    null_directions = decomposition.null_directions
    solution = build_solution(
        data,
        maximum,
        is_free,
        None if null_directions is None else null_directions[:, 1:, 1:],
        [f"{low}|{high}" for low, high in pairwise(labels)],
    )
    solution.failure = add_failure(solution.failure, ~has_threshold.any(1), Failure.SEPARATION)
    return OrdinalFit(
        data,
        solution,
        regression.response_family,
        link,
        regression.se_type,
        regression.cluster,
        likelihood=likelihood,
        maximum=maximum,
        lowest=scores.take(following[:, :1], mode="clip"),
        increments=increments,
    )


def _find_levels(data: ModelData) -> tuple[Array, list[str]]:
    """Return the sorted values of the response in the fitted rows, and their labels."""
    response = data.design.formula.response
    y, is_fitted = np.broadcast_arrays(data.y, data.frame.ones > 0)
    scores = np.unique(y[is_fitted]) if is_fitted.any() else np.zeros(1)
    if len(scores) > MAX_ORDINAL_LEVELS:
        raise TruedagError(
            f"{format_expression(response)} has more than {MAX_ORDINAL_LEVELS} distinct values, "
            "the limit for an ordinal response",
            response.span,
            'For a continuous response, use family = "gaussian".',
        )
    if isinstance(response, Name) and isinstance(factor := data.frame(response), Factor):
        return scores, [factor.levels[int(code)] for code in scores]
    return scores, [format_level(score) for score in scores.tolist()]


def _differentiate_rows(link: Link, y: Array, upper: Array, lower: Array) -> RowDerivatives:
    # Reflecting the upper tail avoids subtracting two probabilities near 1.
    sign = np.where(upper + lower > 0, -1.0, 1.0)
    (upper_cdf, upper_pdf), (lower_cdf, lower_pdf) = (
        link.compute_mean_and_slope(sign * values) for values in (upper, lower)
    )
    probability = sign * (upper_cdf - lower_cdf) + 1e-300
    upper_score, lower_score = upper_pdf / probability, -lower_pdf / probability
    # The derivative of the logarithm of the density, negated.
    upper_decay, lower_decay = (
        (upper, lower)
        if link.name == "probit"
        else (sign * (2 * upper_cdf - 1), sign * (2 * lower_cdf - 1))
    )
    information = {
        (0, 0): upper_score * (upper_score + upper_decay),
        (0, 1): upper_score * lower_score,
        (1, 1): lower_score * (lower_score + lower_decay),
    }
    return RowDerivatives(np.log(probability), (upper_score, lower_score), information)
