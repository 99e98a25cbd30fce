"""Goodnight's sweep operator: least squares on any subset of columns, from one cross-product.

A tableau starts as [X y]'[X y], scaled to a diagonal of about 1. With the columns S swept in, it
holds -(X'X)⁻¹ at (S, S), the coefficients at (S, y), and the residuals' cross-products elsewhere.
The first axis runs over independent problems.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from truedag.estimation.linalg.elimination import view_diagonal
from truedag.language.values import Array

ALIASING_TOLERANCE = 1e-10  # a column with a smaller residual sum of squares cannot enter


def toggle_column(tableau: Array, column: int | Array, mask: Array | bool = True) -> Array:
    """Sweep `column` in or out, in place, where `mask` is true; return where it moved."""
    problems = np.arange(len(tableau))
    row = tableau[problems, column]
    pivot = row[problems, column]
    is_toggled: Array = mask & (np.abs(pivot) > ALIASING_TOLERANCE)
    inverse = 1 / np.where(is_toggled, pivot, np.inf)
    tableau -= row[:, :, None] * (row * inverse[:, None])[:, None, :]
    swept = row * np.abs(inverse)[:, None]
    swept[problems, column] = -inverse
    tableau[problems, column] = tableau[problems, :, column] = np.where(
        is_toggled[:, None], swept, row
    )
    return is_toggled


def sweep_to_subset(tableau: Array, subset: Array) -> None:
    """Sweep in place until the columns in the mask `subset` are swept in or aliased."""
    pivots = view_diagonal(tableau)[:, :-1]
    for _ in range(2 * pivots.shape[1]):
        leaving = ~subset & (pivots < -ALIASING_TOLERANCE)
        pending = np.where(
            leaving.any(1, keepdims=True), leaving, subset & (pivots > ALIASING_TOLERANCE)
        )
        moving = np.asarray(pending.any(1))
        if not moving.any():
            return
        if moving.mean() > 0.5:
            toggle_column(tableau, pending.argmax(1), moving)
        else:
            active = tableau[moving]
            toggle_column(active, pending[moving].argmax(1))
            tableau[moving] = active


def sweep_columns(products: Array, columns: Iterable[int]) -> Array:
    """Return a copy of `products` with `columns` swept in."""
    tableau = products.copy()
    for column in columns:
        toggle_column(tableau, column)
    return tableau


def get_swept_mask(tableau: Array) -> Array:
    """Return the mask of the columns of X that are swept in."""
    result: Array = tableau.diagonal(0, -2, -1)[..., :-1] < -ALIASING_TOLERANCE
    return result


class TermMoves:
    """The effects of dropping each kept term, and of adding each other term.

    Parameters
    ----------
    terms
        Each term's column indices. Terms of equal width are evaluated together.
    """

    def __init__(self, terms: Sequence[Array]) -> None:
        """Group `terms` by width."""
        widths = np.array([len(columns) for columns in terms])
        groups = (np.flatnonzero(widths == width) for width in np.unique(widths))
        self.groups = [
            (indices, np.array([[*terms[t], -1] for t in indices.tolist()]).T) for indices in groups
        ]

    def evaluate_moves(self, tableau: Array, kept: Array) -> tuple[Array, Array]:
        """Return each move's residual sum of squares and change in rank, as (problems, terms)."""
        rss, rank = np.empty(kept.T.shape), np.zeros(kept.T.shape)
        for indices, columns in self.groups:
            block = tableau.transpose(1, 2, 0)[columns[:, None], columns]
            direction = np.where(kept.T[indices], -1.0, 1.0)
            while len(block) > 1:
                moves = direction * block[0, 0] > ALIASING_TOLERANCE
                rank[indices] += direction * moves
                slopes = block[0, 1:] / np.where(moves, block[0, 0], np.inf)
                block = block[1:, 1:] - block[1:, :1] * slopes
            rss[indices] = block[0, 0]
        return rss.T, rank.T
