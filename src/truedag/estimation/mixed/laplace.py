"""The marginal log-likelihood of a generalized linear mixed model, with exact derivatives.

    eta = X beta + Z b + offset,    b ~ N(0, Psi),    Psi = L L'

The parameters are beta and the free entries of L. Every L is allowed, so a variance of 0 is an
ordinary maximum. With w the negated second derivative of a row's log density by eta, and at the
conditional mode b, each block of effects has

    s = Z' score,    A = Z' diag(w) Z,    N = (I + A Psi)⁻¹,    M = Psi N,    b = Psi s.

Laplace's approximation is the sum of the log densities, minus (b's + log det(I + A Psi)) / 2 for
each block. Its derivatives follow from differentiating b = Psi s implicitly. No formula inverts
Psi. Arrays have the axes (replicate, parameter or 1, block, q, q or 1).
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from truedag.estimation.linalg.cross_products import select_replicates
from truedag.estimation.maximization import LocalModel, sum_row_products
from truedag.estimation.mixed.log_densities import LogDensity, get_normal_quadrature
from truedag.estimation.mixed.random_design import GroupedDesign, RandomDesign
from truedag.language.values import Array

_MAX_MODE_ITERATIONS = 100
_ROW_ARRAYS = ("matrix", "y", "offset", "weights")


class _Mode(NamedTuple):
    effects: Array  # b, with `remainder` added
    remainder: Array  # the last Newton step, which the rows' values do not include
    eta: Array
    score: Array  # of each row
    weight: Array  # w
    log_density: Array
    weight_slope: Array
    weight_curvature: Array
    block_score: Array  # s
    products: Array  # A
    shrinkage: Array  # N


@dataclass
class ModeCache:
    """The last conditional modes and their derivatives, from which the next are extrapolated."""

    parameters: Array  # (replicates, k)
    effects: Array  # (replicates, 1, blocks, q, 1)
    derivatives: Array  # (replicates, k, blocks, q, 1)


@dataclass
class MarginalLikelihood:
    """The log-likelihood of a batch, by Laplace's approximation or adaptive quadrature.

    Attributes
    ----------
    matrix : (replicates, p, rows) array
        X.
    y, offset, weights : (replicates or 1, 1, rows) array
        The last two are optional. A weight of 0 excludes a row.
    random_design : RandomDesign
    log_density : LogDensity
    mode_tolerance : float
        The largest error in a row's eta at which the search for the modes stops.
    node_count : int
        The number of Gauss-Hermite nodes. Above 1, q must be 1, and the information is still
        that of Laplace's approximation.
    dispersion : (replicates, 1, 1) array, optional
        The family's dispersion parameter, held fixed.
    """

    matrix: Array
    y: Array
    offset: Array | None
    weights: Array | None
    random_design: RandomDesign
    log_density: LogDensity
    mode_tolerance: float
    node_count: int = 1
    dispersion: Array | None = None
    cache: ModeCache | None = None

    def select_replicates(self, indices: Array) -> MarginalLikelihood:
        """Return the likelihood of the replicates at `indices`."""
        arrays = {name: getattr(self, name) for name in _ROW_ARRAYS}
        return replace(
            self,
            **{k: select_replicates(v, indices) for k, v in arrays.items() if v is not None},
            random_design=self.random_design.select_replicates(indices),
            cache=self.cache and ModeCache(*(v[indices] for v in vars(self.cache).values())),
        )

    def _iterate_derivatives(self, eta: Array) -> Iterator[tuple[Array, ...]]:
        for arrays in self.log_density.iterate_derivatives(self.y, eta, self.dispersion):
            yield arrays if self.weights is None else tuple(a * self.weights for a in arrays)

    def _expand_effects(self, effects: Array) -> Array:
        return self.random_design.expand_effects(effects[..., 0].astype(self.matrix.dtype))

    def round_to_single(self) -> MarginalLikelihood:
        """Return a copy that holds the rows in float32."""
        arrays = {name: getattr(self, name) for name in _ROW_ARRAYS}
        return replace(
            self, **{k: v.astype(np.float32) for k, v in arrays.items() if v is not None}
        )

    def _find_mode(self, parameters: Array, covariance: Array) -> _Mode:
        """Solve b = Psi s by Newton's method. The score is NaN where that fails."""
        design, size = self.random_design, self.matrix.shape[1]
        fixed = parameters[:, None, :size].astype(self.matrix.dtype) @ self.matrix
        if self.offset is not None:
            fixed += self.offset
        if self.cache is None:
            effects = design.project_rows(np.zeros_like(fixed))[..., None].astype(float)
        else:
            change = parameters - self.cache.parameters
            effects = (
                self.cache.effects
                + np.einsum("rk,rk...->r...", change, self.cache.derivatives)[:, None]
            )
            effects[~(np.abs(effects) < 30)] = 0
        identity = np.eye(covariance.shape[-1])
        for _ in range(_MAX_MODE_ITERATIONS):
            eta = self._expand_effects(effects)
            eta += fixed
            derivatives = self._iterate_derivatives(eta)
            score, weight = next(derivatives)
            block_score = design.project_rows(score)[..., None]
            products = design.compute_cross_products(weight)
            shrinkage = _invert_blocks(identity + _multiply_blocks(products, covariance))
            step = _multiply_blocks(
                shrinkage.mT, _multiply_blocks(covariance, block_score) - effects
            )
            lengths = design.bound_changes(step[..., 0])[..., None] + 1e-300
            pending = lengths.max((1, 2, 3, 4)) > self.mode_tolerance
            if not pending.any():
                break
            # These log densities have |w'| <= w, so this damping prevents overshooting.
            step *= np.where(lengths > 0.5, np.log1p(lengths) / lengths, 1.0)
            effects[pending] += step[pending]
        score[pending] = np.nan
        (log_density,), (slope, curvature) = derivatives
        return _Mode(
            effects + step,
            step,
            eta,
            score,
            weight,
            log_density,
            slope,
            curvature,
            block_score,
            products,
            shrinkage,
        )

    def evaluate_at(self, parameters: Array) -> LocalModel:
        """Return the log-likelihood, without its constant, and its derivatives."""
        design, matrix, basis = self.random_design, self.matrix, self.random_design.basis
        size = matrix.shape[1]
        factor = np.einsum("rm,mij->rij", parameters[:, size:], basis)[:, None, None]
        covariance = _multiply_blocks(factor, factor.mT)
        by_factor = _multiply_blocks(basis[:, None], factor.mT)
        by_factor = by_factor + by_factor.mT  # dPsi
        mode = self._find_mode(parameters, covariance)
        products, shrinkage, remainder = mode.products, mode.shrinkage, mode.remainder
        block_score = mode.block_score - _multiply_blocks(products, remainder)
        posterior = _multiply_blocks(covariance, shrinkage)  # M
        precision = _multiply_blocks(shrinkage, products)  # Z' V⁻¹ Z of the working linear model

        # First derivatives, by every parameter, of b, eta, s and A.
        weighted = matrix * mode.weight
        cross = design.project_rows(weighted)[..., None]
        shifted_score = _multiply_blocks(by_factor, block_score)
        d_effects = np.concatenate(
            [-_multiply_blocks(posterior, cross), _multiply_blocks(shrinkage.mT, shifted_score)], 1
        )
        d_eta = self._expand_effects(d_effects)
        d_eta[:, :size] += matrix
        d_score = -_multiply_blocks(products, d_effects)
        d_score[:, :size] -= cross
        d_products = design.compute_cross_products(d_eta * mode.weight_slope)
        self.cache = ModeCache(parameters, mode.effects, d_effects)

        row_variances = design.compute_row_variances(posterior.astype(matrix.dtype))
        skewness = design.project_rows(row_variances * mode.weight_slope)[..., None]
        adjoint = _multiply_blocks(shrinkage, skewness)
        by_covariance = _multiply_blocks(block_score - adjoint, block_score.mT) - precision
        by_covariance = by_covariance.sum((1, 2))
        by_covariance = (by_covariance + by_covariance.mT) / 2  # twice the gradient by Psi
        gain = sum_row_products(remainder, mode.block_score + block_score - skewness)
        gain -= sum_row_products(mode.effects, block_score)
        loglik = (_compute_log_det(shrinkage).sum((1, 2)) + gain[:, 0, 0]) / 2
        loglik += mode.log_density.sum((1, 2))
        score = sum_row_products(d_products, posterior)[..., 0] / -2
        score[:, :size] += (
            np.vecdot(matrix, mode.score) - sum_row_products(cross, remainder)[..., 0]
        )
        score[:, size:] += (
            sum_row_products(shifted_score, block_score)
            - sum_row_products(by_factor, precision.sum(2))
        )[..., 0] / 2

        curvature = row_variances * mode.weight_curvature
        curvature -= mode.weight_slope * self._expand_effects(_multiply_blocks(posterior, skewness))
        turned = _multiply_blocks(posterior, d_products)
        information = (
            sum_row_products(d_eta * curvature, d_eta) - sum_row_products(turned, turned.mT)
        ) / 2
        information[:, :size] += sum_row_products(weighted, d_eta)
        information[:, size:] -= sum_row_products(shifted_score, d_score)
        mixed = sum_row_products(
            _multiply_blocks(shrinkage.mT, _multiply_blocks(by_factor, shrinkage)), d_products
        )
        mixed += sum_row_products(_multiply_blocks(by_factor, adjoint), d_score)
        information[:, size:] += mixed / 2
        information[:, :, size:] += mixed.mT / 2
        turned = _multiply_blocks(precision, by_factor)
        information[:, size:, size:] -= sum_row_products(turned, turned.mT) / 2
        information[:, size:, size:] -= sum_row_products(
            by_covariance[:, None] @ basis, basis[None]
        )

        if self.node_count > 1:
            d_posterior = -posterior * posterior * d_products
            d_posterior[:, size:] += shrinkage * shrinkage * by_factor
            value, gradient = self._correct_by_quadrature(mode, posterior, d_eta, d_posterior)
            loglik, score = loglik + value, score + gradient
        return LocalModel(loglik, score, information)

    def _correct_by_quadrature(
        self, mode: _Mode, posterior: Array, d_eta: Array, d_posterior: Array
    ) -> tuple[Array, Array]:
        """Return what adaptive quadrature adds to Laplace's approximation, and its gradient.

        For each group that is log E exp(R(shift)), over a shift ~ N(0, M) from the mode, where R
        is the remainder of the log density after its second-order expansion.
        """
        design = self.random_design
        assert isinstance(design, GroupedDesign)
        nodes, node_weights = get_normal_quadrature(self.node_count)
        sd = np.sqrt(posterior[..., 0]) + 1e-150
        sum_rows = design.groups.sum_by_group
        total, by_sd, by_eta = np.zeros(sd.shape), np.zeros(sd.shape), np.zeros(mode.eta.shape)
        for node, node_weight in zip(nodes, node_weights, strict=True):
            shift = design.expand_effects(node * sd)
            derivatives = self._iterate_derivatives(mode.eta + shift)
            (score, _), (log_density,) = next(derivatives), next(derivatives)
            remainder = (
                log_density - mode.log_density - shift * (mode.score - shift * mode.weight / 2)
            )
            mass = node_weight * np.exp(sum_rows(remainder))
            excess = (score - mode.score + shift * mode.weight) * design.groups.expand_to_rows(mass)
            total += mass[..., None]
            by_sd += node * design.project_rows(excess)
            by_eta += excess + shift * shift * mode.weight_slope * design.groups.expand_to_rows(
                mass / 2
            )
        by_eta /= design.groups.expand_to_rows(total[..., 0])
        gradient = (
            np.vecdot(d_eta, by_eta)
            + sum_row_products(d_posterior, by_sd / (2 * sd * total))[..., 0]
        )
        return np.log(total).sum((1, 2, 3)), gradient


def _multiply_blocks(left: Array, right: Array) -> Array:
    """Multiply stacks of matrices; elementwise, which is faster, if the inner size is 1."""
    return left * right if left.shape[-1] == 1 else left @ right


def _invert_blocks(matrices: Array) -> Array:
    if matrices.shape[-1] == 1:
        return 1 / matrices
    # LAPACK fails the whole stack for one singular matrix, as overflow could leave here.
    is_valid = (np.abs(matrices) < 1e13).all((-2, -1), keepdims=True)
    inverse = np.linalg.inv(np.where(is_valid, matrices, np.eye(matrices.shape[-1])))
    return np.where(is_valid, inverse, np.nan)


def _compute_log_det(matrices: Array) -> Array:
    return (
        np.log(matrices[..., 0, 0]) if matrices.shape[-1] == 1 else np.linalg.slogdet(matrices)[1]
    )
