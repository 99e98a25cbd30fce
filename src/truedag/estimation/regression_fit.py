"""A fitted regression. Expensive quantities are computed on first use."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from truedag.errors import TruedagError, format_list
from truedag.estimand.definition import Estimand
from truedag.estimation.batch import Batch
from truedag.estimation.design.groups import GroupMeans, get_groups
from truedag.estimation.design.matrix import (
    Design,
    build_design,
    build_factor_groups,
    find_unseen_levels,
)
from truedag.estimation.design.model_data import ModelData
from truedag.estimation.design.model_frame import get_series
from truedag.estimation.estimates import Estimate, Estimates
from truedag.estimation.formula.terms import Term
from truedag.estimation.glm.families.base import Family, WorkingValues
from truedag.estimation.glm.links import Link
from truedag.estimation.inference.contrast_plan import ContrastPlan, build_contrast_plan
from truedag.estimation.inference.fitted_model import ContrastPrediction, FittedModel, RowAverage
from truedag.estimation.inference.mean_prediction import (
    predict_linear_contrast,
    predict_mean_contrast,
)
from truedag.estimation.inference.sandwich import ClusterDependence, Dependence, SerialDependence
from truedag.estimation.inference.standardization import standardize_effect
from truedag.estimation.inference.term_selection import estimate_terms
from truedag.estimation.linalg.cross_products import sum_weighted_rows
from truedag.estimation.linalg.elimination import view_diagonal
from truedag.estimation.solution import Solution
from truedag.language.syntax import format_expression
from truedag.language.values import Array

_ignore_float_errors = np.errstate(all="ignore")


@dataclass(eq=False)
class RegressionFit(FittedModel):
    """A generalized linear or additive model fitted to a batch.

    Arrays have the shape (replicates,), (replicates, columns) or (replicates, rows).

    Attributes
    ----------
    data : ModelData
    solution : Solution
    family : Family
    link : Link
    se_type : {"model", "hc3", "hac", "cluster"}
    cluster : str or None
        The column that defines the clusters.
    """

    data: ModelData
    solution: Solution
    family: Family
    link: Link
    se_type: str = "model"
    cluster: str | None = None

    @property
    def design(self) -> Design:
        """The design matrix."""
        return self.data.design

    @property
    def names(self) -> list[str]:
        """The name of each column. The first `design.parametric_count` belong to no smooth."""
        return self.design.names

    @property
    def failure(self) -> Array:
        """The `Failure` codes, without collinearity (`aliased`) and separation (`diverging`)."""
        return self.solution.failure

    @property
    def row_counts(self) -> Array:
        """The number of fitted rows."""
        return self.broadcast_replicates(self.data.frame.row_counts)

    @property
    def aliased(self) -> Array:
        """Whether each column is a linear combination of earlier ones."""
        return self.solution.aliased

    @property
    def diverging(self) -> Array:
        """Whether each coefficient has no finite estimate, so that its value is arbitrary."""
        return self.solution.diverging

    @property
    def coef(self) -> Array:
        """The coefficients, with NaN for aliased columns."""
        return np.where(self.aliased, np.nan, self.solution.beta)

    @cached_property
    @_ignore_float_errors
    def covariance(self) -> Array:
        """The covariance of the coefficients under `se_type`, with 0 for aliased columns."""
        root = self.solution.root
        if self.se_type == "model":
            return root.mT @ root * self.dispersion[:, None, None]
        covariance = self.dependence.compute_covariance(
            self.compute_influence(np.eye(len(self.names))[None])
        )
        return covariance * self._small_sample_factor[:, None, None]

    @property
    @_ignore_float_errors
    def se(self) -> Array:
        """The standard errors of the coefficients, with NaN for aliased columns."""
        return np.where(self.aliased, np.nan, np.sqrt(view_diagonal(self.covariance)))

    @property
    def df_resid(self) -> Array:
        """The residual degrees of freedom."""
        return self.data.frame.row_counts - self.solution.edf

    def compute_df(self, contrast: Array) -> Array | None:
        """Return the degrees of freedom for ``contrast @ coef``; None for a normal interval."""
        if self.se_type in ("cluster", "hac") and self.dependence.df is not None:
            return self.broadcast_replicates(self.dependence.df)
        return self.df_resid if self.family.has_scale else None

    @property
    def dispersion(self) -> Array:
        """The scale of the variance function: 1 unless the family estimates it."""
        return self.solution.dispersion

    @cached_property
    def loglik(self) -> Array:
        """The log-likelihood, as R's `logLik`."""
        return self.solution.compute_loglik()

    @property
    def aic(self) -> Array:
        """Akaike's information criterion, with effective degrees of freedom for smooths."""
        return 2 * (self.solution.edf + self.solution.extra_parameter_count - self.loglik)

    @cached_property
    @_ignore_float_errors
    def parameters(self) -> dict[str, Estimate]:
        """The fitted parameters other than coefficients, such as sigma, theta or phi."""
        if not self.family.is_least_squares:
            return dict(self.solution.parameters)
        sigma, df = np.sqrt(self.dispersion), self.df_resid
        return {"sigma": Estimate(sigma, sigma / np.sqrt(2 * df), df)}

    @property
    def dispersion_parameter(self) -> Array | None:
        """The family's theta or phi as (replicates, 1), or None."""
        name = self.family.dispersion_parameter
        return self.solution.parameters[name].value[:, None] if name else None

    @cached_property
    @_ignore_float_errors
    def eta(self) -> Array:
        """The linear predictor, with the offset. It is finite in rows that are not fitted."""
        if self.solution.eta is not None:
            return self.solution.eta
        eta = self.design.compute_linear_predictor(self.solution.beta)
        if self.design.absorbed_groups is not None:
            eta = eta + self._absorbed_means(self.data.y - eta)
        return self.data.fill_masked(eta, self.link.fill_value)

    @property
    @_ignore_float_errors
    def mean(self) -> Array:
        """The fitted means, with NaN in rows that are not fitted."""
        return self.data.fill_masked(self.link.compute_mean(self.eta), np.nan)

    @_ignore_float_errors
    def compute_residuals(
        self, kind: Literal["response", "pearson", "deviance"] = "response"
    ) -> Array:
        """Return the residuals of the given `kind`, with NaN in rows that are not fitted."""
        y, mean = self.data.y, self.mean
        residuals: Array = y - mean
        if kind == "response":
            return residuals
        if kind == "pearson":
            residuals /= np.sqrt(self.family.compute_variance(mean, self.dispersion_parameter))
        else:
            deviances = self.family.compute_unit_deviances(y, mean, self.dispersion_parameter)
            residuals = np.sign(residuals) * np.sqrt(np.abs(deviances))
        return residuals if self.data.weights is None else residuals * np.sqrt(self.data.weights)

    @property
    def deviance(self) -> Array:
        """The residual deviance."""
        return np.nansum(self.compute_residuals("deviance") ** 2, axis=-1)

    @cached_property
    @_ignore_float_errors
    def _working_values(self) -> WorkingValues:
        """Each row's scores and information, times its prior weight."""
        y = self.data.fill_masked(self.data.y, self.family.fill_value)
        weights = self.data.prior_weights
        values: Any = self.family.compute_working_values(
            y, self.eta, self.link, self.dispersion_parameter
        )
        return WorkingValues(*(v if v is None or weights is None else v * weights for v in values))

    @cached_property
    def _absorbed_means(self) -> GroupMeans:
        """Means within the absorbed levels, weighted by each row's information."""
        assert self.design.absorbed_groups is not None
        is_constant = self.link.name == self.family.constant_weight_link
        weights = self.data.prior_weights if is_constant else self._working_values.weight
        return GroupMeans(self.design.absorbed_groups, weights)

    @cached_property
    def _demeaned_matrix(self) -> Array:
        """The design matrix, orthogonal to any absorbed intercepts."""
        if self.design.absorbed_groups is None:
            return self.design.matrix
        return self._absorbed_means.subtract_means(self.design.matrix)

    @cached_property
    @_ignore_float_errors
    def leverage(self) -> Array:
        """The diagonal of the hat matrix."""
        whitened = self.solution.root @ self._demeaned_matrix
        leverage: Array = np.einsum("rkn,rkn->rn", whitened, whitened) * self._working_values.weight
        if self.design.absorbed_groups is None:
            return leverage
        return leverage + self._absorbed_means.leverage

    @cached_property
    @_ignore_float_errors
    def dependence(self) -> Dependence:
        """The correlation structure of the rows that `se_type` allows for."""
        frame = self.data.frame
        if self.cluster:
            groups = get_groups(frame.batch, self.cluster)
            weights = None if frame.mask is None else frame.ones
            return ClusterDependence(groups, groups.count_nonempty(weights))
        return SerialDependence(get_series(frame.batch)) if self.se_type == "hac" else Dependence()

    @cached_property
    def _small_sample_factor(self) -> Array:
        """Corrects the sandwich for residuals being smaller than errors; HC3 does so by row."""
        is_clustered = self.se_type == "cluster"
        if self.se_type == "hac" or (is_clustered and self.family.is_least_squares):
            df = self.df_resid + (self._count_nested_effects() if is_clustered else 0)
            return (self.data.frame.row_counts - is_clustered) / df
        return np.ones(1)

    def _count_nested_effects(self) -> Any:
        """Count the fixed effects nested in the clusters, which cost no degrees of freedom.

        Their scores sum to 0 within every cluster. This is the rule of fixest and reghdfe.
        """
        design, frame = self.design, self.data.frame
        clusters, count = get_groups(frame.batch, str(self.cluster)), 0
        if (groups := design.absorbed_groups) is not None:
            level_count = groups.count_nonempty(self.data.prior_weights)
            count = groups.find_parents(clusters, frame.mask)[1] * (level_count - 1)
        for term, indices in design.term_indices.items():
            if isinstance(term, Term) and (groups := build_factor_groups(frame, term)) is not None:
                dummy_count = (~self.aliased[:, indices]).sum(1)
                count = count + groups.find_parents(clusters, frame.mask)[1] * dummy_count
        return count

    @_ignore_float_errors
    def compute_influence(self, contrasts: Array, levels: Array | None = None) -> Array:
        """Return each row's influence on linear combinations of the coefficients.

        Parameters
        ----------
        contrasts : (replicates or 1, k, columns) array
        levels : (replicates, rows) array, optional
            The derivative of the combinations with respect to each row's score, through the
            intercept of its absorbed level.

        Returns
        -------
        (replicates, k, rows) array
        """
        root, (score, weight, dispersion_score, *_) = self.solution.root, self._working_values
        if self.se_type == "hc3":
            # A row of leverage 1 has no residual, so it takes the model's variance.
            complement, model_score = 1 - self.leverage, np.sqrt(weight * self.dispersion[:, None])
            score = np.where(complement > 1e-8, score / complement, model_score)
        coefficients = contrasts @ root.mT @ root
        if coefficients.shape[1] > 1 or "_demeaned_matrix" in vars(self):
            influence = coefficients @ self._demeaned_matrix
        else:  # one combination is cheaper to form, and to demean, than the whole matrix
            influence = self.design.combine_columns(coefficients[:, 0])[:, None]
            if self.design.absorbed_groups is not None:
                influence -= self._absorbed_means(influence)
        if levels is not None:
            influence += levels[:, None]
        influence *= score[:, None]
        if (coupling := self.solution.coupling) is not None:
            influence -= (contrasts @ coupling[:, :, None]) * dispersion_score[:, None]
        return influence

    @_ignore_float_errors
    def compute_variance(
        self,
        gradient: Array,
        influence: Array | None = None,
        linear_predictor_gradient: Array | None = None,
    ) -> Array:
        """Return the variance under `se_type` of a statistic, from its Linearization's fields."""
        levels = eta_gradient = None
        if self.design.absorbed_groups is not None and linear_predictor_gradient is not None:
            eta_gradient = linear_predictor_gradient * self.data.frame.ones
            level_means = self.design.matrix - self._demeaned_matrix
            gradient = gradient - sum_weighted_rows(level_means, eta_gradient)
            levels = self._absorbed_means.divide_totals(eta_gradient)
        if self.se_type != "model":
            total = self.compute_influence(gradient[:, None], levels)[:, 0]
            total = total if influence is None else total + influence
            return self.dependence.compute_variance(total) * self._small_sample_factor
        whitened = np.einsum("rij,rj->ri", self.solution.root, gradient)
        variance: Array = np.einsum("ri,ri->r", whitened, whitened)
        if levels is not None and eta_gradient is not None:
            variance += np.vecdot(levels, eta_gradient)
            if (coupling := self.solution.coupling) is not None:
                # The absorbed intercepts covary with the dispersion parameter, as beta does.
                slope = np.vecdot(levels, self._working_values.cross_weight)
                parameter = self.parameters[str(self.family.dispersion_parameter)]
                variance += 2 * slope * np.vecdot(gradient, coupling)
                variance += (slope * parameter.se / parameter.value) ** 2
        variance *= self.dispersion
        if influence is None:
            return variance
        return variance + self.dependence.compute_variance(influence)

    def plan_contrast(self, estimand: Estimand) -> ContrastPlan:
        """Find the terms of this fit that the contrast of `estimand` changes."""
        return build_contrast_plan(self.design.formula, estimand, self.link.name)

    def predict_contrast(self, estimand: Estimand, average: RowAverage) -> ContrastPrediction:
        """Predict each row's mean outcome at both ends of the contrast; see `FittedModel`."""
        plan, solution = self.plan_contrast(estimand), self.solution
        if linear := predict_linear_contrast(self.design, solution, self.link, plan, average):
            return linear
        data, eta = solution.single_precision or (self.data, self.eta)
        return predict_mean_contrast(data, solution, eta, self.link, plan, average)

    def summarize(
        self,
        estimand: Estimand | None,
        terms: Collection[str] = (),
        statistics: Mapping[str, Array] | None = None,
    ) -> Estimates:
        """Collect the estimates that a study records, without AIC.

        Parameters
        ----------
        estimand : Estimand or None
        terms : collection of str
            The coefficients and parameters to report; "*" selects all.
        statistics : mapping of str to (replicates or 1,) array, optional
            The estimator's diagnostics.

        Returns
        -------
        Estimates
        """
        estimates, failure = estimate_terms(self, terms) if terms else ({}, self.failure)
        effect = coefficient = None
        if estimand:
            effect, failure = standardize_effect(self, estimand)
            term = self.plan_contrast(estimand).linear_term
            if term and len(indices := self.design.term_indices[term]) == 1:
                coefficient = self.coef[:, indices[0]]
        statistics = {k: self.broadcast_replicates(v) for k, v in (statistics or {}).items()}
        return Estimates(failure, self.row_counts, effect, estimates, coefficient, None, statistics)

    @_ignore_float_errors
    def build_design_for(self, batch: Batch) -> Design:
        """Build the fitted columns on the rows of `batch`, which needs only the fixed terms.

        Raises
        ------
        TruedagError
            If a row has a factor level that no fitted row had.
        """
        formula = self.design.formula.fixed_part
        design = build_design(formula, self.data.frame.with_batch(batch, formula.references))
        for part, levels, is_unseen in find_unseen_levels(design.frame, formula.terms):
            if is_unseen.any():
                raise TruedagError(
                    f"in row {is_unseen.any(0).argmax() + 1}, {format_expression(part)} "
                    "has a level that the fitted rows did not",
                    part.span,
                    f"The fitted levels are {format_list(levels.labels)}.",
                )
        return design.drop_intercept() if self.design.is_intercept_dropped else design

    @_ignore_float_errors
    def predict(self, batch: Batch | None = None) -> tuple[Array, Array]:
        """Return the linear predictor and its standard error on `batch` or the fitted rows.

        Both are NaN in rows with a missing variable.
        """
        design = self.design if batch is None else self.build_design_for(batch)
        if self.se_type == "model":
            whitened = self.solution.root @ design.matrix
            variance = np.einsum("rkn,rkn->rn", whitened, whitened) * self.dispersion[:, None]
        else:
            variance = (self.covariance @ design.matrix * design.matrix).sum(1)
        mask = np.where(design.frame.ones > 0, 1.0, np.nan)
        return design.compute_linear_predictor(self.solution.beta) * mask, np.sqrt(variance) * mask

    def broadcast_replicates(self, values: Array) -> Array:
        """Repeat (1,) `values` for every replicate; (replicates,) ones are returned unchanged."""
        count = len(self.failure)
        return values if len(values) == count else values.repeat(count)
