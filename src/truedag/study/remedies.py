"""Remedies for the faults that only the replicates show: bias and undercoverage."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from truedag.errors import TruedagError
from truedag.estimand.definition import Estimand
from truedag.estimation.regression import Regression
from truedag.estimators.base import Feature
from truedag.flags import Finding, FlagKind, Remedy
from truedag.identification.survival import build_cumulative_incidence_keys
from truedag.language.syntax import (
    Infix,
    Name,
    Number,
    format_expression,
    quote_name,
)
from truedag.messages.simulation_flags import SimulationReason as Reason
from truedag.simulation.streams import RandomStreams
from truedag.study.context import Study
from truedag.study.formula_edits import apply_remedy, normalize_keys
from truedag.study.mean_model import derive_mean_model, find_true_link
from truedag.study.plan import PlannedCandidate
from truedag.study.selection_weights import derive_selection_probability
from truedag.study.specification import (
    MAX_ADDED_TERMS,
    find_absent_terms,
    has_varying_shape,
    is_correctly_specified,
    list_available_variables,
)

# The family whose estimating equations are consistent for any outcome with this link.
_FAMILIES_BY_LINK = {"identity": "gaussian", "log": "poisson", "logit": "binomial"}
_PROBE_REPLICATES = 2


def filter_applicable(
    study: Study, planned: PlannedCandidate, remedies: Iterable[Remedy], *, probes: bool = True
) -> Iterator[Remedy]:
    """Yield the `remedies` whose result is a new candidate that is accepted, and no less valid.

    With `probes`, it must also give an estimate in one of a few data sets.
    """
    if planned.candidate.function:  # it has no keys to edit
        return
    seen = [normalize_keys(planned.keys), *study.rejected_keys]
    for remedy in remedies:
        remedy = replace(
            remedy,
            add_terms=remedy.add_terms
            if "formula" in remedy.set_keys
            else find_absent_terms(planned, remedy.add_terms, remedy.formula_key),
            remove_keys=tuple(key for key in remedy.remove_keys if key in planned.keys),
        )
        try:
            if (normalized := normalize_keys(keys := apply_remedy(planned.keys, remedy))) in seen:
                continue
            seen.append(normalized)
            edited = study.plan.plan_keys(keys)
            if edited.has_graph_fault and not planned.has_graph_fault:
                continue
            if (
                probes
                and study.simulate_candidate(edited, _PROBE_REPLICATES, "probe").failure.all()
            ):
                continue
        except TruedagError:
            continue
        yield remedy


def diagnose_undercoverage(study: Study, planned: PlannedCandidate, term: str = "") -> Finding:
    """Find why the intervals for `term` are too narrow, with the remedies that apply."""
    spec, estimator = study.sampler.spec, planned.estimator

    def build_finding(reason: Reason, *remedies: Remedy, group: str = "") -> Finding:
        applicable = tuple(filter_applicable(study, planned, remedies))
        details = {"estimator": estimator, "group": group}
        return Finding(FlagKind.UNDERCOVERAGE, reason, remedies=applicable, details=details)

    def set_se(se: str) -> Remedy:
        return Remedy(set_keys={"se": se})

    def add_random_term(terms: str, group: str) -> Remedy:
        return Remedy(add_terms=(f"({terms} | {group})",), remove_keys=("se",))

    regression, capabilities = estimator.regression, estimator.capabilities
    if regression is None:
        return build_finding(Reason.SMALL_ERRORS)
    if capabilities.selects_terms or Feature.CUSTOM_SE in capabilities.unsupported:
        return build_finding(Reason.MODEL_BASED_ERRORS)
    random_groups = [random.group.name for random in regression.formula.random]
    # A group mean does not model the dependence within the group.
    modeled = (
        random_groups
        if term.startswith("between(")
        else [item.name for item in estimator.references]
    )
    groups = [name for name in spec.groups if name != regression.cluster]
    if unmodeled := [quote_name(name) for name in groups if name not in modeled]:
        group = unmodeled[0]
        return build_finding(
            Reason.CLUSTERED_ROWS,
            set_se(f"cluster({group})"),
            add_random_term("1", group),
            group=group,
        )
    if groups and regression.se in ("model", "hc3"):
        group, estimand = quote_name(groups[0]), planned.identification.estimand
        slopes = " + ".join(["1", *map(quote_name, estimand.exposures if estimand else ())])
        without_random = Remedy(
            set_keys={"se": f"cluster({group})", "formula": _format_fixed_part(planned)}
        )
        remedies = [without_random if random_groups else set_se(f"cluster({group})")]
        if random_groups:
            remedies.insert(
                0,
                Remedy(
                    add_terms=(f"({slopes} | {group})",),
                    set_keys={"formula": _format_fixed_part(planned)},
                ),
            )
        return build_finding(Reason.DEPENDENCE_IN_GROUPS, *remedies, group=group)
    if spec.is_temporal and not regression.cluster:
        lags = _derive_lag_remedy(study, planned)
        if regression.se == "hac":
            return build_finding(Reason.SHORT_SERIES, lags)
        return build_finding(Reason.SERIAL_CORRELATION, set_se("hac"), lags)
    if regression.se == "model":
        return build_finding(Reason.HETEROSKEDASTICITY, set_se("hc3"))
    remedies = [add_random_term("1", quote_name(regression.cluster))] if regression.cluster else []
    return build_finding(Reason.FEW_CLUSTERS, *remedies)


def _format_fixed_part(planned: PlannedCandidate) -> str:
    formula = planned.candidate.formula
    assert formula
    terms = [
        *(term.quoted_name for term in formula.terms),
        *map(format_expression, formula.offsets),
    ]
    return f"{format_expression(formula.response)} ~ {' + '.join(terms)}"


def _derive_lag_remedy(study: Study, planned: PlannedCandidate) -> Remedy:
    """Return the remedy that adds the previous value of the outcome and of each exposure."""
    estimand = planned.identification.estimand
    names = (estimand.outcome, *estimand.exposures) if estimand and not estimand.horizon else ()
    return Remedy(add_terms=tuple(f"lag({quote_name(name)})" for name in names))


def iterate_form_remedies(study: Study, planned: PlannedCandidate) -> Iterator[Remedy]:
    """Yield edits of the functional form, those that the equations imply first."""
    regression, estimand = planned.estimator.regression, planned.identification.estimand
    if (
        regression
        and estimand
        and estimand.outcome in study.sampler.equations
        and not is_correctly_specified(study, planned)
    ):
        yield from _iterate_design_remedies(study, planned, regression, estimand)
        yield from _iterate_derived_remedies(study, planned, regression, estimand)
        yield from _iterate_generic_remedies(study, planned, regression, estimand)


def _iterate_design_remedies(
    study: Study, planned: PlannedCandidate, regression: Regression, estimand: Estimand
) -> Iterator[Remedy]:
    """Yield the edits that the estimand, the design or the candidate's own keys call for."""
    formula, keys = regression.formula, planned.keys
    if estimand.population and estimand.population.variable and study.plan.proposals:
        yield from (
            Remedy(set_keys=design) for design in islice(study.plan.proposals.iterate_designs(), 1)
        )
    if not formula.intercept:
        yield Remedy(add_terms=("1",))
    if estimand.population_side == 1 and has_staggered_adoption(study, planned):
        text = f"{quote_name(estimand.outcome)} ~ {quote_name(estimand.exposures[0])}"
        yield Remedy(set_keys={"formula": text, "method": "did"}, remove_keys=("se",))
    if groups := [quote_name(item.group) for item in formula.references if item.group]:
        plain = [
            quote_name(item.name)
            for item in formula.references
            if item.role == "plain" and not item.lag
        ]
        yield Remedy(add_terms=tuple(f"between({name}, {groups[0]})" for name in plain))
    if planned.estimator.capabilities.handles_missing:
        yield Remedy(set_keys={"missing": "impute"})
        yield Remedy(set_keys={"missing": "weight"}, remove_keys=("imputations",))
    if isinstance(propensity := keys.get("propensity"), str):
        yield from _iterate_propensity_remedies(study, propensity)
    if regression.response_family.is_survival and "family" in keys:
        yield Remedy(remove_keys=("family",))  # the default assumes no baseline hazard


def _iterate_derived_remedies(
    study: Study, planned: PlannedCandidate, regression: Regression, estimand: Estimand
) -> Iterator[Remedy]:
    """Yield the link and the terms of the outcome's equation, and then approximations."""
    sampler, outcome, link = study.sampler, estimand.outcome, str(regression.link)
    available, true_link = (
        list_available_variables(study, planned),
        find_true_link(sampler, outcome),
    )
    if true_link != link and not regression.response_family.is_survival:
        terms = derive_mean_model(sampler, outcome, true_link, available).terms
        if planned.keys.keys() & {"family", "link"}:
            yield Remedy(add_terms=terms, remove_keys=("family", "link"))
        yield Remedy(add_terms=terms, set_keys={"link": true_link})
        family_keys = {"family": _FAMILIES_BY_LINK[true_link]} | _get_robust_keys(planned)
        yield Remedy(add_terms=terms, set_keys=family_keys, remove_keys=("link",))
    for degree in (2, 3, 5):
        model = derive_mean_model(sampler, outcome, link, available, degree)
        if len(terms := find_absent_terms(planned, model.terms)) <= MAX_ADDED_TERMS:
            yield Remedy(add_terms=terms)


def _iterate_generic_remedies(
    study: Study, planned: PlannedCandidate, regression: Regression, estimand: Estimand
) -> Iterator[Remedy]:
    """Yield the edits that assume less, whatever the equations are."""
    formula, types = regression.formula, study.sampler.variable_types
    variables = [
        item.name for item in formula.references if item.role == "plain" and item.is_same_row
    ]
    exposures = [quote_name(name) for name in estimand.exposures if name in variables]
    excluded = {*estimand.exposures, *study.sampler.spec.groups}
    covariates = [
        term.quoted_name
        for term in formula.terms
        if excluded.isdisjoint(item.name for item in term.references)
    ]
    has_overlap = all(
        item.kind != FlagKind.EXTRAPOLATION for item in planned.identification.findings
    )
    if estimand.time_horizon:
        # A parametric baseline reaches beyond the follow-up; Kaplan-Meier needs no proportionality.
        parametric = Remedy(set_keys={"family": "weibull"})
        nonparametric = Remedy(
            set_keys=build_cumulative_incidence_keys(estimand, covariates), remove_keys=("family",)
        )
        yield from (
            [nonparametric] if has_varying_shape(study, planned) else [parametric, nonparametric]
        )
    elif (
        len(exposures) == 1
        and types[estimand.exposures[0]].is_binary
        and covariates
        and has_overlap
        and planned.estimator.capabilities.plain_regression
    ):
        yield Remedy(
            set_keys={"method": "aipw", "propensity": f"{exposures[0]} ~ {' + '.join(covariates)}"}
        )
    if len(exposures) * len(covariates) <= MAX_ADDED_TERMS:
        yield Remedy(
            add_terms=tuple(f"{exposure}:{term}" for exposure in exposures for term in covariates)
        )
    numeric = [name for name in variables if not (types[name].is_integer or types[name].levels)]
    # Outside least squares, a penalized spline is too slow for the repair budget.
    curves = ["s({})"] if regression.response_family.is_least_squares else ["I({}^2)", "I({}^3)"]
    yield Remedy(
        add_terms=tuple(curve.format(quote_name(name)) for name in numeric[:3] for curve in curves)
    )


def _iterate_propensity_remedies(study: Study, text: str) -> Iterator[Remedy]:
    formula = study.plan.parse_keys({"formula": text}).formula
    if (
        formula
        and isinstance(formula.response, Name)
        and formula.response.name in study.sampler.equations
    ):
        available = {item.variable for item in formula.references}
        model = derive_mean_model(study.sampler, formula.response.name, "logit", available)
        yield Remedy(add_terms=model.terms, formula_key="propensity")


def _get_robust_keys(planned: PlannedCandidate) -> dict[str, Any]:
    """Return the key for sandwich errors, unless the candidate's errors already are robust."""
    regression = planned.estimator.regression
    return (
        {"se": "hc3"}
        if regression and regression.se == "model" and not regression.formula.random
        else {}
    )


def iterate_selection_remedies(study: Study, planned: PlannedCandidate) -> Iterator[Remedy]:
    """Yield the edits that restore the population from which the candidate's rows are selected."""
    sampler, keys = study.sampler, planned.keys
    if "where" in keys:
        yield Remedy(remove_keys=("where",))
    if any(item.name in sampler.missing for item in planned.estimator.references):
        yield from (Remedy(set_keys={"missing": strategy}) for strategy in ("impute", "weight"))
    if probability := derive_selection_probability(sampler.spec):
        weights = format_expression(Infix((Number(1), probability), ("/",)))
        yield Remedy(set_keys={"weights": weights} | _get_robust_keys(planned))


def has_staggered_adoption(study: Study, planned: PlannedCandidate) -> bool:
    """Return whether the candidate has two-way fixed effects, and units start treatment in turn."""
    sampler, estimand = study.sampler, planned.identification.estimand
    factors = {item.name for item in planned.estimator.references if item.role != "group"}
    has_units = any(group.series and name in factors for name, group in sampler.spec.groups.items())
    if not (
        has_units
        and "time" in factors
        and estimand
        and sampler.variable_types[estimand.exposures[0]].is_binary
    ):
        return False
    name, n = estimand.exposures[0], sampler.structure.n
    column = sampler.sample_batch(RandomStreams(study.seed, n), [name], observed=False).columns[
        name
    ]
    if not isinstance(column, np.ndarray):
        return False
    treated = sampler.structure.to_series(column)[0] == 1
    starts = treated.argmax(axis=-1)[treated.any(axis=-1)]
    return len({*starts.tolist()}) > 1 and bool(treated[treated.any(axis=-1), -1].mean() > 0.9)
