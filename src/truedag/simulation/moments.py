"""Exact means and covariances, for nodes that are linear in independent draws."""

from collections.abc import Sequence

import numpy as np

from truedag.language.syntax import Expr
from truedag.language.values import Array
from truedag.spec.algebra import evaluate_moment, to_affine_form
from truedag.spec.equations import Draw, find_draws


class LinearMoments:
    """Represents each linear node as its mean plus loadings on unit-variance draws."""

    def __init__(self) -> None:
        self.means: dict[str, float] = {}
        self.loadings: dict[str, Array] = {}
        self.stream_indices: dict[str, int] = {}

    def add_node(self, name: str, expr: Expr) -> None:
        """Record a node's moments if it is linear. Its parents must have been added."""
        if moments := self.compute_moments(expr):
            self.means[name], self.loadings[name] = moments

    def compute_moments(self, expr: Expr) -> tuple[float, Array] | None:
        """Compute an expression's mean and loadings; None unless it is linear in the draws."""
        form = to_affine_form(expr)
        if form is None or form.constant is None:
            return None
        for draw in find_draws(expr):
            self.stream_indices.setdefault(draw.stream, len(self.stream_indices))
        mean, loadings = form.constant, np.zeros(len(self.stream_indices))
        for term, weight in form.weights.items():
            if isinstance(term, Draw):
                if (variance := evaluate_moment(term, term.source.variance)) is None:
                    return None
                loadings[self.stream_indices[term.stream]] += weight * variance**0.5
            elif term.is_same_row and term.name in self.means:
                parent = self.loadings[term.name]
                mean += weight * self.means[term.name]
                loadings[: len(parent)] += weight * parent
            else:
                return None
        return mean, loadings

    def build_loading_matrix(self, names: Sequence[str]) -> Array | None:
        """Build the (names, draws) matrix L with covariance L Lᵀ; None unless all are linear."""
        if any(name not in self.loadings for name in names):
            return None
        rows = np.zeros((len(names), len(self.stream_indices)))
        for row, name in zip(rows, names, strict=True):
            row[: len(self.loadings[name])] = self.loadings[name]
        return rows
