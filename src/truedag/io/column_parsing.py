"""Parsing cells into numbers, dates and factors. An ambiguous cell is an error."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from truedag.errors import format_list
from truedag.io import plausibility, text_values
from truedag.io.options import ReadOptions
from truedag.io.table import MISSING_MARKERS, ColumnSelection, RawTable, fold_text, unescape_cell
from truedag.language.values import Array, Column, Factor, is_missing, recode_factor, set_missing

_BOOLEAN_WORDS = {
    **dict.fromkeys(("0", "no", "n", "false", "f", "nein", "falsch", "non", "faux", "nee"), 0.0),
    **dict.fromkeys(("1", "yes", "y", "true", "t", "ja", "wahr", "oui", "vrai", "si", "sí"), 1.0),
}
_MANY_LEVELS = 30
_MANY_NUMERIC_LEVELS = 10


def parse_columns(
    table: RawTable, selection: ColumnSelection, options: ReadOptions
) -> dict[str, Column]:
    """Parse each column of `table` into a float array or a factor, of shape (1, rows)."""
    parsers = [_ColumnParser(table, str(name), selection, options) for name in table.cells]
    marks = {mark for parser in parsers if len(parser.numbers) == 1 for mark in parser.numbers}
    columns = {
        parser.name: parser.parse_text(marks - {""})
        if isinstance(parser.values, pa.Array)
        else parser.values
        for parser in parsers
    }
    plausibility.check_summary_row(table, columns)
    return {parser.name: parser.apply_codes(columns[parser.name]) for parser in parsers}


def to_factor(column: Column) -> Factor:
    """Return `column` as a factor, with numbers as levels in ascending order."""
    if isinstance(column, Factor):
        return column
    codes, values = pd.factorize(column[0], sort=True)
    return Factor(codes[None], tuple(map(_format_level, values.tolist())))


def parse_boolean_levels(factor: Factor) -> Array | None:
    """Return 1 for yes and 0 for no, or None if the levels are not such words."""
    values = [_BOOLEAN_WORDS.get(level.casefold()) for level in factor.levels]
    if None in values or len({*values}) < len(values):
        return None
    return np.asarray(np.array([*values, np.nan])[factor.codes])


def _format_level(value: Any) -> str:
    return repr(value + 0.0).removesuffix(".0") if isinstance(value, float) else str(value)


def _fold_level(level: str) -> str:
    return fold_text(level).rstrip(".\0")


def _relabel_levels(factor: Factor, labels: Sequence[str], order: Sequence[str]) -> Factor:
    """Rename the levels to `labels`, merging equal ones and dropping those not in `order`."""
    present = {*labels}
    levels = tuple(dict.fromkeys(level for level in order if level in present))
    return Factor(recode_factor(Factor(factor.codes, tuple(labels)), levels), levels)


@dataclass
class _ColumnParser:
    table: RawTable
    name: str
    selection: ColumnSelection
    options: ReadOptions

    def __post_init__(self) -> None:
        self.declared_levels = self.selection.levels.get(self.name, ())
        self.is_factor = self.name in self.selection.factors
        self.codes = [
            code for name, code in self.options.list_missing_codes() if name in ("", self.name)
        ]
        cells = self.table.cells[self.name].infer_objects()
        # The strings of a typed column are literal, unlike the cells of a text file or a sheet.
        self.is_literal = self.table.first_cells is None and cells.dtype != object
        self.values = self._convert_dtype(cells)

    def _convert_dtype(self, cells: pd.Series[Any]) -> Any:
        """Return a column if the dtype determines one, or else the text as an Arrow array."""
        if isinstance(cells.dtype, pd.CategoricalDtype):
            cells = cells.cat.remove_unused_categories()
            # pandas reads a partly labelled Stata column as a mixture of numbers and strings.
            if not cells.cat.categories.inferred_type.startswith(("mixed", "boolean")):
                levels = tuple(map(_format_level, cells.cat.categories.tolist()))
                return Factor(cells.cat.codes.to_numpy(np.intp)[None], levels)
            cells, self.is_literal = cells.astype(object), False
        if cells.dtype.kind in "biuf":
            values = cells.to_numpy(float, na_value=np.nan)[None]
            if not (self.is_factor and (np.abs(values) >= 2**53).any()):  # long identifiers
                return values
            cells = cells.astype(object)
        if cells.dtype.kind in "Mm":
            return text_values.count_days(pa.array(cells))
        if cells.dtype == object or not pd.api.types.is_string_dtype(cells.dtype):
            cells = cells.map(_format_level, na_action="ignore").astype("string")
        return pa.chunked_array(pa.array(cells)).cast(pa.large_string()).combine_chunks()

    @cached_property
    def text(self) -> Any:
        """The trimmed cells, with nulls for whatever is missing among numbers or dates."""
        text = pc.utf8_trim_whitespace(self.values)
        is_marker = pc.is_in(text, pa.array(["", *MISSING_MARKERS, *self.codes]))
        return pc.if_else(is_marker, None, text) if is_marker.true_count else text

    @cached_property
    def numbers(self) -> dict[str, Array]:
        """The values under each possible decimal mark; empty if the cells are not numeric text."""
        if not isinstance(self.values, pa.Array) or self.declared_levels or self._is_literal_factor:
            return {}
        return text_values.parse_numbers(self.text, self.options.decimal)

    @cached_property
    def _is_literal_factor(self) -> bool:
        """Whether literal strings are a factor, as against measurements stored as text."""
        if not self.is_literal or self.is_factor:
            return self.is_literal
        distinct = pc.unique(self.text)
        numeric = distinct.filter(text_values.match_cells(distinct, r"^[+-]?[\d.,]*\d$"))
        has_decimals = text_values.match_cells(numeric, "[.,]").any()
        return len(numeric) <= _MANY_NUMERIC_LEVELS and not has_decimals

    def parse_text(self, table_marks: set[str]) -> Column:
        """Return the column. `table_marks` are the decimal marks that other columns prove."""
        table, name = self.table, self.name
        if self.numbers:
            values = text_values.select_decimal_mark(
                table, name, self.text, self.numbers, table_marks
            )
            if self.is_literal:
                table.notes.append(f"{name} holds numbers as strings, and is read as numbers.")
            # As labels, 1.1 and 1.10 are distinct, and so are integers too long for a float.
            if not (self.is_factor and len(pc.unique(self.text)) > len(pd.unique(values[0]))):
                return values
            table.notes.append(f"{name} has labels that are equal as numbers, and are kept apart.")
        elif not (self.declared_levels or name in self.selection.identifiers):
            days = text_values.parse_dates(table, name, self.text, self.options.date_format)
            if days is not None:
                return days
        return self._parse_factor()

    def _parse_factor(self) -> Column:
        encoded = self.values.dictionary_encode()
        cells = encoded.dictionary.to_pylist()
        factor = Factor(encoded.indices.fill_null(-1).to_numpy()[None], tuple(cells))
        declared = {unescape_cell(level).strip(): level for level in self.declared_levels}
        labels = cells if self.is_literal else [unescape_cell(cell).strip() for cell in cells]
        labels = [
            cell if cell in self.declared_levels else declared.get(unescape_cell(label), label)
            for cell, label in zip(cells, labels, strict=True)
        ]
        markers = {*self.table.missing_markers} if self.codes != ["none"] else set()
        levels = {*labels} - ({"", *markers} - {*self.declared_levels})
        factor = _relabel_levels(factor, labels, sorted(levels))
        if not self.codes and "NA" in {*labels} - levels:
            plausibility.check_na_level(self.table, self.name, self.values, factor)
        if not (self.is_literal or declared) and {*map(str.lower, levels)} <= {"true", "false"}:
            return np.array([*(v.lower() == "true" for v in factor.levels), np.nan])[factor.codes]
        if not (self.is_factor or declared):
            plausibility.check_non_numeric_cells(
                self.table, self.name, self.text, self._is_literal_factor
            )
        factor = self._merge_case_variants(factor)
        # The alphabet would put "Yes" before "no", and "ja" before "nein".
        is_boolean = parse_boolean_levels(factor) is not None
        order = sorted(
            factor.levels, key=lambda level: is_boolean and _BOOLEAN_WORDS[level.casefold()]
        )
        return _relabel_levels(factor, factor.levels, order)

    def _merge_case_variants(self, factor: Factor) -> Factor:
        """Merge levels that differ only in case, spacing or a full stop into the commonest."""
        counts = np.bincount(factor.codes[0] + 1, minlength=len(factor.levels) + 1)[1:]
        by_count = [factor.levels[code] for code in np.argsort(counts, kind="stable")]
        preferred = {_fold_level(level): level for level in (*by_count, *self.declared_levels)}
        labels = [
            v if v in self.declared_levels else preferred[_fold_level(v)] for v in factor.levels
        ]
        pairs = [f'"{a}" and "{b}"' for a, b in zip(factor.levels, labels, strict=True) if a != b]
        is_identifier = self.name in self.selection.identifiers or (
            self.is_factor and len(preferred) > _MANY_LEVELS
        )
        # Variants of a single word, such as the genotypes AA, Aa and aa, are meant to differ.
        is_merged = self.declared_levels or (self.table.file and len(preferred) > 1)
        is_merged = is_merged and not is_identifier
        if pairs:
            outcome = "are one level" if is_merged else "are two levels"
            self.table.notes.append(f"In {self.name}, {format_list(pairs, 'and', 3)} {outcome}.")
        return (
            _relabel_levels(factor, labels, sorted(labels, key=fold_text))
            if pairs and is_merged
            else factor
        )

    def apply_codes(self, column: Column) -> Column:
        """Apply missing-value codes, value labels and declared levels, and check what remains."""
        table, name, labels = self.table, self.name, self.table.value_labels.get(self.name, {})
        missing_before = np.count_nonzero(is_missing(column))
        if isinstance(column, Factor):
            levels = [level for level in column.levels if level not in {*self.codes} - {"none"}]
            column = _relabel_levels(column, column.levels, levels)
        else:
            codes = pd.to_numeric(np.array(self.codes, object), errors="coerce")
            column = set_missing(column, np.isin(column, codes))
        if count := np.count_nonzero(is_missing(column)) - missing_before:
            table.notes.append(f"{name} has a missing-value code in {count:,} of the rows.")
        if labels and {*to_factor(column).levels} <= {*map(_format_level, labels)}:
            column, by_code = to_factor(column), {_format_level(k): v for k, v in labels.items()}
            levels = [by_code[code] for code in column.levels]
            column = _relabel_levels(column, levels, levels)
        if self.declared_levels:
            column = to_factor(column)
            column = _relabel_levels(column, column.levels, [*self.declared_levels, *column.levels])
        if isinstance(column, Factor):
            plausibility.note_unusual_levels(table, name, column, self.is_factor)
        else:
            table.reject_rows(
                np.isinf(column[0]),
                name,
                "the value is infinite",
                "Correct it, or leave the cell empty.",
            )
            if not (self.is_factor or "none" in self.codes):
                plausibility.check_codes(
                    table, name, column[0], self.selection.values.get(name, ())
                )
        return column
