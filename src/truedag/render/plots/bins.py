"""Histograms and axis limits that are robust to outliers."""

import math

import numpy as np

from truedag.language.values import Array


def drop_non_finite(values: Array) -> Array:
    """Return the finite entries of `values`."""
    return values[np.isfinite(values)]


def compute_robust_range(values: Array, span_multiple: float = 3) -> tuple[float, float]:
    """Return the range of `values` within `span_multiple` spans of their middle 80%."""
    low, lower, upper, high = map(float, np.quantile(values, [0, 0.1, 0.9, 1]))
    if upper == lower:  # one value dominates: keep all
        return low, high
    inside = values[np.abs(values - (lower + upper) / 2) <= (span_multiple + 0.5) * (upper - lower)]
    return (float(inside.min()), float(inside.max())) if inside.size else (low, high)


def is_flat(low: float, high: float) -> bool:
    """Whether two values differ by no more than rounding."""
    return high - low <= 1e-11 * max(abs(low), abs(high), 1e-200)


def pad_range(low: float, high: float, margin_fraction: float = 0.04) -> tuple[float, float]:
    """Widen a range at each end by `margin_fraction` of its length, or a default if it is flat."""
    margin = max(abs(low), 1) / 2 if is_flat(low, high) else margin_fraction * (high - low)
    return low - margin, high + margin


def compute_histogram(values: Array, low: float, high: float) -> tuple[Array, Array]:
    """Counts and edges of the values from `low` to `high`."""
    inside = values[(values >= low) & (values <= high)]
    if is_flat(low, high):
        return np.array([inside.size]), np.array(pad_range(low, high))
    width = (high - low) / min(max(2.5 * inside.size ** (1 / 3), 5), 60)
    # Counts and proportions lie on a lattice. Bins with unequal numbers of its points would
    # cause aliasing artifacts.
    gaps = np.diff(np.unique(inside))
    gaps = gaps[gaps > 1e-9 * (high - low)]
    step = float(gaps.min()) if gaps.size else width
    if step > 2 * width or not np.allclose(gaps / step, np.round(gaps / step), rtol=0, atol=1e-4):
        step = width / 1000
    width = step * max(round(width / step), 1)
    edges = low - step / 2 + width * np.arange(math.floor((high - low + step / 2) / width) + 2)
    return np.histogram(inside, edges)[0], edges
