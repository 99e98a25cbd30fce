"""The unparsed cells of a table, and the search for its header row and columns."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from truedag.errors import ErrorCollector, TruedagError, suggest_closest_name
from truedag.language.values import Array

HEADER_SEARCH_ROWS = 100
MISSING_MARKERS = frozenset({
    "NA", "na", "N/A", "n/a", "N.A.", "n.a.", "NaN", "nan", "NAN", "NULL", "Null", "null", "#N/A",
    "<NA>", ".",
})  # fmt: skip


@dataclass(frozen=True)
class ColumnSelection:
    """The columns to read, and what the caller knows about them.

    Attributes
    ----------
    required, optional : collection of str
        Column names.
    hint : str
        Appended to the error for an absent required column.
    levels : mapping
        The declared levels of factors, which are never reinterpreted.
    values : mapping
        Declared numeric values, which are never suspected of being missing-value codes.
    factors : collection of str
        Columns that are used as factors, whatever they hold.
    identifiers : collection of str
        Factors that label groups, in which letter case is significant.
    """

    required: Collection[str]
    optional: Collection[str] = ()
    hint: str = ""
    levels: Mapping[str, Sequence[str]] = field(default_factory=dict)
    values: Mapping[str, Collection[float]] = field(default_factory=dict)
    factors: Collection[str] = ()
    identifiers: Collection[str] = ()

    @property
    def names(self) -> list[str]:
        """The required and optional names, without duplicates."""
        return [*dict.fromkeys([*self.required, *self.optional])]


@dataclass(frozen=True)
class RawTable:
    """The selected columns of a table, before their cells are parsed.

    Attributes
    ----------
    cells : pandas.DataFrame
        For a file, the index is the row number as a spreadsheet shows it.
    file : str
        The path, or "" for a table in memory.
    notes : list of str
        Messages about how the table was read. Parsing appends to them.
    first_cells : pandas.Series or None
        The first column of a text file or workbook, where a summary row has its label. None for
        formats with typed columns, whose strings are literal.
    delimiter : str
        The delimiter of a text file.
    missing_markers : frozenset of str
        The strings that denote a missing value in a text column.
    value_labels : mapping
        For Stata and SPSS files, the label of each numeric code, by column.
    """

    cells: pd.DataFrame
    file: str = ""
    notes: list[str] = field(default_factory=list)
    first_cells: pd.Series[Any] | None = None
    delimiter: str = ""
    missing_markers: frozenset[str] = frozenset()
    value_labels: Mapping[str, Mapping[Any, str]] = field(default_factory=dict)

    def build_error(self, row_index: int, name: str, message: str, hint: str) -> TruedagError:
        """Return an error located at a cell, or at a whole row if `name` is empty."""
        location = f"{self.file or 'the data'}, row {self.cells.index[row_index]}"
        return TruedagError(f"{location}{name and ', column '}{name}: {message}", hint=hint)

    def reject_rows(self, is_invalid: Array, name: str, message: str, hint: str) -> None:
        """Raise an error at the first row in the mask `is_invalid`, if there is one."""
        if is_invalid.any():
            raise self.build_error(int(is_invalid.argmax()), name, message, hint)


def unescape_cell(text: str) -> str:
    """Compose accents, and remove the apostrophe that escapes a spreadsheet formula."""
    return unicodedata.normalize("NFC", re.sub(r"\A'(?=[=+\-@\t\r])", "", text))


def fold_text(cell: Any) -> str:
    """Return a comparison key that ignores letter case and the amount of whitespace."""
    text = unicodedata.normalize("NFKC", unescape_cell(str(cell)))
    return " ".join(text.casefold().split())


def find_header(rows: Iterable[Sequence[Any]], selection: ColumnSelection) -> tuple[int, int, int]:
    """Find the first row that has the most selected names.

    Returns
    -------
    tuple of int
        The count of selected names, the count of cells that start with a letter (which breaks
        ties), and the negated index of the row. The best header has the largest tuple.
    """
    names = {*map(fold_text, selection.names)}
    keys = ({*map(fold_text, row)} for row in rows)
    scores = (
        (len(names & row), sum(key[:1].isalpha() for key in row), -index)
        for index, row in enumerate(keys)
    )
    return max(scores, default=(0, 0, 0))


def match_columns(
    header: Sequence[Any], selection: ColumnSelection, file: str
) -> tuple[dict[str, int], list[str]]:
    """Find the column of each selected name, ignoring case unless it tells two names apart.

    Returns
    -------
    column_indices : dict
        The index in `header` of each name that is present.
    notes : list of str
        One for each name that matched inexactly.

    Raises
    ------
    TruedagError
        If a required name is absent, or a selected name is duplicated.
    """
    titles, source = [unescape_cell(str(cell)).strip() for cell in header], file or "the table"
    if not any(titles):
        raise TruedagError(f"{source} is empty")
    spellings = {name: unescape_cell(name).strip() for name in selection.names}
    selected = {*spellings.values()}
    exact, inexact = defaultdict[str, list[int]](list), defaultdict[str, list[int]](list)
    for index, title in enumerate(titles):
        (exact[title] if title in selected else inexact[fold_text(title)]).append(index)
    column_indices, notes, errors = {}, [], ErrorCollector()
    for name, spelling in spellings.items():
        matches = exact[spelling] or inexact.pop(fold_text(name), [])
        if len(matches) > 1:
            message = f"{source} has {len(matches)} columns called {name}"
            errors.add_error(TruedagError(message, hint="Rename all but one."))
        elif matches:
            column_indices[name] = matches[0]
            if titles[matches[0]] != spelling:
                notes.append(f"{name} is read from the column {titles[matches[0]]}.")
        elif name in selection.required:
            unused = [title for title in titles if title and title not in selected]
            hint = f"{suggest_closest_name(name, unused)} {selection.hint}".strip()
            errors.add_error(TruedagError(f"{source} has no column {name}", hint=hint))
    errors.raise_errors()
    return column_indices, notes


def build_text_table(
    grid: pd.DataFrame, column_indices: Mapping[str, int], file: str, notes: list[str]
) -> RawTable:
    """Name the columns of a text file or sheet, and drop its blank rows.

    `grid` is keyed by column index, and has column 0 as well as those in `column_indices`.
    """
    blank = grid
    for index in grid:
        text = blank[index].astype("string") if grid[index].dtype == object else blank[index]
        blank = blank[text.fillna("").str.strip().eq("").to_numpy(bool)]
    grid = grid.drop(blank.index) if len(blank) else grid
    cells = grid[[*column_indices.values()]].set_axis([*column_indices], axis=1)
    return RawTable(cells, file, notes, grid[0], missing_markers=MISSING_MARKERS)
