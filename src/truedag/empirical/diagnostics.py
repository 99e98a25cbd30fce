"""Tests and diagnostics of one fit. statsmodels gets matrices, as its formulas use `eval`."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import special
lazy from statsmodels.genmod import families
lazy from statsmodels.genmod.generalized_linear_model import GLM
lazy from statsmodels.regression.linear_model import OLS, WLS
lazy from statsmodels.stats.diagnostic import het_breuschpagan
lazy from statsmodels.stats.stattools import durbin_watson as sm_durbin_watson
lazy from statsmodels.tsa.stattools import acf as sm_acf

from truedag.empirical.formula_fit import FormulaFitResult
from truedag.errors import TruedagError
from truedag.estimation.design.groups import get_groups
from truedag.estimation.design.model_frame import get_series
from truedag.estimation.formula.terms import Term
from truedag.estimation.regression_fit import RegressionFit
from truedag.estimation.survival.cox import CoxFit, TimeTransform
from truedag.language.values import Array
from truedag.spec.limits import validate_integer


def get_fitted_mask(fit: RegressionFit) -> Array:
    """Return the mask, of shape (rows,), of the rows that were fitted."""
    return np.greater(fit.data.frame.ones[0], 0)


def to_statsmodels(result: FormulaFitResult) -> Any:
    """Refit the model in statsmodels, without aliased columns and with the same errors."""
    fit = result.require_glm("to_statsmodels")
    options: dict[str, Any] = {}
    if fit.se_type == "cluster":
        codes = get_groups(result.data.batch, str(fit.cluster)).codes[0, get_fitted_mask(fit)]
        options = {"cov_type": "cluster", "cov_kwds": {"groups": codes}}
    elif fit.se_type != "model":
        options = {"cov_type": "HC3"}
    if fit.se_type == "hac" or (fit.se_type == "hc3" and not fit.family.is_least_squares):
        # statsmodels would silently return other standard errors than Fit.table has.
        message = f'statsmodels has no equivalent of se = "{fit.se_type}" for this model'
        raise TruedagError(message, hint='Fit again with se = "model".')
    options["use_t"] = fit.compute_df(np.eye(1, len(fit.names))) is not None
    columns = np.flatnonzero(~fit.aliased[0])
    index = result.data.index[result.data.source_rows[get_fitted_mask(fit)]]
    design = pd.DataFrame(_extract_design(fit, columns), index, [fit.names[j] for j in columns])
    return _fit_statsmodels(fit, design, **options)


def _extract_design(fit: RegressionFit, columns: Any, *, centered: bool = False) -> Array:
    """Return design columns as (rows, columns). Centering only improves precision."""
    matrix: Array = fit.design.matrix[0][columns][:, get_fitted_mask(fit)].T
    if centered and fit.design.formula.intercept:
        matrix[:, 1:] -= matrix[:, 1:].mean(0)
    if centered:
        matrix /= np.abs(matrix).max(0, initial=1e-300)
    return matrix


def _fit_statsmodels(fit: RegressionFit, design: Any, **options: Any) -> Any:
    mask, model_data = get_fitted_mask(fit), fit.data
    y = model_data.y[0, mask]
    weights = None if model_data.weights is None else model_data.weights[0, mask]
    offset = np.zeros(len(y)) if fit.design.offset is None else fit.design.offset[0, mask]
    if fit.family.is_least_squares:
        model = OLS(y - offset, design) if weights is None else WLS(y - offset, design, weights)
        return model.fit(**options)
    if model_data.trials is not None:  # proportions would have a different likelihood
        trials = model_data.trials[0, mask]
        y, weights = np.column_stack([y, 1 - y]) * trials[:, None], weights / trials
    extra = (
        {}
        if fit.dispersion_parameter is None
        else {"alpha": 1 / float(fit.dispersion_parameter[0, 0])}
    )
    link = getattr(families.links, str(fit.link.statsmodels_name))()
    family = getattr(families, str(fit.family.statsmodels_name))(link=link, **extra)
    return GLM(y, design, family, offset=offset, var_weights=weights).fit(tol=1e-10, **options)


def _refit_without(fit: RegressionFit, terms: Sequence[Term]) -> Any:
    """Refit without `terms`, and without any column that is still aliased."""
    dropped = {j for term in terms for j in fit.design.term_indices[term]}
    columns = [j for j in range(len(fit.names)) if j not in dropped]
    if not columns:
        raise TruedagError("the model has no columns left after deleting its only term")
    if fit.aliased.any():
        matrix = _extract_design(fit, columns, centered=True)
        pivots = np.abs(np.diag(np.linalg.qr(matrix, "r")))
        columns = [j for j, pivot in zip(columns, pivots, strict=True) if pivot > 1e-7]
    return _fit_statsmodels(fit, _extract_design(fit, columns, centered=True))


def compute_deletion_tests(result: FormulaFitResult, margins: bool) -> pd.DataFrame:
    """Test the deletion of each term; with `margins`, also of those in interactions (type II)."""
    fit = result.require_glm("drop1")
    terms, rows = fit.design.formula.terms, {}
    full = _refit_without(fit, ())
    for term in terms:
        higher = [other for other in terms if set(term.parts) < set(other.parts)]
        if higher and not margins:
            continue
        if fit.se_type != "model" and higher:
            raise TruedagError("drop1 with margins needs the model's own standard errors")
        if fit.se_type != "model":
            rows[term.name] = _test_contrasts(
                fit, np.eye(len(fit.names))[fit.design.term_indices[term]]
            )
        else:
            larger = _refit_without(fit, higher) if higher else full
            rows[term.name] = _test_nested_models(
                fit, _refit_without(fit, [term, *higher]), larger, full
            )
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("term")


def _test_nested_models(
    fit: RegressionFit, smaller: Any, larger: Any, full: Any
) -> dict[str, float]:
    """Return an F test if the dispersion is estimated (from `full`), or else a likelihood ratio."""
    df = round(smaller.df_resid - larger.df_resid)
    if fit.family.is_least_squares:
        reduction = smaller.ssr - larger.ssr
        values = {"df": df, "sum_sq": reduction, "rss": smaller.ssr}
    else:
        reduction = smaller.deviance - larger.deviance
        values = {"df": df, "deviance": smaller.deviance}
    if not fit.family.has_scale:
        return values | {
            "chi2": reduction,
            "p": special.chdtrc(df, max(reduction, 0)) if df else np.nan,
        }
    f = max(reduction, 0) / df / full.scale if df else np.nan
    return values | {"f": f, "p": special.fdtrc(df, full.df_resid, f)}


def _test_contrasts(fit: RegressionFit, contrasts: Array) -> dict[str, float]:
    """Return the Wald test that all `contrasts` are 0, which is valid under robust errors."""
    covariance = contrasts @ fit.covariance[0] @ contrasts.T
    is_estimable = np.diag(covariance) > 0
    sd = np.sqrt(np.diag(covariance)[is_estimable])
    z = (contrasts @ fit.solution.beta[0])[is_estimable] / sd
    correlation = covariance[np.ix_(is_estimable, is_estimable)] / np.outer(sd, sd)
    df = len(z)
    singular = not df or np.linalg.matrix_rank(correlation, 1e-10) < df  # too few clusters
    chi2 = np.nan if singular else z @ np.linalg.solve(correlation, z)
    if (residual := fit.compute_df(contrasts[:1])) is None:
        return {"df": df, "chi2": chi2, "p": special.chdtrc(df, chi2)}
    f = chi2 / max(df, 1)
    return {"df": df, "f": f, "p": special.fdtrc(df, residual[0], f)}


def compare_fits(one: FormulaFitResult, other: FormulaFitResult) -> pd.Series[float]:
    """Test the smaller of two nested fits against the larger."""
    small, large = sorted(
        (one.require_glm("compare"), other.require_glm("compare")),
        key=lambda fit: fit.solution.edf[0],
    )
    if (small.family, small.link) != (large.family, large.link):
        raise TruedagError("nested fits have one family and one link", hint="Compare their AIC.")
    if one.rows != other.rows:
        raise TruedagError(
            f"one fit has {one.rows:,} rows and the other {other.rows:,}",
            hint="Drop the rows that either lacks, and fit both again.",
        )
    if not all(
        map(
            np.array_equal,
            _extract_response_data(small),
            _extract_response_data(large),
            strict=True,
        )
    ):
        raise TruedagError("the fits differ in their response, rows, weights or offset")
    inner, outer = (_extract_design(fit, ~fit.aliased[0], centered=True) for fit in (small, large))
    if small.design.formula.intercept != large.design.formula.intercept:
        inner, outer = (_extract_design(fit, ~fit.aliased[0]) for fit in (small, large))
    remainder = inner - outer @ np.linalg.lstsq(outer, inner)[0]
    if inner.shape == outer.shape or np.abs(remainder).max() > 1e-6 * np.abs(inner).max():
        raise TruedagError("the fits are not nested", hint="Compare their AIC.")
    if large.se_type != "model":
        inner, outer = (_extract_design(fit, slice(None)) for fit in (small, large))
        mask = ~large.aliased[0]
        mapping = np.linalg.lstsq(outer[:, mask], inner[:, ~small.aliased[0]])[0]
        free = np.linalg.svd(mapping)[0][:, mapping.shape[1] :]
        return pd.Series(_test_contrasts(large, free.T @ np.eye(len(mask))[mask]))
    full = _fit_statsmodels(large, outer)
    return pd.Series(_test_nested_models(large, _fit_statsmodels(large, inner), full, full))


def _extract_response_data(fit: RegressionFit) -> list[Array]:
    parts = (fit.data.y, fit.data.weights, fit.design.offset)
    return [np.zeros(0) if part is None else part[0, get_fitted_mask(fit)] for part in parts]


def compute_vif(result: FormulaFitResult) -> pd.Series[float]:
    """Return each term's generalized variance inflation factor (Fox and Monette)."""
    fit = result.require_glm("vif")
    if not fit.design.formula.intercept:
        raise TruedagError("vif needs a model with an intercept")
    if fit.aliased.any():
        raise TruedagError("vif is infinite, as some terms are collinear", hint="Remove them.")
    root = fit.solution.root[0][:, 1:]
    root = root / np.linalg.norm(root, axis=0)

    def compute_log_determinant(columns: Array) -> float:
        return 2 * float(np.log(np.abs(np.diag(np.linalg.qr(root[:, columns], "r")))).sum())

    # The factor is det(R_term) det(R_others) / det(R), for the coefficients' correlations R.
    indices, total = np.arange(1, len(fit.names)), compute_log_determinant(np.arange(root.shape[1]))
    masks = {name: np.isin(indices, term) for name, term in fit.design.indices_by_name.items()}
    factors = {
        name: np.exp(compute_log_determinant(mask) + compute_log_determinant(~mask) - total)
        for name, mask in masks.items()
    }
    return pd.Series(factors, dtype=float, name="vif")


def compute_deviance_residuals(result: FormulaFitResult, purpose: str) -> Array:
    """Return the deviance residuals of the fitted rows. `purpose` names the caller in errors."""
    fit = result.require_model(purpose)
    return np.compress(get_fitted_mask(fit), fit.compute_residuals("deviance")[0])


def _lag_residuals(result: FormulaFitResult, lags: int) -> tuple[Array, Iterator[Array]] | None:
    """Return the residuals and their lags from 1, or None for a single series without gaps."""
    fit, batch = result.require_model("acf"), result.data.batch
    if batch.series is None and batch.mask is None:
        return None
    current = np.where(get_fitted_mask(fit), fit.compute_residuals("deviance")[0], np.nan)
    current -= np.nanmean(current)
    series = get_series(batch)
    if series.sizes.max() < 2:
        raise TruedagError("no series has two rows, so there is no autocorrelation")
    steps = range(1, min(lags + 1, int(series.sizes.max())))
    return current, (np.asarray(series.lag_column(current, lag)) for lag in steps)


def _normalize_by_variance(products: Array, current: Array) -> float:
    """Return a ratio of means; a ratio of sums would be biased towards 0 in short series."""
    return float(pd.Series(products).mean() / np.nanmean(current * current))


def compute_durbin_watson(result: FormulaFitResult) -> float:
    """Return the Durbin-Watson statistic, over consecutive rows within each series."""
    result.require_glm("durbin_watson")
    if pairs := _lag_residuals(result, 1):
        current, (lagged,) = pairs
        return _normalize_by_variance((current - lagged) ** 2, current)
    return float(sm_durbin_watson(compute_deviance_residuals(result, "durbin_watson")))


def compute_breusch_pagan(result: FormulaFitResult) -> dict[str, float]:
    """Return Koenker's studentized Breusch-Pagan test, on the model's own regressors."""
    fit = result.require_glm("breusch_pagan")
    if not fit.family.is_least_squares:
        raise TruedagError(
            f"breusch_pagan is for least squares; a {fit.family.name} variance is not constant",
            hint="Look at the plot of residuals.",
        )
    design = _extract_design(fit, ~fit.aliased[0], centered=True)
    if not fit.design.formula.intercept or design.shape[1] < 2:
        raise TruedagError("breusch_pagan needs an intercept and a term")
    statistic, p, *_ = het_breuschpagan(compute_deviance_residuals(result, "breusch_pagan"), design)
    return {"statistic": float(statistic), "df": design.shape[1] - 1, "p": float(p)}


def check_proportional_hazards(result: FormulaFitResult, transform: TimeTransform) -> pd.DataFrame:
    """Return the score tests of proportional hazards, by term and for all terms together."""
    if not isinstance(result.regression, CoxFit):
        message = (
            f"proportional_hazards is for a Cox model, not the {result.definition.family} family"
        )
        raise TruedagError(message, hint="Fit Surv(time, event) ~ … with the default family.")
    if transform not in ("km", "rank", "identity", "log"):
        raise TruedagError(f"transform must be km, rank, identity or log, not {transform!r}")
    tests = result.regression.check_proportional_hazards(transform)
    rows = [[np.ravel(value)[0] for value in test] for test in tests.values()]
    return pd.DataFrame(rows, pd.Index([*tests], name="term"), ["chi2", "df", "p"])


def compute_acf(result: FormulaFitResult, lags: int) -> pd.Series[float]:
    """Return the autocorrelation of the deviance residuals at lags 1 to `lags`."""
    values = compute_deviance_residuals(result, "acf")
    lags = min(validate_integer("lags", lags, 1, 10_000), len(values) - 1)
    if pairs := _lag_residuals(result, lags):
        current, earlier = pairs
        values = np.array([_normalize_by_variance(current * lagged, current) for lagged in earlier])
    else:
        values = sm_acf(values, nlags=lags)[1:]
    return pd.Series(values, pd.RangeIndex(1, len(values) + 1, name="lag"), name="acf")
