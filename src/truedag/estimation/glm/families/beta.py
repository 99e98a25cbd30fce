"""The beta family."""

from typing import Any, override

import numpy as np
lazy from scipy import special, stats

from truedag.estimation.design.model_data import ModelData
from truedag.estimation.glm.families.base import Family, WorkingValues
from truedag.estimation.glm.links import Link
from truedag.estimation.glm.special import compute_polygammas
from truedag.language.values import Array


class Beta(Family):
    """The beta distribution, with mean and precision (Ferrari and Cribari-Neto 2004)."""

    name = "beta"
    summary = "Shares between 0 and 1, with variance mean (1 - mean) / (1 + phi)."
    links = ("logit", "probit")
    support = "strictly between 0 and 1"
    support_hint = 'With exact zeros or ones, use family = "binomial" and se = "hc3".'
    dispersion_parameter = "phi"
    dispersion_range = (1e-4, 1e8)
    has_coupled_dispersion = True
    mean_family = "binomial"

    @override
    def is_in_support(self, y: Array) -> Any:
        return (y > 0) & (y < 1)

    @override
    def compute_variance(self, mean: Array, dispersion: Any = None) -> Array:
        return mean * (1 - mean) / (1 + dispersion)

    @override
    def compute_kernel(self, y: Array, mean: Array, dispersion: Any) -> Array:
        a, b = mean * dispersion, (1 - mean) * dispersion
        return a * np.log(y) + b * np.log1p(-y) - special.gammaln(a) - special.gammaln(b)

    @override
    def compute_loglik(self, data: ModelData, y: Array, mean: Array, dispersion: Any) -> Array:
        return data.sum_weighted(
            self.compute_kernel(y, mean, dispersion)
            + special.gammaln(dispersion)
            - np.log(y * (1 - y))
        )

    @override
    def initialize_predictor(self, y: Array, average: Array, link: Link) -> Any:
        return link.transform(0.95 * y + 0.05 * average)

    @override
    def initialize_dispersion(self, average_rows: Any, y: Array, mean: Array) -> Array:
        ratio = average_rows(mean * (1 - mean)) / average_rows((y - mean) ** 2)
        return np.clip(ratio - 1, 0.5, 1e6)

    @override
    def compute_working_values(
        self, y: Array, eta: Array, link: Link, dispersion: Any
    ) -> WorkingValues:
        # Ferrari and Cribari-Neto (2004), with the precision on the log scale.
        mean, slope = link.compute_mean_and_slope(eta)
        a, b, slope = mean * dispersion, (1 - mean) * dispersion, slope * dispersion
        (psi_a, slope_a), (psi_b, slope_b), (psi, psi_slope) = map(
            compute_polygammas, (a, b, dispersion)
        )
        by_a, by_b = np.log(y) - psi_a, np.log1p(-y) - psi_b
        return WorkingValues(
            score=(by_a - by_b) * slope,
            weight=(slope_a + slope_b) * slope * slope,
            dispersion_score=a * by_a + b * by_b + dispersion * psi,
            dispersion_weight=slope_a * a * a + slope_b * b * b - psi_slope * dispersion**2,
            cross_weight=(slope_a * a - slope_b * b) * slope,
            elasticity=np.ones_like(mean),
        )

    @override
    def build_predictive_distribution(
        self, mean: Array, variance: Array, *, df: float, trials: Any = 1
    ) -> Any:
        precision = mean * (1 - mean) / variance - 1
        return stats.beta(mean * precision, (1 - mean) * precision)
