"""The mediation g-formula: the outcome's predictions, integrated over counterfactual mediators."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
lazy from scipy.special import gammaln, softmax

from truedag.errors import TruedagError
from truedag.estimand.definition import Estimand
from truedag.estimation.inference.fitted_model import ContrastPrediction, Linearization, RowAverage
from truedag.estimation.regression_fit import RegressionFit
from truedag.estimators.composite import CompositeModel, predict_response
from truedag.language.values import Array, Column, Factor

_POISSON_POINT_COUNT = 24

type Columns = Mapping[str, Column]


@dataclass(eq=False)
class MediatedModel(CompositeModel):
    """E[Y(a, M(b))], from an outcome model and a model of each mediator.

    A binary or Poisson mediator is summed over. Any other keeps each row's residual, so that no
    distribution is assumed for it.

    Attributes
    ----------
    mediator_fits
        Each mediator's model, by name. A model may use the mediators before it.
    sides
        For the low and the high prediction, the ends (a, b) of the contrast at which the outcome's
        and the mediators' models are evaluated. None keeps the observed exposure.
    failure
        The failure codes of all the models.
    """

    mediator_fits: Mapping[str, RegressionFit]
    sides: Sequence[tuple[int | None, int]]
    failure: Array

    def predict_contrast(self, estimand: Estimand, average: RowAverage) -> ContrastPrediction:
        """Predict each row's outcome at both pairs of `sides`."""
        columns = self.data.frame.batch.columns
        exposures = {side: estimand.evaluate_contrast(columns, side) for side in (0, 1)}
        (low, low_terms), (high, high_terms) = (
            self._integrate_mediators(estimand, {} if a is None else exposures[a], exposures[b])
            for a, b in self.sides
        )

        def linearize(low_weights: Array, high_weights: Array) -> Linearization:
            *mediator_gradients, gradient = (
                np.matvec(low_term, low_weights) + np.matvec(high_term, high_weights)
                for low_term, high_term in zip(low_terms, high_terms, strict=True)
            )
            pairs = zip(self.mediator_fits.values(), mediator_gradients, strict=True)
            influences = [fit.compute_influence(each[:, None])[:, 0] for fit, each in pairs]
            return Linearization(gradient, reduce(np.add, influences))

        ones = self.data.frame.ones
        return ContrastPrediction(
            low, high, lambda a, b: linearize(a * ones, b * ones), self.failure
        )

    def _integrate_mediators(
        self,
        estimand: Estimand,
        outcome_columns: Columns,
        mediator_columns: Columns,
        index: int = 0,
    ) -> tuple[Array, list[Array]]:
        """Integrate over the mediators from `index` on, with the earlier ones set in the columns.

        Returns each row's expected outcome, and its Jacobians (replicates, columns, rows) by the
        coefficients of those mediators' models and of the outcome's.
        """
        if index == len(self.mediator_fits):
            # With the observed exposure, only mediators change: at lag 0, and within group means.
            scope = None if self.sides[0][0] is None else estimand
            mean, slope, matrix = predict_response(self.outcome_fit, outcome_columns, scope)
            return mean, [matrix * slope[:, None]]
        name, fit = list(self.mediator_fits.items())[index]
        mean, _, matrix = predict_response(fit, mediator_columns, estimand)

        def integrate_at(value: Column) -> tuple[Array, list[Array]]:
            columns = {**outcome_columns, name: value}, {**mediator_columns, name: value}
            return self._integrate_mediators(estimand, *columns, index + 1)

        if not fit.family.is_least_squares:
            outcome, derivative = np.zeros(1), np.zeros(1)
            jacobians = [np.zeros(1)] * (len(self.mediator_fits) - index)
            column = fit.design.frame.batch.columns[name]
            for value, probability in _list_support(mean, is_binary=fit.family.is_binomial):
                conditional, own_jacobians = integrate_at(
                    Factor(value.astype(int), column.levels)
                    if isinstance(column, Factor)
                    else value
                )
                outcome = outcome + probability * conditional
                # With a canonical link, the score of the linear predictor is value - mean.
                derivative = derivative + probability * conditional * (value - mean)
                pairs = zip(jacobians, own_jacobians, strict=True)
                jacobians = [total + probability[:, None] * each for total, each in pairs]
            return outcome, [matrix * derivative[:, None], *jacobians]

        values = mean + fit.data.y - fit.eta
        step = 1e-6 * np.sqrt(fit.dispersion)[:, None]
        # A failed replicate keeps its observed values, which are in the domain of every term.
        is_valid = np.isfinite(step) & (fit.failure == 0)[:, None]
        try:
            (outcome, jacobians), (shifted, _) = (
                integrate_at(np.where(is_valid, each, fit.data.y))
                for each in (values, values + step)
            )
        except TruedagError as error:
            message = f"{name} is shifted by a linear model, and {error.message}"
            hint = "Write the mediator's own equation on that scale."
            raise TruedagError(message, error.span, hint) from None
        # The residuals depend on the coefficients too, through the fitted design.
        jacobian = (matrix - fit.design.matrix) * ((shifted - outcome) / step)[:, None]
        return outcome, [jacobian, *jacobians]


def _list_support(mean: Array, *, is_binary: bool) -> list[tuple[Array, Array]]:
    """Return the values of a Bernoulli or Poisson variable, each with its probability.

    A Poisson variable has `_POISSON_POINT_COUNT` equally spaced integers that span its mass. The
    spacing exceeds 1 only for a large `mean`, where it is still under one sd.
    """
    if is_binary:
        return [(np.zeros((1, 1)), 1 - mean), (np.ones((1, 1)), mean)]
    mean = np.nan_to_num(mean, nan=1.0).clip(1e-12, 1e12)
    margin: Array = 5.5 * np.sqrt(mean)
    start: Array = np.floor(np.maximum(mean - margin, 0))
    spacing: Array = np.ceil((mean + margin + 8 - start) / (_POISSON_POINT_COUNT - 1))
    values: Array = start + spacing * np.arange(_POISSON_POINT_COUNT)[:, None, None]
    return list(zip(values, softmax(values * np.log(mean) - gammaln(values + 1), 0), strict=True))
