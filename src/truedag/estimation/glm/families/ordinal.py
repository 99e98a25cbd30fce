"""The ordinal family."""

from typing import TYPE_CHECKING, override

from truedag.estimation.design.model_data import ModelData
from truedag.estimation.glm.families.base import Family
from truedag.estimation.glm.links import Link
lazy from truedag.estimation.glm.proportional_odds import fit_ordinal
lazy from truedag.estimation.glm.row_likelihood import LikelihoodFit

if TYPE_CHECKING:
    from truedag.estimation.regression import Regression


class Ordinal(Family):
    """The cumulative link model; with the logit link, proportional odds."""

    name = "ordinal"
    summary = "Ordered levels: the proportional odds model, or the ordered probit."
    links = ("logit", "probit")
    support = "ordered levels"
    is_ordinal = True

    @override
    def fit_model(self, data: ModelData, link: Link, regression: Regression) -> LikelihoodFit:
        return fit_ordinal(data, link, regression)
