"""The conditions that a candidate's rows satisfy, as nodes of its graph."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from truedag.estimation.formula.references import VariableReference, find_references
from truedag.flags import Finding, FlagKind, Remedy
from truedag.graph.dag import Dag
from truedag.graph.separation import find_open_path
from truedag.graph.separators import iterate_minimal_separators
from truedag.identification.estimand_graph import EstimandGraph
from truedag.identification.reasons import CandidateReason
from truedag.identification.unrolled import shift_reference
from truedag.language.syntax import Expr, Infix, Name, format_expression
from truedag.spec.equations import find_draws, find_equation_references, is_constant
from truedag.spec.variable_types import evaluate_at_both_levels


class RowSelection:
    """The effect of `select`, `where` and missing values on a graph.

    Attributes
    ----------
    parents
        The parents of each added node, which represents one condition.
    fixed_nodes
        The nodes that a condition restricts to one value.
    conditions
        The conditions that have no draw, in terms of nodes that have noise.
    indicators
        For each incomplete variable, the node that represents its being observed.
    where_nodes
        The added or fixed nodes that come from `where`.
    later_nodes
        The added nodes that represent the selection of a later row of the same series.
    """

    def __init__(self, graph: EstimandGraph, endpoints: Collection[str]) -> None:
        self.graph, self.unrolled, self.endpoints = graph, graph.unrolled, endpoints
        self.parents: dict[str, tuple[str, ...]] = {}
        self.fixed_nodes: set[str] = set()
        self.conditions: list[Expr] = []
        self.indicators: dict[str, str] = {}
        self.where_nodes: frozenset[str] = frozenset()
        self.later_nodes: set[str] = set()
        self._split_nodes: set[str] = set()

    @property
    def nodes(self) -> frozenset[str]:
        """All nodes that the selection conditions on."""
        return frozenset([*self.parents, *self.fixed_nodes])

    def add_conditions(
        self, references: Sequence[VariableReference], where: Expr | None, drops_incomplete: bool
    ) -> None:
        """Add `select`, `where`, and the condition that none of `references` is missing."""
        spec = self.graph.spec
        has_fixed_effects = any(
            spec.groups[name].series
            for reference in references
            if reference.role != "group"
            and (name := reference.group or reference.name) in spec.groups
        )
        if spec.select:
            for lag in sorted({0, *(reference.lag for reference in references)}):
                self._add_condition(spec.select, lag)
            if has_fixed_effects:
                self._add_later_rows("selection", spec.select)
        for reference in references if drops_incomplete else ():
            if (node := spec.nodes.get(reference.name)) and node.missing:
                name = self.unrolled.get_node(VariableReference(reference.name, reference.lag))
                self.indicators[name] = indicator = f"{name} being observed"
                self._add_node(indicator, find_equation_references(node.missing), reference.lag)
                if has_fixed_effects:
                    self._add_later_rows(f"{reference.name} being observed", node.missing)
        if where is not None:
            previous = self.nodes
            self._add_condition(where, 0, is_equation=False)
            self.where_nodes = self.nodes - previous

    def _add_condition(self, condition: Expr, lag: int, *, is_equation: bool = True) -> None:
        """Condition on each conjunct of `condition`, which is an equation or a formula term."""
        if isinstance(condition, Infix) and condition.operators[0] == "and":
            for operand in condition.operands:
                self._add_condition(operand, lag, is_equation=is_equation)
            return
        parse_references = find_equation_references if is_equation else find_references
        references = [reference.variable for reference in parse_references(condition)]
        is_random = any(find_draws(condition))
        if not is_random and (is_equation or all(r.is_same_row for r in references)):
            resolved = self.unrolled.resolve_expression(condition, lag)
            self.conditions.append(self.unrolled.expand_expression(resolved))
        if len(references) == 1 and not references[0].group and not is_random:
            name = self.unrolled.get_node(shift_reference(references[0], lag))
            values = evaluate_at_both_levels(condition, self.unrolled.variable_types)
            if values and all(values):
                return
            fixes_value = (values and any(values)) or _is_equality(condition)
            if fixes_value and name not in self.endpoints:
                if not (values and values[1] and self._split_conjunction(name)):
                    self.fixed_nodes.add(name)
                return
        text = condition.span.text if condition.span else format_expression(condition)
        self._add_node(f"({text}) {lag} rows earlier" if lag else f"({text})", references, lag)

    def _split_conjunction(self, name: str) -> bool:
        """If the true node `name` is a conjunction, condition on its conjuncts separately.

        Unlike other colliders, a true conjunction leaves independent conjuncts independent.
        """
        dag, origin = self.graph.dag, self.unrolled.origins[name]
        node = self.graph.spec.nodes.get(origin.name)
        if not (node and isinstance(node.equation, Infix) and node.equation.operators[0] == "and"):
            return False
        if dag.get_children(name) and name in dag.find_descendants(self.endpoints):
            return False
        self._split_nodes.add(name)
        self._add_condition(node.equation, origin.lag)
        return True

    def _add_later_rows(self, label: str, condition: Expr) -> None:
        """Add the selection of each later row whose `condition` references the current row."""
        references = find_equation_references(condition)
        for lead in {reference.lag for reference in references} - {0}:
            name = f"{label} {lead} {'row' if lead == 1 else 'rows'} later"
            # The graph has no later rows, so the current row's nodes represent theirs.
            self._add_node(name, [replace(r, lag=max(r.lag - lead, 0)) for r in references], 0)
            self.later_nodes.add(name)

    def _add_node(self, name: str, references: Iterable[VariableReference], lag: int) -> None:
        if parents := [self.unrolled.get_node(shift_reference(ref, lag)) for ref in references]:
            self.parents[name] = tuple(dict.fromkeys(parents))

    def extend_dag(self, dag: Dag) -> Dag:
        """Return `dag` with the added nodes, and with each split conjunction as a constant."""
        edges = [edge for edge in dag.edges if self._split_nodes.isdisjoint(edge)]
        edges += [(parent, name) for name, parents in self.parents.items() for parent in parents]
        return dag.replace(edges=edges) if self.parents or self._split_nodes else dag

    def check_missing_at_random(
        self, dag: Dag, nodes: Iterable[str], auxiliary: Sequence[str] = ()
    ) -> tuple[Finding, ...]:
        """Test that the missingness indicators are independent of the incomplete variables.

        The test is conditional on the complete ones of `nodes`, and on the other selection.
        A remedy extends the list `auxiliary`.
        """
        indicators = self.parents.keys() & {*self.indicators.values(), *self.later_nodes}
        given = self.nodes.union(nodes).difference(indicators, self.indicators)
        if not (path := find_open_path(dag, self.indicators, indicators, given)):
            return ()
        spec_nodes, origins = self.graph.spec.nodes, self.unrolled.origins
        complete = frozenset(
            name
            for name, node in spec_nodes.items()
            if not (node.missing or node.latent) and name in origins
        )
        joined = dag.replace(edges=[*dag.edges, *((name, "") for name in indicators)])
        separators = iterate_minimal_separators(joined, [*self.indicators], "", complete, given)
        separator = next(separators, given)
        added = dag.sort_nodes(separator - given)
        remedies = (Remedy(set_keys={"auxiliary": [*auxiliary, *added]}),) if added else ()
        kind, reason = FlagKind.SELECTION, CandidateReason.NOT_MISSING_AT_RANDOM
        return (Finding(kind, reason, path.nodes[:-1], path, remedies, {"auxiliary": added}),)


def _is_equality(condition: Expr) -> bool:
    if not isinstance(condition, Infix) or condition.operators != ("==",):
        return False
    return all(isinstance(side, Name) or is_constant(side) for side in condition.operands)
