"""The distributions of independent rows. To add one, add its entry here."""

from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
lazy from scipy import special

from truedag.distributions.base import (
    BINARY,
    COUNT,
    NOT_NEGATIVE,
    ONE,
    POSITIVE,
    PROBABILITY,
    PROPORTION,
    RATE,
    REAL,
    ZERO,
    Constraint,
    Distribution,
    Parameter,
    draw_normal_noise,
)
from truedag.distributions.hazards import HAZARD_DISTRIBUTIONS
from truedag.distributions.quantiles import (
    binomial_quantile,
    negbin_quantile,
    poisson_quantile,
)
from truedag.language.values import Array, Factor


def _shift_and_scale(standard: Array, mean: Any, scale: Any) -> Any:
    """Return mean + scale * standard, skipping the operations that are identities."""
    scaled = standard if isinstance(scale, float) and scale == 1 else standard * scale
    return scaled if isinstance(mean, float) and mean == 0 else scaled + mean


def _clip_to_open_unit_interval(values: Any) -> Any:
    # A draw within rounding of 0 or 1 must not land on it: the distribution excludes both.
    return np.clip(values, np.finfo(float).tiny, 1 - np.finfo(float).epsneg)


def _clip_to_positive(values: Any) -> Any:
    return np.maximum(values, np.finfo(float).tiny)


def _count_thresholds_passed(value: Array, thresholds: Any) -> Any:
    return sum((value >= threshold for threshold in thresholds), np.zeros(value.shape, np.intp))


def _categorical_quantile(u: Array, levels: tuple[Any, ...], probabilities: tuple[Any, ...]) -> Any:
    codes = _count_thresholds_passed(u, accumulate(probabilities[:-1]))
    return Factor(codes, levels) if isinstance(levels[0], str) else np.array(levels)[codes]


def _is_valid_categorical(levels: tuple[Any, ...], probabilities: tuple[Any, ...]) -> Any:
    plain = any(all(isinstance(level, kind) for level in levels) for kind in (str, float))
    if not plain or not len(set(levels)) == len(levels) == len(probabilities):
        return False
    return np.abs(sum(probabilities) - 1) < 1e-6


def _cap_negbin_size(mean: Any, size: Any) -> Any:
    # Beyond the cap, the variance equals the Poisson's to 9 digits, but p would round to 1.
    return size if np.max(size) <= 1e6 else np.minimum(size, np.maximum(1e9 * mean, 1e6))


def _draw_negbin(rng: np.random.Generator, shape: tuple[int, ...], mean: Any, size: Any) -> Any:
    size = _cap_negbin_size(mean, size)
    return rng.negative_binomial(size, size / (size + mean), shape)


_DEFINITIONS = (
    Distribution(
        name="normal",
        parameters=(Parameter("mean", REAL, ZERO), Parameter("sd", NOT_NEGATIVE, ONE)),
        summary="the normal distribution",
        mean="mean",
        variance="sd^2",
        location="mean",
        noise=draw_normal_noise,
        quantile=_shift_and_scale,
    ),
    Distribution(
        name="lognormal",
        parameters=(Parameter("meanlog", REAL, ZERO), Parameter("sdlog", NOT_NEGATIVE, ONE)),
        summary="its logarithm is normal",
        support=POSITIVE,
        mean="exp(meanlog + sdlog^2 / 2)",
        variance="(exp(sdlog^2) - 1) * exp(2 * meanlog + sdlog^2)",
        noise=draw_normal_noise,
        quantile=lambda z, meanlog, sdlog: np.exp(_shift_and_scale(z, meanlog, sdlog)),
    ),
    Distribution(
        name="uniform",
        parameters=(Parameter("low", REAL, ZERO), Parameter("high", REAL, ONE)),
        summary="uniform from low to high",
        mean="(low + high) / 2",
        variance="(high - low)^2 / 12",
        constraint=Constraint(
            lambda low, high: low <= high, "low is above high", "Give the lower end first."
        ),
        quantile=lambda u, low, high: _shift_and_scale(u, low, high - low),
    ),
    Distribution(
        name="student_t",
        parameters=(
            Parameter("df", POSITIVE),
            Parameter("mean", REAL, ZERO),
            Parameter("scale", NOT_NEGATIVE, ONE),
        ),
        summary="heavy tails; with df of 1 or less, mean is only the centre",
        mean="mean",
        variance="scale^2 * df / max(df - 2, 0)",
        location="mean",
        quantile=lambda u, df, mean, scale: _shift_and_scale(special.stdtrit(df, u), mean, scale),
        draw=lambda rng, shape, df, mean, scale: _shift_and_scale(
            rng.standard_t(df, shape), mean, scale
        ),
    ),
    Distribution(
        name="bernoulli",
        parameters=(Parameter("p", PROBABILITY),),
        summary="1 with probability p, else 0",
        support=BINARY,
        mean="p",
        variance="p * (1 - p)",
        family="binomial",
        quantile=lambda u, p: (u < p).astype(float),
    ),
    Distribution(
        name="binomial",
        parameters=(Parameter("trials", COUNT), Parameter("p", PROBABILITY)),
        summary="the number of successes",
        support=COUNT,
        mean="trials * p",
        variance="trials * p * (1 - p)",
        family="binomial",
        quantile=binomial_quantile,
        draw=lambda rng, shape, trials, p: rng.binomial(np.asarray(trials, np.int64), p, shape),
    ),
    Distribution(
        name="poisson",
        parameters=(Parameter("mean", RATE),),
        summary="a count whose variance is its mean",
        support=COUNT,
        mean="mean",
        variance="mean",
        family="poisson",
        quantile=poisson_quantile,
        draw=lambda rng, shape, mean: rng.poisson(mean, shape),
    ),
    Distribution(
        name="negbin",
        parameters=(Parameter("mean", RATE), Parameter("size", POSITIVE)),
        summary="an overdispersed count",
        support=COUNT,
        mean="mean",
        variance="mean + mean^2 / size",
        family="negbin",
        quantile=lambda u, mean, size: negbin_quantile(u, mean, _cap_negbin_size(mean, size)),
        draw=_draw_negbin,
    ),
    Distribution(
        name="gamma",
        parameters=(Parameter("mean", POSITIVE), Parameter("shape", POSITIVE)),
        summary="positive and skewed to the right",
        support=POSITIVE,
        mean="mean",
        variance="mean^2 / shape",
        family="gamma",
        quantile=lambda u, mean, k: _clip_to_positive(special.gammaincinv(k, u) * (mean / k)),
        draw=lambda rng, shape, mean, k: _clip_to_positive(
            rng.standard_gamma(k, shape) * (mean / k)
        ),
    ),
    Distribution(
        name="beta",
        parameters=(Parameter("mean", PROPORTION), Parameter("precision", POSITIVE)),
        summary="a proportion",
        support=PROPORTION,
        mean="mean",
        variance="mean * (1 - mean) / (1 + precision)",
        family="beta",
        quantile=lambda u, m, phi: _clip_to_open_unit_interval(
            special.betaincinv(m * phi, (1 - m) * phi, u)
        ),
        draw=lambda rng, shape, m, phi: _clip_to_open_unit_interval(
            rng.beta(m * phi, (1 - m) * phi, shape)
        ),
    ),
    Distribution(
        name="categorical",
        parameters=(
            Parameter("levels", None, is_list=True),
            Parameter("probabilities", PROBABILITY, is_list=True),
        ),
        summary="one of the levels: quoted ones make a factor, numbers stay numbers",
        constraint=Constraint(
            _is_valid_categorical,
            "the probabilities must sum to 1, with one for each distinct level; they do not",
            'Write categorical(["a", "b", "c"], [1/3, 1/3, 1/3]).',
        ),
        quantile=_categorical_quantile,
    ),
    Distribution(
        name="ordinal",
        parameters=(Parameter("score"), Parameter("cutpoints", is_list=True)),
        summary="0, 1, 2…: how many cutpoints the score plus logistic noise passes",
        support=COUNT,
        constraint=Constraint(
            lambda score, cuts: bool(cuts) and all(np.all(a < b) for a, b in pairwise(cuts)),
            "the cutpoints are not increasing",
            "List one or more, from the lowest to the highest.",
        ),
        noise=lambda rng, out: np.copyto(out, rng.logistic(size=out.shape)),
        quantile=lambda noise, score, cuts: (
            _count_thresholds_passed(score + noise, cuts) + 0.0 * score
        ),
    ),
)

DISTRIBUTIONS: Mapping[str, Distribution] = {
    **{entry.name: entry for entry in _DEFINITIONS},
    **HAZARD_DISTRIBUTIONS,
}
