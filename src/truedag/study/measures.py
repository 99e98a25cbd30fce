"""Performance measures of an estimator, with their Monte Carlo standard errors.

References
----------
Morris, White and Crowther (2019). Using simulation studies to evaluate statistical methods.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import bdtr, ndtr, stdtrit

from truedag.estimation.estimates import Estimate, compute_interval
from truedag.language.values import Array
from truedag.simulation.effect import Effect

BIAS_Z_THRESHOLD = 3.5  # in Monte Carlo standard errors
MIN_STANDARDIZED_BIAS = 0.1  # in standard deviations of the estimate
MIN_COVERAGE = 0.925
MAX_FAILURE_FRACTION = 0.05  # above it, the successful fits are not representative
MAX_HARMLESS_FAILURE_FRACTION = 0.005  # up to it, failed fits are a note rather than a fault
_MIN_FIT_COUNT = 10


@dataclass(frozen=True, kw_only=True)
class Measures:
    """An estimator's performance over the replicates. None means undefined.

    A field that ends in ``_mcse`` is the Monte Carlo standard error of the field before it.

    Attributes
    ----------
    estimate, bias
        The mean of the estimates (the median, if `unstable`), and that minus the truth.
    empirical_se, model_se
        The sd of the estimates, and the root mean square of the reported standard errors.
    rmse
        The root mean squared error.
    coverage, power
        The fractions of 95% intervals that contain the truth, and that exclude 0.
    crps
        The mean continuous ranked probability score of each estimate's normal approximation.
    mean, median, robust_sd
        Of the estimates; `robust_sd` is the interquartile range divided by 1.349.
    biased
        Whether the bias is both statistically significant and a tenth of an sd or more.
    unstable
        Whether outliers dominate the sd.
    undercovers
        Whether the coverage is significantly below `MIN_COVERAGE`.
    missing_intervals
        The number of estimates without a standard error, if others have one. They do not cover.
    """

    estimate: float | None = None
    bias: float | None = None
    bias_mcse: float | None = None
    empirical_se: float | None = None
    empirical_se_mcse: float | None = None
    model_se: float | None = None
    rmse: float | None = None
    rmse_mcse: float | None = None
    coverage: float | None = None
    coverage_mcse: float | None = None
    power: float | None = None
    power_mcse: float | None = None
    crps: float | None = None
    mean: float | None = None
    median: float | None = None
    robust_sd: float | None = None
    biased: bool | None = None
    unstable: bool = False
    undercovers: bool = False
    missing_intervals: int = 0

    @property
    def spread(self) -> float:
        """The sd of the estimates; the robust sd if they are `unstable`; 0 if undefined."""
        return (self.robust_sd if self.unstable else self.empirical_se) or 0.0


@dataclass(frozen=True, eq=False)
class Replicates:
    """One estimated quantity in every replicate.

    Attributes
    ----------
    estimate, se, low, high
        The estimate, its standard error and its 95% interval, each of shape (replicates,), with
        NaN where the fit failed.
    """

    estimate: Array
    se: Array
    low: Array
    high: Array

    @classmethod
    def from_estimate(cls, estimate: Estimate, failure: Array) -> Replicates:
        """Compute the intervals, and mask the replicates whose `failure` code is nonzero."""
        columns = (estimate.value, estimate.se, *compute_interval(estimate))
        failed = (failure != 0) | ~np.isfinite(estimate.value)
        return cls(
            *(np.where(failed, np.nan, column) if failed.any() else column for column in columns)
        )

    @cached_property
    def successful(self) -> Replicates:
        """The replicates whose fit succeeded."""
        mask = ~np.isnan(self.estimate)
        if mask.all():
            return self
        return Replicates(self.estimate[mask], self.se[mask], self.low[mask], self.high[mask])

    @cached_property
    def median_and_robust_sd(self) -> tuple[float, float]:
        """The median, and the sd of the normal distribution with the same interquartile range."""
        values = np.sort(self.successful.estimate)
        if not values.size:
            return math.nan, math.nan
        last = values.size - 1
        low, median, high = (
            (values[math.floor(last * p)] + values[math.ceil(last * p)]) / 2
            for p in (0.25, 0.5, 0.75)
        )
        return float(median), float(high - low) / 1.349

    def compute_centered_coverage(self) -> tuple[int, int]:
        """Count the intervals that contain the estimates' own median, and all intervals."""
        fits, center = self.successful, self.median_and_robust_sd[0]
        return int(np.count_nonzero((fits.low <= center) & (fits.high >= center))), int(
            np.count_nonzero(~np.isnan(fits.low))
        )

    def compute_power(self, tolerance: float = 0.0) -> float:
        """Return the fraction of intervals beyond `tolerance` of 0. A failed fit never rejects."""
        return np.count_nonzero((self.low > tolerance) | (self.high < -tolerance)) / len(self.low)


def compute_measures(replicates: Replicates, truth: Effect, magnitude: float = 1.0) -> Measures:
    """Compare the estimates with the true value.

    Parameters
    ----------
    replicates
        The estimates.
    truth
        The true value, whose own Monte Carlo error enters `bias_mcse`.
    magnitude
        The typical absolute value of the outcome, which sets the floating-point tolerance.
    """
    values, total = replicates.successful.estimate, len(replicates.estimate)
    if (count := len(values)) < 2:
        return Measures(power=replicates.compute_power(), power_mcse=0.0)
    mean, sd = float(values.mean()), float(values.std(ddof=1))
    median, robust_sd = replicates.median_and_robust_sd
    tolerance = 1e-9 * max(abs(truth.value), abs(median)) + 1e-11 * magnitude
    unstable = tolerance < robust_sd < sd / (2 + 40 / count)
    center, spread = (median, robust_sd) if unstable else (mean, sd)
    bias = center - truth.value
    center_mcse = spread * (math.sqrt(math.pi / 2) if unstable else 1) / math.sqrt(count)
    bias_mcse = math.hypot(center_mcse, 0.0 if math.isnan(truth.mcse) else truth.mcse)
    biased = None
    # When over half of the fits fail, the rest are a selected sample.
    if truth.settled and count >= max(min(_MIN_FIT_COUNT, total), total / 2):
        critical_value = float(stdtrit(count - 1, ndtr(BIAS_Z_THRESHOLD)))  # the sd is estimated
        threshold = max(critical_value * bias_mcse, MIN_STANDARDIZED_BIAS * spread, tolerance)
        biased = abs(bias) > threshold
    squared_errors = np.square(values - truth.value)
    rmse = math.sqrt(squared_errors.mean())
    return Measures(
        estimate=center,
        bias=bias,
        bias_mcse=bias_mcse,
        empirical_se=sd,
        empirical_se_mcse=sd / math.sqrt(2 * (count - 1)),
        rmse=rmse,
        rmse_mcse=float(squared_errors.std(ddof=1)) / (2 * rmse * math.sqrt(count))
        if rmse
        else 0.0,
        mean=mean,
        median=median,
        robust_sd=robust_sd,
        biased=biased,
        unstable=unstable,
        **_compute_interval_measures(replicates, truth.value, tolerance),
    )


def _compute_interval_measures(
    replicates: Replicates, truth: float, tolerance: float
) -> dict[str, Any]:
    fits, has_interval = replicates.successful, ~np.isnan(replicates.successful.low)
    if not has_interval.any():
        return {}
    count = len(has_interval)
    covers = (fits.low <= truth + tolerance) & (fits.high >= truth - tolerance)
    covered_count, power = int(np.count_nonzero(covers)), replicates.compute_power(tolerance)
    error, se = (fits.estimate - truth)[has_interval], fits.se[has_interval]
    return {
        "model_se": math.sqrt(np.square(se).mean()),
        "coverage": covered_count / count,
        "coverage_mcse": compute_proportion_mcse(covered_count / count, count),
        "undercovers": bool(bdtr(covered_count, count, MIN_COVERAGE) < 0.005),
        "missing_intervals": count - int(np.count_nonzero(has_interval)),
        "power": power,
        "power_mcse": compute_proportion_mcse(power, len(replicates.estimate)),
        "crps": float(compute_normal_crps(error, se).mean()),
    }


def compute_proportion_mcse(proportion: float, count: int) -> float:
    """Return the standard error of a proportion of `count` independent replicates."""
    return math.sqrt(proportion * (1 - proportion) / count)


def compute_normal_crps(error: Array, sd: Array) -> Array:
    """Return the continuous ranked probability score of a normal forecast.

    With ``z = |error| / sd``, it is ``sd * (z * (2 * Phi(z) - 1) + 2 * phi(z) - 1 / sqrt(pi))``.
    """
    with np.errstate(all="ignore"):
        z = np.abs(error) / np.maximum(sd, 1e-300)
        density = np.exp(-0.5 * np.minimum(z, 30.0) ** 2) * math.sqrt(2 / math.pi)
    score: Array = np.abs(error) * (2 * ndtr(z) - 1) + sd * (density - 1 / math.sqrt(math.pi))
    return score
