"""Event times on a simulation state: conditional hazards, censoring and rows at risk."""

from typing import Any

import numpy as np

from truedag.distributions.base import format_violation_rate
from truedag.distributions.hazards import NEVER
from truedag.errors import TruedagError
from truedag.language.syntax import Expr, Number, substitute_names
from truedag.language.values import Array
from truedag.simulation.state import EquationEvaluator, SimulationState
from truedag.spec.equations import Draw
from truedag.spec.event_times import get_hazard_distribution
from truedag.spec.nodes import EventTime


class ConditionalHazard:
    """Each row's hazard function, given the parents of an event-time node.

    Parameters
    ----------
    equation : Expr
        A draw from a `HazardDistribution`.
    evaluator : EquationEvaluator
        Supplies the parents' values.
    onset : str or None
        A parent whose value is the time at which it changes from 0 to 1.
    """

    def __init__(self, equation: Expr, evaluator: EquationEvaluator, onset: str | None) -> None:
        distribution = get_hazard_distribution(equation)
        assert distribution
        assert isinstance(equation, Draw)
        self.draw, self.distribution, self.evaluator = equation, distribution, evaluator
        self.onset_time: Any = evaluator.read_variable(onset) if onset else None
        self.arguments = []  # before the onset and, if there is one, after it
        for values in [{onset: Number(0)}, {onset: Number(1)}] if onset else [{}]:
            arguments = [evaluator(substitute_names(expr, values)) for expr in equation.arguments]
            distribution.check_arguments(equation, arguments)
            self.arguments.append(arguments)

    def compute_hazard(self, time: Any) -> Any:
        """Compute the hazard at `time`."""
        before, *after = (self.distribution.hazard(time, *values) for values in self.arguments)
        return np.where(time < self.onset_time, before, after[0]) if after else before

    def compute_cumulative_hazard(self, time: Any) -> Any:
        """Integrate the hazard from 0 to `time`."""
        integrate, (before, *after) = self.distribution.cumulative_hazard, self.arguments
        if not after:
            return integrate(time, *before)
        switch = np.minimum(time, self.onset_time)
        return (
            integrate(switch, *before) + integrate(time, *after[0]) - integrate(switch, *after[0])
        )

    def draw_times(self) -> Any:
        """Invert the cumulative hazard of a node with an onset at the node's noise."""
        noise, (before, after) = self.evaluator.draw_noise(self.draw), self.arguments
        integrate, invert = self.distribution.cumulative_hazard, self.distribution.quantile
        unexposed = invert(noise, *before)
        switch = np.minimum(unexposed, self.onset_time)
        exposed = invert(noise - integrate(switch, *before) + integrate(switch, *after), *after)
        return np.where(unexposed <= self.onset_time, unexposed, exposed)


def check_times(times: Any, subject: str, expr: Expr) -> Array:
    """Return `times` as a 2-D array, or raise if any is negative or NaN."""
    values: Array = np.atleast_2d(times)
    if not values.min() >= 0:
        message = f"{subject} must be 0 or more, but is not{format_violation_rate(values >= 0)}"
        raise TruedagError(message, expr.span, "Use a positive distribution, or max(…, 0).")
    return values


def observe_event_time(name: str, event: EventTime, state: SimulationState) -> dict[str, Array]:
    """Apply censoring, the competing event and entry to the event-time node `name`.

    Returns
    -------
    dict of ndarray of shape (replicates, rows)
        The observed time under `name`; `name_event`, which is 0 if censored, 1 for the event and
        2 for the competing event; and `name_entry` if entry is delayed.
    """
    evaluator = EquationEvaluator(state)

    def evaluate_time(expr: Expr, key: str) -> Array:
        with np.errstate(all="ignore"):
            return check_times(evaluator.evaluate_number(expr), f"the {key} time of {name}", expr)

    time: Any = state.broadcast_to_batch(state.read_variable(name))
    code: Any = 1.0
    if event.competing:
        competing = state.read_variable(event.competing)
        time, code = np.minimum(time, competing), 1.0 + (competing < time)
    end: Any = np.nextafter(NEVER, 0)
    if event.censor:
        end = np.minimum(evaluate_time(event.censor, "censoring"), end)
    columns = {name: np.minimum(time, end), f"{name}_event": (time <= end) * code}
    if event.entry:
        entry = state.broadcast_to_batch(evaluate_time(event.entry, "entry"))
        columns[f"{name}_entry"] = np.ascontiguousarray(entry)
    return columns


def find_rows_at_risk(name: str, state: SimulationState) -> Array:
    """Find the rows of each series up to and including the first 1 of the terminal node `name`."""
    events = state.broadcast_to_batch(state.read_variable(name))
    series = state.structure.series
    earlier_events = np.cumsum(events, axis=1) - events
    return np.asarray(earlier_events == series.broadcast_to_rows(earlier_events[:, series.starts]))
