"""`td.fit`: one regression with its diagnostics."""

import math
import warnings
from collections.abc import Callable, Iterable
from dataclasses import asdict
from typing import Any, Literal

import pandas as pd
lazy from matplotlib.figure import Figure

from truedag import files
from truedag.api.base_result import BaseResult
from truedag.empirical import diagnostics, prediction
from truedag.empirical.formula_fit import FormulaFitResult, fit_formula
from truedag.empirical.inference import check_fraction, to_scalar
from truedag.empirical.sensitivity import assess_coefficient
from truedag.errors import TruedagError
from truedag.flags import Flag, FlagKind
from truedag.graph.dag import normalize_names
from truedag.io.options import MissingValues, ReadOptions
from truedag.simulation.streams import choose_seed
from truedag.spec.limits import validate_integer
from truedag.study.serialization import to_jsonable
lazy from truedag.render.data_tables import build_formula_fit_page
lazy from truedag.render.export import export_table
lazy from truedag.render.plots.fit_diagnostics import plot_formula_fit
lazy from truedag.render.tables import Page

_MAX_DRAWN_VALUES = 100_000_000  # draws times coefficients


def fit(
    formula: str,
    data: Any,
    *,
    series: str | None = None,
    reml: bool = True,
    seed: int | None = None,
    missing_values: MissingValues | None = None,
    decimal: str | None = None,
    date_format: str | None = None,
    sheet: str | int | None = None,
    **keys: Any,
) -> Fit:
    """Fit a formula to a table.

    Parameters
    ----------
    formula : str
        A model formula, such as ``"y ~ x + C(group)"``.
    data : table or path
        A DataFrame, anything that `pandas.DataFrame` accepts, or the path of a file.
    series : str, optional
        The column that separates time series, for lags and `Fit.acf`.
    reml : bool, default True
        Whether a linear mixed model is fitted by REML rather than maximum likelihood.
    seed : int, optional
        The seed of the Bayesian methods.
    missing_values : str, number, list or dict, optional
        Codes that mean missing, in every column or by column name. ``"none"`` declares that
        values which resemble such codes are data.
    decimal : {".", ","}, optional
        The decimal mark, if the table is ambiguous.
    date_format : str, optional
        The `strptime` format of dates, if day and month are ambiguous.
    sheet : str or int, optional
        The name of a workbook's sheet, or its number from 1.
    **keys
        A candidate's keys: `family`, `link`, `se`, `where`, `weights`, `method` and the method's
        own options.

    Returns
    -------
    Fit

    Warns
    -----
    UserWarning
        If separation leaves a coefficient without a finite estimate.
    """
    options = ReadOptions(missing_values, decimal, date_format, sheet)
    candidate_keys = {key: value for key, value in keys.items() if value is not None}
    result = Fit(
        fit_formula(
            data, {"formula": formula, **candidate_keys}, series, reml, choose_seed(seed), options
        )
    )
    for flag in result.flags:
        if flag.kind is FlagKind.SEPARATION:
            warnings.warn(flag.message, stacklevel=2)
    return result


class Fit(BaseResult[FormulaFitResult]):
    """A fitted formula. A coefficient that is aliased, or infinite by separation, is NaN."""

    @property
    def table(self) -> pd.DataFrame:
        """Each coefficient's estimate, se, statistic, p and 95% interval, or its posterior's."""
        return self._build_term_frame().loc[[term.term for term in self.record.table_terms]]

    summary = table

    @property
    def coef(self) -> pd.Series[float]:
        """The coefficients, by term."""
        return self.table["estimate"]

    @property
    def se(self) -> pd.Series[float]:
        """The coefficients' standard errors, by term."""
        return self.table["se"]

    @property
    def parameters(self) -> pd.Series[float]:
        """The parameters other than coefficients: sigma, theta, phi and random effects' sds."""
        return self._build_term_frame()["estimate"].drop(self.table.index)

    @property
    def covariance(self) -> pd.DataFrame:
        """The covariance matrix of the coefficients."""
        covariance = prediction.require_covariance(self.record, "covariance").covariance[0]
        nan_if_missing = self.coef.iloc[: self.record.coefficient_count] * 0
        names = nan_if_missing.index
        matrix = pd.DataFrame(covariance[: len(names), : len(names)], names, names)
        return matrix.add(nan_if_missing, axis=0).add(nan_if_missing, axis=1)

    @property
    def family(self) -> str:
        """The name of the response family."""
        return self.record.definition.family

    @property
    def rows(self) -> int:
        """The number of rows that were fitted."""
        return self.record.rows

    @property
    def dropped(self) -> int:
        """The number of rows excluded by a missing value, `where` or a weight of 0."""
        return self.record.data.rows - self.rows

    @property
    def aic(self) -> float:
        """The AIC; NaN without a likelihood. Under REML it compares only random effects."""
        aic = to_scalar(self.record.estimates.aic)
        return math.nan if aic is None else aic

    @property
    def loglik(self) -> float:
        """The maximized log-likelihood."""
        return float(self.record.require_model("loglik").loglik[0])

    @property
    def flags(self) -> tuple[Flag, ...]:
        """The problems found in the fit, such as separation or collinearity."""
        return self.record.flags

    @property
    def posterior(self) -> pd.DataFrame:
        """A Bayesian method's draws, indexed by chain and draw."""
        if not (draws := self.record.draws):
            raise TruedagError(f"the method {self.record.estimator.name} has no posterior")
        shape = next(iter(draws.values())).shape
        index = pd.MultiIndex.from_product([*map(range, shape)], names=["chain", "draw"])
        return pd.DataFrame({name: values.ravel() for name, values in draws.items()}, index)

    def intervals(
        self, level: float = 0.95, *, bonferroni: bool = False, terms: Iterable[str] | None = None
    ) -> pd.DataFrame:
        """Return confidence or credible intervals, as the columns `low` and `high`.

        Parameters
        ----------
        level : float, default 0.95
            The confidence level.
        bonferroni : bool, default False
            Whether the intervals hold jointly at `level`.
        terms : iterable of str, optional
            The coefficients; by default all.
        """
        names = [*self.coef.index]
        if terms is not None:
            names = [
                names[prediction.find_coefficient_index(self.record, term)]
                for term in normalize_names(terms)
            ]
        alpha = (1 - check_fraction("level", level)) / (
            self.coef[names].count() if bonferroni else 1
        )
        limits = prediction.compute_intervals(self.record, names, 1 - alpha)
        return pd.DataFrame(limits, pd.Index(names, name="term"), ["low", "high"])

    def ellipse(self, a: str, b: str, level: float = 0.95) -> pd.DataFrame:
        """Return points on the boundary of two coefficients' joint confidence region.

        Parameters
        ----------
        a, b : str
            The coefficients' names.
        level : float, default 0.95
            The confidence level.
        """
        return prediction.compute_ellipse(self.record, a, b, check_fraction("level", level))

    def draws(self, n: int = 2000, seed: int | None = None) -> pd.DataFrame:
        """Draw coefficients from the posterior, or else from their normal approximation.

        Parameters
        ----------
        n : int, default 2000
            The number of draws, each a row of the result.
        seed : int, optional
            The random seed.
        """
        count = validate_integer("n", n, 1, _MAX_DRAWN_VALUES // self.record.coefficient_count)
        return prediction.sample_coefficients(self.record, count, choose_seed(seed))

    def predict(self, new: Any = None, level: float = 0.95) -> pd.DataFrame:
        """Predict the response. A mixed model predicts for a new group.

        Parameters
        ----------
        new : table, path or mapping of scalars, optional
            The rows to predict; by default the table that was fitted.
        level : float, default 0.95
            The level of both intervals.

        Returns
        -------
        pandas.DataFrame
            `mean`, its `se` and confidence interval `low` to `high`, and the prediction interval
            `new_low` to `new_high`.
        """
        data = prediction.read_prediction_rows(self.record, new)
        return data.to_frame(
            prediction.compute_bands(self.record, data, check_fraction("level", level))
        )

    def crps(self, new: Any = None) -> float:
        """Return the mean continuous ranked probability score. Lower is better.

        Parameters
        ----------
        new : table or path, optional
            The rows to score, with their responses; by default the fitted rows.
        """
        return prediction.compute_crps(self.record, new)

    def residuals(
        self, kind: Literal["response", "pearson", "deviance"] = "response"
    ) -> pd.Series[float]:
        """Return the fitted rows' residuals, by row label.

        Parameters
        ----------
        kind : {"response", "pearson", "deviance"}
            The kind of residual.
        """
        if kind not in ("response", "pearson", "deviance"):
            hint = "Choose response, pearson or deviance."
            raise TruedagError(f"there are no residuals of kind {kind}", hint=hint)
        value = self.record.require_model("residuals")
        values = {"residual": value.compute_residuals(kind)[0]}
        return self.record.data.to_frame(values, diagnostics.get_fitted_mask(value))["residual"]

    def partial_residuals(self) -> pd.DataFrame:
        """Return each term's centered part of the linear predictor plus the working residual."""
        model = self.record.require_mean_model("partial_residuals")
        working = prediction.compute_working_residuals(model)
        components = {
            name: prediction.compute_term_component(model, indices)[0] + working
            for name, indices in model.design.indices_by_name.items()
        }
        return self.record.data.to_frame(components, diagnostics.get_fitted_mask(model))

    def drop1(self, *, margins: bool = False) -> pd.DataFrame:
        """Test the deletion of each term, by an F, likelihood-ratio or robust Wald test.

        Parameters
        ----------
        margins : bool, default False
            Whether to include terms that are part of an interaction, each tested without its
            interactions. This gives the type II table.
        """
        return diagnostics.compute_deletion_tests(self.record, margins)

    def compare(self, other: Fit) -> pd.Series[float]:
        """Return the F, likelihood-ratio or robust Wald test between two nested fits.

        Parameters
        ----------
        other : Fit
            A smaller or larger model of the same rows.
        """
        if not isinstance(other, Fit):
            raise TruedagError(f"compare takes another fit, not a {type(other).__name__}")
        return diagnostics.compare_fits(self.record, other.record)

    def vif(self) -> pd.Series[float]:
        """Return each term's generalized variance inflation factor."""
        return diagnostics.compute_vif(self.record)

    def durbin_watson(self) -> float:
        """Return the Durbin-Watson statistic of the residuals."""
        return diagnostics.compute_durbin_watson(self.record)

    def breusch_pagan(self) -> dict[str, float]:
        """Return the `statistic`, `df` and `p` of the studentized Breusch-Pagan test."""
        return diagnostics.compute_breusch_pagan(self.record)

    def acf(self, lags: int = 5) -> pd.Series[float]:
        """Return the autocorrelation of the deviance residuals.

        Parameters
        ----------
        lags : int, default 5
            The largest lag. The first is 1.
        """
        return diagnostics.compute_acf(self.record, lags)

    def proportional_hazards(
        self, transform: Literal["km", "rank", "identity", "log"] = "km"
    ) -> pd.DataFrame:
        """Test whether a Cox model's coefficients change with time, as R's `cox.zph` does.

        Parameters
        ----------
        transform : {"km", "rank", "identity", "log"}
            The function of time on which a coefficient may depend.

        Returns
        -------
        pandas.DataFrame
            `chi2`, `df` and `p` for each term, and in the row "GLOBAL" for all together.
        """
        return diagnostics.check_proportional_hazards(self.record, transform)

    def sensitivity(self, term: str) -> dict[str, float]:
        """Return how strong a hidden confounder must be to explain a coefficient away.

        Parameters
        ----------
        term : str
            The exposure's coefficient.

        Returns
        -------
        dict
            For least squares, `robustness_value`, `robustness_value_limit` and `partial_r2`. For a
            log or logit link, `e_value` and `e_value_limit`. A limit refers to the 95% interval.
        """
        model, index = (
            self.record.require_model("sensitivity"),
            prediction.find_coefficient_index(self.record, term),
        )
        is_supported = self.record.estimator.capabilities.plain_regression and index < len(
            model.names
        )
        result = assess_coefficient(model, model.names[index]) if is_supported else None
        if result is None:
            raise TruedagError("sensitivity needs least squares, or a log or logit regression")
        return {key: value for key, value in asdict(result).items() if value is not None}

    def diagnostics(self) -> dict[str, Any]:
        """Return `vif`, `durbin_watson`, `breusch_pagan` and `acf` as plain data.

        One that does not apply is None, and its reason is under the key "refused".
        """
        tests: dict[str, Callable[[], Any]] = {
            "vif": lambda: self.vif().to_dict(),
            "durbin_watson": self.durbin_watson,
            "breusch_pagan": self.breusch_pagan,
            "acf": lambda: self.acf().tolist(),
        }
        value, refused = dict.fromkeys(tests), {}
        for name, test in tests.items():
            try:
                value[name] = test()
            except TruedagError as error:
                refused[name] = error.message
        return {**value, "refused": refused}

    def to_statsmodels(self) -> Any:
        """Return the same model as a statsmodels result, without any aliased columns."""
        return diagnostics.to_statsmodels(self.record)

    def to_dict(self) -> dict[str, Any]:
        """Return the fit as JSON-compatible data."""
        record = self.record
        return dict(to_jsonable({
            "formula": record.call, "method": record.estimator.name, "family": self.family,
            "rows": self.rows, "dropped": self.dropped, "aic": self.aic, "terms": record.terms,
            "flags": self.flags, "notes": record.notes,
        }))  # fmt: skip

    @property
    def page(self) -> Page:
        """The printed form, as paragraphs and tables of text."""
        return build_formula_fit_page(self.record)

    def plot(self, kind: str | None = None, **options: Any) -> Figure:
        """Return a matplotlib figure of the fit.

        Parameters
        ----------
        kind : str, optional
            "coefficients", "draws", "traces", "ellipse", "predictions", "smooths", "partial",
            "residuals" or "acf".
        **options
            `terms`, `x`, `level` or `lags`, depending on `kind`.
        """
        return plot_formula_fit(self.record, kind, **options)

    def export(self, path: files.PathLike) -> None:
        """The table as CSV, TSV or Parquet, by the extension."""
        export_table(self.table.reset_index(), path)

    def _build_term_frame(self) -> pd.DataFrame:
        frame = pd.DataFrame(map(asdict, self.record.terms)).set_index("term").astype(float)
        return frame.drop(columns=["statistic", "p"] if self.record.draws else ["ess", "rhat"])
