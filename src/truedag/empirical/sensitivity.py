"""Sensitivity of an estimate to unmeasured confounding.

The robustness value is from Cinelli and Hazlett (2020), and the E-value from VanderWeele and Ding
(2017).
"""

import math
from dataclasses import replace

import numpy as np
from scipy import special

from truedag.empirical.inference import summarize_estimate, to_scalar
from truedag.empirical.records import Sensitivity
from truedag.estimand.definition import Estimand
from truedag.estimand.scale import Summary
from truedag.estimation.estimates import Estimate
from truedag.estimation.regression_fit import RegressionFit
from truedag.estimation.survival.hazard_model import HazardModelFit

_RARE_OUTCOME = 0.15  # the frequency below which odds and hazard ratios are near the risk ratio


def compute_robustness(t: float, df: float, alpha: float = 0.05) -> Sensitivity:
    """Return the robustness values of a least-squares coefficient with the classical `t`.

    With the partial Cohen's f = |t| / sqrt(df), the value is (sqrt(f^4 + 4 f^2) - f^2) / 2. For the
    interval, f is first reduced by its critical value at the level `alpha`.
    """
    f = abs(t) / math.sqrt(df)
    critical = float(special.stdtrit(df - 1, 1 - alpha / 2)) / math.sqrt(df - 1)
    value, limit = (2 * x / (x + math.sqrt(x * x + 4)) for x in (f, max(f - critical, 0)))
    if f * critical > 1:  # a confounder that explains less of the outcome is then the worst case
        limit = max(f * f - critical * critical, 0) / (1 + f * f)
    return Sensitivity(
        partial_r2=f * f / (1 + f * f), robustness_value=value, robustness_value_limit=limit
    )


def compute_e_values(estimate: Estimate, summary: str, frequency: float) -> Sensitivity | None:
    """Return the E-values of a log ratio and of its 95% limit nearer to 0.

    Parameters
    ----------
    estimate
        The logarithm of the ratio.
    summary : {"risk", "odds", "hazard"}
        What the ratio compares. Unless the outcome is rare, an odds ratio OR is converted to the
        risk ratio sqrt(OR), and a hazard ratio HR to (1 - 0.5^sqrt(HR)) / (1 - 0.5^sqrt(1 / HR)).
    frequency
        The fraction of rows with the outcome.
    """
    result = summarize_estimate("", estimate)
    if result.estimate is None or result.low is None or result.high is None:
        return None
    ratios = np.exp(np.minimum([abs(result.estimate), max(result.low, -result.high, 0)], 300))
    if summary == "odds" and frequency >= _RARE_OUTCOME:
        ratios = np.sqrt(ratios)
    elif summary == "hazard" and frequency >= _RARE_OUTCOME:
        ratios = np.expm1(-math.log(2) * ratios**0.5) / np.expm1(-math.log(2) * ratios**-0.5)
    value, limit = (ratios + np.sqrt(ratios * (ratios - 1))).tolist()
    return Sensitivity(e_value=value, e_value_limit=limit)


def assess_effect(
    effect: Estimate, estimand: Estimand, model: RegressionFit | None, frequency: float
) -> Sensitivity | None:
    """Return the E-values of a ratio, or the robustness values of a least-squares effect.

    Parameters
    ----------
    effect, estimand
        The estimate, and what it estimates.
    model
        The plain regression that gave the estimate, if there is one. A binomial or survival model
        also gives the risk ratio that corresponds to a risk difference.
    frequency
        The fraction of rows with the outcome.
    """
    if estimand.scale != "difference":
        is_odds, is_hazard = estimand.scale == "log_odds", estimand.summary is Summary.HAZARD
        summary = "hazard" if is_hazard else "odds" if is_odds else "risk"
        return compute_e_values(effect, summary, frequency)
    if model is None:
        return None
    if _is_ordinary_least_squares(model):
        classical = replace(model, se_type="model", cluster=None).summarize(estimand).effect
        return _assess_least_squares(classical, model) if classical else None
    if model.family.is_binomial or estimand.summary is Summary.RISK:
        ratio = model.summarize(replace(estimand, scale="log_ratio")).effect
        return compute_e_values(ratio, "risk", frequency) if ratio else None
    return None


def assess_coefficient(model: RegressionFit, name: str) -> Sensitivity | None:
    """Return the robustness values or the E-values of the coefficient `name`, if defined."""
    is_ordinary = _is_ordinary_least_squares(model)
    fit = replace(model, se_type="model", cluster=None) if is_ordinary else model
    estimate = fit.summarize(None, ["*"]).terms[name]
    if is_ordinary:
        return _assess_least_squares(estimate, model)
    summaries = {"log": "hazard" if model.family.is_survival else "risk", "logit": "odds"}
    summary = summaries.get(model.link.name)
    outcomes = model.follow_up.times.event if isinstance(model, HazardModelFit) else model.data.y
    frequency = float(np.sum(outcomes) / model.row_counts[0])
    return compute_e_values(estimate, summary, frequency) if summary else None


def _is_ordinary_least_squares(model: RegressionFit) -> bool:
    formula = model.design.formula
    return model.family.is_least_squares and not (formula.random or formula.smooths)


@np.errstate(all="ignore")
def _assess_least_squares(estimate: Estimate, model: RegressionFit) -> Sensitivity | None:
    t, df = to_scalar(estimate.value / estimate.se), float(model.df_resid[0])
    return None if t is None or df < 2 else compute_robustness(t, df)
