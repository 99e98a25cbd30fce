"""A formula's response and weights on the fitted rows, checked against its family."""

import numpy as np

from truedag.errors import TruedagError, format_list
from truedag.estimation.design.matrix import Design
from truedag.estimation.design.model_data import ModelData
from truedag.estimation.design.model_frame import ModelFrame
from truedag.estimation.glm.families.base import Family
from truedag.language.syntax import Expr, Name, format_expression
from truedag.language.values import Array, Factor


def build_model_data(design: Design, family: Family, weights: Expr | None) -> ModelData:
    """Evaluate the response and `weights` on the rows of `design`.

    Raises
    ------
    TruedagError
        If a weight or count is negative, or a response is outside the support of `family`.
    """
    frame, formula = design.frame, design.formula
    prior_weights = None if weights is None else _evaluate_non_negative(frame, weights, "a weight")
    if formula.binomial_counts:
        successes, failures = (
            _evaluate_non_negative(frame, expr, "a count") for expr in formula.binomial_counts
        )
        trials = successes + failures
        y = successes / np.where(trials > 0, trials, 1)
        return ModelData(
            design, y, trials if prior_weights is None else trials * prior_weights, trials
        )
    response, key = formula.survival.stop if formula.survival else formula.response, None
    if isinstance(response, Name) and isinstance(value := frame(response), Factor):
        y = frame.mask_values(_encode_factor(value, response, family), response)
    else:
        y = frame.evaluate_column(response)
        key = response.name if isinstance(response, Name) else None
    if family.support_hint and (response, family.name) not in frame.cache:
        is_valid = (
            family.is_in_support(y) if frame.mask is None else family.is_in_support(y) | ~frame.mask
        )
        if not is_valid.all():
            raise TruedagError(
                f"a {family.name} response must be {family.support}, but "
                f"{format_expression(response)} is not in {frame.format_row_fraction(~is_valid)}",
                response.span,
                family.support_hint,
            )
        frame.cache[response, family.name] = True
    return ModelData(design, y, prior_weights, response_key=key)


def _evaluate_non_negative(frame: ModelFrame, expr: Expr, description: str) -> Array:
    values = frame.evaluate_column(expr)
    if values.min(initial=0) < 0:
        raise TruedagError(
            f"{format_expression(expr)} is negative in {frame.format_row_fraction(values < 0)}, "
            f"which {description} cannot be",
            expr.span,
            "Correct it, or drop those rows with where.",
        )
    return values


def _encode_factor(factor: Factor, response: Name, family: Family) -> Array:
    """Number the levels from 0, so that the second of two is a success, as in R."""
    if family.is_ordinal or (len(factor.levels) == 2 and family.is_binomial):
        return factor.codes.astype(float)
    level = factor.levels[-1] if factor.levels else "level"
    example = f'I({format_expression(response)} == "{level}")'
    raise TruedagError(
        f"{response.name} has the levels {format_list(factor.levels)}, "
        f"so it cannot be a {family.name} response",
        response.span,
        f'Model one level with family = "binomial": {example} ~ …',
    )
