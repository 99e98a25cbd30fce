"""Fitting one formula to one table, without a graph."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np

from truedag.empirical import inference
from truedag.empirical.event_times import check_formula_responses
from truedag.empirical.expressions import evaluate_expression
from truedag.empirical.pipeline import check_response_order, describe_default_family, fit_candidate
from truedag.empirical.records import Coefficient
from truedag.errors import ErrorCollector, TruedagError
from truedag.estimation.estimates import Estimates, Failure
from truedag.estimation.formula.references import VariableReference
from truedag.estimation.glm.families import FAMILIES
from truedag.estimation.regression import Regression
from truedag.estimation.regression_fit import RegressionFit
from truedag.estimators import build_estimator
from truedag.estimators.base import Estimator
from truedag.flags import Finding, Flag, FlagKind
from truedag.io.dataset import Dataset, infer_variable_type, read_dataset
from truedag.io.options import ReadOptions
from truedag.io.table import ColumnSelection
from truedag.language.syntax import Name, quote_name
from truedag.language.values import Array, Factor
from truedag.messages.data_flags import DataReason
from truedag.messages.findings import format_finding
from truedag.parallel import limit_blas_threads
from truedag.spec.candidates import Candidate, bind_candidate, parse_candidate
from truedag.spec.schema import CandidateTable
from truedag.spec.source_map import SourceMap
from truedag.spec.validation import validate_table
from truedag.spec.variable_types import REAL

_SEPARATION_FAILURES = (Failure.NO_CONVERGENCE, Failure.SEPARATION)


@dataclass(frozen=True, eq=False)
class FormulaFitResult:
    """One formula's fit to one table.

    Attributes
    ----------
    call
        The formula with the keys that were set.
    terms
        The coefficients, followed by the other parameters.
    coefficient_count
        The number of coefficients among `terms`.
    regression
        The fitted model; None if the estimates come from no single regression.
    draws
        Posterior draws by term, each of shape (chains, draws).
    series
        The column that separates time series.
    options
        How the table was read, which also applies to new rows.
    """

    call: str
    data: Dataset
    estimator: Estimator
    estimates: Estimates
    terms: tuple[Coefficient, ...]
    coefficient_count: int
    regression: RegressionFit | None
    draws: Mapping[str, Array] | None
    flags: tuple[Flag, ...]
    notes: tuple[str, ...]
    series: str | None
    options: ReadOptions

    @property
    def rows(self) -> int:
        """The number of fitted rows."""
        return int(self.estimates.row_counts[0])

    @property
    def table_terms(self) -> tuple[Coefficient, ...]:
        """The coefficients, with any thresholds and coefficients of structural zeros."""
        others = (
            self.terms[self.coefficient_count :] * self.definition.response_family.has_own_solver
        )
        extra = (term for term in others if not inference.is_scale_parameter(term.term))
        return (*self.terms[: self.coefficient_count], *extra)

    @property
    def definition(self) -> Regression:
        """The formula, family and weights."""
        assert self.estimator.regression
        return self.estimator.regression

    def require_model(self, purpose: str) -> RegressionFit:
        """Return the fitted model, or raise an error that names `purpose` if there is none."""
        if self.regression is None:
            raise TruedagError(f"{purpose} does not apply to the method {self.estimator.name}")
        return self.regression

    def require_mean_model(self, purpose: str) -> RegressionFit:
        """Return the fitted model, or raise unless its mean is its inverse link's value."""
        model = self.require_model(purpose)
        if model.family.has_own_solver:
            raise TruedagError(
                f"{purpose} is not available for the {model.family.name} family",
                hint="Model.fit gives an exposure's effect on the mean or the risk.",
            )
        return model

    def require_glm(self, purpose: str) -> RegressionFit:
        """Return the fitted model, or raise unless it is a GLM that statsmodels can refit."""
        formula, family = self.definition.formula, self.definition.response_family
        unsupported = {
            f"the method {self.estimator.name}": not self.estimator.capabilities.plain_regression,
            "a mixed model": formula.random,
            f"a {family.name} model with the {self.definition.link} link": family.is_constrained(
                self.definition.link_function
            ),
            "a model with smooths": formula.smooths,
            f"the {family.name} family": not (family.statsmodels_name or family.is_least_squares),
        }
        for description, applies in unsupported.items():
            if applies:
                message = f"{purpose} is for least squares and GLMs, not for {description}"
                raise TruedagError(message, hint="Use the intervals in .table, or AIC.")
        return self.require_model(purpose)


def fit_formula(
    source: Any,
    keys: Mapping[str, Any],
    series: str | None,
    reml: bool,
    seed: int,
    options: ReadOptions,
) -> FormulaFitResult:
    """Fit the candidate with the given `keys` to the table `source`. See `truedag.fit`."""
    if not isinstance(keys["formula"], str):
        raise TruedagError("formula must be a string", hint='Write fit("y ~ x", data).')
    errors = ErrorCollector()
    table = validate_table(CandidateTable, dict(keys), SourceMap(), errors)
    errors.raise_errors()
    assert table
    candidate = parse_candidate("", table)
    ordered = table.se == "hac" or series is not None
    response = candidate.formula.response if candidate.formula else None
    name = response.name if isinstance(response, Name) else ""
    follow_up = [VariableReference(f"{name}_{key}") for key in ("event", "entry") if name]
    data = read_formula_columns(
        source,
        options,
        candidate.references,
        series,
        ordered,
        optional=follow_up,
        response=candidate.formula.response_references if candidate.formula else (),
    )
    candidate, data = _infer_survival_response(candidate, name, data)
    data = check_formula_responses(data, [candidate.formula])
    survival = candidate.formula.survival if candidate.formula else None
    if survival and np.any(evaluate_expression(data.batch, survival.event) == 2):
        data = data.with_columns(
            {}, "The code 2 is a competing event, so the hazard is cause-specific."
        )
    batch = replace(data.batch, seed=seed)
    variable_types = {name: infer_variable_type(column) for name, column in batch.columns.items()}
    estimator = bind_candidate(candidate, {"pi": REAL} | variable_types)
    check_response_order(estimator, data)
    if not reml and estimator.regression:
        regression = replace(estimator.regression, reml=False)
        estimator = build_estimator(table.method, regression, candidate.options)
    with limit_blas_threads():
        fitted = fit_candidate(candidate, estimator, batch, None, ["*"])
    estimates, model, findings = fitted.estimates, fitted.model, fitted.findings
    if model and estimator.capabilities.plain_regression:
        # Collinearity and separation invalidate only the terms that they affect.
        is_separated = model.diverging.any() and model.failure[0] in _SEPARATION_FAILURES
        estimates = replace(estimates, failure=model.failure * (not is_separated), aic=model.aic)
        findings += tuple(_find_inestimable_terms(model))
    if cause := inference.describe_failure(estimates):
        hint = f"It had {estimates.row_counts[0]:,} of the table's {data.rows:,} rows."
        raise TruedagError(f"the fit failed ({cause})", hint=hint)
    terms = inference.summarize_terms(estimates.terms, fitted.draws)
    count = sum(not inference.is_scale_parameter(term.term) for term in terms)
    return FormulaFitResult(
        call=fitted.candidate.call_text,
        data=data,
        estimator=estimator,
        estimates=estimates,
        terms=terms,
        coefficient_count=(model.design.parametric_count if model else count) or len(terms),
        regression=model,
        draws=fitted.draws,
        flags=tuple(map(format_finding, findings)),
        notes=(
            *data.notes,
            *_describe_event_level(estimator, data),
            *describe_default_family(candidate, estimator, batch),
            *fitted.notes,
        ),
        series=series,
        options=options,
    )


def _infer_survival_response(
    candidate: Candidate, name: str, data: Dataset
) -> tuple[Candidate, Dataset]:
    """Rewrite the response `name` as ``Surv()`` if the table has an event column for it."""
    columns, family = data.batch.columns, FAMILIES.get(candidate.table.family or "cox")
    is_unused = all(reference.name != f"{name}_event" for reference in candidate.references)
    if not (f"{name}_event" in columns and is_unused and family and family.is_survival):
        return candidate, data
    parts = (part for part in (f"{name}_entry", name, f"{name}_event") if part in columns)
    formula = f"Surv({', '.join(map(quote_name, parts))}) ~{candidate.text.partition('~')[2]}"
    note = f"{name} is an event time, as there is a column {name}_event. If it is not, set family."
    return candidate.replace_keys(formula=formula), data.with_columns({}, note)


def read_formula_columns(
    source: Any,
    options: ReadOptions,
    references: Iterable[VariableReference],
    series: str | None,
    ordered: bool = False,
    fitted_data: Dataset | None = None,
    optional: Iterable[VariableReference] = (),
    response: Collection[VariableReference] = (),
) -> Dataset:
    """Read the columns in `references`. New rows take their factor levels from `fitted_data`.

    `time` defaults to the row order, unless it is in `response`.
    """
    references = [*references]
    ordered = ordered or any(reference.lag for reference in references)
    names = [reference.name for reference in references]
    omissible = ["pi"] * ("pi" in names) + ["time"] * (
        ordered or ("time" in names and not fitted_data)
    )
    omissible = [name for name in omissible if VariableReference(name) not in response]
    series = series if ordered or not fitted_data else None
    known = fitted_data.batch.columns.items() if fitted_data else ()
    selection = ColumnSelection(
        [name for name in (*names, *filter(None, [series])) if name not in omissible],
        [*omissible, *(reference.name for reference in optional)],
        levels={name: column.levels for name, column in known if isinstance(column, Factor)},
        factors=[reference.name for reference in references if reference.role == "factor"],
        identifiers=[reference.name for reference in references if reference.role == "group"],
    )
    return read_dataset(
        source,
        selection,
        options,
        groups={series: ()} if series else None,
        series=series,
        ordered=ordered,
    )


def _describe_event_level(estimator: Estimator, data: Dataset) -> Iterator[str]:
    """Name the level of a binary response that is modeled, as every sign depends on it."""
    match estimator.formula and estimator.formula.response:
        case Name(name) if isinstance(column := data.batch.columns[name], Factor):
            if estimator.regression and estimator.regression.response_family.is_ordinal:
                yield f"The levels of {name} are taken in the order {' < '.join(column.levels)}."
                return
            yield f'The model is of the probability that {name} is "{column.levels[-1]}".'


def _find_inestimable_terms(model: RegressionFit) -> Iterator[Finding]:
    for kind, reason, mask in (
        (FlagKind.SEPARATION, DataReason.SEPARATION, model.diverging[0]),
        (FlagKind.COLLINEAR, DataReason.ALIASED, model.aliased[0]),
    ):
        if mask.any():
            yield Finding(kind, reason, tuple(compress(model.names, mask)))
