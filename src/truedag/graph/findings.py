"""Classification of adjustment criterion violations into findings with specific reasons."""

from collections.abc import Iterable
from enum import Enum, auto
from typing import Any

from truedag.errors import TruedagError
from truedag.flags import Finding, FlagKind, Remedy
from truedag.graph.adjustment import check_adjustment
from truedag.graph.dag import Dag
from truedag.graph.violations import Violation


class AdjustmentReason(Enum):
    """Why an adjustment set is invalid."""

    BACKDOOR_PATH = auto()
    REVERSE_CAUSATION = auto()
    COLLIDER = auto()
    COLLIDER_DESCENDANT = auto()
    BLOCKED_MEDIATOR = auto()
    OPEN_MEDIATOR = auto()
    OUTCOME_ADJUSTED = auto()
    OUTCOME_DESCENDANT = auto()
    MEDIATOR_DESCENDANT = auto()
    SELECTION_OPENS_PATH = auto()
    SELECTION_ON_OUTCOME = auto()
    SELECTION_ON_MEDIATOR = auto()
    LATENT_MEMBER = auto()
    # Notes on a violation that no adjustment set repairs.
    BLOCKERS_CAUSE_BIAS = auto()
    BLOCKERS_LATENT = auto()
    NO_BLOCKERS = auto()
    INVALID_EITHER_WAY = auto()
    IRREPARABLE_SELECTION = auto()


def check_set(
    dag: Dag, exposures: tuple[str, ...], outcome: str, adjust: Iterable[str], effect: str = "total"
) -> tuple[Finding, ...]:
    """Check the set `adjust`, conditioning on the nodes that `dag` marks as selected.

    Returns
    -------
    tuple of Finding
        Empty exactly if the set is valid and contains no latent node.

    Raises
    ------
    TruedagError
        If `adjust` contains an exposure or an unknown node.
    """
    members = dag.require_nodes(adjust)
    if overlap := [node for node in members if node in exposures]:
        raise TruedagError(
            f"{overlap[0]} is the exposure, so it cannot be adjusted for",
            hint="List only the other covariates.",
        )
    violations = check_adjustment(dag, exposures, outcome, members, effect, dag.selected)
    return check_observed(members, dag) + tuple(
        classify_violation(violation, dag, exposures, outcome, effect) for violation in violations
    )


def check_observed(members: Iterable[str], dag: Dag) -> tuple[Finding, ...]:
    """Return a finding for the latent nodes among `members`, if there are any."""
    latent = tuple(node for node in members if node in dag.latent)
    return (Finding(FlagKind.UNOBSERVED, AdjustmentReason.LATENT_MEMBER, latent),) if latent else ()


def classify_violation(
    violation: Violation, dag: Dag, exposures: Iterable[str], outcome: str, effect: str = "total"
) -> Finding:
    """Determine the specific reason for `violation`, and its remedy.

    The remedy is the violation's repair, which the criterion has confirmed. Without a repair it
    is the removal of the responsible nodes where that cannot do harm, or else there is none and
    a note gives the cause.
    """
    kind, nodes, path, repair = violation.kind, violation.nodes, violation.path, violation.repair
    details: dict[str, Any] = {"exposures": tuple(exposures), "outcome": outcome}
    obstacle: Finding | None = None
    match kind:
        case FlagKind.CONFOUNDING:
            is_reversed = path.reverse_direction().is_causal
            reason = (
                AdjustmentReason.REVERSE_CAUSATION
                if is_reversed
                else AdjustmentReason.BACKDOOR_PATH
            )
            obstacle = _explain_open_path(violation, dag)
        case FlagKind.MEDIATOR if effect == "direct":
            reason, obstacle = AdjustmentReason.OPEN_MEDIATOR, _explain_open_path(violation, dag)
        case FlagKind.MEDIATOR:
            reason = AdjustmentReason.BLOCKED_MEDIATOR
        case FlagKind.COLLIDER:
            adjusted = tuple(node for node in nodes if node in path.colliders)
            reason = AdjustmentReason.COLLIDER if adjusted else AdjustmentReason.COLLIDER_DESCENDANT
            adjusted = adjusted or nodes[:1]
            ancestors = dag.find_ancestors(adjusted)
            details |= {
                "adjusted": adjusted,
                "collider": min(path.colliders, key=lambda node: node not in ancestors),
                "others": tuple(node for node in nodes if node not in adjusted),
                "required": tuple(n for n in nodes if repair and n not in repair.drop_terms),
            }
            if dag.find_ancestors([path.nodes[0], path.nodes[-1]]).intersection(adjusted):
                obstacle = Finding(kind, AdjustmentReason.INVALID_EITHER_WAY, adjusted)
        case FlagKind.SELECTION:
            obstacle = Finding(kind, AdjustmentReason.IRREPARABLE_SELECTION)
            details["selecting"] = nodes
            if path.colliders:
                reason = AdjustmentReason.SELECTION_OPENS_PATH
            elif outcome in dag.find_ancestors(nodes):
                reason = AdjustmentReason.SELECTION_ON_OUTCOME
            else:
                reason = AdjustmentReason.SELECTION_ON_MEDIATOR
        case _ if nodes[0] == outcome:
            reason = AdjustmentReason.OUTCOME_ADJUSTED
        case _:
            details["descendant"] = path.nodes[-1]
            reason = (
                AdjustmentReason.OUTCOME_DESCENDANT
                if outcome in path.nodes
                else AdjustmentReason.MEDIATOR_DESCENDANT
            )
    if obstacle and not repair:
        return Finding(kind, reason, nodes, path, details=details, notes=(obstacle,))
    return Finding(kind, reason, nodes, path, (repair or Remedy(drop_terms=nodes),), details)


def _explain_open_path(violation: Violation, dag: Dag) -> Finding:
    """Return the note that applies if no valid set blocks the violation's path."""
    blockers = violation.path.non_colliders
    if not dag.latent.issuperset(blockers):
        return Finding(violation.kind, AdjustmentReason.BLOCKERS_CAUSE_BIAS)
    reason = AdjustmentReason.BLOCKERS_LATENT if blockers else AdjustmentReason.NO_BLOCKERS
    return Finding(violation.kind, reason, blockers)
