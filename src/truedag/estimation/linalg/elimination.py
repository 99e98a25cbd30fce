"""Gaussian elimination on a stack of cross-product matrices.

LAPACK's routines fail a whole batch for one singular matrix, and accept nearly singular ones. They
are used only for wide matrices, and only when every pivot proves sound.
"""

from contextlib import suppress

import numpy as np

from truedag.language.values import Array

_MAX_UNBLOCKED_SIZE = 8
_MAX_SUBSTITUTION_SIZE = 40  # the widest triangle to invert row by row


def view_diagonal(matrices: Array) -> Array:
    """Return a writable view of the diagonals of a stack of `matrices`."""
    view = matrices.diagonal(0, 1, 2)
    view.flags.writeable = matrices.flags.writeable
    return view


def eliminate_columns(matrices: Array, threshold: Array) -> tuple[Array, Array]:
    """Regress each column on those before it: `steps @ matrices @ steps.T` is diag(pivots).

    `steps` is lower triangular with a unit diagonal, and a pivot is a residual sum of squares.
    A column whose pivot is at or under its floor is not used to explain later ones.
    """
    size = matrices.shape[1]
    if size <= _MAX_UNBLOCKED_SIZE:
        return _eliminate_small(matrices, threshold)
    with suppress(np.linalg.LinAlgError):
        lower = np.linalg.cholesky(matrices)
        sizes = view_diagonal(lower).copy()
        if (sizes * sizes > threshold).all():
            lower /= sizes[:, None]
            return _invert_triangular(lower), sizes * sizes
    half = size // 2
    first, leading = eliminate_columns(matrices[:, :half, :half], threshold[:, :half])
    cross = matrices[:, half:, :half] @ first.mT
    usable: Array = leading > threshold[:, :half]
    slopes = cross * np.where(usable, 1 / leading, 0)[:, None]
    second, trailing = eliminate_columns(
        matrices[:, half:, half:] - slopes @ cross.mT, threshold[:, half:]
    )
    steps = np.zeros(matrices.shape)
    steps[:, :half, :half], steps[:, half:, half:] = first, second
    np.negative(
        steps[:, half:, half:] @ slopes @ steps[:, :half, :half], out=steps[:, half:, :half]
    )
    return steps, np.concatenate([leading, trailing], axis=1)


def _invert_triangular(lower: Array) -> Array:
    """Invert lower triangular matrices with a unit diagonal."""
    size, inverse = lower.shape[1], np.zeros(lower.shape)
    if size > _MAX_SUBSTITUTION_SIZE:
        first, last = slice(size // 2), slice(size // 2, None)
        inverse[:, first, first] = leading = _invert_triangular(lower[:, first, first])
        inverse[:, last, last] = trailing = _invert_triangular(lower[:, last, last])
        inverse[:, last, first] = -trailing @ lower[:, last, first] @ leading
        return inverse
    view_diagonal(inverse)[:] = 1
    negated = -lower
    for j in range(1, size):
        row: Array = negated[:, j, None, :j]
        inverse[:, j, None, :j] = row @ inverse[:, :j, :j]
    return inverse


def _eliminate_small(matrices: Array, threshold: Array) -> tuple[Array, Array]:
    # In place and with the replicate last, so that each operation is one long loop. The left part
    # of each row becomes its step while the right part is reduced.
    work = matrices.transpose(1, 2, 0).copy()
    size = len(work)
    pivots = np.empty(work.shape[1:])
    for j in range(size):
        row = work[j]
        pivots[j] = row[j]
        if j + 1 < size:
            slopes = row[j + 1 :] / np.where(row[j] > threshold[:, j], row[j], np.inf)
            row[j] = 1
            work[j + 1 :, j] = 0
            work[j + 1 :] -= slopes[:, None] * row
            row[j + 1 :] = 0
    work[-1, -1] = 1
    return work.transpose(2, 0, 1), pivots.T


def compute_inverse_root(matrices: Array, tolerance: float = 1e-13) -> Array:
    """Return a root such that ``root.T @ root`` is the inverse, omitting aliased columns."""
    threshold = tolerance * view_diagonal(matrices)
    steps, pivots = eliminate_columns(matrices, threshold)
    return normalize_steps(steps, pivots, pivots <= threshold)


def normalize_steps(steps: Array, pivots: Array, is_aliased: Array) -> Array:
    """Scale each row of `steps` to unit variance, and set the aliased ones to 0."""
    return steps / np.sqrt(np.where(is_aliased, np.inf, pivots))[:, :, None]


def multiply_vectors(matrices: Array, vectors: Array) -> Array:
    """Multiply each replicate's matrix by its vector."""
    return (matrices @ vectors[:, :, None])[:, :, 0]
