"""The iterations of IRLS, on orthonormal columns.

Each replicate stops by its own Newton decrement. Penalties and the dispersion parameter are
updated in the same iterations as the coefficients.
"""

from typing import Any, NamedTuple

import numpy as np

from truedag.estimation.design.groups import GroupMeans
from truedag.estimation.glm.families.base import Family, WorkingValues
from truedag.estimation.glm.line_search import (
    DAMPING_START_ITERATION,
    IRLSState,
    NewtonStep,
    apply_step,
    limit_reversal,
)
from truedag.estimation.glm.links import Link
from truedag.estimation.glm.smoothing import (
    compute_penalty_steps,
    compute_smooth_edf,
    initialize_penalties,
)
from truedag.estimation.linalg.elimination import (
    compute_inverse_root,
    multiply_vectors,
    view_diagonal,
)
from truedag.language.values import Array

MAX_ITERATIONS = 150
_APPROXIMATE_FACTOR = 1e5


class DispersionStep(NamedTuple):
    """A step in the logarithm of the dispersion parameter, with the coefficients profiled out.

    Attributes
    ----------
    log_step, decrement, information : (replicates,) array
    coefficient_coupling : (replicates, columns) array
        The change in the whitened coefficients per unit of `log_step`, negated.
    intercept_coupling : (replicates, rows) array or None
        The same for each row's absorbed intercept.
    """

    log_step: Array
    decrement: Array
    information: Array
    coefficient_coupling: Array
    intercept_coupling: Array | None

    def adjust_root(self, root: Array) -> Array:
        """Add the rank-one variance from estimating the parameter to the covariance `root`."""
        cross, precision = self.coefficient_coupling, self.information
        factor = 1 / (precision * (1 + np.sqrt(1 + np.vecdot(cross, cross) / precision)))
        return root + (factor[:, None] * cross)[:, :, None] * (cross[:, None] @ root)


def initialize_dispersion(state: IRLSState, family: Family, link: Link) -> Array:
    """Estimate the dispersion parameter by moments, as (replicates, 1)."""
    mean = link.compute_mean(state.eta)
    return family.initialize_dispersion(
        lambda values: state.sum_weighted(values) / state.total_weight, state.y, mean
    )[:, None]


def compute_dispersion_step(
    state: IRLSState,
    family: Family,
    working: WorkingValues,
    root: Array,
    whitened: Array,
    absorbed_means: GroupMeans | None,
    edf: Array | None,
) -> DispersionStep:
    """Return the next step, given the `whitened` step in beta; by REML if `edf` is given."""
    score, information = (
        state.sum_weighted(working.dispersion_score),
        state.sum_weighted(working.dispersion_weight),
    )
    cross, intercept_coupling, parameter = 0 * whitened, None, state.dispersion_parameter[:, 0]
    if working.cross_weight is not None:
        weights = state.apply_weights(working.cross_weight)
        cross = multiply_vectors(root, state.columns.sum_weighted(weights))
        score -= np.vecdot(cross, whitened)
        information -= np.vecdot(cross, cross)
        if absorbed_means is not None:
            intercept_coupling = absorbed_means.divide_totals(weights)
            score -= state.sum_weighted(intercept_coupling * working.score)
            information -= np.vecdot(intercept_coupling, weights)
    if edf is not None:
        weight_slope, half_edf = (
            working.elasticity * working.weight,
            edf / 2 / state.sum_weighted(working.weight),
        )
        score -= half_edf * state.sum_weighted(weight_slope)
        information -= half_edf * state.sum_weighted(weight_slope * (1 - working.elasticity))
    # The score is a difference of terms as large as the parameter; ignore rounding error.
    score[np.abs(score) < 1e-14 * parameter * state.total_weight] = 0
    log_step = score / np.maximum(information, np.abs(score) / 2 + 1e-300)
    # Towards an optimum at infinity, every step is 1. Take several at once.
    log_step[(np.abs(log_step - 0.95) < 0.15) & (parameter > 100)] = 4
    log_step = np.clip(log_step, *np.log(np.divide.outer(family.dispersion_range, parameter)))
    decrement = np.abs(log_step * score)
    if state.dispersion_step is not None:
        log_step = limit_reversal(log_step, state.dispersion_step)
    return DispersionStep(log_step, decrement, information, cross, intercept_coupling)


class NewtonSolver:
    """Runs the iterations, and collects each replicate's result as it finishes."""

    def __init__(self, family: Family, link: Link, smooths: list[slice], state: IRLSState) -> None:
        self.family, self.link, self.smooths = family, link, smooths
        count, width = state.beta.shape
        self.beta, self.eta = np.empty((count, width)), np.empty(state.eta.shape)
        self.root = np.empty((count, width, width))
        self.edf, self.smooth_edf = state.rank * 1.0, np.zeros((count, len(smooths)))
        self.dispersion_parameter, self.dispersion_information = np.ones(count), np.ones(count)
        self.coupling = np.zeros((count, width))
        self.converged = np.zeros(count, bool)
        self.may_be_separated = np.zeros(count, bool)  # only these can be separated

    def run(self, state: IRLSState, *, is_approximate: bool = False) -> None:
        """Iterate from `state` until every replicate has converged or failed.

        If `is_approximate`, a replicate that is not diverging stops within 0.001 standard errors.
        """
        is_active = np.ones(len(state.index), bool)
        for iteration in range(MAX_ITERATIONS):
            root, decrement, penalties_converged = self._run_iteration(state, iteration, is_active)
            converged = (decrement <= state.tolerance) & penalties_converged
            if is_approximate:  # on orthonormal columns, this is the squared change in eta
                is_short = np.vecdot(state.beta_step, state.beta_step) < 1e-3
                converged |= is_short & (decrement <= _APPROXIMATE_FACTOR * state.tolerance)
            is_finished = (
                converged | ~np.isfinite(decrement) | (iteration == MAX_ITERATIONS - 1)
            ) & is_active
            if not is_finished.any():
                continue
            indices = state.index[is_finished]
            self.beta[indices], self.root[indices] = state.beta[is_finished], root[is_finished]
            self.converged[indices] = converged[is_finished]
            self.may_be_separated[indices] |= iteration > 5
            self.eta[indices] = state.eta[is_finished]
            is_active = is_active & ~is_finished
            if not is_active.any():
                return
            if is_active.mean() < 0.7:  # until then, copying costs more than it saves
                state, is_active = state.select_replicates(is_active), is_active[is_active]

    def _run_iteration(
        self, state: IRLSState, iteration: int, is_active: Array
    ) -> tuple[Array, Array, Any]:
        """Take one step. Return the prior root, the decrement, and whether penalties converged."""
        family, indices = self.family, state.index[is_active]
        uses_moments = bool(family.dispersion_parameter) and iteration < 2
        if uses_moments:
            state.dispersion_parameter = initialize_dispersion(state, family, self.link)
        working = family.compute_working_values(
            state.y, state.eta, self.link, state.dispersion_parameter
        )
        score = state.apply_weights(working.score)
        information, absorbed_means = self._compute_information(state, working)
        intercept_step = None if absorbed_means is None else absorbed_means.divide_totals(score)
        gradient = state.columns.sum_weighted(score)
        ridge, edf = self._compute_ridge(state, information), state.rank
        if ridge is not None:
            view_diagonal(information)[:] += ridge
            gradient -= ridge * state.beta
        root = compute_inverse_root(information)
        whitened = multiply_vectors(root, gradient)
        decrement = np.vecdot(whitened, whitened)
        if intercept_step is not None:
            decrement += np.vecdot(intercept_step, score)
        if ridge is not None:
            block_edf = compute_smooth_edf(root, state.penalties, self.smooths)
            edf = edf - np.count_nonzero(ridge, axis=1) + block_edf.sum(1)
            self.smooth_edf[indices], self.edf[indices] = block_edf[is_active], edf[is_active]
        if family.dispersion_parameter:
            restricted = edf if self.smooths else None
            dispersion_step = compute_dispersion_step(
                state, family, working, root, whitened, absorbed_means, restricted
            )
            whitened -= dispersion_step.coefficient_coupling * dispersion_step.log_step[:, None]
            if intercept_step is not None and dispersion_step.intercept_coupling is not None:
                intercept_step -= (
                    dispersion_step.intercept_coupling * dispersion_step.log_step[:, None]
                )
            decrement += dispersion_step.decrement + uses_moments
        step = NewtonStep(
            multiply_vectors(root.mT, whitened), intercept_step, score, gradient, ridge
        )
        self.may_be_separated[state.index] |= apply_step(state, step, family, self.link, iteration)
        penalties_converged = ridge is None or self._update_penalties(
            state, root, block_edf, edf, iteration
        )
        if family.dispersion_parameter:
            state.dispersion_parameter = (
                state.dispersion_parameter * np.exp(dispersion_step.log_step)[:, None]
            )
            # Steps bracket the optimum only once beta has nearly converged.
            state.dispersion_step = dispersion_step.log_step if iteration > 3 else None
            self.dispersion_parameter[indices] = state.dispersion_parameter[is_active, 0]
            self.dispersion_information[indices] = dispersion_step.information[is_active]
            if working.cross_weight is not None:
                coupling = (
                    multiply_vectors(root.mT, dispersion_step.coefficient_coupling)
                    / dispersion_step.information[:, None]
                )
                self.coupling[indices], root = (
                    coupling[is_active],
                    dispersion_step.adjust_root(root),
                )
        return root, decrement, penalties_converged

    def _compute_information(
        self, state: IRLSState, working: WorkingValues
    ) -> tuple[Array, GroupMeans | None]:
        """The information about beta, with any absorbed intercepts profiled out by these means."""
        has_constant_weights = self.link.name == self.family.constant_weight_link
        weights = (
            state.prior_weights if has_constant_weights else state.apply_weights(working.weight)
        )
        absorbed_means = (
            None if state.absorbed_groups is None else GroupMeans(state.absorbed_groups, weights)
        )
        if has_constant_weights:  # initialization has already demeaned under these weights
            if state.information is None:
                state.information = state.columns.compute_products(weights)
            return state.information.copy(), absorbed_means
        if absorbed_means is not None:
            state.columns.per_replicate -= absorbed_means(state.columns.per_replicate)
        return state.columns.compute_products(weights), absorbed_means

    def _compute_ridge(self, state: IRLSState, information: Array) -> Array | None:
        """Each column's penalty."""
        if not self.smooths:
            return None
        if state.penalties is None:
            state.penalties = initialize_penalties(information, self.smooths)
        ridge = np.zeros(state.beta.shape)
        for j, block in enumerate(self.smooths):
            ridge[:, block] = state.penalties[:, j, None]
        return ridge

    def _update_penalties(
        self, state: IRLSState, root: Array, block_edf: Array, edf: Array, iteration: int
    ) -> Any:
        if iteration == 0 and self.link.name != "identity":
            return False  # the weights are still those of the start
        scale = np.ones(len(edf))
        if self.family.has_scale:
            mean = self.link.compute_mean(state.eta)
            pearson = state.sum_weighted((state.y - mean) ** 2 / self.family.compute_variance(mean))
            scale = pearson / np.maximum(state.row_counts - edf, 0.5)
        log_steps = compute_penalty_steps(
            root, state.beta, state.penalties, block_edf, scale, self.smooths
        )
        if state.penalty_step is not None:
            log_steps = limit_reversal(log_steps, state.penalty_step)
        if iteration > DAMPING_START_ITERATION:
            # Beta lags behind the penalties, and long steps can then cycle.
            limit = np.where(state.penalty_step == 0, 0.1, 1.3 * np.abs(state.penalty_step))
            log_steps = np.clip(log_steps, -limit, limit)
        if iteration > MAX_ITERATIONS // 2:
            log_steps[:] = 0  # the criterion is too flat for the choice to matter
        state.penalties, state.penalty_step = state.penalties * np.exp(log_steps), log_steps
        return ~log_steps.any(1)
