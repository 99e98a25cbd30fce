"""Single data sets: as they would be observed, or with both potential outcomes."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

lazy import pandas as pd

from truedag.estimation.to_pandas import to_dataframe
from truedag.parallel import Workers, limit_blas_threads
from truedag.simulation.potential_outcomes import simulate_potential_outcomes
from truedag.simulation.sampler import Sampler
from truedag.simulation.streams import RandomStreams
from truedag.spec.model import Spec

_MIN_ROWS_FOR_THREADS = 20_000


def sample_data_set(spec: Spec, n: int, seed: int, latent: bool, workers: Workers) -> pd.DataFrame:
    """Return the first data set of any study with this `n` and `seed`."""
    names = spec.list_columns(spec.nodes if latent else spec.observed)
    is_serial = n < _MIN_ROWS_FOR_THREADS or spec.functions or workers.thread_count == 1
    threads = nullcontext() if is_serial else ThreadPoolExecutor(workers.thread_count, "truedag")
    with limit_blas_threads(), threads as pool:
        batch = Sampler(spec, n).sample_batch(RandomStreams(seed, n), names, pool, all_nodes=True)
    # Two columns can alias one array (y = "x"), which a DataFrame's must not.
    distinct = len({id(getattr(c, "codes", c)) for c in batch.columns.values()}) == len(names)
    frame = to_dataframe(batch, copy=not distinct)
    frame.attrs["seed"] = seed
    return frame


def sample_potential_outcomes(spec: Spec, n: int, seed: int, latent: bool) -> pd.DataFrame:
    """Return `n` unselected rows, with both potential outcomes and their difference."""
    names = spec.list_columns(spec.nodes if latent else spec.observed)
    frame = to_dataframe(simulate_potential_outcomes(Sampler(spec, n), seed, names))
    frame.attrs["seed"] = seed
    return frame
