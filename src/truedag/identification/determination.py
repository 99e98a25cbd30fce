"""Which nodes and subexpressions are functions of the nodes that a candidate conditions on.

d-separation alone misses these: dummies determine their factor, a system of sums determines its
terms, and the month determines every seasonal term. Each rule is sufficient, so a dependence that
no rule proves stays in the graph.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np

from truedag.errors import TruedagError
from truedag.identification.unrolled import UnrolledGraph
from truedag.language.evaluate import Evaluator
from truedag.language.functions import FUNCTIONS
from truedag.language.syntax import (
    COMPARISONS,
    Call,
    Expr,
    Infix,
    ListOf,
    Name,
    Number,
    collect_names,
    get_children,
)
from truedag.language.values import Column, Factor
from truedag.spec.equations import Draw, find_draws

_MAX_GRID_SIZE = 200_000
_MAX_INTEGER_SUPPORT = 1_000
_MIN_TIME_STEPS = 3_000  # a study may use more rows than the spec's n
_DECIMALS = 9
_CONTINUOUS_DRAWS = ("normal", "lognormal", "uniform", "gamma", "beta", "exponential")


def find_determined_nodes(
    unrolled: UnrolledGraph, nodes: Iterable[str], excluded: Collection[str] = ()
) -> dict[str, str | None]:
    """Find `nodes` and all nodes that their values determine, except the `excluded` ones.

    Returns
    -------
    dict
        For each determined node, a member of `nodes` that determines it, or None if its own
        parents do.
    """
    known: dict[str, str | None] = {name: name for name in nodes if name not in excluded}
    size = -1
    while size < len(known) and unrolled.deterministic_parents:
        size = len(known)
        for name, parents in unrolled.deterministic_parents.items():
            if name in known and name in unrolled.invertible_parent and parents[0] not in excluded:
                known.setdefault(parents[0], known[name])
            elif not (unknown := set(parents).difference(known)) and name not in excluded:
                known.setdefault(name, None)
            elif known.get(name) and len(unknown) == 1 and unknown.isdisjoint(excluded):
                (parent,), equation = unknown, unrolled.get_equation(name)
                if equation and _is_invertible(unrolled, equation, parent):
                    known[parent] = known[name]
        if size == len(known):
            solved = _solve_linear_system(unrolled, known) | _solve_finite_system(unrolled, known)
            known = {name: solved[name] for name in solved if name not in excluded} | known
    return known


def _is_invertible(unrolled: UnrolledGraph, expression: Expr, node: str) -> bool:
    """Return whether `expression` determines `node`, given the values of its other variables."""
    children = get_children(expression)
    containing = [child for child in children if node in collect_names(child)]
    if len(containing) != 1:
        return expression == Name(node)
    match expression:
        case Infix(_, operators) if {*operators} <= {"*", "/"}:
            others = (child for child in children if child is not containing[0])
            is_injective = all(_is_nonzero(unrolled, child) for child in others)
        case Infix(_, operators):
            is_injective = {*operators} <= {"+", "-"}
        case Call(function):
            is_injective = function in FUNCTIONS and FUNCTIONS[function].one_to_one
        case _:
            is_injective = False
    return is_injective and _is_invertible(unrolled, containing[0], node)


def _is_nonzero(unrolled: UnrolledGraph, expression: Expr) -> bool:
    """Return whether `expression` is known to differ from 0 with probability 1."""
    match expression:
        case Number(value):
            return value != 0
        case Name(name) if origin := unrolled.origins.get(name):
            type_ = unrolled.variable_types.get(origin.name)
            equation = unrolled.get_equation(name)
            is_continuous = isinstance(equation, Draw) and equation.function in _CONTINUOUS_DRAWS
            return is_continuous or (type_ is not None and type_.low > 0)
        case Infix((base, _), ("^",)):
            return _is_nonzero(unrolled, base)
        case Infix(operands, operators) if {*operators} <= {"*", "/"}:
            return all(_is_nonzero(unrolled, operand) for operand in operands)
    return isinstance(expression, Call) and expression.function == "exp"


def _solve_linear_system(
    unrolled: UnrolledGraph, known: Mapping[str, str | None]
) -> dict[str, str | None]:
    """Find the nodes in the span of the known weighted sums."""
    forms = {
        name: {term: weight for term, weight in form.items() if term not in known}
        for name, form in unrolled.linear_forms.items()
    }
    equations = {name: form for name, form in forms.items() if name in known and form}
    variables = list(dict.fromkeys(term for form in equations.values() for term in form))
    if not variables:
        return {}

    def normalize_forms(rows: Iterable[Mapping[str, float]]) -> Any:
        matrix = np.array([[row.get(name, 0.0) for name in variables] for row in rows])
        return matrix / np.linalg.norm(matrix, axis=1, keepdims=True)

    targets = {name: {name: 1.0} for name in variables}
    targets |= {name: form for name, form in forms.items() if form and {*form} <= {*variables}}
    system, vectors = normalize_forms(equations.values()), normalize_forms(targets.values())
    coefficients = vectors @ np.linalg.pinv(system, rtol=1e-10)
    residuals = np.abs(vectors - coefficients @ system).max(axis=1)
    sources = [known[name] for name in equations]
    return {
        name: sources[np.abs(row).argmax()]
        for name, row, residual in zip(targets, coefficients, residuals, strict=True)
        if residual < 1e-9
    }


def _solve_finite_system(
    unrolled: UnrolledGraph, known: Mapping[str, str | None]
) -> dict[str, str | None]:
    """Find the discrete nodes that the known functions of them determine."""
    by_variable: dict[str, list[str]] = {}
    for name in known:
        if known[name] and name in unrolled.deterministic_parents:
            for variable in sorted(unrolled.find_inputs(name)):
                by_variable.setdefault(variable, []).append(name)
    solved = {}
    for variable, functions in by_variable.items():
        if variable in known or get_finite_support(unrolled, variable) is None:
            continue
        inputs = known.keys() & set[str]().union(*map(unrolled.find_inputs, functions))
        given = (*map(unrolled.expand_node, functions), *map(Name, sorted(inputs)))
        if is_function_of(unrolled, Name(variable), given):
            solved[variable] = known[functions[0]]
    return solved


def find_inactive_edges(
    unrolled: UnrolledGraph,
    known: Collection[str],
    conditions: Sequence[Expr],
    protected: Collection[str],
    ancestors: Collection[str],
) -> list[tuple[str, str]]:
    """Find the edges along which nothing varies, conditional on `known` and `conditions`.

    An edge is inactive if the child's equation uses the parent only in subexpressions that are
    functions of the known nodes.

    Parameters
    ----------
    unrolled
        The graph.
    known
        The nodes that are conditioned on.
    conditions
        Expanded expressions that are true in every fitted row.
    protected
        The nodes whose outgoing edges stay: the exposures and their descendants.
    ancestors
        The known and the selected nodes, with their ancestors.
    """
    functions = {
        name: unrolled.find_inputs(name) for name in known if name in unrolled.deterministic_parents
    }
    constraints = [(condition, frozenset(collect_names(condition))) for condition in conditions]
    inputs = set[str]().union(*functions.values(), *(names for _, names in constraints))
    if not (inputs := inputs.difference(known, protected)):
        return []
    usable = inputs.union(known).difference(protected)

    def is_determined(expression: Expr) -> bool:
        names = set[str]().union(*map(unrolled.find_inputs, collect_names(expression)))
        if names.isdisjoint(inputs) or not names <= usable or any(find_draws(expression)):
            return False
        given = [unrolled.expand_node(name) for name in functions if functions[name] <= names]
        true = tuple(condition for condition, variables in constraints if variables <= names)
        values = (*given, *map(Name, sorted(names.intersection(known))))
        target = unrolled.expand_expression(expression) if given or true else None
        return target is not None and is_function_of(unrolled, target, values, true)

    @cache
    def find_active_parents(expression: Expr) -> set[str]:
        if (isinstance(expression, Name) and expression.name in known) or is_determined(expression):
            return set()
        if isinstance(expression, Name):
            return {expression.name}
        return set().union(*map(find_active_parents, get_children(expression)))

    sources = inputs | unrolled.deterministic_parents.keys()
    edges = []
    for child in dict.fromkeys(child for parent, child in unrolled.edges if parent in sources):
        # The edges into such a function are what represents the conditioning.
        is_conditioned = child in ancestors and child in unrolled.deterministic_parents
        if not is_conditioned and (equation := unrolled.get_equation(child)) is not None:
            active = find_active_parents(equation).union(known, protected)
            edges += [(parent, child) for parent in collect_names(equation) if parent not in active]
    return edges


@lru_cache(maxsize=1024)
def is_function_of(
    unrolled: UnrolledGraph, target: Expr, given: Sequence[Expr], conditions: Sequence[Expr] = ()
) -> bool:
    """Test whether the values of `given` determine `target` wherever `conditions` hold.

    The test enumerates the product of the variables' supports. A continuous variable takes part
    only through comparisons with constants, for which one value in each interval is exact.
    `given` and `conditions` must be tuples, since results are cached.
    """
    if target in given or target in conditions:
        return True
    supports: dict[str, Any] = {}

    def add_variables(expression: Expr) -> bool:
        """Extend `supports` and return True if `expression` can be enumerated."""
        thresholds: dict[str, list[float]] = {}
        bare = _collect_thresholds(expression, thresholds)
        updated = dict(supports)
        for name in collect_names(expression):
            support = get_finite_support(unrolled, name)
            if support is None and name in bare:
                return False
            if support is None or name == "time":
                points = np.add.outer(thresholds.get(name, []), [-1.0, 0.0, 1.0]).ravel()
                if support is not None and unrolled.series_length:
                    points = support
                support = np.unique(
                    [*points, *supports.get(name, () if support is None else support)]
                )
            updated[name] = support
        if math.prod(map(len, updated.values())) > _MAX_GRID_SIZE:
            return False
        supports.update(updated)
        return True

    if not add_variables(target):
        return False
    given, conditions = [*filter(add_variables, given)], [*filter(add_variables, conditions)]
    for name, points in supports.items():
        if get_finite_support(unrolled, name) is None:
            supports[name] = np.concatenate([points, (points[1:] + points[:-1]) / 2])
    shape = tuple(map(len, supports.values()))
    indices = np.indices(shape).reshape(len(shape), 1, -1)
    columns: dict[str, Column] = {
        name: Factor(index, support) if isinstance(support, tuple) else support[index]
        for (name, support), index in zip(supports.items(), indices, strict=True)
    }
    try:
        with np.errstate(all="ignore"):
            values = list(map(Evaluator(columns), (target, *given, *conditions)))
    except TruedagError:  # a draw, or a function of whole columns
        return False
    table = np.empty((len(values), math.prod(shape)))
    for index, value in enumerate(values):
        if isinstance(value, str | tuple):  # a constant level or list
            return False
        table[index] = value.codes if isinstance(value, Factor) else value
    table = table[: len(given) + 1, table[len(given) + 1 :].all(axis=0)]
    if not (table.size and np.isfinite(table).all()):
        return False
    scale = np.abs(table).max(axis=1, keepdims=True)
    table = np.round(table / np.where(scale > 0, scale, 1), _DECIMALS) + 0.0
    distinct = np.unique(table, axis=1).shape[1]
    return bool(distinct == (np.unique(table[1:], axis=1).shape[1] if given else 1))


def _collect_thresholds(expression: Expr, thresholds: dict[str, list[float]]) -> set[str]:
    """Record each comparison of a variable with a constant; return the variables used otherwise."""
    match expression:
        case Infix((Name(name), Number(value)) | (Number(value), Name(name)), (operator,)) if (
            operator in COMPARISONS
        ):
            thresholds.setdefault(name, []).append(value)
            return set()
        case Name(name):
            return {name}
    return set().union(*(_collect_thresholds(c, thresholds) for c in get_children(expression)))


def get_finite_support(unrolled: UnrolledGraph, node: str) -> Any:
    """Return a node's levels as a tuple or its values as an array; None if they are not finite."""
    origin, spec = unrolled.origins.get(node), unrolled.spec
    if origin is None or origin.group or origin.name in spec.groups:
        return None
    if origin.name not in spec.nodes:
        return np.arange(1.0, (unrolled.series_length or max(spec.n, _MIN_TIME_STEPS)) + 1)
    type_ = spec.variable_types[origin.name]
    if type_.levels:
        return type_.levels
    match spec.nodes[origin.name].equation:
        case Draw("categorical", (ListOf(options), _)) if all(
            isinstance(o, Number) for o in options
        ):
            return np.unique([option.value for option in options if isinstance(option, Number)])
    if type_.is_integer and type_.high - type_.low <= _MAX_INTEGER_SUPPORT:
        return np.arange(type_.low, type_.high + 1, dtype=float)
    return None
