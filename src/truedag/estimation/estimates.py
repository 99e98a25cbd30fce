"""The output of every estimator: one value per replicate."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import numpy as np
lazy from scipy.special import ndtri, stdtrit

from truedag.language.values import Array


class Failure(IntEnum):
    """The reason why a replicate has no estimate."""

    NONE = 0
    NO_CONVERGENCE = 1
    SEPARATION = 2
    COLLINEAR = 3
    TOO_FEW_ROWS = 4
    NOT_FINITE = 5  # such as a prediction outside the scale's range
    RAISED = 6  # a user's function raised an exception
    NOT_IDENTIFIED = 7
    NO_EVENTS = 8


@dataclass(frozen=True)
class Estimate:
    """One quantity in each replicate.

    Attributes
    ----------
    value, se : (replicates,) array
        `se` is NaN where the estimator has none.
    df : (replicates,) array or None
        The degrees of freedom of a t interval; None for a normal one.
    low, high : (replicates,) array or None
        The estimator's own 95% interval, which replaces the t or normal one.
    """

    value: Array
    se: Array
    df: Array | None = None
    low: Array | None = None
    high: Array | None = None


@dataclass(frozen=True)
class Estimates:
    """Everything that a study records of one candidate on one batch.

    Attributes
    ----------
    failure : (replicates,) int8 array
        `Failure` codes. The other values of a failed replicate are undefined.
    row_counts : (replicates,) array
        The number of fitted rows.
    effect : Estimate or None
        The estimand, if there is one.
    terms : mapping of str to Estimate
        Those of the requested coefficients and parameters that the estimator has.
    coefficient : (replicates,) array or None
        The exposure's coefficient, if it enters as one linear term.
    aic : (replicates,) array or None
    statistics : mapping of str to (replicates,) array
        The estimator's diagnostics, such as "effective_rows" or "first_stage_f".
    detail : str
        The cause of a failure, where the code is not specific enough.
    """

    failure: Array
    row_counts: Array
    effect: Estimate | None = None
    terms: Mapping[str, Estimate] = field(default_factory=dict)
    coefficient: Array | None = None
    aic: Array | None = None
    statistics: Mapping[str, Array] = field(default_factory=dict)
    detail: str = ""


def compute_interval(estimate: Estimate, level: float = 0.95) -> tuple[Array, Array]:
    """Return the estimator's own interval, or else the t or normal one at `level`."""
    if estimate.low is not None and estimate.high is not None:
        return estimate.low, estimate.high
    critical = ndtri(0.5 + level / 2)
    if (df := estimate.df) is not None:
        # The quantile is slow, and most replicates share their degrees of freedom.
        distinct, inverse = (
            (df[:1], 0) if np.all(df == df[0]) else np.unique(df, return_inverse=True)
        )
        critical = stdtrit(distinct, 0.5 + level / 2)[inverse]
    with np.errstate(invalid="ignore"):
        half_width = critical * estimate.se
        return estimate.value - half_width, estimate.value + half_width


def concatenate_estimates(parts: Sequence[Estimates]) -> Estimates:
    """Concatenate consecutive batches. A quantity that some of them lack is NaN in those."""
    if len(parts) == 1:
        return parts[0]
    sizes = [len(part.failure) for part in parts]

    def concatenate_arrays(values: Sequence[Array | None], fill_value: float = np.nan) -> Any:
        if all(value is None for value in values):
            return None
        pairs = zip(values, sizes, strict=True)
        return np.concatenate([np.full(size, fill_value) if v is None else v for v, size in pairs])

    def concatenate_estimate(estimates: Sequence[Estimate | None]) -> Any:
        fill_value = {"value": np.nan, "se": np.nan, "df": np.inf, "low": np.nan, "high": np.nan}
        columns = (
            concatenate_arrays([getattr(item, key, None) for item in estimates], fill_value[key])
            for key in fill_value
        )
        return Estimate(*columns) if any(estimates) else None

    terms = dict.fromkeys(term for part in parts for term in part.terms)
    statistics = dict.fromkeys(key for part in parts for key in part.statistics)
    return Estimates(
        concatenate_arrays([part.failure for part in parts]),
        concatenate_arrays([part.row_counts for part in parts]),
        concatenate_estimate([part.effect for part in parts]),
        {term: concatenate_estimate([part.terms.get(term) for part in parts]) for term in terms},
        concatenate_arrays([part.coefficient for part in parts]),
        concatenate_arrays([part.aic for part in parts]),
        {
            key: concatenate_arrays([part.statistics.get(key) for part in parts])
            for key in statistics
        },
        next((part.detail for part in parts if part.detail), ""),
    )


def add_failure(failure: Array, where: Any, code: Array | Failure) -> Array:
    """Return `failure` with `code` in the replicates of `where` that had not already failed."""
    return np.where((failure == 0) & where, code, failure).astype(np.int8)
