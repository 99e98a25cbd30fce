"""Difference in differences with staggered adoption (Callaway and Sant'Anna 2021).

Cohort g is the units first exposed in period g. ATT(g, t) is its mean change in the outcome from
period g - 1 to t, less that of the control units. Before g, the change is from t - 1 to t, which
gives placebo effects. With covariates, the controls' change is predicted by least squares.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from pydantic import Field

from truedag.curves import Curve, CurveKind, summarize_curve
from truedag.estimand.definition import Estimand
from truedag.estimation.batch import Batch
from truedag.estimation.chunking import CHUNK_CELLS, estimate_in_chunks
from truedag.estimation.design.groups import Groups, get_groups
from truedag.estimation.estimates import Estimate, Estimates, Failure, add_failure
from truedag.estimation.formula.references import VariableReference
from truedag.estimation.formula.terms import Term
from truedag.estimation.inference.term_selection import match_terms
from truedag.estimation.linalg.elimination import compute_inverse_root
from truedag.estimation.regression import Regression
from truedag.estimators.assumptions import check_placebo_effect
from truedag.estimators.base import (
    CandidateGraphProtocol,
    Capabilities,
    EstimatorFit,
    EstimatorOptions,
    Feature,
    IdentificationCheck,
    Simulator,
)
from truedag.estimators.formula_estimator import FormulaEstimator
from truedag.estimators.reasons import EstimatorReason
from truedag.flags import Finding, FlagKind
from truedag.language.grouping import Grouping
from truedag.language.syntax import quote_name
from truedag.language.values import Array


class DidOptions(EstimatorOptions):
    """The keys of ``method = "did"``."""

    control: Literal["never", "not_yet"] = Field(
        default="never",
        description='The control units: those "never" exposed, or also those "not_yet" exposed.',
    )


@dataclass(frozen=True)
class _Panel:
    """The arrangement of a batch's rows by period and unit."""

    periods: Array  # each row's period index
    units: Grouping

    def arrange_rows(self, values: Array) -> Array:
        """Convert (..., rows) to (..., periods, units), with 0 where a unit has no row."""
        cells = np.zeros((*values.shape[:-1], self.periods.max() + 1, self.units.count))
        cells[..., self.periods, self.units.codes] = values
        return cells


class DidEstimator(FormulaEstimator):
    """Group-time effects, averaged over the exposed rows overall and by time since adoption."""

    name = "did"
    summary = "Compares each adoption cohort's change over time with that of unexposed units."
    options_type = DidOptions
    options: DidOptions
    capabilities = Capabilities(
        unsupported=(
            Feature.RANDOM_EFFECTS,
            Feature.SMOOTHS,
            Feature.WEIGHTS,
            Feature.NO_INTERCEPT,
        ),
        effects=("total",),
        scales=("difference",),
        identified_by_assumptions=True,
    )

    def __init__(
        self, regression: Regression, options: EstimatorOptions, location: str = ""
    ) -> None:
        super().__init__(regression, options, location)
        self.require_linear_response()
        if regression.se != "model" and not regression.cluster:
            raise self.build_error(
                f"clusters its standard errors by unit, so se cannot be {regression.se}",
                'Remove the key se, or name a larger group: se = "cluster(state)".',
            )

    @classmethod
    def find_method_references(
        cls, options: EstimatorOptions, location: str = ""
    ) -> tuple[VariableReference, ...]:
        """Return ``time``, which defines the periods."""
        return (VariableReference("time", role="group"),)

    def validate_estimand(self, estimand: Estimand) -> None:
        """Also require one exposure, in the outcome's own period, and an exposed population."""
        super().validate_estimand(estimand)
        self.require_plain_response(estimand)
        if len(estimand.exposures) > 1 or estimand.horizon or estimand.population_side == 0:
            raise self.build_error(
                "estimates the effect of one exposure on the exposed rows, with no horizon",
                f'Set population = "{quote_name(estimand.exposures[0])} == 1" in [question].',
            )

    def fit_chunk(
        self, batch: Batch, estimand: Estimand | None, terms: Collection[str]
    ) -> EstimatorFit:
        """Estimate the overall effect, and the terms ``event_time(k)``."""
        formula, panel = self.regression.formula, self._build_panel(batch)
        exposure = self.get_exposure(estimand)
        covariates = tuple(
            term
            for term in formula.terms
            if not _is_differenced_out(term, batch)
            and {r.name for r in term.references}.isdisjoint(
                (exposure, *(estimand.transforms if estimand else ()))
            )
        )
        regression = Regression(replace(formula, terms=covariates), where=self.regression.where)
        data = regression.build_data(batch, self.references)
        binary = self.encode_exposure(batch, exposure)
        is_observed = panel.arrange_rows(data.frame.ones)
        is_exposed = panel.arrange_rows(binary.indicator * data.frame.ones) > 0
        has_adopted = np.maximum.accumulate(is_exposed, 1)
        if (has_adopted & ~is_exposed & (is_observed > 0)).any():
            raise self.build_error(
                f"needs an exposure that stays on once it starts, but {exposure} switches off",
                "Use a regression with fixed effects, or an indicator of having ever been exposed.",
            )
        is_target = is_observed
        if estimand and estimand.population and estimand.population.condition:
            is_target = panel.arrange_rows(
                data.frame.evaluate_condition(estimand.population.condition)
            )
        totals, counts, control_counts = self._sum_by_event_time(
            panel.arrange_rows(data.y),
            panel.arrange_rows(data.design.matrix).swapaxes(1, 2),
            is_observed,
            is_target,
            cohorts=(~has_adopted).sum(1, keepdims=True),
        )

        # The last row pools every exposed period: the overall effect.
        period_count = is_observed.shape[1]
        totals, counts = (
            np.concatenate([array, array[:, period_count:].sum(1, keepdims=True)], 1)
            for array in (totals, counts)
        )
        sizes = counts.sum(-1)
        values = totals.sum(-1) / sizes
        influence = (totals - counts * values[..., None]) / sizes[..., None]
        df = np.minimum(np.count_nonzero(counts, axis=-1), control_counts[:, None]) - 1.0
        if self.regression.cluster:
            codes = get_groups(batch, self.regression.cluster).codes
            clusters = Groups.from_column(codes[:, panel.units.order[panel.units.starts]])
            cluster_count = clusters.count_nonempty(None)[:, None]
            influence = clusters.sum_by_group(influence)
            influence *= np.sqrt(cluster_count / (cluster_count - 1))[..., None]
            df = np.minimum(df, cluster_count - 1)
        se = np.sqrt(np.vecdot(influence, influence))
        df = np.maximum(df, 1)

        indices = np.flatnonzero(sizes[:, :-1].any(0))
        by_name = {
            f"event_time({j - period_count})": Estimate(values[:, j], se[:, j], df[:, j])
            for j in indices.tolist()
        }
        low, high = binary.get_levels(estimand) if estimand else (0, 1)
        failure = np.where(sizes[:, -1] > 0, Failure.NONE, Failure.NOT_IDENTIFIED).astype(np.int8)
        estimates = Estimates(
            add_failure(failure, ~np.isfinite(se[:, -1]), Failure.TOO_FEW_ROWS),
            np.broadcast_to(data.frame.row_counts, len(values)),
            Estimate((high - low) * values[:, -1], se[:, -1], df[:, -1]) if estimand else None,
            {spelling: by_name[name] for spelling, name in match_terms(terms, by_name).items()},
            detail="no adopting unit has both an earlier period and a control unit"
            if failure.any()
            else "",
        )

        def compute_curves() -> tuple[Curve, ...]:
            curve = summarize_curve(
                CurveKind.EVENT_STUDY,
                "effect",
                indices - period_count,
                values[:, indices],
                se[:, indices],
            )
            return (curve,)

        return EstimatorFit(estimates, compute_curves=compute_curves)

    def estimate(
        self, batch: Batch, estimand: Estimand | None, terms: Collection[str] = ()
    ) -> Estimates:
        """Fit in chunks, sized without the formula's design, whose unit dummies are never built."""
        cells = batch.row_count * (16 + 4 * len(self.references))
        return estimate_in_chunks(
            batch,
            lambda chunk: self.fit(chunk, estimand, terms).estimates,
            CHUNK_CELLS // cells + 1,
        )

    def _build_panel(self, batch: Batch) -> _Panel:
        units, time = batch.series, batch.columns.get("time")
        if units is None or units.count < 2:
            raise self.build_error(
                "needs several units, each observed in several periods",
                "Declare the units in [groups], as in unit = { size = 10, series = true }.",
            )
        if isinstance(time, np.ndarray) and time.shape == (1, batch.row_count):
            return _Panel(np.unique(time[0], return_inverse=True)[1], units)
        return _Panel(units.steps, units)

    def _sum_by_event_time(
        self, y: Array, design: Array, is_observed: Array, is_target: Array, cohorts: Array
    ) -> tuple[Array, Array, Array]:
        """Sum each unit's contributions to n(g, t) ATT(g, t) over the cells of each event time.

        `y` and the masks are (replicates, periods, units), and `design` is (replicates, periods,
        columns, units). `cohorts` is (replicates, 1, units): the number of unexposed periods.

        Returns
        -------
        totals, counts
            Shape (replicates, 2 * periods, units), where event time k has the index periods + k.
            `counts` is 1 where the unit is an averaged adopter. The controls' totals sum to 0.
        control_counts
            The number of units that are a control for any exposed cell.
        """
        period_count = y.shape[1]
        shape = max(len(y), len(cohorts), len(design), len(is_target)), 2 * period_count, y.shape[2]
        totals, counts = np.zeros(shape), np.zeros(shape)
        is_used = np.zeros((shape[0], shape[2]), bool)
        periods = np.arange(1, period_count)
        for cohort in np.intersect1d(cohorts, periods).tolist():
            base = np.minimum(periods, cohort) - 1
            has_pair = is_observed[:, 1:] * is_observed[:, base]
            last_excluded = periods[:, None] if self.options.control == "not_yet" else periods[-1]
            controls = has_pair * ((cohorts > last_excluded) & (cohorts != cohort))
            adopters = has_pair * (cohorts == cohort) * controls.any(-1, keepdims=True)
            adopters[:, cohort - 1 :] *= is_target[:, cohort:]
            change, predictors = y[:, 1:] - y[:, base], design[:, base]
            weighted = predictors * controls[:, :, None]
            products = weighted @ predictors.mT
            root = compute_inverse_root(products.reshape(-1, *products.shape[2:]))
            inverse = (root.mT @ root).reshape(products.shape)
            residuals = change - np.vecmat(
                np.matvec(inverse, np.matvec(weighted, change)), predictors
            )
            control_weights = np.vecmat(
                np.matvec(inverse, np.matvec(predictors, adopters)), weighted
            )
            event_times = slice(period_count + 1 - cohort, 2 * period_count - cohort)
            totals[:, event_times] += (adopters - control_weights) * residuals
            counts[:, event_times] += adopters
            is_used |= control_weights[:, cohort - 1 :].any(1)
        return totals, counts, is_used.sum(1)

    def check_identification(
        self, graph: CandidateGraphProtocol, estimand: Estimand
    ) -> IdentificationCheck:
        """Return undecided: parallel trends is a property of the equations, not of the graph."""
        return IdentificationCheck(None, (), graph.get_adjustment_set(self.regression.formula))

    def check_assumptions(self, simulator: Simulator, estimand: Estimand) -> tuple[Finding, ...]:
        """Check parallel trends: the estimate on the unexposed potential outcomes must be 0."""
        finding = Finding(FlagKind.NONPARALLEL_TRENDS, EstimatorReason.NONPARALLEL_TRENDS)
        return check_placebo_effect(self, simulator, estimand, finding)


def _is_differenced_out(term: Term, batch: Batch) -> bool:
    """Whether `term` is a period effect or a unit effect."""
    (name, *others), units = {reference.name for reference in term.references}, batch.series
    is_unit = units and name in batch.groups and batch.groups[name].count == units.count
    return not others and bool(name == "time" or is_unit)
