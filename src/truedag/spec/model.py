"""The validated, immutable spec and the structure derived from its equations."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from truedag.distributions.base import Process
from truedag.errors import TruedagError, format_list
from truedag.estimand.definition import Contrast, Estimand
from truedag.graph.dag import Dag
from truedag.language.syntax import NAME, Expr, Name
from truedag.spec.algebra import compute_slopes
from truedag.spec.candidates import Candidate
from truedag.spec.direct_effects import find_direct_nodes
from truedag.spec.equations import find_draws, find_equation_references
from truedag.spec.event_times import list_derived_columns
from truedag.spec.groups import Group
from truedag.spec.nodes import Node
from truedag.spec.question import Question
from truedag.spec.source_map import SourceMap
from truedag.spec.variable_types import VariableType

_VARIABLE = re.compile(rf"`([^`]*)`|(?<![\w.])((?>{NAME.pattern}))(?!\s*\()")


@dataclass(frozen=True, eq=False)
class Spec:
    """A validated structural causal model with its question and candidates.

    Attributes
    ----------
    document : mapping
        The input, with the keys of the TOML format.
    groups : mapping
        Groups by name, outer groups first.
    nodes, natural_nodes : mapping
        Nodes in source order, after and before the interventions of ``[do]``.
    variable_types : mapping
        The type of every variable, in topological order. The type of a Python function's node is a
        placeholder, which the sampler replaces.
    source_graph : Dag or None
        The graph for which the equations were generated, if they were.
    is_solved : bool
        Whether `params` holds the solutions of `solved_params`, instead of initial guesses.
    """

    document: Mapping[str, Any]
    source_map: SourceMap
    title: str
    description: str
    n: int
    replicates: int
    seed: int | None
    params: Mapping[str, float | list[float]]
    groups: Mapping[str, Group]
    nodes: Mapping[str, Node]
    natural_nodes: Mapping[str, Node]
    variable_types: Mapping[str, VariableType]
    select: Expr | None
    question: Question | None
    candidates: Mapping[str, Candidate]
    propose: bool
    recover: Mapping[str, float]
    source_graph: Dag | None = None
    is_solved: bool = False

    @cached_property
    def solved_params(self) -> dict[str, str]:
        """The target of each param that has a `solve` key."""
        params = self.document.get("params", {})
        return {name: entry["solve"] for name, entry in params.items() if isinstance(entry, dict)}

    @cached_property
    def unused_params(self) -> tuple[str, ...]:
        """The params that no equation, key or Python function mentions."""
        names = {name for node in self.natural_nodes.values() for name in node.arguments}
        stack = [item for key, item in self.document.items() if key not in ("title", "description")]
        while stack:
            item = stack.pop()
            if isinstance(item, dict):
                stack += [
                    entry for key, entry in item.items() if key != "label" or "equation" not in item
                ]
            elif isinstance(item, list):
                stack += item
            elif isinstance(item, str):
                names |= {item, *(quoted or plain for quoted, plain in _VARIABLE.findall(item))}
        return tuple(name for name in self.params if name not in names)

    @cached_property
    def derived_columns(self) -> dict[str, str]:
        """The node of each derived column, such as ``{"death_event": "death"}``."""
        return list_derived_columns(self.nodes.values())

    @cached_property
    def drops_rows(self) -> bool:
        """Whether selection, delayed entry or a terminal event keeps rows out of the data."""
        return self.select is not None or any(
            node.terminal or (node.event_time and node.event_time.entry)
            for node in self.nodes.values()
        )

    @cached_property
    def direct_nodes(self) -> frozenset[str]:
        """The nodes through which the question's direct effect passes; see `find_direct_nodes`."""
        question = self.question
        if question is None:
            return frozenset()
        return find_direct_nodes(self.nodes, question.exposures, question.outcome)

    @cached_property
    def observed(self) -> tuple[str, ...]:
        """The names of the nodes that are not latent."""
        return tuple(name for name, node in self.nodes.items() if not node.latent)

    @cached_property
    def uses_time(self) -> bool:
        """Whether an equation mentions the built-in `time`."""
        conditions = (
            self.select,
            *(expr for node in self.nodes.values() for expr in node.conditions),
        )
        references = [
            reference for expr in conditions if expr for reference in find_equation_references(expr)
        ]
        references += [reference for node in self.nodes.values() for reference in node.references]
        return "time" not in {*self.nodes, *self.groups} and any(
            reference.name == "time" for reference in references
        )

    @cached_property
    def is_temporal(self) -> bool:
        """Whether the row order matters: the spec has lags, processes, series or `time`."""
        serial = any(
            any(reference.lag for reference in node.references)
            or any(isinstance(draw.source, Process) for draw in find_draws(node.equation))
            for node in self.nodes.values()
        )
        return serial or self.uses_time or any(group.series for group in self.groups.values())

    @cached_property
    def columns(self) -> tuple[str, ...]:
        """The column names of a data set: groups, time, observed nodes and derived columns."""
        return self.list_columns(self.observed)

    def list_columns(self, names: Iterable[str]) -> tuple[str, ...]:
        """List the groups, time, and each of the nodes `names` with its derived columns."""
        timed = self.is_temporal and "time" not in {*self.nodes, *self.groups}
        columns = [*self.groups, *(["time"] if timed else [])]
        for name in names:
            columns += [name, *list_derived_columns([self.nodes[name]])]
        return tuple(columns)

    @cached_property
    def dag(self) -> Dag:
        """The graph of same-row dependencies. Edges through a lag are in `lagged_edges`."""
        if self.source_graph:
            return self.source_graph
        edges = dict.fromkeys(
            (reference.name, name)
            for name, node in self.nodes.items()
            for reference in node.references
            if not reference.lag and reference.name != name
        )
        built_in = dict.fromkeys(
            reference.name
            for node in self.nodes.values()
            for reference in node.references
            if reference.name not in self.nodes
        )
        nodes, question = self.nodes.values(), self.question
        return Dag(
            [*self.nodes, *built_in],
            edges,
            latent=[node.name for node in nodes if node.latent],
            exposure=question.exposures if question else (),
            outcome=[question.outcome] if question else (),
            selected=[self.select.name] if isinstance(self.select, Name) else (),
            pos={node.name: node.pos for node in nodes if node.pos},
            labels={node.name: node.label for node in nodes if node.label},
            beta={
                (reference.name, node.name): slope
                for node in nodes
                for reference, slope in compute_slopes(node.equation).items()
                if reference.is_same_row and not node.onset
            },
        )

    @cached_property
    def lagged_edges(self) -> tuple[tuple[str, str, int], ...]:
        """The (parent, child, lag) triple of each lagged reference."""
        nodes = self.nodes.values()
        return tuple(
            (reference.name, node.name, reference.lag)
            for node in nodes
            for reference in node.references
            if reference.lag
        )

    @cached_property
    def functions(self) -> Mapping[str, Callable[..., Any]]:
        """The user's Python functions and learners, keyed by location, such as "node y"."""
        nodes = {f"node {name}": node.function for name, node in self.natural_nodes.items()}
        candidates = {
            f"candidate {name}": entry.python_object for name, entry in self.candidates.items()
        }
        return {
            location: function
            for location, function in (nodes | candidates).items()
            if function is not None
        }

    def build_missing_question_error(self) -> TruedagError:
        """Build the error for a spec without a question, naming any marked outcomes."""
        graph = self.source_graph
        if graph and len(graph.outcome) > 1:
            outcomes = format_list(graph.sort_nodes(graph.outcome))
            message = f"the graph marks several outcomes: {outcomes}"
            return TruedagError(message, hint="Choose one with --outcome, or outcome= in Python.")
        hint = "Add a [question] with an exposure and an outcome."
        if graph:
            hint = "Mark an exposure and an outcome, or give --exposure and --outcome."
        return TruedagError("the spec asks no question", hint=hint)

    def build_estimand(
        self, contrasts: Mapping[str, Contrast], scale: str, get_equation: Callable[[Node], Expr]
    ) -> Estimand:
        """Build the question's estimand.

        Parameters
        ----------
        contrasts : mapping
            The low and high value of each exposure.
        scale : str
            The scale on which the two means are compared.
        get_equation : callable
            Returns the evaluable equation of a node that is a transform of the exposures.
        """
        question = self.question
        assert question
        per, *others = {self.nodes[name].per for name in question.exposures}
        if others or (question.horizon and per):
            message = "exposures drawn per group cannot have a horizon, or be mixed with others"
            raise self.source_map.build_error(
                ("question", "exposure"), message, "Ask about one at a time."
            )
        transforms = self._find_transforms(
            question.exposures, {question.outcome, *question.mediators}
        )
        return Estimand(
            contrasts,
            question.outcome,
            scale,
            question.effect,
            question.horizon,
            {name: get_equation(self.nodes[name]) for name in transforms},
            per,
            frozenset(name for name, group in self.groups.items() if per in group.outer),
            population=question.population,
            mediators=question.mediators,
            mediator_value=question.resolve_mediator_value(self.variable_types),
            conditional=question.conditional,
            summary=question.summary,
            time_horizon=question.time_horizon,
        )

    def _find_transforms(
        self, exposures: Iterable[str], excluded: Collection[str]
    ) -> tuple[str, ...]:
        """List the nodes that are deterministic functions of the exposures, parents first."""
        members = dict.fromkeys(exposures)
        exposure_count = len(members)
        for name in self.variable_types:
            node = self.nodes.get(name)
            if (
                node is None
                or node.is_random
                or node.measures
                or node.onset
                or node.event_time
                or name in excluded
            ):
                continue
            if node.references and all(
                reference.is_same_row and reference.name in members for reference in node.references
            ):
                members[name] = None
        return tuple(members)[exposure_count:]
