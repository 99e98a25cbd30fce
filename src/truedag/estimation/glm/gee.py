"""Generalized estimating equations with an exchangeable correlation (Liang and Zeger 1986).

The scale and the correlation are moment estimates without a degrees-of-freedom correction, as
in R's geepack.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import override

import numpy as np

from truedag.estimation.design.groups import Groups
from truedag.estimation.estimates import Estimate, Failure, add_failure
from truedag.estimation.glm.working_matrix import compute_weighted_products
from truedag.estimation.inference.sandwich import ClusterDependence
from truedag.estimation.linalg.cross_products import sum_weighted_rows
from truedag.estimation.linalg.elimination import compute_inverse_root, multiply_vectors
from truedag.estimation.linalg.precision import match_precision, pack_columns
from truedag.estimation.regression_fit import RegressionFit
from truedag.language.values import Array

_MAX_ITERATIONS = 60


@dataclass(eq=False, kw_only=True)
class GeeFit(RegressionFit):
    """A marginal model fitted by GEE. It has no likelihood, and its errors are a sandwich.

    Attributes
    ----------
    correlation : (replicates,) array
        The working correlation within a cluster.
    derivatives, residuals : (replicates, columns, rows) and (replicates, rows) array
        The derivatives of the means in the metric of the working covariance, and the Pearson
        residuals. A row's estimating function is their product.
    cluster_df : (replicates,) array or None
        The number of clusters less that of the columns that are constant within clusters. None
        turns the small-sample correction off.
    """

    correlation: Array
    derivatives: Array
    residuals: Array
    cluster_df: Array | None

    @cached_property
    @override
    def parameters(self) -> dict[str, Estimate]:
        missing = np.full(len(self.correlation), np.nan)
        return {
            "correlation": Estimate(self.correlation, missing),
            "scale": Estimate(self.dispersion, missing),
        }

    @cached_property
    @override
    def _small_sample_factor(self) -> Array:
        """Replaces the factor G / (G - 1) that `dependence` applies."""
        assert isinstance(self.dependence, ClusterDependence)
        count = self.dependence.count
        return (count - 1) / (count if self.cluster_df is None else self.cluster_df)

    @override
    def compute_df(self, contrast: Array) -> Array | None:
        return self.cluster_df

    @override
    def compute_influence(self, contrasts: Array, levels: Array | None = None) -> Array:
        root = self.solution.root
        contrasts = match_precision(contrasts @ root.mT @ root, self.derivatives)
        return contrasts @ self.derivatives * self.residuals[:, None]


@np.errstate(all="ignore")
def fit_gee(independent: RegressionFit, *, small_sample: bool = True) -> GeeFit:
    """Solve the estimating equations by Fisher scoring.

    Parameters
    ----------
    independent : RegressionFit
        The fit under independence, with clustered errors and without smooths or absorbed factors.
        It gives the starting values, the clusters, and any dispersion parameter.
    small_sample : bool
        Whether to scale the sandwich by G / (G - q) and use t on G - q degrees of freedom, for G
        clusters and q columns that are constant within clusters.

    Returns
    -------
    GeeFit
    """
    start, family, link = independent.solution, independent.family, independent.link
    dependence = independent.dependence
    assert isinstance(dependence, ClusterDependence)
    data = start.single_precision[0] if start.single_precision else independent.data
    frame, groups = data.frame, dependence.groups
    matrix = pack_columns(data.design.columns, data.y.dtype.type)
    if start.aliased.any():
        matrix = matrix * ~start.aliased[:, :, None]
    sizes = groups.compute_sizes(None if frame.mask is None else frame.ones)
    pair_count, max_size = np.vecdot(sizes, sizes - 1), sizes.max(1)
    y, weights = data.fill_masked(data.y, family.fill_value), data.prior_weights
    tolerance = 1e-7 if frame.batch.is_simulated else 1e-16
    beta, is_active = start.beta.copy(), start.failure == 0
    for _ in range(_MAX_ITERATIONS):
        eta = (match_precision(beta, y)[:, None] @ matrix)[:, 0]
        eta = data.fill_masked(
            eta if data.design.offset is None else eta + data.design.offset, link.fill_value
        )
        mean, slope = link.compute_mean_and_slope(eta)
        precision = 1 / np.sqrt(family.compute_variance(mean, independent.dispersion_parameter))
        if weights is not None:
            precision = data.fill_masked(precision * np.sqrt(match_precision(weights, y)), 0.0)
        residuals, derivatives = (y - mean) * precision, matrix * (slope * precision)[:, None]
        totals, derivative_totals = groups.sum_by_group(residuals), groups.sum_by_group(derivatives)
        squares = np.vecdot(residuals, residuals).astype(float)
        scale = squares / frame.row_counts
        correlation = (np.vecdot(totals, totals) - squares) / (scale * pair_count)
        # Outside these bounds, the working correlation matrix is not positive definite.
        correlation = np.nan_to_num(correlation * (pair_count > 0)).clip(
            -0.99 / np.maximum(max_size - 1, 1), 0.999
        )
        # Its inverse is proportional to the identity less `shrinkage` in every entry.
        shrinkage = correlation[:, None] / (1 + (sizes - 1) * correlation[:, None]) * (sizes > 0)
        shrunk = derivative_totals * shrinkage[:, None]
        information = compute_weighted_products(derivatives, None) - shrunk @ derivative_totals.mT
        gradient = sum_weighted_rows(derivatives, residuals) - multiply_vectors(shrunk, totals)
        root = compute_inverse_root(information)
        whitened = multiply_vectors(root, gradient)
        decrement = np.vecdot(whitened, whitened) / (scale * (1 - correlation))
        is_active &= decrement > tolerance
        if not is_active.any():
            break
        beta[is_active] += multiply_vectors(root.mT, whitened)[is_active]
    failure = add_failure(start.failure, is_active | np.isnan(decrement), Failure.NO_CONVERGENCE)
    cluster_df = None
    if small_sample:
        cluster_df = dependence.count - _count_cluster_level_columns(matrix, groups, sizes)
        failure = add_failure(failure, cluster_df < 1, Failure.TOO_FEW_ROWS)
        cluster_df = independent.broadcast_replicates(cluster_df)
    solution = replace(
        start,
        failure=failure,
        beta=beta,
        root=root,
        dispersion=scale,
        loglik=np.full(len(beta), np.nan),
        eta=None,
        coupling=None,
        single_precision=(data, eta) if start.single_precision else None,
    )
    return GeeFit(
        independent.data,
        solution,
        family,
        link,
        independent.se_type,
        independent.cluster,
        correlation=correlation,
        derivatives=derivatives - groups.expand_to_rows(match_precision(shrunk, y)),
        residuals=residuals,
        cluster_df=cluster_df,
    )


def _count_cluster_level_columns(matrix: Array, groups: Groups, sizes: Array) -> Array:
    """Count the nonzero columns that do not vary within any cluster; at least 1."""
    totals, squares = groups.sum_by_group(matrix), np.vecdot(matrix, matrix)
    divisors: Array = sizes.clip(min=1)[:, None]
    means: Array = totals / divisors
    between: Array = np.vecdot(totals, means)
    return np.maximum((between > (1 - 1e-5) * squares).sum(1), 1)
