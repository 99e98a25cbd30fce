"""The true effect: exact by path tracing for linear paths, otherwise by Monte Carlo."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count, islice
from typing import Any

import numpy as np

from truedag.distributions.hazards import NEVER
from truedag.errors import TruedagError
from truedag.estimand.definition import Estimand
from truedag.estimand.scale import SCALES, Summary
from truedag.language.values import Array
from truedag.simulation.counterfactual import build_counterfactuals
from truedag.simulation.panel_structure import PanelStructure
from truedag.simulation.path_tracing import trace_effect
from truedag.simulation.population import PopulationSampler
from truedag.simulation.sampler import MAX_BATCH_CELLS, Sampler
from truedag.simulation.state import SimulationState
from truedag.simulation.streams import RandomStreams
from truedag.spec.algebra import build_mean_expression
from truedag.spec.equations import Draw, find_draws
from truedag.spec.event_times import get_hazard_distribution

_ROWS_PER_DATASET = 1_024  # for independent rows, whose population does not depend on n
_MIN_DATASETS = 16
_MIN_CHANGED_ROWS = 30
_HAZARD_QUANTILES = np.linspace(0.005, 0.995, 12)


@dataclass(frozen=True)
class Effect:
    """A true effect.

    Attributes
    ----------
    value : float
        The effect on the estimand's scale.
    mcse : float
        The Monte Carlo standard error: 0 if exact, NaN if it cannot be estimated.
    exact : bool
        Whether the value was derived algebraically.
    settled : bool
        False if the simulation did not converge.
    means : tuple of float or None
        The outcome's summary at the low and the high end of the contrast, if it was simulated
        and the estimand is marginal.
    """

    value: float
    mcse: float = 0.0
    exact: bool = True
    settled: bool = True
    means: tuple[float, float] | None = None

    def __float__(self) -> float:
        return self.value


class TruthSimulation:
    """The factual batches on which an estimand's counterfactuals are evaluated.

    Attributes
    ----------
    counterfactuals : list of Counterfactual
        The contrast, and for an indirect effect the direct contrast to subtract from it.
    mean : bool
        Whether the outcome's noise is averaged out.
    batch_size, batch_rows : int
        The data sets and the rows in one batch.
    """

    def __init__(
        self,
        sampler: Sampler,
        estimand: Estimand,
        seed: int,
        skip: int = 0,
        max_batch_rows: int | None = None,
    ) -> None:
        self.sampler, self.estimand, self.seed = sampler, estimand, seed
        self.counterfactuals = build_counterfactuals(sampler, estimand, skip)
        self.population = PopulationSampler(sampler, estimand)
        self.mean = self.counterfactuals[0].averages_outcome
        spec = sampler.spec
        is_independent = not (spec.groups or spec.is_temporal)
        self.structure = (
            PanelStructure({}, _ROWS_PER_DATASET) if is_independent else sampler.structure
        )
        self.batch_size = sampler.choose_batch_size(self.structure)
        self.stride = self.batch_size  # streams are keyed by whole batches
        node_count = len(self.counterfactuals[0].active_references)
        max_rows = min(max_batch_rows or MAX_BATCH_CELLS, MAX_BATCH_CELLS // node_count)
        self.batch_size = min(self.stride, 1 + max_rows // self.structure.n)
        self.batch_rows = self.batch_size * self.structure.n

    def iterate_batches(self) -> Iterator[tuple[SimulationState, Array | None]]:
        """Yield factual states without end, each with the mask of the population's rows."""
        first, estimand = self.counterfactuals[0], self.estimand
        names = {*(name for name, _ in first.targets), *estimand.exposures, *estimand.mediators}
        coupled = {
            stream
            for counterfactual in self.counterfactuals
            for stream in counterfactual.find_coupled_streams(mean=self.mean)
        }
        node = self.sampler.spec.nodes[estimand.outcome]
        if self.mean and first.has_mean_equation and not (node.terminal or estimand.population):
            # Only the outcome's mean is needed, so it is drawn only if it has a descendant here.
            names = {*node.parents, *node.strata, *estimand.exposures, *estimand.mediators}
        for start in count(0, self.stride):
            streams = RandomStreams(self.seed, self.structure.n, start, self.batch_size, "truth")
            template = SimulationState(self.structure, streams)
            state, mask = self.population.simulate_batch(template, names, coupled)
            yield state, None if mask is None else first.drop_skipped_steps(state, mask)

    def check_population(self, max_rows: int) -> None:
        """Raise if none of the first `max_rows` rows is in the population."""
        batch_count = max(1, max_rows // self.batch_rows)
        masks = (mask for _, mask in islice(self.iterate_batches(), batch_count))
        if self.estimand.population and not any(mask is None or mask.any() for mask in masks):
            raise self.population.build_empty_error(batch_count * self.batch_rows)


def compute_true_effect(
    sampler: Sampler,
    estimand: Estimand,
    seed: int,
    precision: float | None = None,
    max_rows: int = 8_000_000,
    skip: int = 0,
) -> Effect:
    """Compute an estimand's true value by intervention.

    Parameters
    ----------
    sampler : Sampler
        The compiled model.
    estimand : Estimand
        The quantity to compute.
    seed : int
        The seed of the simulation, if one is needed.
    precision : float, optional
        The target Monte Carlo standard error; by default 0.001 times the effect.
    max_rows : int
        The maximum number of rows to simulate.
    skip : int
        The number of initial steps of each series to exclude from the population.

    Raises
    ------
    TruedagError
        If the population is empty, or the estimand is undefined, as a single hazard ratio is
        under non-proportional hazards.
    """
    simulation = TruthSimulation(sampler, estimand, seed, skip)
    simulation.check_population(max_rows)
    first, *others = simulation.counterfactuals
    if others and first.effect_path == others[0].effect_path and not first.accumulates:
        return Effect(0.0)
    traced = [value for item in (first, *others) if (value := trace_effect(item)) is not None]
    if len(traced) == len(simulation.counterfactuals):
        return Effect(traced[0] - sum(traced[1:]))
    if estimand.conditional:
        _check_conditional_mean(simulation)
    if estimand.summary is Summary.HAZARD:
        _check_proportional_hazards(simulation)
    return _simulate_effect(simulation, precision, max_rows)


def _check_conditional_mean(simulation: TruthSimulation) -> None:
    """Raise unless each row's summary, given the outcome's parents, has a closed form."""
    sampler, estimand = simulation.sampler, simulation.estimand
    node, equation = sampler.spec.nodes[estimand.outcome], sampler.equations[estimand.outcome]
    hint = "Leave out conditional, or draw the outcome from one distribution, such as bernoulli()."
    if estimand.summary is Summary.MEAN:
        has_mean = isinstance(equation, Draw) and equation.source.mean is not None
        is_known = has_mean or not any(find_draws(build_mean_expression(equation)))
        is_known = is_known and "rng" not in node.arguments
    else:
        is_known = (
            get_hazard_distribution(equation) is not None
            and estimand.summary is not Summary.RESTRICTED_MEAN
            and not simulation.counterfactuals[0].competing
        )
        hint = "Set a horizon and leave out conditional, to compare the population's risks."
    if not is_known and estimand.scale != "difference":
        message = f"the conditional {estimand.summary} of {node.name} has no closed form"
        raise sampler.spec.source_map.build_error(("question", "outcome"), message, hint)


def _check_proportional_hazards(simulation: TruthSimulation) -> None:
    """Raise if any row's hazard ratio changes over the range of the event times."""
    sampler, outcome = simulation.sampler, simulation.estimand.outcome
    state, mask = next(simulation.iterate_batches())
    times = np.minimum(state.read_variable(outcome), NEVER)
    grid = np.quantile(times[times < NEVER] if times.min() < NEVER else [1.0], _HAZARD_QUANTILES)
    for counterfactual in simulation.counterfactuals:
        low, high = (
            counterfactual.propagate_intervention(state, side, mean=True, time=grid[:, None, None])[
                0
            ]
            for side in (0, 1)
        )
        with np.errstate(all="ignore"):
            log_ratios = (high - low)[:, ... if mask is None else mask].reshape(len(grid), -1)
            ranges = np.fmax.reduce(log_ratios) - np.fmin.reduce(log_ratios)
            if not np.any(ranges > 1e-6):
                continue
            ratios = np.exp(log_ratios[:, np.nanargmax(ranges)])
        start, stop = sorted((np.nanargmin(ratios), np.nanargmax(ratios)))
        message = (
            f"the hazards of {outcome} are not proportional, so there is no single hazard ratio: "
            f"it goes from {ratios[start]:.3g} at time {grid[start]:.3g} "
            f"to {ratios[stop]:.3g} at time {grid[stop]:.3g}"
        )
        hint = "Set a horizon, to compare the risks or the restricted means."
        raise sampler.spec.source_map.build_error(("question", "outcome"), message, hint)


def _simulate_effect(simulation: TruthSimulation, precision: float | None, max_rows: int) -> Effect:
    sampler, first = simulation.sampler, simulation.counterfactuals[0]
    # A rare change in a discrete mediator can be masked by the effect along another path.
    discrete_mediators = [
        (name, k)
        for name, k in first.effect_path
        if sampler.spec.nodes[name].is_random
        and sampler.variable_types[name].is_integer
        and (name, k) not in (first.target, *first.marginalized)
    ]
    has_closed_form_risk = (
        simulation.estimand.summary is Summary.RISK
        and simulation.mean
        and get_hazard_distribution(sampler.equations[first.target[0]])
    )
    changed_counts = np.zeros(1 + len(discrete_mediators), int)
    totals: list[list[Array]] = []
    batches, batch_count = simulation.iterate_batches(), -(-_MIN_DATASETS // simulation.batch_size)
    max_batches = max(batch_count, max_rows // simulation.batch_rows)
    while True:
        for state, mask in islice(batches, batch_count - len(totals)):
            results = [
                counterfactual.propagate_intervention(state, side, mean=simulation.mean)
                for counterfactual in simulation.counterfactuals
                for side in (0, 1)
            ]
            (low, low_values), (high, high_values) = results[:2]
            if has_closed_form_risk and first.target in low_values:
                # Different hazards can give exactly equal risks, as before a delayed effect.
                is_changed = (low != high) | (low_values[first.target] != high_values[first.target])
            else:
                is_changed = low != high
            changed_counts += [
                np.count_nonzero(is_changed if mask is None else is_changed & mask),
                *(np.count_nonzero(low_values[m] != high_values[m]) for m in discrete_mediators),
            ]
            sizes = np.full(len(low), low.shape[1]) if mask is None else mask.sum(axis=1)
            totals.append([sizes, *(sum_population(values, mask) for values, _ in results)])
        effect, max_variance_fraction = _summarize_totals(np.hstack(totals), simulation.estimand)
        target = precision or 1e-3 * abs(effect.value)
        # The MCSE is reliable only if many rows changed and no single data set dominates it.
        negligible = effect.mcse <= 1e-9 * abs(effect.value)
        is_reliable = bool(changed_counts.min() >= _MIN_CHANGED_ROWS) and (
            max_variance_fraction < 0.5 or negligible
        )
        if is_reliable and (effect.mcse <= target or negligible):
            return effect
        if batch_count >= max_batches:
            settled = is_reliable and (precision is None or effect.mcse <= 10 * precision)
            mcse = effect.mcse if changed_counts.all() else math.nan
            return replace(effect, mcse=mcse, settled=settled)
        growth = 1.1 * (effect.mcse / target) ** 2 if is_reliable and target else 4
        batch_count = min(max_batches, math.ceil(batch_count * min(growth, 8)))


def sum_population(values: Array, mask: Array | None) -> Any:
    """Sum the last axis of `values` over the rows in `mask`; None selects all rows."""
    with np.errstate(all="ignore"):
        return (values if mask is None else np.where(mask, values, 0.0)).sum(axis=-1)


def _summarize_totals(totals: Array, estimand: Estimand) -> tuple[Effect, float]:
    """Compute the effect, and the largest fraction of its variance that is due to one data set.

    `totals` has a column for each data set. Its first row is the population's size, and the others
    are the sums of the outcomes in each arm. The error is that of a ratio estimator.
    """
    sizes, sums = totals[0], totals[1:]
    if not sizes.any():
        return Effect(math.nan, math.nan, exact=False), 1.0
    scale = SCALES["difference" if estimand.conditional else estimand.scale]
    signs = np.array([-1.0, 1.0, 1.0, -1.0])[: len(sums)]
    with np.errstate(all="ignore"):
        means = sums.sum(axis=1) / sizes.sum()
        value = float(signs @ scale.link(means))
        residuals = (sums - np.outer(means, sizes)) / sizes.mean()
        squares = ((signs * scale.derivative(means)) @ residuals) ** 2
    if not math.isfinite(value):
        subject = (
            f"the means of {estimand.outcome} are {means[0]:.3g} and {means[1]:.3g}, which have"
        )
        hint = 'Set scale = "difference" in [question].'
        if estimand.conditional:
            subject = f"in some rows, the {estimand.summary} of {estimand.outcome} has"
        if estimand.summary is Summary.HAZARD:
            hint = "Set a horizon, to compare the risks."
        raise TruedagError(f"{subject} no {estimand.scale.replace('_', ' ')}", hint=hint)
    total, dataset_count = float(squares.sum()), len(squares)
    effect = Effect(
        value,
        math.sqrt(total / (dataset_count * (dataset_count - 1))),
        exact=False,
        means=None if estimand.conditional else (float(means[0]), float(means[1])),
    )
    return effect, float(squares.max()) / total if total else 0.0
