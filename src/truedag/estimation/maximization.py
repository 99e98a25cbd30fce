"""Newton's method with step halving, for a batch of log-likelihoods with few parameters."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

import numpy as np

from truedag.estimation.batch import Batch
from truedag.estimation.linalg.elimination import (
    eliminate_columns,
    multiply_vectors,
    normalize_steps,
    view_diagonal,
)
from truedag.language.values import Array

EXACT_TOLERANCE = 1e-14
_MAX_SINGLE_PRECISION_ITERATIONS = 9
_MAX_SINGLE_PRECISION_INFLATION = 300
_MAX_STEP = 5.0
_CONVERGED_STEP = 0.02  # along a direction of separation, steps stay near 1
_FLAT_DECREMENT = 1e-7


class LocalModel(NamedTuple):
    """A log-likelihood's quadratic approximation at k parameters."""

    loglik: Array  # (replicates,)
    score: Array  # (replicates, k)
    information: Array  # (replicates, k, k): the negated Hessian, or an approximation to it


class Likelihood(Protocol):
    """A log-likelihood in each replicate, with parameters scaled so that 1 is a large change."""

    def evaluate_at(self, parameters: Array) -> LocalModel:
        """Return the value and derivatives at `parameters`, of shape (replicates, k)."""

    def select_replicates(self, indices: Array) -> Self:
        """Return the likelihood of the replicates at the ascending `indices`."""


@dataclass(frozen=True)
class Maximum:
    """The result of `maximize_likelihood`.

    Attributes
    ----------
    parameters : (replicates, k) array
    loglik : (replicates,) array
    root : (replicates, k, k) array
        ``root.T @ root`` is the inverse information.
    converged : (replicates,) bool array
        Whether the log-likelihood stopped increasing.
    divergence : (replicates, k) array
        The direction in which the supremum is approached, or 0 if it is attained.
    """

    parameters: Array
    loglik: Array
    root: Array
    converged: Array
    divergence: Array


def choose_tolerance(batch: Batch) -> float:
    """Return the tolerance for `batch`: for simulated data, errors stay below 0.001 se."""
    return 3e-4 if batch.is_simulated else EXACT_TOLERANCE


def maximize_likelihood(
    likelihood: Likelihood,
    start: Array,
    tolerance: float = EXACT_TOLERANCE,
    initial: LocalModel | None = None,
    max_iterations: int = 80,
) -> Maximum:
    """Maximize each replicate's log-likelihood, independently of the other replicates.

    Parameters
    ----------
    likelihood : Likelihood
    start : (replicates, k) array
        A parameter with no information, such as that of a zero column, keeps its start value.
    tolerance : float
        A step is taken without another evaluation if its predicted error, in standard errors,
        is below this.
    initial : LocalModel, optional
        The evaluation at `start`, if the caller already has it.
    max_iterations : int

    Returns
    -------
    Maximum
    """
    count, size = start.shape
    parameters, step, divergence = start.astype(float), np.zeros(start.shape), np.zeros(start.shape)
    loglik, root = np.full(count, -np.inf), np.zeros((count, size, size))
    converged, pending = np.zeros(count, bool), np.ones(count, bool)
    loaded = np.arange(count)  # the replicates that `likelihood` holds
    for _ in range(max_iterations):
        local, initial = initial or likelihood.evaluate_at(parameters[loaded] + step[loaded]), None
        slack = (1e-12 + tolerance / 300) * np.abs(local.loglik)
        is_finite = np.isfinite(local.loglik + local.information.sum((1, 2)))
        improved = pending[loaded] & is_finite & (local.loglik >= loglik[loaded] - slack)
        moved, rejected = loaded[improved], loaded[pending[loaded] & ~improved]
        step[rejected] /= 2
        pending[rejected] = np.abs(step[rejected]).max(1, initial=0) > 1e-9

        parameters[moved] += step[moved]
        loglik[moved] = local.loglik[improved]
        new_root, indefinite = _factorize_inverse(local.information[improved])
        root[moved] = new_root
        whitened = multiply_vectors(new_root, local.score[improved])
        newton_step = multiply_vectors(new_root.mT, whitened)
        decrement, length = np.vecdot(whitened, whitened), np.abs(newton_step).max(1, initial=0)
        limit = _MAX_STEP + np.abs(parameters[moved]).max(1, initial=0)
        step[moved] = newton_step * np.minimum(1, limit / (length + 1e-300))[:, None]

        is_short = length < _CONVERGED_STEP
        # Newton's method converges quadratically: the next step is about `length` times this one.
        error = np.sqrt(decrement) * length
        at_maximum = is_short & (error < np.where(indefinite, EXACT_TOLERANCE, tolerance))
        diverges = ~is_short & (decrement < _FLAT_DECREMENT)
        parameters[moved[at_maximum]] += newton_step[at_maximum]
        loglik[moved[at_maximum]] += decrement[at_maximum] / 2
        direction = newton_step[diverges] / length[diverges, None]
        divergence[moved[diverges]] = np.where(np.abs(direction) > 1e-3, direction, 0)
        finished = moved[at_maximum | diverges]
        converged[finished], pending[finished], step[finished] = True, False, 0

        remaining = np.flatnonzero(pending[loaded])
        if not len(remaining):
            break
        if len(remaining) < 0.7 * len(loaded):
            likelihood, loaded = likelihood.select_replicates(remaining), loaded[remaining]
    return Maximum(parameters, loglik, root, converged, divergence)


def maximize_in_single_precision(
    likelihood: Likelihood,
    rounded: Likelihood,
    start: Array,
    tolerance: float,
    initial: LocalModel | None = None,
) -> Maximum:
    """Maximize `rounded`, a float32 copy of `likelihood`, and refit doubtful replicates in float64.

    Those are the replicates that converge slowly, diverge, or have nearly collinear parameters.
    The other arguments are those of `maximize_likelihood`.
    """
    maximum = maximize_likelihood(
        rounded, start, tolerance, initial, _MAX_SINGLE_PRECISION_ITERATIONS
    )
    # The root is triangular, so its diagonal holds the conditional standard deviations.
    variances, conditional = (maximum.root**2).sum(1), view_diagonal(maximum.root) ** 2
    is_collinear = (variances > _MAX_SINGLE_PRECISION_INFLATION * conditional).any(1)
    indices = np.flatnonzero(~maximum.converged | maximum.divergence.any(1) | is_collinear)
    if len(indices):
        refitted = maximize_likelihood(
            likelihood.select_replicates(indices), start[indices], tolerance
        )
        for name, values in vars(refitted).items():
            getattr(maximum, name)[indices] = values
    return maximum


def _factorize_inverse(information: Array) -> tuple[Array, Array]:
    """Return a root of the inverse, and where negative eigenvalues had to be reflected."""
    floor = 1e-13 * np.abs(view_diagonal(information))
    steps, pivots = eliminate_columns(information, floor)
    root = normalize_steps(steps, pivots, pivots <= floor)
    if (indefinite := (pivots < -1e4 * floor).any(1)).any():
        values, vectors = np.linalg.eigh(information[indefinite])
        magnitudes = np.where(np.abs(values) > 1e-10, np.abs(values), np.inf)
        root[indefinite] = vectors.mT / np.sqrt(magnitudes)[:, :, None]
    return root, indefinite


@dataclass(frozen=True)
class ColumnScaling:
    """The map from working coefficients, of centered columns within [-1, 1], to the caller's.

    Attributes
    ----------
    centers, scales : (replicates, p) array
        A working column is ``(column - center) * scale``.
    has_intercept : bool
        Whether the first column is an intercept, which absorbs the centers.
    """

    centers: Array
    scales: Array
    has_intercept: bool

    @classmethod
    def standardize_columns(
        cls, matrix: Array, weights: Array | None, has_intercept: bool, center: bool = True
    ) -> ColumnScaling:
        """Center and scale `matrix`, of shape (replicates, p, rows), in place.

        Rows whose entry of `weights` is 0 are set to 0.
        """
        row_weights: Array = np.ones((1, matrix.shape[2])) if weights is None else weights
        totals: Array = row_weights.sum(1, keepdims=True)
        fractions: Array = row_weights / (totals + 1e-300)
        centers = np.vecdot(matrix, fractions[:, None]) * center
        centers[:, :has_intercept] = 0
        matrix -= centers[:, :, None]
        if weights is not None:
            matrix *= weights[:, None] > 0
        ranges = np.maximum(matrix.max(2), -matrix.min(2))
        scales = 1 / np.where(ranges > 1e-13 * np.abs(centers), ranges, np.inf)
        matrix *= scales[:, :, None]
        return cls(centers, np.where(scales > 0, scales, 1.0), has_intercept)

    def unscale_rows(self, working: Array) -> Array:
        """Convert (replicates, m, k) coefficient vectors. Entries after the first p are kept."""
        size = self.scales.shape[1]
        result = working.copy()
        result[..., :size] *= self.scales[:, None]
        if self.has_intercept:
            result[..., 0] -= np.vecdot(result[..., :size], self.centers[:, None])
        return result

    def unscale_directions(self, working: Array) -> Array:
        """Convert as `unscale_rows` does, and round a negligible change of the intercept to 0."""
        result = self.unscale_rows(working)
        result[..., : self.has_intercept] *= np.abs(result[..., : self.has_intercept]) > 1e-3
        return result


def find_null_directions(products: Array, floor: Array) -> tuple[Array, Array]:
    """Find the columns that are linear combinations of earlier ones.

    Parameters
    ----------
    products : (replicates, p, p) array
        Cross-products of the columns.
    floor : (replicates, p) array
        The residual sum of squares at or below which a column is aliased.

    Returns
    -------
    aliased : (replicates, p) bool array
    directions : (replicates, p, p) array
        Row j is a null vector if column j is aliased, and 0 otherwise.
    """
    steps, pivots = eliminate_columns(products, floor)
    aliased = pivots <= floor
    return aliased, np.where(aliased[:, :, None] & (np.abs(steps) > 1e-7), steps, 0.0)


def sum_row_products(left: Array, right: Array) -> Array:
    """Return the (replicates, j, k) inner products, over all axes after the second."""
    left, right = (array.reshape(*array.shape[:2], -1) for array in (left, right))
    if left.shape[1] * right.shape[1] > 49:  # below this, BLAS's overhead dominates
        return left @ right.mT
    return np.vecdot(left[:, :, None], right[:, None])
