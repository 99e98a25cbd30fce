"""Random streams, each keyed by the seed, the name of one draw and a batch of replicates."""

import hashlib
import secrets
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.random import SFC64, Generator
from numpy.random.bit_generator import ISeedSequence

from truedag.language.values import Array
from truedag.spec.limits import MAX_SEED, validate_integer

# Changing this changes every seeded result.
BATCH_CELLS = 65_536


def compute_batch_size(n: int) -> int:
    """Compute the replicates per generator. It depends only on `n`, for reproducibility."""
    return max(1, BATCH_CELLS // n)


def choose_seed(*seeds: int | None) -> int:
    """Return the first seed that is not None, or else a random seed of at most nine digits."""
    seed = next((seed for seed in seeds if seed is not None), None)
    return secrets.randbelow(10**9) if seed is None else validate_integer("seed", seed, 0, MAX_SEED)


class _HashedSeed(ISeedSequence):
    """Derives a generator's state from a hash, several times faster than a SeedSequence."""

    def __init__(self, key: str) -> None:
        self.key = key.encode()

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Any:
        word = np.dtype(dtype).newbyteorder("<")
        digest = hashlib.blake2b(self.key, digest_size=n_words * word.itemsize).digest()
        return np.frombuffer(digest, word).astype(dtype)


@dataclass(frozen=True)
class RandomStreams:
    """The random number generators of a range of replicates.

    Attributes
    ----------
    seed : int
        The study's seed.
    n : int
        Rows per data set.
    first, count : int
        The index of the first replicate, which must start a batch, and the number of replicates.
    purpose : str
        A namespace that makes the streams of the data, the truth and pilot runs independent.
    """

    seed: int
    n: int
    first: int = 0
    count: int = 1
    purpose: str = "data"
    # For part of a batch: each stream's generator state before and after these replicates.
    initial_states: Mapping[str, Any] = field(default_factory=dict)
    final_states: dict[str, Any] | None = None

    def split_replicates(self, max_count: int) -> Iterator[RandomStreams]:
        """Yield parts of at most `max_count` replicates, which give the same values as the whole.

        A part continues the generators of the previous one, so it must be used before the next.
        """
        size, stop = compute_batch_size(self.n), self.first + self.count
        if max_count >= min(size, self.count):
            step = self.count if max_count >= self.count else max_count // size * size
            for first in range(self.first, stop, step):
                yield replace(self, first=first, count=min(step, stop - first))
            return
        for batch_start in range(self.first, stop, size):
            states: dict[str, Any] = {}
            batch_stop = min(batch_start + size, stop)
            for first in range(batch_start, batch_stop, max_count):
                previous, states = states, {}
                count = min(max_count, batch_stop - first)
                yield replace(
                    self, first=first, count=count, initial_states=previous, final_states=states
                )

    def iterate_generators(self, key: str) -> Iterator[tuple[Generator, range]]:
        """Yield each batch's generator for stream `key`, and its replicates relative to `first`."""
        size = compute_batch_size(self.n)
        for start in range(0, self.count, size):
            name = f"{self.purpose}/{self.seed}/{(self.first + start) // size}/{key}"
            seed: Any = _HashedSeed(name)  # NumPy's stubs leave out this documented interface
            bits = SFC64(seed)
            if key in self.initial_states:
                bits.state = self.initial_states[key]
            yield Generator(bits), range(start, min(start + size, self.count))
            if self.final_states is not None:
                self.final_states[key] = bits.state

    def draw_noise(
        self, key: str, fill: Callable[[Generator, Array], object], shape: tuple[int, ...]
    ) -> Array:
        """Fill an array of shape (count, *shape) in place with ``fill(rng, out)``."""
        values = np.empty((self.count, *shape))
        for rng, rows in self.iterate_generators(key):
            fill(rng, values[rows.start : rows.stop])
        return values

    def draw_values(
        self, key: str, draw: Callable[..., Array], shape: tuple[int, ...], *arguments: Any
    ) -> Array:
        """Call ``draw(rng, (replicates, *shape), *arguments)`` for each batch and concatenate.

        Replicates are filled in order, so a longer study starts with the data of a shorter one.
        """
        parts = []
        for rng, rows in self.iterate_generators(key):
            batch_arguments = [
                value[rows.start : rows.stop] if np.ndim(value) and len(value) > 1 else value
                for value in arguments
            ]
            parts.append(draw(rng, (len(rows), *shape), *batch_arguments))
        return parts[0] if len(parts) == 1 else np.concatenate(parts)
