"""The effect of a group's latent mean, of which its sample mean is an error-prone measurement.

This is the latent covariate model of Lüdtke and others (2008).

The mean of n rows differs from the latent mean by an error with covariance W / n, where W is the
within-group covariance. Subtracting it from the means' cross-products corrects the attenuation.
With equal group sizes this is maximum likelihood for the joint normal model, and the covariance
is the inverse information. Otherwise groups are weighted by their precision, in two steps.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from truedag.estimand.definition import Estimand
from truedag.estimation.batch import Batch
from truedag.estimation.design.groups import Groups, get_groups
from truedag.estimation.design.matrix import stack_columns
from truedag.estimation.design.model_data import ModelData
from truedag.estimation.estimates import Estimate, Failure, add_failure
from truedag.estimation.formula.references import find_references, parse_group_arguments
from truedag.estimation.formula.terms import Term, is_call
from truedag.estimation.glm.families import FAMILIES
from truedag.estimation.glm.links import LINKS
from truedag.estimation.linalg.elimination import (
    compute_inverse_root,
    multiply_vectors,
    view_diagonal,
)
from truedag.estimation.regression import Regression
from truedag.estimation.regression_fit import RegressionFit
from truedag.estimation.solution import Solution
from truedag.estimators.base import (
    CandidateGraphProtocol,
    Capabilities,
    EstimatorFit,
    EstimatorOptions,
    Feature,
    IdentificationCheck,
)
from truedag.estimators.formula_estimator import FormulaEstimator
from truedag.language.syntax import Call, Expr, Name, format_expression
from truedag.language.values import Array

_ROUNDING_TOLERANCE = 1e-11  # of a column's sum of squares


@dataclass(frozen=True)
class TwoLevelSolution:
    """The estimates of the latent covariate model. Every array's first axis is the replicate."""

    failure: Array
    coefficients: Array
    root: Array  # of their covariance
    undetermined: Array
    varying: Array  # the columns whose coefficients come from within groups
    within_variance: Array  # the residual variance within groups
    intercept_variance: Array  # the variance of the groups' intercepts
    df_within: Array
    df_between: Array
    reliabilities: Sequence[Array]  # of each decomposed variable's group means


def fit_two_level_model(
    sample: ModelData, groups: Groups, pairs: Sequence[tuple[int, int]]
) -> TwoLevelSolution:
    """Fit the latent covariate model.

    Parameters
    ----------
    data
        The design, with the intercept in column 0, and the response.
    groups
        The grouping of the rows.
    pairs
        The indices of each decomposed variable's within and between columns.
    """
    design, frame = sample.design, sample.frame
    y = sample.y if design.offset is None else sample.y - design.offset
    matrix = stack_columns([*design.columns, y])
    centers = np.vecdot(matrix, frame.ones[:, None]) / np.maximum(frame.row_counts, 1)[:, None]
    centers[:, 0] = 0
    matrix -= centers[..., None] * frame.ones[:, None]
    sizes = groups.compute_sizes(None if frame.mask is None else frame.ones)
    present, inverse_sizes = sizes > 0, np.where(sizes > 0, 1 / sizes, 0)
    count = present.sum(1)
    means = groups.sum_by_group(matrix) * inverse_sizes[:, None]
    total, between_products = matrix @ matrix.mT, (means * sizes[:, None]) @ means.mT
    floor = (
        _ROUNDING_TOLERANCE * view_diagonal(total) + 1e-24 * centers**2 * frame.row_counts[:, None]
    )
    means *= (view_diagonal(between_products) > floor)[..., None]
    varies_within = view_diagonal(total - between_products) > floor
    products = (total - between_products) * varies_within[:, :, None] * varies_within[:, None]

    df_within = frame.row_counts - count
    root = compute_inverse_root(products[:, :-1, :-1], _ROUNDING_TOLERANCE)
    fixed = view_diagonal(root) == 0
    projection = multiply_vectors(root, products[:, :-1, -1])
    slopes = multiply_vectors(root.mT, projection)
    within_variance = (products[:, -1, -1] - np.vecdot(projection, projection)) / np.maximum(
        df_within, 1
    )

    # In the between-group model, a decomposed variable has only its between column.
    k = len(design.columns)
    mean_loadings, latent = np.eye(k), np.zeros(k)
    for within, between in pairs:
        mean_loadings[:, [within, between]] = 0
        mean_loadings[between, within] = latent[between] = 1
    error = (
        mean_loadings
        @ products[:, :-1, :-1]
        @ mean_loadings.T
        / np.maximum(df_within, 1)[:, None, None]
    )
    mean_loadings *= latent[:, None]
    x = means[:, :-1]
    target = means[:, -1] - ((slopes @ mean_loadings.T)[:, None] @ x)[:, 0]
    variances = np.ones((1, 1))
    for _ in range(1 if groups.shared and groups.shared.balanced and frame.mask is None else 2):
        weights = present / variances
        squares, error_weight = (x * weights[:, None]) @ x.mT, np.vecdot(weights, inverse_sizes)
        whiten = compute_inverse_root(squares, _ROUNDING_TOLERANCE)
        corrected = np.eye(k) - error_weight[:, None, None] * whiten @ (error * latent) @ whiten.mT
        # At or under 0, the variance of the means is no larger than their sampling variance.
        reliable = np.linalg.det(corrected) > 1e-8
        corrected[~reliable] = np.eye(k)
        inverse = whiten.mT @ np.linalg.inv(corrected) @ whiten
        theta = multiply_vectors(inverse, multiply_vectors(x, target * weights))
        residuals = (target - (theta[:, None] @ x)[:, 0]) * present
        error_gradient = multiply_vectors(error, theta * latent)
        added_variance = np.vecdot(error_gradient, theta * latent)
        sampling = (within_variance + added_variance)[:, None] * inverse_sizes
        intercept_variance = np.maximum((residuals**2 - sampling).sum(1) / count, 0)
        variances = np.where(present, intercept_variance[:, None] + sampling, 1)
        variances *= ((residuals**2 / variances).sum(1) / count)[:, None]

    # Normal theory for the means' equations, which also depend on the estimate of W.
    error_variance_factor = error_weight**2 / np.maximum(df_within, 1)
    meat = (x * (weights**2 * variances)[:, None]) @ x.mT + (
        error_variance_factor * added_variance
    )[:, None, None] * error
    outer = error_variance_factor + np.vecdot(weights**2, inverse_sizes**2)
    meat += outer[:, None, None] * error_gradient[:, :, None] * error_gradient[:, None]

    # The coefficients are linear in theta and the slopes; theta also depends on the slopes.
    theta_jacobian, slope_jacobian = (
        np.eye(k) * fixed[:, None],
        np.eye(k) * ~fixed[:, None] + mean_loadings,
    )
    theta_jacobian[:, 0] -= centers[:, :-1] * fixed
    slope_jacobian[:, 0] -= centers[:, :-1] * ~fixed + centers[:, :-1] @ mean_loadings
    coefficients = multiply_vectors(theta_jacobian, theta) + multiply_vectors(
        slope_jacobian, slopes
    )
    coefficients[:, 0] += centers[:, -1]
    first = theta_jacobian @ inverse
    second = (slope_jacobian - first @ squares @ mean_loadings) @ root.mT
    covariance = first @ meat @ first.mT + second @ second.mT * within_variance[:, None, None]

    aliased = view_diagonal(whiten) == 0
    df_between = count - (~aliased).sum(1)
    failure = add_failure(np.zeros(len(matrix), np.int8), df_between < 1, Failure.TOO_FEW_ROWS)
    failure = add_failure(
        failure, (df_within <= (~fixed).sum(1)) | ~reliable, Failure.NOT_IDENTIFIED
    )
    failure = add_failure(failure, ~np.isfinite(covariance).all((1, 2)), Failure.NOT_FINITE)
    return TwoLevelSolution(
        failure,
        coefficients,
        compute_inverse_root(covariance, 1e-15) @ covariance,
        undetermined=fixed & aliased,
        varying=~fixed,
        within_variance=within_variance,
        intercept_variance=intercept_variance,
        df_within=np.maximum(df_within - (~fixed).sum(1), 1),
        df_between=np.maximum(df_between, 1),
        reliabilities=[1 - error_weight * error[:, j, j] / squares[:, j, j] for _, j in pairs],
    )


@dataclass(eq=False)
class _LatentFit(RegressionFit):
    levels: TwoLevelSolution | None = None
    contextual: dict[str, tuple[int, int]] | None = None  # the within and between columns
    group: str = ""

    def compute_df(self, contrast: Array) -> Array:
        assert self.levels
        two_level = self.levels
        return np.where(
            ((contrast != 0) & ~two_level.varying).any(1), two_level.df_between, two_level.df_within
        )

    @cached_property
    def parameters(self) -> dict[str, Estimate]:
        assert self.levels
        two_level, parameters = self.levels, {}
        for name, (within, between) in (self.contextual or {}).items():
            contrast = np.zeros_like(two_level.coefficients)
            contrast[:, within], contrast[:, between] = -1, 1
            value = self.coef[:, between] - self.coef[:, within]
            parameters[name] = Estimate(
                value, np.sqrt(self.compute_variance(contrast)), two_level.df_between
            )
        sigma, df = np.sqrt(two_level.within_variance), two_level.df_within
        parameters["sigma"] = Estimate(sigma, sigma / np.sqrt(2 * df), df)
        parameters[f"sd(Intercept | {self.group})"] = Estimate(
            np.sqrt(two_level.intercept_variance), np.nan * sigma
        )
        return parameters


class LatentMeanEstimator(FormulaEstimator):
    """The latent covariate model. Its `formula` is expanded to both terms of each decomposition."""

    name = "latent_mean"
    summary = "Effects within and between groups, corrected for the noise in small groups' means."
    capabilities = Capabilities(
        corrects_group_means=True,
        unsupported=(
            Feature.NON_GAUSSIAN,
            Feature.SMOOTHS,
            Feature.WEIGHTS,
            Feature.CUSTOM_SE,
            Feature.NO_INTERCEPT,
        ),
    )

    def __init__(
        self, regression: Regression, options: EstimatorOptions, location: str = ""
    ) -> None:
        super().__init__(regression, options, location)

        formula = regression.formula
        if any(term.slopes for term in formula.random):
            raise self.build_error(
                "does not support random slopes", "Write (1 | group), or remove the random term."
            )
        decomposed_terms = {
            term: parse_group_arguments(part)
            for term in formula.terms
            if isinstance(part := term.parts[0], Call)
            and len(term.parts) == 1
            and (is_call(part, "within") or is_call(part, "between"))
        }
        groups = {group for _, group in decomposed_terms.values()} | {
            term.group for term in formula.random
        }
        self.decomposed_variables = list(
            dict.fromkeys(inner for inner, _ in decomposed_terms.values())
        )
        if not decomposed_terms and [len(term.parts) for term in formula.terms] == [1]:
            self.decomposed_variables = [formula.terms[0].parts[0]]
        if len(groups) != 1 or not self.decomposed_variables:
            hint = "Write y ~ within(x, school) + between(x, school), and any covariates."
            raise self.build_error("needs one grouping, and to know which variable to split", hint)
        (self.group,) = groups
        undecomposed_terms = {Term((inner,)) for inner in self.decomposed_variables}
        other_terms = [
            term
            for term in formula.terms
            if term not in decomposed_terms and term not in undecomposed_terms
        ]
        for term in other_terms:
            if any(reference.group for reference in term.references):
                hint = "Give within() and between() terms of their own."
                raise self.build_error(f"cannot correct {term.name}", hint)
        pairs = [
            self._build_term(half, inner)
            for inner in self.decomposed_variables
            for half in ("within", "between")
        ]
        self.regression = replace(
            regression, formula=replace(formula, terms=(*pairs, *other_terms), random=())
        )

    def _build_term(self, function: str, inner: Expr) -> Term:
        return Term((Call(function, (inner, self.group), span=inner.span),))

    def check_identification(
        self, graph: CandidateGraphProtocol, estimand: Estimand
    ) -> IdentificationCheck:
        """Leave undecided a path blocked by a decomposed variable's only group-level parent."""
        check = super().check_identification(graph, estimand)
        constant = graph.get_determined_nodes(self.group.name)
        nodes = (
            graph.get_node(r.name, r.lag)
            for inner in self.decomposed_variables
            for r in find_references(inner)
        )
        causes = (constant.intersection(graph.dag.get_parents(node)) for node in nodes)
        extended_set = check.adjustment_set.union(
            *(parents for parents in causes if len(parents) == 1)
        )
        if check.valid or not graph.check_adjustment_set(extended_set).valid:
            return check
        return IdentificationCheck(None, adjustment_set=check.adjustment_set)

    def fit_chunk(
        self, batch: Batch, estimand: Estimand | None, terms: Collection[str]
    ) -> EstimatorFit:
        """Fit the two-level model, and report each decomposed variable's reliability."""
        data = self.regression.build_data(batch)
        pairs = {
            self._build_term("contextual", inner).name: (1 + 2 * i, 2 + 2 * i)
            for i, inner in enumerate(self.decomposed_variables)
        }
        two_level = fit_two_level_model(
            data, get_groups(batch, self.group.name), list(pairs.values())
        )
        null = np.zeros_like(two_level.root)
        view_diagonal(null)[:] = two_level.undetermined
        solution = Solution(
            two_level.failure,
            two_level.coefficients,
            two_level.root,
            dispersion=np.ones(len(null)),
            aliased=two_level.undetermined,
            edf=(~two_level.undetermined).sum(1),
            loglik=np.full(len(null), np.nan),
            null_directions=null if null.any() else None,
        )
        fit = _LatentFit(
            data,
            solution,
            FAMILIES["gaussian"],
            LINKS["identity"],
            levels=two_level,
            contextual=pairs,
            group=self.group.name,
        )
        statistics = {
            "reliability:"
            + (inner.name if isinstance(inner, Name) else format_expression(inner)): values
            for inner, values in zip(
                self.decomposed_variables, two_level.reliabilities, strict=True
            )
        }
        return EstimatorFit(fit.summarize(estimand, terms, statistics))
