"""Counterfactual outcomes: the same rows and noise under another value of the exposure."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from truedag.distributions.hazards import NEVER
from truedag.errors import TruedagError
from truedag.estimand.definition import Estimand, convert_to_column
from truedag.estimand.scale import SCALES, Summary
from truedag.estimation.formula.references import VariableReference
from truedag.language.evaluate import Evaluator
from truedag.language.syntax import (
    Expr,
    Name,
    Number,
    collect_names,
    format_expression,
    get_children,
)
from truedag.language.values import Array, Column, Factor, Value
from truedag.simulation.sampler import MAX_BATCH_CELLS, Sampler
from truedag.simulation.state import EquationEvaluator, SimulationState, to_node_column
from truedag.spec.algebra import build_mean_expression, prune_zero_terms
from truedag.spec.equations import Draw, find_draws, find_equation_references
from truedag.spec.event_times import get_hazard_distribution
from truedag.spec.nodes import Node
from truedag.spec.question import MEDIATION_EFFECTS

type NodeAtLag = tuple[str, int]  # a node, and the steps since the intervention
type Changes = dict[NodeAtLag, Column]

_MAX_MARGINALIZED_NODES = 3  # each doubles the work
_CONTRAST_PILOT_ROWS = 65_536


def build_estimand(sampler: Sampler) -> Estimand:
    """Build the question's estimand, with defaults taken from the simulated population."""
    spec, question = sampler.spec, sampler.spec.question
    if question is None:
        raise spec.build_missing_question_error()
    if question.horizon and question.horizon >= sampler.structure.series_shape[1]:
        message = "the horizon reaches past the end of the series"
        raise question.build_error("horizon", message, "Lower it, or add rows.")

    pilot_rows = min(_CONTRAST_PILOT_ROWS, MAX_BATCH_CELLS // len(spec.nodes))

    def compute_sd(name: str) -> float:
        return sampler.compute_mean_and_sd(Name(name), rows=pilot_rows)[1]

    def sample_values(name: str) -> Array:
        return np.ravel(sampler.run_pilot([name], pilot_rows // 4).read_variable(name))

    def get_equation(node: Node) -> Expr:
        if node.function:
            return sampler.wrap_python_node(node).to_expression()
        return sampler.equations[node.name]

    contrasts = question.resolve_contrasts(sampler.variable_types, compute_sd, sample_values)
    for name, contrast in contrasts.items():
        if spec.nodes[name].onset and {*contrast} != {Number(0), Number(1)}:
            message = f"{name} is an onset, so its contrast is 0 (never) against 1 (from time 0)"
            raise question.build_error("contrast", message, "Leave the contrast out.")
    return spec.build_estimand(
        contrasts, question.resolve_scale(sampler.variable_types), get_equation
    )


def build_counterfactuals(
    sampler: Sampler, estimand: Estimand, skip: int = 0
) -> list[Counterfactual]:
    """Build an estimand's contrast; for an indirect effect, the total and then the direct one."""
    is_indirect = estimand.effect in ("indirect", "natural_indirect")
    direct_flags = [False, True] if is_indirect else [estimand.effect != "total"]
    return [Counterfactual(sampler, estimand, direct=flag, skip=skip) for flag in direct_flags]


class Counterfactual:
    """An intervention at one time step, propagated to the outcome.

    All steps are evaluated at once: row t of a node at lag k is its value had the exposure been
    changed at step t - k only, so no loop over time is needed. An exposure drawn per group is
    changed for the whole series instead, and its effect accumulates through lags.

    Parameters
    ----------
    sampler : Sampler
        The compiled model.
    estimand : Estimand
        The exposures, contrast and outcome.
    direct : bool
        Whether mediators are held fixed: those of a natural or controlled effect, and otherwise
        all nodes but `Spec.direct_nodes`.
    skip : int
        The number of initial steps of each series to exclude.

    Attributes
    ----------
    path : list of NodeAtLag
        The nodes that must be recomputed, parents first.
    effect_path : list of NodeAtLag
        Those that differ between the two ends of the contrast, which excludes fixed mediators.
    conditioned : set of str
        Nodes whose noise also determines the population or the competing event, and so cannot be
        averaged out.
    marginalized : list of NodeAtLag
        Bernoulli mediators that are summed over instead of drawn, to reduce variance.
    accumulates : bool
        Whether a sustained intervention reaches the outcome through lags.
    """

    def __init__(
        self, sampler: Sampler, estimand: Estimand, *, direct: bool, skip: int = 0
    ) -> None:
        self.sampler, self.estimand = sampler, estimand
        self.skip = max(skip, estimand.horizon)
        self.target: NodeAtLag = (estimand.outcome, estimand.horizon)
        event = sampler.spec.nodes[estimand.outcome].event_time
        has_risk = estimand.summary in (Summary.RISK, Summary.RESTRICTED_MEAN)
        self.competing = event.competing if event and has_risk else None
        self.targets = {self.target, *([(self.competing, 0)] if self.competing else [])}
        self.active_references = {
            name: find_equation_references(prune_zero_terms(sampler.equations[name]))
            for name in sampler.list_ancestors(name for name, _ in self.targets)
        }
        is_mediation = estimand.effect in MEDIATION_EFFECTS
        self.fixed = {(name, 0) for name in estimand.mediators if direct and is_mediation}
        self.is_direct = direct and not is_mediation
        blocks = sampler.blocks if estimand.per and not self.is_direct else {}
        self.loops = {name: loop for block, loop in blocks.items() if loop for name in block}

        exposures = {(name, 0) for name in estimand.exposures}
        self.path = self.effect_path = self._find_path(exposures, blocked=self.fixed)
        if self.fixed:
            is_controlled = estimand.effect == "controlled_direct"
            self.path = self._find_path(exposures | self.fixed if is_controlled else exposures)
            if any(name in self.loops for name, _ in (*self.path, *self.fixed)):
                message = "a mediator cannot be held fixed under a sustained exposure with feedback"
                raise TruedagError(message, hint='Ask for effect = "direct" or "total".')
        affected = {*estimand.exposures}
        affected |= {item[0] for item in self.path if not self.is_direct or item != self.target}
        self.accumulates = bool(estimand.per) and any(
            reference.lag and reference.name in affected
            for name, _ in self.path
            for reference in self.active_references[name]
        )
        self.conditioned = sampler.find_ancestors(
            [*list_population_variables(estimand), *filter(None, [self.competing])]
        )
        self.marginalized = [
            item
            for item in self.path
            if not (estimand.horizon or estimand.per or is_mediation or item == self.target)
            and item[0] not in self.conditioned
            and isinstance(equation := sampler.equations[item[0]], Draw)
            and equation.function == "bernoulli"
        ][:_MAX_MARGINALIZED_NODES]

    def _find_path(
        self, sources: set[NodeAtLag], blocked: Collection[NodeAtLag] = ()
    ) -> list[NodeAtLag]:
        """List the nodes on directed paths from `sources` to the targets, parents first."""
        reached, order = set(sources), []
        for k in range(self.estimand.horizon + 1):
            for name in self.active_references:
                item = (name, k)
                is_transmitted = (
                    not self.is_direct
                    or item in self.targets
                    or name in self.sampler.spec.direct_nodes
                    or (name in self.estimand.transforms and k == 0)
                )
                is_new = item not in reached and item not in blocked
                if is_transmitted and is_new and self._find_parents(item) & reached:
                    reached.add(item)
                    order.append(item)
        if not self.competing:
            order.sort(key=lambda item: item == self.target)
        needed = set(self.targets)
        for item in reversed(order):
            if item in needed:
                needed |= self._find_parents(item)
        return [item for item in order if item in needed]

    def resolve_reference(self, reference: VariableReference, k: int) -> NodeAtLag | None:
        """Resolve a reference `k` steps after the intervention; None for a fixed group mean."""
        if reference.group and not self.estimand.changes_group_mean(reference.group):
            return None
        return reference.name, 0 if self.estimand.per else k - reference.lag

    def _find_parents(self, item: NodeAtLag) -> set[NodeAtLag]:
        """Find a node's parents. Under a sustained intervention, a loop counts as one node."""
        name, k = item
        members = self.loops[name].equations if name in self.loops else [name]
        references = (one for member in members for one in self.active_references[member])
        return {*filter(None, (self.resolve_reference(one, k) for one in references))}

    @property
    def averages_outcome(self) -> bool:
        """Whether the outcome's own noise can be averaged out without changing the estimand."""
        return self.estimand.conditional or self.estimand.outcome not in self.conditioned

    def find_coupled_streams(self, *, mean: bool = False) -> frozenset[str]:
        """Find the streams that are read in both worlds, and so need inverse-CDF sampling."""
        equations: list[Expr] = []
        for item in {*self.path, self.target} if mean else self.path:
            equation = self.sampler.equations[item[0]]
            if item[0] in self.loops:
                equations += self.loops[item[0]].equations.values()
            is_mean = mean and item == self.target and self.estimand.summary is Summary.MEAN
            equations.append(build_mean_expression(equation) if is_mean else equation)
        return frozenset(draw.stream for equation in equations for draw in find_draws(equation))

    def propagate_intervention(
        self, state: SimulationState, side: int, *, mean: bool, time: Any = None
    ) -> tuple[Array, Changes]:
        """Set the exposures to one end of the contrast and recompute the causal path.

        Parameters
        ----------
        state : SimulationState
            The factual values and the shared noise.
        side : int
            0 for the low end of the contrast, 1 for the high end.
        mean : bool
            Whether to return the summary's conditional mean instead of a draw. For a conditional
            estimand it is on the link scale; a hazard is always.
        time : ndarray of shape (times, 1, 1), optional
            Follow-up times at which to evaluate an event time's summary, instead of the horizon.

        Returns
        -------
        outcomes : ndarray of shape (replicates, rows) or (times, replicates, rows)
            Without the skipped steps.
        changed : dict
            The counterfactual value of each node on the path.
        """
        with np.errstate(all="ignore"):
            try:
                changed = self._set_exposures(state, side) | self._fix_mediators(state, side)
                path = [item for item in self.path if item not in changed]
                values = self._evaluate_path(state, changed, path, mean, time)
            except TruedagError as error:
                raise self._build_range_error(error, side) from None
        shape = (*np.shape(time)[:1], state.streams.count, state.structure.n)
        return self.drop_skipped_steps(state, np.broadcast_to(values, shape)), changed

    def drop_skipped_steps(self, state: SimulationState, values: Array) -> Array:
        """Remove the first `skip` steps of each series from the last axis."""
        return values[..., state.structure.series.steps >= self.skip] if self.skip else values

    def _set_exposures(self, state: SimulationState, side: int) -> Changes:
        values: dict[str, Any] = self.estimand.evaluate_contrast(state.values, side)
        return {
            (name, 0): NEVER * (1 - value) if self.sampler.spec.nodes[name].onset else value
            for name, value in values.items()
        }

    def _fix_mediators(self, state: SimulationState, side: int) -> Changes:
        if self.fixed and self.estimand.effect == "controlled_direct":
            assert self.estimand.mediator_value
            value = Evaluator({})(self.estimand.mediator_value)
            return {item: convert_to_column(value, state.values[item[0]]) for item in self.fixed}
        if not (self.fixed and side):
            return {}
        unexposed = self._set_exposures(state, 0)
        self._evaluate_path(state, unexposed, self.path[:-1], mean=False)
        return {item: unexposed[item] for item in self.fixed if item in unexposed}

    def _evaluate_path(
        self,
        state: SimulationState,
        changed: Changes,
        path: list[NodeAtLag],
        mean: bool,
        time: Any = None,
    ) -> Any:
        sampler = self.sampler
        for index, item in enumerate(path, 1):
            name, k = item
            node, equation = sampler.spec.nodes[name], sampler.equations[name]
            if (loop := self.loops.get(name)) and item not in changed:
                values = state.values | {other: value for (other, _), value in changed.items()}
                loop.simulate_nodes(replace(state, values=values))
                changed |= {(member, 0): values[member] for member in loop.equations}
            read = partial(self._read_reference, state, changed, k)
            if mean and item == self.target and self.has_mean_equation:
                continue
            changed[item] = sampler.evaluate_node(node, state, read)
            if mean and item in self.marginalized:
                evaluator = EquationEvaluator(state, None, read)
                p = np.atleast_2d(evaluator.evaluate_number(get_children(equation)[0]))
                # Skip a value of probability 0: the descendants may be undefined there.
                changed[item] = 1.0 * (p > 0)
                at_one = self._evaluate_path(state, dict(changed), path[index:], mean, time)
                changed[item] = 1.0 * (p >= 1)
                at_zero = self._evaluate_path(state, changed, path[index:], mean, time)
                return at_zero + p * (at_one - at_zero)
        summary = self._summarize_outcome(state, changed, mean, time)
        is_linked = mean and self.estimand.conditional
        return SCALES[self.estimand.scale].link(summary) if is_linked else summary

    @property
    def has_mean_equation(self) -> bool:
        """Whether the outcome's conditional mean follows from its equation, without drawing it."""
        node = self.sampler.spec.nodes[self.estimand.outcome]
        has_onset = node.name in self.sampler.onsets
        return self.estimand.summary is Summary.MEAN and not (node.function or has_onset)

    def _summarize_outcome(
        self, state: SimulationState, changed: Changes, mean: bool, time: Any
    ) -> Any:
        """Compute each row's outcome, event indicator, restricted time or hazard."""
        sampler, estimand, name = self.sampler, self.estimand, self.estimand.outcome
        node, equation = sampler.spec.nodes[name], sampler.equations[name]
        read = partial(self._read_reference, state, changed, estimand.horizon)
        evaluator = EquationEvaluator(state, node.per, read)
        outcome: Any = (
            changed.get(self.target) if self.target in changed else state.values.get(name)
        )
        if mean and self.has_mean_equation:
            value = evaluator(build_mean_expression(equation))
            outcome = to_node_column(value, sampler.variable_types[name], name, equation)
        if estimand.summary is Summary.MEAN:
            return outcome.codes * 1.0 if isinstance(outcome, Factor) else outcome
        if estimand.summary is Summary.HAZARD:
            # Under proportional hazards any time will do; the factual one has a positive hazard.
            time = state.values[name] if time is None else time
            return sampler.build_hazard(name, evaluator).compute_hazard(time) if mean else outcome
        time = estimand.time_horizon if time is None else time
        limit = (
            np.minimum(time, evaluator.read_variable(self.competing)) if self.competing else time
        )
        if estimand.summary is Summary.RESTRICTED_MEAN:
            return np.where(outcome <= limit, outcome, time)
        if mean and get_hazard_distribution(equation):
            return -np.expm1(
                -sampler.build_hazard(name, evaluator).compute_cumulative_hazard(limit)
            )
        return 1.0 * (outcome <= limit)

    def _read_reference(
        self,
        state: SimulationState,
        changed: Mapping[NodeAtLag, Column],
        k: int,
        reference: VariableReference,
        initial: Value,
    ) -> Column:
        source = self.resolve_reference(reference, k)
        if source and source in changed:
            return state.apply_row_operator(changed[source], reference, initial)
        return state.read_reference(reference, initial)

    def _build_range_error(self, error: TruedagError, side: int) -> TruedagError:
        text = ", ".join(
            f"{name} set to {format_expression(contrast[side])}"
            for name, contrast in self.estimand.contrasts.items()
        )
        keys = "a contrast and a mediator_value" if self.estimand.mediator_value else "a contrast"
        hint = f"Give [question] {keys} within the values that the model allows."
        return TruedagError(f"with {text}, {error.message}", error.span, hint)


def list_population_variables(estimand: Estimand) -> tuple[str, ...]:
    """List the variables whose values, or potential values, define the estimand's population."""
    population = estimand.population
    if population is None:
        return ()
    if population.condition:
        return collect_names(population.condition)
    return (str(population.variable), *estimand.exposures)
