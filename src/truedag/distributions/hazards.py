"""Event-time distributions, defined by their hazard functions.

A time is the inverse of the cumulative hazard at a standard exponential draw (Bender, Augustin and
Blettner 2005), so counterfactual times share their noise.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.random import Generator

from truedag.distributions.base import (
    NOT_NEGATIVE,
    ONE,
    POSITIVE,
    Constraint,
    Distribution,
    Parameter,
    Range,
)
from truedag.language.values import Array

NEVER = 1e30  # the time of an event that does not occur; finite, so that arithmetic stays defined


def draw_exponential_noise(rng: Generator, out: Array) -> None:
    """Fill `out` with standard exponential draws."""
    rng.standard_exponential(out=out)


@dataclass(frozen=True, kw_only=True)
class HazardDistribution(Distribution):
    """A positive waiting time whose `quantile` is the inverse of its cumulative hazard.

    Attributes
    ----------
    cumulative_hazard, hazard : callable
        Functions of ``(time, *arguments)``.
    log_rate : str or None
        An equation in the parameters that equals the log hazard up to a function of time, provided
        that the parameter `shape`, if any, is constant.
    is_event_time : bool
        Whether a node with this distribution is an event time even without censoring.
    """

    cumulative_hazard: Callable[..., Any]
    hazard: Callable[..., Any]
    log_rate: str | None = "log(rate)"
    is_event_time: bool = True
    support: Range = POSITIVE
    family: str = "gamma"
    noise: Callable[[Generator, Array], object] = draw_exponential_noise


def _clip_time(times: Any) -> Any:
    """Map an infinite or undefined time, from a hazard of 0, to `NEVER`."""
    return np.maximum(np.fmin(times, NEVER), np.finfo(float).tiny)


def _invert_weibull_ph(noise: Array, rate: Any, shape: Any) -> Any:
    scaled = noise / rate
    return _clip_time(scaled if isinstance(shape, float) and shape == 1 else scaled ** (1 / shape))


def _replace_zero_shape(shape: Any) -> Any:
    return np.where(shape == 0, 1e-100, shape)  # the limit is the exponential distribution


def _invert_gompertz(noise: Array, rate: Any, shape: Any) -> Any:
    shape = _replace_zero_shape(shape)
    return _clip_time(np.log1p(noise * shape / rate) / shape)


def _integrate_gompertz(time: Any, rate: Any, shape: Any) -> Any:
    shape = _replace_zero_shape(shape)
    return rate * np.expm1(shape * time) / shape


def _iterate_intervals(rates: tuple[Any, ...], breaks: tuple[Any, ...]) -> Iterator[Any]:
    """Yield (rate, (start, stop)) for each interval. `breaks` may start with 0."""
    edges = (0.0, *breaks, np.inf)[-len(rates) - 1 :]
    return zip(rates, pairwise(edges), strict=True)


def _has_valid_breaks(rates: tuple[Any, ...], breaks: tuple[Any, ...]) -> bool:
    edges = breaks if breaks and np.all(breaks[0] == 0) else (0.0, *breaks)
    return len(edges) == len(rates) and all(np.all(a < b) for a, b in pairwise(edges))


def _invert_piecewise(noise: Array, rates: tuple[Any, ...], breaks: tuple[Any, ...]) -> Any:
    times: Any = 0.0
    for rate, (start, stop) in _iterate_intervals(rates, breaks):
        duration = np.minimum(noise / rate, stop - start)
        times = times + np.where(noise > 0, duration, 0.0)
        noise = noise - rate * (stop - start)
    return _clip_time(times)


_RATE = Parameter("rate", NOT_NEGATIVE)
_DEFINITIONS = (
    HazardDistribution(
        name="exponential",
        parameters=(Parameter("mean", POSITIVE),),
        summary="a waiting time",
        mean="mean",
        variance="mean^2",
        quantile=lambda noise, mean: noise * mean,
        cumulative_hazard=lambda time, mean: time / mean,
        hazard=lambda time, mean: 1 / mean,
        log_rate="-log(mean)",
        is_event_time=False,
    ),
    HazardDistribution(
        name="weibull",
        parameters=(Parameter("shape", POSITIVE), Parameter("scale", POSITIVE, ONE)),
        summary="a waiting time whose hazard rises (shape above 1) or falls",
        quantile=lambda noise, k, scale: np.maximum(noise ** (1 / k) * scale, np.finfo(float).tiny),
        cumulative_hazard=lambda time, k, scale: (time / scale) ** k,
        hazard=lambda time, k, scale: k / scale * (time / scale) ** (k - 1),
        log_rate="-shape * log(scale)",
        is_event_time=False,
    ),
    HazardDistribution(
        name="weibull_ph",
        parameters=(_RATE, Parameter("shape", POSITIVE, ONE)),
        summary="an event time with survival exp(-rate * t^shape)",
        quantile=_invert_weibull_ph,
        cumulative_hazard=lambda time, rate, shape: rate * time**shape,
        hazard=lambda time, rate, shape: rate * shape * time ** (shape - 1),
    ),
    HazardDistribution(
        name="gompertz",
        parameters=(_RATE, Parameter("shape")),
        summary="an event time with hazard rate * exp(shape * t)",
        quantile=_invert_gompertz,
        cumulative_hazard=_integrate_gompertz,
        hazard=lambda time, rate, shape: rate * np.exp(shape * time),
    ),
    HazardDistribution(
        name="piecewise_exponential",
        parameters=(
            Parameter("rates", NOT_NEGATIVE, is_list=True),
            Parameter("breaks", NOT_NEGATIVE, is_list=True),
        ),
        summary="an event time whose hazard changes to the next rate at each break",
        constraint=Constraint(
            _has_valid_breaks,
            "breaks must be increasing, with one item fewer than rates",
            "Write piecewise_exponential([0.1, 0.3], [2]) for a hazard that changes at time 2.",
        ),
        quantile=_invert_piecewise,
        cumulative_hazard=lambda time, rates, breaks: sum(
            rate * np.clip(time - start, 0, stop - start)
            for rate, (start, stop) in _iterate_intervals(rates, breaks)
        ),
        hazard=lambda time, rates, breaks: sum(
            rate * ((start <= time) & (time < stop))
            for rate, (start, stop) in _iterate_intervals(rates, breaks)
        ),
        log_rate=None,
    ),
)

HAZARD_DISTRIBUTIONS: Mapping[str, HazardDistribution] = {
    entry.name: entry for entry in _DEFINITIONS
}
