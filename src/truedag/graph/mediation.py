"""Graphical conditions for controlled and natural effects (Pearl, 2001; Avin et al., 2005)."""

from collections.abc import Iterable
from dataclasses import replace
from enum import Enum, auto

from truedag.flags import Finding, FlagKind, Remedy
from truedag.graph.adjustment import check_adjustment
from truedag.graph.dag import Dag
from truedag.graph.findings import classify_violation
from truedag.graph.paths import find_directed_path


class MediationReason(Enum):
    """Why a natural or controlled effect is not identified, beyond the adjustment criterion."""

    INTERMEDIATE_CONFOUNDER = auto()


def find_intermediate_confounders(
    dag: Dag, exposures: Iterable[str], outcome: str, mediators: Iterable[str]
) -> tuple[str, ...]:
    """Find the effects of the exposures that cause both a mediator and, past it, the outcome.

    Such a node is a recanting witness: the natural effects depend on its value under both
    exposure levels at once, so no data identify them.
    """
    sources, names = frozenset(exposures), frozenset(mediators)
    affected = dag.find_descendants(sources, avoid=names) - sources
    causes = dag.find_ancestors(names) & dag.find_ancestors([outcome], avoid=names)
    return dag.sort_nodes(affected & causes)


def check_mediation(
    dag: Dag,
    exposures: Iterable[str],
    outcome: str,
    mediators: Iterable[str],
    given: Iterable[str] = (),
    selected: Iterable[str] = (),
    natural: bool = True,
) -> tuple[Finding, ...]:
    """Check that one set of covariates identifies an effect through, or past, `mediators`.

    A controlled direct effect needs a valid set for the joint effect of the exposures and the
    mediators. A natural effect also needs that set to be valid for the effect of the exposures on
    each mediator, and no intermediate confounder.

    Parameters
    ----------
    dag, exposures, outcome, mediators
        The graph and the question.
    given
        The covariates.
    selected
        The nodes that row selection conditions on.
    natural
        Whether the effect is a natural one.

    Returns
    -------
    tuple of Finding
        At most one of each kind, and none if the effect is identified.
    """
    sources, names = dag.require_nodes(exposures), dag.require_nodes(mediators)
    covariates = frozenset(given).difference(sources, names)
    if natural and (witnesses := find_intermediate_confounders(dag, sources, outcome, names)):
        head = find_directed_path(dag, sources, witnesses[:1], avoid=names)
        tail = find_directed_path(dag, witnesses[:1], [outcome], avoid=names)
        assert head is not None
        assert tail is not None
        kind, reason = FlagKind.NOT_IDENTIFIED, MediationReason.INTERMEDIATE_CONFOUNDER
        return (Finding(kind, reason, witnesses, head + tail, details={"mediators": names}),)
    questions = [((*sources, *names), outcome)]
    questions += [(sources, mediator) for mediator in names if natural]
    findings: dict[FlagKind, Finding] = {}
    for causes, effect in questions:
        for violation in check_adjustment(dag, causes, effect, covariates, "total", selected):
            finding = classify_violation(violation, dag, causes, effect)
            first = findings.setdefault(finding.kind, finding)
            if first.remedies and finding.remedies:
                merged = _merge_remedies(first.remedies[0], finding.remedies[0])
                findings[finding.kind] = replace(first, remedies=(merged,))
    return tuple(findings.values())


def _merge_remedies(first: Remedy, second: Remedy) -> Remedy:
    return Remedy(
        tuple(dict.fromkeys(first.add_terms + second.add_terms)),
        tuple(dict.fromkeys(first.drop_terms + second.drop_terms)),
    )
