"""Comparison of a candidate's formula with the terms that the outcome's equation needs."""

from collections.abc import Iterable

from truedag.estimation.formula.references import VariableReference
from truedag.language.syntax import (
    Name,
    collect_names,
    format_expression,
)
from truedag.spec.equations import Draw, find_equation_references
from truedag.study.context import Study
from truedag.study.formula_edits import list_term_keys
from truedag.study.mean_model import derive_mean_model
from truedag.study.plan import PlannedCandidate

MAX_ADDED_TERMS = 30


def list_available_variables(study: Study, planned: PlannedCandidate) -> set[VariableReference]:
    """Return the variables for further terms: those in use, their sources, the population's."""
    spec, formula = study.sampler.spec, planned.estimator.formula
    references = [item for item in (formula.references if formula else ()) if item.role != "group"]
    if formula and planned.estimator.capabilities.handles_missing:  # with its auxiliary variables
        references = [
            item
            for item in planned.estimator.references
            if item.role != "group" and item not in formula.response_references
        ]
    estimand, names = planned.identification.estimand, [*planned.identification.adjusted]
    derived = [
        spec.nodes[name] for name in names if name in spec.nodes and not spec.nodes[name].is_random
    ]
    factors = {item.name for item in references if item.role == "factor"}
    # A factor such as C(month) already contains the functions of time that it was chosen for.
    sources = {
        item.name
        for node in derived
        if node.name not in factors
        for item in node.references
        if item.is_same_row
    }
    is_calendar_modeled = any(
        item.name == "time" for node in derived if node.name in factors for item in node.references
    )
    names += [*sources, *(["time"] if "time" not in spec.nodes and not is_calendar_modeled else [])]
    if estimand and estimand.population and estimand.population.condition:
        names += collect_names(estimand.population.condition)
    variables = {item.variable for item in references if item.name not in spec.groups}
    return variables | {VariableReference(name) for name in names if name in spec.columns}


def is_correctly_specified(study: Study, planned: PlannedCandidate) -> bool:
    """Return whether the equations prove that the candidate's regression contains the true mean."""
    regression, estimand = planned.estimator.regression, planned.identification.estimand
    if not (regression and estimand and planned.estimator.capabilities.plain_regression):
        return False
    formula = regression.formula
    # Fixed effects need more than a correct mean: no row's terms may depend on other rows.
    spec = study.sampler.spec
    if spec.lagged_edges and any(item.name in spec.groups for item in formula.references):
        return False
    if (
        formula.response != Name(estimand.outcome)
        or formula.offsets
        or regression.weights
        or not formula.intercept
    ):
        return False
    available = list_available_variables(study, planned)
    model = derive_mean_model(
        study.sampler, estimand.outcome, str(regression.link), available, 1, copies_indices=True
    )
    return model.is_exact and not find_absent_terms(planned, model.terms)


def find_evident_terms(study: Study, planned: PlannedCandidate) -> tuple[str, ...]:
    """Return the outcome's terms that the formula lacks, unless they are approximations."""
    regression, estimand = planned.estimator.regression, planned.identification.estimand
    if not (regression and estimand and estimand.outcome in study.sampler.equations):
        return ()
    available, link = list_available_variables(study, planned), str(regression.link)
    linear, quadratic = (
        derive_mean_model(study.sampler, estimand.outcome, link, available, degree).terms
        for degree in (1, 2)
    )
    terms = find_absent_terms(planned, linear)
    return terms if linear == quadratic and len(terms) <= MAX_ADDED_TERMS else ()


def find_absent_terms(
    planned: PlannedCandidate, terms: Iterable[str], key: str = "formula"
) -> tuple[str, ...]:
    """Return those of `terms` that the candidate's formula under `key` does not contain."""
    text, formula = planned.keys.get(key), planned.estimator.formula
    present = list_term_keys(text) if isinstance(text, str) else set()
    if key == "formula" and formula:  # after a product is rewritten as the exposure
        present |= {frozenset(map(format_expression, term.parts)) for term in formula.terms}
    # C(g) contains every function of g.
    present |= {
        frozenset(part[2:-1] if part.startswith("C(") else part for part in parts)
        for parts in present
    }
    return tuple(
        term
        for term in terms
        if frozenset([term]) not in present
        and not (set() < list_term_keys(f"`response` ~ {term}") <= present)
    )


def has_varying_shape(study: Study, planned: PlannedCandidate) -> bool:
    """Return whether a hazard model's outcome has a shape parameter that depends on a variable."""
    regression, estimand = planned.estimator.regression, planned.identification.estimand
    if not (
        regression
        and estimand
        and regression.response_family.is_survival
        and planned.estimator.capabilities.plain_regression
    ):
        return False
    equation = study.sampler.equations.get(estimand.outcome)
    return isinstance(equation, Draw) and any(map(find_equation_references, equation.arguments[1:]))
