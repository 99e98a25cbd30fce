"""The families of a `Surv()` response. Their coefficients are log hazard ratios."""

from dataclasses import replace

from truedag.estimation.design.model_data import ModelData
from truedag.estimation.glm.families.base import Family
from truedag.estimation.glm.links import Link
lazy from truedag.estimation.regression import Regression
lazy from truedag.estimation.regression_fit import RegressionFit
lazy from truedag.estimation.survival.cox import fit_cox
lazy from truedag.estimation.survival.weibull import fit_weibull


class Cox(Family):
    """Proportional hazards with an unspecified baseline."""

    name = "cox"
    summary = "Event times with proportional hazards and any baseline hazard."
    links = ("log",)
    is_survival = True

    def fit_model(self, data: ModelData, link: Link, regression: Regression) -> RegressionFit:
        """Maximize the partial likelihood."""
        return replace(
            fit_cox(data, self, link, efron=regression.ties == "efron"),
            se_type=regression.se_type,
            cluster=regression.cluster,
        )


class Weibull(Family):
    """Proportional hazards with a baseline that is a power of time."""

    name = "weibull"
    summary = "Event times with the cumulative hazard rate * t^shape."
    links = ("log",)
    is_survival = True
    has_shape = True

    def fit_model(self, data: ModelData, link: Link, regression: Regression) -> RegressionFit:
        """Maximize the likelihood."""
        return replace(
            fit_weibull(data, self, link, has_shape=self.has_shape),
            se_type=regression.se_type,
            cluster=regression.cluster,
        )


class Exponential(Weibull):
    """Proportional hazards with a constant baseline."""

    name = "exponential"
    summary = "Event times with a constant hazard."
    has_shape = False
