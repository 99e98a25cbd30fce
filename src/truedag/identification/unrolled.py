"""The model as one acyclic graph: unrolled in time, with group means and serial noise as nodes.

Each node is named as a formula would reference it, so that a remedy can be typed as it stands.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice

from truedag.distributions.base import Process
from truedag.estimation.formula.references import VariableReference
from truedag.graph.dag import Edge
from truedag.language.evaluate import Evaluator
from truedag.language.functions import FUNCTIONS
from truedag.language.syntax import (
    Call,
    Expr,
    Name,
    collect_names,
    map_children,
    quote_name,
    walk_tree,
)
from truedag.spec.algebra import is_one_to_one, to_affine_form
from truedag.spec.equations import find_draws, match_reference
from truedag.spec.groups import list_enclosing_groups
from truedag.spec.model import Spec
from truedag.spec.nodes import Node
from truedag.spec.variable_types import VariableType, evaluate_at_both_levels

_MAX_NODES = 30_000
_MAX_EXPANSION_DEPTH, _MAX_EXPANSION_SIZE = 12, 500


@dataclass(eq=False)
class UnrolledGraph:
    """The nodes and edges of a spec, with one copy of each row-level node for each lag.

    Attributes
    ----------
    spec, variable_types
        The model, and the types of its variables.
    depth
        The largest lag that a candidate or the question references.
    group_means
        The group means that candidates reference.
    terms
        Each node's formula term, or None if the node is unobserved.
    origins
        The variable reference that each node represents.
    edges, bidirected
        The directed and the bidirected edges.
    levels
        The group within which a node is constant.
    serial_noise
        The nodes that represent serially correlated noise.
    deterministic_parents
        The parents of each node that has no noise of its own.
    invertible_parent
        The parent of each node that is a one-to-one transform.
    """

    spec: Spec
    variable_types: Mapping[str, VariableType]
    depth: int
    group_means: Iterable[VariableReference] = ()
    terms: dict[str, str | None] = field(default_factory=dict)
    origins: dict[str, VariableReference] = field(default_factory=dict)
    edges: list[Edge] = field(default_factory=list)
    bidirected: list[Edge] = field(default_factory=list)
    levels: dict[str, str] = field(default_factory=dict)
    serial_noise: set[str] = field(default_factory=set)
    deterministic_parents: dict[str, list[str]] = field(default_factory=dict)
    invertible_parent: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        spec = self.spec
        self._expansions: dict[str, Expr] = {}
        self._inputs: dict[str, frozenset[str]] = {}
        self._expansion_depth = 0
        self._nonnegative = {name for name, type_ in self.variable_types.items() if type_.low >= 0}
        self._arma_orders = {name: _get_arma_orders(node) for name, node in spec.nodes.items()}
        lags = [lag for _, _, lag in spec.lagged_edges]
        lags += [max(order) for orders in self._arma_orders.values() for order in orders]
        # Two chains of lags a and b that ever meet do so within a * b steps.
        history = sum(lags) + max(lags, default=0) ** 2
        history = min(history, max(2 * max(lags, default=0), _MAX_NODES // 2 // len(spec.nodes)))
        # An unobserved history of the same length precedes the observed one. Otherwise a set
        # could appear to block a path that only ends because the graph does.
        self._max_observed_lag, self._max_lag = self.depth + history, self.depth + 2 * history
        self.constants = self._find_constants()
        for name in spec.groups:
            self._register_node(VariableReference(name), observed=True, level=name)
        if "time" not in {*spec.nodes, *spec.groups}:
            self._register_node(VariableReference("time"), observed=True)
        for lag in range(self._max_lag + 1):
            for node in spec.nodes.values():
                if (lag == 0 or not node.per) and self._is_explicit_node(node.name):
                    self._add_node(node, lag)
        self.bidirected += spec.source_graph.bidirected if spec.source_graph else ()
        means = (mean for node in spec.nodes.values() for mean in node.references if mean.group)
        for mean in (*means, *self.group_means):
            self._add_mean(mean)

    def _find_constants(self) -> set[str]:
        """Find the nodes with one value, as after an intervention. No path runs through them."""
        spec, constants = self.spec, set[str]()
        exposures = spec.question.exposures if spec.question else ()
        for node in filter(None, map(spec.nodes.get, self.variable_types)):
            is_fixed = all(ref.name in constants and not ref.lag for ref in node.references)
            if is_fixed and not (node.is_random or node.function or node.name in exposures):
                constants.add(node.name)
        return constants

    def _is_explicit_node(self, name: str) -> bool:
        """Return False for a latent cause generated for a bidirected edge, which stays an edge."""
        return self.spec.source_graph is None or name in self.spec.source_graph

    def get_node(self, reference: VariableReference) -> str:
        """Return the name of the node that `reference` denotes."""
        if source := self.spec.derived_columns.get(reference.name):
            reference = replace(reference, name=source)
        reference, node = reference.variable, self.spec.nodes.get(reference.name)
        if node is None or (node.per and not reference.group):
            return reference.name
        if reference.group and node.per in list_enclosing_groups(reference.group, self.spec.groups):
            return reference.name
        return format_term(reference) if reference.lag or reference.group else reference.name

    def _register_node(
        self, reference: VariableReference, *, observed: bool, level: str | None = None
    ) -> str:
        name = self.get_node(reference)
        self.terms[name] = format_term(reference) if observed else None
        self.origins[name] = reference
        if level:
            self.levels[name] = level
        return name

    def _add_node(self, node: Node, lag: int) -> None:
        observed = not node.latent and lag <= self._max_observed_lag
        name = self._register_node(
            VariableReference(node.name, lag), observed=observed, level=node.per
        )
        references = [
            shift_reference(ref, lag) for ref in node.references if ref.name not in self.constants
        ]
        parents = [
            self.get_node(ref)
            for ref in references
            if ref.lag <= self._max_lag and self._is_explicit_node(ref.name)
        ]
        has_all_parents = len(parents) == len(references)
        orders = self._arma_orders[node.name]
        parents += [self._add_noise(node, i, lag, *order) for i, order in enumerate(orders)]
        self.edges += [(parent, name) for parent in parents]
        has_noise = "rng" in node.arguments or len([*find_draws(node.equation)]) > len(orders)
        if parents and has_all_parents and not has_noise:
            self.deterministic_parents[name] = parents
            if len(parents) == 1 >= len(node.references) and self._is_one_to_one(node):
                self.invertible_parent[name] = parents[0]

    def _is_one_to_one(self, node: Node) -> bool:
        if values := evaluate_at_both_levels(node.equation, self.variable_types):
            return values[0] != values[1]
        return is_one_to_one(node.equation, self._nonnegative)

    def _add_noise(self, node: Node, index: int, lag: int, ar_order: int, ma_order: int) -> str:
        """Add the node of the `index`-th ARMA process in an equation, and return its name."""

        def register_noise(label: str, noise_lag: int) -> str:
            target = self.get_node(VariableReference(node.name, noise_lag))
            name = f"{label} {index + 1} in {target}" if index else f"{label} in {target}"
            self.terms[name] = None
            self.serial_noise.add(name)
            return name

        noise = register_noise("noise", lag)
        ar_lags = range(lag + 1, min(lag + ar_order, self._max_lag) + 1)
        ma_lags = range(lag, min(lag + ma_order, self._max_lag) + 1) if ma_order else ()
        self.edges += [(register_noise("noise", k), noise) for k in ar_lags]
        self.edges += [(register_noise("shock", k), noise) for k in ma_lags]
        return noise

    def _add_mean(self, reference: VariableReference) -> None:
        """Add a group mean, which depends on its parents' means and shares each row's noise."""
        stack = [reference]
        while stack:
            mean = stack.pop()
            if self.get_node(mean) in self.terms:
                continue
            node = self.spec.nodes[mean.name]
            name = self._register_node(mean, observed=not node.latent, level=mean.group)
            for parent in node.references:
                stack.append(parent if parent.group else replace(mean, name=parent.name))
                if (source := self.get_node(stack[-1])) != name:
                    (self.bidirected if parent.lag else self.edges).append((source, name))
            if node.is_random:
                lags = range(self._max_lag + 1)
                rows = {self.get_node(VariableReference(mean.name, lag)) for lag in lags}
                self.bidirected += [(row, name) for row in sorted(rows)]

    def find_constant_nodes(self, group: str) -> set[str]:
        """Find the nodes that are constant within each level of `group`."""
        groups = list_enclosing_groups(group, self.spec.groups)
        return {name for name, level in self.levels.items() if level in groups}

    @cached_property
    def series_length(self) -> int | None:
        """The largest value of `time`, if the size of a series fixes it."""
        groups = self.spec.groups.values()
        return max((size for group in groups if group.series for size in group.sizes), default=None)

    @cached_property
    def linear_forms(self) -> dict[str, dict[str, float]]:
        """Each weighted sum, as the weights of the nodes that are not weighted sums themselves."""
        forms = {}
        for name in self.deterministic_parents:
            if (expression := self.expand_node(name)) == Name(name):
                continue
            form = to_affine_form(expression) or to_affine_form(
                self.get_equation(name) or expression
            )
            weights = form.weights.items() if form and form.constant is not None else ()
            forms[name] = {
                key.name: weight
                for key, weight in weights
                if weight and isinstance(key, VariableReference)
            }
        return {name: form for name, form in forms.items() if form}

    def resolve_expression(self, expression: Expr, lag: int = 0) -> Expr:
        """Replace each variable reference by the name of its node, as seen `lag` rows earlier."""
        if reference := match_reference(expression):
            return Name(self.get_node(shift_reference(reference, lag)))
        return map_children(expression, lambda child: self.resolve_expression(child, lag))

    def get_equation(self, node: str) -> Expr | None:
        """Return the equation of `node` in terms of node names; None if it has no such form."""
        origin = self.origins.get(node)
        definition = self.spec.nodes.get(origin.name) if origin and not origin.group else None
        if not (origin and definition) or definition.function or definition.onset:
            return None
        return self.resolve_expression(definition.equation, origin.lag)

    def expand_node(self, node: str) -> Expr:
        """Express `node` in terms of nodes that have noise. Such a node expands to its name."""
        if node not in self._expansions:
            self._expansions[node] = Name(node)
            equation = self.get_equation(node) if node in self.deterministic_parents else None
            calls = (part for part in walk_tree(equation or Name(node)) if isinstance(part, Call))
            # Other calls are draws, or functions of a whole column.
            is_rowwise = all(call.function in (*FUNCTIONS, "ifelse") for call in calls)
            if equation and is_rowwise and self._expansion_depth < _MAX_EXPANSION_DEPTH:
                self._expansion_depth += 1
                expanded = self.expand_expression(equation)
                self._expansion_depth -= 1
                if next(islice(walk_tree(expanded), _MAX_EXPANSION_SIZE, None), None) is None:
                    self._expansions[node] = expanded
        return self._expansions[node]

    def find_inputs(self, node: str) -> frozenset[str]:
        """Return the node names in the expansion of `node`."""
        if node not in self._inputs:
            self._inputs[node] = frozenset(collect_names(self.expand_node(node)))
        return self._inputs[node]

    def expand_expression(self, expression: Expr) -> Expr:
        """Apply `expand_node` to each node name in `expression`."""
        if isinstance(expression, Name):
            return self.expand_node(expression.name)
        return map_children(expression, self.expand_expression)


def _get_arma_orders(node: Node) -> list[tuple[int, int]]:
    return [
        draw.source.orders(*map(Evaluator({}), draw.arguments))
        for draw in find_draws(node.equation)
        if isinstance(draw.source, Process)
    ]


def shift_reference(reference: VariableReference, lag: int) -> VariableReference:
    """Return `reference` as seen `lag` rows earlier. A group mean is the same in every row."""
    return replace(reference, lag=reference.lag + lag) if lag and not reference.group else reference


def format_term(reference: VariableReference) -> str:
    """Return the formula term for a variable, its lag or its group mean."""
    name, lag = quote_name(reference.name), reference.lag
    if reference.group:
        return f"between({name}, {quote_name(reference.group)})"
    return name if not lag else f"lag({name})" if lag == 1 else f"lag({name}, {lag})"
