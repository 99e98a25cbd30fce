"""REML selection of the penalties of smooths, within the iterations of IRLS."""

from collections.abc import Sequence

import numpy as np

from truedag.estimation.linalg.elimination import view_diagonal
from truedag.language.values import Array

_MAX_LOG_STEP = 2.0  # the longest step in the logarithm of a penalty
_STEP_TOLERANCE = 1e-3
_MIN_EDF = 2e-3  # with fewer degrees of freedom than this, a smooth is effectively linear


def initialize_penalties(information: Array, blocks: Sequence[slice]) -> Array:
    """Return penalties that leave each smooth about half of its degrees of freedom."""
    weights = view_diagonal(information)
    medians = [np.median(weights[:, block], axis=1) for block in blocks]
    floors = [1e-6 * weights[:, block].max(1) + 1e-100 for block in blocks]
    return np.maximum(medians, floors).T


def compute_smooth_edf(root: Array, penalties: Array, blocks: Sequence[slice]) -> Array:
    """The effective degrees of freedom of each penalized block, as (replicates, blocks)."""
    variances = np.einsum("rij,rij->rj", root, root)
    traces = np.stack([variances[:, block].sum(1) for block in blocks], axis=1)
    return [block.stop - block.start for block in blocks] - penalties * traces


def compute_penalty_steps(
    root: Array, beta: Array, penalties: Array, edf: Array, scale: Array, blocks: Sequence[slice]
) -> Array:
    """Return the step in the logarithm of each penalty; exactly 0 once it has converged.

    The Fellner-Schall update (Wood and Fasiolo 2017) is a fixed-point iteration, which is slow
    where the criterion is flat. Dividing its step by its own slope makes it Newton's method.
    """
    steps = np.empty(penalties.shape)
    for j, block in enumerate(blocks):
        penalty, block_edf, b = penalties[:, j], edf[:, j], beta[:, block]
        tail = root[:, block.start :, block]
        covariance = tail.mT @ tail
        size = np.vecdot(b, b)
        update = np.log(block_edf * scale / (penalty * size))
        squares = np.einsum("rij,rij->r", covariance, covariance)
        edf_slope = (b.shape[1] - block_edf - penalty**2 * squares) / block_edf
        transformed: Array = np.vecdot(covariance, b[:, None])
        quadratic: Array = np.vecdot(b, transformed)
        slope = 1 + edf_slope - 2 * penalty * quadratic / size
        step = np.clip(update / np.maximum(slope, 0.02), -_MAX_LOG_STEP, _MAX_LOG_STEP)
        # Stop if the penalty diverges to infinity (a linear term) or to 0.
        is_linear = (block_edf < _MIN_EDF) & ~(step < 0)
        is_unpenalized = (penalty * size < 1e-9 * scale) & (step < 0)
        has_converged = (
            ~(np.abs(step) * np.sqrt(block_edf) > _STEP_TOLERANCE) | is_linear | is_unpenalized
        )
        steps[:, j] = np.where(has_converged, 0, step)
    return steps
