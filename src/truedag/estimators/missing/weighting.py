"""Inverse probability weighting of the complete rows."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from truedag.estimand.definition import Estimand
from truedag.estimation.batch import Batch
from truedag.estimation.design.matrix import Design
from truedag.estimation.formula.parser import Formula
from truedag.estimation.regression import Regression
from truedag.estimators.base import EstimatorFit, Feature
from truedag.estimators.formula_estimator import FormulaEstimator, with_robust_errors
from truedag.estimators.missing.base import MissingDataEstimator
from truedag.language.syntax import Expr, Infix, Name
from truedag.language.values import Array, is_missing

_WEIGHT_COLUMN = "`weight"  # no variable's name contains a backquote


class MissingnessWeightedEstimator(MissingDataEstimator):
    """Weights each complete row by 1 / P(complete | the variables that are never missing).

    The probability is a product of one logistic model for each incomplete variable. The sandwich
    takes the weights as known, which is conservative.
    """

    def __init__(self, inner: FormulaEstimator) -> None:
        super().__init__(inner)
        regression = inner.regression
        if regression.formula.random or {Feature.WEIGHTS, Feature.CUSTOM_SE}.intersection(
            inner.capabilities.unsupported
        ):
            subject = "with random effects " if regression.formula.random else ""
            raise inner.build_error(
                f'{subject}does not support sampling weights, which missing = "weight" needs',
                'Set missing = "impute".',
            )
        self.regression = with_robust_errors(regression)
        weights: Expr = Name(_WEIGHT_COLUMN)
        if regression.weights:
            weights = Infix((regression.weights, weights), ("*",))
        weighted = replace(self.regression, weights=weights)
        self.weighted_estimator = type(inner)(weighted, inner.options, inner.location)
        self.weighted_estimator.variable_families = inner.variable_families

    def count_cells(self, design: Design, estimand: Estimand | None) -> int:
        """Delegate to `inner`."""
        return self.inner.count_cells(design, estimand)

    def fit_chunk(
        self, batch: Batch, estimand: Estimand | None, terms: Collection[str]
    ) -> EstimatorFit:
        """Estimate the weights, and fit `inner` with them as sampling weights."""
        incomplete = self.find_incomplete_variables(batch)
        formula = Formula("", Name(_WEIGHT_COLUMN), terms=self.build_predictor_terms(incomplete))
        weights = np.ones((1, batch.row_count))
        for name in incomplete:
            is_observed = ~is_missing(batch.columns[name])
            fit = Regression(formula, "binomial").fit(_add_weight_column(batch, is_observed * 1.0))
            # Under separation the fitted probabilities still converge, to 0 or 1.
            probability = np.nan_to_num(fit.link.compute_mean(fit.eta), nan=1.0)
            weights = weights * is_observed / np.maximum(probability, 1e-12)
        result = self.weighted_estimator.fit(
            _add_weight_column(batch, weights), estimand and replace(estimand, weighted=True), terms
        )
        if batch.mask is not None:
            weights = weights * batch.mask
        effective_rows = weights.sum(1) ** 2 / np.vecdot(weights, weights)
        statistics = {
            **result.estimates.statistics,
            "effective_complete_rows": np.broadcast_to(
                effective_rows, result.estimates.failure.shape
            ),
        }
        estimates = replace(result.estimates, aic=None, statistics=statistics)
        return EstimatorFit(estimates, compute_curves=result.compute_curves)


def _add_weight_column(batch: Batch, values: Array) -> Batch:
    return replace(batch, columns={**batch.columns, _WEIGHT_COLUMN: values}, cache={})
