"""Noise that is correlated along a series."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
lazy from scipy.linalg import solve_discrete_lyapunov
lazy from scipy.linalg.lapack import dtbtrs

from truedag.distributions.base import NOT_NEGATIVE, ONE, Constraint, Parameter, Process
from truedag.language.syntax import ListOf
from truedag.language.values import Array


def solve_autoregression(forcing: Array, weights: Array) -> Array:
    """Solve y[t] = forcing[t] + sum over k of weights[k] @ y[t - k], from y = 0 before the start.

    `forcing` is (..., steps, variables) and `weights[0]` is strictly lower triangular. The
    recursion is then one banded triangular system, which LAPACK solves for all series at once.
    """
    steps, width = forcing.shape[-2:]
    band = np.zeros((len(weights) * width, steps * width), order="F")
    for k, child, parent in zip(*np.nonzero(weights), strict=True):
        band[k * width + child - parent, parent::width] = -weights[k, child, parent]
    solution, _ = dtbtrs(band, forcing.reshape(-1, steps * width).T, uplo="L", diag="U")
    return np.asarray(solution.T.reshape(forcing.shape))


def compute_spectral_radius(weights: Array) -> float:
    """Return the factor by which `solve_autoregression` multiplies a shock at each late step."""
    width = weights.shape[1]
    if len(weights) < 2:
        return 0.0
    companion = np.eye((len(weights) - 1) * width, k=-width)
    companion[:width] = np.linalg.solve(np.eye(width) - weights[0], np.hstack(list(weights[1:])))
    return float(np.abs(np.linalg.eigvals(companion)).max())


def _build_lag_weights(ar: tuple[float, ...]) -> Array:
    return np.array([0.0, *ar]).reshape(-1, 1, 1)


def _generate_arma(
    normals: Callable[[int], Array], ar: tuple[float, ...], ma: tuple[float, ...], sd: float
) -> Array:
    order = max(len(ar), len(ma), 1)
    phi, theta = (np.pad(np.array(part, float), (0, order - len(part))) for part in (ar, ma))
    draws = normals(order) * sd
    start, shocks = draws[..., :order], draws[..., order:]
    forcing = shocks.copy()
    for k, weight in enumerate(ma, 1):
        forcing[..., k:] += weight * shocks[..., :-k]
    # What the unseen past adds to the first rows, drawn from its stationary distribution.
    transition = np.eye(order, k=1)
    transition[:, 0] += phi
    values, vectors = np.linalg.eigh(
        solve_discrete_lyapunov(transition, np.outer(phi + theta, phi + theta))
    )
    past = start @ (vectors * np.sqrt(np.maximum(values, 0))) @ vectors.T
    forcing[..., :order] += past[..., : forcing.shape[-1]]
    return solve_autoregression(forcing[..., None], _build_lag_weights(ar))[..., 0]


def _generate_ar1(normals: Callable[[int], Array], rho: float, sd: float) -> Array:
    forcing = normals(0) * sd
    forcing[..., 0] /= math.sqrt(1 - rho * rho)
    return solve_autoregression(forcing[..., None], _build_lag_weights((rho,)))[..., 0]


def _is_stationary(ar: tuple[Any, ...], *_: Any) -> bool:
    return compute_spectral_radius(_build_lag_weights(ar)) < 1 - 1e-9


_SD = Parameter("sd", NOT_NEGATIVE, ONE)
_DEFINITIONS = (
    Process(
        name="ar1",
        parameters=(Parameter("rho"), _SD),
        summary="autoregressive noise, stationary from the first row; sd is the innovation's",
        mean="0",
        variance="sd^2 / (1 - rho^2)",
        constraint=Constraint(
            lambda rho, sd: abs(rho) < 1,
            "this rho makes the process explosive, not stationary",
            "Keep rho strictly between -1 and 1, or use random_walk().",
        ),
        generate=_generate_ar1,
        orders=lambda rho, sd: (int(rho != 0), 0),
    ),
    Process(
        name="arma",
        parameters=(
            Parameter("ar", is_list=True),
            Parameter("ma", default=ListOf(()), is_list=True),
            _SD,
        ),
        summary="autoregressive moving-average noise, stationary from the first row",
        mean="0",
        constraint=Constraint(
            _is_stationary,
            "these ar coefficients make the process explosive, not stationary",
            "Make them smaller, or use random_walk().",
        ),
        generate=_generate_arma,
        orders=lambda ar, ma, sd: (len(ar), len(ma)),
    ),
    Process(
        name="random_walk",
        parameters=(_SD,),
        summary="the running sum of normal steps",
        mean="0",
        generate=lambda normals, sd: np.cumsum(normals(0) * sd, axis=-1),
        orders=lambda sd: (1, 0),
    ),
)

PROCESSES: Mapping[str, Process] = {entry.name: entry for entry in _DEFINITIONS}
