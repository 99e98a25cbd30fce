"""The targets of solved params, such as ``mean(y) == 0.1``."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from truedag.errors import TruedagError, format_list
from truedag.language.parser import parse_expression
from truedag.language.syntax import Call, Expr, Infix, Name, Number
from truedag.spec.equations import Namespace
from truedag.spec.event_times import list_derived_columns
from truedag.spec.nodes import Node
from truedag.spec.source_map import SourceMap

_USAGE = {
    "mean": "mean(y)",
    "sd": "sd(y)",
    "var": "var(y)",
    "cor": "cor(x, y)",
    "r2": "r2(y)",
    "icc": "icc(y, group)",
}


@dataclass(frozen=True)
class Target:
    """A population statistic and the value that it must have.

    Attributes
    ----------
    call : Call
        The statistic as written, for error messages.
    operands : tuple of Expr
        The resolved expressions of which the statistic is computed.
    group : str or None
        The group of an intraclass correlation.
    value : float
    """

    call: Call
    operands: tuple[Expr, ...]
    group: str | None
    value: float


def parse_target(
    param: str, text: str, namespace: Namespace, nodes: Mapping[str, Node], source_map: SourceMap
) -> Target:
    """Parse the `solve` key of `param`, whose form is ``statistic(…) == value``."""
    expr = parse_expression(text, source_map.format_location("params", param))
    match expr:
        case Infix((Call(statistic, arguments, ()) as call, value), ("==",)) if statistic in _USAGE:
            target = Namespace(namespace.params).resolve_expression(value)
        case _:
            hint = f'Write, say, "mean(y) == 0.1", with {format_list(_USAGE.values(), "or")}.'
            raise TruedagError("a target must be a statistic == a value", expr.span, hint)
    group: str | None = None
    if statistic == "icc":
        match arguments[1:] or [*map(Name, namespace.groups)]:
            case [Name() as operand] if operand.name in namespace.groups:
                group, arguments = operand.name, arguments[:1]
            case _:
                hint = "Write icc(y, group), with a group from [groups]."
                raise TruedagError("icc needs exactly one group", call.span, hint)
    is_node = all(
        isinstance(item, Name) and item.name not in namespace.params for item in arguments
    )
    if len(arguments) != 1 + (statistic == "cor") or (statistic == "r2" and not is_node):
        message = f"{statistic} has the wrong arguments"
        raise TruedagError(message, call.span, f"Write {_USAGE[statistic]}.")
    if not isinstance(target, Number):
        raise TruedagError("the target must be a number", value.span, "Use numbers and params.")
    variables = {*namespace.variables, *list_derived_columns(nodes.values())}
    operands = map(replace(namespace, variables=variables).resolve_expression, arguments)
    return Target(call, tuple(operands), group, target.value)
