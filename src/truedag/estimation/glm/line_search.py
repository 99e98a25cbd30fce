"""The state of IRLS, and the length of each of its steps."""

from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np

from truedag.estimation.design.groups import Groups
from truedag.estimation.glm.families.base import Family
from truedag.estimation.glm.links import Link
from truedag.estimation.glm.working_matrix import WorkingMatrix
from truedag.estimation.linalg.cross_products import select_replicates
from truedag.language.values import Array

# Under a canonical link, a Newton step smaller than this in every row increases the likelihood.
_MAX_SAFE_STEP = 1.5
DAMPING_START_ITERATION = 12  # iterations before steps that oscillate are damped


@dataclass(eq=False)
class IRLSState:
    """The replicates that are still being fitted. Each array's first axis is the replicate."""

    index: Array  # in the batch
    columns: WorkingMatrix
    y: Array
    prior_weights: Any
    row_counts: Array
    total_weight: Array  # the sum of the prior weights
    rank: Array
    tolerance: Array
    beta: Array
    eta: Array
    absorbed_groups: Groups | None = None  # their intercepts are held only in eta
    information: Any = None  # where it is the same in every iteration
    dispersion_parameter: Any = None
    dispersion_step: Any = None  # the last step in its logarithm
    penalties: Any = None
    penalty_step: Any = None  # the last step in the penalties
    # The last step in beta and in eta, with its slope and the multiple of it that was taken.
    beta_step: Any = None
    eta_step: Any = None
    slope: Any = None
    step_size: Any = None

    def select_replicates(self, indices: Array) -> IRLSState:
        """Return the state of the replicates in `indices`."""
        values: list[Any] = [getattr(self, field.name) for field in fields(self)]
        values = [value if value is None else select_replicates(value, indices) for value in values]
        return IRLSState(*values)

    def apply_weights(self, values: Array) -> Array:
        """Multiply `values` by the prior weights."""
        return values if self.prior_weights is None else values * self.prior_weights

    def sum_weighted(self, values: Array) -> Array:
        """Sum `values` over the rows with the prior weights."""
        weights = self.prior_weights
        return values.sum(-1) if weights is None else np.vecdot(values, weights)


class NewtonStep(NamedTuple):
    """A proposed step, with the derivatives that led to it."""

    beta: Array
    intercept_step: Array | None  # in each row's absorbed intercept
    score: Array  # of each row
    gradient: Array
    ridge: Array | None  # each column's penalty


def apply_step(
    state: IRLSState, step: NewtonStep, family: Family, link: Link, iteration: int
) -> Any:
    """Update `state` in place along `step`, and return which replicates appear to diverge."""
    move = state.columns.combine_columns(step.beta)
    slope, step_size, is_diverging = np.vecdot(step.gradient, step.beta), np.ones(len(move)), False
    if step.intercept_step is not None:
        move += step.intercept_step
        slope += np.vecdot(step.intercept_step, step.score)
    if iteration > DAMPING_START_ITERATION and link.name != family.canonical_link:
        # Scoring overshoots where the true curvature is far above the expected one.
        remaining_slope = np.vecdot(step.score, state.eta_step)
        if step.ridge is not None:
            remaining_slope -= np.vecdot(step.ridge * state.beta, state.beta_step)
        remaining_slope /= state.slope
        step_size = np.where(
            remaining_slope < 1, np.clip(state.step_size / (1 - remaining_slope), 0.05, 1), 1
        )
    if state.absorbed_groups is not None and state.prior_weights is not None:
        move *= state.prior_weights > 0  # levels at a bound stay there
    change = 3 * move / state.eta if link.name == "inverse" else move
    if family.is_constrained(link):
        # Stay strictly inside eta < 0: a row that lands on the boundary could never leave it.
        room = np.where((move > 0) & (state.eta < 0), -state.eta / move, np.inf).min(1)
        step_size = np.fmin(step_size, 0.8 * room)
    if link.name != "identity" and not np.vecdot(change, change).max() < 0.25:
        max_change = compute_max_norm(change)
        if iteration > 2 and family.bounds and link.name != "probit":
            # Under divergence the decrement falls by a factor of e per iteration: extrapolate.
            is_diverging = (np.abs(slope / state.slope - 0.37) < 0.03) & (max_change > 0.5)
            step_size = np.where(
                is_diverging, np.fmax(np.log(2 * slope / state.tolerance), 1), step_size
            )
        if len(indices := np.flatnonzero(max_change * np.maximum(step_size, 1) > _MAX_SAFE_STEP)):
            step_size[indices] = _backtrack_step(
                state, step, move, family, link, indices, step_size[indices]
            )
    state.beta += step.beta * step_size[:, None]
    state.eta += move * step_size[:, None] if (step_size != 1).any() else move
    state.beta_step, state.slope, state.step_size = step.beta, slope, step_size
    state.eta_step = move if iteration >= DAMPING_START_ITERATION else None
    return is_diverging


def _backtrack_step(
    state: IRLSState,
    step: NewtonStep,
    move: Array,
    family: Family,
    link: Link,
    indices: Array,
    step_size: Array,
) -> Array:
    """Halve steps until the penalized likelihood does not fall."""

    def compute_objective(subset: Array, fraction: Array) -> Array:
        mean = link.compute_mean(state.eta[subset] + move[subset] * fraction[:, None])
        dispersion = (
            None if state.dispersion_parameter is None else state.dispersion_parameter[subset]
        )
        values = family.compute_kernel(select_replicates(state.y, subset), mean, dispersion)
        if state.prior_weights is not None:
            values *= select_replicates(state.prior_weights, subset)
        total: Array = values.sum(1)
        if step.ridge is not None:
            beta = state.beta[subset] + step.beta[subset] * fraction[:, None]
            total -= np.vecdot(step.ridge[subset], beta * beta) / 2
        return total

    threshold = compute_objective(indices, 0 * step_size)
    threshold -= 1e-12 * (1 + np.abs(threshold))
    pending = np.arange(len(indices))
    for _ in range(60):
        pending = pending[
            ~(compute_objective(indices[pending], step_size[pending]) >= threshold[pending])
        ]
        if not len(pending):
            break
        step_size[pending] /= 2
    return step_size


def compute_max_norm(values: Array) -> Array:
    """Return each replicate's largest absolute value."""
    return np.maximum(values.max(-1), -values.min(-1))


def limit_reversal(step: Array, last: Array) -> Array:
    """Limit a `step` that reverses the `last` one to half of it, as the optimum is bracketed."""
    limit = np.where(step * last < 0, np.abs(last) / 2, np.inf)
    return np.clip(step, -limit, limit)
