"""A fitted design at both ends of a contrast, for any model with a linear predictor."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from truedag.errors import TruedagError
from truedag.estimation.design.bases import build_spline_basis
from truedag.estimation.design.matrix import (
    Design,
    build_term_columns,
    compute_offset,
    find_unseen_levels,
    get_factor_levels,
)
from truedag.estimation.design.model_frame import ModelFrame
from truedag.estimation.estimates import Failure, add_failure
from truedag.estimation.inference.contrast_plan import ContrastPlan
from truedag.estimation.inference.fitted_model import RowAverage
from truedag.estimation.linalg.cross_products import sum_rows
from truedag.estimation.linalg.orthogonalization import depends_on_directions
from truedag.estimation.linalg.precision import match_precision
from truedag.estimation.solution import Solution
from truedag.language.syntax import Name, Number, collect_names, format_expression
from truedag.language.values import Array


@dataclass(eq=False)
class CounterfactualDesign:
    """The parts of a design that differ from the fitted one at one end of a contrast.

    Attributes
    ----------
    frame : ModelFrame
    columns : dict of int to (replicates or 1, rows or 1) array
        The changed columns, by index.
    offset : array or None
        None unless the contrast changes it.
    has_unseen_level : bool or (replicates,) bool array
        Whether the contrast needs a factor level that had no fitted rows.
    """

    frame: ModelFrame
    columns: dict[int, Array]
    offset: Array | None
    has_unseen_level: Any

    @classmethod
    def from_design(cls, design: Design, plan: ContrastPlan, side: int) -> CounterfactualDesign:
        """Evaluate the terms of `plan` at the low (`side` 0) or high (1) end of its contrast."""
        estimand, formula = plan.estimand, design.formula
        term = None if formula.random else plan.linear_term  # random slopes need the changed frame
        if term and isinstance(name := term.parts[0], Name):
            value, indices = estimand.contrasts[name.name][side], design.term_indices[term]
            if isinstance(value, Number) and get_factor_levels(design.frame, name) is None:
                # The most common case: one numeric column is set to a constant.
                return cls(
                    design.frame, {indices[0]: np.full((1, 1), value.value, float)}, None, False
                )
        exposures = estimand.evaluate_contrast(design.frame.batch.columns, side)
        frame = design.frame.with_counterfactual(exposures, estimand)
        columns: dict[int, Array] = {}
        for term in plan.terms:
            values = map(_compress_constant, build_term_columns(formula, frame, term).values())
            columns.update(zip(design.term_indices[term], values, strict=True))
        for smooth in plan.smooths:
            basis = build_spline_basis(frame, smooth)
            columns.update(zip(design.term_indices[smooth], basis, strict=True))
        has_unseen_level: Any = False
        is_shift = any(collect_names(contrast[side]) for contrast in estimand.contrasts.values())
        for part, levels, rows in find_unseen_levels(frame, plan.terms):
            # A shift leaves the observed levels in every data set; a named level only by chance.
            if levels.numeric_values is not None and rows.any() and is_shift:
                raise TruedagError(
                    f"the contrast takes {format_expression(part)} to a level that the data lack",
                    part.span,
                    "Name two of its levels in [question], as in contrast = [0, 1].",
                )
            has_unseen_level = has_unseen_level | rows.any(1)
        offset = compute_offset(formula, frame) if plan.changes_offset else None
        return cls(frame, columns, offset, has_unseen_level)


def _compress_constant(column: Array) -> Array:
    is_constant = len(column) == 1 and (column == column[0, 0]).all()
    return np.asarray(column[:, :1] if is_constant else column, float)


class ContrastDesign:
    """The linear predictor of a fitted design at both ends of a contrast.

    Parameters
    ----------
    design : Design
    plan : ContrastPlan

    Attributes
    ----------
    low, high : CounterfactualDesign
    """

    def __init__(self, design: Design, plan: ContrastPlan) -> None:
        self.design = design
        self.low, self.high = (CounterfactualDesign.from_design(design, plan, i) for i in (0, 1))

    @cached_property
    def differences(self) -> dict[int, Array]:
        """The high end less the low end, for each changed column by its index."""
        return {j: column - self.low.columns[j] for j, column in self.high.columns.items()}

    def compute_predictors(self, eta: Array, beta: Array) -> tuple[Array, Array]:
        """Return the linear predictor at the low and the high end, from the fitted `eta`."""
        beta = match_precision(beta, eta)
        for j in self.low.columns:
            eta = eta - self.design.columns[j] * beta[:, j, None]
        if self.low.offset is not None:
            eta = eta - self.design.offset
        low, high = (
            _add_columns(eta if end.offset is None else eta + end.offset, end.columns, beta)
            for end in (self.low, self.high)
        )
        return low, high

    def compute_difference(self, beta: Array) -> Array:
        """Return the high linear predictor less the low one, as (replicates, rows or 1)."""
        difference = _add_columns(np.zeros((len(beta), 1)), self.differences, beta)
        if self.low.offset is not None:
            difference = difference + (self.high.offset - self.low.offset)
        return difference

    def compute_gradient(self, low_weights: Array, high_weights: Array) -> Array:
        """Differentiate a weighted sum of both linear predictors by the coefficients.

        Parameters
        ----------
        low_weights, high_weights : (replicates, rows) array

        Returns
        -------
        (replicates, columns) array
        """
        weights = low_weights + high_weights
        gradient = np.empty((len(weights), len(self.design.columns)))
        for j, column in enumerate(self.design.columns):
            if j in self.low.columns:
                gradient[:, j] = sum_rows(self.low.columns[j], low_weights)
                gradient[:, j] += sum_rows(self.high.columns[j], high_weights)
            else:
                gradient[:, j] = sum_rows(column, weights)
        return gradient

    def average_differences(self, average: RowAverage, *, absolute: bool = False) -> Array:
        """Return each column's mean difference, or mean absolute one, as (replicates, columns)."""
        count = max([len(average.total), *map(len, self.differences.values())])
        means = np.zeros((count, len(self.design.columns)))
        for j, difference in self.differences.items():
            means[:, j] = average(np.abs(difference) if absolute else difference)
        return means

    def check_estimability(self, solution: Solution, average: RowAverage) -> Array:
        """Return the failure codes of `solution`, with those that affect this contrast added."""
        has_unseen_level = self.low.has_unseen_level | self.high.has_unseen_level
        failure = add_failure(solution.failure, has_unseen_level, Failure.COLLINEAR)
        if solution.is_regular:
            return failure
        contrast = self.average_differences(average)
        magnitude = self.average_differences(average, absolute=True)
        return check_contrast(solution, failure, contrast, magnitude, list(self.differences))


def _add_columns(total: Array, columns: dict[int, Array], beta: Array) -> Array:
    for j, column in columns.items():
        if column.size > 1 or column.item():
            total = total + match_precision(column, total) * beta[:, j, None]
    return total


def check_contrast(
    solution: Solution, failure: Array, contrast: Array, magnitude: Array, indices: list[int]
) -> Array:
    """Add collinearity and separation to `failure` where they affect ``contrast @ beta``.

    Parameters
    ----------
    solution : Solution
    failure : (replicates,) int8 array
    contrast, magnitude : (replicates or 1, columns) array
        `magnitude` bounds the terms that were summed to give each entry of `contrast`.
    indices : list of int
        The columns that the contrast changes.

    Returns
    -------
    (replicates,) int8 array
    """
    if solution.null_directions is not None:
        is_collinear = depends_on_directions(solution.null_directions, contrast, magnitude)
        is_collinear = is_collinear | (solution.aliased[:, indices].all(1) & bool(indices))
        failure = add_failure(failure, is_collinear, Failure.COLLINEAR)
    if solution.separation_directions is not None:
        is_separated = depends_on_directions(solution.separation_directions, contrast, magnitude)
        failure = np.where(is_separated & (failure == Failure.NO_CONVERGENCE), 0, failure)
        failure = add_failure(failure, is_separated, Failure.SEPARATION)
    return failure
