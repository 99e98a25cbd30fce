"""The negbin family."""

from typing import Any, override

import numpy as np
lazy from scipy import special

from truedag.estimation.design.model_data import ModelData
from truedag.estimation.glm.families.base import WorkingValues, compute_safe_log
from truedag.estimation.glm.families.poisson import Poisson
from truedag.estimation.glm.links import Link
from truedag.estimation.glm.special import compute_log_gamma, compute_polygammas, evaluate_at_counts
from truedag.estimation.mixed.log_densities import NegativeBinomialLog
from truedag.language.values import Array


class NegativeBinomial(Poisson):
    """The negative binomial distribution, with variance mean + mean² / theta."""

    name = "negbin"
    summary = "Overdispersed counts, with variance mean + mean² / theta."
    canonical_link = ""
    dispersion_parameter = "theta"
    dispersion_range = (1e-4, 1e6)  # at the top, the counts are as good as Poisson
    has_fixed_variance = False
    log_density = NegativeBinomialLog()
    statsmodels_name = "NegativeBinomial"

    @override
    def compute_variance(self, mean: Array, dispersion: Any = None) -> Array:
        return mean + mean * mean / dispersion

    @override
    def compute_kernel(self, y: Array, mean: Array, dispersion: Any) -> Array:
        return y * compute_safe_log(mean) - (y + dispersion) * np.log1p(mean / dispersion)

    @override
    def compute_loglik(self, data: ModelData, y: Array, mean: Array, dispersion: Any) -> Array:
        log_coefficient = (
            compute_log_gamma(data.y, dispersion)
            - special.gammaln(dispersion)
            - compute_log_gamma(data.y)
        )
        return data.sum_weighted(
            self.compute_kernel(y, mean, dispersion) + log_coefficient - y * np.log(dispersion)
        )

    @override
    def initialize_dispersion(self, average_rows: Any, y: Array, mean: Array) -> Array:
        excess = average_rows((y - mean) ** 2 - mean) / average_rows(mean * mean)
        return 1 / np.clip(excess, 0.01, 10)

    @override
    def compute_working_values(
        self, y: Array, eta: Array, link: Link, dispersion: Any
    ) -> WorkingValues:
        mean = np.exp(eta)
        psi, psi_slope = evaluate_at_counts(compute_polygammas, y, dispersion)
        base, base_slope = compute_polygammas(dispersion)
        inverse = 1 / (dispersion + mean)
        fraction, residual = mean * inverse, (mean - y) * inverse
        by_theta = dispersion * (psi - base - np.log1p(mean / dispersion) + residual)
        observed = (
            dispersion**2 * (base_slope - psi_slope + residual * inverse) - dispersion * fraction
        )
        return WorkingValues(
            -dispersion * residual,
            dispersion * fraction,
            by_theta,
            observed - by_theta,
            None,
            fraction,
        )
