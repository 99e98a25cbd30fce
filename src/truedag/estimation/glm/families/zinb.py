"""The zero-inflated negative binomial family."""

from typing import TYPE_CHECKING, override

import numpy as np
lazy from scipy import special

from truedag.estimation.design.model_data import ModelData
from truedag.estimation.glm.families.zip import ZeroInflatedPoisson
from truedag.estimation.glm.links import Link
from truedag.estimation.glm.special import compute_log_gamma, compute_polygammas, evaluate_at_counts
from truedag.language.values import Array
lazy from truedag.estimation.glm.row_likelihood import LikelihoodFit, RowDerivatives
lazy from truedag.estimation.glm.zero_inflation import fit_zero_inflated

if TYPE_CHECKING:
    from truedag.estimation.regression import Regression


_MAX_LOG_THETA = 11.5


class ZeroInflatedNegativeBinomial(ZeroInflatedPoisson):
    """A mixture of a point mass at 0 and a negative binomial distribution."""

    name = "zinb"
    summary = "Overdispersed counts with excess zeros."

    @override
    def fit_model(self, data: ModelData, link: Link, regression: Regression) -> LikelihoodFit:
        return fit_zero_inflated(data, link, regression, _differentiate_negbin, has_theta=True)


def _differentiate_negbin(y: Array, eta: Array, log_theta: Array) -> RowDerivatives:
    # Above the limit, the counts are Poisson to within rounding error, and the likelihood is flat.
    is_interior = log_theta[:, :1] < _MAX_LOG_THETA
    capped: Array = log_theta[:, :1].clip(max=_MAX_LOG_THETA)
    mean, theta = np.exp(eta), np.exp(capped)
    digamma, trigamma = evaluate_at_counts(compute_polygammas, y, theta)
    base_digamma, base_trigamma = compute_polygammas(theta)
    log_ratio, inverse = np.log1p(mean / theta), 1 / (theta + mean)
    fraction, residual = mean * inverse, (y - mean) * inverse
    log_density = compute_log_gamma(y, theta) - special.gammaln(theta) - compute_log_gamma(y)
    log_density += y * (eta - np.log(theta)) - (y + theta) * log_ratio
    theta_score = theta * (digamma - base_digamma - log_ratio - residual)
    curvature = theta**2 * (base_trigamma - trigamma - residual * inverse) - theta * fraction
    information = {
        (0, 0): theta * fraction * (1 + residual),
        (0, 1): -theta * fraction * residual * is_interior,
        (1, 1): np.where(is_interior, curvature - theta_score, 1e-12),
    }
    return RowDerivatives(log_density, [theta * residual, theta_score * is_interior], information)
