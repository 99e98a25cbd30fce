"""Curves that an estimator or the true model gives for plotting."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray


class CurveKind(StrEnum):
    """The plot that a curve belongs to. Each value is also a `kind` of `plot`."""

    EVENT_STUDY = "event_study"
    DISCONTINUITY = "discontinuity"
    BALANCE = "balance"
    SURVIVAL = "survival"


@dataclass(frozen=True)
class Curve:
    """One series of a plot.

    Attributes
    ----------
    kind : CurveKind
    label : str
        The series within its plot: an exposure level, a side of the cutoff, "before" or "after".
    x : tuple of float or str
        Event times, values of the running variable, covariate names or follow-up times.
    y : tuple of float or None
        One value for each `x`; None where it is undefined.
    low, high : tuple of float or None
        A 95% band around `y`, or empty.
    is_scatter : bool
        Whether the points are binned data, which are not joined by a line.
    axis_labels : tuple of str
        The names of the x and y variables, or empty for the generic labels of `kind`.
    """

    kind: CurveKind
    label: str
    x: tuple[float | str, ...]
    y: tuple[float | None, ...]
    low: tuple[float | None, ...] = ()
    high: tuple[float | None, ...] = ()
    is_scatter: bool = False
    axis_labels: tuple[str, ...] = ()


def summarize_curve(
    kind: CurveKind,
    label: str,
    x: Iterable[float | str],
    values: NDArray[Any],
    se: NDArray[Any] | None = None,
    *,
    is_scatter: bool = False,
) -> Curve:
    """Reduce the replicates of a curve to their mean and a band.

    Parameters
    ----------
    kind, label, x, is_scatter
        As in `Curve`.
    values : ndarray of shape (replicates, points)
        NaN where a fit failed or a point is undefined.
    se : ndarray of the same shape, optional
        Standard errors, which give the band of a single replicate.

    Returns
    -------
    Curve
        The band is the mean ± 1.96 sds of the replicates, or ± 1.96 `se` for a single one.
    """
    masked = np.ma.masked_invalid(values)
    mean = masked.mean(axis=0)
    sd = masked.std(axis=0) if len(values) > 1 else None if se is None else se[0]
    series = [mean] if sd is None else [mean, mean - 1.96 * sd, mean + 1.96 * sd]
    y, *band = (tuple(np.ma.masked_invalid(points).tolist()) for points in series)
    low, high = band or ((), ())
    x_values = tuple(value if isinstance(value, str) else float(value) for value in x)
    return Curve(kind, label, x_values, y, low, high, is_scatter)
