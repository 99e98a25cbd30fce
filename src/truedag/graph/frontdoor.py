"""Pearl's front-door criterion, which identifies a confounded effect through its mediators.

The mediators must intercept every causal path and have no open back-door path from the exposure,
and the exposure must block every back-door path from them to the outcome.
"""

from collections.abc import Iterable, Iterator
from enum import Enum, auto

from truedag.flags import Finding, FlagKind, Remedy
from truedag.graph.criterion import AdjustmentCriterion
from truedag.graph.dag import Dag
from truedag.graph.paths import find_directed_path
from truedag.graph.separation import OpenPathSearch, find_open_path


class FrontdoorReason(Enum):
    """Why mediators and covariates do not satisfy the front-door criterion."""

    BYPASSING_PATH = auto()
    BACKDOOR_PATH = auto()
    AFFECTED_COVARIATE = auto()
    SELECTION_AFFECTED = auto()


def iterate_frontdoor_sets(
    dag: Dag, exposure: Iterable[str], outcome: str, selected: Iterable[str] = ()
) -> Iterator[frozenset[str]]:
    """Yield the minimal observed sets that satisfy the criterion without covariates."""
    criterion = AdjustmentCriterion(dag, exposure, outcome, selected=selected)
    exposures, selection = criterion.exposures, criterion.selected
    if not criterion.causal_nodes or selection & dag.find_descendants(exposures):
        return

    def find_maximal_subset(nodes: frozenset[str]) -> frozenset[str] | None:
        """Return the valid subset that contains all other valid subsets, if any is valid."""
        while find_directed_path(dag, exposures, {outcome}, avoid=nodes) is None:
            search = OpenPathSearch.from_conditioning_set(
                dag.drop_outgoing_edges(nodes), exposures | selection
            )
            if not (confounded := nodes & search.find_reachable([outcome])):
                return nodes
            nodes -= confounded
        return None

    def minimize_set(valid: frozenset[str], required: frozenset[str]) -> frozenset[str]:
        """Remove nodes in blocks of halving size, so that a long chain takes few searches."""
        size = len(valid)
        while size > 1:
            size = (size + 1) // 2
            optional = dag.sort_nodes(valid - required)[::-1]
            for start in range(0, len(optional), size):
                smaller = find_maximal_subset(valid.difference(optional[start : start + size]))
                if smaller and required <= smaller:
                    valid = smaller
        return valid

    search = OpenPathSearch.from_conditioning_set(dag.drop_outgoing_edges(exposures), selection)
    excluded = search.find_reachable(exposures) | selection | {outcome}
    stack = [((dag.find_ancestors([outcome]) & dag.observed) - excluded, frozenset[str]())]
    while stack:
        eligible, required = stack.pop()
        if (valid := find_maximal_subset(eligible)) is None or not required <= valid:
            continue
        minimal = minimize_set(valid, required)
        if not any(find_maximal_subset(minimal - {node}) for node in required):
            yield minimal
        # Every other minimal set lacks one of these members: branch on the first that it lacks.
        for node in dag.sort_nodes(minimal - required):
            stack.append((valid - {node}, required))
            required |= {node}


def check_frontdoor(
    dag: Dag,
    exposures: Iterable[str],
    outcome: str,
    mediators: Iterable[str],
    given: Iterable[str] = (),
    selected: Iterable[str] = (),
) -> tuple[Finding, ...]:
    """Check the conditional front-door criterion.

    Parameters
    ----------
    dag, exposures, outcome
        The graph and the total effect to identify.
    mediators
        The front-door set.
    given
        The covariates.
    selected
        The nodes that row selection conditions on.

    Returns
    -------
    tuple of Finding
        Empty exactly if the criterion is satisfied.
    """
    criterion = AdjustmentCriterion(dag, exposures, outcome, selected=selected)
    sources, names = criterion.exposures, dag.require_nodes(mediators)
    covariates = frozenset(dag.require_nodes(given)) - sources - set(names)
    conditioned = covariates | criterion.selected
    details = {"exposures": dag.sort_nodes(sources), "mediators": names}
    findings = []
    if path := find_directed_path(dag, sources, {outcome}, avoid=names):
        findings.append(Finding(FlagKind.MEDIATOR, FrontdoorReason.BYPASSING_PATH, names, path))
    for path in (
        find_open_path(dag.drop_outgoing_edges(sources), sources, names, conditioned),
        find_open_path(dag.drop_outgoing_edges(names), names, [outcome], conditioned | sources),
    ):
        if path:
            kind, reason = FlagKind.CONFOUNDING, FrontdoorReason.BACKDOOR_PATH
            findings.append(Finding(kind, reason, path.non_colliders, path, details=details))
    descendants = dag.find_descendants(sources.union(names))
    for kind, reason, nodes in (
        (FlagKind.DESCENDANT, FrontdoorReason.AFFECTED_COVARIATE, covariates),
        (FlagKind.SELECTION, FrontdoorReason.SELECTION_AFFECTED, criterion.selected),
    ):
        if affected := dag.sort_nodes(nodes & descendants):
            remedies = (Remedy(drop_terms=affected),) if nodes <= covariates else ()
            findings.append(Finding(kind, reason, affected, None, remedies, details))
    return tuple(findings)
