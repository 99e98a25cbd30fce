"""Variances from each row's influence, where rows may be correlated in clusters or in time."""

import math
from dataclasses import dataclass

import numpy as np

from truedag.estimation.design.groups import Groups
from truedag.language.grouping import Grouping
from truedag.language.values import Array


class Dependence:
    """The correlation structure of the rows. This base class assumes independence."""

    df: Array | None = None  # for t intervals, where the dependence limits it

    def compute_covariance(self, influence: Array) -> Array:
        """Return the covariance of k sums over rows, from their (replicates, k, rows) terms."""
        return influence @ influence.mT

    def compute_variance(self, influence: Array) -> Array:
        """Return the variance of one sum over rows, from its (replicates, rows) terms."""
        if type(self) is Dependence:
            return np.vecdot(influence, influence)
        return self.compute_covariance(influence[:, None])[:, 0, 0]


@dataclass(eq=False)
class ClusterDependence(Dependence):
    """Arbitrary correlation within each of `count` nonempty `groups`."""

    groups: Groups
    count: Array  # of those with fitted rows

    def __post_init__(self) -> None:
        self.df = self.count - 1

    def compute_covariance(self, influence: Array) -> Array:
        """Return the covariance of the cluster totals, scaled by G / (G - 1)."""
        totals = self.groups.sum_by_group(influence)
        return totals @ totals.mT * (self.count / (self.count - 1))[:, None, None]


class SerialDependence(Dependence):
    """Newey and West's estimator, within each series.

    The bandwidth of 1.3 √n is that of Lazarus, Lewis, Stock and Watson (2018). It is wider than
    the textbook's; `correction` and the degrees of freedom allow for the bias and the noise that
    this adds, as G / (G - 1) and G - 1 do for clusters.
    """

    def __init__(self, series: Grouping) -> None:
        rows = len(series.codes)
        self.series = series
        self.bandwidth = math.ceil(1.3 * math.sqrt(rows))
        self.df = np.array([max(1.5 * rows / self.bandwidth, series.count - 1)])
        # Scores sum to 0, which takes from the estimate the kernel's mean over all pairs of rows.
        sizes = series.sizes.astype(float)
        max_lag = np.minimum(sizes, self.bandwidth) - 1
        kernel_sums = max_lag * sizes - max_lag * (max_lag + 1) / 2 * (1 + sizes / self.bandwidth)
        kernel_sums += max_lag * (max_lag + 1) * (2 * max_lag + 1) / (6 * self.bandwidth)
        self.correction = 1 / (1 - (rows + 2 * kernel_sums.sum()) / rows**2)

    def compute_covariance(self, influence: Array) -> Array:
        """Return the Bartlett-weighted sum of the autocovariances of `influence`."""
        series, width = self.series, self.bandwidth
        values = influence if series.consecutive else influence[..., series.order]
        start = np.repeat(series.starts, series.sizes)
        end = start + np.repeat(series.sizes, series.sizes)
        row = np.arange(len(start))
        high, low = np.minimum(row + width, end), np.maximum(row - width + 1, start)
        # Bartlett's triangle is a moving sum of moving sums, so its cost is free of its width.
        sums = _compute_prefix_sums(values)
        double_sums = _compute_prefix_sums(sums)
        ahead = (
            double_sums[..., high + 1]
            - double_sums[..., row + 1]
            + (row + width - high) * sums[..., end]
        )
        behind = (
            double_sums[..., row + 1]
            - double_sums[..., low]
            + (low - row + width - 1) * sums[..., start]
        )
        return values @ (ahead - behind).mT * (self.correction / width)


def _compute_prefix_sums(values: Array) -> Array:
    """Entry i is the sum of the values before i."""
    sums = np.zeros((*values.shape[:-1], values.shape[-1] + 1))
    np.cumsum(values, axis=-1, out=sums[..., 1:])
    return sums
