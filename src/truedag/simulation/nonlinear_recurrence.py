"""Simulation of nonlinear feedback loops, one time step at a time.

The cost of a step is nearly independent of the vector width, so a long series is split into
segments that are advanced in parallel. Each segment is then recomputed from the end of the
previous one until no value changes. The result equals that of a sequential pass, and most loops
converge within a few dozen steps.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from truedag.distributions.base import Distribution
from truedag.language.evaluate import Evaluator, require_numeric
from truedag.language.syntax import Call, Expr, Infix, ListOf, Name, map_children
from truedag.language.values import Array, Column, Factor, Value, as_factor, recode_factor
from truedag.simulation.state import EquationEvaluator, VariableTypes, resolve_initial_code
from truedag.spec.equations import Draw, find_equation_references, is_constant, match_reference

TARGET_VECTOR_WIDTH = 512  # values that a step should work on at once
_MIN_SEGMENT_LENGTH = 100


class RecurrenceSolver(Evaluator):
    """Evaluates a loop's equations on arrays of shape (steps, segments, replicates, series).

    Parameters
    ----------
    column_evaluator : EquationEvaluator
        Evaluates loop-invariant subexpressions on complete columns.
    loop : mapping
        The members' equations, in topological order within a row.
    variable_types : mapping
        The type of every variable.
    max_lag : int
        The longest lag within the loop.
    """

    def __init__(
        self,
        column_evaluator: EquationEvaluator,
        loop: Mapping[str, Expr],
        variable_types: VariableTypes,
        max_lag: int,
    ) -> None:
        super().__init__({})
        self.column_evaluator, self.loop, self.max_lag = column_evaluator, loop, max_lag
        self.t, self.first_pass = 0, True
        state = column_evaluator.state
        (count, self.steps), replicates = state.structure.series_shape, state.streams.count
        max_segments = self.steps // max(_MIN_SEGMENT_LENGTH, max_lag)
        segment_count = max(1, min(TARGET_VECTOR_WIDTH // (count * replicates), max_segments))
        self.shape = (-(-self.steps // segment_count), segment_count, replicates, count)
        self.levels = {
            name: variable_types[name].levels for name in loop if variable_types[name].levels
        }
        self.arrays: dict[str, Array] = {
            name: np.zeros(self.shape, np.intp if name in self.levels else float) for name in loop
        }

    def solve_recurrence(self) -> dict[str, Column]:
        """Iterate to the fixed point and return each member's column."""
        trees = {name: self._hoist_invariants(expr) for name, expr in self.loop.items()}
        for _ in range(self.shape[1]):  # at worst, each pass completes one more segment
            if self._run_pass(trees):
                break
            self.first_pass = False
        return {name: self._join_segments(name) for name in self.loop}

    def _join_segments(self, name: str) -> Column:
        series = self.arrays[name].transpose(2, 3, 1, 0).reshape(*self.shape[2:], -1)
        return self._wrap_column(
            name, self.column_evaluator.state.structure.to_rows(series[..., : self.steps])
        )

    def _run_pass(self, trees: Mapping[str, Expr]) -> bool:
        """Advance through all steps; return True once the values match the previous pass."""
        unchanged = 0
        for t in range(self.shape[0]):
            self.t, unchanged = t, unchanged + 1
            for name, tree in trees.items():
                value: Any = self(tree)
                if name in self.levels:
                    value = recode_factor(as_factor(value), self.levels[name])
                if self.first_pass or (unchanged and (self.arrays[name][t] != value).any()):
                    unchanged = 0
                self.arrays[name][t] = value
            if unchanged == self.max_lag:
                return True
        return False

    def _store_column(self, column: Any) -> Name:
        key = f"`{len(self.arrays)}"  # no node's name has a backquote
        if isinstance(column, Factor):
            self.levels[key], column = column.levels, column.codes
        state, (length, segment_count, *others) = self.column_evaluator.state, self.shape
        series = state.structure.to_series(state.broadcast_to_batch(np.atleast_2d(column)))
        if padding := length * segment_count - self.steps:
            series = np.pad(series, [(0, 0), (0, 0), (0, padding)], "edge")
        segments = series.reshape(*others, segment_count, length)
        self.arrays[key] = np.ascontiguousarray(segments.transpose(3, 2, 0, 1))
        return Name(key)

    def _is_loop_invariant(self, expr: Expr) -> bool:
        return not any(reference.name in self.loop for reference in find_equation_references(expr))

    def _hoist_invariants(self, expr: Expr) -> Expr:
        """Precompute loop-invariant subexpressions and noise on complete columns."""
        if is_constant(expr):
            return expr
        if self._is_loop_invariant(expr) and not isinstance(expr, ListOf):
            return self._store_column(self.column_evaluator(expr))
        if match_reference(expr):
            return expr
        if isinstance(expr, Infix) and expr.operators[0] in "+-":
            expr = self._group_invariant_terms(expr)
        hoisted = map_children(expr, self._hoist_invariants)
        if isinstance(expr, Draw) and isinstance(hoisted, Draw):
            noise = self._store_column(self.column_evaluator.draw_noise(expr))
            return Draw(expr.function, (noise, *hoisted.arguments))
        return hoisted

    def _group_invariant_terms(self, expr: Infix) -> Infix:
        """Group a sum's loop-invariant terms, so that each step needs one addition for them."""
        terms = list(zip(("+", *expr.operators), expr.operands, strict=True))
        outside = [term for term in terms if self._is_loop_invariant(term[1])]
        inside = [term for term in terms if not self._is_loop_invariant(term[1])]
        if len(outside) < 2 or outside[0][0] != "+":
            return expr
        first = Infix(tuple(term for _, term in outside), tuple(sign for sign, _ in outside[1:]))
        return Infix((first, *(term for _, term in inside)), tuple(sign for sign, _ in inside))

    def _wrap_column(self, name: str, values: Array) -> Column:
        return Factor(values, self.levels[name]) if name in self.levels else values

    def evaluate_name(self, expr: Name) -> Value:
        """Read a member or a hoisted column at the current step."""
        return self._wrap_column(expr.name, self.arrays[expr.name][self.t])

    def evaluate_call(self, expr: Call) -> Value:
        """Evaluate a draw from its hoisted noise, or a lag from the earlier steps."""
        if isinstance(expr, Draw):
            source = expr.source
            assert isinstance(source, Distribution)
            return source.quantile(*map(self, expr.arguments))
        if not (reference := match_reference(expr)):
            return super().evaluate_call(expr)
        array = self.arrays[reference.name]
        if self.t >= reference.lag:
            return self._wrap_column(reference.name, array[self.t - reference.lag])
        initial = self(expr.arguments[-1])
        if levels := self.levels.get(reference.name):
            earlier = np.full(self.shape[1:], resolve_initial_code(levels, initial))
        else:
            earlier = np.full(self.shape[1:], require_numeric(initial, expr.arguments[-1]), float)
        if not self.first_pass:
            earlier[1:] = array[self.t - reference.lag, :-1]
        return self._wrap_column(reference.name, earlier)
