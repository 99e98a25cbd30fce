"""What all proportional-hazards regressions share: inference, and standardization to a risk."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

import numpy as np

from truedag.errors import TruedagError
from truedag.estimand.definition import Estimand
from truedag.estimand.scale import Summary
from truedag.estimation.estimates import Estimates, Failure
from truedag.estimation.inference.counterfactual_design import ContrastDesign
from truedag.estimation.inference.fitted_model import ContrastPrediction, Linearization, RowAverage
from truedag.estimation.inference.mean_prediction import predict_linear_contrast
from truedag.estimation.maximization import ColumnScaling, Maximum
from truedag.estimation.regression_fit import RegressionFit
from truedag.estimation.solution import Solution
from truedag.estimation.survival.follow_up import FollowUp, sum_intervals
from truedag.language.syntax import collect_names
from truedag.language.values import Array

# The statistics that are 1 where the horizon is later than the last observed time.
BEYOND_FOLLOW_UP, EXTRAPOLATED = "beyond_follow_up", "extrapolated"
LATE_ENTRY = "late_entry"  # 1 where no row is at risk early in the time up to the horizon

# Predictions and their derivatives by eta, both (replicates, 2, rows), and a function from the
# predictions' weights to the linearization through the baseline hazard.
type RiskPrediction = tuple[Array, Array, Callable[[Array], Linearization]]


@dataclass(eq=False, kw_only=True)
class HazardModelFit(RegressionFit):
    """A fitted model ``hazard(t) = baseline(t) * exp(eta)``, with log hazard ratios as `coef`.

    Its k parameters are the coefficients and then any of the baseline. A competing event is
    treated as censoring, so the hazard is cause-specific.

    Attributes
    ----------
    follow_up : FollowUp
    scaling : ColumnScaling
    working_root : (replicates, k, k) array
        The root of the inverse information, in the units of `scaling`.
    """

    follow_up: FollowUp
    scaling: ColumnScaling
    working_root: Array
    horizon_statistic: ClassVar[str] = BEYOND_FOLLOW_UP

    @abstractmethod
    def compute_score_residuals(self) -> Array:
        """Return each interval's term of the working score, as (replicates, k, intervals)."""

    @abstractmethod
    def compute_expected_events(self) -> Array:
        """Return each interval's weight times its cumulative hazard."""

    @abstractmethod
    def predict_risks(self, eta: Array, horizon: float, *, integrate: bool) -> RiskPrediction:
        """Predict the risk at `horizon`, or its integral up to it, from (replicates, 2, rows)."""

    @abstractmethod
    def compute_log_baseline(self, time: float) -> Array:
        """Return the log cumulative hazard at `time` for an eta of 0: (replicates, rows or 1)."""

    @abstractmethod
    def exceeds_follow_up(self, horizon: float) -> Array:
        """Return whether `horizon` is beyond the times that each replicate has observed."""

    def _whiten_contrasts(self, contrasts: Array) -> Array:
        root = self.scaling.unscale_rows(self.working_root)
        return contrasts @ root[:, :, : contrasts.shape[-1]].mT

    def compute_influence(self, contrasts: Array, levels: Array | None = None) -> Array:
        """Return each row's influence on `contrasts` of the parameters (R's dfbeta residuals)."""
        influence = (
            self._whiten_contrasts(contrasts) @ self.working_root @ self.compute_score_residuals()
        )
        return sum_intervals(influence, self.data.frame.batch.row_count)

    @property
    def _small_sample_factor(self) -> Array:
        """As in R's survival package, the clustered sandwich has no factor G / (G - 1)."""
        df = self.dependence.df
        return df / (df + 1) if self.cluster and df is not None else np.ones(1)

    def compute_variance(
        self,
        gradient: Array,
        influence: Array | None = None,
        linear_predictor_gradient: Array | None = None,
    ) -> Array:
        """Return the variance under `se_type` of a statistic, from its Linearization's fields."""
        if self.se_type != "model":
            return super().compute_variance(gradient, influence)
        whitened = self._whiten_contrasts(gradient[:, None])[:, 0]
        variance = np.vecdot(whitened, whitened)
        return variance if influence is None else variance + np.vecdot(influence, influence)

    def compute_residuals(
        self, kind: Literal["response", "pearson", "deviance"] = "response"
    ) -> Array:
        """Return the martingale residuals, or their Pearson or deviance form."""
        weights, row_count = self.data.prior_weights, self.data.frame.batch.row_count
        events = sum_intervals(self.follow_up.times.event * 1.0, row_count)
        with np.errstate(all="ignore"):
            expected = sum_intervals(self.compute_expected_events(), row_count)
            expected = expected if weights is None else expected / weights
            residuals = events - expected
            if kind == "deviance":
                deviances = -2 * (residuals + np.log(np.where(events > 0, expected, 1.0)))
                return np.sign(residuals) * np.sqrt(np.abs(deviances))
            return residuals / np.sqrt(expected) if kind == "pearson" else residuals

    def _predict_ends(self, estimand: Estimand) -> tuple[ContrastDesign, Array]:
        ends = ContrastDesign(self.design, self.plan_contrast(estimand))
        predictors = ends.compute_predictors(self.eta, self.solution.beta)
        return ends, np.stack(np.broadcast_arrays(*predictors), 1)

    def compute_mean_survival(self, estimand: Estimand, average: RowAverage, times: Array) -> Array:
        """Return the mean survival in single precision, as (times, replicates, 2 ends)."""
        ends, eta = self._predict_ends(estimand)
        shift = average(eta[:, 0])[:, None]
        ratios = np.exp(eta - shift[:, None]).astype(np.float32)
        weights = (average.weights / average.total[:, None]).astype(np.float32)[:, None]
        baselines = (np.exp(self.compute_log_baseline(time) + shift) for time in times.tolist())
        means = [
            np.vecdot(np.exp(ratios * -each[:, None].astype(np.float32)), weights)
            for each in baselines
        ]
        return np.where(
            ends.check_estimability(self.solution, average)[:, None] == 0, means, np.nan
        )

    def predict_contrast(self, estimand: Estimand, average: RowAverage) -> ContrastPrediction:
        """Predict each row's log hazard ratio, or its risks or restricted means."""
        plan, formula = self.plan_contrast(estimand), self.design.formula
        for expr in formula.strata:
            if {*collect_names(expr)} & {*estimand.contrasts, *estimand.transforms}:
                message = "the exposure defines the strata, so it has no hazard ratio"
                raise TruedagError(
                    message, expr.span, 'Make it a term, or use method = "kaplan_meier".'
                )
        if estimand.summary is Summary.HAZARD:
            prediction = predict_linear_contrast(
                self.design, self.solution, self.link, plan, average
            )
            assert prediction
            return prediction
        if estimand.time_horizon is None:
            raise TruedagError(
                f"a survival model cannot estimate the mean of {estimand.outcome}",
                formula.response.span,
                "Ask about the hazard, or about the risk at a horizon.",
            )
        if formula.onset and formula.onset not in plan.estimand.contrasts:
            message = "a risk is not defined by a model in which a covariate changes over time"
            raise TruedagError(
                message, formula.response.span, 'Set summary = "hazard", or remove after().'
            )
        horizon, (ends, eta) = estimand.time_horizon, self._predict_ends(estimand)
        integrate = estimand.summary is Summary.RESTRICTED_MEAN
        values, slopes, linearize_baseline = self.predict_risks(eta, horizon, integrate=integrate)
        sign, values = (-1, horizon - values) if integrate else (1, values)

        def linearize(low_weights: Array, high_weights: Array) -> Linearization:
            weights = np.empty(eta.shape)
            weights[:, 0], weights[:, 1] = sign * low_weights, sign * high_weights
            gradient, influence, _ = linearize_baseline(weights)
            gradient[:, : len(self.names)] += ends.compute_gradient(
                *(weights * slopes).swapaxes(0, 1)
            )
            return Linearization(gradient, influence)

        failure = ends.check_estimability(self.solution, average)
        return ContrastPrediction(values[:, 0], values[:, 1], linearize, failure)

    def summarize(
        self,
        estimand: Estimand | None,
        terms: Collection[str] = (),
        statistics: Mapping[str, Array] | None = None,
    ) -> Estimates:
        """Collect the estimates, with the event count and whether the horizon was observed."""
        statistics = {
            **(statistics or {}),
            "events": np.count_nonzero(self.follow_up.times.event, 1) * 1.0,
        }
        if estimand and estimand.time_horizon is not None:
            statistics[self.horizon_statistic] = self.exceeds_follow_up(estimand.time_horizon) * 1.0
            if self.horizon_statistic == BEYOND_FOLLOW_UP:
                statistics[LATE_ENTRY] = (
                    self.follow_up.times.starts_late(estimand.time_horizon) * 1.0
                )
        estimates = super().summarize(estimand, terms, statistics)
        return replace(
            estimates,
            failure=np.where(self.failure == Failure.NO_EVENTS, self.failure, estimates.failure),
        )


def build_solution(
    maximum: Maximum, scaling: ColumnScaling, aliased: Array, null_directions: Array, event: Array
) -> Solution:
    """Convert the `maximum` in working units to the solution for the first p parameters.

    Parameters
    ----------
    maximum : Maximum
    scaling : ColumnScaling
    aliased : (replicates, p) bool array
    null_directions : (replicates, p, p) array
        In working units.
    event : (replicates, intervals) bool array

    Returns
    -------
    Solution
    """
    size, (count, total) = aliased.shape[1], maximum.parameters.shape
    failure = np.where(maximum.converged, Failure.NONE, Failure.NO_CONVERGENCE).astype(np.int8)
    failure[maximum.divergence[:, size:].any(1)] = Failure.NO_CONVERGENCE
    failure[~event.any(1)] = Failure.NO_EVENTS
    root = scaling.unscale_rows(maximum.root)[:, :, :size]
    solution = Solution(
        failure,
        scaling.unscale_rows(maximum.parameters[:, None])[:, 0, :size],
        root if size == total else np.linalg.qr(root, "r"),
        np.ones(count),
        aliased,
        size - aliased.sum(1),
        maximum.loglik,
        total - size,
    )
    if null_directions.any():
        padded = np.pad(null_directions, ((0, 0), (0, 0), (0, total - size)))
        solution.null_directions = scaling.unscale_directions(padded)[:, :, :size]
    if maximum.divergence.any():
        solution.separation_directions = scaling.unscale_directions(maximum.divergence[:, None])[
            :, :, :size
        ]
    return solution
