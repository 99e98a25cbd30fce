"""Natural and controlled effects, by the mediation formula (Pearl 2001)."""

from collections.abc import Collection
from graphlib import CycleError, TopologicalSorter

from pydantic import Field

from truedag.errors import TruedagError, format_list
from truedag.estimand.definition import Estimand
from truedag.estimation.batch import Batch
from truedag.estimation.formula.parser import Formula, parse_formula
from truedag.estimation.formula.references import VariableReference
from truedag.estimation.regression import Regression
from truedag.estimators.base import (
    CandidateGraphProtocol,
    Capabilities,
    EstimatorFit,
    EstimatorOptions,
    Feature,
    IdentificationCheck,
)
from truedag.estimators.local_estimands import fix_held_variables
from truedag.estimators.mediation.base import MediatorEstimator, MediatorOptions
from truedag.estimators.option_parsing import locate_option, to_list
from truedag.estimators.reasons import EstimatorReason
from truedag.flags import Finding, FlagKind, Remedy
from truedag.graph.separation import find_open_path, is_d_separated
from truedag.language.syntax import Name, quote_name

# The ends of the contrast for the outcome's and the mediators' models: Y(a, M(b)), low then high.
_SIDES = {"natural_direct": ((0, 0), (1, 0)), "natural_indirect": ((1, 0), (1, 1))}


class MediationOptions(MediatorOptions):
    """The keys of ``method = "mediation"``."""

    mediator_formula: str | list[str] = Field(
        default_factory=list,
        description='A model of the mediator, such as "m ~ x + z"; or one for each mediator. By '
        "default, the terms of the formula that do not contain the mediator.",
    )


class MediationEstimator(MediatorEstimator):
    """The natural direct, natural indirect or controlled direct effect through given mediators."""

    name = "mediation"
    summary = "Combines models of the mediators and of the outcome into direct or indirect effects."
    options_type = MediationOptions
    capabilities = Capabilities(
        unsupported=(Feature.RANDOM_EFFECTS,),
        effects=("natural_direct", "natural_indirect", "controlled_direct"),
        conditional=False,
    )

    def __init__(
        self, regression: Regression, options: EstimatorOptions, location: str = ""
    ) -> None:
        super().__init__(regression, options, location)
        self.written_formulas = _parse_mediator_formulas(options, location)

    @classmethod
    def find_method_references(
        cls, options: EstimatorOptions, location: str = ""
    ) -> tuple[VariableReference, ...]:
        """Return the variables of the mediators' formulas."""
        formulas = _parse_mediator_formulas(options, location).values()
        return tuple(r for each in formulas for r in (*each.response_references, *each.references))

    def _get_mediator_formulas(self, estimand: Estimand) -> dict[str, Formula]:
        return self.written_formulas or self.build_mediator_formulas(estimand.mediators)

    def validate_estimand(self, estimand: Estimand) -> None:
        """Also require one formula for each of the question's mediators."""
        super().validate_estimand(estimand)
        self.validate_mediators(estimand.mediators, estimand)
        if (names := self._get_mediator_formulas(estimand).keys()) != {*estimand.mediators}:
            examples = format_list(f"{quote_name(name)} ~ …" for name in estimand.mediators)
            raise self.build_error(
                f"has a mediator_formula for {format_list(names)}, but the question's mediator "
                f"is {format_list(estimand.mediators)}",
                f"Give one for each mediator: {examples}",
            )

    def fit_chunk(
        self, batch: Batch, estimand: Estimand | None, terms: Collection[str]
    ) -> EstimatorFit:
        """Evaluate the g-formula. A controlled effect needs only the outcome's model."""
        if estimand and estimand.effect in _SIDES:
            formulas, sides = self._get_mediator_formulas(estimand), _SIDES[estimand.effect]
            return self.fit_g_formula(batch, estimand, terms, formulas, sides)
        fit = self.regression.fit(batch, self.references)
        return EstimatorFit(fit.summarize(estimand and fix_held_variables(estimand), terms))

    def check_identification(
        self, graph: CandidateGraphProtocol, estimand: Estimand
    ) -> IdentificationCheck:
        """Check all covariates together, and then that each model has those that it needs."""
        self.validate_estimand(estimand)
        dag, exposures, is_natural = graph.dag, graph.exposures, estimand.effect in _SIDES
        mediators = tuple(map(graph.get_node, estimand.mediators))
        formulas = self._get_mediator_formulas(estimand) if is_natural else {}
        sets = {name: graph.get_adjustment_set(formula) for name, formula in formulas.items()}
        outcome_set = graph.get_adjustment_set(self.regression.formula).difference(mediators)
        covariates = outcome_set.union(*sets.values()).difference(mediators)

        findings = graph.check_adjustment_set(covariates).findings
        conditioned = outcome_set.union(exposures, mediators, graph.selected)
        if not findings and not is_d_separated(
            dag, [graph.outcome], covariates - conditioned, conditioned
        ):
            findings = graph.check_adjustment_set(outcome_set).findings
        backdoor_dag = dag.drop_outgoing_edges(exposures)
        for name, nodes in sets.items() if not findings else ():
            given = nodes.difference(mediators) | graph.selected
            if path := find_open_path(backdoor_dag, exposures, [graph.get_node(name)], given):
                omitted = dag.sort_nodes(covariates - nodes)
                finding = Finding(
                    FlagKind.CONFOUNDING,
                    EstimatorReason.MEDIATOR_MODEL_CONFOUNDED,
                    omitted,
                    path,
                    (Remedy(add_terms=omitted, formula_key="mediator_formula"),),
                    {"mediator": name},
                )
                findings += (finding,)
        return IdentificationCheck(not findings, findings, covariates)


def _parse_mediator_formulas(options: EstimatorOptions, location: str) -> dict[str, Formula]:
    """Return the formulas by mediator, each after the mediators that it uses."""
    assert isinstance(options, MediationOptions)
    formulas: dict[str, Formula] = {}
    for text in to_list(options.mediator_formula):
        formula = parse_formula(text, locate_option(location, "mediator_formula"))
        response = formula.response
        if not isinstance(response, Name) or response.name in formulas or formula.random:
            raise TruedagError(
                "each mediator takes one formula, with itself as the response and no random term",
                response.span,
                'Write mediator_formula = "m ~ x + z".',
            )
        formulas[response.name] = formula
    sorter = TopologicalSorter(
        {
            name: [r.name for r in formula.references if r.name in formulas and not r.lag]
            for name, formula in formulas.items()
        }
    )
    try:
        return {name: formulas[name] for name in sorter.static_order()}
    except CycleError:
        message = "the mediators' formulas use each other in a cycle"
        raise TruedagError(message, hint="Let each use only the mediators before it.") from None
