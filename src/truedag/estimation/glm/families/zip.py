"""The zero-inflated Poisson family."""

from typing import TYPE_CHECKING, Any, override

import numpy as np

from truedag.estimation.design.model_data import ModelData
from truedag.estimation.glm.families.base import Family
from truedag.estimation.glm.links import Link
from truedag.estimation.glm.special import compute_log_gamma
from truedag.language.values import Array
lazy from truedag.estimation.glm.row_likelihood import LikelihoodFit, RowDerivatives
lazy from truedag.estimation.glm.zero_inflation import fit_zero_inflated

if TYPE_CHECKING:
    from truedag.estimation.regression import Regression


class ZeroInflatedPoisson(Family):
    """A mixture of a point mass at 0 and a Poisson distribution."""

    name = "zip"
    summary = "Poisson counts with excess zeros."
    links = ("log",)
    support = "an integer, 0 or more"
    support_hint = 'For a response that is not a count, use family = "poisson" and se = "hc3".'
    is_zero_inflated = True

    @override
    def is_in_support(self, y: Array) -> Any:
        return (y >= 0) & (y == np.floor(y))

    @override
    def fit_model(self, data: ModelData, link: Link, regression: Regression) -> LikelihoodFit:
        return fit_zero_inflated(data, link, regression, _differentiate_poisson)


def _differentiate_poisson(y: Array, eta: Array) -> RowDerivatives:
    mean = np.exp(eta)
    return RowDerivatives(y * eta - mean - compute_log_gamma(y), [y - mean], {(0, 0): mean})
