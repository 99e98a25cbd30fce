"""Tables as CSV and Parquet files."""

import re
from typing import IO, Any

lazy import pandas as pd
lazy import pyarrow as pa
lazy from pyarrow import csv

from truedag.files import PathLike, check_extension, replace_atomically

FORMATS = ("csv", "tsv", "parquet")
_CHUNK_CELLS = 500_000
# Signs alone, or before a number, are a level such as "+" or "-1" and run nothing.
_SPREADSHEET_FORMULA = re.compile(r"(?![+-]+[0-9.]*\Z)[=+\-@\t\r]")


def export_table(frame: pd.DataFrame, path: PathLike) -> None:
    """Write `frame` atomically, in the format that the extension of `path` names."""
    file_format = check_extension(path, FORMATS)
    with replace_atomically(path) as temporary_path:
        if file_format == "parquet":
            frame.to_parquet(temporary_path, index=False)
        else:
            with temporary_path.open("wb") as file:
                write_csv(frame, file, "\t" if file_format == "tsv" else ",")


def write_csv(frame: pd.DataFrame, file: IO[bytes], delimiter: str = ",") -> None:
    """Write `frame` at full precision, escaping text that a spreadsheet would run as a formula."""
    escaped = frame.rename(columns=_escape_formula)
    for name in escaped.select_dtypes(exclude=["number", "bool"]):
        escaped[name] = escaped[name].map(_escape_formula, na_action="ignore")
    file.write(escaped.iloc[:0].to_csv(index=False, sep=delimiter, lineterminator="\n").encode())
    options = csv.WriteOptions(include_header=False, delimiter=delimiter)
    rows = max(1, _CHUNK_CELLS // max(1, escaped.shape[1]))
    for start in range(0, len(escaped), rows):
        chunk = pa.Table.from_pandas(
            escaped.iloc[start : start + rows], preserve_index=False, nthreads=1
        )
        csv.write_csv(chunk, file, options)


def _escape_formula(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and _SPREADSHEET_FORMULA.match(value) else value
