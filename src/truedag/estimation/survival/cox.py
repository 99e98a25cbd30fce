"""Cox regression: the fit, risks from its baseline hazard, and the test of proportional hazards."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from numpy.polynomial import chebyshev
lazy from scipy.special import chdtrc

from truedag.estimation.batch import Batch
from truedag.estimation.design.groups import Groups
from truedag.estimation.design.model_data import ModelData
from truedag.estimation.glm.families.base import Family
from truedag.estimation.glm.links import Link
from truedag.estimation.inference.fitted_model import Linearization
from truedag.estimation.linalg.elimination import compute_inverse_root
from truedag.estimation.maximization import (
    ColumnScaling,
    Maximum,
    choose_tolerance,
    find_null_directions,
    maximize_in_single_precision,
    maximize_likelihood,
)
from truedag.estimation.survival.follow_up import FollowUp, sum_intervals
from truedag.estimation.survival.hazard_model import HazardModelFit, RiskPrediction, build_solution
from truedag.estimation.survival.partial_likelihood import PartialLikelihood, RiskSetSums
from truedag.estimation.survival.product_limit import ProductLimit
from truedag.estimation.survival.risk_sets import EventTimes, RiskSets
from truedag.language.values import Array

_MAX_SINGLE_PRECISION_ROWS = 10_000

type TimeTransform = Literal["km", "rank", "identity", "log"]


class ProportionalityTest(NamedTuple):
    """A chi-squared test of proportional hazards. Each array is (replicates,)."""

    chisq: Array
    df: Array
    p: Array


@dataclass(eq=False, kw_only=True)
class CoxFit(HazardModelFit):
    """A fitted Cox model. Its design has no intercept, which the baseline hazard absorbs.

    Attributes
    ----------
    likelihood : PartialLikelihood
        Of the working columns.
    """

    likelihood: PartialLikelihood

    @cached_property
    def _sums(self) -> RiskSetSums:
        return self.likelihood.compute_sums(self.solution.beta / self.scaling.scales)

    @cached_property
    def _increments(self) -> Array:
        """The jumps of the cumulative hazard at the columns' centers: Breslow's or Efron's."""
        return self.likelihood.term_weights / self._sums.totals

    def _accumulate_risks(self, increments: Array) -> Array:
        likelihood = self.likelihood
        return self._sums.risks * likelihood.risk_sets.sum_over_follow_up(
            increments, likelihood.fractions
        )

    def compute_expected_events(self) -> Array:
        """Return each interval's weight times its cumulative hazard."""
        return self.likelihood.risk_sets.unsort_rows(self._accumulate_risks(self._increments))

    def compute_score_residuals(self) -> Array:
        """Return each interval's term of the working score, as (replicates, k, intervals)."""
        residuals = self.likelihood.compute_score_residuals(self._sums)
        return self.likelihood.risk_sets.unsort_rows(residuals).swapaxes(0, 1)

    @cached_property
    def _sorted_strata(self) -> Groups | None:
        codes, strata = self.likelihood.risk_sets.strata, self.follow_up.strata
        return None if codes is None or strata is None else Groups(codes, strata.count)

    def compute_log_baseline(self, time: float) -> Array:
        """Return the log of the summed increments up to `time`, in each row's stratum."""
        increments = self._increments * (self.likelihood.risk_sets.stop <= time)
        totals = _transfer_totals(increments, self._sorted_strata, self.follow_up.strata)
        return np.log(totals) - np.vecdot(self.solution.beta, self.scaling.centers)[:, None]

    def exceeds_follow_up(self, horizon: float) -> Array:
        """Return whether a stratum's last row is censored before `horizon`."""
        return self.likelihood.risk_sets.exceeds_follow_up(horizon)

    def predict_risks(self, eta: Array, horizon: float, *, integrate: bool) -> RiskPrediction:
        """Predict ``1 - exp(-H(horizon) * exp(eta))``, or its integral up to `horizon`."""
        risk_sets, increments = self.likelihood.risk_sets, self._increments
        eta = eta - np.vecdot(self.solution.beta, self.scaling.centers)[:, None, None]
        row_strata, strata = self.follow_up.strata, self._sorted_strata

        def to_rows(values: Array) -> Array:
            return _transfer_totals(values, strata, row_strata)

        def to_intervals(values: Array) -> Array:
            return _transfer_totals(values, row_strata, strata)

        if integrate:
            # The integral for each row would take O(n²), but it is a smooth function of eta.
            nodes, basis = _build_interpolation(eta, self.data.frame.ones > 0)
            lengths = np.minimum(risk_sets.next_times, horizon) - np.minimum(
                risk_sets.stop, horizon
            )
            ratios, cumulative = (
                np.exp(nodes)[:, :, None],
                risk_sets.sum_earlier(increments)[:, None],
            )
            survival = np.exp(-ratios * cumulative) * lengths[:, None]
            by_cumulative = survival * ratios
            at_nodes = (
                to_rows(lengths[:, None]) - to_rows(survival),
                to_rows(by_cumulative * cumulative),
            )
            values, slopes = (
                np.einsum("rmen,rmn->ren", basis, np.broadcast_to(array, basis[:, :, 0].shape))
                for array in at_nodes
            )
        else:
            is_counted, ratios = risk_sets.stop <= horizon, np.exp(eta)
            cumulative = to_rows(increments * is_counted)[:, None]
            survival = np.exp(ratios * -cumulative)
            by_cumulative = survival * ratios
            values, slopes = 1 - survival, by_cumulative * cumulative

        def linearize_baseline(weights: Array) -> Linearization:
            if integrate:
                node_weights = to_intervals(np.einsum("rmen,ren->rmn", basis, weights))
                by_increment = risk_sets.sum_later((node_weights * by_cumulative).sum(1))
            else:
                by_increment = to_intervals((weights * by_cumulative).sum(1)) * is_counted
            observed = by_increment * increments
            expected = self._accumulate_risks(observed / self._sums.totals)
            gradient = -self.scaling.centers * expected.sum(1)[:, None]
            working = np.vecdot(self.likelihood.columns, expected).T
            gradient -= working / self.scaling.scales
            influence = risk_sets.unsort_rows(observed - expected)
            return Linearization(gradient, sum_intervals(influence, eta.shape[2]))

        return values, slopes, linearize_baseline

    @np.errstate(all="ignore")
    def check_proportional_hazards(
        self, transform: TimeTransform = "km"
    ) -> dict[str, ProportionalityTest]:
        """Test whether each term's coefficients change with time, as R's `cox.zph` does.

        This is the score test for adding ``x * g(t)`` to the model (Grambsch and Therneau, 1994).

        Parameters
        ----------
        transform : {"km", "rank", "identity", "log"}
            The function g. "km" is one minus the Kaplan-Meier estimate just before t.

        Returns
        -------
        dict of str to ProportionalityTest
            By term, and under "GLOBAL" for all terms together.
        """
        likelihood, sums = self.likelihood, self._sums
        times = likelihood.risk_sets.sort_rows(self._transform_times(transform))
        times = np.where(likelihood.risk_sets.event, times, 0.0)
        times -= (times.sum(1) / likelihood.risk_sets.event.sum(1))[:, None]
        score, cross = likelihood.compute_derivatives(sums, times)
        explained = self.working_root @ cross
        information = (
            likelihood.compute_derivatives(sums, times * times)[1] - explained.mT @ explained
        )
        terms = {name: np.array(indices) for name, indices in self.design.indices_by_name.items()}
        tests = {}
        for name, indices in (terms | {"GLOBAL": np.arange(score.shape[1])}).items():
            root = compute_inverse_root(information[:, indices][:, :, indices], 1e-10)
            chisq, df = (np.vecdot(root, score[:, None, indices]) ** 2).sum(1), root.any(2).sum(1)
            tests[name] = ProportionalityTest(chisq, df, chdtrc(df, chisq))
        return tests

    def _transform_times(self, transform: TimeTransform) -> Array:
        times = self.follow_up.times
        if transform in ("identity", "log"):
            return times.stop if transform == "identity" else np.log(times.stop)
        is_fitted = (
            np.ones(times.stop.shape) if times.weights is None else (times.weights > 0) * 1.0
        )
        if transform == "rank":  # the mean rank of tied times
            every_row = RiskSets.from_event_times(EventTimes(times.stop, is_fitted > 0))
            sorted_rows = every_row.sort_rows(is_fitted)
            return every_row.unsort_rows(
                every_row.sum_ties(sorted_rows) / 2 - every_row.sum_at_risk(sorted_rows)
            )
        return ProductLimit(
            replace(times, weights=is_fitted, strata=None)
        ).compute_prior_incidence()


def _transfer_totals(values: Array, source: Groups | None, target: Groups | None) -> Array:
    """Sum `values` within the strata `source`, and repeat the totals for the rows of `target`."""
    if source is None or target is None:
        return values.sum(-1, keepdims=True)
    return target.expand_to_rows(source.sum_by_group(values))


def _build_interpolation(eta: Array, is_fitted: Array) -> tuple[Array, Array]:
    """Return m Chebyshev nodes over each replicate's range of `eta`, and the Lagrange basis.

    The shapes are (replicates, m) and (replicates, m, 2, rows). A survival probability is analytic
    within pi / 2 of the real axis of eta, so m grows with the range, for an error near 1e-7.
    """
    low = eta.min((1, 2), initial=np.inf, where=is_fitted[:, None])
    high = eta.max((1, 2), initial=-np.inf, where=is_fitted[:, None])
    middle, radius = (low + high)[:, None] / 2, np.fmax(high - low, 1e-3)[:, None] / 2
    count = int(min(8 + 7 * radius.max(), 80))
    nodes = chebyshev.chebpts1(count)
    positions = np.clip((eta.reshape(len(eta), -1) - middle) / radius, -1, 1)
    basis = (
        np.linalg.inv(chebyshev.chebvander(nodes, count - 1)).T
        @ chebyshev.chebvander(positions, count - 1).mT
    )
    return middle + radius * nodes, basis.reshape(len(eta), count, *eta.shape[1:])


def fit_cox(data: ModelData, family: Family, link: Link, *, efron: bool = True) -> CoxFit:
    """Maximize the partial likelihood of each replicate.

    Parameters
    ----------
    data : ModelData
        Its formula has a `Surv()` response.
    family : Family
    link : Link
    efron : bool
        Whether tied events get Efron's approximation, or else Breslow's.

    Returns
    -------
    CoxFit
        A monotone likelihood is reported as separation.
    """
    if data.design.has_intercept and len(data.design.columns) > 1:
        data = replace(data, design=data.design.drop_intercept())
    follow_up = FollowUp.from_data(data)
    risk_sets = _get_risk_sets(data, follow_up)
    columns = risk_sets.sort_rows(follow_up.matrix.swapaxes(0, 1))
    scaling = ColumnScaling.standardize_columns(columns.swapaxes(0, 1), risk_sets.weights, False)
    offset = None if follow_up.offset is None else risk_sets.sort_rows(follow_up.offset)
    likelihood = PartialLikelihood(risk_sets, columns, offset, efron)
    maximum, aliased, null_directions = _maximize_partial_likelihood(likelihood, data.frame.batch)
    solution = build_solution(maximum, scaling, aliased, null_directions, follow_up.times.event)
    return CoxFit(
        data,
        solution,
        family,
        link,
        follow_up=follow_up,
        scaling=scaling,
        working_root=maximum.root,
        likelihood=likelihood,
    )


def _maximize_partial_likelihood(
    likelihood: PartialLikelihood, batch: Batch
) -> tuple[Maximum, Array, Array]:
    """Return the maximum, the aliased columns, which are set to 0, and their null directions."""
    risk_sets, columns, tolerance = (
        likelihood.risk_sets,
        likelihood.columns,
        choose_tolerance(batch),
    )
    start = np.zeros(columns.shape[1::-1])
    # The information that each column would have if every row were in every risk set.
    scale = (
        risk_sets.event_weights.sum(1)[:, None] * np.vecdot(columns, columns).T / columns.shape[2]
    )
    # With exits, a risk-set sum is a difference of cumulative sums, which needs float64.
    is_small = batch.row_count <= _MAX_SINGLE_PRECISION_ROWS
    if batch.is_simulated and is_small and risk_sets.exit_index is None:
        rounded = replace(likelihood, columns=columns.astype(np.float32))
        initial = rounded.evaluate_at(start)
        aliased, null_directions = find_null_directions(initial.information, 1e-3 * scale)
        if not aliased.any():
            maximum = maximize_in_single_precision(likelihood, rounded, start, tolerance, initial)
            return maximum, aliased, null_directions
    initial = likelihood.evaluate_at(start)
    aliased, null_directions = find_null_directions(initial.information, 1e-11 * scale)
    columns[aliased.T] = 0
    maximum = maximize_likelihood(likelihood, start, tolerance, None if aliased.any() else initial)
    return maximum, aliased, null_directions


def _get_risk_sets(data: ModelData, follow_up: FollowUp) -> RiskSets:
    """Return the sorted rows, which the candidates with this response and these rows share."""
    formula, cache = data.design.formula, data.frame.cache
    key = ("risk sets", formula.response, formula.strata, formula.onset, len(follow_up.matrix))
    if data.weights is not None:
        return RiskSets.from_event_times(follow_up.times)
    if key not in cache:
        cache[key] = RiskSets.from_event_times(follow_up.times)
    return cache[key]
