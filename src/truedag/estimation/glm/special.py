"""Gamma functions, where SciPy's are too slow for every row of every iteration."""

from collections.abc import Callable
from typing import Any

import numpy as np
lazy from scipy.special import gammaln

from truedag.language.values import Array

_SHIFT = 6  # from here up, the asymptotic series are good to about 1e-12


def evaluate_at_counts(
    function: Callable[[Array], tuple[Array, ...]], counts: Array, shift: Array
) -> tuple[Array, ...]:
    """Evaluate ``function(counts + shift)``, by table lookup if the counts are small integers."""
    max_count = counts.max(initial=0)
    if max_count < counts.shape[1] / 2 and np.array_equal(
        integers := counts.astype(np.intp), counts
    ):
        tables = function(np.arange(max_count + 2) + shift)
        indices = integers + np.arange(0, tables[0].size, tables[0].shape[1])[:, None]
        return tuple(table.take(indices) for table in tables)
    return function(counts + shift)


def compute_log_gamma(counts: Array, shift: Any = ((1.0,),)) -> Array:
    """Return log Γ(`counts` + `shift`) for a (replicates, 1) `shift`; by default log(counts!)."""
    return evaluate_at_counts(lambda x: (gammaln(x),), counts, shift)[0]


def compute_polygammas(x: Array) -> tuple[Array, Array]:
    """Digamma and trigamma of positive numbers (Abramowitz and Stegun 6.3.18 and 6.4.12)."""
    # The recurrence takes x + j with x + 5 - j: they sum to `total`, and multiply to `product` + c.
    total = x + (_SHIFT - 1)
    product = x * total
    total += x
    inverses = 1 / product
    squares = inverses * inverses
    for c in (4, 6):
        inverse = product + c
        np.divide(1, inverse, out=inverse)
        inverses += inverse
        inverse *= inverse
        squares += inverse
    x = x + _SHIFT
    r = 1 / x
    q = r * r
    first = np.log(x, out=x)
    first -= _evaluate_series(q, 1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760)
    first -= r / 2 + total * inverses
    second = _evaluate_series(q, 1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730)
    second += 1 + r / 2
    second *= r
    squares *= total * total
    second += squares - 2 * inverses
    return first, second


def _evaluate_series(q: Array, *coefficients: float) -> Array:
    total = q * coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total += coefficient
        total *= q
    return total
