"""Construction and validation of nodes and groups, and their topological order."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from typing import Any

from truedag.distributions.base import Process
from truedag.distributions.hazards import NEVER
from truedag.errors import Source, Span, TruedagError, suggest_closest_name
from truedag.estimation.formula.references import VariableReference
from truedag.language.parser import parse_expression
from truedag.language.syntax import (
    Call,
    Expr,
    Name,
    Number,
    String,
    quote_name,
    substitute_names,
    walk_tree,
)
from truedag.spec.equations import (
    Namespace,
    build_literal,
    find_draws,
    find_equation_references,
    find_strata,
)
from truedag.spec.groups import Group, list_enclosing_groups
from truedag.spec.schema import NodeTable
from truedag.spec.source_map import SourceMap
from truedag.spec.variable_types import BINARY, TIME, VariableType, infer_node_type

PYTHON_CALL_NAME = "a Python function"  # no equation can spell a call of this name


@dataclass(frozen=True)
class EventTime:
    """How an event time is observed.

    Attributes
    ----------
    censor, entry : Expr or None
        The times at which follow-up ends and starts.
    competing : str or None
        The node whose event pre-empts this one.
    """

    censor: Expr | None = None
    competing: str | None = None
    entry: Expr | None = None

    @property
    def times(self) -> tuple[Expr, ...]:
        """Those of `censor` and `entry` that are set."""
        return tuple(filter(None, (self.censor, self.entry)))


@dataclass(frozen=True, eq=False)
class Node:
    """A variable with its resolved equation and the keys of its ``[nodes]`` table.

    Attributes
    ----------
    equation : Expr
        For a Python function, a placeholder call whose arguments are the parents.
    function : callable or None
        The Python function that replaces the equation.
    arguments : tuple of str
        The keyword arguments that `function` receives.
    per : str or None
        The group for which one value is drawn.
    event_time : EventTime or None
        Set for an event time. Its children see the uncensored time.
    onset : str or None
        The event-time node in whose equation this node is 0 before the time given by `equation`,
        and 1 after it.
    terminal : bool
        Whether the rows after this node's first 1 in a series are unobserved.
    """

    name: str
    equation: Expr
    function: Callable[..., Any] | None = None
    arguments: tuple[str, ...] = ()
    latent: bool = False
    label: str | None = None
    pos: tuple[float, float] | None = None
    measures: str | None = None
    missing: Expr | None = None
    per: str | None = None
    event_time: EventTime | None = None
    onset: str | None = None
    terminal: bool = False

    @property
    def conditions(self) -> tuple[Expr, ...]:
        """The expressions that determine what is observed: `missing`, `censor` and `entry`."""
        times = self.event_time.times if self.event_time else ()
        return (self.missing, *times) if self.missing else times

    @cached_property
    def parents(self) -> tuple[str, ...]:
        """The names of the variables in the equation, at any lag."""
        return tuple(dict.fromkeys(reference.name for reference in self.references))

    @cached_property
    def strata(self) -> tuple[str, ...]:
        """The variables within which the node is randomized. They are not its parents."""
        return find_strata(self.equation)

    @cached_property
    def references(self) -> tuple[VariableReference, ...]:
        """The distinct variable references in the equation."""
        return find_equation_references(self.equation)

    @cached_property
    def is_random(self) -> bool:
        """Whether the node has its own noise term."""
        return "rng" in self.arguments or any(find_draws(self.equation))


def build_node(name: str, table: NodeTable, namespace: Namespace, source_map: SourceMap) -> Node:
    """Parse and resolve one entry of ``[nodes]``."""
    path, node_names = ("nodes", name), namespace.nodes
    references = (
        ("measures", table.measures, namespace.variables),
        ("per", table.per, namespace.groups),
        ("competing", table.competing, node_names),
        ("onset", table.onset, node_names),
    )
    for key, value, known in references:
        if value is not None and (value not in known or value == name):
            message = f"{value} is not {'a group' if key == 'per' else 'another node'}"
            hint = suggest_closest_name(value, {*known} - {name}) or "Declare it first."
            raise source_map.build_error((*path, key), message, hint, at=value)

    def resolve_key(key: str) -> Expr | None:
        if (value := getattr(table, key)) is None:
            return None
        expr = parse_expression(str(value), source_map.format_location(*path, key))
        return namespace.resolve_expression(expr, f"{key}/{name!r}")

    event_time = EventTime(resolve_key("censor"), table.competing, resolve_key("entry"))
    node = Node(
        name,
        Number(0),
        latent=table.latent,
        label=table.label,
        pos=(table.pos[0], table.pos[1]) if table.pos else None,
        measures=table.measures,
        missing=resolve_key("missing"),
        per=table.per,
        event_time=event_time if event_time.times or table.competing else None,
        onset=table.onset,
        terminal=table.terminal,
    )
    if callable(table.equation):
        return _attach_function(node, table.equation, namespace, source_map)
    text = table.equation if isinstance(table.equation, str) else repr(table.equation)
    if head := re.match(rf"\s*(?:{re.escape(quote_name(name))}\s*(?:<-|=(?!=)|~)|~)", text):
        span = Span(Source(text, source_map.format_location(*path)), 0, head.end())
        raise TruedagError(
            "an equation has no left-hand side",
            span,
            hint="Write the right-hand side alone: the key is the node's name.",
        )
    equation = parse_expression(text, source_map.format_location(*path, "equation"))
    return replace(node, equation=namespace.resolve_expression(equation, repr(name)))


def _attach_function(
    node: Node, function: Callable[..., Any], namespace: Namespace, source_map: SourceMap
) -> Node:
    path, known = ("nodes", node.name), [*namespace.variables, *namespace.params, "rng", "size"]
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        raise source_map.build_error(
            path,
            "the function's argument names cannot be read",
            hint="Wrap it: lambda x: function(x).",
        ) from None
    arguments = []
    for parameter in parameters:
        by_name = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        if by_name and parameter.name in known:
            arguments.append(parameter.name)
        elif not by_name or parameter.default is parameter.empty:
            message = f"the argument {parameter} is not the name of a node, a param, rng or size"
            raise source_map.build_error(path, message, suggest_closest_name(parameter.name, known))
    parents = tuple(Name(name) for name in arguments if name in namespace.variables)
    call = Call(PYTHON_CALL_NAME, parents)
    return replace(node, equation=call, function=function, arguments=tuple(arguments))


def apply_intervention(
    node: Node, value: float | str, variable_type: VariableType, namespace: Namespace, location: str
) -> Node:
    """Replace a node's equation with a number, a level or another equation.

    In an equation, the node's own name refers to its natural value.
    """
    if variable_type.levels and value not in variable_type.levels:
        hint = suggest_closest_name(str(value), variable_type.levels)
        raise TruedagError(f"{location}: {node.name} has no level {value}", hint=hint)
    if node.onset:
        if value not in (0, 1):
            message = f"{location}: {node.name} is an onset, so it can be set to 0 or 1"
            raise TruedagError(message, hint="0 is never, and 1 is from time 0.")
        value = 0.0 if value else NEVER
    if variable_type.levels or not isinstance(value, str):
        return replace(node, equation=build_literal(value), function=None, arguments=())
    equation = namespace.resolve_expression(parse_expression(value, location), f"do/{node.name!r}")
    if node.name in (
        reference.name
        for reference in find_equation_references(equation)
        if reference.lag or reference.group or node.function
    ):
        raise TruedagError(
            f"{node.name} cannot be set from itself like this",
            equation.span,
            hint="Set it to a value that does not depend on its own.",
        )
    equation = substitute_names(equation, {node.name: node.equation})
    return replace(node, equation=equation, function=None, arguments=())


def check_group_level(node: Node, nodes: Mapping[str, Node], groups: Mapping[str, Group]) -> None:
    """Raise if a node with ``per`` depends on a value that varies within that group."""
    if node.per is None:
        return
    constant_in = list_enclosing_groups(node.per, groups)
    for reference in node.references:
        level = reference.group or (
            nodes[reference.name].per if reference.name in nodes else reference.name
        )
        if reference.lag or level not in constant_in:
            raise TruedagError(
                f"{node.name} is drawn once per {node.per}, but {reference.name} varies within one",
                _find_name_expression(node, reference.name).span,
                f"Use group_mean({quote_name(reference.name)}, {quote_name(node.per)}), "
                "or give it the same per.",
            )
    for name in node.strata:
        if (nodes[name].per if name in nodes else name) not in constant_in:
            message = (
                f"{node.name} is drawn once per {node.per}, but its block {name} varies in one"
            )
            raise TruedagError(message, node.equation.span, f"Give {name} the same per.")
    for draw in find_draws(node.equation):
        if isinstance(draw.source, Process):
            message = f"{draw.function} is a time series, so it cannot be drawn per {node.per}"
            raise TruedagError(message, draw.span, "Remove per, or draw from a distribution.")


def _find_name_expression(node: Node, name: str) -> Expr:
    mentions = (expr for expr in walk_tree(node.equation) if getattr(expr, "name", None) == name)
    return next(mentions, node.equation)


def find_ancestors(
    nodes: Mapping[str, Node], names: Iterable[str], *, lagged: bool = True, strata: bool = False
) -> set[str]:
    """Find `names` and their ancestors; optionally through lags and randomization blocks."""
    ancestors = set(names)
    stack = list(ancestors)
    while stack:
        if node := nodes.get(stack.pop()):
            parents = {item.name for item in node.references if lagged or not item.lag}
            unvisited = parents.union(node.strata if strata else ()) - ancestors
            ancestors |= unvisited
            stack += unvisited
    return ancestors


def sort_topologically(nodes: Mapping[str, Node]) -> list[str]:
    """Order the nodes by their same-row dependencies. A cycle is an error that lists its nodes."""
    parents = {
        name: [
            reference.name
            for reference in node.references
            if not reference.lag and reference.name in nodes
        ]
        + [stratum for stratum in node.strata if stratum in nodes]
        for name, node in nodes.items()
    }
    try:
        return list(TopologicalSorter(parents).static_order())
    except CycleError as error:
        cycle = error.args[1]
    parent, child = cycle[-2:]
    hint = f"Remove an edge or, for feedback over time, write lag({quote_name(parent)})."
    message = f"the graph has a cycle: {' -> '.join(cycle)}"
    if parent == child:
        message = f"{child} depends on itself: {child} -> {child}"
        hint = f"For its value in the row before, write lag({quote_name(child)})."
    raise TruedagError(message, _find_name_expression(nodes[child], parent).span, hint)


def infer_variable_types(
    nodes: Mapping[str, Node], fixed_types: Mapping[str, VariableType]
) -> dict[str, VariableType]:
    """Infer every variable's type in topological order, except those in `fixed_types`."""
    order = sort_topologically(nodes)
    variable_types = {
        name: variable_type
        for name, variable_type in {"time": TIME, **fixed_types}.items()
        if name not in nodes
    }
    # A second pass resolves lagged references to nodes that are later in the order.
    for _ in range(
        1 + any(reference.lag for node in nodes.values() for reference in node.references)
    ):
        for name in order:
            variable_types[name] = fixed_types.get(name) or infer_observed_type(
                nodes[name], variable_types
            )
    return variable_types


def infer_observed_type(node: Node, known_types: Mapping[str, VariableType]) -> VariableType:
    """Infer the type of a node's column, which for an onset is the indicator of ever starting."""
    if node.event_time:
        return VariableType(0, source_family="gamma", is_event_time=True)
    return BINARY if node.onset else infer_node_type(node.equation, known_types)


def find_fixed_factor_types(
    nodes: Mapping[str, Node], natural_types: Mapping[str, VariableType]
) -> dict[str, VariableType]:
    """Return the natural type of each factor that an intervention sets to a single level."""
    return {
        name: natural_types[name]
        for name, node in nodes.items()
        if isinstance(node.equation, String) and natural_types[name].levels
    }
