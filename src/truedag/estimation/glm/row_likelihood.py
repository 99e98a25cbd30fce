"""Likelihoods in which each row depends on several linear predictors."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, override

import numpy as np

from truedag.errors import TruedagError
from truedag.estimation.batch import Batch
from truedag.estimation.design.matrix import Design
from truedag.estimation.design.model_data import ModelData
from truedag.estimation.estimates import Estimate, Failure, add_failure
from truedag.estimation.linalg.cross_products import select_replicates, sum_weighted_rows
from truedag.estimation.linalg.elimination import (
    multiply_vectors,
)
from truedag.estimation.linalg.orthogonalization import Orthogonalization, orthogonalize_columns
from truedag.estimation.maximization import (
    LocalModel,
    Maximum,
    choose_tolerance,
    maximize_likelihood,
)
from truedag.estimation.regression_fit import RegressionFit
from truedag.estimation.solution import Solution
from truedag.language.values import Array

_MIN_TOLERANCE = 1e-11  # the rounding error of the score in theta


class Predictor(NamedTuple):
    """A linear predictor: ``parameters[:, block] @ matrix + offset``.

    Attributes
    ----------
    matrix : (replicates or 1, columns, rows) array
    block : slice
    offset : (replicates or 1, rows) array or None
    """

    matrix: Array
    block: slice
    offset: Array | None = None

    def evaluate_at(self, parameters: Array) -> Array:
        """Return the (replicates, rows) values at (replicates, parameters) `parameters`."""
        values = (parameters[:, None, self.block] @ self.matrix)[:, 0]
        return values if self.offset is None else values + self.offset


class RowDerivatives(NamedTuple):
    """Each row's log density, with its derivatives by the linear predictors.

    Attributes
    ----------
    log_density : (replicates, rows) array
    scores : sequence of (replicates, rows) array
    information : mapping of (int, int) to (replicates, rows) array
        The negated second derivative for each pair of predictors (i, j) with i <= j.
    """

    log_density: Array
    scores: Sequence[Array]
    information: Mapping[tuple[int, int], Array]


@dataclass(frozen=True, eq=False)
class Likelihood:
    """A weighted sum over rows of a log density.

    Attributes
    ----------
    predictors : sequence of Predictor
    differentiate_rows : callable
        From `y` and the value of each predictor to `RowDerivatives`, finite in masked rows.
    y, weights : (replicates or 1, rows) array
    """

    predictors: Sequence[Predictor]
    differentiate_rows: Callable[..., RowDerivatives]
    y: Array
    weights: Array

    def select_replicates(self, indices: Array) -> Likelihood:
        """Return the likelihood of the replicates in `indices`."""
        predictors = [
            Predictor(
                select_replicates(matrix, indices),
                block,
                None if offset is None else select_replicates(offset, indices),
            )
            for matrix, block, offset in self.predictors
        ]
        y, weights = (select_replicates(values, indices) for values in (self.y, self.weights))
        return Likelihood(predictors, self.differentiate_rows, y, weights)

    def evaluate_rows(self, parameters: Array) -> RowDerivatives:
        """Return each row's log density and derivatives at `parameters`."""
        values = (predictor.evaluate_at(parameters) for predictor in self.predictors)
        return self.differentiate_rows(self.y, *values)

    def compute_scores(self, rows: RowDerivatives, size: int) -> Array:
        """Return each row's weighted score for all `size` parameters: (replicates, size, rows)."""
        scores = np.zeros((len(rows.log_density), size, self.y.shape[1]))
        for (matrix, block, _), score in zip(self.predictors, rows.scores, strict=True):
            weighted: Array = score * self.weights
            products: Array = matrix * weighted[:, None]
            scores[:, block] += products
        return scores

    def sum_derivatives(self, parameters: Array) -> tuple[Array, Array, Array]:
        """Return the log-likelihood, its gradient and the observed information."""
        rows, (count, size) = self.evaluate_rows(parameters), parameters.shape
        gradient, information = np.zeros((count, size)), np.zeros((count, size, size))
        for (matrix, block, _), score in zip(self.predictors, rows.scores, strict=True):
            gradient[:, block] += sum_weighted_rows(matrix, score * self.weights)
        for (i, j), values in rows.information.items():
            left, right = self.predictors[i], self.predictors[j]
            products = left.matrix * (values * self.weights)[:, None] @ right.matrix.mT
            information[:, left.block, right.block] += products
            if i != j:
                information[:, right.block, left.block] += products.mT
        return np.vecdot(rows.log_density, self.weights), gradient, information


@dataclass(frozen=True, eq=False)
class _ScaledLikelihood:
    """A likelihood in the working parameters ``(parameters - origin) / scale``."""

    likelihood: Likelihood
    origin: Array
    scale: Array

    def evaluate_at(self, parameters: Array) -> LocalModel:
        scale = self.scale
        loglik, score, information = self.likelihood.sum_derivatives(
            self.origin + parameters * scale
        )
        return LocalModel(loglik, score * scale, information * scale[:, None] * scale[:, :, None])

    def select_replicates(self, indices: Array) -> _ScaledLikelihood:
        likelihood = self.likelihood.select_replicates(indices)
        return _ScaledLikelihood(likelihood, self.origin[indices], self.scale[indices])


def maximize_free_parameters(
    likelihood: Likelihood, start: Array, is_free: Array, batch: Batch
) -> Maximum:
    """Maximize `likelihood` in each replicate of `batch`.

    Parameters
    ----------
    likelihood : Likelihood
    start : (replicates, parameters) array
    is_free : (replicates, parameters) bool array
        The other parameters keep their starting values.
    batch : Batch
        It determines the tolerance.

    Returns
    -------
    Maximum
    """
    magnitudes = np.zeros(start.shape)
    for matrix, block, _ in likelihood.predictors:
        magnitudes[:, block] = np.fmax(magnitudes[:, block], np.abs(matrix).max(-1))
    scale = is_free / np.where(magnitudes > 0, magnitudes, np.inf)
    scaled = _ScaledLikelihood(likelihood, start, scale)
    tolerance = max(choose_tolerance(batch), _MIN_TOLERANCE)
    maximum = maximize_likelihood(scaled, np.zeros(start.shape), tolerance, max_iterations=200)
    return replace(
        maximum,
        parameters=start + maximum.parameters * scale,
        root=maximum.root * scale[:, None],
        divergence=maximum.divergence * scale,
    )


def decompose_design(design: Design, weights: Array) -> Orthogonalization:
    """Find the aliased columns of `design` among the rows with nonzero `weights`."""
    matrix = design.matrix
    products = matrix * weights[:, None] @ matrix.mT
    return orthogonalize_columns(products, design.columns, weights, design.has_intercept)


def build_solution(
    data: ModelData,
    maximum: Maximum,
    is_free: Array,
    null_directions: Array | None,
    parameter_names: Sequence[str],
) -> Solution:
    """Convert a maximum whose leading parameters are the coefficients of `data.design`.

    Parameters
    ----------
    data : ModelData
    maximum : Maximum
    is_free : (replicates, parameters) bool array
    null_directions : array or None
        As in `Solution`.
    parameter_names : sequence of str
        The names of the parameters that follow the coefficients.

    Returns
    -------
    Solution
        Its `root` is not square: it has a row for every parameter.
    """
    (count, size), width = is_free.shape, len(data.design.columns)
    failure = np.where(maximum.converged, 0, Failure.NO_CONVERGENCE).astype(np.int8)
    failure[np.broadcast_to(data.frame.row_counts <= is_free.sum(1), count)] = Failure.TOO_FEW_ROWS
    is_defined = is_free & (maximum.divergence == 0)
    values = np.where(is_defined, maximum.parameters, np.nan)
    errors = np.where(is_defined, np.linalg.norm(maximum.root, axis=1), np.nan)
    direction = maximum.divergence[:, None, :width]
    return Solution(
        add_failure(failure, ~np.isfinite(maximum.loglik), Failure.NOT_FINITE),
        beta=maximum.parameters[:, :width],
        root=maximum.root[:, :, :width],
        dispersion=np.ones(count),
        aliased=~is_free[:, :width],
        edf=is_free.sum(1),
        loglik=maximum.loglik,
        null_directions=null_directions,
        separation_directions=direction if direction.any() else None,
        parameters={
            name: Estimate(values[:, j], errors[:, j])
            for j, name in zip(range(width, size), parameter_names, strict=False)
        },
    )


@dataclass(eq=False, kw_only=True)
class LikelihoodFit(RegressionFit):
    """A fit of a `Likelihood`. A gradient may cover all parameters, or the leading ones.

    Attributes
    ----------
    likelihood : Likelihood
    maximum : Maximum
    """

    likelihood: Likelihood
    maximum: Maximum

    @abstractmethod
    def compute_moments(self) -> tuple[Array, Array]:
        """Return each row's fitted mean and variance."""

    @property
    @override
    def mean(self) -> Array:
        return self.data.fill_masked(self.compute_moments()[0], np.nan)

    @property
    @override
    def deviance(self) -> Array:
        return -2 * self.loglik

    @override
    def compute_residuals(
        self, kind: Literal["response", "pearson", "deviance"] = "response"
    ) -> Array:
        if kind == "deviance":
            message = f"the {self.family.name} family has no deviance residuals"
            raise TruedagError(message, None, "Use response or pearson residuals.")
        residuals = self.data.y - self.mean
        if kind == "response":
            return residuals
        return residuals * np.sqrt(self.likelihood.weights / self.compute_moments()[1])

    @cached_property
    @np.errstate(all="ignore")
    def _rows(self) -> RowDerivatives:
        return self.likelihood.evaluate_rows(self.maximum.parameters)

    @cached_property
    @np.errstate(all="ignore")
    @override
    def leverage(self) -> Array:
        """Each row's share of the observed information, trace(H⁻¹ Hᵢ), limited to [0, 0.9]."""
        root = self.maximum.root
        whitened = [root[:, :, block] @ matrix for matrix, block, _ in self.likelihood.predictors]
        leverage = sum(
            (1 + (i != j)) * values * np.einsum("rkn,rkn->rn", whitened[i], whitened[j])
            for (i, j), values in self._rows.information.items()
        )
        return np.clip(leverage * self.likelihood.weights, 0, 0.9)

    @cached_property
    @override
    def parameters(self) -> dict[str, Estimate]:
        estimates, width = dict(self.solution.parameters), len(self.names)
        if self.se_type != "model":
            size = self.maximum.parameters.shape[1]
            for j, (name, estimate) in enumerate(self.solution.parameters.items(), width):
                se = np.sqrt(self.compute_variance(contrast := np.eye(1, size, j)))
                estimates[name] = Estimate(
                    estimate.value, se + 0 * estimate.se, self.compute_df(contrast)
                )
        return estimates

    @np.errstate(all="ignore")
    @override
    def compute_influence(self, contrasts: Array, levels: Array | None = None) -> Array:
        root = self.maximum.root
        scores = self.likelihood.compute_scores(self._rows, root.shape[1])
        influence = contrasts @ root[:, :, : contrasts.shape[-1]].mT @ root @ scores
        return influence / (1 - self.leverage[:, None]) if self.se_type == "hc3" else influence

    @override
    def compute_variance(
        self, gradient: Array, influence: Array | None = None, linear_predictor_gradient: Any = None
    ) -> Array:
        if self.se_type != "model":
            return super().compute_variance(gradient, influence)
        whitened = multiply_vectors(self.maximum.root[:, :, : gradient.shape[1]], gradient)
        variance = np.vecdot(whitened, whitened)
        return variance + (0 if influence is None else self.dependence.compute_variance(influence))
