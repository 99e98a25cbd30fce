"""The follow-up that a `Surv()` response describes: validation, strata and time-varying terms."""

from dataclasses import dataclass

import numpy as np

from truedag.errors import TruedagError
from truedag.estimation.design.groups import Groups
from truedag.estimation.design.matrix import build_term_columns, stack_columns
from truedag.estimation.design.model_data import ModelData
from truedag.estimation.design.model_frame import ModelFrame
from truedag.estimation.formula.parser import Formula
from truedag.estimation.formula.terms import Term
from truedag.estimation.survival.risk_sets import EventTimes
from truedag.language.evaluate import require_numeric
from truedag.language.syntax import Expr, Name, format_expression
from truedag.language.values import Array


def check_rows(is_invalid: Array, values: Array, expr: Expr, problem: str, hint: str) -> None:
    """Raise `TruedagError` for the first row where `is_invalid`, with its value of `expr`."""
    if is_invalid.any():
        replicate, row = np.unravel_index(is_invalid.argmax(), is_invalid.shape)
        value = np.broadcast_to(values, is_invalid.shape)[replicate, row]
        message = f"in row {row + 1:,}, {format_expression(expr)} is {value:g}, {problem}"
        raise TruedagError(message, expr.span, hint)


def evaluate_event_times(
    formula: Formula, frame: ModelFrame, weights: Array | None, count: int
) -> EventTimes:
    """Evaluate and validate the response of `formula`, broadcast to `count` replicates.

    Parameters
    ----------
    formula : Formula
        Its response is `Surv()`.
    frame : ModelFrame
    weights : (replicates or 1, rows) array, optional
        Case weights, which are 0 in the rows that `frame` excludes.
    count : int
        The least number of replicates of the result.

    Returns
    -------
    EventTimes
        Without strata.

    Raises
    ------
    TruedagError
        For a negative time, a stop that is not after its start, or an unknown event code.
    """
    response = formula.survival
    assert response
    hint = "Correct it, or drop such rows with where."
    stop, codes = frame.evaluate_column(response.stop), frame.evaluate_column(response.event)
    check_rows(stop < 0, stop, response.stop, "but a time cannot be negative", hint)
    start = None
    if response.start is not None:
        start = frame.evaluate_column(response.start)
        check_rows(start < 0, start, response.start, "but a time cannot be negative", hint)
        problem = f"which is not after {format_expression(response.start)}"
        check_rows((stop <= start) & (frame.ones > 0), stop, response.stop, problem, hint)
    event, competing = codes == 1, codes == 2
    label = format_expression(response.event)
    check_rows(
        (codes != 0) & ~event & ~competing,
        codes,
        response.event,
        "which is not an event code",
        f"Use 0 for censored, 1 for the event and 2 for a competing event, or write {label} == 1.",
    )
    has_competing = competing.any()
    is_derived = isinstance(response.stop, Name) and label == f"{response.stop.name}_event"
    if has_competing and not is_derived and ((codes > 0) == frame.ones).all():
        raise TruedagError(
            f"{label} is 1 or 2 in every row, so 2 may mean the event or a competing event",
            response.event.span,
            f"If 1 means censored, write {label} == 2. If 1 is the event, write {label} == 1.",
        )
    count = max(count, *(len(each) for each in (stop, codes, weights, start) if each is not None))

    def broadcast_array(array: Array) -> Array:
        return np.broadcast_to(array, (count, stop.shape[1]))

    return EventTimes(
        broadcast_array(stop),
        broadcast_array(event),
        weights=None if weights is None else broadcast_array(weights),
        start=None if start is None else broadcast_array(start),
        competing=broadcast_array(competing) if has_competing else None,
    )


@dataclass(frozen=True)
class FollowUp:
    """The intervals at risk, with their covariates.

    Each row is one interval. With a term `after(t)`, it is two: all the rows up to `t` come first,
    and then all the rows from `t` on. An empty interval has a weight of 0.

    Attributes
    ----------
    times : EventTimes
    matrix : (replicates, columns, intervals) array
    offset : (replicates, intervals) array, optional
    strata : Groups, optional
        Of the rows.
    """

    times: EventTimes
    matrix: Array
    offset: Array | None
    strata: Groups | None

    @classmethod
    def from_data(cls, data: ModelData) -> FollowUp:
        """Evaluate the response, strata and time-varying terms of `data`."""
        design, frame, formula = data.design, data.frame, data.design.formula
        strata = _evaluate_strata(formula, frame)
        count = max(1 if strata is None else len(strata), *map(len, design.columns))
        times = evaluate_event_times(formula, frame, data.prior_weights, count)
        shape = times.stop.shape
        codes = None if strata is None else np.broadcast_to(strata.codes, shape)
        offset = None if design.offset is None else np.broadcast_to(design.offset, shape)
        if formula.onset is None:
            matrix = stack_columns([np.broadcast_to(column, shape) for column in design.columns])
            return cls(
                EventTimes(times.stop, times.event, times.weights, times.start, codes),
                matrix,
                offset,
                strata,
            )

        expr = Name(formula.onset, span=formula.response.span)
        onset = np.where(frame.ones > 0, require_numeric(frame(expr), expr), np.nan)
        check_rows(
            onset < 0,
            onset,
            expr,
            "but a time cannot be negative",
            "Use 0 for an onset before follow-up.",
        )
        start = np.zeros(shape) if times.start is None else times.start
        split = np.fmax(np.fmin(onset, times.stop), start)
        weights = np.ones(shape) if times.weights is None else times.weights
        is_exposed = split < times.stop
        is_unexposed = split > start
        times = EventTimes(
            np.hstack([split, times.stop]),
            np.hstack([times.event & ~is_exposed & is_unexposed, times.event & is_exposed]),
            np.hstack([weights * is_unexposed, weights * is_exposed]),
            np.hstack([start, split]),
            None if codes is None else np.tile(codes, 2),
        )
        matrix = np.concatenate(
            [_build_matrix_at(data, value, shape) for value in (np.nan, 0.0)], 2
        )
        return cls(times, matrix, None if offset is None else np.tile(offset, 2), strata)


def _build_matrix_at(data: ModelData, onset_time: float, shape: tuple[int, ...]) -> Array:
    """Return the design matrix with the argument of `after()` set to `onset_time`."""
    design, onset = data.design, data.design.formula.onset
    assert onset
    frame = data.frame.with_counterfactual({onset: np.full((1, 1), onset_time)}, None)
    columns = list(design.columns)
    for term, indices in design.term_indices.items():
        if isinstance(term, Term) and any(one.name == onset for one in term.references):
            values = build_term_columns(design.formula, frame, term).values()
            for index, column in zip(indices, values, strict=True):
                columns[index] = column
    return stack_columns([np.broadcast_to(column, shape) for column in columns])


def _evaluate_strata(formula: Formula, frame: ModelFrame) -> Groups | None:
    strata = None
    for expr in formula.strata:
        groups = Groups.from_column(frame.to_categorical(frame(expr)))
        strata = (
            groups
            if strata is None
            else Groups.from_column(strata.codes * groups.count + groups.codes)
        )
    return strata


def sum_intervals(values: Array, row_count: int) -> Array:
    """Sum the last axis of `values` over the intervals of each of `row_count` rows."""
    if values.shape[-1] == row_count:
        return values
    return values[..., :row_count] + values[..., row_count:]
