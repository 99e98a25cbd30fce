"""The base class of the estimators that have a propensity model."""

from dataclasses import replace
from typing import ClassVar

import numpy as np
from pydantic import Field

from truedag.errors import TruedagError, format_list
from truedag.estimand.definition import Estimand
from truedag.estimation.batch import Batch
from truedag.estimation.design.model_frame import ModelFrame
from truedag.estimation.estimates import Estimates
from truedag.estimation.formula.parser import Formula, parse_formula
from truedag.estimation.formula.references import VariableReference
from truedag.estimation.formula.terms import is_call
from truedag.estimation.regression import Regression
from truedag.estimators.base import CandidateGraphProtocol, EstimatorOptions, IdentificationCheck
from truedag.estimators.binary_exposure import BinaryExposure
from truedag.estimators.formula_estimator import (
    FormulaEstimator,
    compute_median_statistic,
    with_robust_errors,
)
from truedag.estimators.learners import LearnerOptions, predict_with_learner
from truedag.estimators.local_estimands import qualify_for_compliers
from truedag.estimators.option_parsing import locate_option, to_list
from truedag.estimators.reasons import EstimatorReason
from truedag.estimators.weighting.propensity_fit import PropensityFit
from truedag.estimators.weighting.sequential_backdoor import (
    check_double_robustness,
    check_sequential_backdoor,
)
from truedag.flags import Finding, FlagKind, Remedy
from truedag.graph.separation import is_d_separated
from truedag.language.syntax import (
    Expr,
    Infix,
    Name,
    Number,
    collect_names,
    format_expression,
    quote_name,
)
from truedag.language.values import Array

_MIN_EFFECTIVE_FRACTION = 1 / 3  # of a group's rows

_MAX_EXTREME_FRACTION = 0.05  # of all rows
_MAX_SEPARATED_FRACTION = 0.01


class PropensityOptions(LearnerOptions):
    """The keys of the estimators that have a propensity model."""

    propensity: str | list[str] = Field(
        min_length=1,
        description='A logistic model of the exposure, such as "x ~ z"; or one for each exposure.',
    )


class PropensityEstimator(FormulaEstimator):
    """An estimator with a logistic propensity model for each exposure."""

    options_type: ClassVar[type[EstimatorOptions]] = PropensityOptions
    options: PropensityOptions

    def __init__(
        self, regression: Regression, options: EstimatorOptions, location: str = ""
    ) -> None:
        super().__init__(with_robust_errors(regression), options, location)
        self.propensity_models = {
            exposure: Regression(
                formula, "binomial", where=regression.where, weights=regression.weights
            )
            for exposure, formula in _parse_propensities(options, location).items()
        }

    def require_one_exposure(self) -> None:
        """Raise `TruedagError` if there are several propensities."""
        if len(self.propensity_models) > 1:
            raise self.build_error("takes one exposure", 'For several, set method = "ipw".')

    @classmethod
    def find_method_references(
        cls, options: EstimatorOptions, location: str = ""
    ) -> tuple[VariableReference, ...]:
        """Return the variables of the propensity formulas."""
        formulas = _parse_propensities(options, location)
        return tuple(
            reference
            for exposure, formula in formulas.items()
            for reference in (exposure, *formula.references)
        )

    def validate_estimand(self, estimand: Estimand) -> None:
        """Also require a propensity for each exposure, and none but for controlled mediators."""
        super().validate_estimand(estimand)
        lag = estimand.horizon
        weighted = {*self.propensity_models}
        if estimand.effect == "controlled_direct" and weighted >= {
            *map(VariableReference, estimand.mediators)
        }:
            weighted -= {*map(VariableReference, estimand.mediators)}  # they are intervened on too
        if {VariableReference(x, lag) for x in estimand.exposures} != weighted:
            models = self.propensity_models.values()
            actual = format_list(format_expression(model.formula.response) for model in models)
            names = [f"lag({x}, {lag})" if lag else x for x in map(quote_name, estimand.exposures)]
            raise self.build_error(
                f"has a propensity for {actual}, but the question is about {format_list(names)}",
                f"Give one for each exposure: {format_list(f'{name} ~ …' for name in names)}",
            )
        names = [reference.name for reference in self.propensity_models]
        if len(names) > 1 and _get_population_variables(estimand).intersection(names):
            raise self.build_error(
                "cannot weight several exposures to a population that they define",
                "Define the population by covariates, or remove the key method.",
            )

    def fit_propensities(
        self, batch: Batch, estimand: Estimand | None = None
    ) -> list[PropensityFit]:
        """Fit each exposure's model to the rows that have every referenced variable.

        The first of the fits carries the population of `estimand`.
        """
        condition = estimand.population.condition if estimand and estimand.population else None
        learner = self.options.get_learner("propensity")
        propensities: list[PropensityFit] = []
        for reference, model in self.propensity_models.items():
            exposure = self.encode_exposure(batch, reference.name)
            if exposure.codes != (0, 1):
                response = Infix((model.formula.response, Number(exposure.codes[1])), ("==",))
                model = replace(model, formula=replace(model.formula, response=response))
            propensity = PropensityFit(model.fit(batch, self.references), exposure)
            data = propensity.fit.data
            if condition and not propensities:
                unexposed, exposed = (
                    _evaluate_membership(data.frame, condition, exposure, level) for level in (0, 1)
                )
                propensity.membership = unexposed, exposed
            if learner is not None:
                propensity.learned = predict_with_learner(
                    learner, data, [data.design.matrix], cluster=self.regression.cluster
                )
            propensities.append(propensity)
        return propensities

    def check_identification(
        self, graph: CandidateGraphProtocol, estimand: Estimand
    ) -> IdentificationCheck:
        """Check double robustness for one exposure, and the sequential back door for several."""
        outcome_set = graph.get_adjustment_set(self.regression.formula)
        steps = []
        for exposure, model in self.propensity_models.items():
            predictors = {graph.get_node(r.name, r.lag) for r in model.formula.references}
            if graph.outcome in predictors:
                finding = Finding(
                    FlagKind.DESCENDANT,
                    EstimatorReason.PROPENSITY_USES_OUTCOME,
                    (graph.outcome,),
                    remedies=(Remedy(drop_terms=(graph.outcome,), formula_key="propensity"),),
                    details={"exposure": exposure.name},
                )
                return IdentificationCheck(False, (finding,), outcome_set)
            nodes = graph.get_adjustment_set(model.formula) | predictors & {*graph.exposures}
            node = graph.get_node(exposure.name, exposure.lag)
            steps.append((node, nodes - {node}))
        if len(steps) == 1:
            check = check_double_robustness(graph, steps[0][1], outcome_set)
        else:
            check = check_sequential_backdoor(graph, steps, outcome_set.difference(dict(steps)))
        # Weights balance the covariates within a subpopulation only if they condition on it.
        population = {graph.get_node(name) for name in _get_population_variables(estimand)}
        given = outcome_set.union(graph.selected, *(nodes for _, nodes in steps))
        others = population.difference(given, graph.exposures)
        if check.valid and not is_d_separated(graph.dag, graph.exposures, others, given):
            check = replace(check, valid=None)
        return qualify_for_compliers(check, estimand)

    def diagnose_estimates(self, estimates: Estimates) -> tuple[Finding, ...]:
        """Also report the most severe violation of positivity, if any."""
        findings = super().diagnose_estimates(estimates)
        separated = np.median(np.nan_to_num(estimates.statistics["certain_share"]))  # of all fits
        effective = compute_median_statistic(estimates, "effective_share")
        min_effective = _MIN_EFFECTIVE_FRACTION
        if "odds_effective_share" in estimates.statistics:
            min_effective **= 2  # for the ATT, one group's weights cover the whole difference
        extreme = compute_median_statistic(estimates, "remote_share")
        exposures = tuple(exposure.name for exposure in self.propensity_models)
        for is_violated, reason, fraction in (
            (separated > _MAX_SEPARATED_FRACTION, EstimatorReason.EXPOSURE_DETERMINED, separated),
            (effective < min_effective, EstimatorReason.WEIGHTS_CONCENTRATED, effective),
            (extreme > _MAX_EXTREME_FRACTION, EstimatorReason.EXTREME_PROPENSITIES, extreme),
        ):
            if is_violated:
                details = {"fraction": fraction}
                return (*findings, Finding(FlagKind.POSITIVITY, reason, exposures, details=details))
        return findings


def _evaluate_membership(
    frame: ModelFrame, condition: Expr, exposure: BinaryExposure, level: int
) -> Array:
    """Return 1 in the fitted rows where `condition` would hold, were the exposure at `level`."""
    batch = frame.batch
    columns = {**batch.columns, exposure.name: exposure.build_column(level)}
    incomplete = batch.incomplete_columns - {exposure.name}
    changed = replace(batch, columns=columns, incomplete_columns=incomplete, cache={})
    return np.asarray(ModelFrame.from_batch(changed, ()).evaluate_condition(condition) * frame.ones)


def _get_population_variables(estimand: Estimand) -> set[str]:
    condition = estimand.population and estimand.population.condition
    return set(collect_names(condition)) if condition else set()


def _parse_propensities(
    options: EstimatorOptions, location: str
) -> dict[VariableReference, Formula]:
    assert isinstance(options, PropensityOptions)
    formulas = {}
    for text in to_list(options.propensity):
        formula = parse_formula(text, locate_option(location, "propensity"))
        response, (exposure, *others) = formula.response, formula.response_references
        if others or not (isinstance(response, Name) or is_call(response, "lag")):
            message = "a propensity's response must be the exposure itself"
            raise TruedagError(message, response.span, f"Write {quote_name(exposure.name)} ~ ….")
        if exposure in formulas:
            message = f"{format_expression(response)} has two propensities"
            raise TruedagError(message, response.span, "Put all its causes in one formula.")
        formulas[exposure] = formula
    return formulas
