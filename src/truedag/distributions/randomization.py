"""Complete randomization: treatment assignment with fixed arm sizes, optionally within blocks."""

from dataclasses import replace
from typing import Any

import numpy as np

from truedag.distributions.base import PROBABILITY, ZERO, Constraint, Distribution, Parameter
from truedag.distributions.independent import DISTRIBUTIONS
from truedag.language.syntax import ListOf
from truedag.language.values import Array

_CATEGORICAL = DISTRIBUTIONS["categorical"]
_PROPORTION = replace(PROBABILITY, hint="Write the ratio 2:1:1 as [0.5, 0.25, 0.25].")


def stratify_noise(noise: Array, blocks: Array | None) -> Array:
    """Convert independent uniforms to a randomly permuted systematic sample in each block.

    A block of m units gets the values (i + U) / m for i = 0, …, m - 1, in random order. Each is
    uniform, and an interval of length p contains floor(m p) or ceil(m p) of them.

    Parameters
    ----------
    noise : ndarray of shape (replicates, 2, units)
        Sort keys and offsets U, uniform on [0, 1).
    blocks : ndarray of shape (replicates or 1, units) or None
        Each unit's integer block code; None for a single block.

    Returns
    -------
    ndarray of shape (replicates, units)
    """
    keys, offsets, unit_count = noise[:, 0], noise[:, 1], noise.shape[-1]
    if blocks is None:
        return np.asarray((np.argsort(keys) + offsets[:, :1]) / unit_count)
    order, index = np.argsort(blocks + keys), np.arange(unit_count)
    is_first = np.diff(np.sort(blocks), prepend=-1) != 0
    starts = np.maximum.accumulate(index * is_first, axis=1)
    stops = np.where(np.roll(is_first, -1, axis=1), index + 1, unit_count)
    stops = np.minimum.accumulate(stops[:, ::-1], axis=1)[:, ::-1]
    values = (index - starts + np.take_along_axis(offsets, starts, axis=1)) / (stops - starts)
    uniforms = np.empty(keys.shape)
    np.put_along_axis(uniforms, order, values, axis=1)
    return uniforms


def _fill_proportions(levels: tuple[Any, ...], proportions: tuple[Any, ...]) -> tuple[Any, ...]:
    return proportions or tuple(1 / len(levels) for _ in levels)


def _has_valid_arms(levels: tuple[Any, ...], proportions: tuple[Any, ...], _: Any) -> Any:
    assert _CATEGORICAL.constraint
    return _CATEGORICAL.constraint.predicate(levels, _fill_proportions(levels, proportions))


RANDOMIZE = Distribution(
    name="randomize",
    parameters=(
        Parameter("levels", None, is_list=True),
        Parameter("proportions", _PROPORTION, ListOf(()), is_list=True),
        Parameter("block", None, ZERO),
    ),
    summary="complete randomization: fixed arm sizes, equal by default, in each block",
    constraint=Constraint(
        _has_valid_arms,
        "the levels must be distinct, and the proportions, one for each, must sum to 1",
        "Write randomize([0, 1]) or randomize([0, 1], [1/3, 2/3]).",
    ),
    quantile=lambda u, levels, proportions, _: _CATEGORICAL.quantile(
        u, levels, _fill_proportions(levels, proportions)
    ),
)
