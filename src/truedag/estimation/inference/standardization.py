"""Standardization (the g-formula): the estimand, from any fitted outcome model."""

import numpy as np

from truedag.estimand.definition import Estimand
from truedag.estimand.population import PopulationKind
from truedag.estimand.scale import SCALES
from truedag.estimation.design.model_data import ModelData
from truedag.estimation.estimates import Estimate, Failure, add_failure
from truedag.estimation.inference.fitted_model import FittedModel, Linearization, RowAverage
from truedag.estimation.linalg.precision import match_precision
from truedag.language.values import Array


def build_population_average(data: ModelData, estimand: Estimand) -> RowAverage:
    """Return the mean over the fitted rows that are in the estimand's population.

    Parameters
    ----------
    data : ModelData
    estimand : Estimand
        If it is `weighted`, the prior weights of `data` are sampling weights. Only a population
        that is a condition on the columns restricts the rows.

    Returns
    -------
    RowAverage
    """
    frame, weights = data.frame, data.weights if estimand.weighted else None
    if weights is not None and data.trials is not None:
        weights = weights / np.where(data.trials > 0, data.trials, 1)
    if estimand.per_trial and data.trials is not None:
        weights = data.trials if weights is None else weights * data.trials
    population = estimand.population
    if population and population.kind is PopulationKind.CONDITION and population.condition:
        is_member = frame.evaluate_condition(population.condition)
        weights = is_member * (frame.ones if weights is None else weights)
    if weights is None:
        return RowAverage(frame.ones, frame.row_counts, frame.mask is None)
    return RowAverage(weights, weights.sum(-1), False)


def linearize_effect(
    fitted_model: FittedModel, estimand: Estimand, average: RowAverage | None = None
) -> tuple[Array, Linearization, Array]:
    """Average a model's predictions at both ends of the contrast, and compare them.

    With g the scale's link, the marginal effect is ``g(mean(high)) - g(mean(low))``, and the
    conditional one is ``mean(g(high) - g(low))``.

    Parameters
    ----------
    fitted_model : FittedModel
    estimand : Estimand
    average : RowAverage, optional
        The mean over the population; by default that of `build_population_average`.

    Returns
    -------
    value : (replicates,) array
    linearization : Linearization
        Its `influence` includes the sampling variation of the averaged rows.
    failure : (replicates,) int8 array
    """
    average = average or build_population_average(fitted_model.data, estimand)
    low, high, linearize, failure = fitted_model.predict_contrast(estimand, average)
    derivative, unit = SCALES[estimand.scale].derivative, 1 / average.total[:, None]
    if low is None:
        effects, value = high, average(high)
        linearization = linearize(None, average.apply_weights(unit))
        influence = None if high.shape[1] == 1 else (effects - value[:, None]) * unit
    elif estimand.conditional:
        # Rows that are not averaged may be outside the domain of the scale.
        low, high = (np.where(average.weights > 0, values, 0.5) for values in (low, high))
        effects = estimand.compare_means(low, high)
        value, weights = average(effects), average.apply_weights(unit)
        linearization = linearize(-derivative(low) * weights, derivative(high) * weights)
        influence = (effects - value[:, None]) * unit
    else:
        low_mean, high_mean = average(low)[:, None], average(high)[:, None]
        value = estimand.compare_means(low_mean, high_mean)[:, 0]
        low_slope, high_slope = -derivative(low_mean) * unit, derivative(high_mean) * unit
        center = low_mean * low_slope + high_mean * high_slope
        low_slope, high_slope, center = (
            match_precision(values, high) for values in (low_slope, high_slope, center)
        )
        linearization = linearize(*map(average.apply_weights, (low_slope, high_slope)))
        influence = low * low_slope + high * high_slope
        influence -= center
    if influence is not None and influence.shape[1] > 1:
        influence = average.apply_weights(influence)
        trials = fitted_model.data.trials
        if estimand.per_trial and trials is not None and fitted_model.dependence.df is None:
            # A row stands for `trials` independent ones, whose squared influences add.
            influence = influence / np.sqrt(np.maximum(trials, 1))
        if linearization.influence is not None:
            influence = influence + linearization.influence
        linearization = linearization._replace(influence=influence)
    if estimand.population:
        failure = add_failure(failure, average.total == 0, Failure.TOO_FEW_ROWS)
    return value, linearization, failure


@np.errstate(all="ignore")
def standardize_effect(
    fitted_model: FittedModel, estimand: Estimand, average: RowAverage | None = None
) -> tuple[Estimate, Array]:
    """Estimate `estimand` from a fitted outcome model, with a delta-method standard error.

    Parameters
    ----------
    fitted_model, estimand, average
        As in `linearize_effect`.

    Returns
    -------
    estimate : Estimate
    failure : (replicates,) int8 array
        The `Failure` code of each replicate for this estimand.
    """
    value, linearization, failure = linearize_effect(fitted_model, estimand, average)
    se = np.sqrt(fitted_model.compute_variance(*linearization))
    value, se, failure = map(np.array, np.broadcast_arrays(value, se, failure))
    failure = add_failure(failure, ~np.isfinite(value + se), Failure.NOT_FINITE)
    return Estimate(value, se, fitted_model.compute_df(linearization.gradient)), failure
