"""Nodes defined by Python functions, which are called once per data set with 1-D arrays."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from truedag.errors import TruedagError
from truedag.language.functions import Function, UserFunctionCall
from truedag.language.syntax import Expr, Name
from truedag.language.values import Array, Column, Factor
from truedag.simulation.state import EquationEvaluator, VariableTypes
from truedag.spec.nodes import Node


@dataclass(frozen=True, eq=False)
class PythonNode:
    """Adapts a node's Python function to batches of replicates."""

    node: Node
    params: Mapping[str, Any]
    variable_types: VariableTypes

    def evaluate_column(self, evaluator: EquationEvaluator) -> Column:
        """Call the function for each replicate of the evaluator's state."""
        node, streams = self.node, evaluator.state.streams
        parents = {
            reference.name: evaluator.reduce_to_groups(evaluator(Name(reference.name)))
            for reference in node.references
        }
        shape = (streams.count, evaluator.width)
        generators = [
            rng for rng, rows in streams.iterate_generators(repr(node.name)) for _ in rows
        ]
        return evaluator.expand_to_rows(self._call_per_replicate(parents, shape, generators))

    def to_expression(self) -> Expr:
        """Wrap a deterministic function as an expression that any evaluator can run."""
        names = [reference.name for reference in self.node.references]
        definition = Function(self._apply_to_columns, dict.fromkeys(names), "")
        return UserFunctionCall(self.node.name, tuple(map(Name, names)), definition=definition)

    def _apply_to_columns(self, *columns: Array) -> Column:
        parents = {
            reference.name: column
            for reference, column in zip(self.node.references, columns, strict=True)
        }
        shape = np.broadcast_shapes(*(np.shape(column) for column in columns), (1, 1))
        return self._call_per_replicate(parents, shape, [None] * shape[0])

    def _call_per_replicate(
        self, parents: Mapping[str, Column], shape: tuple[int, ...], generators: list[Any]
    ) -> Column:
        node = self.node
        assert node.function
        # Copy the arguments, because the function may modify them in place.
        rows = {
            name: np.array(np.broadcast_to(self._to_argument_array(name, c), shape))
            for name, c in parents.items()
        }
        fixed = {name: self.params.get(name, shape[1]) for name in node.arguments}
        results = []
        for i, rng in enumerate(generators):
            keywords = fixed | ({"rng": rng} if "rng" in fixed else {})
            try:
                result = node.function(**(keywords | {name: row[i] for name, row in rows.items()}))
            except Exception as error:
                message = f"node {node.name}: its function raised {type(error).__name__}: {error}"
                raise TruedagError(message) from error
            results.append(self._validate_result(np.asarray(result), shape[1]))
        values = np.stack(results)
        if values.dtype.kind in "biuf":
            return values.astype(float, copy=False)
        return self._encode_factor(values.astype(str))

    def _to_argument_array(self, name: str, column: Column) -> Array:
        if isinstance(column, Factor):
            return np.asarray(np.array(column.levels)[column.codes])
        is_integer = (
            name in self.variable_types
            and self.variable_types[name].is_integer
            and np.all(column % 1 == 0)
        )
        return np.asarray(column, np.int64 if is_integer else float)

    def _validate_result(self, result: Array, size: int) -> Array:
        if result.ndim == 0 and "rng" in self.node.arguments:
            problem, hint = "one value, which every row would share", "Pass size to rng."
        elif result.shape not in ((), (size,)):
            problem, hint = f"the shape {result.shape}", f"Return {size} values, one a row."
        elif result.dtype.kind not in "biufU" and not all(isinstance(x, str) for x in result.flat):
            problem, hint = "neither numbers nor strings", "Return an array."
        else:
            return result if result.ndim else np.full(size, result)
        raise TruedagError(f"node {self.node.name}: its function returned {problem}", hint=hint)

    def _encode_factor(self, labels: Array) -> Factor:
        unique_labels, codes = np.unique(labels, return_inverse=True)
        levels, known_type = tuple(unique_labels.tolist()), self.variable_types.get(self.node.name)
        if known_type and known_type.levels and (new := {*levels} - {*known_type.levels}):
            raise TruedagError(
                f"node {self.node.name}: the level {min(new)} is too rare to be found beforehand",
                hint="Write the node as an equation, with categorical().",
            )
        return Factor(codes.reshape(labels.shape), levels)
