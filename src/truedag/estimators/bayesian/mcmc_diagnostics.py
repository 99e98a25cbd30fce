"""Convergence diagnostics for Markov chains. Draws have the shape (..., chains, draws).

Each chain is split in two, so that a trend appears as between-chain variance (Gelman et al.,
Bayesian Data Analysis, third edition, sections 11.4 and 11.5).
"""

import numpy as np

from truedag.language.values import Array


def _split_chains(draws: Array) -> tuple[Array, Array, Array]:
    """Return the centered half-chains, their mean variance, and the posterior variance estimate."""
    length = draws.shape[-1] // 2
    halves: Array = draws[..., : 2 * length].reshape(*draws.shape[:-2], -1, length)
    means: Array = halves.mean(-1)
    centered: Array = halves - means[..., None]
    within = np.vecdot(centered, centered).mean(-1) / (length - 1)
    return centered, within, within * (length - 1) / length + means.var(-1, ddof=1)


def compute_rhat(draws: Array) -> Array:
    """Return the split potential scale reduction factor, which is 1 at convergence."""
    with np.errstate(all="ignore"):
        _, within, posterior_variance = _split_chains(draws)
        factor: Array = np.where(posterior_variance == 0, 1.0, np.sqrt(posterior_variance / within))
        return factor


def compute_ess(draws: Array) -> Array:
    """Return the effective sample size of the posterior mean."""
    with np.errstate(all="ignore"):
        centered, within, posterior_variance = _split_chains(draws)
        chains, length = centered.shape[-2:]
        size = 1 << (2 * length - 1).bit_length()
        spectrum = np.fft.rfft(centered, size)
        power = (spectrum.real**2 + spectrum.imag**2).mean(-2)
        covariances = np.fft.irfft(power, size)[..., : length // 2 * 2] / (length - 1)
        correlations = 1 - (within[..., None] - covariances) / posterior_variance[..., None]
        # Geyer's initial monotone sequence estimator, on sums of adjacent autocorrelations.
        pairs = np.minimum.accumulate(correlations[..., ::2] + correlations[..., 1::2], -1)
        autocorrelation_time = np.maximum(
            2 * np.maximum(pairs, 0).sum(-1) - 1, 1 / np.log10(chains * length)
        )
        effective: Array = (
            chains * length / np.where(posterior_variance == 0, 1, autocorrelation_time)
        )
    return effective
