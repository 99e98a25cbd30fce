"""Adjustment sets of a model, checked exactly as the regression that uses them would be."""

from collections.abc import Iterable
from typing import Any

from truedag.errors import TruedagError
from truedag.flags import Finding
from truedag.graph.findings import check_observed
from truedag.identification.check import check_identification
from truedag.identification.estimand_graph import EstimandGraph
from truedag.identification.reasons import CandidateReason
from truedag.language.syntax import quote_name
from truedag.spec.candidates import bind_candidate, parse_candidate
from truedag.spec.schema import CandidateTable


def check_terms(graph: EstimandGraph, members: tuple[str, ...]) -> tuple[Finding, ...]:
    """Return the faults of the regression that adjusts for `members`.

    Parameters
    ----------
    graph
        The graph of the question.
    members
        Node names, or terms such as ``lag(y)`` and ``C(school)``.

    Raises
    ------
    TruedagError
        If a member is unknown, the exposure or the outcome.
    """
    spec, estimand = graph.spec, graph.estimand
    endpoints = (estimand.outcome, *(() if estimand.horizon else estimand.exposures))
    if overlap := [name for name in members if name in endpoints]:
        message = f"{overlap[0]} is the exposure or the outcome, so it cannot be adjusted for"
        raise TruedagError(message, hint="List only the other covariates.")
    graph.dag.require_nodes(name for name in members if "(" not in name)
    terms = [
        name if "(" in name and name not in spec.variable_types else quote_name(name)
        for name in members
    ]
    formula = build_formula(graph, terms, use_measurements=False)
    return check_observed(members, spec.dag) + find_faults(graph, {"formula": formula})


def find_faults(graph: EstimandGraph, keys: dict[str, Any]) -> tuple[Finding, ...]:
    """Return the graph's faults for the candidate that has these `keys`.

    The treatment of a competing event is left out: it depends on the method, not on the set.
    """
    candidate = parse_candidate("", CandidateTable(**keys))
    estimator = bind_candidate(candidate, graph.unrolled.variable_types, graph.spec.columns)
    result = check_identification(graph, estimator)
    return tuple(
        finding
        for finding in result.findings
        if finding.is_fault and finding.reason is not CandidateReason.COMPETING_EVENT
    )


def build_formula(
    graph: EstimandGraph, terms: Iterable[str], *, use_measurements: bool = True
) -> str:
    """Return the formula of the outcome on the exposures, the mediators and `terms`.

    With `use_measurements`, a latent exposure or outcome is replaced by an observed measurement.
    """
    estimand = graph.estimand
    exposures, outcome = (
        [build_term(graph, name, lag, use_measurements) for name in names]
        for names, lag in ((estimand.exposures, estimand.horizon), ([estimand.outcome], 0))
    )
    if estimand.mediators:
        mediators = [*map(quote_name, estimand.mediators)]
        exposures = [f"{exposure} * {mediator}" for exposure in exposures for mediator in mediators]
    return f"{outcome[0]} ~ {' + '.join(dict.fromkeys([*exposures, *terms]))}"


def build_term(graph: EstimandGraph, name: str, lag: int = 0, use_measurements: bool = True) -> str:
    """Return the term of an exposure or the outcome, or of its measurement if it is latent."""
    spec, estimand = graph.spec, graph.estimand
    if spec.nodes[name].onset:
        return f"after({quote_name(name + '_time')})"
    if spec.nodes[name].latent and use_measurements:
        proxies = [other for other in spec.observed if spec.nodes[other].measures == name]
        if name != estimand.outcome:
            proxies += [other for other in estimand.transforms if other in spec.observed]
        name = next(iter(proxies), name)
    return f"lag({quote_name(name)}, {lag})" if lag else quote_name(name)
