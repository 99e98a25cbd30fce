"""Instrumental variables, by two-stage least squares."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from pydantic import Field

from truedag.errors import format_list
from truedag.estimand.definition import Estimand
from truedag.estimand.population import PopulationKind
from truedag.estimation.batch import Batch
from truedag.estimation.design.matrix import Design, build_design, stack_columns
from truedag.estimation.design.model_data import ModelData
from truedag.estimation.estimates import Estimate, Estimates, Failure, add_failure
from truedag.estimation.formula.references import VariableReference
from truedag.estimation.formula.terms import Term, is_call
from truedag.estimation.linalg.cross_products import compute_cross_products
from truedag.estimation.linalg.elimination import (
    compute_inverse_root,
    multiply_vectors,
    view_diagonal,
)
from truedag.estimation.linalg.orthogonalization import orthogonalize_columns
from truedag.estimation.regression import Regression
from truedag.estimation.regression_fit import RegressionFit
from truedag.estimators.assumptions import check_monotonicity
from truedag.estimators.base import (
    CandidateGraphProtocol,
    Capabilities,
    EstimatorFit,
    EstimatorOptions,
    Feature,
    IdentificationCheck,
    Simulator,
)
from truedag.estimators.formula_estimator import (
    FormulaEstimator,
    compute_median_statistic,
    with_robust_errors,
)
from truedag.estimators.local_estimands import fix_held_variables
from truedag.estimators.option_parsing import parse_terms
from truedag.estimators.reasons import EstimatorReason
from truedag.flags import Finding, FlagKind, Remedy
from truedag.graph.instruments import InstrumentReason, check_instruments
from truedag.language.values import Array

_MIN_FIRST_STAGE_F = 10  # the rule of thumb of Staiger and Stock (1997)


class IvOptions(EstimatorOptions):
    """The keys of ``method = "iv"``."""

    instruments: str | list[str] = Field(
        min_length=1,
        description="Causes of the exposure that are associated with the outcome only through it: "
        'variables, or terms such as "z:w".',
    )


@dataclass(eq=False)
class _TwoStageFit(RegressionFit):
    """A fit that predicts from the observed exposure, with the second stage's influence."""

    second_stage: RegressionFit | None = None

    def compute_influence(self, contrasts: Array, levels: Array | None = None) -> Array:
        assert self.second_stage
        return self.second_stage.compute_influence(contrasts, levels)

    @cached_property
    def parameters(self) -> dict[str, Estimate]:
        """Sigma. Its variance includes that of beta, as residuals correlate with the exposure."""
        sigma, df = np.sqrt(self.dispersion), self.df_resid
        residuals = self.data.y - self.eta
        slopes = [self.data.sum_weighted(residuals * column) for column in self.design.columns]
        gradient = np.stack(np.broadcast_arrays(*slopes), -1) / (df * sigma)[:, None]
        beta_variance = np.vecdot(gradient, multiply_vectors(self.covariance, gradient))
        return {"sigma": Estimate(sigma, np.sqrt(sigma**2 / (2 * df) + beta_variance), df)}


class IvEstimator(FormulaEstimator):
    """Two-stage least squares. Terms without the exposure enter both stages."""

    name = "iv"
    summary = "Two-stage least squares: uses only the variation that instruments explain."
    options_type = IvOptions
    capabilities = Capabilities(
        corrects_measurement_error=True,
        unsupported=(Feature.RANDOM_EFFECTS, Feature.SMOOTHS),
        effects=("total",),
        populations=(None, *PopulationKind),
        conditional=False,
    )

    def __init__(
        self, regression: Regression, options: EstimatorOptions, location: str = ""
    ) -> None:
        super().__init__(regression, options, location)
        formula, family = regression.formula, regression.response_family
        if formula.binomial_counts:
            raise self.build_error("is linear, and takes no cbind()", 'Set family = "gaussian".')
        if regression.link != family.links[0]:
            raise self.build_error("is linear, and takes no link", "Remove the key link.")
        if not formula.terms:
            raise self.build_error("needs the exposure in the formula", "Write outcome ~ exposure.")
        # Both stages are linear in any family; a non-Gaussian response is then heteroskedastic.
        self.linear_regression = replace(
            regression if family.is_least_squares else with_robust_errors(regression),
            family="gaussian",
            link=None,
        )
        self.instruments = _parse_instruments(options, location)
        for term in self.instruments:
            if term in formula.terms or term.parts == (formula.response,):
                raise self.build_error(
                    f"has {term.name} as an instrument and in the formula",
                    "An instrument does not enter the outcome's model. Remove it from the formula.",
                )

    @classmethod
    def find_method_references(
        cls, options: EstimatorOptions, location: str = ""
    ) -> tuple[VariableReference, ...]:
        """Return the variables of the instruments."""
        terms = _parse_instruments(options, location)
        return tuple(reference for term in terms for reference in term.references)

    def validate_estimand(self, estimand: Estimand) -> None:
        """Also reject smearing, which needs residuals that are independent of the exposure."""
        super().validate_estimand(estimand)
        plan = self.linear_regression.plan_contrast(estimand)
        if plan.log_base and estimand.scale != "log_ratio":
            raise self.build_error(
                f"cannot transform a logarithm back to the {estimand.scale} scale",
                'Set scale = "log_ratio" in [question], or fit the outcome itself.',
            )
        # Compliers are not observed, so only a constant slope can be averaged over them.
        is_slope = plan.linear_term and (plan.log_base or estimand.scale == "difference")
        if _get_complier_instrument(estimand) and plan.has_exposure and not is_slope:
            raise self.build_error(
                "estimates the effect among compliers only as the coefficient of the exposure",
                'Give the exposure one term, and set scale = "difference" in [question].',
            )

    def fit_chunk(
        self, batch: Batch, estimand: Estimand | None, terms: Collection[str]
    ) -> EstimatorFit:
        """Fit both stages. Without an estimand, the formula's first term is the exposure."""
        data = self.regression.build_data(batch, self.references)
        design, formula = data.design, self.regression.formula
        if estimand:
            endogenous = self.linear_regression.plan_contrast(estimand).terms
        else:
            exposure = set(formula.terms[0].references)
            endogenous = tuple(t for t in formula.terms if exposure.intersection(t.references))
        if not endogenous:
            return EstimatorFit(self.linear_regression.fit_data(data).summarize(estimand, terms))
        exogenous = tuple(term for term in formula.terms if term not in endogenous)
        first_stage = build_design(replace(formula, terms=exogenous + self.instruments), data.frame)
        columns = [j for term in endogenous for j in design.term_indices[term]]
        excluded = [j for term in self.instruments for j in first_stage.term_indices[term]]
        if len(columns) > len(self.instruments) == len(excluded):
            raise self.build_error(
                f"needs an instrument for each of {format_list(design.names[j] for j in columns)}",
                'Add instruments, such as "I(z^2)" for a square or "z:w" for an interaction.',
            )
        second, first_stage_f = self._fit_two_stages(data, first_stage, columns, excluded)
        solution = second.solution
        solution.eta = data.fill_masked(design.compute_linear_predictor(solution.beta), 1.0)
        solution.dispersion = data.sum_weighted((data.y - solution.eta) ** 2) / second.df_resid
        solution.failure = add_failure(
            solution.failure, np.isnan(first_stage_f), Failure.TOO_FEW_ROWS
        )
        fit = _TwoStageFit(
            data, solution, second.family, second.link, second.se_type, second.cluster, second
        )
        return EstimatorFit(
            fit.summarize(
                estimand and fix_held_variables(estimand), terms, {"first_stage_f": first_stage_f}
            )
        )

    def _fit_two_stages(
        self, data: ModelData, first_stage: Design, columns: list[int], excluded: list[int]
    ) -> tuple[RegressionFit, Array]:
        """Return the fit on the projections of `columns`, and the Cragg-Donald F of `excluded`."""
        design, frame = data.design, data.frame
        products = compute_cross_products(
            frame, first_stage.columns, first_stage.cache_keys, data.weights
        )
        basis = orthogonalize_columns(
            products, first_stage.columns, data.weights, first_stage.formula.intercept
        )
        root = basis.root

        def apply_weights(values: Array) -> Array:
            return values if data.weights is None else values * data.weights[:, None]

        exposures = stack_columns([design.columns[j] for j in columns])
        coordinates = apply_weights(exposures) @ first_stage.matrix.mT @ root.mT
        fitted = coordinates @ root @ first_stage.matrix
        design = replace(design, columns=list(design.columns), cache_keys=list(design.cache_keys))
        for i, j in enumerate(columns):
            design.columns[j], design.cache_keys[j] = fitted[:, i], None
        second_stage = self.linear_regression.fit_data(replace(data, design=design))

        residuals = exposures - fitted
        explained = coordinates[..., excluded] @ coordinates[..., excluded].mT
        unexplained = apply_weights(residuals) @ residuals.mT
        whitener = compute_inverse_root(explained + unexplained)
        partial_r2 = np.linalg.eigvalsh(np.nan_to_num(whitener @ explained @ whitener.mT))[:, 0]
        partial_r2 = partial_r2.clip(0, 1 - 1e-15)
        df = frame.row_counts - (~basis.aliased).sum(1)
        df_ratio = np.maximum((~basis.aliased[:, excluded]).sum(1), 1) / df
        statistic = partial_r2 / (1 - partial_r2) / df_ratio
        if second_stage.se_type in ("cluster", "hac"):
            # The effective F of Montiel Olea and Pflueger (2013), for dependent rows.
            instruments = root[:, excluded] @ first_stage.matrix
            scores = apply_weights(residuals).swapaxes(0, 1)[:, :, None] * instruments
            covariances = map(second_stage.dependence.compute_covariance, scores)
            traces = [view_diagonal(covariance).sum(1) for covariance in covariances]
            ratios = view_diagonal(unexplained).T * df_ratio / traces
            statistic *= np.nan_to_num(ratios, nan=1).min(0)
        return second_stage, np.where(df > 0, statistic, np.nan)

    def check_identification(
        self, graph: CandidateGraphProtocol, estimand: Estimand
    ) -> IdentificationCheck:
        """Check relevance, exclusion and exogeneity, given the formula's covariates."""
        covariates = graph.get_adjustment_set(self.regression.formula)
        references = [r for term in self.instruments for r in term.references if r.role != "group"]
        is_centered = all(
            len(term.parts) == 1 and is_call(term.parts[0], "within") for term in self.instruments
        )
        if is_centered and len(groups := {str(r.group) for r in references}) == 1:
            # Deviations from a group's mean are uncorrelated with all that is constant in it.
            covariates |= graph.get_determined_nodes(*groups)
        nodes = [
            node
            for r in references
            for node in graph.dag.sort_nodes(
                graph.get_determined_nodes(graph.get_node(r.name, r.lag)) - covariates
            )
        ]
        if exposures := tuple(node for node in nodes if node in graph.exposures):
            reason = EstimatorReason.INSTRUMENT_IS_EXPOSURE
            findings: tuple[Finding, ...] = (Finding(FlagKind.EXCLUSION, reason, exposures[:1]),)
        elif not nodes:
            finding = Finding(
                FlagKind.EXCLUSION,
                EstimatorReason.INSTRUMENT_IS_COVARIATE,
                graph.dag.sort_nodes(covariates),
                details={"instruments": tuple(term.name for term in self.instruments)},
            )
            findings = (finding,)
        else:
            violations = _find_violations(graph, nodes, covariates)
            findings = tuple(_add_remedy(each, graph, nodes, covariates) for each in violations)
        # Another instrument has other compliers, whose effect may differ.
        instrument = _get_complier_instrument(estimand)
        is_other = instrument and {r.name for r in references} != {instrument}
        valid = False if findings else None if is_other else True
        return IdentificationCheck(valid, findings, covariates)

    def check_assumptions(self, simulator: Simulator, estimand: Estimand) -> tuple[Finding, ...]:
        """Check monotonicity, if the estimand is the effect among compliers."""
        instrument = _get_complier_instrument(estimand)
        return (
            check_monotonicity(simulator, instrument, estimand.exposures[0]) if instrument else ()
        )

    def diagnose_estimates(self, estimates: Estimates) -> tuple[Finding, ...]:
        """Report a median first-stage F under 10."""
        first_stage_f = compute_median_statistic(estimates, "first_stage_f")
        finding = Finding(
            FlagKind.WEAK_INSTRUMENT,
            EstimatorReason.WEAK_FIRST_STAGE,
            tuple(term.name for term in self.instruments),
            details={"first_stage_f": first_stage_f, "threshold": _MIN_FIRST_STAGE_F},
        )
        return (finding,) if first_stage_f < _MIN_FIRST_STAGE_F else ()


def _get_complier_instrument(estimand: Estimand) -> str | None:
    population = estimand.population
    return (
        population.variable if population and population.kind is PopulationKind.COMPLIERS else None
    )


def _parse_instruments(options: EstimatorOptions, location: str) -> tuple[Term, ...]:
    assert isinstance(options, IvOptions)
    return parse_terms(options.instruments, "instruments", location)


def _find_violations(
    graph: CandidateGraphProtocol, instruments: Sequence[str], covariates: frozenset[str]
) -> tuple[Finding, ...]:
    dag = graph.get_dag_without_absorbed(instruments)
    return check_instruments(
        dag, graph.exposures, graph.outcome, instruments, covariates, graph.selected
    )


def _add_remedy(
    finding: Finding,
    graph: CandidateGraphProtocol,
    instruments: Sequence[str],
    covariates: frozenset[str],
) -> Finding:
    """Try dropping colliders, or making the invalid instrument a covariate, on an open path."""
    if finding.reason is not InstrumentReason.OPEN_PATH or finding.remedies:
        return finding
    invalid, *path_nodes = finding.nodes
    colliders = covariates & graph.dag.find_descendants(path_nodes)
    others = [node for node in instruments if node != invalid]
    if (
        finding.kind is FlagKind.COLLIDER
        and colliders
        and not _find_violations(graph, instruments, covariates - colliders)
    ):
        return replace(finding, remedies=(Remedy(drop_terms=graph.dag.sort_nodes(colliders)),))
    if (
        others
        and invalid not in graph.get_dag_without_absorbed(others).latent
        and not _find_violations(graph, others, covariates | {invalid})
    ):
        remedy = Remedy(add_terms=(invalid,), set_keys={"instruments": others})
        return replace(finding, remedies=(remedy,))
    return finding
