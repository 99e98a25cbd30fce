"""The role of each node in one causal question."""

from collections.abc import Iterable

from truedag.graph.criterion import AdjustmentCriterion
from truedag.graph.dag import Dag
from truedag.graph.separation import OpenPathSearch


def classify_roles(dag: Dag, exposures: Iterable[str], outcome: str) -> dict[str, str]:
    """Return each node's role: the first that applies in order of precedence, or "unrelated".

    Roles are descriptive. A node can be a confounder on one path and a collider on another, so only
    the adjustment criterion determines whether a set is valid.
    """
    criterion = AdjustmentCriterion(dag, exposures, outcome)
    sources, endpoints = criterion.exposures, criterion.endpoints
    backdoor_graph = dag.drop_outgoing_edges(sources)
    exposure_ancestors = dag.find_ancestors(sources, avoid=[outcome])
    outcome_ancestors = dag.find_ancestors([outcome], avoid=sources)
    exposure_associates = OpenPathSearch.from_conditioning_set(backdoor_graph, ()).find_reachable(
        sources, avoid=[outcome]
    )
    outcome_associates = OpenPathSearch.from_conditioning_set(backdoor_graph, ()).find_reachable(
        [outcome], avoid=sources
    )
    exposure_descendants = dag.find_descendants(sources)

    def is_collider(node: str) -> bool:
        """Whether conditioning on this node alone opens a path that collides at it."""
        if len(dag.get_parents(node)) + len(dag.get_spouses(node)) < 2:
            return False
        return any(OpenPathSearch(dag, (), {node}).iterate_collider_paths(sources, outcome, {node}))

    confounders = (exposure_ancestors & outcome_associates) | (
        outcome_ancestors & exposure_associates
    )
    possible_colliders = (exposure_associates | exposure_descendants) & outcome_associates
    colliders = set(
        filter(is_collider, possible_colliders - endpoints - confounders - criterion.causal_nodes)
    )
    members_by_role = {
        "exposure": sources,
        "outcome": {outcome},
        "mediator": criterion.causal_nodes,
        "confounder": confounders,
        "collider": colliders,
        "descendant of the outcome": dag.find_descendants([outcome]),
        "descendant of a mediator": criterion.forbidden,
        "descendant of a collider": dag.find_descendants(colliders, avoid=endpoints),
        "descendant of the exposure": exposure_descendants,
        "proxy of a confounder": dag.find_descendants(confounders - endpoints, avoid=endpoints),
        "instrument": exposure_associates - outcome_associates,
        "precision": outcome_associates - exposure_associates,
    }
    return {
        node: next(
            (role for role, members in members_by_role.items() if node in members), "unrelated"
        )
        for node in dag.nodes
    }
