"""Formatting of numbers and candidates for sentences and tables."""

import json
import math
from collections.abc import Mapping
from typing import Any


def format_number(
    value: float | None, reference_value: float | None = None, sign: bool = False
) -> str:
    """Format `value` to three or four significant digits. A small value is never shown as 0.

    Parameters
    ----------
    value
        The number. None and non-finite values become a dash.
    reference_value
        The number whose magnitude sets the decimal count, so that compared numbers align.
    sign
        Whether to prefix a positive value with "+".
    """
    if value is None or not math.isfinite(value):
        return "–"
    magnitude, sign_option = abs(reference_value or value), "+" if sign else ""
    if magnitude == 0:
        return "0"
    if not 1e-3 <= magnitude < 1e7 or abs(value) >= 1e7:
        return f"{value:{sign_option}.2e}" if value else "0"
    exponent = math.floor(math.log10(magnitude))
    return f"{value:{sign_option}z,.{max(0, min(3, 3 - exponent), 2 - exponent)}f}"


def format_percent(fraction: float | None) -> str:
    """Format `fraction` as an integer percentage, or as a dash if it is undefined."""
    return "–" if fraction is None or math.isnan(fraction) else f"{fraction:.0%}"


def format_keys(keys: Mapping[str, Any]) -> list[str]:
    """Format each of `keys` as a TOML assignment. A Python object appears as its `repr`."""
    return [
        f"{key} = {json.dumps(value, ensure_ascii=False, default=repr)}"
        for key, value in keys.items()
    ]


def format_candidate_options(keys: Mapping[str, Any]) -> list[str]:
    """Format a candidate's `keys` other than its formula."""
    return format_keys({key: value for key, value in keys.items() if key != "formula"})


def format_candidate(formula: str, keys: Mapping[str, Any]) -> str:
    """Return `formula` followed by its other `keys`, such as `y ~ x (se = "hc3")`."""
    options = ", ".join(format_candidate_options(keys))
    return f"{formula} ({options})" if options else formula
