"""Quantiles of counts. SciPy's own take microseconds a value, too slow for millions of rows."""

from collections.abc import Callable
from typing import Any

import numpy as np
lazy from scipy import special

from truedag.language.functions import logistic
from truedag.language.values import Array

_FLOAT32_MARGIN = 1e-4  # over ten times the rounding error, at any log odds that a uniform can tie
_MAX_SEARCH_STEPS = 200
_MAX_SUMMED_COUNT = 80  # up to such counts, adding up their probabilities beats a search


def poisson_quantile(u: Array, mean: Any) -> Array:
    """Return the Poisson quantiles at the probabilities `u`."""
    if _has_small_counts(mean, mean):
        return _invert_by_summation(u, np.exp(-mean), lambda k: mean * (1 / k))
    return _invert_by_search(u, special.pdtr, (mean,), mean, mean)


def binomial_quantile(u: Array, trials: Any, p: Any) -> Array:
    """Return the binomial quantiles at the probabilities `u`."""

    def compute_cdf(k: Array, trials: Array, p: Array) -> Any:
        return np.where(k >= trials, 1.0, special.betainc(trials - k, k + 1, 1 - p))

    return _invert_by_search(u, compute_cdf, (trials, p), trials * p, trials * p * (1 - p))


def negbin_quantile(u: Array, mean: Any, size: Any) -> Array:
    """Return the negative binomial quantiles at `u`. The variance is mean + mean^2 / size."""

    def compute_cdf(k: Array, mean: Array, size: Array) -> Any:
        return special.betainc(size, k + 1, size / (size + mean))

    variance = mean + mean * mean / size
    if _has_small_counts(mean, 4 * variance):
        failure_probability = mean / (size + mean)
        return _invert_by_summation(
            u,
            np.exp(-size * np.log1p(mean / size)),
            lambda k: failure_probability * ((size + k - 1) / k),
        )
    return _invert_by_search(u, compute_cdf, (mean, size), mean, variance)


def _has_small_counts(mean: Any, variance: Any) -> bool:
    return bool(np.max(mean) + 5 * np.sqrt(np.max(variance)) < _MAX_SUMMED_COUNT)


def _invert_by_summation(u: Array, first: Any, ratio: Callable[[int], Any]) -> Array:
    """Sum probabilities from `first`, that of 0, with `ratio(k)` = P(k) / P(k - 1)."""
    probability, remaining_probability = first, u - first
    counts = np.zeros(remaining_probability.shape)
    for k in range(1, 100 * _MAX_SUMMED_COUNT):
        beyond = remaining_probability > 1e-15  # rounding error must not prevent termination
        if not beyond.any():
            break
        counts += beyond
        probability = probability * ratio(k)
        remaining_probability -= probability
    return counts


def _invert_by_search(
    u: Array, cdf: Callable[..., Any], arguments: tuple[Any, ...], mean: Any, variance: Any
) -> Array:
    """Find the smallest integer k with cdf(k, *arguments) >= u, from a normal approximation."""
    guess = np.maximum(np.round(mean + np.sqrt(variance) * special.ndtri(u)), 0)
    shape = guess.shape
    u, *flat = (np.broadcast_to(values, shape).ravel() for values in (u, *arguments))
    probe = np.nan_to_num(guess.ravel(), posinf=0)
    # The answer is in (below, above]. Stride outwards until it is bracketed, then bisect.
    below, above = np.full(probe.shape, -1.0), np.full(probe.shape, np.inf)
    unresolved = np.arange(probe.size)
    for step in range(_MAX_SEARCH_STEPS):
        is_below = cdf(probe, *(values[unresolved] for values in flat)) < u[unresolved]
        below[unresolved[is_below]] = probe[is_below]
        above[unresolved[~is_below]] = probe[~is_below]
        unresolved = unresolved[above[unresolved] - below[unresolved] > 1]
        if not unresolved.size:
            break
        low, high, stride = below[unresolved], above[unresolved], 2.0**step
        probe = np.where(
            np.isinf(high), low + stride, np.maximum(np.floor((low + high) / 2), high - stride)
        )
    return above.reshape(shape)


def logistic_bernoulli_quantile(u: Array, log_odds: Array) -> Array | None:
    """Return exactly ``u < logistic(log_odds)`` as floats, or None if any log odds is NaN.

    The sign of u (1 + exp(-log_odds)) - 1 decides. It is computed in float32, whose exp is three
    times as fast, and again in float64 in the few rows where rounding could change it.
    """
    margin = np.negative(np.broadcast_to(log_odds, u.shape), dtype=np.float32)
    np.exp(margin, out=margin)
    margin += 1
    margin *= u.astype(np.float32)
    margin -= 1
    values = (margin < 0).astype(float)
    is_uncertain = ~(np.abs(margin, out=margin) > _FLOAT32_MARGIN)
    rows = np.unravel_index(np.flatnonzero(is_uncertain), u.shape)
    probabilities = logistic(np.broadcast_to(log_odds, u.shape)[rows])
    values[rows] = u[rows] < probabilities
    return None if np.isnan(probabilities).any() else values
