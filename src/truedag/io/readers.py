"""Reading the selected columns of a file or an in-memory table, by format."""

import gzip
import os
from collections.abc import Mapping
from io import BytesIO, IOBase
from typing import Any

import pandas as pd
lazy import pyarrow.parquet as pq
lazy import pyreadstat

from truedag import files
from truedag.errors import TruedagError
from truedag.io.delimited import read_delimited
from truedag.io.options import ReadOptions
from truedag.io.table import ColumnSelection, RawTable, match_columns
lazy from truedag.io.workbook import read_workbook

MAX_TABLE_BYTES = 2_000_000_000  # after decompression

_TEXT_FORMATS = ("csv", "tsv", "txt")
_WORKBOOK_FORMATS = ("xlsx", "xlsm", "xls", "ods")
_READSTAT_FUNCTIONS = {
    "dta": "read_dta", "sav": "read_sav", "zsav": "read_sav", "sas7bdat": "read_sas7bdat",
    "xpt": "read_xport",
}  # fmt: skip
FORMATS = (*_TEXT_FORMATS, *_WORKBOOK_FORMATS, "parquet", *_READSTAT_FUNCTIONS)


def read_table(source: Any, selection: ColumnSelection, options: ReadOptions) -> RawTable:
    """Read the selected columns, without parsing their cells.

    Parameters
    ----------
    source : path or table
        A file with an extension in `FORMATS`, optionally followed by ``.gz``; a DataFrame; an
        object with ``to_pandas()``; or anything that `pandas.DataFrame` accepts.
    selection : ColumnSelection
    options : ReadOptions
    """
    if not isinstance(source, str | os.PathLike):
        return _select_columns(_convert_to_frame(source), selection, "")
    file, path = os.fspath(source), files.normalize_path(source)
    is_compressed = path.suffix.lower() == ".gz"
    extension = files.check_extension(file[:-3] if is_compressed else file, FORMATS)
    if options.sheet is not None and extension not in _WORKBOOK_FORMATS:
        raise TruedagError(f"sheet is {options.sheet!r}, but {file} is not a workbook")
    try:
        if extension == "parquet" and not is_compressed:
            return _read_parquet(path, file, selection)
        with gzip.open(path) if is_compressed else path.open("rb") as stream:
            content = stream.read(MAX_TABLE_BYTES + 1)
        if len(content) > MAX_TABLE_BYTES:
            message = f"{file} is over the limit of {MAX_TABLE_BYTES:,} bytes"
            raise TruedagError(message, hint="Save it as Parquet, which has no such limit.")
        if extension in _TEXT_FORMATS:
            return read_delimited(content, file, selection)
        if extension in _WORKBOOK_FORMATS:
            return read_workbook(content, file, selection, options.sheet)
        if extension == "parquet":
            return _read_parquet(BytesIO(content), file, selection)
        frame, metadata = getattr(pyreadstat, _READSTAT_FUNCTIONS[extension])(BytesIO(content))
        return _select_columns(frame, selection, file, metadata.variable_value_labels)
    except TruedagError, MemoryError:
        raise
    except Exception as error:  # each library has its own exception types for a corrupt file
        code = error.errno if isinstance(error, OSError) else None
        cause = os.strerror(code) if code else str(error)[:200]
        raise TruedagError(f"cannot read {file} as .{extension}: {cause}") from None


def _convert_to_frame(source: Any) -> pd.DataFrame:
    """Return `source` as a DataFrame in which named index levels are columns too."""
    hint = "Pass a DataFrame, or a file's path."
    if isinstance(source, IOBase):
        raise TruedagError("data is an open file, not a table", hint=hint)
    try:
        frame: pd.DataFrame = (
            source.to_pandas() if hasattr(type(source), "to_pandas") else pd.DataFrame(source)
        )
    except (TypeError, ValueError) as error:
        message = f"data, of type {type(source).__name__}, is not a table: {error}"
        raise TruedagError(message, hint=hint) from None
    levels = [name for name in frame.index.names if isinstance(name, str) and name not in frame]
    return frame.assign(**{name: frame.index.get_level_values(name) for name in levels})


def _select_columns(
    frame: pd.DataFrame,
    selection: ColumnSelection,
    file: str,
    labels: Mapping[str, Any] = frozendict(),
) -> RawTable:
    indices, notes = match_columns([*frame.columns], selection, file)
    cells = frame.iloc[:, [*indices.values()]].set_axis([*indices], axis=1)
    return RawTable(
        cells.set_axis(pd.RangeIndex(1, len(cells) + 1)) if file else cells,
        file,
        notes,
        value_labels={
            name: labels.get(frame.columns[index], {}) for name, index in indices.items()
        },
    )


def _read_parquet(source: Any, file: str, selection: ColumnSelection) -> RawTable:
    with pq.ParquetFile(source) as parquet:
        header = parquet.schema_arrow.names
        indices = match_columns(header, selection, file)[0]
        table = parquet.read([header[index] for index in indices.values()])
    return _select_columns(table.to_pandas(ignore_metadata=True), selection, file)
