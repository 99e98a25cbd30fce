"""The poisson family."""

from typing import Any, override

import numpy as np
lazy from scipy import stats

from truedag.estimation.design.model_data import ModelData
from truedag.estimation.glm.families.base import Family, compute_safe_log
from truedag.estimation.glm.links import Link
from truedag.estimation.glm.special import compute_log_gamma
from truedag.estimation.mixed.log_densities import LogDensity, PoissonLog
from truedag.language.values import Array


class Poisson(Family):
    """The Poisson distribution."""

    name = "poisson"
    summary = "Counts whose variance equals their mean."
    links = ("log",)
    canonical_link = "log"
    support = "0 or more"
    support_hint = 'For a response that can be negative, use family = "gaussian".'
    bounds: tuple[float, ...] = (0.0,)
    fill_value = 1.0
    is_count = has_fixed_variance = True
    log_density: LogDensity = PoissonLog()
    statsmodels_name: str | None = "Poisson"

    @override
    def is_in_support(self, y: Array) -> Any:
        return y >= 0

    @override
    def compute_variance(self, mean: Array, dispersion: Any = None) -> Array:
        return mean

    @override
    def compute_kernel(self, y: Array, mean: Array, dispersion: Any) -> Array:
        return y * compute_safe_log(mean) - mean

    @override
    def compute_loglik(self, data: ModelData, y: Array, mean: Array, dispersion: Any) -> Array:
        return data.sum_weighted(
            self.compute_kernel(y, mean, dispersion) - compute_log_gamma(data.y)
        )

    @override
    def initialize_predictor(self, y: Array, average: Array, link: Link) -> Any:
        return np.log(y + np.clip(average, 1e-3, 1) / 2)

    @override
    def build_predictive_distribution(
        self, mean: Array, variance: Array, *, df: float, trials: Any = 1
    ) -> Any:
        excess: Array = variance - mean
        size = mean**2 / excess.clip(min=1e-9 * mean)
        return stats.nbinom(size, size / (size + mean))
