"""A fitted propensity model: its weights, their influence, and overlap and balance diagnostics."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np

from truedag.curves import Curve, CurveKind, summarize_curve
from truedag.estimation.design.matrix import stack_columns
from truedag.estimation.estimates import Failure, add_failure
from truedag.estimation.regression_fit import RegressionFit
from truedag.estimators.binary_exposure import BinaryExposure
from truedag.estimators.composite import get_term_failures
from truedag.estimators.learners import LearnedPredictions
from truedag.language.values import Array

_EXTREME_PROPENSITY_RATIO = 0.02  # relative to the prevalence of the same exposure value


@dataclass(eq=False)
class PropensityFit:
    """One exposure's fitted model. Arrays are (replicates or 1, rows).

    Attributes
    ----------
    fit
        The logistic regression of the exposure's indicator.
    exposure
        The exposure's coding.
    membership
        Whether each row is in the target population, were its indicator 0 and were it 1. None if
        the population is all rows.
    learned
        A learner's scores, which replace those of `fit`.
    """

    fit: RegressionFit
    exposure: BinaryExposure
    membership: tuple[Array, Array] | None = None
    learned: LearnedPredictions | None = None

    @cached_property
    def scores(self) -> Array:
        """P(exposed | covariates), clipped to the open interval (0, 1) in every row."""
        if self.learned:
            return np.clip(self.learned.values[0], 0.01, 0.99)  # trees predict exactly 0 and 1
        eta = np.asarray(self.fit.eta, float)
        return np.clip(self.fit.link.compute_mean(eta), 1e-15, 1 - 1e-15)

    @property
    def logits(self) -> Array:
        """The log odds of `scores`."""
        return np.log(self.scores / (1 - self.scores)) if self.learned else self.fit.eta

    @cached_property
    def tilt(self) -> Array:
        """P(in the target population | covariates); 0 in rows that are not fitted."""
        if self.membership is None:
            return self.fit.design.frame.ones
        unexposed, exposed = self.membership
        return np.asarray(unexposed + (exposed - unexposed) * self.scores)

    @cached_property
    def weights(self) -> Array:
        """`tilt` / P(observed exposure | covariates)."""
        return np.asarray(self.tilt / np.abs(1 - self.fit.data.y - self.scores))

    @cached_property
    def prevalence(self) -> Array:
        """The fraction of rows that are exposed, of shape (replicates, 1)."""
        return self.fit.design.frame.compute_mean(self.fit.data.y)[:, None]

    def average_over_population(self, values: Array) -> Array:
        """Return the mean of `values`, weighted by `tilt`."""
        return np.asarray(np.vecdot(values, self.tilt) / np.maximum(self.tilt.sum(1), 1e-300))

    @cached_property
    def separated_fraction(self) -> Array:
        """The fraction of the population whose score is within 1e-6 of 0 or 1."""
        return self.average_over_population(np.abs(self.scores - 0.5) > 0.5 - 1e-6)

    @property
    def failure(self) -> Array:
        """Failure codes. Separation fails a fit only if it affects over half of the rows."""
        if self.learned:
            return self.learned.failure
        failure = get_term_failures(self.fit, ())
        return add_failure(failure, self.separated_fraction > 0.5, Failure.SEPARATION)

    def compute_influence_correction(self, influence: Array) -> Array:
        """Return the influence of estimating the weights on k sums that are linear in them.

        Parameters
        ----------
        influence
            The sums' terms with the weights taken as known, of shape (replicates, k, rows).
        """
        if self.learned:
            return np.zeros((1, 1, 1))
        # The derivative of a log weight by the linear predictor is P(exposed | population) - y.
        target = self.scores
        if self.membership:
            target = self.membership[1] * target / np.maximum(self.tilt, 1e-300)
        data, root, matrix = self.fit.data, self.fit.solution.root, self.fit.design.matrix
        gradients = (influence * (target - data.y)[:, None]) @ matrix.mT
        # The logistic score is y - p, so `scores` spare the fit's own working values.
        residuals = data.y - self.scores
        if data.weights is not None:
            residuals *= data.weights
        return gradients @ root.mT @ root @ matrix * residuals[:, None]

    def compute_balance(self, weights: Array) -> tuple[list[str], Array, Array]:
        """Return the covariate columns' names and standardized mean differences.

        The differences, of shape (replicates, columns), are before and after applying `weights`.
        They are divided by the sd of the exposed for an ATT, of the unexposed for an ATC, and
        otherwise by the pooled sd. The variance of a 0/1 column is p (1 - p).
        """
        design, exposed = self.fit.design, self.fit.data.y
        start = int(design.has_intercept)
        matrix = design.matrix[:, start:]
        arms = stack_columns([design.frame.ones - exposed, exposed])
        weighted_arms = arms * weights[:, None]
        sizes, squares = arms.sum(-1)[:, None], matrix * matrix
        means = matrix @ arms.mT / sizes
        weighted_means = matrix @ weighted_arms.mT / weighted_arms.sum(-1)[:, None]
        is_continuous = (squares != matrix).any(-1, keepdims=True)
        variances = (squares @ arms.mT - sizes * means**2) / (sizes - is_continuous)
        is_target = [mask.any() for mask in self.membership or (exposed, exposed)]
        sd = np.sqrt(variances[..., is_target if any(is_target) else slice(None)].mean(-1))
        before, after = (np.diff(each)[..., 0] / sd for each in (means, weighted_means))
        return design.names[start:], before, after

    def compute_balance_curves(self, weights: Array) -> tuple[Curve, ...]:
        """Return the series of the covariate balance plot."""
        with np.errstate(all="ignore"):
            names, *differences = self.compute_balance(weights)
        pairs = zip(("before", "after"), differences, strict=True)
        curves = (summarize_curve(CurveKind.BALANCE, label, names, each) for label, each in pairs)
        return tuple(curves) if names else ()


def compute_overlap_statistics(propensities: Sequence[PropensityFit]) -> dict[str, Array]:
    """Return the overlap diagnostics of each replicate.

    ``effective_rows`` is Kish's effective sample size, (Σw)² / Σw², of the stabilized weights, and
    ``effective_share`` its smallest fraction of an exposure group. ``remote_share`` and
    ``certain_share`` are the fractions of the population with an extreme and a separated score.
    If the exposure defines the population, ``odds_effective_share`` repeats ``effective_share``.
    """
    first = propensities[0]
    weights, is_extreme = np.ones(1), np.zeros(1, bool)
    for propensity in propensities:
        prevalence, scores = propensity.prevalence, propensity.scores
        weights = weights * propensity.weights * np.abs(1 - propensity.fit.data.y - prevalence)
        ratio = _EXTREME_PROPENSITY_RATIO
        if propensity.membership:  # an exposure value is needed only where the population is
            ratio = ratio * propensity.tilt / propensity.tilt.mean(1, keepdims=True)
        is_extreme = is_extreme | (scores < ratio * prevalence)
        is_extreme = is_extreme | (scores > 1 - ratio * (1 - prevalence))
    squares = weights * weights
    is_used = first.fit.design.frame.ones if first.membership is None else np.sign(first.tilt)
    total = [np.vecdot(values, is_used) for values in (weights, squares, is_used)]
    fractions = []
    for propensity in propensities:
        exposed = [
            np.vecdot(values, propensity.fit.data.y) for values in (weights, squares, is_used)
        ]
        unexposed = [whole - part for whole, part in zip(total, exposed, strict=True)]
        fractions += [linear**2 / square / count for linear, square, count in (exposed, unexposed)]
    statistics = {
        "effective_rows": total[0] ** 2 / total[1],
        "effective_share": reduce(np.minimum, fractions),
        "remote_share": first.average_over_population(is_extreme),
        "certain_share": reduce(np.maximum, (each.separated_fraction for each in propensities)),
    }
    if first.membership and not np.array_equal(*first.membership):
        statistics["odds_effective_share"] = statistics["effective_share"]
    return statistics
