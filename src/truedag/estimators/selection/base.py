"""The base classes of estimators that select covariates from the data."""

from abc import abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from truedag.estimand.definition import Estimand
from truedag.estimation.batch import Batch
from truedag.estimation.design.matrix import Design
from truedag.estimation.design.model_data import ModelData
from truedag.estimation.design.model_frame import ModelFrame
from truedag.estimation.formula.parser import Formula
from truedag.estimation.formula.terms import Term
from truedag.estimation.glm.families import FAMILIES
from truedag.estimation.glm.least_squares import fit_least_squares
from truedag.estimation.glm.links import LINKS
from truedag.estimation.linalg.cross_products import select_replicates
from truedag.estimation.regression_fit import RegressionFit
from truedag.estimators.base import (
    INCLUSION_PREFIX,
    CandidateGraphProtocol,
    Capabilities,
    EstimatorFit,
    Feature,
    IdentificationCheck,
)
from truedag.estimators.formula_estimator import FormulaEstimator
from truedag.estimators.reasons import EstimatorReason
from truedag.flags import FlagKind
from truedag.graph.criterion import AdjustmentCriterion
from truedag.graph.separation import is_d_separated
from truedag.language.values import Array

_HARMFUL_KINDS = (FlagKind.COLLIDER, FlagKind.MEDIATOR, FlagKind.DESCENDANT)


def add_marginal_terms(formula: Formula, terms: Collection[Term]) -> list[Term]:
    """Return `terms` and the terms of `formula` that are marginal to them."""
    part_sets = [set(term.parts) for term in terms]
    return [t for t in formula.terms if any(parts.issuperset(t.parts) for parts in part_sets)]


@dataclass(frozen=True)
class SelectableTerms:
    """The terms that may be dropped: all but the exposure's terms and their margins.

    Attributes
    ----------
    design
        The full design.
    terms
        The selectable terms. Masks over them have the shape (replicates, terms).
    columns
        Each term's column indices in `design`.
    forced_columns
        The indices of the other columns, the intercept first.
    """

    design: Design
    terms: Sequence[Term]
    columns: Sequence[Array]
    forced_columns: Array

    @classmethod
    def from_design(cls, design: Design, exposure_terms: Collection[Term]) -> SelectableTerms:
        """Partition `design`, forcing in the intercept, `exposure_terms` and their margins."""
        forced_terms = add_marginal_terms(design.formula, exposure_terms)
        terms = [term for term in design.formula.terms if term not in forced_terms]
        forced = np.array([0, *(j for term in forced_terms for j in design.term_indices[term])])
        return cls(design, terms, [np.array(design.term_indices[t], int) for t in terms], forced)

    @cached_property
    def optional_columns(self) -> Array:
        """The column indices of all selectable terms."""
        return np.concatenate([np.zeros(0, int), *self.columns])

    @cached_property
    def dependencies(self) -> Array:
        """A matrix whose entry [a, b] is true if term b is marginal to term a."""
        parts = [set(term.parts) for term in self.terms]
        return np.array([[b < a for b in parts] for a in parts], bool)

    def find_allowed_moves(self, kept: Array) -> Array:
        """Return the mask of terms that marginality allows to enter or leave `kept`."""
        if not self.dependencies.any():
            return np.ones_like(kept)
        allowed: Array = np.where(kept, ~(kept @ self.dependencies), ~(~kept @ self.dependencies.T))
        return allowed

    def expand_to_columns(self, kept: Array) -> Array:
        """Convert a mask of terms to a mask of all design columns."""
        columns = np.ones((len(kept), len(self.design.columns)), bool)
        columns[:, self.optional_columns] = kept.repeat(
            [len(indices) for indices in self.columns], 1
        )
        return columns

    def reduce_to_terms(self, kept: Array) -> Array:
        """Convert a mask of design columns to the mask of terms with any kept column."""
        terms = np.array([kept[:, indices].any(1) for indices in self.columns], bool)
        return terms.reshape(len(self.terms), len(kept)).T

    def compute_inclusion_statistics(self, kept: Array) -> dict[str, Array]:
        """Return ``kept:variable`` for each variable: the maximum of `kept` over its terms."""
        statistics: dict[str, Array] = {}
        for term, values in zip(self.terms, kept.T * 1.0, strict=True):
            for reference in term.references:
                if reference.role != "group":
                    key = (
                        f"{INCLUSION_PREFIX}lag({reference.name}, {reference.lag})"
                        if reference.lag
                        else f"{INCLUSION_PREFIX}{reference.name}"
                    )
                    statistics[key] = np.maximum(statistics.get(key, 0), values)
        return statistics


class SelectionEstimator(FormulaEstimator):
    """An estimator that selects or shrinks the covariates' terms, but never the exposure's."""

    capabilities = Capabilities(
        selects_terms=True,
        unsupported=(Feature.RANDOM_EFFECTS, Feature.SMOOTHS, Feature.NO_INTERCEPT),
    )

    def find_selectable_terms(self, design: Design, estimand: Estimand | None) -> SelectableTerms:
        """Return the terms of `design` that may be dropped when estimating `estimand`."""
        exposure_terms = self.regression.plan_contrast(estimand).terms if estimand else ()
        return SelectableTerms.from_design(design, exposure_terms)

    def fit_selected_columns(
        self, data: ModelData, kept: Array, products: Array | None = None
    ) -> RegressionFit:
        """Fit the columns in the mask `kept`; the others get an estimate and an se of 0.

        For least squares, `products` may supply the cross-products of all columns and the response.
        """
        design = data.design
        columns, keys = list(design.columns), list(design.cache_keys)
        for j in np.flatnonzero(~kept.all(0)):
            columns[j], keys[j] = columns[j] * kept[:, j, None], None
        reduced = replace(design, columns=columns, cache_keys=keys)
        if products is None or self.regression.se != "model":
            fit = self.regression.fit_data(replace(data, design=reduced))
        else:
            mask = np.pad(kept, ((0, 0), (0, 1)), constant_values=True)
            products = products * mask[:, :, None] * mask[:, None]
            solution = fit_least_squares(replace(data, design=reduced), products)
            fit = RegressionFit(data, solution, FAMILIES["gaussian"], LINKS["identity"])
        solution = fit.solution
        solution.aliased = solution.aliased & kept
        if solution.null_directions is not None:
            solution.null_directions = (
                solution.null_directions * kept[:, :, None] if solution.aliased.any() else None
            )
        return replace(fit, data=data)

    def check_identification(
        self, graph: CandidateGraphProtocol, estimand: Estimand
    ) -> IdentificationCheck:
        """Decide validity only if it is the same for every subset of the selectable terms."""
        formula, dag = self.regression.formula, graph.dag
        exposures, outcome = frozenset(graph.exposures), graph.outcome
        exposure_terms = [
            term
            for term in formula.terms
            if any(graph.get_node(ref.name, ref.lag) in exposures for ref in term.references)
        ]
        forced_formula = replace(formula, terms=tuple(add_marginal_terms(formula, exposure_terms)))
        forced_set, full_set = map(graph.get_adjustment_set, (forced_formula, formula))
        forced_check, full_check = map(graph.check_adjustment_set, (forced_set, full_set))
        conditioned = forced_set | graph.selected
        optional = full_set - conditioned
        if not optional:
            return full_check
        if forced_check.valid and full_check.valid:
            # Every subset is valid if each node is d-connected to only one of exposure and outcome.
            exposure_side = {
                node for node in optional if not is_d_separated(dag, [node], exposures, conditioned)
            }
            outcome_side = (optional - exposure_side) | {outcome}
            if is_d_separated(dag, exposure_side, outcome_side, conditioned | exposures):
                return full_check
        if forced_check.valid is False and full_check.valid is False:
            criterion = AdjustmentCriterion(dag, exposures, outcome, graph.effect, graph.selected)
            valid_sets = criterion.iterate_valid_sets(forced_set, set(dag.nodes) - full_set)
            if next(valid_sets, None) is None:
                return full_check
        findings = tuple(
            replace(
                finding,
                reason=EstimatorReason.MAY_BE_SELECTED,
                details={"cause": finding, "selectable": selectable},
            )
            for finding in full_check.findings
            if finding.kind in _HARMFUL_KINDS
            and (selectable := tuple(filter(optional.__contains__, finding.nodes)))
        )
        return IdentificationCheck(None, findings, full_set)


class SubsetEstimator(SelectionEstimator):
    """An estimator that selects a subset of terms, and refits as if it had been prespecified."""

    @abstractmethod
    def select_terms(self, data: ModelData, selectable: SelectableTerms) -> Array:
        """Return the mask of kept terms, of shape (replicates, selectable terms)."""

    def fit_chunk(
        self, batch: Batch, estimand: Estimand | None, terms: Collection[str]
    ) -> EstimatorFit:
        """Select terms with `select_terms`, and refit on their columns."""
        data = self.regression.build_data(batch)
        selectable = self.find_selectable_terms(data.design, estimand)
        kept = self.select_terms(data, selectable) if selectable.terms else np.zeros((1, 0), bool)
        fit = self.fit_selected_columns(data, selectable.expand_to_columns(kept))
        estimates = fit.summarize(estimand, terms, selectable.compute_inclusion_statistics(kept))
        return EstimatorFit(estimates, drop_covariance(fit))

    def fit_submodel(self, data: ModelData, replicates: Array, kept: Array) -> tuple[Array, Array]:
        """Fit the columns in the mask `kept` to the `replicates` with the given indices.

        Returns
        -------
        rank, loglik
            One value for each of `replicates`. A failed fit has a log-likelihood of -inf.
        """
        design, used = data.design, np.flatnonzero(kept.any(0))
        mask, offset, weights, trials = (
            None if values is None else select_replicates(values, replicates)
            for values in (data.frame.mask, design.offset, data.weights, data.trials)
        )
        reduced = Design(
            design.formula,
            ModelFrame(data.frame.batch, mask, {}),
            columns=[
                select_replicates(design.columns[j], replicates) * kept[:, j, None] for j in used
            ],
            cache_keys=[None] * len(used),
            offset=offset,
        )
        subset = ModelData(reduced, select_replicates(data.y, replicates), weights, trials)
        solution = replace(self.regression, se="model").fit_data(subset).solution
        loglik = solution.compute_loglik()
        return solution.edf, np.where(np.isnan(loglik), -np.inf, loglik)


def drop_covariance(fit: RegressionFit) -> RegressionFit:
    """Return `fit` for point predictions only: its covariance and likelihood ignore selection."""
    solution = replace(
        fit.solution,
        root=fit.solution.root * np.nan,
        loglik=np.full(len(fit.failure), np.nan),
        edf=np.count_nonzero(fit.solution.beta, axis=1),
        eta=None,
    )
    return RegressionFit(fit.data, solution, fit.family, fit.link)
