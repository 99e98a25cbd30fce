"""A linear mixed model's deviance, with the coefficients and sigma profiled out, and its minimum.

The unknown is a square root L of Psi = L L', the group effects' covariance relative to sigma².
Every L is allowed, so a variance of 0 is an ordinary minimum that Newton's method reaches.
Derivatives are first taken in the entries of Psi, in which the rows' covariance V is linear.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields
from itertools import accumulate, pairwise

import numpy as np

from truedag.estimation.linalg.elimination import eliminate_columns, normalize_steps, view_diagonal
from truedag.estimation.mixed.crossed import differentiate_crossed
from truedag.estimation.mixed.derivatives import (
    differentiate_correlated,
    differentiate_nested,
    list_free_entries,
)
from truedag.estimation.mixed.sufficient_statistics import SufficientStatistics
from truedag.language.values import Array

_MAX_ITERATIONS = 100
_CONVERGENCE_TOLERANCE = 1e-11  # the predicted decrease in deviance
_SIMULATION_TOLERANCE = 1e-6  # the same, for an error below 0.001 standard errors
_STALL_TOLERANCE = 1e-4  # the same, where rounding error hides any further decrease


@dataclass(frozen=True)
class ProfiledDeviance:
    """The fit at one L in each replicate. The last axes of length m run over Psi's entries."""

    factor: Array  # L
    deviance: Array  # without its constant
    coefficients: Array
    products: Array  # X' V⁻¹ X
    unscaled_covariance: Array  # its inverse
    rss: Array
    gradient: Array
    hessian: Array
    information: Array  # the Hessian's expectation
    traces: Array  # tr(P dV), which ties each entry's estimate to that of sigma
    first_order: Array  # -d(X' V⁻¹ X), of the shape (replicates, m, p, p)

    def update_replicates(self, indices: Array, other: ProfiledDeviance, mask: Array) -> None:
        """Overwrite the replicates at `indices` with those that `mask` selects from `other`."""
        for field in fields(self):
            getattr(self, field.name)[indices] = getattr(other, field.name)[mask]


def evaluate_deviance(
    statistics: SufficientStatistics, factor: Array, df: Array, reml: bool
) -> ProfiledDeviance:
    """Evaluate the profiled deviance and its derivatives by Psi, at ``Psi = factor @ factor.T``."""
    differentiate = differentiate_nested if statistics.parents else differentiate_correlated
    derivatives = (differentiate_crossed if statistics.crossed_shape else differentiate)(
        statistics, factor
    )
    products, first_order, k = (
        derivatives.products,
        derivatives.first_order,
        derivatives.products.shape[1],
    )
    steps, pivots = eliminate_columns(products[:, :-1, :-1], np.zeros((len(df), k - 1)))
    log_det = np.log(pivots).sum(1)
    is_singular = ~np.isfinite(log_det)
    products[is_singular], steps[is_singular], pivots[is_singular] = np.eye(k), np.eye(k - 1), 1
    padded = np.zeros(products.shape)
    padded[:, :-1, :-1] = unscaled = steps.mT / pivots[:, None] @ steps
    residual = -padded @ products[:, :, -1:]  # the residuals are W times this
    residual[:, -1] = 1
    rss = (products[:, -1:] @ residual)[:, 0, 0]
    deviance = derivatives.log_det + df * np.log(rss) + reml * log_det
    deviance[is_singular] = np.nan

    traces, expected = derivatives.traces, derivatives.pair_traces
    if reml:
        solved = unscaled[:, None] @ first_order[..., :-1, :-1]
        traces = traces - np.einsum("rmii->rm", solved)
        expected += np.einsum("rmij,rlji->rml", solved, solved) - 2 * derivatives.second_order(
            padded
        )

    residual_products = (first_order @ residual[:, None])[..., 0]
    observed = (
        derivatives.second_order(residual * residual.mT)
        - residual_products @ padded @ residual_products.mT
    )
    size, precision = df[:, None, None], (df / rss)[:, None, None]
    squares = residual_products @ residual * precision
    return ProfiledDeviance(
        factor=factor,
        deviance=deviance,
        coefficients=-residual[:, :-1, 0],
        products=products[:, :-1, :-1],
        unscaled_covariance=unscaled,
        rss=rss,
        gradient=traces - squares[..., 0],
        hessian=2 * precision * observed - expected - squares * squares.mT / size,
        information=expected - traces[:, None] * traces[..., None] / size,
        traces=traces,
        first_order=first_order[..., :-1, :-1],
    )


def invert_positive_definite(matrices: Array) -> Array:
    """Invert each matrix after making its eigenvalues positive, so that Newton steps descend."""
    matrices = np.where(np.isfinite(matrices), matrices, 0.0)
    if matrices.shape[-1] == 1:
        return 1 / np.maximum(np.abs(matrices), 1e-100)
    sizes = np.abs(view_diagonal(matrices))
    steps, pivots = eliminate_columns(matrices, 1e-6 * sizes)
    is_deficient = ~(pivots > 1e-6 * sizes)
    root = normalize_steps(steps, pivots, is_deficient)
    inverse: Array = root.mT @ root
    if len(deficient_indices := np.flatnonzero(is_deficient.any(1))):
        variances: Array = sizes[deficient_indices, :, None] + 1e-100
        scale: Array = np.sqrt(variances)
        values, vectors = np.linalg.eigh(matrices[deficient_indices] / scale / scale.mT)
        vectors /= scale
        inverse[deficient_indices] = (
            vectors / np.maximum(np.abs(values), 1e-10)[:, None] @ vectors.mT
        )
    return inverse


def _initialize_factor(statistics: SufficientStatistics, df: Array, reml: bool) -> Array:
    """Rao's MINQUE from Psi = I: in a balanced design, already the answer if that is interior."""
    replicates, q = len(df), sum(statistics.block_sizes)
    units = list_free_entries(statistics.block_sizes)[2]
    factor = np.tile(np.eye(q), (replicates, 1, 1))
    pending = np.arange(replicates)
    # Iterate while the estimate is far above the value at which it was computed.
    for max_variance in (1e2, 1e4, 1e6, 1e8, 1e10):
        profile = evaluate_deviance(
            statistics.select_replicates(pending), factor[pending], df[pending], reml
        )
        change = -(invert_positive_definite(profile.information) @ profile.gradient[..., None])[
            ..., 0
        ]
        change /= np.maximum(1 - np.vecdot(profile.traces, change) / df[pending], 1e-12)[:, None]
        psi = profile.factor @ profile.factor.mT + (change @ units).reshape(-1, q, q)
        values, vectors = _decompose_blocks(
            np.where(np.isfinite(psi), psi, 0.0), statistics.block_sizes, np.linalg.eigh
        )
        # Never start on the boundary, where the gradient in L vanishes whatever the data say.
        values = np.where(values > 1e-6, values, 1e-3)
        factor[pending] = vectors * np.sqrt(np.minimum(values, max_variance))[:, None]
        pending = pending[values.max(1) > max_variance]
        if not len(pending):
            break
    return factor


def _decompose_blocks(
    matrices: Array, block_sizes: tuple[int, ...], decompose: Callable[[Array], tuple[Array, Array]]
) -> tuple[Array, Array]:
    """Join the values and vectors that `decompose` gives for each diagonal block above size 1."""
    values, vectors = view_diagonal(matrices).copy(), np.zeros(matrices.shape)
    view_diagonal(vectors)[:] = 1
    for start, stop in pairwise(accumulate(block_sizes, initial=0)):
        if stop - start > 1:
            part = slice(start, stop)
            values[:, part], vectors[:, part, part] = decompose(matrices[:, part, part])
    return values, vectors


def compute_principal_axes(factor: Array, block_sizes: tuple[int, ...]) -> tuple[Array, Array]:
    """Return Psi's eigenvectors and the sd along each, largest first within each block."""
    sds, axes = _decompose_blocks(factor, block_sizes, lambda block: np.linalg.svd(block)[1::-1])
    return axes, np.abs(sds)


def _compute_newton_step(
    factor: Array, gradient: Array, hessian: Array, block_sizes: tuple[int, ...]
) -> tuple[Array, Array, Array]:
    """Return an equivalent L, the step from it, and the predicted decrease in deviance.

    The step is triangular along Psi's principal axes. Along fixed axes, a small first variance
    makes the deviance so ill-conditioned that convergence takes hundreds of steps.
    """
    replicates, q, _ = factor.shape
    rows, columns, units = list_free_entries(block_sizes)
    axes, sds = compute_principal_axes(factor, block_sizes)
    base = axes * sds[:, None]
    left: Array = axes[:, rows[:, None], rows]
    right: Array = base[:, columns[:, None], columns]
    left_transposed: Array = axes[:, columns[:, None], rows]
    right_transposed: Array = base[:, rows[:, None], columns]
    jacobian: Array = left * right + left_transposed * right_transposed
    by_psi = axes.mT @ (gradient / units.sum(1) @ units).reshape(replicates, q, q) @ axes
    curvature = 2 * (columns[:, None] == columns) * by_psi[:, rows[:, None], rows]
    descent = -jacobian.mT @ gradient[..., None]
    change = (invert_positive_definite(jacobian.mT @ hessian @ jacobian + curvature) @ descent)[
        ..., 0
    ]
    # Where the deviance is nearly linear, Newton's step is unbounded, so limit its length.
    step_fraction = np.fmin(((1 + 2 * sds[:, columns]) / np.abs(change)).min(1), 1)
    step = np.zeros_like(factor)
    step[:, rows, columns] = np.nan_to_num(change * step_fraction[:, None])
    return base, axes @ step, np.vecdot(change, descent[..., 0])


def minimize_deviance(
    statistics: SufficientStatistics, df: Array, reml: bool, is_valid: Array, is_simulated: bool
) -> tuple[ProfiledDeviance, Array]:
    """Return the optimum of each replicate where `is_valid`, and whether it converged."""
    best = evaluate_deviance(statistics, _initialize_factor(statistics, df, reml), df, reml)
    base, step, decrement = _compute_newton_step(
        best.factor, best.gradient, best.hessian, statistics.block_sizes
    )
    length = np.ones(len(df))
    tolerance = _SIMULATION_TOLERANCE if is_simulated else _CONVERGENCE_TOLERANCE
    for _ in range(_MAX_ITERATIONS):
        active = np.flatnonzero(is_valid & (decrement > tolerance) & (length > 1e-6))
        if not len(active):
            break
        change: Array = length[:, None, None] * step
        factor: Array = (base + change)[active]
        proposal = evaluate_deviance(statistics.select_replicates(active), factor, df[active], reml)
        better = proposal.deviance <= best.deviance[active] + 1e-13 * df[active]
        moved = active[better]
        best.update_replicates(moved, proposal, better)
        length[active] = np.where(better, 1, length[active] / 3)
        base[moved], step[moved], decrement[moved] = _compute_newton_step(
            best.factor[moved], best.gradient[moved], best.hessian[moved], statistics.block_sizes
        )
    return best, (decrement < _STALL_TOLERANCE) & np.isfinite(best.deviance)
