"""The independencies that a spec implies among a table's columns, and how each can be tested."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import combinations, islice

from truedag.empirical.column_binding import BoundData
from truedag.errors import format_list
from truedag.estimand.definition import Estimand
from truedag.estimation.formula.references import VariableReference
from truedag.graph.separation import is_d_separated
from truedag.graph.separators import iterate_minimal_separators
from truedag.identification.candidate_graph import CandidateGraph
from truedag.identification.estimand_graph import build_estimand_graph
from truedag.spec.algebra import to_affine_form
from truedag.spec.equations import find_draws, find_equation_references
from truedag.spec.groups import list_enclosing_groups

_MAX_SETS_PER_PAIR = 4
_MAX_PAIRS_WITH_ALTERNATIVES = 100  # above which each pair gets one set


@dataclass(frozen=True)
class Implication:
    """The independence of `x` and `y` in the unrolled graph.

    Attributes
    ----------
    given
        The conditioning nodes.
    within
        A group that is also conditioned on.
    cluster
        The group within which rows are dependent.
    serial
        Whether consecutive rows are dependent.
    untestable_reason
        Why no test is valid; empty if one is.
    """

    x: str
    y: str
    given: tuple[str, ...] = ()
    within: str | None = None
    cluster: str | None = None
    serial: bool = False
    untestable_reason: str = ""

    @property
    def conditioning_set(self) -> tuple[str, ...]:
        """The conditioning nodes, followed by the group."""
        return (*self.given, self.within) if self.within else self.given


class ImplicationFinder:
    """Iterates over the independencies that a spec implies among the observed columns."""

    def __init__(self, bound: BoundData) -> None:
        self.spec = spec = bound.spec
        batch = bound.batch
        self.depth = (
            1 + max((lag for _, _, lag in spec.lagged_edges), default=1) if spec.is_temporal else 0
        )
        deepest = [VariableReference("", self.depth)]
        self._estimand_graph = build_estimand_graph(
            spec, bound.variable_types, Estimand({}, ""), deepest
        )
        self.unrolled = unrolled = self._estimand_graph.unrolled
        graph = CandidateGraph(self._estimand_graph)
        self.dag, self.selected = graph.dag, graph.selected
        means = {
            reference
            for node in spec.nodes.values()
            for reference in node.references
            if reference.group
        }
        # The mean of the observed rows differs from the group mean.
        means = {
            reference
            for reference in means
            if not (reference.name in batch.incomplete_columns or spec.select)
        }
        self.observed_nodes = frozenset(
            name
            for name, reference in unrolled.origins.items()
            if reference.name in batch.columns
            and reference.lag <= self.depth
            and (not reference.group or reference in means)
        ).difference(self.selected)
        self.nodes = sorted(self.observed_nodes.intersection(spec.nodes))
        past = [name for name, reference in unrolled.origins.items() if reference.lag]
        self._serial = self.dag.find_descendants([*past, *unrolled.serial_noise])
        self._dependent = self._serial | self.dag.find_descendants(unrolled.levels)

    def __iter__(self) -> Iterator[Implication]:
        count = _MAX_SETS_PER_PAIR if len(self.nodes) ** 2 < 2 * _MAX_PAIRS_WITH_ALTERNATIVES else 1
        # Sets without lags are preferred, as they are the ones that a drawing shows.
        present = frozenset(
            name for name in self.observed_nodes if not self.unrolled.origins[name].lag
        )
        for x, y in combinations(self.nodes, 2):
            sets = [*islice(self._find_separators(x, y, present), count)]
            if not sets and present != self.observed_nodes:
                sets = [*islice(self._find_separators(x, y, self.observed_nodes), 1)]
            implications = [self._add_dependence(Implication(x, y, given)) for given in sets]
            yield from map(
                self._check_testable,
                dict.fromkeys(implications) or self._find_within_groups(x, y, present),
            )

    def _find_separators(
        self, x: str, y: str, allowed: frozenset[str], conditioned: Iterable[str] = ()
    ) -> Iterator[tuple[str, ...]]:
        fixed = self.selected.union(conditioned)
        if y not in self.dag.get_children(x) and y not in self.dag.get_parents(x):
            for given in iterate_minimal_separators(self.dag, [x], y, allowed, fixed):
                yield tuple(sorted(given - fixed))

    def get_conditioned_nodes(self, implication: Implication) -> set[str]:
        """Return the nodes that `implication` conditions on, other than selection nodes."""
        constant = (
            self.unrolled.find_constant_nodes(implication.within) if implication.within else ()
        )
        return {*implication.given, *constant}

    def _holds_in_complete_rows(self, implication: Implication) -> bool:
        names = (implication.x, implication.y, *implication.given)
        references = [self.unrolled.origins[name] for name in names]
        graph = CandidateGraph(self._estimand_graph, references)
        conditioned = (self.get_conditioned_nodes(implication) | graph.selected) - {
            implication.x,
            implication.y,
        }
        return is_d_separated(graph.dag, [implication.x], [implication.y], conditioned)

    def _is_distorted(self, name: str, *, is_given: bool) -> bool:
        """Return whether censoring can break an independence that the true time satisfies."""
        node = self.spec.nodes.get(self.unrolled.origins[name].name)
        if not (node and (times := node.event_time)):
            return bool(node and node.onset)
        has_causes = times.competing or any(map(find_equation_references, times.times))
        return bool(has_causes or (is_given and times.times))

    def _check_testable(self, implication: Implication) -> Implication:
        for name in (implication.x, implication.y, *implication.given):
            if self._is_distorted(name, is_given=name in implication.given):
                return replace(implication, untestable_reason=f"{name} is censored")
        for name in (implication.x, implication.y):
            if {*self.unrolled.deterministic_parents.get(name, [""])} <= {*implication.given}:
                return replace(
                    implication, untestable_reason=f"{name} is determined by the conditioning set"
                )
        incomplete = self.spec.select or any(node.missing for node in self.spec.nodes.values())
        if incomplete and not self._holds_in_complete_rows(implication):
            return replace(
                implication, untestable_reason="it need not hold among the complete rows"
            )
        return implication

    def _find_within_groups(self, x: str, y: str, allowed: frozenset[str]) -> Iterator[Implication]:
        """Yield an implication within a group, which conditions on its latent nodes too."""
        for group in self.spec.groups:
            constant = self.unrolled.find_constant_nodes(group)
            if x in constant or y in constant:
                continue
            for given in islice(self._find_separators(x, y, allowed, constant), 1):
                reason = ""
                if self._serial.intersection((x, y, *given)):
                    reason = "the mean of a series depends on its future values"
                elif given and not any(self._is_additive(one, given, constant) for one in (x, y)):
                    reason = f"the effect of {group} is not known to be additive"
                elif self._find_ancestor_groups([x, y, *given]) - {
                    *list_enclosing_groups(group, self.spec.groups)
                }:
                    continue
                yield Implication(x, y, given, within=group, untestable_reason=reason)
                return

    def _is_additive(self, name: str, given: tuple[str, ...], constant: set[str]) -> bool:
        """Return whether the node is additive in its group-level parents."""
        parents = {*self.dag.get_parents(name)}
        if not parents <= {*given, *constant} or self.dag.find_descendants([name]) & {*given}:
            return False
        equation = self.spec.nodes[name].equation
        form = to_affine_form(
            equation, lambda reference: self.unrolled.get_node(reference) in constant
        )
        return form is not None

    def _find_ancestor_groups(self, names: Iterable[str]) -> set[str]:
        levels = self.unrolled.levels
        return {levels[name] for name in self.dag.find_ancestors(names) if name in levels}

    def _add_dependence(self, implication: Implication) -> Implication:
        """Set `cluster` and `serial`, unless one variable is independent across rows."""
        pair, groups = (implication.x, implication.y), self.spec.groups
        linked = self._dependent.intersection((*implication.given, *self.selected))
        if any(
            name not in self._dependent and not self.dag.find_descendants([name]) & linked
            for name in pair
        ):
            return implication
        names = (*pair, *implication.given, *self.selected)
        serial, levels = not self._serial.isdisjoint(names), self._find_ancestor_groups(names)
        if serial:
            implication = self._condition_on_lags(implication)
        if serial and levels:
            levels.add(next((name for name, group in groups.items() if group.series), ""))
        outermost = sorted(name for name in levels if not (name and levels & {*groups[name].outer}))
        if len(outermost) > 1:
            shared = format_list(name or "time" for name in outermost)
            return replace(
                implication, untestable_reason=f"the rows are dependent in two ways: {shared}"
            )
        return replace(implication, cluster=next(iter(outermost), None), serial=serial)

    def _condition_on_lags(self, implication: Implication) -> Implication:
        """Add lags to the conditioning set, to make the residuals nearly uncorrelated in time."""
        x, y = implication.x, implication.y
        present = [name for name in implication.given if name in self.nodes]
        for names in ([x, y, *present], [x, y], [x], [y]):
            for depth in range(self.depth, 0, -1):
                past = (
                    self.unrolled.get_node(VariableReference(n, k))
                    for n in names
                    for k in range(1, depth + 1)
                )
                given = tuple(dict.fromkeys([*implication.given, *past]))
                extended = replace(implication, given=tuple(n for n in given if n not in (x, y)))
                if self._holds_in_complete_rows(extended):
                    return extended
        sources = {self.unrolled.origins.get(name) for name in self.dag.find_ancestors([x, y])}
        nodes = [
            self.spec.nodes[reference.name]
            for reference in sources
            if reference and reference.name in self.spec.nodes
        ]
        if any(
            draw.function == "random_walk" for node in nodes for draw in find_draws(node.equation)
        ):
            return replace(
                implication, untestable_reason="independent random walks are spuriously correlated"
            )
        return implication
