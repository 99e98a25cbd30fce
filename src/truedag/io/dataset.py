"""A real table as a batch of one replicate, sorted by time if lags require it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from truedag.errors import TruedagError
from truedag.estimation.batch import Batch
from truedag.io.column_parsing import parse_columns, to_factor
from truedag.io.options import ReadOptions
from truedag.io.readers import read_table
from truedag.io.table import ColumnSelection, RawTable
from truedag.language.grouping import Grouping
from truedag.language.values import Array, Column, Factor, is_missing, set_missing
from truedag.spec.variable_types import VariableType, infer_column_type

_STEP_TOLERANCE = 0.12  # months differ in length by this much
_MAX_GAPS_PER_ROW = 10  # steps with no row, for each row


@dataclass(frozen=True, eq=False)
class Dataset:
    """A parsed table.

    Attributes
    ----------
    batch
        The columns, each of shape (1, rows). A gap in a series is a masked row.
    index
        The source's label for each of its rows.
    source_rows
        The source's row index for each row of `batch`; -1 for a gap in a series.
    file
        The path; empty for a table in memory.
    notes
        Messages about how the table was read.
    unordered
        The factors whose levels are only in alphabetical order.
    """

    batch: Batch
    index: pd.Index[Any]
    source_rows: Array
    file: str = ""
    notes: tuple[str, ...] = ()
    unordered: frozenset[str] = frozenset()

    @property
    def rows(self) -> int:
        """The number of rows in the source."""
        return len(self.index)

    def with_columns(self, columns: Mapping[str, Column], *notes: str) -> Dataset:
        """Return a copy with `columns` added or replaced, and `notes` appended."""
        gaps = {name for name, column in columns.items() if self.count_missing(column)}
        batch = replace(
            self.batch,
            columns={**self.batch.columns, **columns},
            incomplete_columns=self.batch.incomplete_columns.difference(columns) | gaps,
            cache={},
        )
        return replace(self, batch=batch, notes=(*self.notes, *notes))

    def exclude_rows(self, is_excluded: Array, reason: str) -> Dataset:
        """Mask the rows in `is_excluded`, of shape (1, rows), with a note that gives `reason`."""
        is_excluded = is_excluded & (True if self.batch.mask is None else self.batch.mask)
        if not is_excluded.any():
            return self
        mask = ~is_excluded if self.batch.mask is None else self.batch.mask & ~is_excluded
        note = f"{is_excluded.sum():,} rows are left out {reason}."
        return replace(self, batch=replace(self.batch, mask=mask), notes=(*self.notes, note))

    def reject_rows(self, is_invalid: Array, name: str, message: str, hint: str) -> None:
        """Raise an error at the first source row in `is_invalid`, of shape (1, rows), if any."""
        if len(rows := self.source_rows[is_invalid[0] & (self.source_rows >= 0)]):
            table = RawTable(pd.DataFrame(index=self.index), self.file)
            raise table.build_error(rows.min(), name, message, hint)

    def count_missing(self, column: Column) -> int:
        """Count the source's rows in which `column` is missing."""
        return int(np.count_nonzero(is_missing(column)[0] & (self.source_rows >= 0)))

    def count_missing_by_column(self, names: Collection[str]) -> dict[str, int]:
        """Count the missing values in each incomplete column among `names`."""
        incomplete = (name for name in self.batch.columns if name in self.batch.incomplete_columns)
        return {
            name: self.count_missing(self.batch.columns[name])
            for name in incomplete
            if name in names
        }

    def to_frame(self, values: Mapping[str, Array], mask: Array | None = None) -> pd.DataFrame:
        """Return `values` for the batch rows in `mask`, with the source's order and labels."""
        rows = np.flatnonzero((self.source_rows >= 0) & (True if mask is None else mask))
        rows = rows[np.argsort(self.source_rows[rows], kind="stable")]
        columns = {name: column[rows] for name, column in values.items()}
        return pd.DataFrame(columns, self.index[self.source_rows[rows]])


def read_dataset(
    source: Any,
    selection: ColumnSelection,
    options: ReadOptions | None = None,
    *,
    groups: Mapping[str, Sequence[str]] | None = None,
    series: str | None = None,
    ordered: bool = False,
) -> Dataset:
    """Read and parse the selected columns of a file or an in-memory table.

    Parameters
    ----------
    source, selection, options
        As for `read_table`. If `time` is optional and absent, it is 1, 2, … along each series.
    groups
        The grouping columns, each with the groups that enclose it.
    series
        The group that separates time series.
    ordered
        Whether to sort the rows by `time` and to fill its gaps, as lags require.
    """
    groups, options = groups or {}, options or ReadOptions()
    identifiers = {*selection.identifiers, *groups}
    selection = replace(
        selection, identifiers=identifiers, factors={*selection.factors, *identifiers}
    )
    # A column in missing_values must exist even if it is unused, or a misspelling would go unseen.
    unused = {name for name, _ in options.list_missing_codes()} - {"", *selection.names}
    checked = (
        replace(selection, required=[*selection.required, *sorted(unused)], hint="")
        if unused
        else selection
    )
    table = read_table(source, checked, options)
    table = replace(table, cells=table.cells.drop(columns=[*unused])) if unused else table
    rows, notes = len(table.cells), table.notes
    if not rows:
        raise TruedagError(f"{table.file or 'the table'} has no rows")
    columns = parse_columns(table, selection, options)
    for name in selection.required:
        if is_missing(columns[name]).all():
            hint = f"Fill it in. {selection.hint}".strip()
            raise TruedagError(f"the column {name} has no values", hint=hint)
    for name, outer in groups.items():
        columns[name] = _nest_levels(to_factor(columns[name]), columns[outer[0]] if outer else None)
    codes = _require_complete(table, columns, series) if series else np.zeros(rows, np.intp)
    codes = np.unique(codes, return_inverse=True)[1] if series else codes
    source_rows = np.arange(rows)
    if ordered and "time" in columns:
        source_rows, codes = _order_by_time(table, _require_complete(table, columns, "time"), codes)
        columns = {
            name: set_missing(take_rows(column, source_rows), source_rows < 0)
            for name, column in columns.items()
        }
        if gaps := len(source_rows) - rows:
            notes.append(f"Time has gaps of {gaps:,} steps in all, and no lag reaches across one.")
    grouping = Grouping(codes)
    if "time" not in columns and "time" in selection.optional:
        columns["time"] = grouping.steps[None] + 1.0
        notes.append("There is no column time, so the rows are taken to be in its order.")
    batch = Batch(
        {},
        1,
        len(source_rows),
        mask=None if len(source_rows) == rows else (source_rows >= 0)[None],
        series=grouping if series else None,
    )
    unordered = frozenset(
        name
        for name, column in columns.items()
        if isinstance(column, Factor)
        and not (name in selection.levels or table.value_labels.get(name))
        and table.cells[name].dtype != "category"
    )
    dataset = Dataset(batch, table.cells.index, source_rows, table.file, unordered=unordered)
    return dataset.with_columns(columns, *notes)


def infer_variable_type(column: Column) -> VariableType:
    """Infer a column's type. It is never a count, which no column can tell from a rating."""
    return replace(infer_column_type(column), source_family="gaussian")


def resembles_count(column: Column) -> bool:
    """Return whether `column` holds integers that reach 0, or are near it and widely dispersed."""
    if isinstance(column, Factor) or not infer_column_type(column).is_count:
        return False
    low = np.nanmin(column)
    return bool(low == 0 or (low <= 5 and np.nanvar(column) >= np.nanmean(column)))


def _nest_levels(inner: Factor, outer: Column | None) -> Factor:
    """Relabel `inner` if its labels are reused in different levels of `outer`."""
    if not isinstance(outer, Factor):
        return inner
    size, known = len(inner.levels), (inner.codes >= 0) & (outer.codes >= 0)
    pairs, pair_codes = np.unique((outer.codes * size + inner.codes)[known], return_inverse=True)
    if len(pairs) == len(np.unique(inner.codes[known])):
        return inner
    codes = np.full_like(inner.codes, -1)
    codes[known] = pair_codes
    return Factor(
        codes, tuple(f"{outer.levels[p // size]}/{inner.levels[p % size]}" for p in pairs)
    )


def _require_complete(table: RawTable, columns: Mapping[str, Column], name: str) -> Array:
    column = columns[name]
    if (gaps := is_missing(column)).any():
        message = "the value is missing, so the row has no position in its series"
        raise table.build_error(int(gaps.argmax()), name, message, "Fill it in, or remove the row.")
    if isinstance(column, Factor) and name == "time":
        hint = "Write numbers, or dates such as 2024-01-31."
        raise table.build_error(0, name, "time is text, whose order is unknown", hint)
    return np.asarray((column.codes if isinstance(column, Factor) else column)[0])


def _order_by_time(table: RawTable, time: Array, series: Array) -> tuple[Array, Array]:
    """Return the source row (-1 in a gap) and the series code of every time step."""
    order = np.lexsort((time, series))
    within = np.diff(series[order]) == 0
    gaps = np.diff(time[order])
    if (repeated := within & (gaps == 0)).any():
        raise table.build_error(
            order[repeated.argmax() + 1],
            "time",
            "this time is duplicated within a series",
            "If the rows are of several series, name their column: as a group with series = true "
            "in a spec, or with series= in td.fit.",
        )
    steps = np.ones(len(gaps))
    if within.any():
        smallest = gaps[within].min()
        unit_step = gaps[within & (gaps < (1 + _STEP_TOLERANCE) * smallest)].mean()
        steps[within] = gaps[within] / unit_step
    step_counts = np.round(steps)
    if (
        uneven := np.abs(steps - step_counts) > _STEP_TOLERANCE
    ).any() or step_counts.sum() > _MAX_GAPS_PER_ROW * len(time):
        row = order[(uneven if uneven.any() else step_counts).argmax() + 1]
        hint = "Give time in equal steps: 1, 2, 3…"
        raise table.build_error(row, "time", "the times are not evenly spaced, as lags need", hint)
    positions = np.append(0, np.cumsum(step_counts)).astype(np.intp)
    source_rows = np.full(positions[-1] + 1, -1)
    source_rows[positions] = order
    return source_rows, np.repeat(series[order], np.append(step_counts, 1).astype(np.intp))


def take_rows(column: Column, rows: Array) -> Column:
    """Return the given `rows` of a column of shape (1, rows)."""
    return (
        replace(column, codes=column.codes[:, rows])
        if isinstance(column, Factor)
        else column[:, rows]
    )
