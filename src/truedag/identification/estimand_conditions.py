"""Conditions that depend on the estimand: its population, its scale, and positivity."""

from collections.abc import Collection
from dataclasses import replace

from truedag.estimand.population import PopulationKind
from truedag.estimand.scale import Summary
from truedag.estimation.formula.parser import Formula
from truedag.estimation.regression import Regression
from truedag.estimators.base import IdentificationCheck
from truedag.flags import Finding, FlagKind, Remedy
from truedag.graph.dag import Dag
from truedag.graph.paths import find_directed_path
from truedag.graph.separation import OpenPathSearch, is_d_separated
from truedag.identification.candidate_graph import CandidateGraph
from truedag.identification.determination import find_determined_nodes, get_finite_support
from truedag.identification.reasons import CandidateReason
from truedag.language.syntax import collect_names, quote_name


def check_population(graph: CandidateGraph) -> tuple[Finding, ...]:
    """Return a fault if the exposures affect a variable that defines the population.

    The exposures' own natural values may define it, as in the ATT, and so may functions of them
    and of unaffected nodes.
    """
    population, dag = graph.estimand.population, graph.dag
    if population is None or population.condition is None:
        return ()
    expanded = graph.unrolled.expand_expression(population.condition)
    affected = dag.find_descendants(graph.exposures).difference(graph.exposures)
    if affected.isdisjoint(collect_names(expanded)):
        return ()
    nodes = dag.sort_nodes(affected.intersection(collect_names(population.condition)))
    path = find_directed_path(dag, graph.exposures, nodes)
    return (Finding(FlagKind.NOT_IDENTIFIED, CandidateReason.AFFECTED_POPULATION, nodes, path),)


def check_direct_components(graph: CandidateGraph, adjusted: frozenset[str]) -> tuple[Finding, ...]:
    """Return a fault if `adjusted` contains a noise-free node that carries the direct effect."""
    components = graph.estimand_graph.direct_components.intersection(adjusted)
    if nodes := graph.dag.sort_nodes(components.intersection(graph.unrolled.deterministic_parents)):
        remedies = (Remedy(drop_terms=nodes),)
        return (
            Finding(FlagKind.MEDIATOR, CandidateReason.DIRECT_COMPONENT, nodes, None, remedies),
        )
    return ()


def find_omitted_causes(
    graph: CandidateGraph, formula: Formula, adjusted: frozenset[str]
) -> tuple[str, ...]:
    """For a conditional effect, find the outcome's parents that `formula` leaves out.

    Confounders and mediators are excluded, and so are the nodes that a random effect represents.
    A member of `adjusted` that is only in a propensity confounds no longer, and so is included.
    """
    if not graph.estimand.conditional:
        return ()
    dag, known = graph.condition_on(graph.get_adjustment_set(formula))
    search = OpenPathSearch.from_conditioning_set(dag, adjusted.union(known))
    associated = search.find_reachable(graph.exposures, avoid=[graph.outcome]) - adjusted
    groups = (column.name for term in formula.random for column in term.columns)
    modeled = {
        node
        for group in groups
        if group in graph.spec.groups
        for node in graph.unrolled.find_constant_nodes(group)
    }
    excluded = associated.union(known, modeled, dag.find_descendants(graph.exposures))
    return dag.sort_nodes(_find_outcome_causes(graph, dag) - excluded)


def _find_outcome_causes(graph: CandidateGraph, dag: Dag) -> set[str]:
    """Find the outcome's parents, with a function of an exposure replaced by its inputs."""
    affected = dag.find_descendants(graph.exposures).difference(graph.exposures)
    return {
        cause
        for parent in dag.get_parents(graph.estimand.outcome)
        for cause in (graph.unrolled.find_inputs(parent) if parent in affected else [parent])
        if cause in dag
    }


def find_random_intercepts(graph: CandidateGraph) -> dict[str, str]:
    """For a conditional odds ratio, map each latent group-level cause to its random intercept."""
    estimand, unrolled = graph.estimand, graph.unrolled
    if not (estimand.conditional and estimand.scale == "log_odds"):
        return {}
    return {
        node: f"(1 | {quote_name(unrolled.levels[node])})"
        for node in graph.dag.get_parents(estimand.outcome)
        if node in unrolled.levels and unrolled.terms[node] is None
    }


def check_collapsibility(graph: CandidateGraph, omitted: tuple[str, ...]) -> tuple[Finding, ...]:
    """Return a fault if a conditional odds ratio or hazard ratio omits a cause of the outcome."""
    is_hazard = graph.estimand.summary is Summary.HAZARD
    has_effect = graph.outcome in graph.dag.find_descendants(graph.exposures)
    is_noncollapsible = is_hazard or graph.estimand.scale == "log_odds"
    if not (graph.estimand.conditional and has_effect and is_noncollapsible):
        return ()
    affected = graph.dag.find_descendants(graph.exposures).difference(graph.exposures)
    mediators = graph.dag.sort_nodes(affected & _find_outcome_causes(graph, graph.dag))
    random_terms = find_random_intercepts(graph)
    terms = tuple(dict.fromkeys(random_terms.get(node, node) for node in omitted))
    remedies = (Remedy(terms),) if graph.dag.latent.isdisjoint(terms) else ()
    details = {
        "measure": "hazard ratio" if is_hazard else "odds ratio",
        "alternative": "the risk at a horizon" if is_hazard else "the marginal effect",
    }
    kind, reason = FlagKind.NONCOLLAPSIBLE, CandidateReason.NONCOLLAPSIBLE
    if mediators and graph.estimand.effect == "total":
        reason = CandidateReason.NONCOLLAPSIBLE_MEDIATOR
        return (Finding(kind, reason, mediators, details=details, fault=True),)
    return (Finding(kind, reason, omitted, None, remedies, details, fault=True),) if omitted else ()


def find_determining_nodes(graph: CandidateGraph, adjusted: Collection[str]) -> tuple[str, ...]:
    """Find a minimal subset of `adjusted` that determines an exposure; () if there is none."""
    unrolled, exposures = graph.unrolled, set(graph.estimand_graph.declared_exposures)

    def determines_exposure(nodes: Collection[str]) -> bool:
        return not exposures.isdisjoint(find_determined_nodes(unrolled, nodes))

    required = [*graph.dag.sort_nodes(adjusted)]
    if not determines_exposure(required):
        return ()
    for node in reversed([*required]):
        if determines_exposure([other for other in required if other != node]):
            required.remove(node)
    return tuple(required)


def is_exposure_collinear(graph: CandidateGraph, nodes: tuple[str, ...]) -> bool:
    """Return whether an exposure that `nodes` determine lies in the span of their main effects."""
    unrolled = graph.unrolled
    if any(name in unrolled.linear_forms for name in graph.estimand_graph.declared_exposures):
        return True
    support = get_finite_support(unrolled, nodes[0]) if len(nodes) == 1 else None
    return support is not None and (isinstance(support, tuple) or len(support) == 2)


def check_positivity(
    graph: CandidateGraph, formula: Formula, adjusted: frozenset[str]
) -> tuple[Finding, ...]:
    """Return a finding if the nodes that a regression adjusts for determine an exposure.

    It is a fault if the regression cannot separate the two, and a note if it can by its form alone.
    At a cutoff, that is the design.
    """
    population = graph.estimand.population
    nodes = find_determining_nodes(graph, adjusted)
    if not nodes or (population and population.kind is PopulationKind.CUTOFF):
        return ()
    details = {"exposure": graph.estimand_graph.declared_exposures}
    factors = {reference.name for reference in formula.references if reference.role == "factor"}
    if is_exposure_collinear(graph, nodes) or (len(nodes) == 1 and nodes[0] in factors):
        kind, reason = FlagKind.POSITIVITY, CandidateReason.DETERMINED_EXPOSURE
    else:
        kind, reason = FlagKind.EXTRAPOLATION, CandidateReason.EXTRAPOLATION
    return (Finding(kind, reason, nodes, details=details),)


def preserves_odds_ratio(
    graph: CandidateGraph, regression: Regression, check: IdentificationCheck
) -> bool:
    """Return whether rows are sampled on the outcome so that only a logit intercept shifts."""
    if not regression.is_logistic or all(f.kind is not FlagKind.SELECTION for f in check.findings):
        return False
    given = {graph.outcome, *check.adjustment_set} - graph.selected
    return is_d_separated(graph.dag, graph.selected, graph.exposures, given)


def accept_case_control(
    graph: CandidateGraph, regression: Regression, check: IdentificationCheck
) -> IdentificationCheck:
    """Accept sampling on the outcome if the estimand is the odds ratio that it preserves.

    That is the conditional odds ratio, or the marginal one of a two-by-two table.
    """
    estimand = graph.estimand
    types = [graph.spec.variable_types[name] for name in (*estimand.exposures, estimand.outcome)]
    is_table = len(regression.formula.references) == len(check.findings) == 1 and all(
        type_.is_binary or len(type_.levels) == 2 for type_ in types
    )
    is_preserved = estimand.scale == "log_odds" and (estimand.conditional or is_table)
    if not (is_preserved and preserves_odds_ratio(graph, regression, check)):
        return check
    findings = tuple(f for f in check.findings if f.kind is not FlagKind.SELECTION)
    return replace(check, valid=not findings, findings=findings)
