"""The conditional independencies that a graph implies, which data can test."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import combinations

from truedag.graph.dag import Dag
from truedag.graph.separators import iterate_minimal_separators


@dataclass(frozen=True)
class Independence:
    """The statement that `x` and `y` are independent conditional on `given`."""

    x: str
    y: str
    given: tuple[str, ...] = ()

    def __str__(self) -> str:
        pair = f"{self.x} ⊥ {self.y}"
        return f"{pair} | {', '.join(self.given)}" if self.given else pair


def iterate_independencies(dag: Dag, selected: Iterable[str] = ()) -> Iterator[Independence]:
    """Yield one statement for each minimal observed separator of each pair of observed nodes.

    Names are sorted, within pairs and within `given`. The statements are conditional on the
    `selected` nodes, and do not list them.
    """
    selection = frozenset(dag.require_nodes(selected))
    observed = dag.observed - selection
    return (
        Independence(x, y, tuple(sorted(given - selection)))
        for x, y in combinations(sorted(observed), 2)
        if y not in dag.get_children(x) and y not in dag.get_parents(x)
        for given in iterate_minimal_separators(dag, [x], y, observed, selection)
    )
