"""The interface of a response distribution."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from truedag.errors import TruedagError
from truedag.estimation.design.model_data import ModelData
from truedag.estimation.glm.links import Link
from truedag.estimation.mixed.log_densities import LogDensity
from truedag.language.values import Array

if TYPE_CHECKING:
    from truedag.estimation.regression import Regression
    from truedag.estimation.regression_fit import RegressionFit

FAMILIES: dict[str, Family] = {}
_TINY = 1e-300


class WorkingValues(NamedTuple):
    """Each row's scores and expected information, before prior weights and scale.

    Attributes
    ----------
    score, weight : (replicates, rows) array
        With respect to the linear predictor.
    dispersion_score, dispersion_weight : array or None
        With respect to the logarithm of the dispersion parameter.
    cross_weight : array or None
        The information between the two; None if they are orthogonal.
    elasticity : array or None
        The derivative of log(`weight`) by the log dispersion parameter, which REML needs.
    """

    score: Array
    weight: Array
    dispersion_score: Any = None
    dispersion_weight: Any = None
    cross_weight: Any = None
    elasticity: Any = None


class Family:
    """A response distribution. A subclass with a `name` registers itself in `FAMILIES`.

    In the methods, `y` and `mean` are (replicates, rows), and `dispersion` is the value of
    `dispersion_parameter` as (replicates, 1), or None. A binomial `y` is a proportion.

    Attributes
    ----------
    name, summary : str
    links : tuple of str
        Keys of `LINKS`; the first is the default.
    canonical_link : str
        The link under which Fisher scoring is Newton's method.
    constant_weight_link : str
        The link under which every row's information is 1.
    support, support_hint : str
        The possible responses in words, and the hint for one outside them.
    bounds : tuple of float
        The responses that the mean reaches only as the coefficients diverge.
    fill_value : float
        A response in the support, for rows that are not fitted.
    has_scale : bool
        Whether the variance has a scale that is estimated from residuals, so that intervals are t.
    dispersion_parameter : str or None
        The name of a parameter that is fitted by maximum likelihood, within `dispersion_range`.
    has_coupled_dispersion : bool
        Whether that parameter is not orthogonal to the coefficients.
    is_least_squares, is_binomial, is_count : bool
        Whether the fit is least squares; the response is a proportion of trials; it is a count.
    is_survival, is_ordinal, is_zero_inflated : bool
        Whether the response is Surv(); is ordered levels; has a second model for its zeros.
    log_density : LogDensity or None
        The derivatives that a generalized linear mixed model needs; None if there can be none.
    has_fixed_variance : bool
        Whether the mean determines the variance, so that overdispersion can be tested.
    mean_family : str or None
        The quasi-likelihood family to use where the score must be linear in `y`, if this one's
        is not.
    statsmodels_name : str or None
        The corresponding class in `statsmodels.genmod.families`.
    """

    name: str
    summary: str
    links: tuple[str, ...]
    canonical_link = ""
    constant_weight_link = ""
    support = "a number"
    support_hint = ""
    bounds: tuple[float, ...] = ()
    fill_value = 0.5
    has_scale = False
    dispersion_parameter: str | None = None
    dispersion_range = (0.0, math.inf)
    has_coupled_dispersion = False
    is_least_squares = is_binomial = is_count = has_fixed_variance = False
    is_survival = is_ordinal = is_zero_inflated = False
    log_density: LogDensity | None = None
    mean_family: str | None = None
    statsmodels_name: str | None = None

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            FAMILIES[cls.name] = cls()

    @property
    def has_own_solver(self) -> bool:
        """Whether `fit_model` replaces IRLS, which rules out smooths and absorbed factors."""
        return type(self).fit_model is not Family.fit_model

    def is_constrained(self, link: Link) -> bool:
        """Return whether `link` can give a mean above the upper bound, as in log-binomial fits."""
        return link.name == "log" and len(self.bounds) == 2

    def fit_model(self, data: ModelData, link: Link, regression: Regression) -> RegressionFit:
        """Fit `data` with the options of `regression`. Only families that are no GLM define it."""
        raise NotImplementedError

    def is_in_support(self, y: Array) -> Any:
        """Return whether each response is possible."""
        return np.isfinite(y)

    def compute_variance(self, mean: Array, dispersion: Any = None) -> Array:
        """Return the variance function: a row's variance at a scale and a weight of 1."""
        raise NotImplementedError

    def compute_kernel(self, y: Array, mean: Array, dispersion: Any) -> Array:
        """Return the part of the log density that depends on `mean`, at a scale of 1."""
        raise NotImplementedError

    def compute_loglik(self, data: ModelData, y: Array, mean: Array, dispersion: Any) -> Array:
        """Return each replicate's log-likelihood, as R's `logLik`."""
        raise NotImplementedError

    def initialize_predictor(self, y: Array, average: Array, link: Link) -> Any:
        """Return the target of the initial least-squares fit; `average` is the mean of `y`."""
        return link.transform(y)

    def initialize_dispersion(
        self, average_rows: Callable[[Array], Array], y: Array, mean: Array
    ) -> Array:
        """Estimate the dispersion parameter by moments, with `average_rows` as the sample mean."""
        raise NotImplementedError

    def compute_working_values(
        self, y: Array, eta: Array, link: Link, dispersion: Any
    ) -> WorkingValues:
        """Return each row's score and information at the linear predictor `eta`."""
        mean, slope = link.compute_mean_and_slope(eta)
        residual = y - mean
        if link.name == self.canonical_link:
            return WorkingValues(residual, slope)
        ratio = slope / (self.compute_variance(mean, dispersion) + _TINY)
        residual *= ratio
        ratio *= slope
        return WorkingValues(residual, ratio)

    def compute_unit_deviances(self, y: Array, mean: Array, dispersion: Any) -> Array:
        """Return each row's contribution to the deviance, before prior weights."""
        saturated = self.compute_kernel(y, y, dispersion)
        return 2 * (saturated - self.compute_kernel(y, mean, dispersion))

    def build_predictive_distribution(
        self, mean: Array, variance: Array, *, df: float, trials: Any = 1
    ) -> Any:
        """Return the distribution of a new observation in each row.

        Parameters
        ----------
        mean, variance : (rows,) array
            `variance` includes that of the estimated mean.
        df : float
            The residual degrees of freedom.
        trials : float or (rows,) array
            The binomial totals.

        Returns
        -------
        scipy.stats frozen distribution

        Raises
        ------
        TruedagError
            If the family does not define one.
        """
        raise TruedagError(f"new observations cannot be drawn for the {self.name} family")


def compute_safe_log(x: Array) -> Array:
    """Return log(`x`), finite at 0 so that 0 log 0 is 0, and still NaN below 0."""
    return np.log(x + _TINY)


def compute_gaussian_loglik(data: ModelData, rss: Array) -> Array:
    """Return the normal log-likelihood, maximized over the variance, from the weighted `rss`."""
    row_counts = data.frame.row_counts
    loglik: Array = np.log(rss * (2 * math.pi * math.e / row_counts)) * (row_counts / -2)
    if data.weights is not None:
        loglik += np.log(np.where(data.weights > 0, data.weights, 1)).sum(-1) / 2
    return loglik
