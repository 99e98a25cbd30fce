"""Numbers and dates in their usual spellings. Text is an Arrow string array, with nulls."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from truedag.io.table import RawTable
from truedag.language.values import Array

_THOUSANDS_SEPARATORS = {".": ", \u00a0\u202f'", ",": ". \u00a0\u202f'"}  # by decimal mark
NUMBER_PATTERNS = {
    mark: rf"^[+\-\x{{2212}}]?((\d+|[1-9]\d{{0,2}}([{separators}]\d{{3}})+)"
    rf"([{mark}]\d*)?|[{mark}]\d+)([eE][+-]?\d+)?$"
    for mark, separators in _THOUSANDS_SEPARATORS.items()
}
_PROBE_ROWS = 100  # nearly always enough to rule a type out, which saves a pass over the column
_DATE = (
    r"^(?P<date>\d{1,4}[-/.]\d\d?[-/.]\d{1,4}|\d\d?[-/. ]*[A-Za-z]{3,9}[-/., ]*\d{2,4}"
    r"|[A-Za-z]{3,9}[-/. ]+\d\d?[-/., ]+\d{4})(?:,?[ T](?P<time>\d\d?:\d\d.*))?$"
)
_DATE_FORMATS = (
    "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d/%m/%y", "%m/%d/%y", "%y/%m/%d", "%d/%b/%Y", "%d/%B/%Y",
    "%d/%b/%y", "%d%b%Y", "%b/%d/%Y", "%B/%d/%Y",
)  # fmt: skip
_MAX_TWO_DIGIT_YEAR = 2040  # strptime reads 41 to 68 as future years, which is seldom meant


def match_cells(text: Any, pattern: str) -> Array:
    """Return the mask of the cells that match the RE2 `pattern`."""
    matches = pc.match_substring_regex(text, pattern).fill_null(False)
    return np.asarray(matches.to_numpy(zero_copy_only=False))


def count_days(times: Any) -> Array:
    """Convert Arrow durations to days, or timestamps to days from 1970, as (1, rows)."""
    unit = pa.duration("us") if pa.types.is_duration(times.type) else pa.timestamp("us")
    return _cast_to_float(times.cast(unit, safe=False).cast(pa.int64())) / 86_400e6


def _cast_to_float(values: Any) -> Array:
    values[:_PROBE_ROWS].cast(pa.float64(), safe=False)  # Arrow is slow to fail on a whole column
    return np.asarray(values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))[None]


def parse_numbers(text: Any, decimal: str | None) -> dict[str, Array]:
    """Return the values under each decimal mark that suits every cell.

    The key is "" if the mark makes no difference. A given `decimal` is the only mark tried.
    """
    readings = {}
    with suppress(pa.ArrowInvalid):
        values = _cast_to_float(text)
        if not pc.any(pc.match_substring(text, ".")).as_py():
            return {"": values}
        readings = {".": values} if decimal != "," else {}
    for mark in {*(decimal or ".,")} - {*readings}:
        parts = (text[:_PROBE_ROWS], text)
        if all(match_cells(p, NUMBER_PATTERNS[mark]).sum() + p.null_count == len(p) for p in parts):
            digits = pc.replace_substring_regex(text, f"[{_THOUSANDS_SEPARATORS[mark]}]", "")
            digits = pc.replace_substring(pc.replace_substring(digits, ",", "."), "\u2212", "-")
            readings[mark] = _cast_to_float(digits)
    if len(readings) == 2 and np.array_equal(readings["."], readings[","], equal_nan=True):
        return {"": readings["."]}
    return readings


def select_decimal_mark(
    table: RawTable, name: str, text: Any, readings: Mapping[str, Array], table_marks: set[str]
) -> Array:
    """Choose between the two readings of cells such as 1,234, or raise if nothing decides."""
    if len(readings) == 1:
        return next(iter(readings.values()))
    row_index = int(np.argmax(np.nan_to_num(readings["."] - readings[","]) != 0))
    cell = text[row_index].as_py()
    # Decimals have a fixed length or no trailing zeros, so 950 beside 1.200 suggests thousands.
    is_grouped = match_cells(text, r"\.\d\d0$").any() and match_cells(text, r"^-?[1-9]\d*$").any()
    is_point = "." in cell and table.delimiter != ";"
    marks = table_marks or ({"."} if is_point and not is_grouped else set())
    if marks == {"."} or (marks == {","} and not is_point):
        return readings[min(marks)]
    message = (
        f'"{cell}" could be {readings["."][0, row_index]:g} or {readings[","][0, row_index]:g}'
    )
    hint = 'Give the decimal mark: --decimal "." or --decimal "," (decimal= in Python).'
    raise table.build_error(row_index, name, message, hint)


def parse_dates(table: RawTable, name: str, text: Any, date_format: str | None) -> Array | None:
    """Return days from 1970 in UTC, or None if the cells are not dates.

    Raises
    ------
    TruedagError
        If several formats fit every cell but disagree, or if only some cells are dates.
    """
    if name == "time":  # elsewhere, 2024-01 may be a label
        text = pc.replace_substring_regex(text, r"^\d{4}-\d\d$", r"\0-01")
    encoded = text.dictionary_encode()
    cells = pd.Series(encoded.dictionary.to_pandas())
    is_date_like = 2 * match_cells(encoded.dictionary, _DATE).sum() > len(cells)
    given = _to_datetime(cells, date_format or "ISO8601") if date_format or is_date_like else None
    if given is not None and given.notna().all():
        return count_days(pa.array(given).take(encoded.indices))
    if given is None or not is_date_like:
        return None
    parts = cells.str.extract(_DATE)
    dates = parts["date"].str.replace(r"[-/., ]+", "/", regex=True)
    readings = {code: _to_datetime(dates, code) for code in _DATE_FORMATS}
    if date_format:  # ISO dates in other columns remain readable
        readings = {date_format: given, _DATE_FORMATS[0]: readings[_DATE_FORMATS[0]]}
    best_count = max(reading.count() for reading in readings.values())
    (code, best), *others = [item for item in readings.items() if item[1].count() == best_count]
    times = _to_datetime(best.dt.strftime("%Y-%m-%d ") + parts["time"].fillna("00:00"), "mixed")
    is_invalid = times.isna() | (("%y" in code) & (times.dt.year > _MAX_TWO_DIGIT_YEAR))
    problems = [(is_invalid, "does not fit the column's date format", [code])]
    problems += [(best != other, "is an ambiguous date", [code, key]) for key, other in others]
    for is_problem, problem, codes in problems:
        if is_problem.any():
            cell = cells[is_problem].iloc[0]
            separator = next((character for character in cell if not character.isalnum()), "")
            formats = " or ".join(f'"{code.replace("/", separator)}"' for code in codes)
            hint = f"Give its format, such as --date-format {formats} (date_format= in Python)."
            raise table.build_error(pc.index(text, cell).as_py(), name, f'"{cell}" {problem}', hint)
    return count_days(pa.array(times).take(encoded.indices))


def _to_datetime(cells: pd.Series[str], date_format: str) -> pd.Series[pd.Timestamp]:
    return pd.to_datetime(cells, format=date_format, errors="coerce", utc=True)
