"""Site occupancy with imperfect detection.

This is the likelihood of MacKenzie and others (2002), with constant probabilities.
A site is occupied with probability psi, and each visit to an occupied site detects the species
with probability p. A site with no detection is either unoccupied or missed on every visit.
"""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from truedag.estimand.definition import Estimand
from truedag.estimation.batch import Batch
from truedag.estimation.estimates import Estimate, Estimates, Failure, add_failure
from truedag.estimation.inference.term_selection import match_terms
from truedag.estimation.regression import Regression
from truedag.estimators.base import (
    CandidateGraphProtocol,
    Capabilities,
    EstimatorFit,
    EstimatorOptions,
    Feature,
    IdentificationCheck,
)
from truedag.estimators.formula_estimator import FormulaEstimator
from truedag.estimators.reasons import EstimatorReason
from truedag.flags import Finding, FlagKind
from truedag.language.values import Array

_NORMAL_CRITICAL_VALUE = 1.959963984540054
_MAX_ITERATIONS = 200
_MAX_PROBABILITY = 1 - 1e-12


class OccupancyEstimator(FormulaEstimator):
    """Maximum likelihood for the occupancy and detection probabilities."""

    name = "occupancy"
    summary = "The share of sites that are occupied, allowing for visits that miss the species."

    capabilities = Capabilities(unsupported=(Feature.WEIGHTS, Feature.CUSTOM_SE))

    def __init__(
        self, regression: Regression, options: EstimatorOptions, location: str = ""
    ) -> None:
        super().__init__(regression, options, location)
        formula = regression.formula
        if not formula.binomial_counts or formula.references:
            hint = "Write cbind(detections, misses) ~ 1."
            raise self.build_error("requires a cbind() response and no covariates", hint)

    def fit_chunk(
        self, batch: Batch, estimand: Estimand | None, terms: Collection[str]
    ) -> EstimatorFit:
        """Estimate ``occupancy`` and ``detection`` from each site's counts."""
        frame = self.regression.build_data(batch).frame
        counts = np.broadcast_arrays(
            *map(frame.evaluate_column, self.regression.formula.binomial_counts or ())
        )
        if any((count % 1).any() for count in counts):
            raise self.build_error(
                "requires integer counts of detections and misses", "Count the visits."
            )
        survey = Survey.from_counts(*counts)
        psi, p, converged = survey.maximize_likelihood()
        psi_variance, _, p_variance = survey.compute_covariance(psi, p)
        parameters = {
            "occupancy": _build_probability_estimate(psi, psi_variance, _sum_columns(survey.sites)),
            "detection": _build_probability_estimate(
                p, p_variance, psi * _sum_columns(survey.sites * survey.visits)
            ),
        }

        visits = np.max(survey.visits * (survey.sites > 0), 1)
        failure = add_failure(np.zeros(len(psi), np.int8), visits == 0, Failure.TOO_FEW_ROWS)
        failure = add_failure(
            failure, (visits < 2) | (survey.detected_sites[:, 0] == 0), Failure.NOT_IDENTIFIED
        )
        failure = add_failure(failure, ~converged[:, 0], Failure.NO_CONVERGENCE)
        failure = add_failure(
            failure, ~np.isfinite(psi_variance + p_variance)[:, 0], Failure.NOT_FINITE
        )
        site_counts = survey.sites.sum(1)
        estimates = Estimates(
            failure,
            site_counts,
            # The formula contains no exposure, so its estimate of any effect is 0.
            effect=Estimate(0.0 * site_counts, 0.0 * site_counts) if estimand else None,
            terms={
                spelling: parameters[name]
                for spelling, name in match_terms(terms, parameters).items()
            },
            statistics={
                "visits": visits,
                "naive_occupancy": survey.detected_sites[:, 0] / site_counts,
            },
        )
        return EstimatorFit(estimates)

    def check_identification(
        self, graph: CandidateGraphProtocol, estimand: Estimand
    ) -> IdentificationCheck:
        """Return undecided: the model has no graphical condition."""
        return IdentificationCheck(None)

    def diagnose_estimates(self, estimates: Estimates) -> tuple[Finding, ...]:
        """Report a design with at most one visit to each site."""
        finding = Finding(FlagKind.NOT_IDENTIFIED, EstimatorReason.SINGLE_VISIT)
        return (finding,) if estimates.statistics["visits"].max(initial=0) == 1 else ()


def _build_probability_estimate(value: Array, variance: Array, trials: Array) -> Estimate:
    """Attach Wilson's interval for `trials`, widened by the variance from imperfect detection."""
    value, variance, shrinkage = (
        value[:, 0],
        variance[:, 0],
        _NORMAL_CRITICAL_VALUE**2 / trials[:, 0],
    )
    excess_variance = np.maximum(
        _NORMAL_CRITICAL_VALUE**2 * variance - shrinkage * value * (1 - value), 0
    )
    center = (value + shrinkage / 2) / (1 + shrinkage)
    half_width = np.sqrt(center**2 + (excess_variance - value**2) / (1 + shrinkage))
    return Estimate(
        value, np.sqrt(variance), None, *np.clip([center - half_width, center + half_width], 0, 1)
    )


@dataclass(frozen=True)
class Survey:
    """Sufficient statistics. Arrays are (replicates, 1), or have a column for each of `visits`."""

    visits: Array  # the distinct numbers of visits to a site
    sites: Array
    undetected_sites: Array  # how many of those sites had no detection
    detections: Array
    misses: Array  # at sites with a detection

    @classmethod
    def from_counts(cls, detections: Array, misses: Array) -> Survey:
        """Tabulate integer counts of shape (replicates, sites), ignoring unvisited sites."""
        totals, is_detected = detections + misses, detections > 0
        visits = np.unique(totals)
        visits = visits[visits > 0] if visits[-1] else np.ones(1)
        sites = np.stack([(totals == count).sum(1) for count in visits], 1)
        undetected = np.stack([((totals == count) & ~is_detected).sum(1) for count in visits], 1)
        return cls(
            visits, sites, undetected, _sum_columns(detections), _sum_columns(misses * is_detected)
        )

    @property
    def detected_sites(self) -> Array:
        """The number of sites with a detection."""
        return _sum_columns(self.sites - self.undetected_sites)

    def compute_loglik(self, psi: Array, p: Array) -> Array:
        """Return the log-likelihood, without the binomial coefficients."""
        nondetection = np.where(
            self.undetected_sites > 0, 1 - psi + psi * (1 - p) ** self.visits, 1
        )
        detected_loglik = (
            self.detected_sites * np.log(psi)
            + self.detections * np.log(p)
            + self.misses * np.log1p(-p)
        )
        loglik: Array = detected_loglik + _sum_columns(self.undetected_sites * np.log(nondetection))
        return loglik

    def compute_covariance(self, psi: Array, p: Array) -> tuple[Array, Array, Array]:
        """Return the inverse expected information: var(psi), cov(psi, p) and var(p)."""
        q = 1 - p
        missed, slope = q**self.visits, self.visits * q ** (self.visits - 1)
        nondetection = np.maximum(1 - psi + psi * missed, 1e-300)
        psi_information = _sum_columns(self.sites * (1 - missed) / (psi * nondetection))
        cross_information = _sum_columns(self.sites * slope / nondetection)
        p_information = _sum_columns(
            self.sites
            * psi
            * (self.visits / (p * q) - (1 - psi) * slope / q * self.visits / nondetection)
        )
        determinant = psi_information * p_information - cross_information**2
        return (
            p_information / determinant,
            -cross_information / determinant,
            psi_information / determinant,
        )

    def maximize_likelihood(self) -> tuple[Array, Array, Array]:
        """Return psi, p, and whether Fisher scoring converged."""
        p = np.minimum(self.detections / _sum_columns(self.sites * self.visits), _MAX_PROBABILITY)
        # The maximum is at psi = 1 if the score of psi is non-negative there.
        odds = np.where(self.undetected_sites > 0, (1 - p) ** -self.visits - 1, 0)
        is_fully_occupied = self.detected_sites >= _sum_columns(self.undetected_sites * odds)
        psi = np.where(is_fully_occupied, 1, self.detected_sites / _sum_columns(self.sites))
        detected: Array = self.detections / (self.detections + self.misses)
        p = np.where(is_fully_occupied, p, np.minimum(detected, _MAX_PROBABILITY))
        moving = ~is_fully_occupied & (self.misses > 0)
        step_size = np.ones_like(p)
        for _ in range(_MAX_ITERATIONS):
            if not moving.any():
                break
            missed = psi * (1 - p) ** self.visits
            expected_undetected = self.undetected_sites * missed / (1 - psi + missed)
            occupied, misses = (
                self.detected_sites + _sum_columns(expected_undetected),
                self.misses + _sum_columns(expected_undetected * self.visits),
            )
            psi_score = occupied / psi - (_sum_columns(self.sites) - occupied) / (1 - psi)
            p_score = self.detections / p - misses / (1 - p)
            psi_variance, covariance, p_variance = self.compute_covariance(psi, p)
            step = (
                psi_variance * psi_score + covariance * p_score,
                covariance * psi_score + p_variance * p_score,
            )
            slope = step[0] * psi_score + step[1] * p_score
            moving &= slope > 1e-10
            # Fisher scoring in p and psi * p: the likelihood's ridge is nearly straight in those.
            new_p = p + step_size * step[1]
            new_psi = (psi * p + step_size * (p * step[0] + psi * step[1])) / new_p
            is_feasible = (new_psi > 0) & (new_psi < 1) & (new_p > 0) & (new_p < 1)
            gain = np.where(
                is_feasible,
                self.compute_loglik(new_psi, new_p) - self.compute_loglik(psi, p),
                -np.inf,
            )
            psi, p = np.where(moving & (gain >= 0), (new_psi, new_p), (psi, p))
            # Quadratic interpolation corrects the step where expected information is inaccurate.
            shortfall = np.maximum(1 - gain / (slope * step_size), 0.1)
            step_size = step_size * np.maximum(0.5 / shortfall, 0.3)
        return psi, p, ~moving


def _sum_columns(values: Array) -> Array:
    total: Array = values.sum(1, keepdims=True)
    return total
