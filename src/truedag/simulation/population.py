"""The rows of a simulated batch that belong to an estimand's population."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from truedag.errors import TruedagError
from truedag.estimand.definition import Estimand
from truedag.estimand.population import PopulationKind
from truedag.language.syntax import Number, String
from truedag.language.values import Array, Factor
from truedag.simulation.counterfactual import Counterfactual, list_population_variables
from truedag.simulation.event_times import find_rows_at_risk
from truedag.simulation.observation import evaluate_condition
from truedag.simulation.sampler import Sampler
from truedag.simulation.state import SimulationState

_PILOT_ROWS = 65_536
# The half-width of the window around a cutoff, in sds of the running variable. The resulting bias
# is below 0.0003 times the second derivative of the effect with respect to the z-score.
_CUTOFF_WINDOW = 0.04


class PopulationSampler:
    """Simulates factual batches, and marks the rows in an estimand's population.

    A terminal outcome also restricts the population to the rows at risk.
    """

    def __init__(self, sampler: Sampler, estimand: Estimand) -> None:
        self.sampler, self.estimand, self.population = sampler, estimand, estimand.population
        self.kind = self.population.kind if self.population else None
        self.variable = str(self.population.variable) if self.population else ""
        self.coupled = frozenset[str]()
        if self.kind is PopulationKind.COMPLIERS:
            self._prepare_instrument()
        elif self.kind is PopulationKind.CUTOFF:
            self._prepare_cutoff()

    def build_empty_error(self, row_count: int) -> TruedagError:
        """Build the error for a population that has no rows among `row_count` simulated ones."""
        text = self.population.text if self.population else "at risk"
        message = f"the population {text} has no rows among {row_count:,} simulated ones"
        hint = "Choose a condition that some rows meet."
        if self.kind is PopulationKind.COMPLIERS:
            hint = f"{self.variable} changes the exposure in no row; choose another instrument."
        elif self.kind is PopulationKind.CUTOFF:
            hint = f"Choose a cutoff within the range of {self.variable}."
        return self.sampler.spec.source_map.build_error(("question", "population"), message, hint)

    def _prepare_instrument(self) -> None:
        sampler, name, (exposure, *_) = self.sampler, self.variable, self.estimand.exposures
        pilot = sampler.run_pilot([name, exposure], _PILOT_ROWS)
        supports = {}
        for variable in (name, exposure):
            column = pilot.read_variable(variable)
            supports[variable] = (
                [*map(String, column.levels)]
                if isinstance(column, Factor)
                else [Number(float(value)) for value in np.unique(column)[:3]]
            )
            if sampler.variable_types[variable].is_binary:
                supports[variable] = [Number(0), Number(1)]
            if len(supports[variable]) != 2:
                message = f"compliers are defined only if {variable} has exactly two values"
                hint = 'Write a condition instead, such as "u > 0", or leave the population out.'
                raise sampler.spec.source_map.build_error(("question", "population"), message, hint)
        per = sampler.spec.nodes[name].per if name in sampler.spec.nodes else None
        nested = frozenset(key for key, group in sampler.spec.groups.items() if per in group.outer)
        low, high = supports[name]
        first_stage = Estimand({name: (low, high)}, exposure, per=per, nested_groups=nested)
        self.first_stage = Counterfactual(sampler, first_stage, direct=False)
        self.coupled = self.first_stage.find_coupled_streams()
        # Compliers move in the direction of the average first stage; the others are defiers.
        state = SimulationState(pilot.structure, pilot.streams, self.coupled)
        sampler.simulate_nodes(state, sampler.find_ancestors([exposure]))
        self.direction = 1 if self._compute_first_stage(state).sum() >= 0 else -1

    def _compute_first_stage(self, state: SimulationState) -> Array:
        low, high = (
            self.first_stage.propagate_intervention(state, side, mean=False)[0] for side in (0, 1)
        )
        return np.asarray(high - low)

    def _prepare_cutoff(self) -> None:
        sampler, name = self.sampler, self.variable
        assert self.population
        pilot = sampler.run_pilot([name], _PILOT_ROWS)
        values = pilot.read_variable(name)
        if isinstance(values, Factor):
            message = f"the running variable {name} must be numeric"
            raise sampler.spec.source_map.build_error(("question", "population"), message)
        is_discrete = sampler.variable_types[name].is_discrete
        self.window = 1e-9 if is_discrete else _CUTOFF_WINDOW * float(values.std())
        nodes = sampler.spec.nodes
        # Setting every row to the cutoff must not change what other rows contribute.
        self.sets_cutoff = name in nodes and all(
            reference.is_same_row for node in nodes.values() for reference in node.references
        )
        # For a root, conditioning equals intervening, so no row has to be discarded.
        is_inside = np.any(np.abs(values - self.population.cutoff) <= self.window)
        if self.sets_cutoff and is_inside and not nodes[name].parents:
            self.window = np.inf

    def simulate_batch(
        self, template: SimulationState, names: Iterable[str], coupled: Collection[str] = ()
    ) -> tuple[SimulationState, Array | None]:
        """Simulate `names` with their ancestors.

        Parameters
        ----------
        template : SimulationState
            An empty state with the structure and the streams.
        names : iterable of str
            The nodes that the caller needs.
        coupled : collection of str
            The streams that counterfactuals will read again.

        Returns
        -------
        state : SimulationState
        mask : ndarray of shape (replicates, rows) or None
            The population's rows; None for all.
        """
        sampler, population = self.sampler, self.population
        state = replace(template, coupled=self.coupled.union(coupled))
        needed = sampler.find_ancestors([*names, *list_population_variables(self.estimand)])
        mask: Any = None
        if population and self.kind is PopulationKind.CUTOFF:
            upstream = sampler.find_ancestors([self.variable])
            running = sampler.simulate_nodes(state, upstream).read_variable(self.variable)
            mask = np.abs(running - population.cutoff) <= self.window
            if self.sets_cutoff:
                state.values[self.variable] = np.where(mask, population.cutoff, running)
            needed -= upstream
        sampler.simulate_nodes(state, needed)
        if population and population.condition:
            mask = evaluate_condition(population.condition, state)
        elif self.kind is PopulationKind.COMPLIERS:
            mask = self.direction * self._compute_first_stage(state) > 0
        if sampler.spec.nodes[self.estimand.outcome].terminal:
            at_risk = find_rows_at_risk(self.estimand.outcome, state)
            mask = at_risk if mask is None else mask & at_risk
        return state, None if mask is None else state.broadcast_to_batch(mask)
