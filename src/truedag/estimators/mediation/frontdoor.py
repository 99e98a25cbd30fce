"""Pearl's front-door formula, with a regression for each mediator and one for the outcome.

Each row gets the mediators that it would have under the contrast, but keeps its observed exposure
in the outcome's model, where the exposure only blocks the back-door paths from the mediators.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from pydantic import Field

from truedag.estimand.definition import Estimand
from truedag.estimation.batch import Batch
from truedag.estimation.formula.references import VariableReference
from truedag.estimation.formula.terms import Term
from truedag.estimation.regression import Regression
from truedag.estimators.base import (
    CandidateGraphProtocol,
    Capabilities,
    EstimatorFit,
    EstimatorOptions,
    Feature,
    IdentificationCheck,
)
from truedag.estimators.formula_estimator import with_robust_errors
from truedag.estimators.mediation.base import MediatorEstimator, MediatorOptions, references_any
from truedag.estimators.option_parsing import to_list
from truedag.estimators.reasons import EstimatorReason
from truedag.flags import Finding, FlagKind
from truedag.graph.frontdoor import check_frontdoor
from truedag.graph.separation import is_d_separated
from truedag.language.syntax import Name


class FrontdoorOptions(MediatorOptions):
    """The keys of ``method = "frontdoor"``."""

    mediator: str | list[str] = Field(
        min_length=1, description="The variable, or variables, that carry all of the effect."
    )


class FrontdoorEstimator(MediatorEstimator):
    """The front-door estimator of the total effect."""

    name = "frontdoor"
    summary = "Chains the exposure's effect on mediators with the mediators' on the outcome."
    options_type = FrontdoorOptions
    capabilities = Capabilities(
        unsupported=(Feature.RANDOM_EFFECTS,), effects=("total",), conditional=False
    )

    def __init__(
        self, regression: Regression, options: EstimatorOptions, location: str = ""
    ) -> None:
        super().__init__(with_robust_errors(regression), options, location)
        self.mediators = [*dict.fromkeys(r.name for r in self.find_method_references(options))]
        for name in self.mediators:
            if VariableReference(name) in regression.formula.response_references:
                raise self.build_error(
                    f"cannot have the outcome, {name}, as its mediator",
                    "Name a variable between the exposure and the outcome.",
                )
        self.mediator_formulas = self.build_mediator_formulas(self.mediators)

    @property
    def outcome_model(self) -> Regression:
        """The candidate's regression, with each mediator added if it is absent."""
        formula = self.regression.formula
        absent = (name for name in self.mediators if not references_any(formula, [name]))
        terms = (*formula.terms, *(Term((Name(name),)) for name in absent))
        return replace(self.regression, formula=replace(formula, terms=terms))

    @classmethod
    def find_method_references(
        cls, options: EstimatorOptions, location: str = ""
    ) -> tuple[VariableReference, ...]:
        """Return the mediators."""
        assert isinstance(options, FrontdoorOptions)
        return tuple(map(VariableReference, to_list(options.mediator)))

    def validate_estimand(self, estimand: Estimand) -> None:
        """Also require an untransformed response, and the exposure in the mediators' models."""
        super().validate_estimand(estimand)
        self.validate_mediators(self.mediators, estimand)
        if estimand.horizon and len(self.mediators) > 1:
            raise self.build_error("takes one mediator with a horizon", "Remove the others.")
        name = self.mediators[0]
        model = Regression(self.mediator_formulas[name])
        has_exposure = model.plan_contrast(replace(estimand, outcome=name)).has_exposure
        if self.regression.plan_contrast(estimand).has_exposure and not has_exposure:
            message = "needs the exposure in a term without the mediator"
            raise self.build_error(message, "Write x * m, not only x:m.")

    def fit_chunk(
        self, batch: Batch, estimand: Estimand | None, terms: Collection[str]
    ) -> EstimatorFit:
        """Evaluate the g-formula with the observed exposure in the outcome's model."""
        if estimand is None:
            fit = self.outcome_model.fit(batch)
            return EstimatorFit(fit.summarize(None, terms))
        sides = (None, 0), (None, 1)
        return self.fit_g_formula(batch, estimand, terms, self.mediator_formulas, sides)

    def check_identification(
        self, graph: CandidateGraphProtocol, estimand: Estimand
    ) -> IdentificationCheck:
        """Apply the front-door criterion to the covariates of each model."""
        mediators = [graph.get_node(name) for name in self.mediators]
        outcome_formula = self.outcome_model.formula
        for formula in (outcome_formula, *self.mediator_formulas.values()):
            covariates = graph.get_adjustment_set(formula).difference(mediators)
            if findings := _find_violations(graph, mediators, covariates):
                break
        measured = {node: graph.get_measured_node(node) or node for node in mediators}
        if findings and not _find_violations(graph, [*measured.values()], covariates):
            findings = tuple(
                Finding(
                    FlagKind.MEASUREMENT_ERROR,
                    EstimatorReason.MEDIATOR_MISMEASURED,
                    (node, mediator),
                    details={"measurement": node, "mediator": mediator},
                )
                for node, mediator in measured.items()
                if node != mediator
            )
        return IdentificationCheck(not findings, findings, covariates)


def _find_violations(
    graph: CandidateGraphProtocol, mediators: Sequence[str], covariates: frozenset[str]
) -> tuple[Finding, ...]:
    dag, selected, conditioned = graph.dag, graph.selected, covariates.union(graph.exposures)
    findings = check_frontdoor(dag, graph.exposures, graph.outcome, mediators, covariates, selected)
    # Selection after the exposure is harmless if it leaves the mediators' distribution unchanged.
    if selected.isdisjoint(mediators) and is_d_separated(
        dag, selected - conditioned, mediators, conditioned
    ):
        return tuple(finding for finding in findings if finding.kind is not FlagKind.SELECTION)
    return findings
