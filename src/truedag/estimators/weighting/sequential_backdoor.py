"""Graphical conditions under which inverse probability weights remove confounding."""

from collections.abc import Sequence
from dataclasses import replace

from truedag.estimators.base import CandidateGraphProtocol, IdentificationCheck
from truedag.estimators.reasons import EstimatorReason
from truedag.flags import Finding, FlagKind, Remedy
from truedag.graph.criterion import AdjustmentCriterion
from truedag.graph.dag import Dag
from truedag.graph.paths import Path
from truedag.graph.separation import find_open_path, is_d_separated

type ExposureStep = tuple[str, frozenset[str]]  # an exposure, and the nodes of its propensity


def check_double_robustness(
    graph: CandidateGraphProtocol, propensity_set: frozenset[str], outcome_set: frozenset[str]
) -> IdentificationCheck:
    """Check one exposure's propensity and outcome models.

    Their union must be a valid adjustment set, and one model must be sufficient without the other's
    nodes: with half of the confounders in each, both are misspecified.

    Parameters
    ----------
    graph
        The candidate's graph.
    propensity_set, outcome_set
        The nodes that each model conditions on.
    """
    joint_check = graph.check_adjustment_set(propensity_set | outcome_set)
    if not joint_check.valid:
        return joint_check
    dag, exposures = graph.dag, frozenset(graph.exposures)
    conditioned = graph.selected
    if is_d_separated(
        dag, exposures, outcome_set - propensity_set - conditioned, propensity_set | conditioned
    ) or is_d_separated(
        dag,
        [graph.outcome],
        propensity_set - outcome_set - conditioned,
        outcome_set | exposures | conditioned,
    ):
        return joint_check
    # If the two models' distinct nodes are d-separated, each can adjust for its own.
    shared = (propensity_set & outcome_set) | exposures | conditioned
    is_independent = is_d_separated(dag, propensity_set - shared, outcome_set - shared, shared)
    propensity_check = graph.check_adjustment_set(propensity_set)
    if (
        not is_independent
        and propensity_check.valid is False
        and graph.check_adjustment_set(outcome_set).valid is False
    ):
        outcome_only = dag.sort_nodes(outcome_set - propensity_set)
        finding = replace(
            propensity_check.findings[0],
            reason=EstimatorReason.CONFOUNDERS_SPLIT,
            remedies=(Remedy(add_terms=outcome_only, formula_key="propensity"),),
            details={
                "outcome_only": outcome_only,
                "propensity_only": dag.sort_nodes(propensity_set - outcome_set),
            },
        )
        return IdentificationCheck(False, (finding,), joint_check.adjustment_set)
    return IdentificationCheck(None, adjustment_set=joint_check.adjustment_set)


def check_sequential_backdoor(
    graph: CandidateGraphProtocol, steps: Sequence[ExposureStep], outcome_set: frozenset[str]
) -> IdentificationCheck:
    """Check several exposures by the sequential back-door criterion (Pearl and Robins 1995).

    In the graph where later exposures are intervened on, each propensity must block its exposure's
    back-door paths to the outcome and to every node of the earlier weights.

    Parameters
    ----------
    graph
        The candidate's graph.
    steps
        Each exposure with the nodes of its propensity, in any order.
    outcome_set
        The nodes that the outcome model conditions on.
    """
    dag, outcome = graph.dag, graph.outcome
    if (joint := _find_joint_covariates(steps)) is not None:
        joint_check = check_double_robustness(graph, joint, outcome_set)
        if joint_check.valid:
            return joint_check
    steps = _sort_steps(dag, steps)
    exposures = [exposure for exposure, _ in steps]
    adjustment_set = outcome_set.union(*(given for _, given in steps)).difference(exposures)
    if graph.effect == "direct":
        full_check = graph.check_adjustment_set(adjustment_set)
        if mediator_findings := tuple(
            finding for finding in full_check.findings if finding.kind is FlagKind.MEDIATOR
        ):
            return IdentificationCheck(False, mediator_findings, adjustment_set)
    # Weights cannot undo conditioning on descendants of the exposures.
    affected = dag.find_descendants(exposures) & (outcome_set | graph.selected)
    if affected:
        outcome_check = graph.check_adjustment_set(outcome_set)
        faults = tuple(
            finding for finding in outcome_check.findings if affected.intersection(finding.nodes)
        )
        return IdentificationCheck(False if faults else None, faults, adjustment_set)

    findings: list[Finding] = []
    is_decided = graph.effect == "total"
    history = outcome_set
    for k, (exposure, propensity_set) in enumerate(steps):
        given = propensity_set | graph.selected
        intervened_dag = _remove_incoming_edges(dag, exposures[k + 1 :])
        backdoor_dag = intervened_dag.drop_outgoing_edges([exposure])
        if descendants := dag.sort_nodes(propensity_set & dag.find_descendants([exposure])):
            conditioned = (given | history).difference(exposures[k:])
            if not AdjustmentCriterion(intervened_dag, [exposure], outcome).is_satisfied_by(
                conditioned
            ):
                reason = EstimatorReason.PROPENSITY_USES_DESCENDANT
                findings.append(
                    Finding(
                        FlagKind.DESCENDANT, reason, descendants, details={"exposure": exposure}
                    )
                )
            is_decided = False
        elif not is_d_separated(backdoor_dag, [exposure], (history | {outcome}) - given, given):
            is_decided = False
            # The outcome model may compensate for a propensity that omits the history.
            path = find_open_path(backdoor_dag, [exposure], [outcome], given | history)
            if path and not is_d_separated(backdoor_dag, [exposure], [outcome], given):
                findings.append(_report_open_path(dag, path))
            else:
                findings += _check_exposure_history(
                    backdoor_dag, exposures[: k + 1], given, outcome_set, graph
                )
        history |= propensity_set | {exposure}
    return IdentificationCheck(
        False if findings else is_decided or None, tuple(findings), adjustment_set
    )


def _find_joint_covariates(steps: Sequence[ExposureStep]) -> frozenset[str] | None:
    """Return the covariates, if the propensities factorize one joint propensity in any order."""
    (first, covariates), *rest = sorted(steps, key=lambda step: len(step[1]))
    before = covariates | {first}
    for exposure, given in rest:
        if given != before or exposure in before:
            return None
        before |= {exposure}
    return covariates


def _sort_steps(dag: Dag, steps: Sequence[ExposureStep]) -> list[ExposureStep]:
    """Sort topologically, breaking ties so that a propensity follows the exposures that it uses."""
    pending, ordered = dict(steps), []
    while pending:
        ready = [x for x in dag.sort_nodes(pending) if dag.find_ancestors([x]) & {*pending} <= {x}]
        exposure = min(ready, key=lambda x: len(pending[x].intersection(pending)))
        ordered.append((exposure, pending.pop(exposure)))
    return ordered


def _check_exposure_history(
    backdoor_dag: Dag,
    exposures: Sequence[str],
    given: frozenset[str],
    outcome_set: frozenset[str],
    graph: CandidateGraphProtocol,
) -> list[Finding]:
    """Require a confounded exposure's propensity to include the exposures that cause it."""
    *earlier, exposure = exposures
    omitted = tuple(
        x for x in earlier if x in backdoor_dag.get_parents(exposure) and x not in given
    )
    conditioned = outcome_set.union(earlier, graph.selected)
    if not omitted or is_d_separated(backdoor_dag, [exposure], [graph.outcome], conditioned):
        return []
    reason = EstimatorReason.PROPENSITY_LACKS_HISTORY
    return [Finding(FlagKind.CONFOUNDING, reason, omitted, details={"exposure": exposure})]


def _remove_incoming_edges(dag: Dag, nodes: Sequence[str]) -> Dag:
    return dag.replace(
        edges=[edge for edge in dag.edges if edge[1] not in nodes],
        bidirected=[pair for pair in dag.bidirected if set(nodes).isdisjoint(pair)],
    )


def _report_open_path(dag: Dag, path: Path) -> Finding:
    kind, reason = FlagKind.CONFOUNDING, EstimatorReason.WEIGHTS_LEAVE_LATENT_PATH
    if path.colliders:
        kind, reason = FlagKind.COLLIDER, EstimatorReason.WEIGHTS_OPEN_COLLIDER
    if blocker := next((node for node in path.non_colliders if node not in dag.latent), None):
        reason = EstimatorReason.WEIGHTS_LEAVE_BLOCKABLE_PATH
    details = {"exposure": path.nodes[0], "blocker": blocker}
    return Finding(kind, reason, path.colliders or path.non_colliders, path, details=details)
