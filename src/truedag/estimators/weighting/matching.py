"""Nearest-neighbor matching on the propensity score, with replacement.

Each row of the target population is matched to the nearest row of the other exposure group. The
formula is then fitted with each row weighted by its number of uses.
"""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from pydantic import Field

from truedag.estimand.definition import Estimand
from truedag.estimand.scale import Summary
from truedag.estimation.batch import Batch
from truedag.estimation.inference.fitted_model import RowAverage
from truedag.estimation.inference.standardization import standardize_effect
from truedag.estimation.regression import Regression
from truedag.estimation.regression_fit import RegressionFit
from truedag.estimators.base import Capabilities, EstimatorFit, EstimatorOptions, Feature
from truedag.estimators.weighting.ipw import IpwEstimator, WeightedFit
from truedag.estimators.weighting.propensity import PropensityOptions
from truedag.estimators.weighting.propensity_fit import compute_overlap_statistics
from truedag.language.values import Array

_TIE_TOLERANCE = 1e-10


class MatchingOptions(PropensityOptions):
    """The keys of ``method = "matching"``."""

    caliper: float | None = Field(
        default=None,
        gt=0,
        allow_inf_nan=False,
        description="The largest distance of a match, in sds of the propensity score. Rows with "
        "no match are dropped from the population.",
    )


@dataclass(eq=False)
class _MatchedFit(WeightedFit):
    """A fit whose influence function allows for the balance that matching creates.

    Write a row's influence per unit of weight as g(score) + e, with one function g for each
    exposure group. Matching makes the weighted sum of each g equal its sum over the targets, so
    only e is multiplied by the weights, and only e is affected by estimating the score (compare
    Abadie and Imbens 2016; Otsu and Rai 2017). Each g is linear in the score's logit.
    """

    targets: Array = field(kw_only=True)
    match_weights: Array = field(kw_only=True)

    def compute_influence(self, contrasts: Array, levels: Array | None = None) -> Array:
        influence = RegressionFit.compute_influence(self, contrasts, levels)
        (propensity,) = self.propensities
        logits, exposed = propensity.logits[:, None], propensity.fit.data.y[:, None]
        weights = self.match_weights[:, None]
        residuals, total = influence.copy(), np.zeros(1)

        def sum_products(first: Array, second: Array) -> Array:
            return np.vecdot(first, second)[..., None]

        for arm in (1 - exposed, exposed):
            arm_weights, arm_influence = weights * arm, influence * arm
            size = sum_products(weights, arm)
            centered = logits - sum_products(arm_weights, logits) / size
            squares = sum_products(arm_weights * centered, centered)
            slope = sum_products(arm_influence, centered) / np.where(
                squares > 1e-9, squares, np.inf
            )
            fitted = slope * centered + sum_products(influence, arm) / size
            residuals -= fitted * arm_weights
            total = total + fitted
        correction = propensity.compute_influence_correction(residuals)
        return residuals + total * self.targets[:, None] + correction

    def compute_df(self, contrast: Array) -> Array:
        """Return Satterthwaite's degrees of freedom: a few reused rows dominate the variance."""
        squares = self.match_weights**2
        df: Array = np.maximum(squares.sum(1) ** 2 / np.vecdot(squares, squares), 1)
        own_df = super().compute_df(contrast)
        return df if own_df is None else np.minimum(df, own_df)


class MatchingEstimator(IpwEstimator):
    """Propensity score matching. Without a question, it matches the exposed rows: the ATT."""

    name = "matching"
    summary = "Compares each row with its nearest neighbor by propensity score in the other group."
    options_type = MatchingOptions
    options: MatchingOptions
    capabilities = Capabilities(
        unsupported=(Feature.RANDOM_EFFECTS, Feature.SMOOTHS, Feature.WEIGHTS),
        summaries=tuple(Summary),
        custom_families=True,
    )

    def __init__(
        self, regression: Regression, options: EstimatorOptions, location: str = ""
    ) -> None:
        super().__init__(regression, options, location)
        self.require_one_exposure()

    def fit_chunk(
        self, batch: Batch, estimand: Estimand | None, terms: Collection[str]
    ) -> EstimatorFit:
        """Match, fit the formula to the matched rows, and report the covariates' balance."""
        (propensity,) = self.fit_propensities(batch, estimand)
        frame = propensity.fit.design.frame
        if estimand is None:
            propensity.membership = 0 * frame.ones, frame.ones
        scores = propensity.scores
        is_exposed = np.broadcast_to(propensity.fit.data.y > 0, scores.shape)
        unexposed, exposed = propensity.membership or (frame.ones, frame.ones)
        is_target = np.where(is_exposed, exposed > 0, unexposed > 0)
        max_distance = np.ones(len(scores))
        if self.options.caliper:
            deviations = (scores - frame.compute_mean(scores)[:, None]) * frame.ones
            sd = np.sqrt(np.vecdot(deviations, deviations) / (frame.row_counts - 1))
            max_distance = np.minimum(self.options.caliper * sd, 1)
        is_eligible = np.broadcast_to(unexposed + exposed > 0, scores.shape)
        targets, uses = match_nearest(scores, is_exposed, is_target, is_eligible, max_distance)
        weights = targets + uses

        data = self.regression.build_data(batch, self.references)
        data = replace(data, weights=weights if data.weights is None else weights * data.weights)
        build_fit = partial(_MatchedFit, targets=targets, match_weights=weights)
        fit = self.fit_weighted(data, [propensity], build_fit)
        names, before, after = propensity.compute_balance(weights)
        average = RowAverage(targets, targets.sum(1), False)
        statistics = {
            **compute_overlap_statistics([propensity]),
            "effective_rows": weights.sum(1) ** 2 / np.vecdot(weights, weights),
            "matched_share": average.total / np.count_nonzero(is_target, axis=1),
            **{f"smd_before:{name}": before[:, j] for j, name in enumerate(names)},
            **{f"smd_after:{name}": after[:, j] for j, name in enumerate(names)},
        }
        estimates = fit.summarize(None, terms, statistics)
        if estimand:
            effect, failure = standardize_effect(fit, estimand, average)
            estimates = replace(estimates, effect=effect, failure=failure)
        curves = partial(propensity.compute_balance_curves, weights)
        return EstimatorFit(estimates, compute_curves=curves)


def match_nearest(
    scores: Array, is_exposed: Array, is_target: Array, is_eligible: Array, max_distance: Array
) -> tuple[Array, Array]:
    """Match each target to the eligible row of the other exposure group with the nearest score.

    Rows with tied scores share a match equally.

    Parameters
    ----------
    scores
        Values in [0, 1], of shape (replicates, rows).
    is_exposed, is_target, is_eligible
        Masks of the same shape.
    max_distance
        Each replicate's caliper, at most 1.

    Returns
    -------
    targets, uses
        For each row: 1 if it is a target that has a match, and how often it is used as a match.
    """
    count, row_count = scores.shape
    offsets = np.arange(count)[:, None]
    # Sorting scores whose lowest bits hold the row index is several times faster than argsort.
    index_mask = (1 << row_count.bit_length()) - 1
    packed = ((scores + 1).view(np.int64) & ~index_mask) | np.arange(row_count)
    packed.sort()
    order = ((packed & index_mask) + row_count * offsets).ravel()
    # One sorted sequence, in which different replicates are further apart than any caliper.
    keys = (scores + 3 * offsets).ravel()[order]
    targets, uses = np.zeros(scores.size), np.zeros(scores.size)
    for is_source in (is_exposed, ~is_exposed):
        if not (is_seeking := is_target & is_source).any():
            continue
        is_donor = (is_eligible & ~is_source).ravel()[order]
        donors, seekers = np.flatnonzero(is_donor), np.flatnonzero(is_seeking.ravel()[order])
        donor_keys = np.concatenate([[-np.inf], keys[donors], [np.inf]])
        below, seeker_keys = is_donor.cumsum()[seekers], keys[seekers]
        gap_below, gap_above = seeker_keys - donor_keys[below], donor_keys[below + 1] - seeker_keys
        is_matched = np.minimum(gap_below, gap_above) <= max_distance[seekers // row_count]
        nearest = (below + (gap_above < gap_below))[is_matched]
        tie_groups = np.cumsum(np.diff(donor_keys[:-1]) > _TIE_TOLERANCE)
        sizes = np.bincount(tie_groups)
        group_uses = np.bincount(tie_groups[nearest - 1], minlength=len(sizes))
        uses[order[donors]] = (group_uses / np.maximum(sizes, 1))[tie_groups]
        targets[order[seekers[is_matched]]] = 1
    return targets.reshape(scores.shape), uses.reshape(scores.shape)
