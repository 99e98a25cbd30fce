"""The response distributions of generalized linear mixed models, as functions of eta.

Laplace's approximation needs four derivatives of the log density. `w` is the negated second one.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cache

import numpy as np
lazy from scipy.special import gammaln

from truedag.estimation.design.model_data import ModelData
from truedag.estimation.glm.special import compute_log_gamma
from truedag.language.values import Array


class LogDensity(ABC):
    """A family with its link."""

    link: str

    @abstractmethod
    def iterate_derivatives(
        self, y: Array, eta: Array, dispersion: Array | None
    ) -> Iterator[tuple[Array, ...]]:
        """Yield (score, w), then (log density,), then (w', w''), each only when requested.

        The log density omits the terms that do not depend on `eta`.
        """

    def compute_normalizer(self, y: Array, dispersion: Array) -> Array:
        """Return the omitted terms of the log density that depend on `dispersion`."""
        raise NotImplementedError

    def sum_constants(self, data: ModelData) -> Array:
        """Return the terms of the log-likelihood that depend on the response alone."""
        return -data.sum_weighted(compute_log_gamma(data.y))

    def integrate_mean(self, eta: Array, variance: Array) -> tuple[Array, Array, Array]:
        """Return the mean over N(`eta`, `variance`), and its derivatives by both arguments."""
        mean = np.exp(eta + variance / 2)
        return mean, mean, mean / 2


class PoissonLog(LogDensity):
    """The Poisson distribution with the log link."""

    link = "log"

    def iterate_derivatives(
        self, y: Array, eta: Array, dispersion: Array | None
    ) -> Iterator[tuple[Array, ...]]:
        """Yield the derivatives of ``y * eta - exp(eta)``."""
        mean = np.exp(eta)
        yield y - mean, mean
        yield (y * eta - mean,)
        yield mean, mean


class NegativeBinomialLog(LogDensity):
    """The negative binomial distribution with the log link. `dispersion` is theta."""

    link = "log"

    def iterate_derivatives(
        self, y: Array, eta: Array, dispersion: Array | None
    ) -> Iterator[tuple[Array, ...]]:
        """Yield the derivatives of ``y * eta - (y + theta) * log1p(exp(eta) / theta)``."""
        assert dispersion is not None
        odds, trials = np.exp(eta) / dispersion, y + dispersion
        fraction = odds / (1 + odds)
        curvature = fraction / (1 + odds)
        weight = trials * curvature
        yield y - trials * fraction, weight
        yield (y * eta - trials * np.log1p(odds),)
        yield weight * (1 - 2 * fraction), weight * (1 - 6 * curvature)

    def compute_normalizer(self, y: Array, dispersion: Array) -> Array:
        """Return the log of theta's rising factorial of order y, over ``theta ** y``."""
        return (
            compute_log_gamma(y[:, 0], dispersion[:, 0])[:, None]
            - gammaln(dispersion)
            - y * np.log(dispersion)
        )


class BinomialLogit(LogDensity):
    """The binomial distribution with the logit link. `y` is a proportion."""

    link = "logit"

    def iterate_derivatives(
        self, y: Array, eta: Array, dispersion: Array | None
    ) -> Iterator[tuple[Array, ...]]:
        """Yield the derivatives of ``y * eta - log(1 + exp(eta))``."""
        mean = np.exp(eta)
        total = mean + 1
        mean /= total
        weight = mean / total
        yield y - mean, weight
        yield (y * eta - np.log(total),)
        yield weight * (1 - 2 * mean), weight * (1 - 6 * weight)

    def sum_constants(self, data: ModelData) -> Array:
        """Return the weighted sum of the log binomial coefficients."""
        trials = data.weights if data.trials is None else data.trials
        if trials is None:
            return np.zeros(1)
        trials = np.where(trials > 0, trials, 1)
        coefficients = (
            gammaln(trials + 1) - gammaln(trials * data.y + 1) - gammaln(trials * (1 - data.y) + 1)
        )
        return data.sum_weighted(coefficients / trials)

    def integrate_mean(self, eta: Array, variance: Array) -> tuple[Array, Array, Array]:
        """Integrate by Gauss-Hermite quadrature, to an error near 1e-6, or 1e-5 for float32."""
        largest = np.max(variance, initial=0, where=variance < np.inf)
        count = 4 + 4.5 * largest if eta.dtype == np.float32 else 5 + 6 * largest
        nodes, weights = get_normal_quadrature(int(min(count, 120)))
        sd, inverse_odds = np.sqrt(variance).astype(eta.dtype), np.exp(-eta)
        # The sums of p, p² and p³ give the logistic function's first two derivatives.
        moments = np.zeros((3, *np.broadcast_shapes(eta.shape, sd.shape)), eta.dtype)
        for node, weight in zip(nodes.tolist(), weights.tolist(), strict=True):
            inverse = inverse_odds * np.exp(node * sd)
            inverse += 1
            probability = np.reciprocal(inverse, out=inverse)
            power = weight * probability
            moments[0] += power
            for moment in moments[1:]:
                power *= probability
                moment += power
        first, second, third = moments
        return first, first - second, first / 2 - 1.5 * second + third


@cache
def get_normal_quadrature(node_count: int) -> tuple[Array, Array]:
    """Return the Gauss-Hermite nodes and weights for the standard normal distribution."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(node_count)
    return nodes, weights / weights.sum()
