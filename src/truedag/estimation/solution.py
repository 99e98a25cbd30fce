"""The output of a solver."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from truedag.estimation.design.model_data import ModelData
from truedag.estimation.estimates import Estimate
from truedag.language.values import Array


@dataclass(eq=False)
class Solution:
    """The coefficients of a batch of fits. The first axis of every array is the replicate.

    Attributes
    ----------
    failure : (replicates,) int8 array
        `Failure` codes, not counting collinearity and separation.
    beta : (replicates, columns) array
        0 for an aliased column.
    root : (replicates, columns, columns) array
        The covariance of `beta` is ``dispersion * root.T @ root``. Unlike the covariance, the root
        keeps its precision when columns have large means or are nearly collinear.
    dispersion : (replicates,) array
    aliased : (replicates, columns) bool array
    edf : (replicates,) array
        The effective degrees of freedom: the rank, reduced by any penalties.
    loglik : (replicates,) array, or a callable that computes it
    extra_parameter_count : int
        The number of other parameters that AIC counts.
    null_directions, separation_directions : (replicates, columns, columns) array or None
        Each row is a direction in which `beta` is undetermined, by collinearity or by separation.
        None if the batch has no such direction.
    parameters : mapping of str to Estimate
        Fitted parameters other than coefficients and sigma.
    smooth_edf : mapping of str to (replicates,) array
    eta : (replicates, rows) array or None
        The linear predictor, if the solver computed it.
    coupling : (replicates, columns) array or None
        The response of `beta` to the score of a dispersion parameter that is not orthogonal to it.
    single_precision : (ModelData, array) or None
        The data and the linear predictor in float32, if that is accurate enough for predictions.
    """

    failure: Array
    beta: Array
    root: Array
    dispersion: Array
    aliased: Array
    edf: Array
    loglik: Array | Callable[[], Array]
    extra_parameter_count: int = 0
    null_directions: Array | None = None
    separation_directions: Array | None = None
    parameters: Mapping[str, Estimate] = field(default_factory=dict)
    smooth_edf: Mapping[str, Array] = field(default_factory=dict)
    eta: Array | None = None
    coupling: Array | None = None
    single_precision: tuple[ModelData, Array] | None = None

    @property
    def is_regular(self) -> bool:
        """Whether no replicate has collinearity or separation."""
        return self.null_directions is None and self.separation_directions is None

    def replace_replicates(self, indices: Array, other: Solution) -> Solution:
        """Return a solution with those of `other` at `indices`. Neither may have `parameters`."""
        arrays: dict[str, Any] = {}
        for name, values in vars(other).items():
            if isinstance(values, np.ndarray) and name not in ("eta", "loglik"):
                current = getattr(self, name)
                shape = (len(self.failure), *values.shape[1:])
                arrays[name] = np.zeros(shape) if current is None else current.copy()
                arrays[name][indices] = values

        def merge_logliks() -> Array:
            loglik = self.compute_loglik().copy()
            loglik[indices] = other.compute_loglik()
            return loglik

        return replace(self, **arrays, loglik=merge_logliks, eta=None, single_precision=None)

    @np.errstate(all="ignore")
    def compute_loglik(self) -> Array:
        """Return the log-likelihood."""
        return self.loglik() if callable(self.loglik) else self.loglik

    @property
    def diverging(self) -> Array:
        """Whether each coefficient has no finite estimate, as (replicates, columns)."""
        if self.separation_directions is None:
            return np.zeros_like(self.aliased)
        return np.asarray(self.separation_directions.any(1))
