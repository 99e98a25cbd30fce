"""Why a set fails the adjustment criterion, and the smallest change that makes it valid."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice

from truedag.flags import FlagKind, Remedy
from truedag.graph.criterion import AdjustmentCriterion
from truedag.graph.paths import Path, find_directed_path
from truedag.graph.separation import OpenPathSearch

_MAX_COMPARED_REPAIRS = 8


@dataclass(frozen=True)
class Violation:
    """One kind of failure of the adjustment criterion.

    Attributes
    ----------
    kind
        The kind of bias.
    nodes
        The conditioned nodes responsible or, for a path that is left open, its non-colliders.
    path
        A path that demonstrates the violation.
    repair
        The observed nodes to add and the nodes to drop so that the set becomes valid. None if no
        set is valid.
    """

    kind: FlagKind
    nodes: tuple[str, ...]
    path: Path
    repair: Remedy | None = field(default=None, compare=False)


def find_violations(criterion: AdjustmentCriterion, adjust: Iterable[str]) -> tuple[Violation, ...]:
    """Return at most one violation of each kind, and none exactly if `adjust` is valid."""
    adjusted = frozenset(adjust) - criterion.exposures - criterion.selected
    if criterion.is_satisfied_by(adjusted):
        return ()
    violations = list(_ViolationFinder(criterion, adjusted).iterate_violations())
    colliders = {node for v in violations if v.kind is FlagKind.COLLIDER for node in v.nodes}
    repair = _find_repair(criterion, adjusted, adjusted - colliders - criterion.forbidden)
    return tuple(replace(violation, repair=repair) for violation in violations)


class _ViolationFinder:
    def __init__(self, criterion: AdjustmentCriterion, adjusted: frozenset[str]) -> None:
        self.criterion, self.dag, self.adjusted = criterion, criterion.dag, adjusted
        self.exposures, self.outcome = criterion.exposures, criterion.outcome
        self.given = adjusted | criterion.selected

    def iterate_violations(self) -> Iterator[Violation]:
        criterion, selected = self.criterion, self.criterion.selected
        search = OpenPathSearch(self.dag.drop_outgoing_edges(self.exposures), self.given, ())
        if path := search.find_path(self.exposures, {self.outcome}):
            yield Violation(FlagKind.CONFOUNDING, path.non_colliders, path)

        mediators = (self.adjusted & criterion.causal_nodes) - {self.outcome}
        collider = self._find_opened_path(
            FlagKind.COLLIDER, self.adjusted - mediators, self.adjusted
        )
        if collider:
            yield collider

        if mediators:
            yield self._trace_forbidden_nodes(FlagKind.MEDIATOR, mediators)
        elif criterion.effect == "direct" and (
            path := find_directed_path(
                criterion.backdoor_graph,
                self.exposures,
                {self.outcome},
                self.given - {self.outcome},
            )
        ):
            yield Violation(FlagKind.MEDIATOR, path.non_colliders, path)

        explained = mediators.union(collider.nodes if collider else ())
        if descendants := (self.adjusted & criterion.forbidden) - explained:
            yield self._trace_forbidden_nodes(FlagKind.DESCENDANT, descendants)

        if selection := self._find_opened_path(FlagKind.SELECTION, selected, self.given):
            yield selection
        elif selected & criterion.forbidden:
            yield self._trace_forbidden_nodes(FlagKind.SELECTION, selected & criterion.forbidden)

    def _find_opened_path(
        self, kind: FlagKind, tested: frozenset[str], conditioned: frozenset[str]
    ) -> Violation | None:
        """Find paths on which `tested` opens one collider, and `conditioned` opens any others."""
        criterion, dag = self.criterion, self.dag
        # A node is not responsible if it opens a collider only through an endpoint, or through a
        # node that belongs to another kind of violation.
        excluded = criterion.endpoints | (self.given - conditioned)
        tested -= excluded
        mediators = (conditioned - tested) & criterion.causal_nodes
        colliders = dag.find_ancestors(tested, avoid=excluded | mediators)
        opened = dag.find_ancestors(conditioned - excluded, avoid=excluded)
        # A forbidden node can also open paths that start out causal.
        graphs = [criterion.backdoor_graph, *([dag] if tested & criterion.forbidden else [])]
        paths = [
            path
            for graph in graphs
            for path in OpenPathSearch(graph, self.given, opened).iterate_collider_paths(
                self.exposures, self.outcome, colliders
            )
        ]
        if not paths:
            return None

        def find_responsible(open_paths: Iterable[Path]) -> tuple[str, ...]:
            nodes = {node for path in open_paths for node in path.colliders}
            return dag.sort_nodes(dag.find_descendants(nodes, avoid=excluded) & tested)

        responsible = dict.fromkeys(find_responsible(paths[:1]) + find_responsible(paths))
        return Violation(kind, tuple(responsible), paths[0])

    def _trace_forbidden_nodes(self, kind: FlagKind, nodes: frozenset[str]) -> Violation:
        """Find the directed path from the exposures through, or to, the first of `nodes`."""
        dag, causal_nodes = self.dag, self.criterion.causal_nodes
        ordered = dag.sort_nodes(nodes)
        first = ordered[0]
        if first in causal_nodes or first == self.outcome:
            tail = find_directed_path(dag, [first], {self.outcome}, avoid=self.exposures)
        else:
            tail = find_directed_path(dag, causal_nodes, {first}, avoid=self.exposures)
        assert tail is not None
        head = find_directed_path(dag, self.exposures, tail.nodes[:1])
        return Violation(kind, ordered, head + tail if head else tail)


def _find_repair(
    criterion: AdjustmentCriterion, adjusted: frozenset[str], harmless: frozenset[str]
) -> Remedy | None:
    # If any set is valid, one is that contains any given members of the canonical set.
    for required in (harmless, harmless & (criterion.find_canonical_set() or frozenset())):
        if sets := list(islice(criterion.iterate_valid_sets(required), _MAX_COMPARED_REPAIRS)):
            best, dag = min(sets, key=lambda members: len(members - adjusted)), criterion.dag
            return Remedy(dag.sort_nodes(best - adjusted), dag.sort_nodes(adjusted - best))
    return None
