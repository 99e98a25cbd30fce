"""Standardized survival curves of a fitted model, for plotting."""

from dataclasses import replace

import numpy as np

from truedag.curves import Curve, CurveKind, summarize_curve
from truedag.estimand.definition import Estimand
from truedag.estimand.scale import Summary
from truedag.estimation.inference.fitted_model import FittedModel, RowAverage
from truedag.estimation.inference.standardization import build_population_average
from truedag.estimation.survival.hazard_model import HazardModelFit
from truedag.language.syntax import String, format_expression
from truedag.language.values import Array

_POINT_COUNT = 40
_MAX_ROWS_WITH_BAND = 50_000  # above this, the band is too narrow to be worth its cost


@np.errstate(all="ignore")
def compute_survival_curves(model: FittedModel, estimand: Estimand) -> tuple[Curve, ...]:
    """Return one minus the population's risk against time, at each end of the contrast.

    The curves end at the estimand's horizon or, without one, where 5% of rows remain. A model
    with a time-varying covariate other than the exposure has none.
    """
    data, onset = model.data, model.data.design.formula.onset
    observed = data.y[data.y > 0]  # excluded rows hold 0
    if not observed.size or (onset and onset.removesuffix("_time") not in estimand.contrasts):
        return ()
    last_time = estimand.time_horizon or float(np.quantile(observed, 0.95))
    times, average = (
        np.linspace(0, last_time, _POINT_COUNT + 1),
        build_population_average(data, estimand),
    )
    errors = None
    has_band = len(data.y) == 1 and data.y.shape[1] <= _MAX_ROWS_WITH_BAND
    if isinstance(model, HazardModelFit) and not has_band:
        values = model.compute_mean_survival(estimand, average, times)
    else:
        points = [
            _estimate_survival(model, estimand, average, t, has_band) for t in times[1:].tolist()
        ]
        values, errors = np.stack([[points[0][0] * 0 + 1, points[0][1] * 0], *points], 1)
    curves = []
    for side in (0, 1):
        ends = {name: contrast[side] for name, contrast in estimand.contrasts.items()}
        label = ", ".join(
            f"{name} = {end.value if isinstance(end, String) else format_expression(end)}"
            for name, end in ends.items()
        )
        se = errors[..., side].T if has_band and errors is not None else None
        curves.append(summarize_curve(CurveKind.SURVIVAL, label, times, values[..., side].T, se))
    return tuple(curves)


def _estimate_survival(
    model: FittedModel, estimand: Estimand, average: RowAverage, time: float, has_se: bool
) -> tuple[Array, Array]:
    """Return the survival at `time` and its standard error, or 0, each as (replicates, 2)."""
    at_time = replace(estimand, summary=Summary.RISK, time_horizon=time, conditional=False)
    low, high, linearize, failure = model.predict_contrast(at_time, average)
    assert low is not None
    risks = np.column_stack([average(low), average(high)])
    se, weights = np.zeros(risks.shape), average.apply_weights(1 / average.total[:, None])
    for side, predictions in enumerate((low, high) if has_se else ()):
        gradient, influence, _ = linearize(weights * (1 - side), weights * side)
        spread = (predictions - risks[:, side, None]) * weights
        total = spread if influence is None else spread + influence
        se[:, side] = np.sqrt(model.compute_variance(gradient, total))
    return np.where(failure[:, None] == 0, 1 - risks, np.nan), se
