"""Centering and scaling of a linear model's columns, for penalties and priors."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from truedag.estimation.design.model_data import ModelData
from truedag.estimation.linalg.cross_products import (
    compute_cross_products,
    compute_stacked_products,
    select_replicates,
)
from truedag.estimation.linalg.elimination import view_diagonal
from truedag.language.values import Array


@dataclass(frozen=True)
class ScaledDesign:
    """The columns of a design and its response, centered and scaled to unit norm.

    The intercept is first and the response last. A constant column becomes 0.

    Attributes
    ----------
    columns
        The original columns.
    centers, scales
        Shape (replicates, columns). A scaled column is ``(column - center) * scale``.
    products
        The scaled cross-products: a tableau with no column swept in.
    raw_products
        The cross-products of `columns`.
    """

    columns: Sequence[Array]
    centers: Array
    scales: Array
    products: Array
    raw_products: Array

    @classmethod
    def from_model_data(cls, data: ModelData) -> ScaledDesign:
        """Scale the design and the response of `data`, after subtracting any offset."""
        design, weights = data.design, data.weights
        y, key = (
            (data.y, data.response_key) if design.offset is None else (data.y - design.offset, None)
        )
        columns = [*design.columns, y]
        raw = np.ascontiguousarray(
            compute_cross_products(data.frame, columns, [*design.cache_keys, key], weights)
        )
        centers = np.nan_to_num(raw[:, 0] / raw[:, 0, :1])
        centers[:, 0] = 0
        steps = np.tile(np.eye(len(columns)), (len(raw), 1, 1))
        steps[:, :, 0] -= centers
        products = steps @ raw @ steps.mT
        # A mean that is large relative to the sd causes cancellation: center the rows instead.
        if len(
            imprecise := np.flatnonzero(
                (view_diagonal(products) < 1e-3 * view_diagonal(raw)).any(1)
            )
        ):
            subset = [select_replicates(column, imprecise) for column in columns]
            prior = None if weights is None else select_replicates(weights, imprecise)
            products[imprecise] = compute_stacked_products(subset, prior, steps[imprecise])
        squares = view_diagonal(products)
        scales = np.where(squares > 1e-24 * view_diagonal(raw), squares, np.inf) ** -0.5
        products = np.nan_to_num(products * scales[:, :, None] * scales[:, None])
        return cls(columns, centers, scales, products, raw)

    @cached_property
    def response_norm(self) -> Array:
        """The Euclidean norm of the centered response."""
        return np.where(self.scales[:, -1] > 0, 1 / self.scales[:, -1], 0)

    def unscale_coefficients(self, coefficients: Array) -> Array:
        """Convert `coefficients`, of shape (replicates, columns, draws), to the original units."""
        result: Array = (
            coefficients * (self.scales[:, :-1] * self.response_norm[:, None])[..., None]
        )
        result[:, 0] += self.centers[:, -1:] - (self.centers[:, None, :-1] @ result)[:, 0]
        return result
