"""The input of a solver."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from truedag.estimation.design.matrix import Design
from truedag.estimation.design.model_frame import ModelFrame
from truedag.estimation.linalg.precision import match_precision
from truedag.language.values import Array


@dataclass(eq=False)
class ModelData:
    """A design with its response and weights, all of which are 0 in rows that are not fitted.

    Attributes
    ----------
    design : Design
    y : (replicates or 1, rows) array
        The response; a proportion for cbind().
    weights : array or None
        The prior weights, multiplied by any `trials`.
    trials : array or None
        The totals of a cbind() response.
    response_key : str or None
        The name of the response, if it is a plain variable.
    """

    design: Design
    y: Array
    weights: Array | None = None
    trials: Array | None = None
    response_key: str | None = None

    @property
    def frame(self) -> ModelFrame:
        """The fitted rows."""
        return self.design.frame

    @property
    def prior_weights(self) -> Array | None:
        """Each row's weight, with 0 for rows that are not fitted; None if all are 1."""
        if self.weights is None and self.frame.mask is not None:
            return self.frame.ones
        return self.weights

    def compute_rank(self, aliased: Array) -> Array:
        """Count the coefficients that are not `aliased`, including absorbed intercepts."""
        rank: Array = aliased.shape[1] - aliased.sum(1)
        absorbed = self.design.absorbed_groups
        return rank if absorbed is None else rank + absorbed.count_nonempty(self.prior_weights)

    def sum_weighted(self, values: Array) -> Array:
        """Sum `values` over the fitted rows with the prior weights; other rows must be finite."""
        weights = self.frame.ones if self.weights is None else self.weights
        return np.vecdot(values, match_precision(weights, values))

    def select_replicates(self, indices: Array) -> ModelData:
        """Return the data of some replicates, for a solver. The design must absorb no factor."""
        design, frame = self.design, self.frame
        inputs: list[Any] = [self.y, self.weights, self.trials, design.offset, frame.mask]
        y, weights, trials, offset, mask, *columns = (
            values if values is None or len(values) == 1 else values[indices]
            for values in inputs + design.columns
        )
        design = replace(
            design,
            frame=ModelFrame(frame.batch, mask, {}),
            columns=columns,
            cache_keys=[None] * len(columns),
            offset=offset,
        )
        return ModelData(design, y, weights, trials)

    def fill_masked(self, values: Array, fill_value: float) -> Array:
        """Return `values` with `fill_value` in the rows that are not fitted."""
        return values if self.frame.mask is None else np.where(self.frame.mask, values, fill_value)
