"""Fitted mixed models: variance parameters, degrees of freedom and marginal predictions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np
lazy from scipy.special import stdtrit

from truedag.errors import TruedagError
from truedag.estimand.definition import Estimand
from truedag.estimation.design.model_data import ModelData
from truedag.estimation.design.model_frame import ModelFrame
from truedag.estimation.estimates import Estimate
from truedag.estimation.inference.counterfactual_design import ContrastDesign, CounterfactualDesign
from truedag.estimation.inference.fitted_model import ContrastPrediction, Linearization, RowAverage
from truedag.estimation.inference.mean_prediction import predict_linear_contrast, predict_outcome
from truedag.estimation.inference.sandwich import ClusterDependence
from truedag.estimation.linalg.elimination import multiply_vectors, view_diagonal
from truedag.estimation.mixed.generalized import GeneralizedMixedFit
from truedag.estimation.mixed.linear import LinearMixedFit
from truedag.estimation.mixed.random_effects import BoundRandomTerm, build_random_columns
from truedag.estimation.mixed.sufficient_statistics import (
    compute_sufficient_statistics,
    stack_columns,
)
from truedag.estimation.regression_fit import RegressionFit
from truedag.language.values import Array


@dataclass(eq=False, kw_only=True)
class MixedModelFit(RegressionFit):
    """A fitted mixed model. `eta`, `mean` and the residuals are those of the fixed terms.

    Attributes
    ----------
    components : LinearMixedFit or GeneralizedMixedFit
        The variance components, in the order of `random_terms`.
    random_terms : sequence of BoundRandomTerm
    """

    components: LinearMixedFit | GeneralizedMixedFit
    random_terms: Sequence[BoundRandomTerm]

    @cached_property
    @np.errstate(all="ignore")
    def parameters(self) -> dict[str, Estimate]:
        """The family's parameter, and the random effects' sds and correlations (without an se)."""
        fit, parameters = self.components, dict(self.solution.parameters)
        if isinstance(fit, LinearMixedFit):
            parameters["sigma"] = Estimate(fit.sigma, fit.sigma_se)
        effects = [(name, bound.term) for bound in self.random_terms for name in bound.columns]
        sds, errors = np.sqrt(view_diagonal(fit.variances)), view_diagonal(fit.variances_se)
        # The delta method, bounded so that it stays finite at a variance of 0.
        floors: Array = np.sqrt(errors)
        slopes: Array = np.maximum(sds + sds, floors)
        sd_errors: Array = errors / slopes
        for i, (name, term) in enumerate(effects):
            se: Array = sd_errors[:, i]
            parameters[f"sd({name} | {term.name})"] = Estimate(
                sds[:, i], se, fit.group_counts[:, i] - 1
            )
            for j, (other, other_term) in enumerate(effects[:i]):
                if other_term is term:
                    correlation = fit.variances[:, i, j] / (sds[:, i] * sds[:, j])
                    parameters[f"cor({other}, {name} | {term.name})"] = Estimate(
                        correlation, np.nan * se
                    )
        return parameters

    @cached_property
    def dependence(self) -> ClusterDependence:
        """The clustering of the rows by the grouping factor with the least levels."""
        groups, frame = self.random_terms[-1].groups, self.data.frame
        return ClusterDependence(
            groups, groups.count_nonempty(None if frame.mask is None else frame.ones)
        )

    def _build_random_matrix(self, frame: ModelFrame) -> Array:
        """Return the random columns on `frame`, as (replicates or 1, q, rows or 1)."""
        columns = [
            np.atleast_2d(column)
            for bound in self.random_terms
            for column in build_random_columns(self.design.formula, frame, bound.term).values()
        ]
        return np.stack(np.broadcast_arrays(*columns), 1)

    def compute_random_variance(self, data: ModelData) -> Array:
        """Return the variance that new groups add to the linear predictor of each row of `data`.

        Parameters
        ----------
        data : ModelData
            Its frame must hold the variables of the random slopes.

        Returns
        -------
        (replicates, rows or 1) array
        """
        matrix = self._build_random_matrix(data.frame)
        return (self.components.variances @ matrix * matrix).sum(1)


@dataclass(eq=False, kw_only=True)
class LinearMixedModelFit(MixedModelFit):
    """A fitted linear mixed model."""

    components: LinearMixedFit

    def compute_df(self, contrast: Array) -> Array:
        """Return Satterthwaite's degrees of freedom for ``contrast @ coef``."""
        return self.components.compute_satterthwaite_df(contrast)


@dataclass(eq=False, kw_only=True)
class GeneralizedMixedModelFit(MixedModelFit):
    """A fitted generalized linear mixed model.

    A gradient has an entry for each coefficient and, optionally, each covariance parameter.
    """

    components: GeneralizedMixedFit

    @cached_property
    def _within_products(self) -> list[tuple[Array, Array]]:
        """For each random term, X'X after and before each group's regression on its columns."""
        frame, matrix = self.data.frame, self.design.matrix
        weights = None if frame.mask is None else frame.ones
        products = []
        for bound in self.random_terms:
            random = stack_columns(bound.factor.columns, frame.batch.row_count, weights)
            count = max(len(random), len(bound.groups))
            statistics = compute_sufficient_statistics(
                np.broadcast_to(matrix, (max(count, len(matrix)), *matrix.shape[1:])),
                np.broadcast_to(random, (count, *random.shape[1:])),
                bound.groups,
            )
            products.append((statistics.within, statistics.total))
        return products

    @np.errstate(all="ignore")
    def compute_df(self, contrast: Array) -> Array:
        """Return the degrees of freedom of a t interval for ``contrast @ coef``.

        A comparison between the G groups of a random term has G - p of them, where p fixed columns
        are constant in the groups. Maximum likelihood also understates its variance by the factor
        (G - p) / G. The result is lowered so that the 95% interval allows for that too, and is
        exact for a balanced linear model. If only the fraction f of the comparison lies between
        groups, G - p is divided by f², as in Satterthwaite's rule.
        """
        root = self.solution.root
        direction = multiply_vectors(root.mT @ root, contrast[:, : root.shape[2]])
        inverse_dfs, quantiles = _tabulate_t_quantiles()
        critical, index = np.full(len(root), quantiles[0]), 0
        for bound, (within, total) in zip(self.random_terms, self._within_products, strict=True):
            within_squares, squares = (
                np.vecdot(multiply_vectors(m, direction), direction) for m in (within, total)
            )
            fraction = 1 - within_squares / squares
            is_between = (view_diagonal(within) <= 1e-9 * view_diagonal(total)) & ~self.aliased
            between_count = is_between.sum(1) / len(bound.columns)
            df = np.maximum(self.components.group_counts[:, index] - between_count, 1)
            quantile = np.interp(fraction**2 / df, inverse_dfs, quantiles)
            critical = np.fmax(critical, quantile * np.sqrt(1 + fraction * between_count / df))
            index += len(bound.columns)
        return np.fmin(
            1 / np.interp(critical, quantiles, inverse_dfs), np.maximum(self.df_resid, 1)
        )

    def compute_variance(
        self,
        gradient: Array,
        influence: Array | None = None,
        linear_predictor_gradient: Array | None = None,
    ) -> Array:
        """Return the delta-method variance, from the information of all the parameters."""
        whitened = multiply_vectors(self.components.root[:, :, : gradient.shape[1]], gradient)
        variance = np.vecdot(whitened, whitened)
        return (
            variance
            if influence is None
            else variance + self.dependence.compute_variance(influence)
        )

    def predict_contrast(self, estimand: Estimand, average: RowAverage) -> ContrastPrediction:
        """Predict each row's cluster-specific effect, or its means over the random effects."""
        plan, fit, density = self.plan_contrast(estimand), self.components, self.family.log_density
        assert density
        changed = {*estimand.contrasts, *estimand.transforms}
        slopes = (slope for bound in self.random_terms for slope in bound.term.slopes)
        changes_variance = any(one.name in changed for slope in slopes for one in slope.references)
        is_conditional = estimand.conditional and estimand.scale != "difference"
        if is_conditional or not changes_variance:
            if prediction := predict_linear_contrast(
                self.design, self.solution, self.link, plan, average
            ):
                return prediction
            if is_conditional:
                raise TruedagError(
                    f"a {self.link.name}-link mixed model has no conditional {estimand.scale}",
                    self.random_terms[0].term.group.span,
                    "Set the question's scale to that of the link, or remove conditional.",
                )
        ends = ContrastDesign(self.design, plan)

        def predict_end(end: CounterfactualDesign, eta: Array) -> tuple[Array, Array, Array]:
            matrix = self._build_random_matrix(end.frame)
            if self.data.frame.batch.is_simulated:
                eta = eta.astype(np.float32)
            mean, *derivatives = density.integrate_mean(
                eta, (fit.variances @ matrix * matrix).sum(1)
            )
            link = replace(
                self.link,
                compute_mean_and_slope=lambda _: (
                    mean.astype(float),
                    np.stack(derivatives, dtype=float),
                ),
            )
            return *predict_outcome(self.data, link, plan, end, eta), matrix

        low_eta, high_eta = ends.compute_predictors(self.eta, self.solution.beta)
        low, low_slopes, low_matrix = predict_end(ends.low, low_eta)
        high, high_slopes, high_matrix = predict_end(ends.high, high_eta)

        def linearize(low_weights: Array, high_weights: Array) -> Linearization:
            low_terms, high_terms = low_slopes * low_weights, high_slopes * high_weights
            by_variances = _sum_outer_products(low_matrix, low_terms[1]) + _sum_outer_products(
                high_matrix, high_terms[1]
            )
            by_parameters = np.einsum("rmij,rij->rm", fit.variance_derivatives, by_variances)
            return Linearization(
                np.hstack([ends.compute_gradient(low_terms[0], high_terms[0]), by_parameters])
            )

        return ContrastPrediction(
            low, high, linearize, ends.check_estimability(self.solution, average)
        )


def _sum_outer_products(matrix: Array, weights: Array) -> Array:
    if matrix.shape[2] == 1:
        weights = weights.sum(1, keepdims=True)
    return matrix * weights[:, None] @ matrix.mT


@cache
def _tabulate_t_quantiles() -> tuple[Array, Array]:
    """Return a grid of 1 / df from 0 to 1, and the t distribution's 97.5% quantile at each."""
    inverse_dfs = np.linspace(1e-9, 1, 501)
    return inverse_dfs, stdtrit(1 / inverse_dfs, 0.975)
