"""Graph rewrites for an outcome that is computed from other nodes, such as a change score."""

import math
from collections.abc import Collection, Mapping

from truedag.estimation.formula.parser import Formula
from truedag.estimation.formula.references import VariableReference
from truedag.graph.dag import Dag
from truedag.identification.unrolled import UnrolledGraph
from truedag.language.syntax import Call, get_children
from truedag.spec.algebra import to_affine_form


def inline_components(
    unrolled: UnrolledGraph,
    dag: Dag,
    outcome: str,
    components: Collection[str],
    canceled: Collection[str] = (),
) -> Dag:
    """Substitute the equations of `components` into that of `outcome`.

    The components' parents become the outcome's, except the `canceled` ones, and a component's
    own noise becomes a bidirected edge to the outcome.
    """
    if not (components or canceled):
        return dag
    parents = (parent for node in (outcome, *components) for parent in dag.get_parents(node))
    edges = [edge for edge in dag.edges if edge[1] != outcome]
    edges += [(p, outcome) for p in parents if p not in components and p not in canceled]
    noisy = [
        node for node in dag.sort_nodes(components) if node not in unrolled.deterministic_parents
    ]
    shared = [other for node in noisy for other in (node, *dag.get_spouses(node))]
    bidirected = [*dag.bidirected, *((node, outcome) for node in shared if node != outcome)]
    return dag.replace(edges=edges, bidirected=bidirected)


def cancel_shared_causes(
    unrolled: UnrolledGraph,
    dag: Dag,
    outcome: str,
    weights: Mapping[str, float],
    exposures: Collection[str],
) -> Dag:
    """Remove the causes that cancel in a weighted sum of nodes, as `u` does in `post - pre`.

    Parameters
    ----------
    unrolled, dag
        The graph.
    outcome
        The node that represents the sum. It may itself be one of its terms.
    weights
        The weight of each term.
    exposures
        The exposures, which are never removed.
    """
    if len(weights) < 2:
        return dag

    def compute_slope(term: str, cause: str) -> float:
        """Return the slope of `term` in `cause`; NaN unless it is the same in every row."""
        equation = unrolled.get_equation(term) if term not in exposures else None
        form = equation and to_affine_form(equation, lambda reference: reference.name == cause)
        return form.weights.get(VariableReference(cause), 0.0) if form else math.nan

    canceled, components = set[str](), set[str]()
    for cause in dict.fromkeys(parent for term in weights for parent in dag.get_parents(term)):
        children = [term for term in weights if cause in dag.get_parents(term)]
        own_weight = weights.get(cause, 0.0)
        slopes = [own_weight, *(weights[term] * compute_slope(term, cause) for term in children)]
        if abs(sum(slopes)) < 1e-12 * max(map(abs, slopes)) and cause not in exposures:
            canceled.add(cause)
            components.update(children)
    # A term that is both substituted and another's parent would enter the sum twice.
    is_nested = any(components.intersection(dag.get_parents(term)) for term in components)
    others = [(term, outcome) for term in weights if term != outcome]
    summed = dag.replace(edges=[*dag.edges, *others]) if outcome in weights else dag
    if is_nested:
        return summed
    return inline_components(unrolled, summed, outcome, components - {outcome}, canceled)


def get_response_weights(unrolled: UnrolledGraph, formula: Formula) -> dict[str, float]:
    """Return the weight of each node in a response such as ``I(post - pre)``; {} for any other."""
    response = formula.response
    is_sum = isinstance(response, Call) and response.function == "I"
    form = to_affine_form(get_children(response)[0] if is_sum else response)
    if form is None or form.constant is None:
        return {}
    return {
        unrolled.get_node(key): weight
        for key, weight in form.weights.items()
        if isinstance(key, VariableReference)
    }
