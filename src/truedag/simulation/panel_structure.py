"""The assignment of rows to groups and time series."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from truedag.errors import TruedagError
from truedag.language.grouping import Grouping
from truedag.language.values import Array, Column, Factor
from truedag.spec.groups import Group


class PanelStructure:
    """The groups and series of a data set of `n` rows; identical in every replicate.

    Attributes
    ----------
    groups : dict of Grouping
        The row assignment of each group.
    panel : Grouping or None
        The group whose clusters are separate time series.
    """

    def __init__(self, groups: Mapping[str, Group], n: int) -> None:
        self.n = n
        self.groups: dict[str, Grouping] = {}
        # Each crossed group advances once per cycle of the earlier ones, as the digits of a number.
        periods: dict[tuple[str, ...], int] = {}
        for name, group in groups.items():
            outer = self.groups[group.outer[0]] if group.outer else self._all_rows
            if group.crossed:
                assert group.count
                period = periods.get(group.outer, 1)
                periods[group.outer] = period * group.count
                self.groups[name] = _cycle_levels(name, group.count, outer, period)
            else:
                self.groups[name] = _partition_rows(name, group, outer)
        self.panel = next((self.groups[name] for name in groups if groups[name].series), None)

    @cached_property
    def _all_rows(self) -> Grouping:
        return Grouping(np.zeros(self.n, np.intp))

    @property
    def series(self) -> Grouping:
        """The time series: the panel's clusters, or else all rows as one series."""
        return self.panel or self._all_rows

    @cached_property
    def time(self) -> Array:
        """The 1-based time step of each row, with shape (1, rows)."""
        return self.series.steps[None] + 1.0

    @cached_property
    def columns(self) -> dict[str, Column]:
        """Each group as a factor column with the levels "1", "2", …."""
        return {
            name: Factor(grouping.codes[None], tuple(map(str, range(1, grouping.count + 1))))
            for name, grouping in self.groups.items()
        }

    @cached_property
    def series_shape(self) -> tuple[int, int]:
        """The number of series and the length of the longest."""
        return self.series.count, int(self.series.sizes.max())

    def to_series(self, values: Array) -> Array:
        """Reshape (..., rows) to (..., series, steps), padding a series with its last row."""
        series, (count, steps) = self.series, self.series_shape
        if series.balanced:
            return values.reshape(*values.shape[:-1], count, steps)
        rows = series.starts[:, None] + np.minimum(np.arange(steps), series.sizes[:, None] - 1)
        return values[..., rows]

    def to_rows(self, values: Array) -> Array:
        """Reshape (..., series, steps) to (..., rows); the inverse of `to_series`."""
        series = self.series
        if series.balanced:
            return np.ascontiguousarray(values).reshape(*values.shape[:-2], self.n)
        return np.ascontiguousarray(values[..., series.codes, series.steps])


def _cycle_levels(name: str, count: int, outer: Grouping, period: int) -> Grouping:
    """Assign `count` levels cyclically within each outer cluster, each for `period` rows."""
    if (min_rows := period * (count - 1) + 1) > outer.sizes.min():
        message = f"{outer.sizes.min()} rows cannot fill {count} levels of {name}"
        raise TruedagError(
            message, hint=f"It needs {min_rows:,} rows; raise n, or lower the count."
        )
    return Grouping(outer.codes * count + outer.steps // period % count)


def _partition_rows(name: str, group: Group, outer: Grouping) -> Grouping:
    """Partition each outer cluster's rows into consecutive clusters."""
    if group.count is None:
        ends = np.cumsum(group.sizes)
        cycles, remainder = np.divmod(outer.steps, ends[-1])
        index = cycles * len(ends) + np.searchsorted(ends, remainder, side="right")
    elif group.count > outer.sizes.min():
        message = f"{outer.sizes.min()} rows cannot fill {group.count} groups of {name}"
        raise TruedagError(message, hint="Raise n, or lower the group's count.")
    else:
        index = outer.steps * group.count // outer.broadcast_to_rows(outer.sizes)
    is_first = (outer.steps == 0) | (index != np.roll(index, 1))
    return Grouping(np.cumsum(is_first) - 1)
