"""The gamma family."""

from typing import Any, override

import numpy as np
lazy from scipy import special, stats

from truedag.estimation.design.model_data import ModelData
from truedag.estimation.glm.families.base import Family
from truedag.estimation.glm.links import Link
from truedag.language.values import Array


class Gamma(Family):
    """The gamma distribution, with a constant coefficient of variation."""

    name = "gamma"
    summary = "Positive amounts whose sd is proportional to their mean."
    links = ("log", "inverse")
    constant_weight_link = "log"
    support = "above 0"
    support_hint = 'With zeros, use family = "poisson" and se = "hc3".'
    has_scale = True
    statsmodels_name = "Gamma"

    @override
    def is_in_support(self, y: Array) -> Any:
        return y > 0

    @override
    def compute_variance(self, mean: Array, dispersion: Any = None) -> Array:
        return mean * mean

    @override
    def compute_kernel(self, y: Array, mean: Array, dispersion: Any) -> Array:
        return -y / mean - np.log(mean)

    @override
    def compute_loglik(self, data: ModelData, y: Array, mean: Array, dispersion: Any) -> Array:
        count = data.sum_weighted(np.ones_like(y))
        shape = count / data.sum_weighted(self.compute_unit_deviances(y, mean, dispersion))
        varying = shape[:, None] * (self.compute_kernel(y, mean, dispersion) + np.log(y)) - np.log(
            y
        )
        return data.sum_weighted(varying) + count * (shape * np.log(shape) - special.gammaln(shape))

    @override
    def initialize_predictor(self, y: Array, average: Array, link: Link) -> Any:
        if link.name == "inverse":
            return np.ones_like(y) / average  # a fitted line might cross 0
        return np.log(y + average / 10)

    @override
    def build_predictive_distribution(
        self, mean: Array, variance: Array, *, df: float, trials: Any = 1
    ) -> Any:
        return stats.gamma(mean**2 / variance, scale=variance / mean)
