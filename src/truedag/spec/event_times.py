"""Validation of event-time, onset and terminal nodes, and the columns derived from them."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from truedag.distributions.hazards import HazardDistribution
from truedag.errors import TruedagError
from truedag.language.syntax import Expr, collect_names
from truedag.spec.equations import Draw
from truedag.spec.groups import Group
from truedag.spec.nodes import EventTime, Node
from truedag.spec.source_map import SourceMap
from truedag.spec.variable_types import BINARY, VariableType


def get_hazard_distribution(equation: Expr) -> HazardDistribution | None:
    """Return the distribution of an equation that is one draw with a known hazard, or None."""
    source = equation.source if isinstance(equation, Draw) else None
    return source if isinstance(source, HazardDistribution) else None


def mark_event_times(nodes: Mapping[str, Node]) -> dict[str, Node]:
    """Mark the nodes that are event times without an explicit key, and hide competing times.

    A competing event's time is observed only through the event that it pre-empts, so it is latent.
    A censoring or entry time is an ordinary node.
    """
    events = [node.event_time for node in nodes.values() if node.event_time]
    competing = {event.competing for event in events}
    onset_targets = {node.onset for node in nodes.values()}
    auxiliary = {name for event in events for expr in event.times for name in collect_names(expr)}
    marked = dict(nodes)
    for name, node in nodes.items():
        if node.event_time or node.onset:
            continue
        source = get_hazard_distribution(node.equation)
        is_event = source and source.is_event_time and not node.per and name not in auxiliary
        if name in competing:
            marked[name] = replace(node, latent=True)
        elif is_event or name in onset_targets:
            marked[name] = replace(node, event_time=EventTime())
    return marked


def list_derived_columns(nodes: Iterable[Node]) -> dict[str, str]:
    """Map each column that a data set holds beside a node's own to that node's name."""
    columns = {}
    for node in nodes:
        if node.event_time:
            columns[f"{node.name}_event"] = node.name
            if node.event_time.entry:
                columns[f"{node.name}_entry"] = node.name
        elif node.onset:
            columns[f"{node.name}_time"] = node.name
    return columns


def infer_derived_types(nodes: Mapping[str, Node]) -> dict[str, VariableType]:
    """Return the type of each derived column."""
    types = dict.fromkeys(list_derived_columns(nodes.values()), VariableType(0))
    for name, node in nodes.items():
        if node.event_time:
            types[f"{name}_event"] = replace(BINARY, high=2 if node.event_time.competing else 1)
    return types


def check_event_nodes(
    nodes: Mapping[str, Node],
    groups: Mapping[str, Group],
    variable_types: Mapping[str, VariableType],
    select: Expr | None,
    source_map: SourceMap,
) -> None:
    """Raise if the keys `censor`, `competing`, `entry`, `onset` or `terminal` are inconsistent."""

    def build_error(name: str, message: str, hint: str) -> TruedagError:
        return source_map.build_error(("nodes", name), message, hint)

    for column, name in list_derived_columns(nodes.values()).items():
        if column in nodes or column in groups:
            message = f"{name} adds the column {column} to the data, but that name is taken"
            raise build_error(name, message, f"Rename {column}.")
    for name, node in nodes.items():
        if sum(map(bool, (node.event_time, node.onset, node.terminal, node.per))) > 1:
            message = "an event time, onset, terminal and per exclude each other"
            raise build_error(name, message, "Keep one of them on this node.")
        if node.terminal and not any(group.series for group in groups.values()):
            hint = "Add a group such as person = { size = 10, series = true }."
            raise build_error(name, "a terminal node needs a group with series = true", hint)
        if node.terminal and not (variable_types[name].is_binary or node.function):
            raise build_error(name, "a terminal node must be 0 or 1", "Draw it with bernoulli().")
        competing = node.event_time and node.event_time.competing
        if competing and nodes[competing].onset:
            message = f"{competing} is an onset, so it cannot be a competing event"
            raise build_error(name, message, "Name an event time.")
        if node.onset:
            _check_onset(node, nodes, select, source_map)


def _check_onset(
    node: Node, nodes: Mapping[str, Node], select: Expr | None, source_map: SourceMap
) -> None:
    event, path = nodes[str(node.onset)], ("nodes", node.name, "onset")
    if sum(other.onset == event.name for other in nodes.values()) > 1:
        message = f"only one node can have its onset during the follow-up of {event.name}"
        raise source_map.build_error(path, message, "Remove onset from the others.")
    if not get_hazard_distribution(event.equation):
        message = f"{event.name} must be one draw with a hazard for {node.name} to change it"
        raise source_map.build_error(path, message, "Write it as weibull_ph(rate, shape).")
    expressions = [other.equation for other in nodes.values() if other is not event]
    expressions += [expr for other in nodes.values() for expr in other.conditions]
    for expr in filter(None, [*expressions, select]):
        if node.name in collect_names(expr):
            message = f"{node.name} varies during follow-up, so only {event.name} can depend on it"
            raise TruedagError(message, expr.span, f"Move this term into {event.name}'s rate.")
    if any(item.name == node.name and not item.is_same_row for item in event.references):
        message = f"{node.name} varies during follow-up, so it has no lag or group mean"
        raise TruedagError(message, event.equation.span, f"Use {node.name} itself.")
