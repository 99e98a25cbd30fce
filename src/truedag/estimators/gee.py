"""Generalized estimating equations: a marginal model for clustered rows."""

from collections.abc import Collection
from dataclasses import replace
from typing import override

from pydantic import Field

from truedag.estimand.definition import Estimand
from truedag.estimation.batch import Batch
from truedag.estimation.design.matrix import Design
from truedag.estimation.formula.references import VariableReference
from truedag.estimation.glm.gee import fit_gee
from truedag.estimation.regression import Regression
from truedag.estimators.base import Capabilities, EstimatorFit, EstimatorOptions, Feature
from truedag.estimators.formula_estimator import FormulaEstimator


class GeeOptions(EstimatorOptions):
    """The candidate keys of `GeeEstimator`."""

    cluster: str = Field(
        min_length=1, pattern="^[^`]*$", description="The column that defines the clusters."
    )
    small_sample: bool = Field(
        default=True,
        description="Whether to correct the sandwich errors for the number of clusters.",
    )


class GeeEstimator(FormulaEstimator):
    """A GLM with an exchangeable working correlation and cluster-robust errors."""

    name = "gee"
    summary = "A population-averaged regression with an exchangeable correlation in each cluster."
    options_type = GeeOptions
    options: GeeOptions
    capabilities = Capabilities(
        unsupported=(Feature.RANDOM_EFFECTS, Feature.SMOOTHS, Feature.WEIGHTS, Feature.CUSTOM_SE),
        custom_families=True,  # rejected below, with a more specific hint
    )

    def __init__(self, regression: Regression, options: GeeOptions, location: str = "") -> None:
        if regression.cluster == options.cluster:
            regression = replace(regression, se="model")
        super().__init__(regression, options, location)
        if regression.response_family.has_own_solver:
            raise self.build_error(
                f"needs a variance function, which the {regression.family} family lacks",
                f'Remove method and cluster, and set se = "cluster({options.cluster})".',
            )
        self.regression = replace(regression, se=f"cluster(`{options.cluster}`)")

    @classmethod
    @override
    def find_method_references(
        cls, options: EstimatorOptions, location: str = ""
    ) -> tuple[VariableReference, ...]:
        assert isinstance(options, GeeOptions)
        return (VariableReference(options.cluster, role="group"),)

    @override
    def count_cells(self, design: Design, estimand: Estimand | None) -> int:
        return 4 * super().count_cells(design, estimand)

    @override
    def fit_chunk(
        self, batch: Batch, estimand: Estimand | None, terms: Collection[str]
    ) -> EstimatorFit:
        model = fit_gee(self.regression.fit(batch), small_sample=self.options.small_sample)
        statistics = {"working_correlation": model.correlation}
        return EstimatorFit(model.summarize(estimand, terms, statistics), model)
