"""The graph on which one candidate is checked: what it adjusts for, and what selects its rows."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from truedag.estimation.formula.parser import Formula
from truedag.estimation.formula.references import VariableReference
from truedag.estimators.base import IdentificationCheck
from truedag.flags import Finding, FlagKind
from truedag.graph.adjustment import check_adjustment
from truedag.graph.criterion import AdjustmentCriterion
from truedag.graph.dag import Dag
from truedag.graph.findings import classify_violation
from truedag.graph.mediation import check_mediation
from truedag.graph.paths import find_directed_path
from truedag.graph.violations import Violation
from truedag.identification.composite_outcome import cancel_shared_causes, get_response_weights
from truedag.identification.determination import find_determined_nodes, find_inactive_edges
from truedag.identification.estimand_graph import EstimandGraph, format_factor_term
from truedag.identification.reasons import CandidateReason
from truedag.identification.selection import RowSelection
from truedag.language.syntax import Expr


class CandidateGraph:
    """An estimand's graph, with a node for each condition that a candidate's rows satisfy.

    It implements `CandidateGraphProtocol`.

    Parameters
    ----------
    estimand_graph
        The shared graph, which must contain a node for each of `references`.
    references
        The variables that the candidate needs. A row that lacks one is dropped.
    where
        The candidate's own row condition.
    proxy_variables
        For each measurement that replaces an exposure or the outcome, the node that it measures.
    formula
        The candidate's formula.
    drops_incomplete
        False if rows with missing values are kept, as by imputation.

    Attributes
    ----------
    selection
        The conditions that the fitted rows satisfy.
    selected
        The nodes that are conditioned on because only some rows are fitted.
    """

    def __init__(
        self,
        estimand_graph: EstimandGraph,
        references: Sequence[VariableReference] = (),
        where: Expr | None = None,
        proxy_variables: Mapping[str, str] = frozendict(),
        formula: Formula | None = None,
        drops_incomplete: bool = True,
    ) -> None:
        spec, estimand, dag = estimand_graph.spec, estimand_graph.estimand, estimand_graph.dag
        self.estimand_graph, self.unrolled = estimand_graph, estimand_graph.unrolled
        self.spec, self.estimand, self.proxy_variables = spec, estimand, proxy_variables
        self.references, self.where, self.formula = references, where, formula
        self.exposures = estimand_graph.exposures
        self.effect = "total" if estimand.mediators else estimand.effect
        self.outcome = next(
            (proxy for proxy, node in proxy_variables.items() if node == estimand.outcome),
            estimand.outcome,
        )
        self._treatment_nodes = {
            *self.exposures,
            *(self.get_node(name, estimand.horizon) for name in proxy_variables),
        }
        self._referenced_nodes = self._find_referenced_nodes(formula) if formula else set()
        self.selection = RowSelection(estimand_graph, (*self.exposures, self.outcome))
        self.selection.add_conditions(references, where, drops_incomplete)
        self.selected = self.selection.nodes
        weights = get_response_weights(self.unrolled, formula) if formula else {}
        baselines = weights.keys() - {self.outcome}
        # A change score subtracts its baseline, which differs from adjusting for it.
        self._is_differenced = bool(baselines) and baselines.isdisjoint(
            dag.find_descendants([*self.exposures, self.outcome])
        )
        if self._is_differenced:
            dag = cancel_shared_causes(self.unrolled, dag, self.outcome, weights, self.exposures)
        self.dag = self.selection.extend_dag(dag)

    def get_node(self, name: str, lag: int = 0) -> str:
        """Return the node of the variable `name`, `lag` rows earlier."""
        return self.unrolled.get_node(VariableReference(name, lag))

    def without_missingness(self) -> CandidateGraph:
        """Return the graph of the same candidate if no row is dropped for a missing value."""
        arguments = (self.references, self.where, self.proxy_variables, self.formula)
        return CandidateGraph(self.estimand_graph, *arguments, drops_incomplete=False)

    def check_missing_at_random(self, nodes: Iterable[str]) -> tuple[Finding, ...]:
        """Return a finding unless the complete ones of `nodes` explain which values are missing."""
        names, formula = self.dag.sort_nodes(nodes), self.formula
        references = (
            (*formula.references, *formula.response_references) if formula else self.references
        )
        modeled = set(map(self.unrolled.get_node, references)).union(self.exposures)
        auxiliary = [name for name in names if name not in modeled]
        return self.selection.check_missing_at_random(self.dag, names, auxiliary)

    def condition_on(self, nodes: Iterable[str]) -> tuple[Dag, dict[str, str | None]]:
        """Apply what `nodes` and the row selection determine.

        Returns
        -------
        dag : Dag
            The graph without the edges along which nothing varies any more.
        known : dict
            The result of `find_determined_nodes`.
        """
        given = [*self.dag.sort_nodes({*nodes, *self.selection.fixed_nodes})]
        known = find_determined_nodes(self.unrolled, given, self.exposures)
        protected = self.dag.find_descendants(self.exposures)
        ancestors = self.dag.find_ancestors(self.selected.union(filter(known.get, known)))
        conditions = self.selection.conditions
        edges = find_inactive_edges(self.unrolled, known, conditions, protected, ancestors)
        if edges and (self._is_differenced or self.estimand_graph.is_outcome_inlined):
            edges = [edge for edge in edges if edge[1] != self.outcome]
        return self.dag.drop_edges(edges) if edges else self.dag, known

    def _find_referenced_nodes(self, formula: Formula) -> set[str]:
        """Find the nodes that `formula` uses in any way: a partial use can still open a path."""
        nodes = {
            self.get_node(reference.name, reference.lag)
            for reference in formula.references
            if reference.name not in self.spec.groups and reference.role != "between"
        }
        return nodes - self._treatment_nodes | nodes & {self.outcome}

    def get_adjustment_set(self, formula: Formula) -> frozenset[str]:
        """Return the nodes, other than the exposures, that `formula` adjusts for."""
        unrolled, adjusted, groups = self.unrolled, set[str](), set[str | None]()
        centered = [reference for reference in formula.references if reference.role == "within"]
        for reference in formula.references:
            if reference.role not in ("within", "group"):
                adjusted.add(unrolled.get_node(reference))
        # The trials of a binomial response are constant in predictions, like an offset.
        if not self._is_differenced:
            response = set(map(unrolled.get_node, formula.response_references))
            adjusted |= response - self.dag.find_descendants([self.outcome])
        # Centering the exposure, or adjusting for its group mean, leaves only its variation
        # within groups.
        determined = find_determined_nodes(unrolled, adjusted, self.exposures)
        for reference in (*centered, *filter(None, map(unrolled.origins.get, determined))):
            if reference.name in self.spec.groups:
                groups.add(reference.name)
            elif self.get_node(reference.name, reference.lag) in self._treatment_nodes and not (
                self.estimand.changes_group_mean(reference.group)
            ):
                groups.add(reference.group)
        for reference in centered:
            mean = unrolled.get_node(replace(reference, role="between"))
            if reference.group in groups or mean in adjusted:
                adjusted.add(self.get_node(reference.name, reference.lag))
        for group in filter(None, groups):
            outcome_mean = unrolled.get_node(VariableReference(self.outcome, 0, "between", group))
            adjusted |= unrolled.find_constant_nodes(group) - {outcome_mean}
        return frozenset(adjusted - self._treatment_nodes - {self.outcome})

    def get_determined_nodes(self, name: str) -> frozenset[str]:
        """Return the nodes that a variable fixes: for a group, all that are constant within it."""
        if name not in self.spec.groups:
            return frozenset([name])
        return frozenset(self.unrolled.find_constant_nodes(name) - {*self.exposures, self.outcome})

    def get_measured_node(self, node: str) -> str | None:
        """Return the node of which `node` is an error-prone measurement, if there is one."""
        reference = self.unrolled.origins.get(node)
        definition = self.spec.nodes.get(reference.name) if reference else None
        if not (reference and definition and definition.measures):
            return None
        measured = self.unrolled.get_node(replace(reference, name=definition.measures))
        return measured if measured in self.dag else None

    def get_dag_without_absorbed(self, nodes: Iterable[str]) -> Dag:
        """Return `dag`, with a node latent if its only term would absorb all of `nodes`."""
        unrolled, varying = self.unrolled, set(nodes)
        absorbing = {
            name
            for name, group in unrolled.levels.items()
            if self.estimand_graph.proxy_terms.get(name) == format_factor_term(group)
            and varying <= unrolled.find_constant_nodes(group)
        }
        return self.dag.replace(latent=self.dag.latent | absorbing) if absorbing else self.dag

    def measures_group_variable(self, measurement: str, measured: str) -> bool:
        """Return whether each row has its own measurement of a node that is drawn per group."""
        variable = self.unrolled.origins[measurement].name
        return measured in self.unrolled.levels and variable not in self.unrolled.levels

    def find_violations(self, adjust: Iterable[str]) -> tuple[Violation, ...]:
        """Apply the adjustment criterion to `adjust` and to all that it determines."""
        dag, known = self.condition_on(adjust)
        # A function of adjusted parents can block a path, but any bias from it is the parents'.
        if derived := {name for name, source in known.items() if source is None}:
            derived &= AdjustmentCriterion(dag, self.exposures, self.outcome, self.effect).forbidden
        adjusted = dag.sort_nodes(known.keys() - self.selected - derived)
        arguments = (dag, self.exposures, self.outcome, adjusted, self.effect)
        violations = check_adjustment(*arguments, self.selected)
        if any(v.kind is FlagKind.SELECTION and not v.repair for v in violations):
            # The other paths can be repaired even if the selection cannot.
            repairs = {v.kind: v.repair for v in check_adjustment(*arguments)}
            violations = tuple(replace(v, repair=repairs.get(v.kind)) for v in violations)
        attributed = [self._attribute_to_terms(violation, known) for violation in violations]
        mediators = {name for v in attributed if v.kind is FlagKind.MEDIATOR for name in v.nodes}
        return tuple(
            violation
            for violation in attributed
            if violation.kind is not FlagKind.DESCENDANT
            or not mediators.issuperset(violation.nodes)
        )

    def check_adjustment_set(self, adjust: Iterable[str]) -> IdentificationCheck:
        """Check the nodes `adjust` by the adjustment criterion, or by those of mediation."""
        adjusted = frozenset(adjust)
        if mediators := self.estimand.mediators:
            dag, known = self.condition_on(adjusted.difference(mediators))
            given = {*filter(known.get, known), *self._referenced_nodes} - self.selected
            given |= known.keys() - dag.find_descendants(self.exposures) - self.selected
            is_natural = self.estimand.effect != "controlled_direct"
            findings = check_mediation(
                dag, self.exposures, self.outcome, mediators, given, self.selected, is_natural
            )
            return IdentificationCheck(not findings, findings, adjusted)
        violations = self.find_violations(adjusted)
        if not violations and not self._referenced_nodes <= adjusted:
            violations = self.find_violations(adjusted | self._referenced_nodes)
        findings = tuple(
            self._find_measurement_error(violation, adjusted) or self._build_finding(violation)
            for violation in violations
        )
        return IdentificationCheck(not violations, findings, adjusted)

    def _find_measurement_error(
        self, violation: Violation, adjusted: frozenset[str]
    ) -> Finding | None:
        """Report a path that would be blocked if the adjusted measurements were exact."""
        measured = {
            name: node
            for name in self.dag.sort_nodes(adjusted)
            if (node := self.get_measured_node(name))
        }
        pairs = [pair for pair in measured.items() if pair[1] in violation.path.non_colliders]
        if not pairs or any(
            remaining.kind is violation.kind
            for remaining in self.find_violations(adjusted.union(measured.values()))
        ):
            return None
        return Finding(
            FlagKind.MEASUREMENT_ERROR,
            CandidateReason.MISMEASURED_COVARIATE,
            pairs[0],
            violation.path,
            details={"is_repeated": self.measures_group_variable(*pairs[0])},
        )

    def _attribute_to_terms(
        self, violation: Violation, known: Mapping[str, str | None]
    ) -> Violation:
        """Replace determined nodes by the formula's own, since only those can be dropped."""

        def find_sources(nodes: tuple[str, ...]) -> tuple[str, ...]:
            return tuple(dict.fromkeys(filter(None, (known.get(name, name) for name in nodes))))

        nodes, path, repair = violation.nodes, violation.path, violation.repair
        if repair and (repair.add_terms or find_sources(repair.drop_terms)):
            repair = replace(repair, drop_terms=find_sources(repair.drop_terms))
        if violation.kind not in (FlagKind.CONFOUNDING, FlagKind.SELECTION):
            nodes = find_sources(nodes) or nodes
        if violation.kind is FlagKind.DESCENDANT and nodes[0] != path.nodes[-1]:
            extension = find_directed_path(self.dag, path.nodes[-1:], {nodes[0]})
            path = path + extension if extension else path
        return replace(violation, nodes=nodes, path=path, repair=repair)

    def _build_finding(self, violation: Violation) -> Finding:
        exposures = self.estimand_graph.declared_exposures
        finding = classify_violation(violation, self.dag, exposures, self.outcome, self.effect)
        origins = filter(None, map(self.unrolled.origins.get, violation.path.nodes))
        if finding.kind is FlagKind.CONFOUNDING and any(
            origin.lag > self.estimand.horizon for origin in origins
        ):
            finding = finding.add_note(CandidateReason.LAGGED_PATH)
        nodes = (
            node for name in finding.nodes for node in self.selection.parents.get(name, [name])
        )
        return replace(finding, nodes=tuple(dict.fromkeys(nodes)))
