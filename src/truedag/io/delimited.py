"""Delimited text files: CSV, TSV and their regional variants."""

import csv
import io
import math
import re
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import charset_normalizer
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from truedag.errors import TruedagError
from truedag.io.table import (
    HEADER_SEARCH_ROWS,
    MISSING_MARKERS,
    ColumnSelection,
    RawTable,
    build_text_table,
    find_header,
    match_columns,
)

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_DELIMITERS = "\t;,| "
_HEADER_SEARCH_CHARACTERS = 1 << 20
_QUOTED_MARKER = re.compile('"({})"'.format("|".join(map(re.escape, MISSING_MARKERS))))


def read_delimited(content: bytes, file: str, selection: ColumnSelection) -> RawTable:
    """Read the selected columns of a text file as strings.

    The delimiter and the header row are those that reveal the most selected names.
    """
    matches = charset_normalizer.from_bytes(content, threshold=math.inf, cp_isolation=_ENCODINGS)
    if not matches:
        message = f"{file} is not text in UTF-8, UTF-16 or Windows-1252"
        raise TruedagError(message, hint='Save it as UTF-8, which Excel calls "CSV UTF-8".')
    # The library's own ranking prefers cp1252 for some valid UTF-8, such as a minus sign.
    text = str(min(matches, key=lambda match: match.encoding != "utf_8"))
    head = io.StringIO(text[:_HEADER_SEARCH_CHARACTERS], newline="")
    lines = [*islice(head, HEADER_SEARCH_ROWS + 1)]
    records = {mark: _split_records(lines, mark) for mark in _DELIMITERS}
    scores = {mark: find_header((r for r, _ in records[mark]), selection) for mark in records}
    # A space separates cells only if no other delimiter finds as many of the selected names.
    delimiter = max(scores, key=lambda mark: (scores[mark][0], mark != " ", scores[mark][1]))
    header_index = -scores[delimiter][2]
    (header, header_end), *sample = records[delimiter][header_index:] or [([], 0)]
    column_indices, notes = match_columns(header, selection, file)
    body = text[sum(map(len, lines[:header_end])) :]
    if not body or body.isspace():
        raise TruedagError(f"{file} has no rows below its header")

    # Rows may have one cell more than the header: a trailing delimiter, or R's row names.
    width, rows = len(header), [row for row, _ in sample[:-1] or sample if any(row)]
    is_header_quoted = lines[header_end - 1].startswith('"')
    if rows and all(len(row) == width + 1 for row in rows):
        if not any(row[-1] for row in rows):
            width += 1
        elif (is_header_quoted or delimiter != ",") and len({row[0] for row in rows}) == len(rows):
            width, column_indices = width + 1, {k: v + 1 for k, v in column_indices.items()}

    # Where only text is quoted, as by R and by `truedag sample`, "NA" is a level and NA is missing.
    quotes_all = is_header_quoted and body[:_HEADER_SEARCH_CHARACTERS].count('"') >= 2 * width * (
        body[:_HEADER_SEARCH_CHARACTERS].strip().count("\n")
    )
    quoted_markers = set() if quotes_all else {*_QUOTED_MARKER.findall(body)}
    grid = _parse_body(
        body,
        file,
        delimiter,
        width,
        {0, *column_indices.values()},
        quoted_markers,
        header_index + 2,
    )
    return replace(
        build_text_table(grid, column_indices, file, notes),
        delimiter=delimiter if width > 1 else "",
        missing_markers=MISSING_MARKERS - quoted_markers,
    )


def _split_records(lines: list[str], delimiter: str) -> list[tuple[list[str], int]]:
    """Return each record with the count of lines up to its end, stopping at a malformed one."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != " ")
    records: list[tuple[list[str], int]] = []
    with suppress(csv.Error):  # with the wrong delimiter, a wide line exceeds the field size limit
        records.extend((record, reader.line_num) for record in reader)
    return records


def _parse_body(
    body: str,
    file: str,
    delimiter: str,
    width: int,
    column_indices: set[int],
    null_values: set[str],
    first_row: int,
) -> pd.DataFrame:
    """Parse the rows below the header into string columns, indexed by row number."""
    invalid_rows: list[Any] = []

    def handle_invalid_row(row: Any) -> str:
        invalid_rows.append(row)
        return "error" if row.text.strip(_DELIMITERS) else "skip"

    names = [*map(str, sorted(column_indices))]
    try:
        table = pa.csv.read_csv(
            pa.py_buffer(body.encode()),
            # Row numbers are only available on a single thread.
            pa.csv.ReadOptions(
                use_threads=False, block_size=1 << 24, column_names=[*map(str, range(width))]
            ),
            pa.csv.ParseOptions(
                delimiter=delimiter,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=handle_invalid_row,
            ),
            pa.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()),
                include_columns=names,
                null_values=["", *null_values],
                strings_can_be_null=True,
                quoted_strings_can_be_null=False,
            ),
        )
    except pa.ArrowInvalid:
        _check_quotes(body, file, delimiter, width, first_row)
        if not invalid_rows:
            raise
        row = invalid_rows[-1]
        raise TruedagError(
            f"{file}, row {row.number + first_row - 1}: the header has {width} cells, but this "
            f"row has {row.actual_columns}: {row.text[:60]}",
            hint=f"Remove any notes from the table, and quote cells that contain {delimiter!r}.",
        ) from None
    record_count = table.num_rows + len(invalid_rows)
    if '"' in body and record_count < (body.count("\n") or body.count("\r")) + (body[-1] >= " "):
        _check_quotes(body, file, delimiter, width, first_row)
    row_numbers = np.delete(np.arange(record_count), [row.number - 1 for row in invalid_rows])
    grid: pd.DataFrame = table.to_pandas(types_mapper=pd.ArrowDtype)
    return grid.rename(columns=int).set_axis(row_numbers + first_row)


def _check_quotes(body: str, file: str, delimiter: str, width: int, first_row: int) -> None:
    """Raise for a stray quote that makes one cell of several rows, which Arrow accepts."""
    lines = io.StringIO(body, newline="").readlines()
    reader = csv.reader(lines, delimiter=delimiter, strict=True)
    start, row_number = 0, first_row
    with suppress(csv.Error):
        for _ in reader:
            spanned = [line for line in lines[start : reader.line_num] if line.strip()]
            if len(spanned) > 1 and all(line.count(delimiter) == width - 1 for line in spanned):
                break
            start, row_number = reader.line_num, row_number + 1
        else:
            return
    raise TruedagError(
        f"{file}, row {row_number}: a quote is not closed in its cell: {lines[start].strip()[:60]}",
        hint='Remove it, or write the cell in quotes with the inner quote doubled: """tall".',
    )
