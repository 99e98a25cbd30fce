"""The Kaplan-Meier estimator and, under competing events, the Aalen-Johansen estimator."""

from dataclasses import replace

import numpy as np

from truedag.estimation.survival.risk_sets import EventTimes, RiskSets, gather_rows
from truedag.language.values import Array


class ProductLimit:
    """The cumulative incidence of the event of interest in each stratum, with case weights.

    Tied events are processed one at a time, each with those before it removed from the risk set.
    The products telescope, so the estimates equal those of the usual formulas.

    Parameters
    ----------
    times : EventTimes
        Its strata are the arms, each of which gets a curve.
    """

    def __init__(self, times: EventTimes) -> None:
        any_event = times.event if times.competing is None else times.event | times.competing
        risk_sets = RiskSets.from_event_times(replace(times, event=any_event))
        self._tie_last = risk_sets.tie_last
        self.risk_sets = risk_sets = replace(risk_sets, tie_first=None, tie_last=None)
        self._weights = np.ones(any_event.shape) if risk_sets.weights is None else risk_sets.weights
        self._at_risk = np.where(risk_sets.event, risk_sets.sum_at_risk(self._weights), 1.0)
        self._hazards = np.minimum(risk_sets.event_weights / self._at_risk, 1 - 1e-15)
        log_factors = np.log1p(-self._hazards)
        survival_before = np.exp(risk_sets.sum_earlier(log_factors) - log_factors)
        # The increments of the cumulative incidence are these times the hazards.
        self._exposed = survival_before * risk_sets.sort_rows(times.event)

    def compute_prior_incidence(self) -> Array:
        """Return the estimate just before each event's time, in the original row order."""
        increments = self._exposed * self._hazards
        prior = self.risk_sets.sum_earlier(increments) - increments
        if self._tie_last is not None:
            prior = gather_rows(prior, self._tie_last)
        return self.risk_sets.unsort_rows(prior)

    def estimate_risk(self, horizon: float, *, integrate: bool = False) -> tuple[Array, Array]:
        """Estimate the cumulative incidence at `horizon`, or its integral up to `horizon`.

        Parameters
        ----------
        horizon : float
            Events at exactly this time count.
        integrate : bool
            Whether to return the restricted mean time lost, which is `horizon` minus the
            restricted mean.

        Returns
        -------
        contributions : (replicates, rows) array
            Their sum over the rows of a stratum is its estimate.
        influence : (replicates, rows) array
            The derivative of the estimate of each row's stratum by the row's log weight. Without
            weights and competing events, its sum of squares is Greenwood's variance.
        """
        risk_sets, hazards = self.risk_sets, self._hazards
        remaining = horizon - risk_sets.stop
        direct = self._exposed * (np.maximum(remaining, 0) if integrate else remaining >= 0)
        contributions = direct * hazards
        later = risk_sets.sum_later(contributions) - contributions
        by_hazard = direct - later / np.where(hazards < 1 - 1e-10, 1 - hazards, np.inf)
        by_hazard *= hazards
        compensator = risk_sets.sum_over_follow_up(by_hazard / self._at_risk)
        influence = by_hazard - self._weights * compensator
        return risk_sets.unsort_rows(contributions), risk_sets.unsort_rows(influence)
