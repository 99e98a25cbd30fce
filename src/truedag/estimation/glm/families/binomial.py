"""The binomial family."""

from typing import Any, override

import numpy as np
lazy from scipy import special, stats

from truedag.estimation.design.model_data import ModelData
from truedag.estimation.glm.families.base import Family, WorkingValues, compute_safe_log
from truedag.estimation.glm.links import Link
from truedag.estimation.mixed.log_densities import BinomialLogit
from truedag.language.values import Array

_BARRIER = 1e-8


class Binomial(Family):
    """The binomial distribution, with the response as a proportion of its trials."""

    name = "binomial"
    summary = "0 or 1, or cbind(hits, misses): logistic, probit or log-binomial regression."
    links = ("logit", "probit", "log")
    canonical_link = "logit"
    support = "from 0 to 1"
    support_hint = "For counts out of a total, write cbind(hits, misses) ~ …"
    bounds = (0.0, 1.0)
    is_binomial = has_fixed_variance = True
    log_density = BinomialLogit()
    statsmodels_name = "Binomial"

    @override
    def is_in_support(self, y: Array) -> Any:
        return (y >= 0) & (y <= 1)

    @override
    def compute_variance(self, mean: Array, dispersion: Any = None) -> Array:
        # Nearer to 1 than this, the mean is rounded.
        return np.maximum(mean * (1 - mean), 1e-16)

    @override
    def compute_kernel(self, y: Array, mean: Array, dispersion: Any) -> Array:
        return y * compute_safe_log(mean) + (1 - y) * compute_safe_log(1 - mean)

    @override
    def compute_working_values(
        self, y: Array, eta: Array, link: Link, dispersion: Any
    ) -> WorkingValues:
        if not self.is_constrained(link):
            return super().compute_working_values(y, eta, link, dispersion)
        # A logarithmic barrier keeps the maximum inside the parameter space, where mean < 1.
        mean, complement = np.exp(eta), -np.expm1(eta)
        score = (y * (1 - _BARRIER) - mean) / complement
        return WorkingValues(score, mean / complement * (1 + _BARRIER / complement))

    @override
    def compute_loglik(self, data: ModelData, y: Array, mean: Array, dispersion: Any) -> Array:
        failures = 1 - y
        if not np.vecdot(data.y, failures).any():  # all 0 or 1: one logarithm will do
            failures = failures - mean
            return data.sum_weighted(compute_safe_log(np.abs(failures, out=failures)))
        trials = data.weights if data.trials is None else data.trials
        trials = np.ones(1) if trials is None else np.where(trials > 0, trials, 1)
        log_coefficient = (
            special.gammaln(trials + 1)
            - special.gammaln(trials * y + 1)
            - special.gammaln(trials * failures + 1)
        )
        return data.sum_weighted(
            self.compute_kernel(y, mean, dispersion) + log_coefficient / trials
        )

    @override
    def initialize_predictor(self, y: Array, average: Array, link: Link) -> Any:
        # One scoring step from the model with an intercept alone.
        center = link.transform(np.clip(average, 1e-3, 1 - 1e-3))
        if link.name == "log":  # a fitted line might give a probability above 1
            return center * np.ones_like(y)
        mean, slope = link.compute_mean_and_slope(center)
        values = y * (1 / slope)
        values += center - mean / slope
        return values

    @override
    def build_predictive_distribution(
        self, mean: Array, variance: Array, *, df: float, trials: Any = 1
    ) -> Any:
        return stats.binom(trials, mean)
