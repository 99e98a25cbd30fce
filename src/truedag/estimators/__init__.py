"""The estimators that a candidate can name with its ``method`` key, and their registry."""

from collections.abc import Mapping
from pkgutil import resolve_name

from truedag.estimation.regression import Regression
from truedag.estimators.base import EstimatorOptions
lazy from truedag.estimators.formula_estimator import FormulaEstimator
lazy from truedag.estimators.missing.imputation import ImputationEstimator
lazy from truedag.estimators.missing.weighting import MissingnessWeightedEstimator

# The "module:class" of each public name. A module is imported on first use, to keep start-up short.
ESTIMATORS = {
    "regression": "regression:RegressionEstimator",
    "aipw": "weighting.aipw:AipwEstimator",
    "bayes_lasso": "bayesian.shrinkage:BayesLassoEstimator",
    "bma": "bayesian.bma:BmaEstimator",
    "did": "did:DidEstimator",
    "frontdoor": "mediation.frontdoor:FrontdoorEstimator",
    "gee": "gee:GeeEstimator",
    "horseshoe": "bayesian.shrinkage:HorseshoeEstimator",
    "ipw": "weighting.ipw:IpwEstimator",
    "iv": "iv:IvEstimator",
    "kaplan_meier": "kaplan_meier:KaplanMeierEstimator",
    "lasso": "selection.lasso:LassoEstimator",
    "latent_mean": "latent_mean:LatentMeanEstimator",
    "matching": "weighting.matching:MatchingEstimator",
    "mediation": "mediation.natural_effects:MediationEstimator",
    "occupancy": "occupancy:OccupancyEstimator",
    "rd": "rd:RdEstimator",
    "screen": "selection.screen:ScreenEstimator",
    "stepwise": "selection.stepwise:StepwiseEstimator",
}
ESTIMATOR_NAMES = ESTIMATORS.keys()


def get_estimator_class(name: str) -> type[FormulaEstimator]:
    """Import and return the class that `ESTIMATORS` lists under `name`."""
    estimator_class: type[FormulaEstimator] = resolve_name(f"{__name__}.{ESTIMATORS[name]}")
    return estimator_class


def build_estimator(
    name: str,
    regression: Regression,
    options: EstimatorOptions,
    location: str = "",
    variable_families: Mapping[str, str] = frozendict(),
) -> FormulaEstimator:
    """Construct the estimator of one candidate, wrapped as its key ``missing`` says.

    Parameters
    ----------
    name
        A key of `ESTIMATORS`.
    regression
        The candidate's formula, family, link, standard errors, row filter and weights.
    options
        An instance of the estimator's `options_type`.
    location
        The candidate's location in the spec, for error messages.
    variable_families
        The default family of each variable, for the models of variables other than the outcome.

    Raises
    ------
    TruedagError
        If the estimator does not support `regression` or `options`.
    """
    estimator = get_estimator_class(name)(regression, options, location)
    estimator.variable_families = variable_families
    if options.imputations and options.missing != "impute":
        raise estimator.build_error(
            "has imputations, but imputes nothing", 'Set missing = "impute".'
        )
    if options.missing == "drop":
        if options.auxiliary:
            hint = 'Set missing = "impute" or "weight".'
            raise estimator.build_error("has auxiliary variables, but drops incomplete rows", hint)
        return estimator
    wrapper = ImputationEstimator if options.missing == "impute" else MissingnessWeightedEstimator
    return wrapper(estimator)
