"""Conditions for event times: censoring, delayed entry, competing events and immortal time."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from truedag.estimand.definition import Estimand
from truedag.estimand.scale import Summary
from truedag.estimation.formula.parser import Formula
from truedag.estimators.base import Estimator, IdentificationCheck
from truedag.flags import Finding, FlagKind, Remedy
from truedag.graph.paths import find_directed_path
from truedag.graph.separation import find_open_path
from truedag.graph.separators import iterate_minimal_separators
from truedag.identification.candidate_graph import CandidateGraph
from truedag.identification.reasons import CandidateReason
from truedag.language.syntax import quote_name
from truedag.spec.equations import find_equation_references

_METHOD_KEYS = ("method", "propensity")


def check_censoring(
    graph: CandidateGraph, estimator: Estimator, formula: Formula
) -> Iterator[Finding]:
    """Yield a fault for each way of losing follow-up that the candidate does not allow for.

    Censoring and entry times must be independent of the event time, conditional on the variables
    of `formula`. For a cause-specific hazard, so must the competing event.
    """
    outcome = graph.estimand.outcome
    if (event_time := graph.spec.nodes[outcome].event_time) is None:
        return
    competing = event_time.competing
    if formula.survival is None:
        if event_time.censor or event_time.entry or competing:
            remedies = (Remedy(remove_keys=("family", "link", *_METHOD_KEYS)),)
            reason = CandidateReason.CENSORING_IGNORED
            yield Finding(FlagKind.CENSORING, reason, (outcome,), remedies=remedies)
        return
    is_hazard = graph.estimand.summary is Summary.HAZARD
    mechanisms = {
        mechanism: [*map(graph.unrolled.get_node, find_equation_references(expression))]
        for mechanism, expression in (("censoring", event_time.censor), ("entry", event_time.entry))
        if expression is not None
    }
    if competing and is_hazard:
        mechanisms["competing event"] = [competing]
    elif competing and not estimator.capabilities.competing_risks:
        covariates = graph.get_adjustment_set(formula) - graph.dag.latent
        terms = filter(None, map(graph.estimand_graph.get_term, graph.dag.sort_nodes(covariates)))
        keys = build_cumulative_incidence_keys(graph.estimand, [*terms])
        remedies = (Remedy(set_keys=keys, remove_keys=("family",)),)
        reason = CandidateReason.COMPETING_EVENT
        yield Finding(FlagKind.CENSORING, reason, (competing,), remedies=remedies)
    for mechanism, parents in mechanisms.items():
        yield from _check_independence(graph, estimator, formula, mechanism, parents)


def build_cumulative_incidence_keys(estimand: Estimand, terms: Sequence[str]) -> dict[str, str]:
    """Return the keys of an Aalen-Johansen candidate that weights for the covariates `terms`."""
    exposures = " + ".join(map(quote_name, estimand.exposures))
    keys = {"formula": f"{quote_name(estimand.outcome)} ~ {exposures}", "method": "kaplan_meier"}
    return keys | {"propensity": f"{exposures} ~ {' + '.join(terms)}"} if terms else keys


def _check_independence(
    graph: CandidateGraph,
    estimator: Estimator,
    formula: Formula,
    mechanism: str,
    parents: Sequence[str],
) -> Iterator[Finding]:
    """Yield a fault if a node with these `parents` is associated with the outcome."""
    if not parents:
        return
    dag, known = graph.condition_on(graph.get_adjustment_set(formula))
    node, outcome = f"{mechanism} of {graph.estimand.outcome}", graph.estimand.outcome
    dag = dag.replace(edges=[*dag.edges, *((parent, node) for parent in parents)])
    given = graph.selected.union(known, graph.exposures)
    if path := find_open_path(dag, [node], [outcome], given):
        allowed = dag.observed - dag.find_descendants([*graph.exposures, outcome])
        allowed -= {
            name
            for name in allowed
            if name not in graph.spec.nodes or graph.spec.nodes[name].event_time
        }
        separator = next(iterate_minimal_separators(dag, [outcome], node, allowed, given), given)
        added = dag.sort_nodes(separator - given)
        removed = () if estimator.capabilities.plain_regression else _METHOD_KEYS
        remedies = (Remedy(added, remove_keys=removed),) if added else ()
        nodes, reason = path.non_colliders or (outcome,), CandidateReason.INFORMATIVE_CENSORING
        yield Finding(FlagKind.CENSORING, reason, nodes, path, remedies, {"mechanism": mechanism})


def check_delayed_entry(
    graph: CandidateGraph, formula: Formula, adjusted: frozenset[str]
) -> Iterator[Finding]:
    """Yield a fault if left truncation is ignored, or distorts the covariates that are averaged."""
    outcome = graph.estimand.outcome
    event_time = graph.spec.nodes[outcome].event_time
    if not (event_time and event_time.entry and formula.survival):
        return
    if formula.survival.start is None:
        keys = {"formula": f"{quote_name(outcome)} ~{formula.text.partition('~')[2]}"}
        remedies, reason = (Remedy(set_keys=keys),), CandidateReason.ENTRY_IGNORED
        yield Finding(FlagKind.SELECTION, reason, (outcome,), remedies=remedies)
    causes = adjusted & graph.dag.find_ancestors([outcome], avoid=graph.exposures)
    if causes and graph.estimand.summary is not Summary.HAZARD:
        nodes = graph.dag.sort_nodes(causes)
        yield Finding(FlagKind.SELECTION, CandidateReason.AVERAGED_OVER_ENTRANTS, nodes)


def check_immortal_time(
    graph: CandidateGraph, formula: Formula, check: IdentificationCheck
) -> IdentificationCheck:
    """Add a fault if being exposed, as `formula` records it, requires surviving long enough."""
    spec, outcome = graph.spec, graph.estimand.outcome
    if spec.nodes[outcome].event_time is None:
        return check
    findings = list(check.findings)
    if path := find_directed_path(graph.dag, [outcome], graph.exposures):
        reason = CandidateReason.EXPOSURE_NEEDS_SURVIVAL
        findings = [finding for finding in findings if finding.kind is not FlagKind.CONFOUNDING]
        findings.append(
            Finding(FlagKind.IMMORTAL_TIME, reason, path.nodes[-1:], path, (), {"outcome": outcome})
        )
    for name in dict.fromkeys(reference.name for reference in formula.references):
        if name in spec.nodes and spec.nodes[name].onset == outcome:
            term = f"after({quote_name(name + '_time')})"
            remedies = (Remedy((term,), (name,)),)
            reason = CandidateReason.EVER_EXPOSED
            findings.append(
                Finding(FlagKind.IMMORTAL_TIME, reason, (name,), None, remedies, {"term": term})
            )
    is_immortal = any(finding.kind is FlagKind.IMMORTAL_TIME for finding in findings)
    return replace(check, valid=False, findings=tuple(findings)) if is_immortal else check
