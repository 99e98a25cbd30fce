"""The compiled sampler, which simulates a spec's nodes in order for a batch of replicates."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import Executor, Future
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from truedag.distributions.base import Distribution
from truedag.errors import TruedagError, format_list
from truedag.estimation.batch import Batch
from truedag.estimation.formula.references import VariableReference
from truedag.language.evaluate import require_numeric
from truedag.language.syntax import Call, Expr, Infix, Number, map_children
from truedag.language.values import Array, Column, Value
from truedag.simulation.event_times import (
    ConditionalHazard,
    check_times,
)
from truedag.simulation.feedback import FeedbackLoop
from truedag.simulation.moments import LinearMoments
from truedag.simulation.nonlinear_recurrence import TARGET_VECTOR_WIDTH
from truedag.simulation.observation import ObservationModel
from truedag.simulation.panel_structure import PanelStructure
from truedag.simulation.python_nodes import PythonNode
from truedag.simulation.schedule import Schedule, build_schedule, find_blocks
from truedag.simulation.state import EquationEvaluator, SimulationState, to_node_column
from truedag.simulation.streams import RandomStreams, compute_batch_size
from truedag.spec.equations import Draw, find_draws, find_equation_references, find_strata
from truedag.spec.event_times import get_hazard_distribution
from truedag.spec.model import Spec
from truedag.spec.nodes import Node, find_ancestors
from truedag.spec.variable_types import REAL, infer_column_type, infer_expression_type
lazy from truedag.simulation.param_solver import solve_params

# A pilot run has a fixed seed, so that its results are the same in every study.
_PILOT_ROWS = 1_000_000
_PILOT_DATASET_ROWS = 4_096
_MAX_RECURRENCE_CELLS = 4_000_000
MAX_BATCH_CELLS = 8_000_000  # rows times nodes that are held in memory at once


class Sampler:
    """A spec compiled for data sets of `n` rows.

    Attributes
    ----------
    structure : PanelStructure
        The groups and series.
    variable_types : dict
        The spec's types, with those of Python functions inferred from a pilot run.
    equations : dict
        Each node's equation in simulation order, with standardization constants inlined.
    blocks : dict
        Single nodes (mapped to None) and feedback loops, in simulation order.
    select : Expr or None
        The compiled selection condition.
    missing : dict
        The compiled missingness condition of each node that has one.
    observation : ObservationModel
        Maps simulated values to the observed data.
    onsets : dict
        The onset node of each event-time node that has one.
    """

    def __init__(self, spec: Spec, n: int) -> None:
        self.spec = spec = solve_params(spec)
        self.onsets = {node.onset: name for name, node in spec.nodes.items() if node.onset}
        events = {name: node.event_time for name, node in spec.nodes.items() if node.event_time}
        self._time_nodes = {*events, *self.onsets.values(), *(e.competing for e in events.values())}
        self._schedules: dict[tuple[tuple[str, ...], bool], Schedule] = {}
        self.structure = PanelStructure(spec.groups, n)
        self.variable_types = dict(spec.variable_types)
        self.equations: dict[str, Expr] = {}
        self.blocks: dict[tuple[str, ...], FeedbackLoop | None] = {}
        # The population that `standardize` refers to is the one before any intervention.
        intervened = spec.document.get("do")
        natural = replace(spec, nodes=spec.natural_nodes, document={}) if intervened else None
        self._natural_sampler = Sampler(natural, n) if natural else None
        self._moments = LinearMoments()
        self._pending_moment_nodes: list[str] = []  # compiled, but not yet in `_moments`
        with np.errstate(all="ignore"):
            for block in find_blocks(spec):
                self._compile_block(block)
            self.select = spec.select and self._inline_standardization(spec.select)
            self.missing = {
                name: self._inline_standardization(node.missing)
                for name, node in spec.nodes.items()
                if node.missing
            }
            event_times = {
                name: replace(
                    event,
                    censor=event.censor and self._inline_standardization(event.censor),
                    entry=event.entry and self._inline_standardization(event.entry),
                )
                for name, event in events.items()
            }
        self.observation = ObservationModel(spec, self.select, self.missing, event_times)

    def _compile_block(self, block: tuple[str, ...]) -> None:
        nodes = [self.spec.nodes[name] for name in block]
        self.equations |= {
            node.name: self._inline_standardization(node.equation, block) for node in nodes
        }
        self._pending_moment_nodes += block
        self.blocks[block] = None
        if any(reference.name in block for reference in nodes[0].references):
            if any(
                node.function
                or node.per
                or node.onset
                or node.name in self.onsets
                or {*node.strata} & {*block}
                for node in nodes
            ):
                raise TruedagError(
                    f"the feedback through {format_list(block)} has a Python function, "
                    "an onset, a randomization block or a node drawn per group",
                    hint="Write each node in the loop as an equation, row by row.",
                )
            self.blocks[block] = FeedbackLoop(
                {name: self.equations[name] for name in block}, self.variable_types
            )
        elif nodes[0].event_time or nodes[0].onset:
            return  # their types do not depend on the equation
        elif nodes[0].function:
            self.variable_types[block[0]] = REAL
            self.variable_types[block[0]] = infer_column_type(self._run_function_pilot(nodes[0]))
        elif self.spec.functions and not self.variable_types[block[0]].levels:
            self.variable_types[block[0]] = infer_expression_type(
                nodes[0].equation, self.variable_types
            )

    def _run_function_pilot(self, node: Node) -> Column:
        """Evaluate a Python function in a pilot run, and check that it is reproducible."""
        state = self.run_pilot([node.name], rows=8 * _PILOT_DATASET_ROWS)
        column, repeated = state.values[node.name], self.evaluate_node(node, state)
        if np.any(getattr(column, "codes", column) != getattr(repeated, "codes", repeated)):
            raise TruedagError(
                f"node {node.name}: its function draws random numbers of its own",
                hint="Give it an argument rng, and draw from that.",
            )
        return column

    def _inline_standardization(self, expr: Expr, block: Collection[str] = ()) -> Expr:
        """Replace `standardize` and `center` calls using the population's mean and sd."""
        if not (isinstance(expr, Call) and expr.function in ("standardize", "center")):
            return map_children(expr, lambda child: self._inline_standardization(child, block))
        (operand,) = expr.arguments
        if any(reference.name in block for reference in find_equation_references(operand)):
            message = f"{expr.function} cannot be used inside a feedback loop"
            raise TruedagError(message, expr.span, "Subtract a mean and divide by an sd yourself.")
        population = self._natural_sampler or self
        per = self.spec.nodes[next(iter(block))].per if block else None
        mean, sd = population.compute_mean_and_sd(
            population._inline_standardization(operand, block), per
        )
        centered = Infix(
            (self._inline_standardization(operand, block), Number(mean)), ("-",), span=expr.span
        )
        if expr.function == "center":
            return centered
        if not sd > 1e-12 * abs(mean):
            raise TruedagError("this does not vary, so it has no sd", operand.span, "Use center().")
        return Infix((centered, Number(1 / sd)), ("*",), span=expr.span)

    @property
    def moments(self) -> LinearMoments:
        """The exact moments of the linear nodes compiled so far."""
        for name in self._pending_moment_nodes:
            self._moments.add_node(name, self.equations[name])
        self._pending_moment_nodes = []
        return self._moments

    def compute_mean_and_sd(
        self, expr: Expr, per: str | None = None, rows: int = _PILOT_ROWS
    ) -> tuple[float, float]:
        """Compute an expression's population mean and standard deviation.

        The result is exact for linear equations, and otherwise estimated from `rows` pilot rows.
        `per` is the group at whose level the expression's own draws are made.
        """
        if exact := self.moments.compute_moments(expr):
            return exact[0], float(np.linalg.norm(exact[1]))
        state = self.run_pilot(
            [reference.name for reference in find_equation_references(expr)], rows, expr
        )
        with np.errstate(all="ignore"):
            values: Any = to_node_column(
                EquationEvaluator(state, per).evaluate_number(expr), REAL, "this", expr
            )
        return float(values.mean()), float(values.std())

    def run_pilot(
        self, names: Iterable[str], rows: int, extra_expr: Expr | None = None
    ) -> SimulationState:
        """Simulate about `rows` rows of `names` with a fixed seed, to evaluate `extra_expr` on."""
        needed = self.find_ancestors(names)
        exprs = [self.equations[name] for name in needed if name in self.equations]
        is_independent = all(
            name in self.spec.nodes and not self.spec.nodes[name].per for name in needed
        ) and not any(
            _depends_on_other_rows(expr) for expr in [*exprs, *([extra_expr] if extra_expr else [])]
        )
        # Independent rows have the same population at any n, and so get the same pilot.
        structure = (
            PanelStructure(self.spec.groups, _PILOT_DATASET_ROWS)
            if is_independent and not self.spec.groups
            else self.structure
        )
        rows = min(rows, 50 * _PILOT_ROWS // max(1, len(needed)))
        streams = RandomStreams(0, structure.n, 0, max(1, rows // structure.n), "pilot")
        return self.simulate_nodes(SimulationState(structure, streams), needed)

    def choose_batch_size(self, structure: PanelStructure) -> int:
        """Choose the replicates per batch; more for nonlinear loops, to amortize each time step."""
        size = compute_batch_size(structure.n)
        if not any(loop and loop.weights is None for loop in self.blocks.values()):
            return size
        target_size = min(
            TARGET_VECTOR_WIDTH // structure.series.count, _MAX_RECURRENCE_CELLS // structure.n
        )
        return size * max(1, target_size // size)

    def find_ancestors(self, names: Iterable[str]) -> set[str]:
        """Find the variables needed to simulate `names`, including `names`."""
        return find_ancestors(self.spec.nodes, names, strata=True)

    def list_ancestors(self, names: Iterable[str]) -> list[str]:
        """List the nodes among `find_ancestors`, in simulation order."""
        return [*filter(self.find_ancestors(names).__contains__, self.equations)]

    def evaluate_node(
        self,
        node: Node,
        state: SimulationState,
        read_reference: Callable[[VariableReference, Value], Column] | None = None,
    ) -> Column:
        """Evaluate one node in `state`; `read_reference` overrides the values of its parents."""
        name, expr = node.name, self.equations[node.name]
        evaluator = EquationEvaluator(state, node.per, read_reference)
        if node.function:
            value: Value = self.wrap_python_node(node).evaluate_column(evaluator)
        elif name in self.onsets and get_hazard_distribution(expr):
            value = self.build_hazard(name, evaluator).draw_times()
        else:
            value = evaluator(expr)
            if (
                isinstance(value, np.ndarray)
                and _is_bounded_draw(expr)
                and name not in self._time_nodes
            ):
                return value
        if name in self._time_nodes:
            value = check_times(require_numeric(value, expr), f"the time {name}", expr)
        return to_node_column(value, self.variable_types[name], name, expr)

    def build_hazard(self, name: str, evaluator: EquationEvaluator) -> ConditionalHazard:
        """Build the hazard of the node `name`, given the parents that `evaluator` reads."""
        return ConditionalHazard(self.equations[name], evaluator, self.onsets.get(name))

    def wrap_python_node(self, node: Node) -> PythonNode:
        """Bind a node's Python function to the params and variable types."""
        return PythonNode(node, self.spec.params, self.variable_types)

    def simulate_nodes(
        self, state: SimulationState, only: Collection[str] | None = None
    ) -> SimulationState:
        """Simulate all nodes, or `only` an ancestrally closed set, into `state` and return it."""
        with np.errstate(all="ignore"):
            for block in self.blocks:
                if only is None or block[0] in only:
                    self._draw_block(block, state)
        return state

    def _draw_blocks_concurrently(
        self, blocks: Iterable[tuple[str, ...]], state: SimulationState, pool: Executor
    ) -> None:
        futures: dict[str, Future[None]] = {}
        for block in blocks:
            nodes = (self.spec.nodes[name] for name in block)
            names = (name for node in nodes for name in (*node.parents, *node.strata))
            parents = [futures[name] for name in names if name in futures]
            futures |= dict.fromkeys(
                block, pool.submit(partial(self._draw_block_after_parents, parents, block, state))
            )
        for future in futures.values():
            future.result()

    def _draw_block(self, block: tuple[str, ...], state: SimulationState) -> None:
        if loop := self.blocks[block]:
            loop.simulate_nodes(state)
        else:
            state.values[block[0]] = self.evaluate_node(self.spec.nodes[block[0]], state)

    def _draw_block_after_parents(
        self, parents: list[Future[None]], block: tuple[str, ...], state: SimulationState
    ) -> None:
        """Draw the block's noise, which needs no parents, then wait for them and evaluate it."""
        evaluator = EquationEvaluator(state, self.spec.nodes[block[0]].per)
        for draw in find_draws(self.equations[block[0]]):
            has_own_draw = isinstance(draw.source, Distribution) and draw.source.draw
            if not (has_own_draw or find_strata(draw)):
                state.noise[draw.stream] = evaluator.draw_noise(draw)
        for parent in parents:
            parent.result()
        with np.errstate(all="ignore"):
            self._draw_block(block, state)

    def sample_batch(
        self,
        streams: RandomStreams,
        names: Collection[str],
        pool: Executor | None = None,
        *,
        all_nodes: bool = False,
        observed: bool = True,
    ) -> Batch:
        """Simulate a batch of data sets, with a mask of the rows that reach the data.

        Parameters
        ----------
        streams : RandomStreams
            The seed and the range of replicates.
        names : collection of str
            The columns to return.
        pool : Executor, optional
            A thread pool that simulates independent nodes concurrently.
        all_nodes : bool
            Whether to simulate, and so validate, nodes that `names` do not depend on.
        observed : bool
            Whether to apply missingness conditions, and to censor event times.
        """
        state = SimulationState(self.structure, streams)
        steps = self._plan_schedule(names, all_nodes).steps
        if pool:
            self._draw_blocks_concurrently(steps, state, pool)
        else:
            with np.errstate(all="ignore"):
                for block, freed in steps.items():
                    self._draw_block(block, state)
                    for name in freed:
                        del state.values[name]
        columns = self.observation.read_columns(state, names, observed=observed)
        incomplete = self.observation.mark_missing_values(state, columns, observed=observed)
        return self.build_batch(streams, columns, self.observation.compute_mask(state), incomplete)

    def iterate_batches(
        self, streams: RandomStreams, names: Collection[str], *, all_nodes: bool = False
    ) -> Iterator[Batch]:
        """Yield the replicates of `sample_batch` in parts whose memory is bounded."""
        column_count = max(1, self._plan_schedule(names, all_nodes).peak_column_count)
        max_count = max(1, MAX_BATCH_CELLS // (column_count * self.structure.n))
        # A Python function draws from its generator after the part's states have been recorded.
        for part in [streams] if self.spec.functions else streams.split_replicates(max_count):
            yield self.sample_batch(
                part, names, all_nodes=all_nodes and part.first == streams.first
            )

    def _plan_schedule(self, names: Collection[str], all_nodes: bool) -> Schedule:
        key = (tuple(names), all_nodes)
        if key not in self._schedules:
            self._schedules[key] = build_schedule(
                self.spec, self.blocks, names, all_nodes=all_nodes
            )
        return self._schedules[key]

    def build_batch(
        self,
        streams: RandomStreams,
        columns: Mapping[str, Column],
        mask: Array | None = None,
        incomplete: Collection[str] = (),
    ) -> Batch:
        """Wrap simulated `columns` as a batch with this model's groups and series."""
        return Batch(
            columns,
            streams.count,
            self.structure.n,
            mask=mask,
            incomplete_columns=frozenset(incomplete),
            integer_columns=self.integer_columns,
            groups=self.structure.groups,
            series=self.structure.panel,
            seed=streams.seed,
            first_replicate=streams.first,
        )

    @cached_property
    def integer_columns(self) -> frozenset[str]:
        """The columns that a data frame stores as integers."""
        return frozenset(
            [
                *self.spec.groups,
                *(
                    name
                    for name, variable_type in self.variable_types.items()
                    if variable_type.is_integer
                ),
            ]
        )


def _is_bounded_draw(expr: Expr) -> bool:
    """Test whether `expr` is a draw that cannot overflow, so that its values need no check."""
    match expr:
        case Draw("normal", (Number(mean), Number(sd))):
            return abs(mean) + sd < 1e50
    return isinstance(expr, Draw) and expr.function == "bernoulli"


def _depends_on_other_rows(expr: Expr) -> bool:
    serial = any(not isinstance(draw.source, Distribution) for draw in find_draws(expr))
    return serial or any(not reference.is_same_row for reference in find_equation_references(expr))
