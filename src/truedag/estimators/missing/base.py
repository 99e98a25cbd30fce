"""The base class of the missing-data wrappers."""

from collections.abc import Collection
from dataclasses import replace
from functools import cached_property

from truedag.errors import TruedagError
from truedag.estimand.definition import Estimand
from truedag.estimation.batch import Batch
from truedag.estimation.estimates import Estimates
from truedag.estimation.formula.references import VariableReference
from truedag.estimation.formula.terms import Term
from truedag.estimators.base import CandidateGraphProtocol, IdentificationCheck, Simulator
from truedag.estimators.formula_estimator import FormulaEstimator
from truedag.estimators.option_parsing import parse_terms
from truedag.flags import Finding
from truedag.language.syntax import Call, Name


class MissingDataEstimator(FormulaEstimator):
    """A wrapper that applies `inner` to data that are missing at random.

    Parameters
    ----------
    inner
        The estimator for complete data. The wrapper takes its name, options and capabilities.
    """

    def __init__(self, inner: FormulaEstimator) -> None:
        self.inner, self.name, self.summary = inner, inner.name, inner.summary
        self.regression, self.options, self.location = (
            inner.regression,
            inner.options,
            inner.location,
        )
        self.capabilities = replace(
            inner.capabilities, plain_regression=False, handles_missing=True
        )
        self.auxiliary_terms = parse_terms(inner.options.auxiliary, "auxiliary", inner.location)

    @cached_property
    def references(self) -> tuple[VariableReference, ...]:
        """The variables of `inner`, and the auxiliary ones."""
        auxiliary = (reference for term in self.auxiliary_terms for reference in term.references)
        return tuple(dict.fromkeys((*self.inner.references, *auxiliary)))

    def find_incomplete_variables(self, batch: Batch) -> list[str]:
        """Return the referenced variables that may have missing values in `batch`."""
        references = [r for r in self.references if r.name in batch.incomplete_columns]
        for reference in references:
            if reference.lag or reference.role == "group":
                role = "lagged" if reference.lag else "a grouping"
                raise TruedagError(
                    f'missing = "{self.options.missing}" does not support {reference.name}, which '
                    f"is incomplete and {role}",
                    reference.span,
                    "Remove the key missing, to drop the incomplete rows.",
                )
        return [*dict.fromkeys(reference.name for reference in references)]

    def build_predictor_terms(self, excluded: Collection[str]) -> tuple[Term, ...]:
        """Return a main effect for each variable and the formulas' terms, less `excluded`."""
        main_effects = (
            Term((Name(r.name),))
            for r in self.references
            if r.role in ("plain", "smooth", "within")
            if not r.lag
        )
        factors = (
            Term((Call("C", (Name(r.name),)),))
            for r in self.references
            if r.role == "factor"
            if not r.lag
        )
        terms = (*main_effects, *factors, *self.regression.formula.terms, *self.auxiliary_terms)
        return tuple(
            term
            for term in dict.fromkeys(terms)
            if not any(r.name in excluded or r.lag for r in term.references)
        )

    def validate_estimand(self, estimand: Estimand) -> None:
        """Delegate to `inner`."""
        self.inner.validate_estimand(estimand)

    def check_identification(
        self, graph: CandidateGraphProtocol, estimand: Estimand
    ) -> IdentificationCheck:
        """Check `inner` as if no values were missing, and that they are missing at random."""
        check = self.inner.check_identification(graph.without_missingness(), estimand)
        nodes = [graph.get_node(r.name, r.lag) for r in self.references if r.role != "group"]
        findings = graph.check_missing_at_random(nodes)
        valid = False if findings else check.valid
        return replace(check, valid=valid, findings=check.findings + findings)

    def check_assumptions(self, simulator: Simulator, estimand: Estimand) -> tuple[Finding, ...]:
        """Delegate to `inner`."""
        return self.inner.check_assumptions(simulator, estimand)

    def diagnose_estimates(self, estimates: Estimates) -> tuple[Finding, ...]:
        """Delegate to `inner`."""
        return self.inner.diagnose_estimates(estimates)
