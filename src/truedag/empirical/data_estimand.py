"""The estimand of a question that is asked of real data."""

from dataclasses import replace
from typing import Any

import numpy as np

from truedag.empirical.column_binding import BoundData
from truedag.empirical.expressions import evaluate_expression
from truedag.empirical.records import EstimandRecord
from truedag.errors import TruedagError, format_list
from truedag.estimand.definition import Contrast, Estimand
from truedag.estimation.formula.references import find_references
from truedag.language.syntax import Expr, Number
from truedag.language.values import Factor
from truedag.messages.estimand import (
    describe_estimand,
    describe_intervention,
    describe_outcome,
    format_contrast_value,
    name_estimand,
)
from truedag.spec.nodes import Node

_MAX_SCALE_POINTS = 11  # an integer exposure with no more values is taken to be bounded by them


def build_data_estimand(bound: BoundData) -> Estimand:
    """Build the question's estimand, with the default contrast and scale taken from the data."""
    spec, question = bound.spec, bound.spec.question
    assert question

    def get_equation(node: Node) -> Expr:
        if node.function:
            message = f"{node.name} changes with the exposure, by a Python function"
            raise spec.source_map.build_error(
                ("nodes", node.name), message, "Write it as an equation."
            )
        return bound.inline_scaling(node.equation)

    scale = question.resolve_scale(bound.variable_types)
    estimand = spec.build_estimand(_resolve_contrasts(bound), scale, get_equation)
    _check_population(bound, estimand)
    # Unless the spec draws the outcome as a count out of trials, each trial is an individual.
    formulas = (candidate.formula for candidate in spec.candidates.values())
    is_aggregated = any(formula and formula.binomial_counts for formula in formulas)
    return replace(
        estimand, per_trial=is_aggregated and bound.variable_types[question.outcome].trials is None
    )


def _check_population(bound: BoundData, estimand: Estimand) -> None:
    population, batch = estimand.population, bound.batch
    if not (population and (condition := population.condition)):
        return
    if all(reference.name in batch.columns for reference in find_references(condition)):
        is_member = np.asarray(evaluate_expression(batch, condition)) > 0
        if not is_member.any():
            message = f"the population {population.text} has no rows in the data"
            raise TruedagError(message, hint="Check the condition against the table's values.")


def _resolve_contrasts(bound: BoundData) -> dict[str, Contrast]:
    """Resolve the contrasts as a study does, but compare a two-valued exposure at its values."""
    spec, columns = bound.spec, bound.batch.columns
    assert spec.question

    def get_values(name: str) -> Any:
        measurements = (other for other in spec.observed if spec.nodes[other].measures == name)
        column = columns.get(name if name in columns else next(measurements, ""), np.zeros(1))
        return np.zeros(1) if isinstance(column, Factor) else column[np.isfinite(column)]

    for name in filter(columns.__contains__, (*spec.question.exposures, spec.question.outcome)):
        levels, values = bound.variable_types[name].levels, get_values(name)
        if len(levels) == 1 or (not levels and len(values) and np.ptp(values) == 0):
            constant = levels[0] if levels else f"{values[0]:g}"
            raise TruedagError(f"{name} is {constant} in every row, so nothing can be compared")
    for name in spec.question.exposures:
        levels = bound.variable_types[name].levels
        if len(levels) > 2 and spec.source_graph and not spec.question.table.contrast:
            message = f"{name} has the levels {format_list(levels)}, so two of them must be named"
            raise TruedagError(message, hint=f"Pass --contrast {levels[0]},{levels[-1]}.")
    variable_types = dict(bound.variable_types)
    for name in spec.question.exposures if spec.source_graph else ():
        support = np.unique(get_values(name))
        if variable_types[name].is_integer and 2 < len(support) <= _MAX_SCALE_POINTS:
            variable_types[name] = replace(variable_types[name], low=support[0], high=support[-1])
    contrasts = spec.question.resolve_contrasts(
        variable_types, lambda name: float(get_values(name).std()), get_values
    )
    for name in () if spec.question.table.contrast else spec.question.exposures:
        values = get_values(name)
        low, high = float(values.min()), float(values.max())
        if low < high and np.all((values == low) | (values == high)):
            contrasts[name] = Number(low), Number(high)
    return contrasts


def build_estimand_record(bound: BoundData, estimand: Estimand) -> EstimandRecord:
    """Return the stored form of `estimand`, with its description."""
    low, high = next(iter(estimand.contrasts.values()))
    outcome_type, change = bound.variable_types[estimand.outcome], describe_intervention(estimand)
    outcome = describe_outcome(estimand, outcome_type).rstrip(",")
    if estimand.per_trial:
        per_trial_type = replace(outcome_type, low=0, high=1, is_integer=True)
        outcome = f"{describe_outcome(estimand, per_trial_type).rstrip(',')} in one trial"
    words = f"The effect of {change[0].lower()}{change[1:]} on {outcome}."
    return EstimandRecord(
        estimand.exposures,
        estimand.outcome,
        estimand.effect,
        estimand.scale,
        (format_contrast_value(low), format_contrast_value(high)),
        estimand.horizon,
        describe_estimand(estimand, outcome_type)
        if estimand.population or estimand.mediators
        else words,
        name_estimand(estimand, outcome_type),
        estimand.population.text if estimand.population else None,
        estimand.mediators,
        estimand.conditional,
        estimand.summary.value,
        estimand.time_horizon,
    )
