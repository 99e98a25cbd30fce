"""Fitting one candidate to one table: the step that `td.fit` and `Model.fit` share."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from truedag.curves import Curve
from truedag.empirical.inference import measure_overdispersion, to_scalar
from truedag.errors import TruedagError
from truedag.estimand.definition import Estimand
from truedag.estimation.batch import Batch
from truedag.estimation.estimates import Estimates
from truedag.estimation.regression import Regression
from truedag.estimation.regression_fit import RegressionFit
from truedag.estimation.survival.cox import CoxFit
from truedag.estimators.base import Estimator
from truedag.flags import Finding, FlagKind, Remedy
from truedag.formatting import format_number
from truedag.io.dataset import Dataset, resembles_count
from truedag.language.syntax import Name
from truedag.language.values import Array
from truedag.messages.data_flags import OVERDISPERSION_CLAUSE, DataReason
from truedag.spec.candidates import Candidate

_PROPORTIONALITY_ALPHA = 0.01
_MAX_SE_RATIO = 1.3  # by which dependence-robust standard errors may exceed a candidate's own


@dataclass(frozen=True, eq=False)
class FittedCandidate:
    """One candidate's fit to a batch of one replicate.

    Attributes
    ----------
    candidate
        As fitted: its key `se` may have been set.
    model
        The regression behind the estimates, if there is a single one.
    draws
        Posterior draws by term, each of shape (chains, draws).
    """

    candidate: Candidate
    estimates: Estimates
    model: RegressionFit | None
    draws: Mapping[str, Array] | None
    findings: tuple[Finding, ...]
    notes: tuple[str, ...]
    compute_curves: Callable[[], tuple[Curve, ...]]


def fit_candidate(
    candidate: Candidate,
    estimator: Estimator,
    batch: Batch,
    estimand: Estimand | None,
    terms: Collection[str],
    dependence_se: str | None = None,
) -> FittedCandidate:
    """Fit `estimator` once, and check the assumptions of model-based standard errors.

    Robust standard errors replace them if the user chose neither them nor the family. Otherwise a
    violated assumption is a finding.

    Parameters
    ----------
    candidate, estimator
        The parsed candidate, and the estimator that it is bound to.
    batch, estimand, terms
        As for `Estimator.fit`.
    dependence_se
        The value of `se` that the spec's groups or series require, if any.
    """
    fit = estimator.fit(batch, estimand, terms)
    estimates, regression, findings, notes = fit.estimates, estimator.regression, [], []
    model, is_plain = fit.model, estimator.capabilities.plain_regression
    if (
        is_plain
        and model
        and regression
        and regression.se == "model"
        and not regression.formula.random
    ):
        se, ratio = dependence_se or "hc3", measure_overdispersion(model)
        details = {"se": se, "ratio": ratio, "family": model.family.name}
        remedies = (Remedy(set_keys={"se": se}),)
        is_automatic = bool(dependence_se and candidate.proposed)
        if ratio and candidate.table.model_fields_set & {"family", "se"}:
            reason = DataReason.OVERDISPERSION
            findings.append(Finding(FlagKind.UNDERCOVERAGE, reason, (), None, remedies, details))
        elif ratio and not is_automatic:
            notes.append(f'{OVERDISPERSION_CLAUSE.format(**details)}, so se = "{se}" is used.')
        if notes or is_automatic:
            candidate, model = candidate.replace_keys(se=se), _replace_se(model, regression, se)
            estimates = replace(model.summarize(estimand, terms), aic=estimates.aic)
        elif dependence_se and estimates.effect:
            robust = _replace_se(model, regression, se).summarize(estimand).effect
            model_se, robust_se = (
                to_scalar(estimates.effect.se),
                to_scalar(robust.se) if robust else None,
            )
            if model_se and robust_se and robust_se > _MAX_SE_RATIO * model_se:
                details |= {
                    "model_error": format_number(model_se),
                    "robust_error": format_number(robust_se),
                }
                reason = DataReason.DEPENDENT_ROWS
                findings.append(
                    Finding(FlagKind.UNDERCOVERAGE, reason, (), None, remedies, details)
                )
    if estimates.failure[0] and estimand:  # another term's failure need not affect the estimand
        effect_only = (
            model.summarize(estimand) if is_plain and model else estimator.estimate(batch, estimand)
        )
        estimates = replace(effect_only, terms=estimates.terms, aic=estimates.aic)
    if isinstance(model, CoxFit) and is_plain and not estimates.failure[0]:
        notes += _describe_nonproportional_hazards(model)
    draws = {name: values[0] for name, values in fit.draws.items()} if fit.draws else None
    findings[:0] = () if estimates.failure[0] else estimator.diagnose_estimates(estimates)
    return FittedCandidate(
        candidate, estimates, model, draws, tuple(findings), tuple(notes), fit.compute_curves
    )


def check_response_order(estimator: Estimator, data: Dataset) -> None:
    """Raise if an ordinal response is text, whose alphabetical order would be arbitrary."""
    regression = estimator.regression
    if regression and regression.response_family.is_ordinal:
        response = regression.formula.response
        if isinstance(response, Name) and response.name in data.unordered:
            raise TruedagError(
                f"the order of the levels of {response.name} is unknown",
                response.span,
                "Code them as numbers, or give the order in a pandas Categorical or in the spec.",
            )


def describe_default_family(
    candidate: Candidate, estimator: Estimator, batch: Batch
) -> Iterator[str]:
    """Yield a note if a response that may be a count is fitted by least squares by default."""
    regression = estimator.regression
    if regression and regression.response_family.is_least_squares and not candidate.table.family:
        response = regression.formula.response
        if isinstance(response, Name) and resembles_count(batch.columns[response.name]):
            yield (
                f"{response.name} is fitted by least squares. If it is a count, set "
                'family = "poisson" or "negbin".'
            )


@np.errstate(all="ignore")
def _describe_nonproportional_hazards(model: CoxFit) -> list[str]:
    p_values = {
        term: np.ravel(test.p)[0] for term, test in model.check_proportional_hazards().items()
    }
    if not p_values.pop("GLOBAL", 1) < _PROPORTIONALITY_ALPHA:
        return []
    term = min(p_values, key=lambda name: np.nan_to_num(p_values[name], nan=1))
    return [
        f"the hazards are not proportional (p < {_PROPORTIONALITY_ALPHA}), least of all for "
        f"{term}, so its hazard ratio is an average over time. Use strata() for a covariate, or "
        'compare risks by method = "kaplan_meier".'
    ]


def _replace_se(model: RegressionFit, regression: Regression, se: str) -> RegressionFit:
    """Change the covariance, refitting only if rows without a cluster must be dropped."""
    regression, batch = replace(regression, se=se), model.data.frame.batch
    if regression.cluster in batch.incomplete_columns:
        return regression.fit(batch)
    return replace(
        model, se_type="cluster" if regression.cluster else se, cluster=regression.cluster
    )
