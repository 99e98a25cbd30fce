"""What each coefficient of a regression means. Reading all as effects is the Table 2 fallacy."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Literal

from truedag.graph.dag import Dag
from truedag.graph.separation import OpenPathSearch

type CoefficientMeaning = Literal["total", "direct", "both", "neither"]


def interpret_coefficient(
    dag: Dag, variable: str, outcome: str, others: Iterable[str], selected: Iterable[str] = ()
) -> CoefficientMeaning:
    """Return which effect of `variable` its coefficient is, given the regressors `others`."""
    return _interpret_coefficients(dag, outcome, frozenset([variable, *others, *selected]))[
        variable
    ]


@lru_cache(maxsize=8)
def _interpret_coefficients(
    dag: Dag, outcome: str, given: frozenset[str]
) -> Mapping[str, CoefficientMeaning]:
    """Both criteria for every regressor, from one search that starts at the outcome.

    A regressor is unconfounded when open paths arrive at it only along its own effect.
    """
    if outcome in given:
        return dict.fromkeys(given, "neither")
    search = OpenPathSearch.from_conditioning_set(dag, given)
    tree = search.build_tree([outcome])
    exited_upward = {state[0] for state in tree if search.can_exit_against_arrow(state)}
    causes = dag.find_ancestors([outcome])
    adjusted_descendants = given & dag.find_descendants([outcome])

    def interpret_node(node: str) -> CoefficientMeaning:
        if (node, True) in tree:
            return "neither"
        open_children = exited_upward.intersection(dag.get_children(node))
        causal_children = causes.intersection(dag.get_children(node))
        total = open_children <= causal_children and causal_children.isdisjoint(
            search.open_colliders
        )
        if open_children <= {outcome} and not adjusted_descendants:
            return "both" if total else "direct"
        return "total" if total else "neither"

    return {node: interpret_node(node) for node in given}
