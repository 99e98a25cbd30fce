"""Cox's partial likelihood, with Efron's or Breslow's approximation for tied events.

With r = weight * exp(eta), let S0 and S1 be the sums of r and of r x over an event's risk set,
and H each row's sum of the hazard increments d / S0 over its follow-up. Then

    score = X'(d - r H),    information = X' diag(r H) X - sum of d (S1 / S0) (S1 / S0)',

so an evaluation takes p + 2 cumulative sums, not the p² of the textbook formula.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from truedag.estimation.maximization import LocalModel, sum_row_products
from truedag.estimation.survival.risk_sets import RiskSets
from truedag.language.values import Array


class RiskSetSums(NamedTuple):
    """The sums at one coefficient vector, in sorted order. The last two matter only at events."""

    eta: Array  # (replicates, rows)
    risks: Array  # (replicates, rows): weight * exp(eta)
    totals: Array  # (replicates, rows): S0
    means: Array  # (p, replicates, rows): S1 / S0


@dataclass(frozen=True)
class PartialLikelihood:
    """The log partial likelihood of a batch.

    Attributes
    ----------
    risk_sets : RiskSets
    columns : (p, replicates, rows) array
        The covariates, in sorted order.
    offset : (replicates, rows) array, optional
    efron : bool
        False for Breslow's approximation.
    """

    risk_sets: RiskSets
    columns: Array
    offset: Array | None = None
    efron: bool = True

    def select_replicates(self, indices: Array) -> PartialLikelihood:
        """Return the likelihood of the replicates at `indices`."""
        offset = None if self.offset is None else self.offset[indices]
        risk_sets = self.risk_sets.select_replicates(indices)
        return PartialLikelihood(risk_sets, self.columns[:, indices], offset, self.efron)

    @cached_property
    def fractions(self) -> Array | None:
        """The fraction of its tied events that each event's risk set leaves out, if any."""
        return self.risk_sets.efron_fractions if self.efron else None

    @cached_property
    def _event_weights(self) -> Array:
        return self.risk_sets.event_weights.astype(self.columns.dtype, copy=False)

    @cached_property
    def term_weights(self) -> Array:
        """The weight of each event's term. Under Efron's approximation, tied events share it."""
        risk_sets = self.risk_sets
        if self.fractions is None or risk_sets.weights is None:
            return self._event_weights
        tie_sizes = np.maximum(risk_sets.sum_ties(risk_sets.event * 1.0), 1)
        return risk_sets.sum_ties(risk_sets.event_weights) * risk_sets.event / tie_sizes

    def compute_sums(self, coefficients: Array) -> RiskSetSums:
        """Compute the risk-set sums at `coefficients`, of shape (replicates, p)."""
        risk_sets, columns = self.risk_sets, self.columns
        if not coefficients.any() and self.offset is None and risk_sets.is_plain:
            # At the usual start values, the risk set of index i is i + 1 rows of weight 1.
            ones = np.ones((1, columns.shape[2]), columns.dtype)
            totals = np.cumsum(ones, 1)
            return RiskSetSums(0 * ones, ones, totals, risk_sets.sum_at_risk(columns) / totals)
        eta = np.einsum("rp,prn->rn", coefficients.astype(columns.dtype), columns)
        if self.offset is not None:
            eta += self.offset
        summands = np.empty((len(columns) + 1, *eta.shape), eta.dtype)
        risks = np.exp(eta, out=summands[0])
        if risk_sets.weights is not None:
            risks *= risk_sets.weights
        np.multiply(columns, risks, out=summands[1:])
        sums = risk_sets.sum_at_risk(summands, self.fractions)
        totals, means = sums[0], sums[1:]
        if risk_sets.weights is not None or risk_sets.exit_index is not None:
            np.copyto(totals, 1.0, where=~risk_sets.event)  # these risk sets may be empty
        means /= totals
        return RiskSetSums(eta, risks, totals, means)

    def compute_derivatives(
        self, sums: RiskSetSums, multipliers: Array | None = None
    ) -> tuple[Array, Array]:
        """Return the score and information, with each event's term times `multipliers`."""
        terms, observed = self.term_weights, self._event_weights
        if multipliers is not None:
            terms, observed = terms * multipliers, observed * multipliers
        expected = sums.risks * self.risk_sets.sum_over_follow_up(
            terms / sums.totals, self.fractions
        )
        matrix, means = self.columns.swapaxes(0, 1), sums.means.swapaxes(0, 1)
        information = sum_row_products(matrix * expected[:, None], matrix)
        information -= sum_row_products(means * terms[:, None], means)
        return np.vecdot(matrix, (observed - expected)[:, None]), information

    def evaluate_at(self, parameters: Array) -> LocalModel:
        """Return the log partial likelihood and its derivatives at `parameters`."""
        sums = self.compute_sums(parameters)
        loglik = np.vecdot(self._event_weights, sums.eta)
        loglik -= np.vecdot(self.term_weights, np.log(sums.totals))
        return LocalModel(
            loglik, *(array.astype(float) for array in self.compute_derivatives(sums))
        )

    def compute_score_residuals(self, sums: RiskSetSums) -> Array:
        """Return each row's weighted share of the score, of shape (p, replicates, rows)."""
        risk_sets, means = self.risk_sets, sums.means
        increments = self.term_weights / sums.totals
        hazard = risk_sets.sum_over_follow_up(increments, self.fractions)
        weighted_means = risk_sets.sum_over_follow_up(means * increments, self.fractions)
        if self.fractions is not None:
            tie_sizes = np.maximum(risk_sets.sum_ties(risk_sets.event * 1.0), 1)
            means = risk_sets.sum_ties(means * risk_sets.event) / tie_sizes
        observed = (self.columns - means) * risk_sets.event_weights
        return observed - sums.risks * (self.columns * hazard - weighted_means)
