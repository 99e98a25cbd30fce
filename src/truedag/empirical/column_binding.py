"""Binding a spec's variables to the columns of a real table."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from truedag.distributions.base import Process
from truedag.empirical.event_times import check_event_times, check_formula_responses
from truedag.empirical.expressions import evaluate_expression
from truedag.errors import TruedagError, format_list
from truedag.estimation.batch import Batch
from truedag.estimation.design.model_frame import get_series
from truedag.estimation.formula.parser import SurvivalResponse
from truedag.io.column_parsing import parse_boolean_levels
from truedag.io.dataset import Dataset, infer_variable_type, read_dataset
from truedag.io.options import ReadOptions
from truedag.io.plausibility import MISSING_CODES
from truedag.io.table import ColumnSelection
from truedag.language.syntax import Call, Expr, Infix, Name, Number, map_children, walk_tree
from truedag.language.values import Column, Factor
from truedag.spec.equations import find_draws, find_equation_references
from truedag.spec.model import Spec
from truedag.spec.nodes import Node
from truedag.spec.overrides import declare_event_outcome
from truedag.spec.variable_types import BINARY, REAL, VariableType


@dataclass(frozen=True, eq=False)
class BoundData:
    """A spec with the table that holds its variables."""

    spec: Spec
    data: Dataset
    variable_types: Mapping[str, VariableType]  # as declared, unless the data contradict it

    @property
    def batch(self) -> Batch:
        """The table's columns."""
        return self.data.batch

    def list_unexplained_missing(self, names: Iterable[str]) -> list[str]:
        """Return the incomplete columns among `names` that have no `missing` key in the spec."""
        nodes, incomplete = self.spec.nodes, self.batch.incomplete_columns
        return [
            name
            for name in dict.fromkeys(names)
            if name in incomplete and not (name in nodes and nodes[name].missing)
        ]

    def inline_scaling(self, expr: Expr) -> Expr:
        """Replace each `standardize` and `center` in `expr` with the data's mean and sd."""
        if not (isinstance(expr, Call) and expr.function in ("standardize", "center")):
            return map_children(expr, self.inline_scaling)
        values = np.asarray(evaluate_expression(self.batch, expr.arguments[0]))
        sd = np.nanstd(values, ddof=1) if expr.function == "standardize" else 1
        inner = self.inline_scaling(expr.arguments[0])
        centered = Infix((inner, Number(float(np.nanmean(values)))), ("-",))
        return Infix((centered, Number(float(sd))), ("/",))


def bind_columns(
    spec: Spec, source: Any, options: ReadOptions, latent: Iterable[str] = ()
) -> BoundData:
    """Read the spec's variables from the table `source`.

    Every observed node needs a column, unless it is a transform or only selects rows. The nodes in
    `latent` are read too if the table has them.
    """
    if spec.document.get("do"):
        message = "a model with interventions cannot be compared with real data"
        raise spec.source_map.build_error(("do",), message, "Use the model without its [do] table.")
    references = [reference for entry in spec.candidates.values() for reference in entry.references]
    ordered = (
        any(is_serial(node) or node.terminal for node in spec.nodes.values())
        or any(reference.lag for reference in references)
        or any(entry.table.se == "hac" for entry in spec.candidates.values())
        or bool(spec.question and spec.question.horizon)
    )
    needs_time = (
        ordered or spec.is_temporal or any(reference.name == "time" for reference in references)
    )
    omissible = {
        name for name, node in spec.nodes.items() if _is_transform(node)
    } | spec.dag.selected
    required = [name for name in (*spec.groups, *spec.observed) if name not in omissible]
    if not spec.source_graph:
        required += [name for name, node in spec.derived_columns.items() if node in required]
    event_name = f"{spec.question.outcome}_event" if spec.source_graph and spec.question else ""
    optional = [
        *spec.observed,
        *filter(None, [event_name]),
        *latent,
        *(["time"] if needs_time and "time" not in spec.nodes else []),
    ]
    selection = ColumnSelection(
        required,
        optional,
        "A node that was not measured must be marked as latent.",
        levels={
            name: kind.levels for name in spec.nodes if (kind := spec.variable_types[name]).levels
        },
        values={name: _list_declared_codes(spec, node) for name, node in spec.nodes.items()},
        factors=[reference.name for reference in references if reference.role == "factor"],
        identifiers=[reference.name for reference in references if reference.role == "group"],
    )
    data = read_dataset(
        source,
        selection,
        options,
        groups={name: group.outer for name, group in spec.groups.items()},
        series=next((name for name, group in spec.groups.items() if group.series), None),
        ordered=ordered and "time" not in {*spec.nodes, *spec.groups},  # else not a time index
    )
    data = _derive_event_column(spec, data)
    if event_name in data.batch.columns and event_name not in spec.variable_types:
        return bind_columns(declare_event_outcome(spec), source, options, latent)
    data = _recode_boolean_columns(spec, data)
    for name in spec.variable_types:  # parents first
        node, columns = spec.nodes.get(name), data.batch.columns
        if node and _is_transform(node) and name in optional and name not in columns:
            data = data if name in spec.dag.selected else _compute_transform(data, node)
    data = _apply_terminal_events(spec, _apply_selection(spec, _check_event_nodes(spec, data)))
    data = check_formula_responses(data, (entry.formula for entry in spec.candidates.values()))
    variable_types, notes = {**spec.variable_types, **dict.fromkeys(spec.dag.selected, BINARY)}, []
    for name, column in data.batch.columns.items():
        if name in spec.nodes or name in spec.groups:
            variable_types[name], note = _reconcile_type(spec, name, column)
            notes += note
    data = replace(data, notes=(*data.notes, *notes))
    integer_columns = frozenset(
        name for name in data.batch.columns if variable_types.get(name, REAL).is_integer
    )
    return BoundData(
        spec,
        replace(data, batch=replace(data.batch, integer_columns=integer_columns)),
        variable_types,
    )


def _derive_event_column(spec: Spec, data: Dataset) -> Dataset:
    """Give a bare graph's outcome the event column that a candidate's ``Surv()`` implies."""
    outcome = spec.question.outcome if spec.source_graph and spec.question else None
    if outcome is None or f"{outcome}_event" in data.batch.columns:
        return data
    for candidate in spec.candidates.values():
        response = candidate.formula.survival if candidate.formula else None
        if response and response.stop == Name(outcome):
            data = check_formula_responses(data, [candidate.formula])
            codes = np.asarray(evaluate_expression(data.batch, response.event))
            events = np.where(np.isnan(codes), np.nan, codes == 1)
            return data.with_columns({f"{outcome}_event": events})
    if spec.variable_types[outcome].is_event_time:
        message = f"{data.file or 'the table'} has no column {outcome}_event"
        raise TruedagError(message, hint="It is 1 for an event, and 0 for a censored time.")
    return data


def _list_declared_codes(spec: Spec, node: Node) -> set[float]:
    """Return the conventional missing-value codes that the equation of `node` gives as data."""
    if spec.source_graph:
        return set()
    support = spec.variable_types[node.name]
    literals = {abs(part.value) for part in walk_tree(node.equation) if isinstance(part, Number)}
    # An unbounded count reaches 9 easily, but a detached 999 is still suspect.
    low, high = (
        bound if np.isfinite(bound) else np.sign(bound) * 9 for bound in (support.low, support.high)
    )
    return {
        code
        for code in MISSING_CODES
        if abs(code) in literals - {1} or (support.is_integer and low <= code <= high)
    }


def is_serial(node: Node) -> bool:
    """Return whether a node's equation depends on earlier rows."""
    processes = (isinstance(draw.source, Process) for draw in find_draws(node.equation))
    return any(reference.lag for reference in node.references) or any(processes)


def _is_transform(node: Node) -> bool:
    is_deterministic = not (node.is_random or node.function or node.measures)
    return is_deterministic and len(node.references) == 1 and node.references[0].is_same_row


def _recode_boolean_columns(spec: Spec, data: Dataset) -> Dataset:
    """Convert yes/no factors to 1 and 0 where the spec's node is binary."""
    for name, column in data.batch.columns.items():
        binary = (
            not spec.source_graph and name in spec.nodes and spec.variable_types[name].is_binary
        )
        if (
            binary
            and isinstance(column, Factor)
            and (values := parse_boolean_levels(column)) is not None
        ):
            data = data.with_columns({name: values})
    return data


def _compute_transform(data: Dataset, node: Node) -> Dataset:
    if node.references[0].name in data.batch.columns:
        note = f"There is no column {node.name}, so it is computed from {node.references[0].name}."
        return data.with_columns({node.name: evaluate_expression(data.batch, node.equation)}, note)
    if node.latent:
        return data
    message = f"{data.file or 'the table'} has no column {node.name}"
    raise TruedagError(message, hint="A node that was not measured must be marked as latent.")


def _apply_selection(spec: Spec, data: Dataset) -> Dataset:
    """Mask the rows that fail `select`, since the verdicts assume that it holds."""
    condition, batch = spec.select, data.batch
    if (
        condition is None
        or any(find_draws(condition))
        or any(item.name not in batch.columns for item in find_equation_references(condition))
    ):
        return data
    if isinstance(is_selected := evaluate_expression(batch, condition), Factor):
        message = f"the data have the levels {format_list(is_selected.levels)} for this condition"
        raise spec.source_map.build_error(
            ("select",), message, "Write 1 and 0, or yes and no, in the table."
        )
    return data.exclude_rows(is_selected == 0, f"by select: {spec.document['select']}")


def _check_event_nodes(spec: Spec, data: Dataset) -> Dataset:
    for name, node in spec.nodes.items():
        if node.event_time and f"{name}_event" in data.batch.columns:
            start = Name(f"{name}_entry") if node.event_time.entry else None
            response = SurvivalResponse(start, Name(name), Name(f"{name}_event"))
            data = check_event_times(data, response, 2 if node.event_time.competing else 1)
    return data


def _apply_terminal_events(spec: Spec, data: Dataset) -> Dataset:
    """Mask the rows of a series after its first terminal event, which are no longer at risk."""
    for name, column in data.batch.columns.items():
        if name in spec.nodes and spec.nodes[name].terminal and not isinstance(column, Factor):
            events = pd.Series(column[0] == 1)
            earlier = events.groupby(get_series(data.batch).codes).cumsum() - events
            data = data.exclude_rows(earlier.to_numpy()[None] > 0, f"as they follow a {name} of 1")
    return data


def _reconcile_type(spec: Spec, name: str, column: Column) -> tuple[VariableType, list[str]]:
    inferred, declared = infer_variable_type(column), spec.variable_types[name]
    if declared.is_event_time:
        return declared, []
    if spec.source_graph or name in spec.groups or spec.nodes[name].function or declared.levels:
        return inferred, []
    if isinstance(column, Factor):
        note = f"{name} is a number in the spec, but has the levels {format_list(column.levels)}."
        return inferred, [] if declared.is_binary and len(column.levels) == 2 else [note]
    if inferred.is_binary and not declared.is_integer:
        return inferred, []
    values = column[np.isfinite(column)]
    inside = np.all((values >= declared.low) & (values <= declared.high))
    edge = declared.source_family in ("gamma", "beta") and np.isin(values, (0, declared.high)).any()
    if inside and not edge and (inferred.is_integer or not declared.is_integer):
        return declared, []
    return inferred, [
        f"{name} has values outside its equation's support, so the column sets its family."
    ]
