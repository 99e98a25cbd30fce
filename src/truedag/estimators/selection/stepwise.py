"""Stepwise selection by AIC, as R's step() does it from the full model."""

import numpy as np

from truedag.estimation.design.model_data import ModelData
from truedag.estimators.selection.base import SelectableTerms, SubsetEstimator
from truedag.estimators.selection.scaling import ScaledDesign
from truedag.estimators.selection.sweep_operator import TermMoves, sweep_columns, sweep_to_subset
from truedag.language.values import Array

# Ties favor the smaller model, so that a redundant term is dropped.
_TIE_TOLERANCE = 1e-6


class StepwiseEstimator(SubsetEstimator):
    """Bidirectional stepwise selection by AIC, starting from the full model."""

    name = "stepwise"
    summary = "Drops or adds one covariate at a time, while that lowers the AIC."

    def select_terms(self, data: ModelData, selectable: SelectableTerms) -> Array:
        """Apply the move that lowers the AIC most, until none does."""
        sweep_search = (
            _SweepSearch(data, selectable)
            if self.regression.response_family.is_least_squares
            else None
        )
        count = len(sweep_search.tableau) if sweep_search else data.frame.batch.replicate_count
        kept, active = np.ones((count, len(selectable.terms)), bool), np.arange(count)
        last_move = np.full(count, -1)
        for _ in range(10 * len(selectable.terms)):
            active_kept = kept[active]
            allowed = selectable.find_allowed_moves(active_kept) & (
                np.arange(len(selectable.terms)) != last_move[:, None]
            )
            if sweep_search:
                gain = sweep_search.compute_gains(active, active_kept)
            else:
                gain = self._compute_gains_by_refitting(
                    data, selectable, active, active_kept, allowed
                )
            gain = np.where(
                allowed & ~np.isnan(gain),
                gain + np.where(active_kept, _TIE_TOLERANCE, -_TIE_TOLERANCE),
                -np.inf,
            )
            moving = gain.max(1) > 0
            active, last_move = active[moving], gain.argmax(1)[moving]
            if not len(active):
                break
            kept[active, last_move] ^= True
        return kept

    def _compute_gains_by_refitting(
        self,
        data: ModelData,
        selectable: SelectableTerms,
        active: Array,
        kept: Array,
        allowed: Array,
    ) -> Array:
        """Return the decrease in AIC from each allowed move."""

        def compute_aic(indices: Array, terms: Array) -> Array:
            rank, loglik = self.fit_submodel(
                data, active[indices], selectable.expand_to_columns(terms)
            )
            return np.asarray(2 * (rank - loglik))

        before, gains = compute_aic(np.arange(len(kept)), kept), np.zeros(kept.shape)
        for t in np.flatnonzero(allowed.any(0)):
            indices = np.flatnonzero(allowed[:, t])
            gains[indices, t] = before[indices] - compute_aic(
                indices, kept[indices] ^ (np.arange(kept.shape[1]) == t)
            )
        return gains


class _SweepSearch:
    """The least-squares search: one tableau evaluates every move, and one sweep applies it."""

    def __init__(self, data: ModelData, selectable: SelectableTerms) -> None:
        self.offer, self.moves = selectable, TermMoves(selectable.columns)
        self.tableau = sweep_columns(
            ScaledDesign.from_model_data(data).products,
            [*selectable.forced_columns, *selectable.optional_columns],
        )
        self.rows = np.broadcast_to(data.frame.row_counts, len(self.tableau))
        self.active = np.arange(len(self.tableau))

    def compute_gains(self, active: Array, kept: Array) -> Array:
        if len(active) < len(self.active):
            self.tableau, self.active = self.tableau[np.searchsorted(self.active, active)], active
        sweep_to_subset(self.tableau, self.offer.expand_to_columns(kept))
        rss, rank = self.moves.evaluate_moves(self.tableau, kept)
        ratio = np.maximum(self.tableau[:, -1, -1:], 1e-14) / np.maximum(rss, 1e-14)
        gains: Array = self.rows[active, None] * np.log(ratio) - 2 * rank
        return gains
