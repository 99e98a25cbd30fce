"""Instrumental variables: nodes associated with the outcome only through the exposure."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from itertools import islice

from truedag.errors import format_list
from truedag.flags import Finding, FlagKind, Remedy
from truedag.graph.criterion import AdjustmentCriterion
from truedag.graph.dag import Dag
from truedag.graph.paths import Path
from truedag.graph.separation import OpenPathSearch, find_open_path, is_d_separated
from truedag.graph.separators import iterate_minimal_separators

_MAX_CONDITIONING_SETS = 20


class InstrumentReason(Enum):
    """Why instruments and covariates do not identify the total effect."""

    SELECTION_AFFECTED = auto()
    MEDIATOR_COVARIATE = auto()
    AFFECTED_COVARIATE = auto()
    AFFECTED_INSTRUMENT = auto()
    OPEN_PATH = auto()
    IRRELEVANT = auto()


@dataclass(frozen=True)
class Instrument:
    """A `node` that is an instrument conditional on the set `given`."""

    node: str
    given: frozenset[str] = frozenset()

    def __str__(self) -> str:
        return f"{self.node} given {format_list(sorted(self.given))}" if self.given else self.node


def iterate_instruments(
    dag: Dag, exposure: Iterable[str], outcome: str, selected: Iterable[str] = ()
) -> Iterator[Instrument]:
    """Yield each observed instrument for the total effect, once for each minimal conditioning set.

    The first set is the separator nearest to the outcome. If it separates the node from the
    exposure, so does every other set of their ancestors. At most 20 sets are tried for a node.
    """
    criterion = AdjustmentCriterion(dag, exposure, outcome, selected=selected)
    graph, selection = criterion.backdoor_graph, criterion.selected
    if selection & criterion.forbidden:
        return
    eligible = criterion.allowed - dag.find_descendants(criterion.endpoints)
    for node in dag.sort_nodes(eligible - selection):
        separators = iterate_minimal_separators(graph, [outcome], node, eligible, selection)
        for index, given in enumerate(islice(separators, _MAX_CONDITIONING_SETS)):
            if not is_d_separated(graph, [node], criterion.exposures, given):
                yield Instrument(node, given - selection)
            elif not index:
                break


def check_instruments(
    dag: Dag,
    exposures: Iterable[str],
    outcome: str,
    instruments: Iterable[str],
    given: Iterable[str] = (),
    selected: Iterable[str] = (),
) -> tuple[Finding, ...]:
    """Check the relevance, exclusion and independence of `instruments`.

    Parameters
    ----------
    dag, exposures, outcome
        The graph and the total effect to identify.
    instruments
        The nodes used as instruments.
    given
        The covariates.
    selected
        The nodes that row selection conditions on.

    Returns
    -------
    tuple of Finding
        Empty exactly if the instruments are valid.
    """
    criterion = AdjustmentCriterion(dag, exposures, outcome, selected=selected)
    names = dag.require_nodes(instruments)
    covariates = frozenset(dag.require_nodes(given)) - criterion.exposures - set(names)
    conditioned, causal_nodes = covariates | criterion.selected, criterion.causal_nodes
    details = {"exposures": dag.sort_nodes(criterion.exposures)}
    findings = []
    for kind, reason, nodes in (
        (FlagKind.SELECTION, InstrumentReason.SELECTION_AFFECTED, criterion.selected),
        (FlagKind.MEDIATOR, InstrumentReason.MEDIATOR_COVARIATE, covariates & causal_nodes),
        (FlagKind.DESCENDANT, InstrumentReason.AFFECTED_COVARIATE, covariates - causal_nodes),
        (FlagKind.EXCLUSION, InstrumentReason.AFFECTED_INSTRUMENT, frozenset(names)),
    ):
        if affected := dag.sort_nodes(nodes & criterion.forbidden):
            remedies = (Remedy(drop_terms=affected),) if nodes <= covariates else ()
            findings.append(Finding(kind, reason, affected, None, remedies, details))
    if path := find_open_path(criterion.backdoor_graph, names, [outcome], conditioned):
        findings.append(_classify_open_path(criterion, path, covariates))
    associated = OpenPathSearch.from_conditioning_set(dag, conditioned).find_reachable(names)
    if unrelated := dag.sort_nodes(criterion.exposures - associated):
        kind, reason = FlagKind.WEAK_INSTRUMENT, InstrumentReason.IRRELEVANT
        findings.append(Finding(kind, reason, names, details={"exposures": unrelated}))
    return tuple(findings)


def _classify_open_path(
    criterion: AdjustmentCriterion, path: Path, covariates: frozenset[str]
) -> Finding:
    """Classify an open path from an instrument to the outcome that bypasses the effect."""
    dag, graph, instrument = criterion.dag, criterion.backdoor_graph, path.nodes[0]
    selecting: tuple[str, ...] = ()
    if not path.colliders:
        kind = FlagKind.EXCLUSION if path.is_causal else FlagKind.CONFOUNDING
    elif dag.find_ancestors(covariates).issuperset(path.colliders):
        kind = FlagKind.COLLIDER
    else:
        kind = FlagKind.SELECTION
        selecting = dag.sort_nodes(criterion.selected & dag.find_descendants(path.colliders))
    conditioned = covariates | criterion.selected
    separator = next(
        iterate_minimal_separators(
            graph, [criterion.outcome], instrument, criterion.allowed, conditioned
        ),
        None,
    )
    remedies: tuple[Remedy, ...] = ()
    if separator and not is_d_separated(graph, [instrument], criterion.exposures, separator):
        remedies = (Remedy(dag.sort_nodes(separator - conditioned)),)
    details = {"selecting": selecting}
    return Finding(kind, InstrumentReason.OPEN_PATH, path.nodes[:-1], path, remedies, details)
