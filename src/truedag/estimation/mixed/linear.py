"""Linear mixed models for a batch of data sets: arrays in, estimates out.

    y = X beta + Z b[group] + e,    b ~ N(0, variances),    e ~ N(0, sigma² / weight)

`(1 + x | school)` is `fit_linear_mixed([1.0, x], y, [RandomFactor(school, [1.0, x])])`. The
effects of different factors are independent, so `variances` is block diagonal.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from truedag.estimation.design.groups import Groups
from truedag.estimation.estimates import Failure
from truedag.estimation.linalg.elimination import (
    compute_inverse_root,
    eliminate_columns,
    view_diagonal,
)
from truedag.estimation.mixed.crossed import compute_crossed_statistics
from truedag.estimation.mixed.derivatives import list_free_entries
from truedag.estimation.mixed.likelihood import (
    ProfiledDeviance,
    compute_principal_axes,
    invert_positive_definite,
    minimize_deviance,
)
from truedag.estimation.mixed.random_design import RandomFactor
from truedag.estimation.mixed.sufficient_statistics import (
    SufficientStatistics,
    compute_intercept_statistics,
    compute_sufficient_statistics,
    orthonormalize_columns,
    stack_columns,
)
from truedag.language.values import Array, Numeric

_SINGULAR_TOLERANCE = 1e-4  # lme4's bound on an sd relative to sigma
_ALIASING_TOLERANCE = 1e-11  # of a column's sum of squares, left unexplained by earlier columns


@dataclass(frozen=True)
class LinearMixedFit:
    """A batch of fitted linear mixed models, with p fixed and q random coefficients.

    Attributes
    ----------
    failure : (replicates,) int8 array
        Codes of `Failure`. COLLINEAR is set only if nothing else failed, so a caller whose
        estimand does not involve the aliased columns may keep the fit.
    coefficients : (replicates, p) array
        0 for an aliased column.
    root : (replicates, p, p) array
        The coefficients' covariance is ``sigma**2 * root.T @ root``.
    aliased : (replicates, p) bool array
        The columns that are linear combinations of earlier ones.
    sigma, loglik : (replicates,) array
        The residual sd, and the log-likelihood, which is the restricted one under REML.
    variances : (replicates, q, q) array
        The covariance matrix of a group's random effects.
    group_counts : (replicates, q) int array
        The number of non-empty groups of each random coefficient.
    """

    failure: Array
    coefficients: Array
    root: Array
    aliased: Array
    sigma: Array
    variances: Array
    loglik: Array
    group_counts: Array
    _optimum: ProfiledDeviance
    _residual_df: Array
    _fixed_transform: Array  # from the working coefficients to the caller's
    _covariance_jacobian: Array  # the derivatives of variances / sigma² by Psi's entries

    @property
    @np.errstate(all="ignore")
    def sigma_se(self) -> Array:
        """The standard error of `sigma`, from the expected information."""
        variance = self._compute_delta_variance(0 * self._optimum.traces[:, None], 1)
        return self.sigma / 2 * np.sqrt(variance[:, 0])

    @property
    @np.errstate(all="ignore")
    def variances_se(self) -> Array:
        """The standard errors of `variances`, from the expected information; unreliable near 0."""
        by_psi = self._covariance_jacobian * self.sigma[:, None, None] ** 2
        variance = self._compute_delta_variance(by_psi, self.variances.reshape(len(by_psi), -1))
        return np.sqrt(variance).reshape(self.variances.shape)

    def compute_satterthwaite_df(self, contrast: Array) -> Array:
        """Return Satterthwaite's degrees of freedom for ``contrast @ coefficients``.

        `contrast` has the shape (p,) or (replicates, p).
        """
        with np.errstate(all="ignore"):
            working = contrast[..., None, :] @ self._fixed_transform
            solved = working @ self._optimum.unscaled_covariance
            derivatives = np.einsum(
                "ri,rmij,rj->rm", solved[:, 0], self._optimum.first_order, solved[:, 0]
            )
            df = (
                2
                / self._compute_delta_variance(derivatives[:, None] / (solved @ working.mT), 1)[
                    :, 0
                ]
            )
        return np.fmax(np.fmin(df, self._residual_df), 1)

    @cached_property
    def _inverse_information(self) -> Array:
        return invert_positive_definite(self._optimum.information)

    def _compute_delta_variance(self, by_psi: Array, by_scale: Numeric) -> Array:
        """The delta method, from derivatives by Psi's entries and by log(sigma²)."""
        df = self._residual_df[:, None]
        gradient = by_psi - (by_scale / df)[..., None] * self._optimum.traces[:, None]
        return 2 * (np.vecdot(gradient @ self._inverse_information, gradient) + by_scale**2 / df)


def fit_linear_mixed(
    columns: Sequence[Numeric],
    response: Array,
    factors: Sequence[RandomFactor],
    *,
    mask: Array | None = None,
    weights: Array | None = None,
    reml: bool = True,
    parents: Sequence[Groups] = (),
    is_simulated: bool = False,
) -> LinearMixedFit:
    """Fit a linear mixed model to each replicate. Replicates fail independently.

    Every array broadcasts to (replicates, rows). Pass one that is equal in all replicates as a
    scalar or as (1, rows): groups with equal random columns are then pooled, and the cost of the
    optimization does not grow with their number.

    Parameters
    ----------
    columns : sequence of arrays
        The fixed-effects columns, including any intercept.
    response : array
    factors : sequence of RandomFactor
    mask : bool array, optional
        The rows to fit. Other rows may hold any value, including NaN.
    weights : array, optional
        Precision weights.
    reml : bool
        False for maximum likelihood.
    parents : sequence of Groups
        For intercepts nested above a single factor: each maps the previous level's groups to
        larger groups. This takes linear time, unlike further `factors`.
    is_simulated : bool
        Whether an error of 0.001 standard errors is acceptable.

    Returns
    -------
    LinearMixedFit
    """
    with np.errstate(all="ignore"):
        groups = [factor.groups for factor in factors]
        row_count = groups[0].codes.shape[1]
        if mask is not None:
            weights = np.where(mask, 1.0 if weights is None else weights, 0.0)
        is_fitted, log_weights = None, 0.0
        if weights is not None:
            weights = np.atleast_2d(weights) * np.ones(row_count)
            is_fitted = (weights != 0) * 1.0
            log_weights = np.log(weights + (1 - is_fitted)).sum(1)
        statistics, shift, transforms = _reduce_rows(columns, response, factors, weights)
        statistics, count = replace(statistics, parents=tuple(parents)), len(shift)
        fitted_counts = np.broadcast_to(row_count if is_fitted is None else is_fitted.sum(1), count)
        counts = np.hstack(
            [_count_groups(g.compute_sizes(is_fitted), parents, count) for g in groups]
        )
        block_sizes = statistics.block_sizes
        to_random = _join_diagonal_blocks(transforms * (len(parents) + 1))

        failure = np.zeros(count, np.int8)
        if not np.isfinite(statistics.within.sum()):
            not_finite = ~np.isfinite(statistics.within.sum((1, 2)))
            failure[not_finite] = Failure.NOT_FINITE
            statistics.within[not_finite], statistics.blocks[not_finite] = 0, 0
        # A level with as many groups as the level or the rows below it has no variance of its own.
        inner_counts = np.c_[fitted_counts, counts[:, :-1]] if parents else fitted_counts[:, None]
        is_redundant = (counts >= inner_counts).any(1)
        failure[np.isnan(to_random.sum((1, 2))) | is_redundant] = Failure.NOT_IDENTIFIED
        pooled = statistics.pool_groups()
        scale, aliased = _compute_column_scales(
            pooled.total, shift, row_count if weights is None else weights.sum(1)
        )
        pooled = pooled.scale_columns(scale)
        view_diagonal(pooled.within)[:, -aliased.shape[1] :][aliased] = 1
        failure[aliased[:, -1] & (failure == 0)] = Failure.NOT_FINITE  # the residual variance is 0
        aliased = aliased[:, :-1]
        rank = (~aliased).sum(1)
        failure[(fitted_counts <= rank + 1) | (counts.min(1) < 2)] = Failure.TOO_FEW_ROWS

        residual_counts: Array = fitted_counts - reml * rank
        df: Array = np.maximum(residual_counts, 1.0)
        optimum, converged = minimize_deviance(pooled, df, reml, failure == 0, is_simulated)
        failure[(failure == 0) & ~converged] = Failure.NO_CONVERGENCE
        failure[(failure == 0) & aliased.any(1)] = Failure.COLLINEAR

        response_scale = 1 / scale[:, -1]
        to_fixed = (np.eye(len(columns)) - shift[:, :-1, :-1]) * scale[:, None, :-1]
        to_fixed *= response_scale[:, None, None]
        sigma = np.sqrt(optimum.rss / df) * response_scale
        deviance = (
            optimum.deviance + df * (1 + np.log(2 * np.pi * response_scale**2 / df)) - log_weights
        )
        deviance -= 2 * reml * np.log(np.where(aliased, 1, scale[:, :-1])).sum(1)
        axes, sds = compute_principal_axes(optimum.factor, block_sizes)
        factor = axes * np.where(sds < _SINGULAR_TOLERANCE, 0.0, sds)[:, None]
        covariance_root = to_random @ factor * sigma[:, None, None]
        q, basis = factor.shape[1], to_random[:, None]
        by_entry = basis @ list_free_entries(block_sizes)[2].reshape(-1, q, q) @ basis.mT
        return LinearMixedFit(
            failure=failure,
            coefficients=(to_fixed @ optimum.coefficients[..., None])[..., 0] + shift[:, :-1, -1],
            root=compute_inverse_root(optimum.products, 0)
            @ to_fixed.mT
            / response_scale[:, None, None],
            aliased=aliased,
            sigma=sigma,
            variances=covariance_root @ covariance_root.mT,
            loglik=-deviance / 2,
            group_counts=np.repeat(counts, block_sizes, 1),
            _optimum=optimum,
            _residual_df=df,
            _fixed_transform=to_fixed,
            _covariance_jacobian=by_entry.reshape(len(basis), -1, q * q).mT,
        )


def _reduce_rows(
    columns: Sequence[Numeric],
    response: Array,
    factors: Sequence[RandomFactor],
    weights: Array | None,
) -> tuple[SufficientStatistics, Array, list[Array]]:
    """Return the statistics, the `_center_columns` shifts, and each factor's change of basis."""
    groups = [factor.groups for factor in factors]
    random, row_count = (
        [column for factor in factors for column in factor.columns],
        groups[0].codes.shape[1],
    )
    is_intercept = len(random) == 1 and np.array_equal(random[0], 1.0)
    if (
        is_intercept
        and weights is None
        and (statistics := compute_intercept_statistics([*columns, response], groups[0]))
    ):
        return statistics, np.zeros(statistics.within.shape), [np.ones((1, 1, 1))]
    designs = [stack_columns(factor.columns, row_count, weights) for factor in factors]
    count = max(*map(len, designs), *map(len, groups))
    designs = [_repeat_replicates(design, count) for design in designs]
    data = _repeat_replicates(stack_columns([*columns, response], row_count, weights), count)
    shift, fitted_counts = _center_columns(data, columns, weights), np.full(1, row_count)
    if weights is not None:
        fitted_counts = np.count_nonzero(weights, 1)
        for array in (data, *designs):
            array *= np.sqrt(weights)[:, None]
    transforms = [orthonormalize_columns(design, fitted_counts) for design in designs]
    if len(factors) > 1:
        return compute_crossed_statistics(data, designs, groups), shift, transforms
    return compute_sufficient_statistics(data, designs[0], groups[0]), shift, transforms


def _repeat_replicates(array: Array, count: int) -> Array:
    return array if len(array) >= count else np.repeat(array, count, 0)


def _join_diagonal_blocks(blocks: Sequence[Array]) -> Array:
    size, start = sum(block.shape[1] for block in blocks), 0
    matrices = np.zeros((len(blocks[0]), size, size))
    for block in blocks:
        part = slice(start, start := start + block.shape[1])
        matrices[:, part, part] = block
    return matrices


def _count_groups(sizes: Array, parents: Sequence[Groups], replicates: int) -> Array:
    """Count the non-empty groups of each level, from the `sizes` of the innermost groups."""
    counts = np.empty((replicates, len(parents) + 1), int)
    counts[:, 0] = np.count_nonzero(sizes, axis=1)
    for level, parent in enumerate(parents, 1):
        sizes = parent.sum_by_group(sizes)
        counts[:, level] = np.count_nonzero(sizes, axis=1)
    return counts


def _center_columns(data: Array, columns: Sequence[Numeric], weights: Array | None) -> Array:
    """Center the columns after the intercept in place, to avoid cancellation in cross-products.

    Entry (i, j) of the result is the multiple of column i that was subtracted from column j.
    """
    replicates, k, n = data.shape
    shift = np.zeros((replicates, k, k))
    for i, column in enumerate(columns):
        if np.size(column) <= n and np.all(column == 1):
            row_weights: Array = np.ones((1, n)) if weights is None else weights
            totals: Array = row_weights.sum(1, keepdims=True)
            fractions: Array = row_weights / totals
            means = data[:, i + 1 :] @ fractions[..., None]
            data[:, i + 1 :] -= means
            shift[:, i, i + 1 :] = means[..., 0]
            break
    return shift


def _compute_column_scales(total: Array, shift: Array, weight: Numeric) -> tuple[Array, Array]:
    """Return the factors that give each column unit norm (0 if aliased), and the aliased mask."""
    squares = view_diagonal(total)
    # Centering leaves rounding error, not zeros, of a constant column.
    constant = ~(squares > 1e-26 * np.reshape(weight, (-1, 1)) * shift.sum(1) ** 2)
    scale = np.where(constant, 0.0, squares**-0.5)
    correlations = total * scale[:, :, None] * scale[:, None, :]
    aliased = ~(
        eliminate_columns(correlations, np.full(scale.shape, _ALIASING_TOLERANCE))[1]
        > _ALIASING_TOLERANCE
    )
    return np.where(aliased, 0.0, scale), aliased
