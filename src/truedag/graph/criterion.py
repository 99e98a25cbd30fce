"""The adjustment criterion for one effect: the forbidden nodes, and the paths to block.

For the total effect this is the complete criterion of Shpitser, VanderWeele and Robins, in its
constructive form. For the direct effect it is Pearl's single-door criterion, as in dagitty.
"""

from collections.abc import Iterable, Iterator

from truedag.errors import TruedagError, suggest_closest_name
from truedag.graph.dag import Dag, normalize_names
from truedag.graph.paths import find_causal_nodes
from truedag.graph.separation import is_d_separated
from truedag.graph.separators import iterate_minimal_separators, iterate_separators

EFFECTS = ("total", "direct")


class AdjustmentCriterion:
    """A set is valid if it has no `forbidden` node and separates the endpoints in `backdoor_graph`.

    Parameters
    ----------
    dag
        The causal graph.
    exposures, outcome
        The endpoints of the effect.
    effect
        "total" or "direct".
    selected
        The nodes that row selection conditions on. They are never listed as members of a set.

    Attributes
    ----------
    causal_nodes
        The nodes on the effect's paths, without the exposures and with the outcome.
    forbidden, allowed
        The descendants of `causal_nodes`, and the other observed covariates.
    backdoor_graph
        The graph without the first edge of each of the effect's paths.
    """

    def __init__(
        self,
        dag: Dag,
        exposures: Iterable[str],
        outcome: str,
        effect: str = "total",
        selected: Iterable[str] = (),
    ) -> None:
        if effect not in EFFECTS:
            raise TruedagError(
                f"adjustment gives the total or the direct effect, not {effect!r}",
                hint=suggest_closest_name(str(effect), EFFECTS),
            )
        self.dag, self.effect = dag, effect
        self.exposures = frozenset(dag.require_nodes(exposures))
        (self.outcome,) = dag.require_nodes([outcome])
        if outcome in self.exposures:
            raise TruedagError(f"{outcome} cannot be both the exposure and the outcome")
        self.endpoints = self.exposures | {outcome}
        self.selected = frozenset(dag.require_nodes(selected)) - self.exposures
        self.causal_nodes = (
            find_causal_nodes(dag, self.exposures, outcome)
            if effect == "total"
            else frozenset([outcome])
        )
        self.forbidden = dag.find_descendants(self.causal_nodes, avoid=self.exposures) | {outcome}
        self.allowed = dag.observed - self.forbidden - self.exposures
        self.backdoor_graph = dag.drop_edges(
            (x, child)
            for x in self.exposures
            for child in dag.get_children(x)
            if child in self.causal_nodes
        )

    def is_satisfied_by(self, adjust: Iterable[str]) -> bool:
        """Return whether `adjust` is a valid adjustment set."""
        given = self._build_conditioning_set(adjust)
        return not given & self.forbidden and is_d_separated(
            self.backdoor_graph, self.exposures, [self.outcome], given
        )

    def find_allowed_ancestors(self) -> frozenset[str]:
        """Return the allowed ancestors of the endpoints. If this set is invalid, every set is."""
        return (
            self.dag.find_ancestors(self.endpoints | self.selected) & self.allowed
        ) - self.selected

    def find_canonical_set(self) -> frozenset[str] | None:
        """Return the allowed ancestors of the endpoints, or None if no set is valid."""
        members = self.find_allowed_ancestors()
        return members if self.is_satisfied_by(members) else None

    def iterate_valid_sets(
        self, include: Iterable[str] = (), exclude: Iterable[str] = (), minimal: bool = True
    ) -> Iterator[frozenset[str]]:
        """Yield the valid sets that contain all of `include` and none of `exclude`."""
        given = self._build_conditioning_set(include)
        if given & self.forbidden:
            return
        search = iterate_minimal_separators if minimal else iterate_separators
        allowed = self.allowed.difference(normalize_names(exclude))
        for separator in search(self.backdoor_graph, self.exposures, self.outcome, allowed, given):
            yield separator - self.selected

    def _build_conditioning_set(self, adjust: Iterable[str]) -> frozenset[str]:
        return self.selected.union(normalize_names(adjust)) - self.exposures
