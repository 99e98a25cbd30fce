"""scikit-learn estimators as outcome and propensity models. scikit-learn is imported on use."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from pydantic import Field, field_validator
lazy from sklearn.base import clone, is_classifier

from truedag.estimation.design.groups import get_groups
from truedag.estimation.design.model_data import ModelData
from truedag.estimation.estimates import Failure
from truedag.estimators.base import EstimatorOptions
from truedag.estimators.binary_exposure import is_binary
from truedag.estimators.formula_estimator import create_generators
from truedag.language.values import Array

_FOLD_COUNT = 5
_ROLES = ("outcome", "propensity")
_STREAM_KEY = 2


class LearnerOptions(EstimatorOptions):
    """The keys of the estimators that accept a learner."""

    learner: Any = Field(
        default=None,
        description='A scikit-learn estimator, or {"outcome": …, "propensity": …}. Python only.',
    )

    @field_validator("learner")
    @classmethod
    def _validate_learner(cls, value: Any) -> Any:
        learners = value if isinstance(value, Mapping) else {"outcome": value}
        for role, learner in learners.items():
            if role not in _ROLES:
                raise ValueError(f'takes the keys "outcome" and "propensity", not "{role}"')
            is_estimator = all(hasattr(learner, name) for name in ("fit", "predict", "get_params"))
            if learner is not None and (isinstance(learner, type) or not is_estimator):
                raise ValueError("must be an instance of a scikit-learn estimator, in Python")
        return value

    def get_learner(self, role: str) -> Any:
        """Return the learner of `role`, "outcome" or "propensity"; None if there is none."""
        return self.learner.get(role) if isinstance(self.learner, Mapping) else self.learner


@dataclass(frozen=True)
class LearnedPredictions:
    """A learner's predictions.

    Attributes
    ----------
    values
        Shape (designs, replicates, rows); 0 in rows that are not fitted.
    failure
        `Failure.RAISED` in the replicates where the learner raised an exception.
    detail
        The first exception.
    """

    values: Array
    failure: Array
    detail: str


def accepts_response(learner: Any, data: ModelData) -> bool:
    """Whether `learner` can fit the response of `data`: a classifier needs 0 and 1."""
    return not is_classifier(learner) or is_binary(data.y)


def predict_with_learner(
    learner: Any,
    data: ModelData,
    matrices: Sequence[Array],
    *,
    training_masks: Sequence[Array] | None = None,
    cross_fit: bool = True,
    cluster: str | None = None,
) -> LearnedPredictions:
    """Fit clones of `learner` to each replicate, with the design's columns as features.

    Parameters
    ----------
    learner
        An unfitted scikit-learn estimator. An unset ``random_state`` follows the study's seed.
    data
        The design, response and weights.
    matrices
        The designs to predict at, each of shape (replicates, columns, rows).
    training_masks
        The rows to train on for each of `matrices`. By default, one model serves all.
    cross_fit
        Whether to predict each of five random folds from the other four.
    cluster
        A column whose groups are not split between folds.
    """
    batch, start = data.frame.batch, int(data.design.has_intercept and len(data.design.columns) > 1)
    count, row_count = batch.replicate_count, batch.row_count
    values, failure, detail = (
        np.zeros((len(matrices), count, row_count)),
        np.zeros(count, np.int8),
        "",
    )
    units = get_groups(batch, cluster).codes if cluster else np.arange(row_count)[None]
    unset = [k for k, v in learner.get_params().items() if k.endswith("random_state") and v is None]
    everything = range(len(matrices))
    tasks = [(data.frame.ones, everything)]
    if training_masks:
        tasks = [(mask, range(j, j + 1)) for j, mask in enumerate(training_masks)]
    for i, generator in enumerate(create_generators(batch, count, _STREAM_KEY)):
        is_fitted, y, features, codes = (
            array[i % len(array)]
            for array in (data.frame.ones > 0, data.y, data.design.matrix, units)
        )
        folds = generator.permutation(codes.max() + 1)[codes] % (_FOLD_COUNT if cross_fit else 1)
        seeded = clone(learner).set_params(**dict.fromkeys(unset, int(generator.integers(2**31))))
        try:
            for fold, (mask, indices) in product(np.unique(folds[is_fitted]), tasks):
                test = is_fitted & (folds == fold)
                train = is_fitted & (mask[i % len(mask)] > 0) & ~(test & cross_fit)
                keywords = {}
                if data.weights is not None:
                    keywords["sample_weight"] = data.weights[i % len(data.weights)][train]
                model = clone(seeded).fit(features[start:, train].T, y[train], **keywords)
                for j in indices:
                    values[j, i, test] = _predict_mean(
                        model, matrices[j][i % len(matrices[j])][start:, test].T
                    )
        except Exception as error:
            failure[i], detail = Failure.RAISED, detail or f"{type(error).__name__}: {error}"
    return LearnedPredictions(values, failure, detail)


def _predict_mean(model: Any, features: Array) -> Any:
    if is_classifier(model):
        return model.predict_proba(features) @ model.classes_
    return np.ravel(model.predict(features))
