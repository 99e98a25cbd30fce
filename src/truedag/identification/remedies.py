"""Completion of a finding with what depends on the candidate: notes, and remedies as terms."""

from dataclasses import replace

from truedag.estimation.formula.parser import Formula
from truedag.estimation.regression import Regression
from truedag.estimators.base import IdentificationCheck
from truedag.flags import Finding, FlagKind, Remedy
from truedag.graph.findings import AdjustmentReason
from truedag.identification.candidate_graph import CandidateGraph
from truedag.identification.estimand_conditions import preserves_odds_ratio
from truedag.identification.estimand_graph import format_factor_term
from truedag.identification.reasons import CandidateReason
from truedag.identification.unrolled import format_term
from truedag.language.syntax import collect_names

_MAX_CALENDAR_LEVELS = 60


def complete_finding(
    finding: Finding, graph: CandidateGraph, regression: Regression, check: IdentificationCheck
) -> Finding:
    """Add the candidate's notes and remedies to `finding`, and convert nodes to formula terms."""
    formula, nodes = regression.formula, set(finding.nodes)
    if finding.kind is FlagKind.SELECTION and "selecting" in finding.details:
        finding = _complete_selection(finding, graph, check)
    if finding.kind is FlagKind.CONFOUNDING:
        nodes.update(*map(graph.dag.get_parents, finding.nodes))
    uses_time = any(reference.name == "time" for reference in formula.references)
    if len(check.findings) == 1 and preserves_odds_ratio(graph, regression, check):
        finding = finding.add_note(CandidateReason.ODDS_RATIO_PRESERVED)
    elif uses_time and nodes & graph.unrolled.serial_noise:
        finding = finding.add_note(CandidateReason.TIME_TREND)
    remedies = tuple(
        _convert_remedy(remedy, graph, formula, check.adjustment_set) for remedy in finding.remedies
    )
    proxy_terms = graph.estimand_graph.proxy_terms
    added = finding.remedies[0].add_terms if remedies else ()
    for term in dict.fromkeys(proxy_terms[node] for node in added if node in proxy_terms):
        latent = tuple(node for node in added if proxy_terms.get(node) == term)
        finding = finding.add_note(CandidateReason.PROXY_TERM, latent, term=term)
    return replace(finding, remedies=remedies)


def _complete_selection(
    finding: Finding, graph: CandidateGraph, check: IdentificationCheck
) -> Finding:
    """Add the remedies that keep the rows: removing `where` or a covariate, and imputation."""
    selection, selecting = graph.selection, set(finding.details["selecting"])
    options: list[tuple[Remedy, CandidateReason, tuple[str, ...]]] = []
    if selecting & selection.where_nodes:
        options.append((Remedy(remove_keys=("where",)), CandidateReason.REMOVE_WHERE, ()))
    incomplete = [name for name, node in selection.indicators.items() if node in selecting]
    used = set(map(graph.unrolled.get_node, graph.references))
    faults = graph.check_missing_at_random(used) if incomplete else ()
    if incomplete and (not faults or faults[0].remedies):
        keys = {"missing": "impute", **(faults[0].remedies[0].set_keys if faults else {})}
        auxiliary = faults[0].details["auxiliary"] if faults else ()
        options.append((Remedy(set_keys=keys), CandidateReason.IMPUTATION_VALID, auxiliary))
    for name in check.adjustment_set.intersection(incomplete):
        if not graph.without_missingness().find_violations(check.adjustment_set - {name}):
            options.append(
                (Remedy(drop_terms=(name,)), CandidateReason.INCOMPLETE_COVARIATE, (name,))
            )
    if options:
        notes = (n for n in finding.notes if n.reason is not AdjustmentReason.IRREPARABLE_SELECTION)
        finding = replace(finding, notes=tuple(notes))
    for remedy, reason, nodes in options:
        finding = replace(finding, remedies=(*finding.remedies, remedy)).add_note(reason, nodes)
    if selecting & selection.later_nodes:
        finding = finding.add_note(CandidateReason.FIXED_EFFECTS_DROPOUT)
    return finding


def _convert_remedy(
    remedy: Remedy, graph: CandidateGraph, formula: Formula, adjusted: frozenset[str]
) -> Remedy:
    unrolled = graph.unrolled
    referenced = set(map(unrolled.get_node, formula.references))

    def find_dropped_term(node: str) -> str:
        if node not in referenced and unrolled.levels.get(node) in referenced:
            return format_factor_term(unrolled.levels[node])
        return format_term(unrolled.origins[node]) if node in unrolled.origins else node

    repaired = adjusted.union(remedy.add_terms).difference(remedy.drop_terms)
    added = (find_adjusting_term(graph, node, repaired) for node in remedy.add_terms)
    return replace(
        remedy,
        add_terms=tuple(dict.fromkeys(added)),
        drop_terms=tuple(dict.fromkeys(map(find_dropped_term, remedy.drop_terms))),
    )


def find_adjusting_term(graph: CandidateGraph, node: str, adjusted: frozenset[str]) -> str:
    """Return the term that adjusts for `node`, as a member of the valid set `adjusted`.

    For `time`, it is a calendar factor such as ``C(month)`` if that is valid too: a slope in
    `time` cannot represent a season.
    """
    dag, unrolled = graph.dag, graph.unrolled
    if node == "time" and node not in graph.spec.nodes and adjusted <= set(dag.nodes):
        for name in dag.sort_nodes(dag.observed & find_calendar_nodes(graph)):
            if not graph.find_violations(adjusted - {node} | {name}):
                return format_factor_term(unrolled.origins[name].name)
    return graph.estimand_graph.get_term(node) or node


def find_calendar_nodes(graph: CandidateGraph) -> set[str]:
    """Find the covariates that are functions of `time` alone, and have few values."""
    return {
        name
        for name, type_ in graph.spec.variable_types.items()
        if name in graph.spec.nodes
        and name not in graph.exposures
        and collect_names(graph.unrolled.expand_node(name)) == ("time",)
        and (type_.levels or (type_.is_integer and type_.high - type_.low <= _MAX_CALENDAR_LEVELS))
    }
