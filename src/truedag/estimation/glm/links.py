"""Link functions: between a response's mean and the linear predictor."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
lazy from scipy.special import ndtr

from truedag.language.functions import FUNCTIONS
from truedag.language.values import Array


@dataclass(frozen=True)
class Link:
    """A link function with its inverse.

    Attributes
    ----------
    name : str
    transform : callable
        From the mean to the linear predictor.
    compute_mean_and_slope : callable
        From the linear predictor to the mean and its derivative, which may be the same array.
    compute_mean : callable
        From the linear predictor to the mean.
    """

    name: str
    transform: Callable[[Any], Any]
    compute_mean_and_slope: Callable[[Array], tuple[Array, Array]]
    compute_mean: Callable[[Array], Array]

    @property
    def fill_value(self) -> float:
        """A linear predictor that is valid in every family, for rows that are not fitted."""
        return -1.0 if self.name == "log" else 1.0

    @property
    def statsmodels_name(self) -> str:
        """The corresponding class in `statsmodels.genmod.families.links`."""
        return "InversePower" if self.name == "inverse" else self.name.title()


def _compute_logistic(eta: Array) -> Array:
    mean: Array = np.negative(eta)
    np.exp(mean, out=mean)
    mean += 1
    return np.divide(1, mean, out=mean)


def _invert_logit(eta: Array) -> tuple[Array, Array]:
    mean = _compute_logistic(eta)
    slope = 1 - mean
    slope *= mean
    return mean, slope


def _invert_probit(eta: Array) -> tuple[Array, Array]:
    return ndtr(eta), np.exp(-0.5 * eta * eta) / math.sqrt(2 * math.pi)


LINKS: Mapping[str, Link] = {
    link.name: link
    for link in (
        Link("identity", lambda mean: mean, lambda eta: (eta, np.ones_like(eta)), lambda eta: eta),
        Link("log", np.log, lambda eta: (np.exp(eta),) * 2, np.exp),
        Link("logit", lambda mean: np.log(mean / (1 - mean)), _invert_logit, _compute_logistic),
        Link("probit", FUNCTIONS["probit"].apply, _invert_probit, lambda eta: ndtr(eta)),
        Link("inverse", np.reciprocal, lambda eta: (1 / eta, -1 / eta**2), np.reciprocal),
    )
}
