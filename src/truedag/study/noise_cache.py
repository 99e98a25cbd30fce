"""Random numbers that the cells of a sweep, or the steps of a power search, draw only once.

A stream's batch is the same sequence of numbers at any n and any params, so reusing it changes no
result.
"""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.random import Generator

from truedag.language.values import Array
from truedag.simulation.streams import BATCH_CELLS, RandomStreams, compute_batch_size

_MAX_CACHED_BATCHES = 256  # 128 MB


@dataclass(eq=False)
class NoiseCache:
    """The first `BATCH_CELLS` numbers of each stream's batches. It pickles as an empty cache."""

    batches: dict[Hashable, Array] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return NoiseCache, ()


@dataclass(frozen=True)
class CachedStreams(RandomStreams):
    """Streams whose parameter-free noise is copied from `cache`, if there is one."""

    cache: NoiseCache | None = None

    def draw_noise(
        self, key: str, fill: Callable[[Generator, Array], object], shape: tuple[int, ...]
    ) -> Array:
        """Fill an array of shape (count, *shape), as `RandomStreams.draw_noise` does."""
        batch_size = compute_batch_size(self.n)
        # Noise per group is too small a part of the cost to be worth the memory.
        is_cacheable = BATCH_CELLS // 2 <= batch_size * math.prod(shape) <= BATCH_CELLS
        if self.cache is None or self.final_states is not None or not is_cacheable:
            return super().draw_noise(key, fill, shape)
        values, batches = np.empty((self.count, *shape)), self.cache.batches
        for rng, rows in self.iterate_generators(key):
            output = values[rows.start : rows.stop]
            cache_key = (
                self.purpose,
                self.seed,
                (self.first + rows.start) // batch_size,
                key,
                fill,
            )
            if cache_key not in batches and len(batches) < _MAX_CACHED_BATCHES:
                fill(rng, numbers := np.empty(BATCH_CELLS))
                batches[cache_key] = numbers
            if cache_key in batches:
                output.reshape(-1)[:] = batches[cache_key][: output.size]
            else:
                fill(rng, output)
        return values
