"""What a power search varies: the rows, the number or size of clusters, or a param."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate

from truedag.errors import TruedagError, suggest_closest_name
from truedag.spec.model import Spec
from truedag.spec.overrides import override_params

_PARAM_RANGE = 1_000  # a param is searched within this factor of its value


@dataclass(frozen=True)
class SearchAxis:
    """A positive quantity with which power increases.

    Attributes
    ----------
    unit
        Its label in tables and plots.
    start, minimum, maximum
        The first value to simulate, and the range of the search.
    apply_value
        Returns the spec and the n at a value.
    round_up
        Returns the nearest usable value that is no smaller.
    exponent
        The power of the value in which the test statistic is about linear.
    sign
        -1 if the value is the magnitude of a negative param.
    """

    unit: str
    start: float
    minimum: float
    maximum: float
    apply_value: Callable[[float], tuple[Spec, int]]
    round_up: Callable[[float], float] = math.ceil
    exponent: float = 0.5
    sign: int = 1

    @property
    def is_param(self) -> bool:
        """Whether the axis changes the model rather than the size of the data."""
        return self.exponent == 1


def build_search_axis(spec: Spec, over: str | None, n: int, max_n: int) -> SearchAxis:
    """Build the axis that `over` names: None or "n", a group, "group.size", or a param.

    Raises
    ------
    TruedagError
        If `over` is none of these, or cannot be varied.
    """
    sizes = {f"{name}.size": name for name in spec.groups}
    if over is None or (over == "n" and "n" not in spec.params):
        return _build_row_axis(spec, n, max_n)
    if not isinstance(over, str) or over not in (*spec.groups, *sizes, *spec.params):
        hint = suggest_closest_name(over, ["n", *spec.groups, *sizes, *spec.params])
        if over == "effect":
            hint = "Write the exposure's coefficient as a param named effect, in [params]."
        raise TruedagError(
            f"over must be n, a group, a group's .size or a param, not {over!r}", hint=hint
        )
    if over in spec.groups or over in sizes:
        return _build_group_axis(spec, sizes.get(over, over), n, max_n, varies_size=over in sizes)
    return _build_param_axis(spec, over, n)


def check_variable_param(spec: Spec, name: str) -> None:
    """Raise TruedagError unless the param `name` is a number on which the model depends."""
    if isinstance(spec.params[name], list | tuple):
        hint = "Make a param of the item to vary, and write the list where it is used."
        raise TruedagError(f"cannot vary {name}: it is a list", hint=hint)
    if name in spec.unused_params:
        raise TruedagError(
            f"cannot vary {name}: no equation uses it",
            hint="Use it in an equation, or vary another param.",
        )


def _count_rows(sizes: tuple[int, ...], cluster_count: int) -> int:
    cycles, rest = divmod(cluster_count, len(sizes))
    return cycles * sum(sizes) + sum(sizes[:rest])


def _build_row_axis(spec: Spec, n: int, max_n: int) -> SearchAxis:
    sizes = next(
        (group.sizes for group in spec.groups.values() if group.sizes and not group.outer), (1,)
    )

    def round_up_to_cluster(value: float) -> float:
        cycles, rest = divmod(math.ceil(value), sum(sizes))
        return cycles * sum(sizes) + next(
            end for end in accumulate(sizes, initial=0) if end >= rest
        )

    horizon = spec.question.horizon if spec.question else 0
    minimum = round_up_to_cluster(
        max(2 + horizon, math.prod(group.count or 1 for group in spec.groups.values()))
    )
    return SearchAxis(
        "n", n, minimum, max(max_n, minimum), lambda value: (spec, int(value)), round_up_to_cluster
    )


def _build_group_axis(
    spec: Spec, name: str, n: int, max_n: int, *, varies_size: bool
) -> SearchAxis:
    group, groups = spec.groups[name], spec.groups
    if group.outer:
        outer = group.outer[-1]
        raise TruedagError(
            f"cannot search over {name}, which is nested in {outer}",
            hint=f'Search over "{outer}" or "{outer}.size".',
        )
    if varies_size and (len({*group.sizes}) > 1 or any(other.crossed for other in groups.values())):
        raise TruedagError(
            f"cannot search over {name}.size, as its sizes differ or groups are crossed",
            hint=f'Search over "{name}".',
        )
    sizes = group.sizes or (max(1, round(n / (group.count or 1))),)
    count = group.count or max(2, round(n * len(sizes) / sum(sizes)))

    def apply_size(size: float) -> tuple[Spec, int]:
        resized = replace(group, sizes=(int(size),), count=None)
        return replace(spec, groups={**groups, name: resized}), count * int(size)

    def apply_count(value: float) -> tuple[Spec, int]:
        changed = {name: replace(group, count=int(value))} if group.count else {}
        for other_name, other in groups.items() if group.crossed else ():
            if other.sizes and not any(
                size % count for size in other.sizes
            ):  # each still meets every level
                changed[other_name] = replace(
                    other, sizes=tuple(size // count * int(value) for size in other.sizes)
                )
        return replace(spec, groups={**groups, **changed}), _count_rows(sizes, int(value))

    if varies_size:
        minimum = math.prod(other.count or 1 for other in groups.values() if name in other.outer)
        return SearchAxis(
            f"rows per {name}", sizes[0], minimum, max(minimum, max_n // count), apply_size
        )
    maximum = max(2, max_n * len(sizes) // sum(sizes))
    return SearchAxis(f"{name} count", count, 2, maximum, apply_count)


def _build_param_axis(spec: Spec, name: str, n: int) -> SearchAxis:
    check_variable_param(spec, name)
    for group, table in spec.document.get("groups", {}).items():
        if name in (table.get("size"), table.get("count")):
            target = f"{group}.size" if table.get("size") == name else group
            raise TruedagError(
                f"the param {name} sizes the group {group}", hint=f'Search over "{target}".'
            )
    value = spec.params[name]
    assert not isinstance(value, list)
    sign, start = -1 if value < 0 else 1, abs(value) or 0.5

    def round_up_to_three_digits(magnitude: float) -> float:
        digits = 2 - math.floor(math.log10(magnitude))
        scale = math.pow(10, digits)
        return round(math.ceil(magnitude * scale - 1e-9) / scale, digits)

    def apply_param(magnitude: float) -> tuple[Spec, int]:
        return replace(override_params(spec, {name: sign * magnitude}), recover={}), n

    minimum, maximum = map(round_up_to_three_digits, (start / _PARAM_RANGE, start * _PARAM_RANGE))
    return SearchAxis(name, start, minimum, maximum, apply_param, round_up_to_three_digits, 1, sign)
