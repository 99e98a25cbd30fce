"""Population summaries of an event time as it is observed."""

import numpy as np

from truedag.simulation.sampler import Sampler
from truedag.simulation.streams import RandomStreams

_PILOT_ROWS = 100_000


def compute_event_fractions(
    sampler: Sampler, outcome: str, seed: int
) -> tuple[float, float, float]:
    """Estimate the fractions of observed rows with censoring, the event and the competing event."""
    n, column = sampler.structure.n, f"{outcome}_event"
    streams = RandomStreams(seed, n, 0, max(1, _PILOT_ROWS // n))
    batch = sampler.sample_batch(streams, [column], observed=False)
    codes = np.asarray(batch.columns[column])[... if batch.mask is None else batch.mask]
    censored, event, competing = np.bincount(codes.ravel().astype(int), minlength=3) / max(
        1, codes.size
    )
    return float(censored), float(event), float(competing)
