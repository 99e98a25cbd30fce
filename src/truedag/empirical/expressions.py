"""Evaluating parts of a spec's equations on real data."""

import numpy as np

from truedag.estimation.batch import Batch
from truedag.estimation.design.model_frame import ModelFrame
from truedag.estimation.formula.references import find_references
from truedag.language.syntax import Call, Expr, map_children
from truedag.language.values import Column, Factor, set_missing


def _convert_to_formula_syntax(expr: Expr) -> Expr:
    """Rewrite the lags and group means of an equation as a formula spells them."""
    match expr:
        case Call("lag", (name, steps, _)):
            return Call("lag", (name, steps), span=expr.span)
        case Call("group_mean", arguments):
            return Call("between", arguments, span=expr.span)
    return map_children(expr, _convert_to_formula_syntax)


def evaluate_expression(batch: Batch, expr: Expr) -> Column:
    """Evaluate a draw-free expression on `batch`. The result is missing where an input is."""
    expr = _convert_to_formula_syntax(expr)
    with np.errstate(all="ignore"):
        frame = ModelFrame.from_batch(batch, find_references(expr))
        value = frame(expr)
        column = value if isinstance(value, Factor) else frame.mask_values(value, expr)
    return column if frame.mask is None else set_missing(column, ~frame.mask)
