"""Weibull and exponential regression, with ``cumulative hazard = exp(eta) * t ** shape``.

The log-likelihood is a Poisson one, in which log(t) is a further column whose coefficient is the
shape, plus log(shape) for each event. An entry time adds a copy of its row with a negated weight.
R's `survreg` reports the same model as ``-coef / shape``, with ``scale = 1 / shape``.
"""

from dataclasses import dataclass, replace

import numpy as np

from truedag.errors import TruedagError
from truedag.estimation.design.model_data import ModelData
from truedag.estimation.estimates import Estimate
from truedag.estimation.glm.families.base import Family
from truedag.estimation.glm.links import Link
from truedag.estimation.inference.fitted_model import Linearization
from truedag.estimation.linalg.elimination import view_diagonal
from truedag.estimation.maximization import (
    ColumnScaling,
    LocalModel,
    choose_tolerance,
    find_null_directions,
    maximize_likelihood,
    sum_row_products,
)
from truedag.estimation.survival.follow_up import FollowUp, check_rows, sum_intervals
from truedag.estimation.survival.hazard_model import (
    EXTRAPOLATED,
    HazardModelFit,
    RiskPrediction,
    build_solution,
)
from truedag.language.values import Array

_QUADRATURE_NODES = 24


@dataclass(frozen=True)
class WeibullLikelihood:
    """The log-likelihood of a batch, without its constant.

    Attributes
    ----------
    matrix : (replicates, k, terms) array
        The working columns. If `has_shape`, the last is that of log(t).
    offset, weights, events : (replicates, terms) array
        `events` is the weight of each event, and 0 elsewhere.
    has_shape : bool
    """

    matrix: Array
    offset: Array
    weights: Array
    events: Array
    has_shape: bool

    def select_replicates(self, indices: Array) -> WeibullLikelihood:
        """Return the likelihood of the replicates at `indices`."""
        arrays = self.matrix, self.offset, self.weights, self.events
        matrix, offset, weights, events = (array[indices] for array in arrays)
        return WeibullLikelihood(matrix, offset, weights, events, self.has_shape)

    def compute_expected(self, parameters: Array) -> tuple[Array, Array]:
        """Return the log cumulative hazard of each term, and its exponential times the weight."""
        eta = (parameters[:, None] @ self.matrix)[:, 0] + self.offset
        return eta, np.exp(eta) * self.weights

    def evaluate_at(self, parameters: Array) -> LocalModel:
        """Return the log-likelihood and its derivatives at `parameters`."""
        eta, expected = self.compute_expected(parameters)
        loglik = np.vecdot(self.events, eta) - expected.sum(1)
        score = np.vecdot(self.matrix, (self.events - expected)[:, None])
        information = sum_row_products(self.matrix * expected[:, None], self.matrix)
        if self.has_shape:
            total, shape = self.events.sum(1), parameters[:, -1]
            loglik += total * np.log(shape)
            score[:, -1] += total / shape
            information[:, -1, -1] += total / shape**2
        return LocalModel(loglik, score, information)


@dataclass(eq=False, kw_only=True)
class WeibullFit(HazardModelFit):
    """A fitted Weibull or exponential model. The intercept is the logarithm of the rate.

    Attributes
    ----------
    likelihood : WeibullLikelihood
    working_parameters : (replicates, k) array
    """

    likelihood: WeibullLikelihood
    working_parameters: Array
    horizon_statistic = EXTRAPOLATED

    def compute_expected_events(self) -> Array:
        """Return each interval's weight times its cumulative hazard."""
        expected = self.likelihood.compute_expected(self.working_parameters)[1]
        return sum_intervals(expected, self.follow_up.matrix.shape[2])

    def compute_score_residuals(self) -> Array:
        """Return each interval's term of the working score, as (replicates, k, intervals)."""
        likelihood, parameters = self.likelihood, self.working_parameters
        residuals = likelihood.events - likelihood.compute_expected(parameters)[1]
        scores = likelihood.matrix * residuals[:, None]
        if likelihood.has_shape:
            scores[:, -1] += likelihood.events / parameters[:, -1:]
        return sum_intervals(scores, self.follow_up.matrix.shape[2])

    def compute_log_baseline(self, time: float) -> Array:
        """Return ``shape * log(time)``."""
        shape = self.solution.parameters.get("shape")
        return np.log(time) * (shape.value[:, None] if shape else np.ones((1, 1)))

    def exceeds_follow_up(self, horizon: float) -> Array:
        """Return whether every observed time is before `horizon`."""
        return self.follow_up.times.stop.max(1) < horizon

    def predict_risks(self, eta: Array, horizon: float, *, integrate: bool) -> RiskPrediction:
        """Predict ``1 - exp(-exp(eta) * horizon ** shape)``, or its integral up to `horizon`."""
        has_shape = self.likelihood.has_shape
        log_baseline = self.compute_log_baseline(horizon)
        times, node_weights = np.array([horizon]), np.ones(1)
        if integrate:  # t = horizon * s³ smooths the integrand at 0
            nodes, node_weights = np.polynomial.legendre.leggauss(_QUADRATURE_NODES)
            times, node_weights = (
                horizon * ((nodes + 1) / 2) ** 3,
                node_weights * horizon * 3 / 8 * (nodes + 1) ** 2,
            )
        values, slopes, by_shape = np.zeros((3, *eta.shape))
        ratios = np.exp(eta + log_baseline[:, None])
        for time, node_weight in zip(times, node_weights, strict=True):
            cumulative = ratios * np.exp(self.compute_log_baseline(time) - log_baseline)[:, None]
            survival = node_weight * np.exp(-cumulative)
            values += node_weight - survival
            survival *= cumulative
            slopes += survival
            by_shape += survival * np.log(time)

        def linearize_baseline(weights: Array) -> Linearization:
            gradient = np.zeros(self.working_parameters.shape)
            gradient[:, -1] = has_shape * (weights * by_shape).sum((1, 2))
            return Linearization(gradient)

        return values, slopes, linearize_baseline


def fit_weibull(
    data: ModelData, family: Family, link: Link, *, has_shape: bool = True
) -> WeibullFit:
    """Fit each replicate by maximum likelihood; with the shape fixed at 1 unless `has_shape`."""
    formula, follow_up = data.design.formula, FollowUp.from_data(data)
    times, matrix = follow_up.times, follow_up.matrix
    if formula.strata:
        message = f"strata() requires the cox family, not {family.name}"
        raise TruedagError(message, formula.strata[0].span, "Use C() for a rate in each stratum.")
    assert formula.survival
    problem = f"but the {family.name} family needs event times above 0"
    check_rows(
        times.event & (times.stop == 0),
        times.stop,
        formula.survival.stop,
        problem,
        'Use family = "cox".',
    )

    ends, size = times.stop, matrix.shape[1]
    weights = np.ones(ends.shape) if times.weights is None else times.weights
    events = weights * times.event
    offset = np.zeros(ends.shape) if follow_up.offset is None else follow_up.offset
    if times.start is not None:
        ends, weights = np.hstack([ends, times.start]), np.hstack([weights, -weights])
        events, offset, matrix = (
            np.hstack([events, 0 * events]),
            np.tile(offset, 2),
            np.tile(matrix, 2),
        )
    weights = weights * (ends > 0)
    log_times = np.log(np.where(ends > 0, ends, 1.0))
    matrix = np.concatenate([matrix, log_times[:, None]], 1) if has_shape else matrix.copy()
    has_intercept = data.design.has_intercept
    scaling = ColumnScaling.standardize_columns(
        matrix, np.abs(weights), has_intercept, has_intercept
    )
    products = matrix[:, :size] @ matrix[:, :size].mT
    aliased, null_directions = find_null_directions(products, 1e-11 * view_diagonal(products))
    matrix[:, :size][aliased] = 0
    likelihood = WeibullLikelihood(
        matrix, offset if has_shape else offset + log_times, weights, events, has_shape
    )

    start: Array = np.zeros(matrix.shape[:2])
    if has_shape:  # a shape of 1, unless the times are too dispersed for that
        start[:, -1] = np.minimum(1 / scaling.scales[:, -1], 12)
    if has_intercept:
        start[:, 0] = np.log(events.sum(1) / likelihood.compute_expected(start)[1].sum(1))
    start[~np.isfinite(start)] = 0  # without events
    maximum = maximize_likelihood(likelihood, start, choose_tolerance(data.frame.batch))
    constant = has_shape * events.sum(1) * np.log(scaling.scales[:, -1]) - np.vecdot(
        events, log_times
    )
    solution = build_solution(
        replace(maximum, loglik=maximum.loglik + constant),
        scaling,
        aliased,
        null_directions,
        times.event,
    )
    if has_shape:
        shape, se = maximum.parameters[:, -1], np.linalg.norm(maximum.root[:, :, -1], axis=1)
        solution.parameters = {
            "shape": Estimate(shape * scaling.scales[:, -1], se * scaling.scales[:, -1])
        }
    return WeibullFit(
        data,
        solution,
        family,
        link,
        follow_up=follow_up,
        scaling=scaling,
        working_root=maximum.root,
        likelihood=likelihood,
        working_parameters=maximum.parameters,
    )
