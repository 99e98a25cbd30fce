"""Intervals, p-values and checks for the estimates of a single replicate."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import special

from truedag.empirical.records import Coefficient
from truedag.errors import TruedagError
from truedag.estimation.estimates import Estimate, Estimates, Failure, compute_interval
from truedag.estimation.regression_fit import RegressionFit
from truedag.estimators.bayesian.mcmc_diagnostics import compute_ess, compute_rhat
from truedag.language.values import Array
from truedag.messages.simulation_flags import describe_failure as failure_cause

# Variance parameters are never 0 by hypothesis, and a Wald test of that would mislead.
_SCALE_PARAMETERS = ("sigma", "(sigma)", "theta", "phi", "shape", "occupancy", "detection")


def to_scalar(values: Array | None) -> float | None:
    """Return the only replicate's value, or None if it is not finite."""
    value = math.nan if values is None else float(np.ravel(values)[0])
    return value if math.isfinite(value) else None


def check_fraction(name: str, value: Any) -> float:
    """Return `value`, or raise unless the parameter `name` is strictly between 0 and 1."""
    if not isinstance(value, float) or not 0 < value < 1:
        raise TruedagError(f"{name} must be between 0 and 1, not {value!r}")
    return value


def summarize_estimate(term: str, estimate: Estimate, draws: Array | None = None) -> Coefficient:
    """Return the interval and Wald test of `estimate`. A posterior has no p-value."""
    low, high = compute_interval(estimate)
    statistic = p = None
    if estimate.low is None and not is_scale_parameter(term):
        with np.errstate(all="ignore"):
            ratio = estimate.value / estimate.se
        df = estimate.df
        tail = special.ndtr(-abs(ratio)) if df is None else special.stdtr(df, -abs(ratio))
        statistic, p = to_scalar(ratio), to_scalar(2 * tail)
    elif estimate.low is None:
        low = np.maximum(low, 0)
    mcmc_diagnostics = (
        (None, None)
        if draws is None
        else (to_scalar(compute_ess(draws)), to_scalar(compute_rhat(draws)))
    )
    value, se = to_scalar(estimate.value), to_scalar(estimate.se)
    return Coefficient(
        term, value, se, statistic, p, to_scalar(low), to_scalar(high), *mcmc_diagnostics
    )


def is_scale_parameter(term: str) -> bool:
    """Return whether `term` is a parameter that cannot be 0, so that it gets no Wald test."""
    return term in _SCALE_PARAMETERS or term.startswith("sd(")


def summarize_terms(
    terms: Mapping[str, Estimate], draws: Mapping[str, Array] | None
) -> tuple[Coefficient, ...]:
    """Apply `summarize_estimate` to each term."""
    return tuple(
        summarize_estimate(term, estimate, (draws or {}).get(term))
        for term, estimate in terms.items()
    )


def describe_failure(estimates: Estimates) -> str | None:
    """Return the cause of a failed fit, or None if it succeeded."""
    if not (code := int(estimates.failure[0])):
        return None
    return failure_cause(Failure(code).name) + (estimates.detail and f": {estimates.detail}")


def measure_overdispersion(fit: RegressionFit) -> float | None:
    """Return the Pearson dispersion of a count model if it is significantly above 1."""
    has_counts = not fit.family.is_binomial or fit.data.trials is not None
    if (
        not (fit.family.has_fixed_variance and has_counts)
        or fit.failure[0]
        or fit.design.formula.random
    ):
        return None
    pearson, df = float(np.nansum(fit.compute_residuals("pearson") ** 2)), float(fit.df_resid[0])
    is_overdispersed = df >= 1 and pearson > 1.1 * df and special.chdtrc(df, pearson) < 0.01
    return pearson / df if is_overdispersed else None
