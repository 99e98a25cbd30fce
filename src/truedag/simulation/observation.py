"""From simulated values to observed data: censoring, missing values and row selection."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import reduce

import numpy as np

from truedag.errors import TruedagError
from truedag.language.syntax import Expr
from truedag.language.values import Array, Column, set_missing
from truedag.simulation.event_times import find_rows_at_risk, observe_event_time
from truedag.simulation.state import EquationEvaluator, SimulationState
from truedag.spec.model import Spec
from truedag.spec.nodes import EventTime


@dataclass(frozen=True)
class ObservationModel:
    """A spec's compiled selection, missingness and censoring expressions."""

    spec: Spec
    select: Expr | None
    missing: Mapping[str, Expr]
    event_times: Mapping[str, EventTime]

    def read_columns(
        self, state: SimulationState, names: Collection[str], *, observed: bool = True
    ) -> dict[str, Column]:
        """Read the columns `names`, derived ones included; with `observed`, times are censored."""
        columns: dict[str, Column] = {}
        for name in names:
            node = self.spec.nodes.get(self.spec.derived_columns.get(name, name))
            if node and node.onset:
                start = state.read_variable(node.name)
                is_exposed = start < self._observe_event_time(node.onset, state)[node.onset]
                column = (
                    1.0 * is_exposed if name == node.name else np.where(is_exposed, start, np.nan)
                )
            elif node and node.event_time and (observed or name != node.name):
                column = self._observe_event_time(node.name, state)[name]
            else:
                column = state.read_variable(name)
            is_constant = isinstance(column, np.ndarray) and column.shape[1] != state.structure.n
            columns[name] = np.repeat(column, state.structure.n, axis=1) if is_constant else column
        return columns

    def _observe_event_time(self, name: str, state: SimulationState) -> dict[str, Array]:
        if name not in state.observed_times:
            state.observed_times[name] = observe_event_time(name, self.event_times[name], state)
        return state.observed_times[name]

    def compute_mask(self, state: SimulationState) -> Array | None:
        """Find the rows that selection, delayed entry and terminal events leave in the data."""
        if not self.spec.drops_rows:
            return None
        masks = [evaluate_condition(self.select, state)] if self.select else []
        for name, node in self.spec.nodes.items():
            if node.terminal:
                masks.append(find_rows_at_risk(name, state))
            elif node.event_time and node.event_time.entry:
                times = self._observe_event_time(name, state)
                masks.append(times[name] > times[f"{name}_entry"])
        return reduce(np.logical_and, masks)

    def mark_missing_values(
        self, state: SimulationState, columns: dict[str, Column], *, observed: bool
    ) -> set[str]:
        """With `observed`, apply missingness to `columns` in place. Return the incomplete ones."""
        incomplete = set()
        for name in columns:
            node = self.spec.nodes.get(self.spec.derived_columns.get(name, name))
            if node and node.onset and name != node.name:
                incomplete.add(name)
            if node and observed and node.name in self.missing:
                is_missing = evaluate_condition(self.missing[node.name], state, node.per)
                columns[name] = set_missing(columns[name], is_missing)
                incomplete.add(name)
        return incomplete


def evaluate_condition(condition: Expr, state: SimulationState, per: str | None = None) -> Array:
    """Evaluate a 0/1 `condition` to a boolean array of shape (replicates, rows)."""
    with np.errstate(all="ignore"):
        values = np.atleast_2d(EquationEvaluator(state, per).evaluate_number(condition))
    is_true: Array = values == 1
    if not np.all(is_true | (values == 0)):
        raise TruedagError(
            "a condition must be 0 or 1 in every row",
            condition.span,
            hint='Write a comparison such as "x > 0", or draw it: "bernoulli(0.2)".',
        )
    return np.ascontiguousarray(state.broadcast_to_batch(is_true))
