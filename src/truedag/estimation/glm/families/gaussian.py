"""The gaussian family."""

from typing import Any, override

import numpy as np
lazy from scipy import stats

from truedag.estimation.design.model_data import ModelData
from truedag.estimation.glm.families.base import Family, compute_gaussian_loglik
from truedag.language.values import Array


class Gaussian(Family):
    """The normal distribution, with constant variance."""

    name = "gaussian"
    summary = "Any number, with constant variance: least squares."
    links = ("identity",)
    canonical_link = constant_weight_link = "identity"
    has_scale = True
    is_least_squares = True
    statsmodels_name = "Gaussian"

    @override
    def compute_variance(self, mean: Array, dispersion: Any = None) -> Array:
        return np.ones_like(mean)

    @override
    def compute_kernel(self, y: Array, mean: Array, dispersion: Any) -> Array:
        return -0.5 * (y - mean) ** 2

    @override
    def compute_loglik(self, data: ModelData, y: Array, mean: Array, dispersion: Any) -> Array:
        return compute_gaussian_loglik(data, data.sum_weighted((y - mean) ** 2))

    @override
    def build_predictive_distribution(
        self, mean: Array, variance: Array, *, df: float, trials: Any = 1
    ) -> Any:
        return stats.t(df, mean, np.sqrt(variance))
