"""Validation of the event times in a real table."""

from collections.abc import Iterable

import numpy as np

from truedag.empirical.expressions import evaluate_expression
from truedag.estimation.formula.parser import Formula, SurvivalResponse
from truedag.io.column_parsing import parse_boolean_levels
from truedag.io.dataset import Dataset
from truedag.language.syntax import Name, format_expression
from truedag.language.values import Array, Factor, is_missing


def check_event_times(data: Dataset, response: SurvivalResponse, max_code: int = 2) -> Dataset:
    """Validate a survival response, and recode a yes/no event column as 1 and 0.

    Parameters
    ----------
    data
        The table, which must have the response's columns.
    response
        The start, stop and event expressions.
    max_code
        The largest event code: 1, or 2 if there may be a competing event.

    Raises
    ------
    TruedagError
        At the first row with a negative time, a stop that is not after its start, or an unknown
        event code.
    """
    if isinstance(response.event, Name):
        column = data.batch.columns[response.event.name]
        if isinstance(column, Factor) and (values := parse_boolean_levels(column)) is not None:
            data = data.with_columns({response.event.name: values})
    start, stop, event = names = [format_expression(part) if part else "" for part in response]
    columns: dict[str, Array] = {}
    for name, part in zip(names, response, strict=True):
        if part and isinstance(column := evaluate_expression(data.batch, part), Factor):
            hint = f'For an event column, write Surv({stop}, {name} == "{column.levels[-1]}").'
            data.reject_rows(~is_missing(column), name, "the value must be a number", hint)
        elif part and not isinstance(column, Factor):
            columns[name] = np.broadcast_to(column, (1, data.batch.row_count))
    for name in filter(None, (start, stop)):
        hint = "Times count from the start of follow-up."
        data.reject_rows(columns[name] < 0, name, "the time is negative", hint)
    if start:
        hint = "A row is at risk after its start, up to its stop. Correct it, or remove the row."
        message = f"the time is not after its start, {start}"
        data.reject_rows(columns[stop] <= columns[start], stop, message, hint)
    codes = columns[event]
    hint = "Write 0 for censored, 1 for the event, and 2 for a declared competing event."
    if (codes == 2).any() and max_code == 1:
        hint = (
            f"Name the event: Surv({stop}, {event} == 1) or Surv({stop}, {event} == 2). "
            "In a spec, the key competing declares a competing event."
        )
    is_unknown = np.isfinite(codes) & ~np.isin(codes, range(max_code + 1))
    if is_unknown.any():
        data.reject_rows(is_unknown, event, f"{codes[is_unknown][0]:g} is not an event code", hint)
    return data


def check_formula_responses(data: Dataset, formulas: Iterable[Formula | None]) -> Dataset:
    """Apply `check_event_times` to each ``Surv()`` whose columns are in `data`.

    The code 2 is a competing event only in the column that a spec would write, ``<stop>_event``.
    Elsewhere it may as well be the event itself, as in R's coding of a status as 1 and 2.
    """
    for formula in formulas:
        if formula and formula.survival:
            names = [reference.name for reference in formula.response_references]
            if all(name in data.batch.columns for name in names):
                response = formula.survival
                stop, event = (format_expression(part).strip("`") for part in response[1:])
                data = check_event_times(data, response, 2 if event == f"{stop}_event" else 1)
    return data
