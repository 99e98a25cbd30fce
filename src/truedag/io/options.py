"""Options that resolve ambiguities in a table."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from truedag.errors import TruedagError

type _Codes = str | float | Iterable[str | float]
type MissingValues = _Codes | Mapping[str, _Codes]


@dataclass(frozen=True)
class ReadOptions:
    """How to read the cells of a table that have more than one interpretation.

    Attributes
    ----------
    missing_values : str, number, iterable or mapping, optional
        Codes for missing values, for all columns or by column name. A string may list several,
        as in ``"9,age=999"``. The code ``"none"`` declares that code-like values are data.
    decimal : {".", ","}, optional
        The decimal mark.
    date_format : str, optional
        A `strptime` format, such as ``"%d/%m/%Y"``.
    sheet : str or int, optional
        The name of a workbook's sheet, or its number, counted from 1.
    """

    missing_values: MissingValues | None = None
    decimal: str | None = None
    date_format: str | None = None
    sheet: str | int | None = None

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise TruedagError(f'decimal must be "." or ",", not {self.decimal!r}')
        if self.date_format is not None and "%" not in str(self.date_format):
            message = f"date_format must be a strptime format, not {self.date_format!r}"
            raise TruedagError(message, hint="For 31/01/2024, write %d/%m/%Y.")

    def list_missing_codes(self) -> list[tuple[str, str]]:
        """Return `missing_values` as (column name, code) pairs; "" stands for every column."""
        given, pairs = self.missing_values, []
        for name, codes in given.items() if isinstance(given, Mapping) else [("", given)]:
            items = (
                codes.split(",")
                if isinstance(codes, str)
                else codes
                if isinstance(codes, Iterable)
                else [codes]
            )
            parts = (str(item).rpartition("=") for item in items if item is not None)
            pairs += [(column.strip() or name, code.strip()) for column, _, code in parts]
        return pairs
