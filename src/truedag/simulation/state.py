"""The state of one batch of simulated data sets, and equation evaluation on it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from truedag.distributions.base import (
    Distribution,
    Process,
    draw_normal_noise,
    format_violation_rate,
)
from truedag.distributions.quantiles import logistic_bernoulli_quantile
from truedag.distributions.randomization import RANDOMIZE, stratify_noise
from truedag.errors import TruedagError, suggest_closest_name
from truedag.estimation.formula.references import VariableReference
from truedag.language.evaluate import Evaluator, require_numeric
from truedag.language.syntax import Call, Expr, Name, Number, String
from truedag.language.values import Array, Column, Factor, Value, as_factor, recode_factor
from truedag.simulation.panel_structure import PanelStructure
from truedag.simulation.streams import RandomStreams
from truedag.spec.equations import Draw, GroupNumber, match_reference
from truedag.spec.limits import MAX_VALUE
from truedag.spec.variable_types import VariableType


@dataclass(frozen=True, eq=False)
class SimulationState:
    """The values and stored noise of a batch.

    Attributes
    ----------
    structure : PanelStructure
        The groups and series.
    streams : RandomStreams
        The batch's generators.
    coupled : frozenset of str
        Streams sampled by inverse CDF from stored noise, which counterfactuals then reuse.
    values : dict
        Columns by node. Each broadcasts to (replicates, rows), including those drawn per group.
    noise : dict
        The stored noise by stream.
    observed_times : dict
        A cache of the censored columns of each event-time node.
    """

    structure: PanelStructure
    streams: RandomStreams
    coupled: frozenset[str] = frozenset()
    values: dict[str, Column] = field(default_factory=dict)
    noise: dict[str, Array] = field(default_factory=dict)
    observed_times: dict[str, dict[str, Array]] = field(default_factory=dict)

    def read_variable(self, name: str) -> Any:
        """Read the column of a node, a group or `time`."""
        return self.read_reference(VariableReference(name))

    def read_reference(self, reference: VariableReference, initial: Value = 0.0) -> Column:
        """Read a variable, its lag or its group mean; `initial` precedes the first row."""
        if reference.name not in self.values:
            return self.structure.columns.get(reference.name, self.structure.time)
        return self.apply_row_operator(self.values[reference.name], reference, initial)

    def apply_row_operator(
        self, column: Column, reference: VariableReference, initial: Value
    ) -> Column:
        """Apply a reference's lag or group mean to `column`."""
        if reference.group:
            values: Any = require_numeric(column, Name(reference.name))
            return self.structure.groups[reference.group].compute_group_means(
                self.broadcast_to_batch(values)
            )
        if not reference.lag:
            return column
        if isinstance(column, Factor):
            codes = self.structure.series.lag_column(
                column.codes, reference.lag, resolve_initial_code(column.levels, initial)
            )
            assert not isinstance(codes, Factor)
            return Factor(codes, column.levels)
        return self.structure.series.lag_column(
            column, reference.lag, float(require_numeric(initial, Name("initial")))
        )

    def broadcast_to_batch(self, values: Array) -> Array:
        """Broadcast `values` to (replicates, rows) without copying."""
        shape = (self.streams.count, self.structure.n)
        return values if values.shape == shape else np.broadcast_to(values, shape)


def resolve_initial_code(levels: tuple[str, ...], initial: Value) -> int:
    """Return the code that precedes a lagged factor: that of the level `initial`, or else 0."""
    if isinstance(initial, str) and initial not in levels:
        raise TruedagError(
            f'there is no level "{initial}"', hint=suggest_closest_name(initial, levels)
        )
    return levels.index(initial) if isinstance(initial, str) else 0


class EquationEvaluator(Evaluator):
    """Evaluates resolved equations, including their draws, on a simulation state.

    Parameters
    ----------
    state : SimulationState
        The values and streams.
    per : str, optional
        The group for which each draw yields one value.
    read_reference : callable, optional
        Replaces ``state.read_reference``, to supply counterfactual values.
    coupled : bool
        Whether all draws are coupled, not only those in ``state.coupled``.
    """

    def __init__(
        self,
        state: SimulationState,
        per: str | None = None,
        read_reference: Callable[[VariableReference, Value], Column] | None = None,
        coupled: bool = False,
    ) -> None:
        super().__init__({})
        self.state = state
        self.grouping = state.structure.groups[per] if per else None
        self.width = self.grouping.count if self.grouping else state.structure.n
        self.read_reference = read_reference or state.read_reference
        self.coupled = coupled

    def read_variable(self, name: str) -> Any:
        """Read the column of a node, a group or `time`, as this evaluator's equations see it."""
        return self.read_reference(VariableReference(name), 0.0)

    def evaluate_name(self, expr: Name) -> Value:
        """Read a variable; a group in a numeric context is its cluster's number."""
        column = self.read_reference(VariableReference(expr.name), 0.0)
        is_number = isinstance(expr, GroupNumber)
        return column.codes + 1.0 if is_number and isinstance(column, Factor) else column

    def evaluate_call(self, expr: Call) -> Value:
        """Evaluate a draw, a lag, a group mean or a built-in function."""
        if isinstance(expr, Draw):
            return self._evaluate_draw(expr)
        if reference := match_reference(expr):
            return self.read_reference(
                reference, self(expr.arguments[-1]) if reference.lag else 0.0
            )
        return super().evaluate_call(expr)

    def draw_noise(self, draw: Draw) -> Array:
        """Draw, or fetch if stored, the parameter-free noise of a distribution or process."""
        state, source = self.state, draw.source
        # Prefetched noise is consumed once, unless the draw is coupled.
        noise = state.noise.pop(draw.stream, None)
        if noise is None and isinstance(source, Process):
            count, steps = state.structure.series_shape

            def draw_normals(extra: int) -> Array:
                return state.streams.draw_noise(
                    draw.stream, draw_normal_noise, (count, steps + extra)
                )

            noise = state.structure.to_rows(
                source.generate(draw_normals, *map(self, draw.arguments))
            )
        elif noise is None and source is RANDOMIZE:
            uniforms = state.streams.draw_noise(draw.stream, RANDOMIZE.noise, (2, self.width))
            noise = stratify_noise(uniforms, self._encode_blocks(draw.arguments[2]))
        elif noise is None:
            assert isinstance(source, Distribution)
            noise = state.streams.draw_noise(draw.stream, source.noise, (self.width,))
        if self._is_coupled(draw):
            state.noise[draw.stream] = noise
        return noise

    def _encode_blocks(self, block: Expr) -> Array | None:
        """Number the randomization blocks, given a block size (0 for none) or a variable's name."""
        if isinstance(block, Number):
            return np.arange(self.width)[None] // int(block.value) if block.value else None
        assert isinstance(block, String)
        column = self.reduce_to_groups(self.state.read_variable(block.value))
        values = column.codes if isinstance(column, Factor) else column
        codes = np.unique(values, return_inverse=True)[1].reshape(values.shape)
        if codes.size > 2 and codes.max() + 1 == codes.size and np.any(values % 1):
            message = f"the block {block.value} has a different value in every row"
            hint = f'Define a discrete node, such as stratum = "{block.value} > 0".'
            raise TruedagError(message, block.span, hint)
        return np.broadcast_to(codes, (len(codes), self.width))

    def _is_coupled(self, draw: Draw) -> bool:
        return self.coupled or draw.stream in self.state.coupled

    def _evaluate_draw(self, draw: Draw) -> Column:
        source = draw.source
        if not isinstance(source, Distribution):
            return self.draw_noise(draw)
        match draw:
            case Draw("bernoulli", (Call("logistic", (operand,)),)):
                log_odds = self.reduce_to_groups(self.evaluate_number(operand))
                values = logistic_bernoulli_quantile(self.draw_noise(draw), log_odds)
                if values is not None:  # otherwise the general path reports the NaN
                    return self.expand_to_rows(values)
        arguments = [self.reduce_to_groups(self(argument)) for argument in draw.arguments]
        if not draw.has_constant_arguments:  # constants were checked when they were resolved
            source.check_arguments(draw, arguments)
        if source.draw is None or self._is_coupled(draw):
            return self.expand_to_rows(source.quantile(self.draw_noise(draw), *arguments))
        try:
            drawn = self.state.streams.draw_values(
                draw.stream, source.draw, (self.width,), *arguments
            )
        except ValueError as error:
            message = f"{draw.function} cannot be drawn with such extreme arguments ({error})"
            raise TruedagError(message, draw.span, "Make them less extreme.") from None
        return self.expand_to_rows(drawn.astype(float, copy=False))

    def reduce_to_groups(self, value: Any) -> Any:
        """Take one value per group from a value that is constant within groups."""
        if self.grouping is None or isinstance(value, float | str):
            return value
        if isinstance(value, tuple):
            return tuple(map(self.reduce_to_groups, value))
        if isinstance(value, Factor):
            return Factor(self.reduce_to_groups(value.codes), value.levels)
        if np.shape(value)[-1:] in ((), (1,)):
            return value
        starts = self.grouping.starts
        return value[..., starts if self.grouping.consecutive else self.grouping.order[starts]]

    def expand_to_rows(self, column: Column) -> Column:
        """Repeat each group's value for its rows; the inverse of `reduce_to_groups`."""
        if self.grouping is None:
            return column
        if isinstance(column, Factor):
            return Factor(self.grouping.broadcast_to_rows(column.codes), column.levels)
        return self.grouping.broadcast_to_rows(column)


def to_node_column(value: Value, variable_type: VariableType, name: str, equation: Expr) -> Column:
    """Convert an equation's value to a 2-D column; NaN or overflow is an error naming the node."""
    if isinstance(value, str | Factor):
        factor = as_factor(value)
        if factor.levels == variable_type.levels or not variable_type.levels:
            return factor
        return Factor(recode_factor(factor, variable_type.levels), variable_type.levels)
    values = np.atleast_2d(require_numeric(value, equation))
    # One pass finds NaN, infinity, and values so large that no regression could square them.
    if not np.vdot(values, values) < MAX_VALUE**2:
        is_in_range = np.abs(values) < MAX_VALUE / values.size**0.5
        problem = "is not a number" if np.isnan(values).any() else "overflows"
        hint = "Look for the log or root of a negative number, or 0 / 0."
        if problem == "overflows":
            hint = "Look for a division by 0, log(0), or exp() of a large number."
        raise TruedagError(
            f"{name} {problem}{format_violation_rate(is_in_range)}", equation.span, hint
        )
    return values


VariableTypes = Mapping[str, VariableType]
