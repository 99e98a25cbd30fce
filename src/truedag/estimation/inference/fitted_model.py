"""The interface between an outcome model and standardization."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from truedag.estimand.definition import Estimand
from truedag.estimation.design.model_data import ModelData
from truedag.estimation.inference.sandwich import Dependence
from truedag.estimation.linalg.precision import match_precision
from truedag.language.values import Array


@dataclass(eq=False)
class RowAverage:
    """A weighted mean over the rows of each replicate.

    Attributes
    ----------
    weights : (replicates or 1, rows) array
        0 in the rows that are not averaged.
    total : (replicates or 1,) array
        The sum of `weights`.
    is_uniform : bool
        Whether every weight is 1.
    """

    weights: Array
    total: Array
    is_uniform: bool

    def __call__(self, values: Array) -> Array:
        """Average (replicates, rows or 1) `values` over the rows."""
        if values.shape[-1] == 1:
            return values[..., 0]
        total = np.vecdot(values, match_precision(self.weights, values))
        return total / np.where(self.total > 0, self.total, 1)

    def apply_weights(self, values: Array) -> Array:
        """Multiply `values` by the weights."""
        return values if self.is_uniform else values * match_precision(self.weights, values)


class Linearization(NamedTuple):
    """The first-order sampling error of a statistic of a fitted model.

    Attributes
    ----------
    gradient : (replicates or 1, parameters) array
        The derivative with respect to the model's parameters.
    influence : (replicates, rows) array or None
        Each row's centered contribution other than through those parameters.
    linear_predictor_gradient : (replicates, rows) array or None
        The derivative with respect to each row's linear predictor, for absorbed intercepts.
    """

    gradient: Array
    influence: Array | None = None
    linear_predictor_gradient: Array | None = None


class ContrastPrediction(NamedTuple):
    """Each row's predicted summary of the outcome at both ends of a contrast.

    Attributes
    ----------
    low, high : (replicates, rows or 1) array
        Finite in every row. If `low` is None, `high` is each row's effect on the estimand's scale.
    linearize : callable
        ``linearize(low_weights, high_weights)`` returns the `Linearization` of
        ``sum(low_weights * low + high_weights * high)`` over all rows. The weights broadcast to
        (replicates, rows); `low_weights` is None if `low` is.
    failure : (replicates,) int8 array
        The `Failure` codes for this contrast.
    """

    low: Array | None
    high: Array
    linearize: Callable[[Any, Array], Linearization]
    failure: Array


class FittedModel(ABC):
    """An outcome model fitted to a batch, which `standardize_effect` can apply to any estimand.

    Attributes
    ----------
    data : ModelData
        The fitted rows, with their weights.
    """

    data: ModelData

    @property
    def dependence(self) -> Dependence:
        """The correlation structure of the rows; by default, independence."""
        return Dependence()

    @abstractmethod
    def predict_contrast(self, estimand: Estimand, average: RowAverage) -> ContrastPrediction:
        """Predict the estimand's summary for each row at both ends of its contrast.

        Parameters
        ----------
        estimand : Estimand
        average : RowAverage
            The mean over the target population that the caller will take.

        Returns
        -------
        ContrastPrediction
        """

    @abstractmethod
    def compute_influence(self, contrasts: Array) -> Array:
        """Return each row's influence on linear combinations of the parameters.

        Parameters
        ----------
        contrasts : (replicates or 1, k, parameters) array

        Returns
        -------
        (replicates, k, rows) array
        """

    def compute_variance(
        self,
        gradient: Array,
        influence: Array | None = None,
        linear_predictor_gradient: Array | None = None,
    ) -> Array:
        """Return the variance of a statistic, from the fields of its Linearization."""
        total = self.compute_influence(gradient[:, None])[:, 0]
        return self.dependence.compute_variance(total if influence is None else total + influence)

    def compute_df(self, contrast: Array) -> Array | None:
        """Return the degrees of freedom of a t interval for `contrast`; None for a normal one."""
        return self.dependence.df
