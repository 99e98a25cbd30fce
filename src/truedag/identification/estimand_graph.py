"""The graph that all candidates for one estimand share."""

from collections.abc import Mapping, Sequence
from functools import cached_property

from truedag.errors import TruedagError
from truedag.estimand.definition import Estimand
from truedag.estimand.scale import Summary
from truedag.estimation.formula.references import VariableReference
from truedag.graph.dag import Dag
from truedag.identification.composite_outcome import cancel_shared_causes, inline_components
from truedag.identification.unrolled import UnrolledGraph
from truedag.language.syntax import quote_name
from truedag.spec.equations import find_equation_references
from truedag.spec.model import Spec
from truedag.spec.variable_types import VariableType


class EstimandGraph:
    """An unrolled graph together with an estimand.

    Attributes
    ----------
    exposures
        The nodes of the exposures, in the question's order, followed by their transforms.
    declared_exposures
        The same without the transforms.
    """

    def __init__(self, unrolled: UnrolledGraph, estimand: Estimand) -> None:
        self.unrolled, self.estimand, self.spec = unrolled, estimand, unrolled.spec
        self.exposures = tuple(
            unrolled.get_node(VariableReference(name, estimand.horizon))
            for name in (*estimand.exposures, *estimand.transforms)
        )
        self.declared_exposures = self.exposures[: len(estimand.exposures)]

    @cached_property
    def proxy_terms(self) -> Mapping[str, str]:
        """For each unobserved node that an observed term determines, that term."""
        unrolled, terms = self.unrolled, dict[str, str]()
        for name, term in unrolled.terms.items():
            while term and name in unrolled.invertible_parent and name not in self.exposures:
                name = unrolled.invertible_parent[name]
                if unrolled.terms[name] is None and name not in unrolled.serial_noise:
                    terms.setdefault(name, term)
        for name, group in unrolled.levels.items():
            exposure_varies = unrolled.find_constant_nodes(group).isdisjoint(self.exposures)
            if unrolled.terms[name] is None and exposure_varies:
                terms.setdefault(name, format_factor_term(group))
        return terms

    @cached_property
    def dag(self) -> Dag:
        """The graph, in which a node is latent if no formula term can adjust for it."""
        unrolled, outcome = self.unrolled, self.estimand.outcome
        latent = [name for name in unrolled.terms if self.get_term(name) is None]
        edges, definition = unrolled.edges, self.spec.nodes.get(outcome)
        competing = definition and definition.event_time and definition.event_time.competing
        if competing and self.estimand.summary is not Summary.HAZARD:
            edges = [*edges, (competing, outcome)]  # it changes the cumulative incidence
        dag = Dag(unrolled.terms, edges, unrolled.bidirected, latent)
        if self.estimand.effect == "direct":
            return inline_components(unrolled, dag, outcome, self.direct_components)
        weights = unrolled.linear_forms.get(outcome, {})
        if set(weights) <= set(unrolled.deterministic_parents.get(outcome, ())):
            return cancel_shared_causes(unrolled, dag, outcome, weights, self.exposures)
        return dag

    @cached_property
    def direct_components(self) -> frozenset[str]:
        """The effects of the exposures that a direct effect passes through."""
        if self.estimand.effect != "direct" or not self.spec.direct_nodes:
            return frozenset()
        dag, outcome = Dag(self.unrolled.terms, self.unrolled.edges), self.estimand.outcome
        affected = dag.find_descendants(self.exposures).difference(self.exposures)
        others = set(dag.nodes) - affected.intersection(self.spec.direct_nodes)
        return dag.find_ancestors([outcome], avoid=others) - {outcome}

    @cached_property
    def is_outcome_inlined(self) -> bool:
        """Whether the outcome's parents in `dag` differ from those of its equation."""
        outcome = self.estimand.outcome
        parents = {parent for parent, child in self.unrolled.edges if child == outcome}
        return parents != set(self.dag.get_parents(outcome))

    def get_term(self, node: str) -> str | None:
        """Return the formula term that adjusts for `node`, if there is one."""
        return self.unrolled.terms.get(node) or self.proxy_terms.get(node)


def build_estimand_graph(
    spec: Spec,
    variable_types: Mapping[str, VariableType],
    estimand: Estimand,
    references: Sequence[VariableReference] = (),
) -> EstimandGraph:
    """Unroll `spec` far enough for `estimand`, for its row selection, and for `references`."""
    conditions = filter(
        None, [spec.select, *(c for node in spec.nodes.values() for c in node.conditions)]
    )
    selecting = [
        reference for condition in conditions for reference in find_equation_references(condition)
    ]
    depth = max([estimand.horizon, *(reference.lag for reference in references)])
    depth += max((reference.lag for reference in selecting), default=0)
    means = [ref for ref in (*references, *selecting) if ref.group and ref.name in spec.nodes]
    return EstimandGraph(UnrolledGraph(spec, variable_types, depth, means), estimand)


def extend_estimand_graph(
    graph: EstimandGraph, references: Sequence[VariableReference]
) -> EstimandGraph:
    """Return `graph`, or a larger one if `references` include lags or group means.

    Raises
    ------
    TruedagError
        If within() or between() names a column that is not a declared group.
    """
    for reference in references:
        if reference.role in ("within", "between") and reference.group not in graph.spec.groups:
            term = format_factor_term(str(reference.group))
            hint = f"Declare it under [groups], or adjust for {term}."
            raise TruedagError(f"{reference.group} is not a group", reference.span, hint)
    variables = (reference.variable for reference in references)
    if extra := [variable for variable in variables if variable.lag or variable.group]:
        return build_estimand_graph(
            graph.spec, graph.unrolled.variable_types, graph.estimand, extra
        )
    return graph


def format_factor_term(name: str) -> str:
    """Return the term that gives each level of the variable `name` a coefficient."""
    return f"C({quote_name(name)})"
