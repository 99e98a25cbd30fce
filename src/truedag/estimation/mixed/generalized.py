"""Generalized linear mixed models for a batch of data sets: arrays in, estimates out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from truedag.estimation.estimates import Failure
from truedag.estimation.linalg.elimination import (
    compute_inverse_root,
    multiply_vectors,
    view_diagonal,
)
from truedag.estimation.maximization import (
    EXACT_TOLERANCE,
    ColumnScaling,
    Likelihood,
    LocalModel,
    Maximum,
    find_null_directions,
    maximize_in_single_precision,
    maximize_likelihood,
)
from truedag.estimation.mixed.laplace import MarginalLikelihood
from truedag.estimation.mixed.log_densities import LogDensity
from truedag.estimation.mixed.random_design import (
    CrossedDesign,
    GroupedDesign,
    RandomDesign,
    RandomFactor,
)
from truedag.estimation.mixed.sufficient_statistics import orthonormalize_columns, stack_columns
from truedag.language.values import Array

_START_SD = 0.6
_SINGULAR_SD = 1e-3
_MAX_DISPERSION = 1e5  # a negative binomial with this theta is as good as Poisson
_DIFFERENCE_STEP = 1e-3


@dataclass(frozen=True)
class GeneralizedMixedFit:
    """A batch of fitted models, with p fixed and q random coefficients and m covariance parameters.

    Attributes
    ----------
    failure : (replicates,) int8 array
        Codes of `Failure`, which do not count aliased columns or separation.
    coefficients : (replicates, p) array
    root : (replicates, k, k) array
        ``root.T @ root`` is the joint covariance of the coefficients, the covariance parameters
        and, last, the logarithm of any dispersion parameter.
    aliased : (replicates, p) bool array
    null_directions, separation_directions : (replicates, p or 1, p) array
        Rows are directions in which the coefficients are not determined, or 0.
    variances : (replicates, q, q) array
        The covariance matrix of the random effects, factor by factor.
    variance_derivatives : (replicates, m, q, q) array
        Its derivatives by the covariance parameters.
    group_counts : (replicates, q) int array
    dispersion : (replicates,) array, optional
    loglik : (replicates,) array
        Without the terms that depend on the response alone.
    """

    failure: Array
    coefficients: Array
    root: Array
    aliased: Array
    null_directions: Array
    separation_directions: Array
    variances: Array
    variance_derivatives: Array
    group_counts: Array
    dispersion: Array | None
    loglik: Array

    @property
    def variances_se(self) -> Array:
        """The delta-method standard errors of `variances`; NaN for a variance of 0."""
        start = self.coefficients.shape[1]
        root = self.root[:, :, start : start + self.variance_derivatives.shape[1]]
        se = np.linalg.norm(np.einsum("rkm,rmij->rkij", root, self.variance_derivatives), axis=1)
        return np.where(self.variances == 0, np.nan, se)


@dataclass
class _DispersionLikelihood:
    """Adds a last parameter a, with ``dispersion = 1 / a²``, differentiated numerically.

    Like a variance of 0, the Poisson limit a = 0 is then an ordinary maximum.
    """

    inner: MarginalLikelihood

    def select_replicates(self, indices: Array) -> _DispersionLikelihood:
        return _DispersionLikelihood(self.inner.select_replicates(indices))

    def _evaluate_inner(self, parameters: Array, shift: float) -> LocalModel:
        inner = self.inner
        inner.dispersion = _to_dispersion(parameters[:, -1:, None] + shift)
        local = inner.evaluate_at(parameters[:, :-1])
        normalizer = inner.log_density.compute_normalizer(inner.y, inner.dispersion)
        if inner.weights is not None:
            normalizer *= inner.weights
        return local._replace(loglik=local.loglik + normalizer.sum((1, 2)))

    def evaluate_at(self, parameters: Array) -> LocalModel:
        step = _DIFFERENCE_STEP
        center, above, below = (self._evaluate_inner(parameters, s) for s in (0, step, -step))
        information = np.pad(center.information, ((0, 0), (0, 1), (0, 1)))
        information[:, -1, :-1] = information[:, :-1, -1] = (below.score - above.score) / (2 * step)
        information[:, -1, -1] = (2 * center.loglik - above.loglik - below.loglik) / step**2
        score = np.column_stack([center.score, (above.loglik - below.loglik) / (2 * step)])
        return LocalModel(center.loglik, score, information)


def _to_dispersion(parameter: Array) -> Array:
    return 1 / (parameter * parameter + 1 / _MAX_DISPERSION)


def fit_generalized_mixed(
    matrix: Array,
    y: Array,
    factors: Sequence[RandomFactor],
    log_density: LogDensity,
    initial_eta: Array,
    *,
    offset: Array | None = None,
    weights: Array | None = None,
    has_intercept: bool = True,
    has_dispersion: bool = False,
    node_count: int = 1,
    tolerance: float = EXACT_TOLERANCE,
) -> GeneralizedMixedFit:
    """Maximize the marginal likelihood of each replicate. Replicates fail independently.

    Parameters
    ----------
    matrix : (replicates, p, rows) array
        The fixed-effects columns. They are overwritten.
    y : (replicates or 1, rows) array
    factors : sequence of RandomFactor
        One factor with any columns, or several with intercepts alone.
    log_density : LogDensity
    initial_eta : (replicates or 1, rows) array
        Rough values of the linear predictor, whose least-squares fit gives the start values.
    offset, weights : (replicates or 1, rows) array, optional
        A weight multiplies its row's log density. All arrays must be finite where it is 0.
    has_intercept : bool
        Whether the first column is an intercept.
    has_dispersion : bool
        Whether to estimate the dispersion parameter of `log_density`.
    node_count : int
        1 for Laplace's approximation, or the number of adaptive quadrature nodes, which
        requires one factor with one column.
    tolerance : float
        As in `maximize_likelihood`.

    Returns
    -------
    GeneralizedMixedFit
    """
    count, size, row_count = matrix.shape
    is_fitted = None if weights is None else (weights > 0) * 1.0
    scaling = ColumnScaling.standardize_columns(matrix, is_fitted, has_intercept)
    products = matrix @ matrix.mT
    aliased, null_directions = find_null_directions(products, 1e-11 * view_diagonal(products))
    if aliased.any():
        matrix[aliased] = 0
        products = matrix @ matrix.mT
    design, to_random = _build_random_design(factors, row_count, is_fitted)
    root = compute_inverse_root(products)
    target = initial_eta if offset is None else initial_eta - offset
    coefficients = multiply_vectors(root.mT @ root, np.vecdot(matrix, target[:, None]))
    basis = (
        design.basis if len(factors) == 1 else np.eye(len(factors))[:, None] * np.eye(len(factors))
    )
    others = [*_START_SD * np.einsum("mii->m", basis), *[0.5] * has_dispersion]
    start = np.column_stack([coefficients, np.tile(others, (count, 1))])

    # Numerical derivatives need modes that are exact up to rounding.
    is_exact = has_dispersion or node_count > 1
    marginal = MarginalLikelihood(
        matrix,
        y[:, None],
        None if offset is None else offset[:, None],
        None if weights is None else weights[:, None],
        design,
        log_density,
        1e-10 if is_exact else tolerance**0.7,
        node_count,
    )
    likelihood = _DispersionLikelihood(marginal) if has_dispersion else marginal
    if is_exact or tolerance <= EXACT_TOLERANCE:
        maximum = maximize_likelihood(likelihood, start, max(tolerance, 1e-8 * has_dispersion))
    else:
        maximum = maximize_in_single_precision(
            marginal, marginal.round_to_single(), start, tolerance
        )
    if node_count > 1:
        maximum = _recompute_information(likelihood, maximum)

    factor = np.tensordot(maximum.parameters[:, size : size + len(basis)], basis, 1)
    factor[np.abs(factor) < _SINGULAR_SD] = 0
    factor = to_random @ factor
    derivatives = to_random[:, None] @ basis @ factor.mT[:, None]
    root, dispersion = scaling.unscale_rows(maximum.root), None
    if has_dispersion:
        dispersion = _to_dispersion(maximum.parameters[:, -1])
        root[:, :, -1] *= (-2 * maximum.parameters[:, -1] * dispersion)[:, None]
    counts = [
        np.broadcast_to(f.groups.count_nonempty(is_fitted), count)
        for f in factors
        for _ in f.columns
    ]
    group_counts = np.stack(counts, 1)
    failure = np.where(maximum.converged, Failure.NONE, Failure.NO_CONVERGENCE).astype(np.int8)
    failure[np.broadcast_to(np.isnan(to_random).any((1, 2)), count)] = Failure.NOT_IDENTIFIED
    failure[group_counts.min(1) < 2] = Failure.TOO_FEW_ROWS
    return GeneralizedMixedFit(
        failure,
        scaling.unscale_rows(maximum.parameters[:, None, :size])[:, 0],
        root,
        aliased,
        scaling.unscale_directions(null_directions),
        scaling.unscale_directions(maximum.divergence[:, None, :size]),
        factor @ factor.mT,
        derivatives + derivatives.mT,
        group_counts,
        dispersion,
        maximum.loglik,
    )


def _build_random_design(
    factors: Sequence[RandomFactor], row_count: int, is_fitted: Array | None
) -> tuple[RandomDesign, Array]:
    """Return Z, and the (replicates or 1, q, q) map from its effects to those of `factors`."""
    groups, columns = factors[0]
    if len(factors) > 1:
        return CrossedDesign([factor.groups for factor in factors]), np.eye(len(factors))[None]
    if len(columns) == 1 and np.ndim(columns[0]) == 0:
        return GroupedDesign(groups), np.ones((1, 1, 1))
    stacked = stack_columns(columns, row_count, is_fitted)
    fitted_counts = np.full(1, row_count) if is_fitted is None else is_fitted.sum(1)
    to_random = orthonormalize_columns(stacked, fitted_counts)
    return GroupedDesign(groups, stacked), to_random


def _recompute_information(likelihood: Likelihood, maximum: Maximum) -> Maximum:
    """Replace the approximate information by forward differences of the exact score."""
    step, parameters = 1e-5, maximum.parameters
    score = likelihood.evaluate_at(parameters).score
    shifts = step * np.eye(parameters.shape[1])
    differences = np.stack(
        [score - likelihood.evaluate_at(parameters + s).score for s in shifts], 1
    )
    information = (differences + differences.mT) / (2 * step)
    is_valid = np.isfinite(information).all((1, 2)) & ~maximum.divergence.any(1)
    root = compute_inverse_root(np.where(is_valid[:, None, None], information, 0.0))
    return replace(maximum, root=np.where(is_valid[:, None, None], root, maximum.root))
