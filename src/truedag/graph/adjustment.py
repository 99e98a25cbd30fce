"""Covariate adjustment: checking a set, and finding the minimal, canonical and optimal sets.

The functions share their parameters with `AdjustmentCriterion`. In a result, the empty set means
that no adjustment is needed, and None that no adjustment suffices.
"""

from collections.abc import Iterable, Iterator

from truedag.graph.criterion import AdjustmentCriterion
from truedag.graph.dag import Dag, normalize_names
from truedag.graph.separation import OpenPathSearch
from truedag.graph.violations import Violation, find_violations


def check_adjustment(
    dag: Dag,
    exposures: Iterable[str],
    outcome: str,
    adjust: Iterable[str],
    effect: str = "total",
    selected: Iterable[str] = (),
) -> tuple[Violation, ...]:
    """Return the violations of the set `adjust`, which may contain latent nodes; none if valid."""
    return find_violations(
        AdjustmentCriterion(dag, exposures, outcome, effect, selected), dag.require_nodes(adjust)
    )


def iterate_minimal_sets(
    dag: Dag,
    exposures: Iterable[str],
    outcome: str,
    effect: str = "total",
    include: Iterable[str] = (),
    exclude: Iterable[str] = (),
    selected: Iterable[str] = (),
) -> Iterator[frozenset[str]]:
    """Yield the minimal valid sets that contain all of `include` and none of `exclude`."""
    criterion = AdjustmentCriterion(dag, exposures, outcome, effect, selected)
    return criterion.iterate_valid_sets(dag.require_nodes(include), dag.require_nodes(exclude))


def find_canonical_set(
    dag: Dag,
    exposures: Iterable[str],
    outcome: str,
    effect: str = "total",
    selected: Iterable[str] = (),
) -> frozenset[str] | None:
    """Return all usable observed ancestors of the exposures and the outcome, if they are valid."""
    return AdjustmentCriterion(dag, exposures, outcome, effect, selected).find_canonical_set()


def find_optimal_set(
    dag: Dag,
    exposures: Iterable[str],
    outcome: str,
    effect: str = "total",
    selected: Iterable[str] = (),
) -> frozenset[str] | None:
    """Return the valid set that predicts the outcome best and the exposures least.

    Without latent nodes, it is the parents of the outcome and the mediators (Henckel, Perković and
    Maathuis), which has the lowest asymptotic variance. Otherwise it is Runge's O-set, which adds
    the nodes that share latent causes with those, and is optimal whenever the graph alone decides.
    """
    criterion = AdjustmentCriterion(dag, exposures, outcome, effect, selected)
    canonical = criterion.find_canonical_set()
    if canonical is None:
        return None
    given = canonical | criterion.selected
    hidden = (dag.latent | criterion.forbidden) - criterion.endpoints - given
    visible = frozenset(dag.nodes) - hidden
    exposure_associates = (
        OpenPathSearch.from_conditioning_set(criterion.backdoor_graph, given).find_reachable(
            criterion.exposures
        )
        - given
    )
    excluded = exposure_associates | dag.find_descendants([outcome])

    members: set[str] = set()
    district, frontier = {outcome}, {outcome}
    while frontier:
        ancestors = dag.find_ancestors(frontier, avoid=visible)
        members |= {parent for node in ancestors for parent in dag.get_parents(node)}
        hidden_causes = (ancestors & hidden).union(*map(dag.get_spouses, ancestors))
        descendants = dag.find_descendants(hidden_causes & hidden, avoid=visible)
        frontier = (
            set(hidden_causes.union(*map(dag.get_children, descendants)))
            - hidden
            - excluded
            - district
        )
        district |= frontier
    optimal = ((members | district) & criterion.allowed) - criterion.selected
    # If the outcome causes the exposure, the outcome's parents do not form a valid set.
    return frozenset(optimal) if criterion.is_satisfied_by(optimal) else canonical


def find_bias_amplifiers(
    dag: Dag, exposures: Iterable[str], outcome: str, adjust: Iterable[str]
) -> tuple[str, ...]:
    """Find the adjusted nodes that are associated with the outcome only through the exposures.

    Like instruments, they remove variation from the exposure and none of its confounding, so they
    widen the interval and increase any bias.
    """
    sources = frozenset(normalize_names(exposures))
    adjusted = frozenset(normalize_names(adjust)) - sources
    search = OpenPathSearch.from_conditioning_set(dag.drop_outgoing_edges(sources), adjusted)
    return dag.sort_nodes(
        adjusted
        & search.find_reachable(sources, avoid=[outcome])
        - search.find_reachable([outcome], avoid=sources)
    )
