"""The base class of estimators with a model of each mediator."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Literal

from pydantic import Field

from truedag.estimand.definition import Estimand
from truedag.estimation.batch import Batch
from truedag.estimation.formula.parser import Formula
from truedag.estimation.formula.references import VariableReference
from truedag.estimation.formula.terms import Smooth, Term
from truedag.estimation.regression import Regression
from truedag.estimators.base import EstimatorFit, EstimatorOptions
from truedag.estimators.binary_exposure import is_binary
from truedag.estimators.composite import get_term_failures, merge_failures
from truedag.estimators.formula_estimator import FormulaEstimator
from truedag.estimators.mediation.g_formula import MediatedModel
from truedag.language.syntax import Name, quote_name
from truedag.language.values import Factor

MAX_MEDIATORS = 6  # the g-formula evaluates the outcome's model 2^k times
_MAX_POISSON_MEDIATORS = 2  # each multiplies that by 24


class MediatorOptions(EstimatorOptions):
    """The keys of the estimators that model mediators."""

    mediator_family: Literal["gaussian", "poisson"] | None = Field(
        default=None,
        description="The model of the mediators that are not binary. By default, poisson for a "
        "node that is a Poisson draw, and otherwise gaussian.",
    )


class MediatorEstimator(FormulaEstimator):
    """An estimator that evaluates the mediation g-formula, `MediatedModel`."""

    options: MediatorOptions

    @property
    def outcome_model(self) -> Regression:
        """The regression of the outcome on the exposure and the mediators."""
        return self.regression

    def build_mediator_formulas(self, mediators: Sequence[str]) -> dict[str, Formula]:
        """Model each mediator on the outcome's terms that contain neither it nor a later one."""
        formula = self.outcome_model.formula
        return {
            name: Formula(
                f"{quote_name(name)} ~ …",
                Name(name),
                terms=tuple(t for t in formula.terms if not references_any(t, mediators[index:])),
                smooths=tuple(
                    s for s in formula.smooths if not references_any(s, mediators[index:])
                ),
            )
            for index, name in enumerate(mediators)
        }

    def _choose_family(self, mediator: str) -> str:
        default = "poisson" if self.variable_families.get(mediator) == "poisson" else "gaussian"
        return self.options.mediator_family or default

    def validate_mediators(self, mediators: Sequence[str], estimand: Estimand) -> None:
        """Raise `TruedagError` unless `mediators` can be modeled for `estimand`."""
        if len(mediators) > MAX_MEDIATORS:
            message = f"takes at most {MAX_MEDIATORS} mediators, not {len(mediators)}"
            raise self.build_error(message, "Combine some of them into one node.")
        if [*map(self._choose_family, mediators)].count("poisson") > _MAX_POISSON_MEDIATORS:
            message = f"takes at most {_MAX_POISSON_MEDIATORS} poisson mediators"
            raise self.build_error(message, 'Set mediator_family = "gaussian".')
        for name in set(mediators).intersection((*estimand.contrasts, *estimand.transforms)):
            message = f"cannot have the exposure, {name}, as its mediator"
            raise self.build_error(message, "Name a variable between the exposure and the outcome.")
        self.require_plain_response(estimand)

    def fit_g_formula(
        self,
        batch: Batch,
        estimand: Estimand,
        terms: Collection[str],
        mediator_formulas: Mapping[str, Formula],
        sides: Sequence[tuple[int | None, int]],
    ) -> EstimatorFit:
        """Fit all models to the same rows; a binary mediator's is logistic.

        Parameters
        ----------
        batch, estimand, terms
            As in `fit`.
        mediator_formulas
            Each mediator's formula, which may use the mediators before it.
        sides
            As in `MediatedModel`.
        """
        outcome_model = self.outcome_model
        references = (*self.references, *map(VariableReference, mediator_formulas))
        outcome_fit, mediator_fits, failures = outcome_model.fit(batch, references), {}, []
        for name, formula in mediator_formulas.items():
            column = batch.columns[name]
            is_factor = VariableReference(name, role="factor") in references
            if not is_binary(column) and (isinstance(column, Factor) or is_factor):
                message = f"takes a mediator that is a number or has two levels, unlike {name}"
                raise self.build_error(
                    message, "Enter it as a number, or merge its levels into two."
                )
            family = "binomial" if is_binary(column) else self._choose_family(name)
            model = replace(outcome_model, formula=formula, family=family, link=None)
            mediator_fits[name] = fit = model.fit(batch, references)
            plan = model.plan_contrast(replace(estimand, outcome=name))
            failures.append(get_term_failures(fit, plan.terms))
        changed = [*mediator_formulas, *(() if sides[0][0] is None else estimand.exposures)]
        changed_terms = (t for t in outcome_model.formula.terms if references_any(t, changed))
        failure = merge_failures(*failures, get_term_failures(outcome_fit, changed_terms))
        mediated = MediatedModel(outcome_fit, mediator_fits, sides, failure)
        return EstimatorFit(mediated.summarize(estimand, terms, {}))


def references_any(part: Formula | Term | Smooth, names: Collection[str]) -> bool:
    """Whether `part` uses any of the variables `names` at lag 0."""
    return any(reference.name in names and not reference.lag for reference in part.references)
