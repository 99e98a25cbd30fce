"""Regressors that a spec's equations suggest for a node's conditional mean.

They only extend the basis of a test, so a wrong equation costs a little power and no validity.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress

import numpy as np

from truedag.errors import TruedagError
from truedag.estimation.formula.references import VariableReference
from truedag.language.evaluate import Evaluator
from truedag.language.syntax import Call, Name, walk_tree
from truedag.language.values import Array, Column, Value
from truedag.spec.algebra import build_mean_expression
from truedag.spec.equations import Draw, is_constant, match_reference
from truedag.spec.model import Spec


class _NoiselessEvaluator(Evaluator):
    """Evaluates equations with draws at their means, and with unknown variables at 0."""

    def __init__(self, given: Mapping[VariableReference, Column]) -> None:
        self.given = given
        self.node_values: dict[str, Value] = {
            reference.name: column for reference, column in given.items() if reference.is_same_row
        }
        super().__init__(self.node_values)

    def evaluate_name(self, expr: Name) -> Value:
        return self.node_values.get(expr.name, 0.0)

    def evaluate_call(self, expr: Call) -> Value:
        if reference := match_reference(expr):
            return self.given.get(reference, 0.0)
        if isinstance(expr, Draw):
            return 0.0 if expr.source.mean is None else self(build_mean_expression(expr))
        if expr.function in ("standardize", "center"):
            values = self.evaluate_number(expr.arguments[0])
            sd = np.std(values) if expr.function == "standardize" else 1
            return np.asarray((values - np.mean(values)) / (sd or 1))
        return super().evaluate_call(expr)


def generate_equation_features(
    spec: Spec, names: tuple[str, ...], given: Mapping[VariableReference, Column]
) -> Iterator[Array]:
    """Yield each subexpression's values between `given` and `names`, nearest to `names` first."""
    if spec.source_graph or not given:
        return
    evaluator = _NoiselessEvaluator(given)
    intermediate = spec.dag.find_ancestors(names, avoid=[*evaluator.node_values]).difference(
        evaluator.node_values
    )
    order = [
        spec.nodes[name]
        for name in spec.variable_types
        if name in intermediate and name in spec.nodes
    ]
    for node in order:
        with suppress(TruedagError):  # such as a Python function, or a level that was a number
            evaluator.node_values[node.name] = evaluator(node.equation)
    for part in dict.fromkeys(
        part for node in reversed(order) for part in walk_tree(node.equation)
    ):
        if not (is_constant(part) or match_reference(part)):
            with suppress(TruedagError):
                values = evaluator(part)
                if isinstance(values, np.ndarray) and values.size > 1 and np.isfinite(values).all():
                    yield values[0]
