"""Univariate screening of covariates."""

import numpy as np
from pydantic import Field
lazy from scipy.special import chdtrc, fdtrc

from truedag.estimation.design.model_data import ModelData
from truedag.estimators.base import EstimatorOptions
from truedag.estimators.selection.base import SelectableTerms, SubsetEstimator
from truedag.language.values import Array


class ScreenOptions(EstimatorOptions):
    """The keys of ``method = "screen"``."""

    threshold: float = Field(
        default=0.05, gt=0, le=1, description="A covariate is kept if its p-value is under this."
    )


class ScreenEstimator(SubsetEstimator):
    """Selection by each term's marginal F test or, in a GLM, likelihood-ratio test."""

    name = "screen"
    summary = "Keeps each covariate whose p-value, alone against the outcome, is under a threshold."
    options_type = ScreenOptions
    options: ScreenOptions

    def select_terms(self, data: ModelData, selectable: SelectableTerms) -> Array:
        """Keep the terms with a p-value under ``threshold``, and their margins."""
        replicates, row_counts = np.arange(data.frame.batch.replicate_count), data.frame.row_counts
        intercept_mask = np.zeros((len(replicates), len(data.design.columns)), bool)
        intercept_mask[:, 0] = True
        _, baseline = self.fit_submodel(data, replicates, intercept_mask)
        kept = np.empty((len(replicates), len(selectable.terms)), bool)
        for t, columns in enumerate(selectable.columns):
            column_mask = intercept_mask.copy()
            column_mask[:, columns] = True
            rank, loglik = self.fit_submodel(data, replicates, column_mask)
            deviance, df = np.maximum(2 * (loglik - baseline), 0), rank - 1
            if self.regression.response_family.is_least_squares:
                residual_df = row_counts - rank
                p_value = fdtrc(df, residual_df, np.expm1(deviance / row_counts) * residual_df / df)
            else:
                p_value = chdtrc(df, deviance)
            kept[:, t] = (p_value < self.options.threshold) & (df > 0)
        with_margins: Array = kept | (kept @ selectable.dependencies)
        return with_margins
