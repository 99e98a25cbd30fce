"""Excel and OpenDocument workbooks."""

import re
import zipfile
from collections.abc import Collection
from functools import reduce
from io import BytesIO
from typing import Any

import pandas as pd
from python_calamine import CalamineWorkbook, CellError

from truedag.errors import TruedagError, format_list
from truedag.io.table import (
    HEADER_SEARCH_ROWS,
    ColumnSelection,
    RawTable,
    build_text_table,
    find_header,
    match_columns,
)

# A formula cell with no stored value. The type "str" marks a stored empty string.
_UNCACHED_FORMULA = re.compile(
    rb'<c r="([A-Z]+)(\d+)"(?![^>]*t="str")[^>]*><f[^<]*(?:</f>)?(?:<v ?/>|<v></v>)?</c>'
)


def read_workbook(
    content: bytes, file: str, selection: ColumnSelection, sheet_name: str | int | None
) -> RawTable:
    """Read the selected columns from the sheet `sheet_name`, or the only sheet that has them."""
    has_merged_cells = not file.lower().removesuffix(".gz").endswith(".ods")
    with CalamineWorkbook.from_filelike(BytesIO(content)) as book:
        names = book.sheet_names
        numbered = {str(number): name for number, name in enumerate(names, 1)}
        choices = numbered | {name: name for name in names}
        if sheet_name is not None and str(sheet_name) not in choices:
            hint = f"Its sheets are {format_list(names)}."
            raise TruedagError(f"{file} has no sheet {sheet_name}", hint=hint)
        sheets = {
            name: book.get_sheet_by_name(name, load_merged_cells=has_merged_cells)
            for name in (names if sheet_name is None else [choices[str(sheet_name)]])
        }
    scores = {
        name: find_header(sheet.to_python(False, HEADER_SEARCH_ROWS), selection)
        for name, sheet in sheets.items()
    }
    name = max(scores, key=scores.__getitem__)
    rows: list[list[Any]] = sheets[name].to_python(False, preserve_errors=True) or [[]]
    header_index = -scores[name][2]
    column_indices, notes = match_columns(rows[header_index], selection, file)
    if len(tied := [other for other in scores if scores[other][0] == scores[name][0]]) > 1:
        message = f"in {file}, the sheets {format_list(tied)} all have these columns"
        raise TruedagError(message, hint=f'Choose one with --sheet "{name}" (sheet= in Python).')
    _check_formulas(content, file, names.index(name), header_index, column_indices.values())
    for (top, left), (bottom, _) in sheets[name].merged_cell_ranges if has_merged_cells else ():
        for row in rows[top + 1 : bottom + 1] if top > header_index else ():
            row[left] = rows[top][left]
    body = rows[header_index + 1 :]
    columns = {
        index: [_convert_cell(row[index]) for row in body]
        for index in sorted({0, *column_indices.values()})
    }
    grid = pd.DataFrame(columns, pd.RangeIndex(header_index + 2, len(rows) + 1), dtype=object)
    return build_text_table(grid, column_indices, file, notes)


def _convert_cell(cell: object) -> object:
    return cell.value if isinstance(cell, CellError) else None if cell == "" else cell


def _check_formulas(
    content: bytes, file: str, sheet_index: int, header_index: int, column_indices: Collection[int]
) -> None:
    """Raise for formulas that were never calculated, which calamine returns as empty cells."""
    if not content.startswith(b"PK"):
        return
    member = zipfile.Path(BytesIO(content), f"xl/worksheets/sheet{sheet_index + 1}.xml")
    cells = [
        (letters + row).decode()
        for letters, row in _UNCACHED_FORMULA.findall(
            member.read_bytes() if member.exists() else b""
        )
        if int(row) > header_index + 1
        and reduce(lambda number, letter: 26 * number + letter - 64, letters, 0) - 1
        in column_indices
    ]
    if cells:
        raise TruedagError(
            f"in {file}, the formulas in {format_list(cells)} have no stored value",
            hint="Open the workbook in a spreadsheet program and save it, which calculates them.",
        )
