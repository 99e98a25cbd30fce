"""Groups: partitions of the rows into nested or crossed clusters."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from truedag.errors import suggest_closest_name
from truedag.spec.limits import MAX_ROWS
from truedag.spec.schema import GroupTable
from truedag.spec.source_map import SourceMap


@dataclass(frozen=True)
class Group:
    """A partition of the rows into clusters.

    Attributes
    ----------
    sizes : tuple of int
        Cluster sizes, repeated cyclically; empty if `count` is given.
    count : int or None
        The number of clusters in each outer cluster.
    outer : tuple of str
        The enclosing groups, innermost first.
    series : bool
        Whether each cluster is a separate time series.
    crossed : bool
        Whether the levels cycle through the rows, instead of forming consecutive runs.
    """

    sizes: tuple[int, ...] = ()
    count: int | None = None
    outer: tuple[str, ...] = ()
    series: bool = False
    crossed: bool = False


def build_groups(
    tables: Mapping[str, GroupTable], params: Mapping[str, Any], source_map: SourceMap
) -> dict[str, Group]:
    """Resolve the sizes and nesting of ``[groups]``; the result lists outer groups first."""

    def resolve_integers(name: str, key: str, value: int | str | list[int]) -> tuple[int, ...]:
        path = ("groups", name, key)
        if isinstance(value, str) and value not in params:
            raise source_map.build_error(
                path, f"{value} is not a param", suggest_closest_name(value, params), at=value
            )
        resolved = params[value] if isinstance(value, str) else value
        numbers: list[Any] = (
            resolved if isinstance(resolved, list) and key == "size" else [resolved]
        )
        if not numbers or any(
            isinstance(x, list) or x % 1 or not 1 <= x <= MAX_ROWS for x in numbers
        ):
            raise source_map.build_error(
                path, f"{key} must be an integer of 1 or more, not {resolved}"
            )
        return tuple(map(int, numbers))

    groups = {}
    for name, table in tables.items():
        path = ("groups", name)
        if (table.size is None) == (table.count is None):
            hint = "The other follows from n."
            raise source_map.build_error(path, "a group needs size or count, and not both", hint)
        if table.crossed and (table.count is None or table.series):
            message = "a crossed group needs count, and cannot be a series"
            raise source_map.build_error(path, message, "Write { count = 20, crossed = true }.")
        outer: list[str] = []
        within = table.within
        while within is not None:
            if within not in tables or within in (name, *outer):
                others = [other for other in tables if other != name]
                message = f"{name} cannot be nested in {within}"
                raise source_map.build_error(
                    (*path, "within"), message, suggest_closest_name(within, others), at=within
                )
            if tables[within].crossed:
                message = f"{name} cannot be nested in the crossed group {within}"
                hint = f"Draw the values of {name} as nodes with per = {within}."
                raise source_map.build_error((*path, "within"), message, hint, at=within)
            outer.append(within)
            within = tables[within].within
        groups[name] = Group(
            resolve_integers(name, "size", table.size) if table.size is not None else (),
            resolve_integers(name, "count", table.count)[0] if table.count is not None else None,
            tuple(outer),
            table.series,
            table.crossed,
        )
    if len(series := [name for name, group in groups.items() if group.series]) > 1:
        message = f"{series[0]} is already the series"
        raise source_map.build_error(
            ("groups", series[1], "series"), message, "Keep one of the two."
        )
    return dict(sorted(groups.items(), key=lambda item: len(item[1].outer)))


def list_enclosing_groups(group: str | None, groups: Mapping[str, Group]) -> tuple[str, ...]:
    """List `group` and the groups in which it is nested; empty if `group` is None."""
    return (group, *groups[group].outer) if group else ()
