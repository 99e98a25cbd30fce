"""Checks for cells that can be parsed, but are probably not data."""

import re
from collections.abc import Collection, Mapping
from functools import reduce
from itertools import compress
from typing import Any

import numpy as np
import pyarrow.compute as pc

from truedag.errors import format_list
from truedag.io.table import RawTable, fold_text
from truedag.io.text_values import NUMBER_PATTERNS, match_cells
from truedag.language.values import Array, Column, Factor

_MISSING_WORD = re.compile(
    r"[-\u2013\u2014?]+|#[a-z/0]+[!?]|n/?a|missing|unknown|refus\w+|d(on.t|o not) know|no answer"
    r"|not (applicable|asked|answered)"
)
# Survey conventions: 7, 8 and 9; 97 to 99, 77 and 88; and so on, with either sign. Also -1.
MISSING_CODES = [-1.0] + [
    sign * float(code)
    for digits in range(1, 8)
    for code in (*range(10**digits - 3, 10**digits), "7" * digits, "8" * digits)
    for sign in (1, -1)
]
# Digits with symbols around them, or a decimal with a unit: "<5", "12%", "(1.5)", "2.5 kg".
_DECORATED_NUMBER = r"^([^\pL\pN]*\pN[\pN.,\s]*[^\pL\pN]*|[+-]?\d+[.,]\d+\s*\pL{1,4})$"
_SUMMARY_LABEL = re.compile(r"((grand |sub)?totals?|sum|summe|gesamt|mean|average)\b.{0,12}")
_MIN_ROWS = 10
_MANY_LEVELS = 30


def check_codes(table: RawTable, name: str, values: Array, declared: Collection[float]) -> None:
    """Raise for a conventional missing-value code that is detached from the other values.

    A code is suspect if its distance from the others is at least their range. A repeated one of
    several digits needs only a quarter of that, and one whose label says so needs none.
    """
    labels = table.value_labels.get(name, {})
    suspects = [code for code, label in labels.items() if _MISSING_WORD.fullmatch(fold_text(label))]
    codes = {*MISSING_CODES} - {*declared}
    if len(values) >= _MIN_ROWS and codes & {np.fmin.reduce(values), np.fmax.reduce(values)}:
        suspects += _find_detached_codes(
            *np.unique(values[np.isfinite(values)], return_counts=True), codes
        )
    is_suspect = np.isin(values, suspects)
    texts = [f"{code:.0f}" for code in np.unique(values[is_suspect])]
    table.reject_rows(
        is_suspect,
        name,
        f"{format_list(texts, 'or')}, in {is_suspect.sum():,} of the rows, may be a code for a "
        "missing value",
        f"If it is, pass --missing-values {','.join(texts)}, or for this column alone "
        f"{','.join(f'{name}={text}' for text in texts)}. If it is data, pass "
        "--missing-values none (missing_values= in Python).",
    )


def _find_detached_codes(values: Array, counts: Array, codes: set[float]) -> list[float]:
    is_code = np.isin(values, [*codes])
    if len(others := values[~is_code]) < 2:
        return []
    # Codes that continue the other values are data, as are 7, 8 and 9 on a scale to 9.
    low, span = others[0], others[-1] - others[0]
    high = reduce(
        lambda top, value: value if 0 < value - top <= 1 else top, values[is_code], others[-1]
    )
    gaps = np.maximum(values - high, low - values)
    # A count thins out towards its maximum, whereas a coded answer stops abruptly.
    is_short_scale = counts[values == high][0] >= 0.1 * counts.sum() and not np.any(others % 1)
    is_detached = np.where(
        np.abs(values) < 10,
        (gaps >= np.where(values < 0, 2, np.clip(span, 2, 3))) & is_short_scale,
        (gaps >= span) | ((counts >= 3) & (gaps >= max(span / 4, 5))),
    ) | ((values < 0) & (low >= 0) & (counts >= 2) & (gaps >= 5))
    return [*values[is_code & is_detached]]


def check_na_level(table: RawTable, name: str, text: Any, factor: Factor) -> None:
    """Raise if the missing marker NA is among two-letter codes, where it may be a region."""
    if factor.levels and all(re.fullmatch("[A-Z]{2}", level) for level in factor.levels):
        message = f'"NA" may be a missing value, or a level like "{factor.levels[0]}"'
        hint = f"Pass --missing-values NA, or {name}=none for a level (missing_values= in Python)."
        raise table.build_error(int(match_cells(text, r"^\s*NA\s*$").argmax()), name, message, hint)


def check_non_numeric_cells(table: RawTable, name: str, text: Any, is_literal: bool) -> None:
    """Raise for text among numbers, and for text with too many distinct values to be a factor."""
    distinct, row_count = pc.unique(text).drop_null(), len(text) - text.null_count
    is_number = max((match_cells(distinct, p) for p in NUMBER_PATTERNS.values()), key=np.sum)
    number_like = distinct.filter(is_number | match_cells(distinct, _DECORATED_NUMBER))
    # A single number among words is a level, such as 0 beside 1-5 and 6-10.
    is_numeric = is_number.sum() > 1 or 2 * pc.sum(pc.is_in(text, number_like)).as_py() >= row_count
    is_numeric = is_numeric and not is_literal
    if is_numeric and is_number.all():  # under the decimal mark that was not given
        message = "the number does not have the decimal mark that was given"
        table.reject_rows(
            match_cells(text, "[.,]"), name, message, "Check --decimal (decimal= in Python)."
        )
    if is_numeric and (is_title := pc.equal(pc.utf8_lower(text), name.lower())).true_count:
        raise table.build_error(
            pc.index(is_title, True).as_py(), "", "this row repeats the header", "Remove it."
        )
    if not is_number.all() and (is_numeric or len(distinct) > max(_MANY_LEVELS, row_count / 3)):
        cell = distinct[int(is_number.argmin())].as_py()
        cause = "" if is_numeric else f", and {len(distinct):,} levels are too many for a factor"
        raise table.build_error(
            pc.index(text, cell).as_py(),
            name,
            f'"{cell[:60]}" is not a number{cause}',
            f'Correct it or, if it means missing, pass --missing-values "{cell[:60]}". If {name} '
            f"is a factor, write C({name}) in a formula or categorical() in the spec.",
        )


def check_summary_row(table: RawTable, columns: Mapping[str, Column]) -> None:
    """Raise if the last row of a text file or sheet holds the totals or means of the others."""
    numeric = [column[0] for column in columns.values() if not isinstance(column, Factor)]
    filled = [v for v in numeric if np.isfinite(v[-1]) and np.count_nonzero(np.isfinite(v)) > 4]
    if table.first_cells is None or not filled:
        return
    is_sum = [np.isclose(np.nansum(v[:-1]), v[-1], 1e-6, 0) for v in filled]
    totals = {v[-1] for v in compress(filled, is_sum) if np.count_nonzero(np.abs(v[:-1]) > 0) > 3}
    is_mean = (abs(np.nanmean(v[:-1]) - v[-1]) < 0.01 * np.nanstd(v[:-1]) for v in filled)
    label = table.first_cells.iloc[-1]
    is_labelled = (
        _SUMMARY_LABEL.fullmatch(fold_text(label)) and table.first_cells.eq(label).sum() == 1
    )
    # Without a label, one integer column can match by chance, as 1, 1, 2, 4, 8, 16 does.
    is_certain = len(totals) > 1 or any(
        v % 1 or v > 2 * len(filled[0]) > 4 * _MIN_ROWS for v in totals
    )
    if (is_labelled and (totals or all(is_mean))) or (all(is_sum) and is_certain):
        raise table.build_error(-1, "", "this row summarizes the rows above", "Remove it.")


def note_unusual_levels(table: RawTable, name: str, factor: Factor, is_label: bool) -> None:
    """Append notes on levels that may mean missing, and on levels with a single row."""
    counts = np.bincount(factor.codes[0] + 1, minlength=len(factor.levels) + 1)[1:]
    for level, count in zip(factor.levels, counts, strict=True) if len(counts) < 1000 else ():
        if _MISSING_WORD.fullmatch(level.casefold()) and "+" not in factor.levels:
            table.notes.append(
                f'{name} is "{level}" in {count:,} of the rows. If that means missing, pass '
                f'--missing-values "{level}".'
            )
    singletons = [f'"{factor.levels[code][:40]}"' for code in np.flatnonzero(counts == 1)]
    if singletons and not is_label and counts.sum() >= 5 * len(counts):
        table.notes.append(f"Only one row has {name} {format_list(singletons, 'or')}.")
