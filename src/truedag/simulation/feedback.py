"""Feedback loops: nodes that depend on themselves through lags and are simulated jointly."""

from collections.abc import Mapping

import numpy as np

from truedag.distributions.processes import compute_spectral_radius, solve_autoregression
from truedag.errors import TruedagError, format_list
from truedag.estimation.formula.references import VariableReference
from truedag.language.syntax import Expr
from truedag.language.values import Array, Column, Factor, Value
from truedag.simulation.nonlinear_recurrence import RecurrenceSolver
from truedag.simulation.state import (
    EquationEvaluator,
    SimulationState,
    VariableTypes,
    to_node_column,
)
from truedag.spec.algebra import build_mean_expression, to_affine_form
from truedag.spec.equations import find_equation_references


class FeedbackLoop:
    """A strongly connected component of the graph with its lagged edges.

    Parameters
    ----------
    equations : mapping
        The members' equations, in topological order within a row.
    variable_types : mapping
        The type of every variable.

    Attributes
    ----------
    weights : ndarray of shape (max_lag + 1, members, members) or None
        The vector autoregression's coefficients, if the loop is linear.
    """

    def __init__(self, equations: Mapping[str, Expr], variable_types: VariableTypes) -> None:
        self.equations, self.variable_types = equations, variable_types
        internal_references = [
            reference
            for expr in equations.values()
            for reference in find_equation_references(expr)
            if reference.name in equations
        ]
        self.max_lag = max(reference.lag for reference in internal_references)
        if any(reference.group for reference in internal_references):
            raise self._build_error(
                "runs through a group's mean", "Take the mean outside the loop."
            )
        self.weights = self._extract_linear_weights(equations)
        mean_weights = self._extract_linear_weights(
            {name: build_mean_expression(expr) for name, expr in equations.items()}
        )
        if mean_weights is not None and (rate := compute_spectral_radius(mean_weights)) > 1 + 1e-6:
            raise self._build_explosive_error(
                f"a shock grows by a factor of {rate:.3g} at each step"
            )

    def _build_error(self, problem: str, hint: str) -> TruedagError:
        span = next(iter(self.equations.values())).span
        return TruedagError(
            f"the feedback through {format_list(self.equations)} {problem}", span, hint
        )

    def _build_explosive_error(self, evidence: str) -> TruedagError:
        return self._build_error(
            f"is explosive: {evidence}", "Make the coefficients of the lags smaller."
        )

    def _extract_linear_weights(self, equations: Mapping[str, Expr]) -> Array | None:
        indices = {name: i for i, name in enumerate(equations)}
        weights = np.zeros((self.max_lag + 1, len(indices), len(indices)))
        for name, expr in equations.items():
            form = to_affine_form(expr, lambda reference: reference.name in indices)
            if form is None or self.variable_types[name].levels:
                return None
            for reference, weight in form.weights.items():
                if isinstance(reference, VariableReference):
                    weights[reference.lag, indices[name], indices[reference.name]] = weight
        return weights

    def simulate_nodes(self, state: SimulationState) -> None:
        """Simulate the members and store their columns in `state`."""
        equations = EquationEvaluator(state, coupled=True)
        if self.weights is None:
            solved = RecurrenceSolver(
                equations, self.equations, self.variable_types, self.max_lag
            ).solve_recurrence()
        else:
            solved = self._solve_linear_recurrence(state)
        state.values.update(solved)
        try:
            for name, expr in self.equations.items():
                # The solver skips argument validation, so validate on the complete columns.
                value = equations(expr) if self.weights is None else solved[name]
                to_node_column(value, self.variable_types[name], name, expr)
        except TruedagError:
            numbers = (column for column in solved.values() if not isinstance(column, Factor))
            if any(np.any(np.abs(column) > 1e12) for column in numbers):
                raise self._build_explosive_error("its values grow without bound") from None
            raise

    def _solve_linear_recurrence(self, state: SimulationState) -> dict[str, Column]:
        """Run the autoregression whose innovations are the equations with all members set to 0."""
        assert self.weights is not None
        zero, structure = np.zeros((1, state.structure.n)), state.structure

        def read_reference(reference: VariableReference, initial: Value) -> Column:
            if reference.name in self.equations:
                return state.apply_row_operator(zero, reference, initial)
            return state.read_reference(reference, initial)

        equations = EquationEvaluator(state, read_reference=read_reference)
        parts = [
            state.broadcast_to_batch(np.atleast_2d(equations.evaluate_number(e)))
            for e in self.equations.values()
        ]
        solution = solve_autoregression(
            np.stack([*map(structure.to_series, parts)], axis=-1), self.weights
        )
        return {name: structure.to_rows(solution[..., i]) for i, name in enumerate(self.equations)}
