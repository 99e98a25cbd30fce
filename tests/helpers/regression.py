"""Short ways to build batches, questions and regressions from arrays and text."""

import numpy as np

from truedag.estimand.definition import Estimand
from truedag.estimation.batch import Batch
from truedag.estimation.formula.parser import parse_formula
from truedag.estimation.regression import Regression
from truedag.language.parser import parse_expression
from truedag.language.values import Factor, is_missing


def make_batch(mask=None, series=None, **columns):
    columns = {
        name: column if isinstance(column, Factor) else np.atleast_2d(np.asarray(column, float))
        for name, column in columns.items()
    }
    shapes = [getattr(column, "codes", column).shape for column in columns.values()]
    incomplete = frozenset(name for name, column in columns.items() if is_missing(column).any())
    return Batch(columns, *np.broadcast_shapes(*shapes), mask, incomplete, series=series)


def make_estimand(low="x", high="x + 1", transforms=(), **options):
    """The effect of x on y."""
    transforms = {name: parse_expression(text) for name, text in dict(transforms).items()}
    return Estimand(
        {"x": (parse_expression(low), parse_expression(high))},
        "y",
        transforms=transforms,
        **options,
    )


def make_regression(formula, family="gaussian", **options):
    options |= {
        key: parse_expression(options[key]) for key in ("where", "weights") if key in options
    }
    return Regression(parse_formula(formula), family, **options)
