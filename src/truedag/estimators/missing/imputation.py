"""Multiple imputation by chained equations, pooled by Rubin's rules.

A continuous variable is drawn from a Bayesian linear regression, and a categorical one from a
sequence of logistic regressions. A variable with a restricted support, such as a count, takes an
observed value by predictive mean matching.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
lazy from scipy.special import expit

from truedag.curves import Curve
from truedag.estimand.definition import Estimand
from truedag.estimation.batch import Batch
from truedag.estimation.design.matrix import Design
from truedag.estimation.design.model_data import ModelData
from truedag.estimation.design.model_frame import ModelFrame
from truedag.estimation.estimates import Estimate, Estimates, Failure, add_failure
from truedag.estimation.formula.parser import Formula
from truedag.estimation.formula.terms import Term
from truedag.estimation.regression import Regression
from truedag.estimation.regression_fit import RegressionFit
from truedag.estimators.base import EstimatorFit
from truedag.estimators.binary_exposure import get_codes, is_binary
from truedag.estimators.composite import merge_failures
from truedag.estimators.formula_estimator import create_generators
from truedag.estimators.missing.base import MissingDataEstimator
from truedag.language.syntax import Call, Name, collect_names
from truedag.language.values import Array, Column, Factor, is_missing

_DEFAULT_IMPUTATIONS = 10
_ITERATIONS = 10  # of the chained equations, if several variables are incomplete
_STREAM_KEY = 1
_HAZARD_COLUMN = "`hazard"  # no variable's name contains a backquote
_MIN_TIED_DONORS = 5
_MIN_ROWS_PER_TERM = 4  # observed in each stratum
_SIDES: tuple[Literal["left"], Literal["right"]] = "left", "right"

type Generators = Sequence[np.random.Generator]


class ImputationEstimator(MissingDataEstimator):
    """Applies `inner` to several completed copies of each data set."""

    @property
    def imputation_count(self) -> int:
        """The number of completed copies."""
        return self.options.imputations or _DEFAULT_IMPUTATIONS

    def count_cells(self, design: Design, estimand: Estimand | None) -> int:
        """Count every completed copy, and the imputation models' designs."""
        own_cells = len(self.references) * design.frame.batch.row_count
        return self.imputation_count * (self.inner.count_cells(design, estimand) + own_cells)

    def fit_chunk(
        self, batch: Batch, estimand: Estimand | None, terms: Collection[str]
    ) -> EstimatorFit:
        """Impute, estimate on each completed copy, and pool."""
        if not (incomplete := self.find_incomplete_variables(batch)):
            return self.inner.fit(batch, estimand, terms)
        completed, failure = self._impute_batch(batch, incomplete, estimand)
        estimates = self.inner.estimate(completed, estimand, terms)
        pooled = pool_estimates(estimates, self.imputation_count)

        def compute_curves() -> tuple[Curve, ...]:
            curves = self.inner.fit(completed, estimand).compute_curves()
            if batch.replicate_count > 1:
                return curves
            # The spread of one data set's copies is only part of the sampling error.
            return tuple(replace(curve, low=(), high=()) for curve in curves)

        pooled = replace(pooled, failure=merge_failures(failure, pooled.failure))
        return EstimatorFit(pooled, compute_curves=compute_curves)

    def _impute_batch(
        self, batch: Batch, incomplete: list[str], estimand: Estimand | None
    ) -> tuple[Batch, Array]:
        """Return a batch with the copies of each replicate adjacent, and the failure codes."""
        count, shape = self.imputation_count, (batch.replicate_count, batch.row_count)
        generators = create_generators(batch, batch.replicate_count, _STREAM_KEY)
        is_observed = {
            name: np.broadcast_to(~is_missing(batch.columns[name]), shape) for name in incomplete
        }
        current = replace(
            batch,
            columns={
                **batch.columns,
                **{name: _fill_missing(batch.columns[name]) for name in incomplete},
            },
            incomplete_columns=batch.incomplete_columns.difference(incomplete),
            cache={},
        )
        is_present = True if batch.mask is None else batch.mask
        failure = np.zeros(batch.replicate_count, np.int8)
        # One incomplete variable needs no iteration, and its model is fitted once for all copies.
        for name in incomplete * (1 if len(incomplete) == 1 else _ITERATIONS):
            observed = is_observed[name] & is_present
            terms = self._build_terms(name, estimand)
            stratum = self._find_stratum(batch, name, estimand)
            if stratum is None:
                values, too_few = self._draw_variable(current, name, terms, observed, generators)
            else:
                # A replicate with a small stratum has one model for all its rows.
                size = np.minimum((observed & stratum).sum(1), (observed & ~stratum).sum(1))
                stratum = stratum & (size >= _MIN_ROWS_PER_TERM * (len(terms) + 1))[:, None]
                (values, too_few), (others, _) = (
                    self._draw_variable(current, name, terms, observed & rows, generators)
                    for rows in (~stratum, stratum)
                )
                np.copyto(values, others, where=stratum[:, None])
            failure = add_failure(failure, too_few, Failure.TOO_FEW_ROWS)
            column = batch.columns[name]
            np.copyto(values, get_codes(column)[:, None], where=is_observed[name][:, None])
            values = values.reshape(-1, batch.row_count)
            if current.replicate_count == batch.replicate_count:
                current = _repeat_replicates(current, count, name)
            imputed = (
                Factor(values.astype(int), column.levels) if isinstance(column, Factor) else values
            )
            current = replace(current, columns={**current.columns, name: imputed}, cache={})
        return current, failure

    def _find_stratum(self, batch: Batch, name: str, estimand: Estimand | None) -> Array | None:
        """Return the rows in which `name` has a separate model, if a binary variable defines any.

        That is the exposure, whose effect may vary, or else a variable that interacts with `name`.
        It must be complete.
        """
        candidates = [*estimand.exposures] if estimand else []
        for term in self.regression.formula.terms:
            names = [reference.name for reference in term.references]
            candidates += names if name in names and len(term.parts) > 1 else []
        for other in candidates:
            is_complete = other in batch.columns and other not in batch.incomplete_columns
            if is_complete and is_binary(batch.columns[other]):
                return np.asarray(get_codes(batch.columns[other]) == 1)
        return None

    def _draw_variable(
        self,
        batch: Batch,
        name: str,
        terms: tuple[Term, ...],
        observed: Array,
        generators: Generators,
    ) -> tuple[Array, Array]:
        """Draw `name` in every row of every copy, from its model on the `observed` rows.

        `batch` has one or all copies of each replicate. Returns the draws, of shape (replicates,
        copies, rows), and whether each replicate has too few observed rows.
        """
        column, shape = (
            batch.columns[name],
            (len(generators), self.imputation_count, batch.row_count),
        )
        weights = np.repeat(observed * 1.0, batch.replicate_count // len(generators), 0)
        placeholder = "`response"
        codes = np.broadcast_to(get_codes(column), weights.shape) * 1.0
        batch = replace(batch, columns={**batch.columns, placeholder: codes})
        if Term((Name(_HAZARD_COLUMN),)) in terms:
            hazard = _estimate_cumulative_hazard(batch, self.regression.formula)
            batch = replace(batch, columns={**batch.columns, _HAZARD_COLUMN: hazard})
        regression = Regression(Formula("", Name(placeholder), terms=terms))
        data = regression.build_data(batch)
        too_few = observed.sum(1) <= len(data.design.columns)

        def draw_predictor(fit: RegressionFit, scale: Array) -> Array:
            """Return the linear predictor at coefficients drawn from their posterior."""
            beta, width = fit.solution.beta, fit.solution.beta.shape[1]
            normal = _draw_normal(generators, (*shape[:2], width)) * scale
            deviations = normal.reshape(len(beta), -1, width) @ fit.solution.root
            draws = np.nan_to_num(beta[:, None] + deviations * ~fit.diverging.any(1)[:, None, None])
            return np.reshape(draws @ data.design.matrix, shape)

        if isinstance(column, Factor) or is_binary(column):
            level_count = len(column.levels) if isinstance(column, Factor) else 2
            values, logistic = np.zeros(shape), replace(regression, family="binomial", link=None)
            for level in range(level_count - 1):  # P(above the level | at least the level)
                fit = logistic.fit_data(
                    ModelData(data.design, (data.y > level) * 1.0, weights * (codes >= level))
                )
                uniform = np.array([generator.random(shape[1:]) for generator in generators])
                values += (values == level) & (uniform < expit(draw_predictor(fit, np.ones(1))))
            return values, too_few

        fit = regression.fit_data(ModelData(data.design, data.y, weights))
        df = np.maximum(weights.sum(1) - fit.solution.edf, 1).reshape(shape[0], -1)
        squares = np.nan_to_num(fit.dispersion * fit.df_resid).reshape(shape[0], -1)
        chi_squares = np.array(
            [rng.chisquare(each.min(), shape[1]) for rng, each in zip(generators, df, strict=True)]
        )
        sigma = np.sqrt(squares / chi_squares)[..., None]
        predicted = draw_predictor(fit, sigma)
        if self._needs_observed_values(batch, name):
            donors = codes.reshape(shape[0], -1, shape[2])[:, 0]
            return _match_predicted_means(predicted, donors, observed, generators), too_few
        noise = _draw_normal(generators, shape)
        noise *= sigma
        return np.add(predicted, noise, out=noise), too_few

    def _build_terms(self, name: str, estimand: Estimand | None) -> tuple[Term, ...]:
        """Return the predictors of `name`, which keep the analysis model's structure."""
        formula = self.regression.formula
        terms = [*self.build_predictor_terms([name])]
        terms += [Term((Call("C", (random.group,)),)) for random in formula.random]
        # The analysis averages over auxiliary variables, so they may modify the exposure's effect.
        for exposure in map(Name, estimand.exposures if estimand else ()):
            if Term((exposure,)) in terms:
                modifiers = (
                    t for t in self.auxiliary_terms if t in terms and exposure not in t.parts
                )
                terms += [Term((exposure, *term.parts)) for term in list(modifiers)]
        response = formula.response
        is_scalar = not formula.binomial_counts and not formula.survival
        is_covariate = all(r.name != name for r in formula.response_references)
        if formula.survival and is_covariate:
            # White and Royston (2009): the event indicator, and the hazard with its interactions.
            hazard = Name(_HAZARD_COLUMN)
            covariates = [term for term in formula.terms if term in terms]
            terms += [Term((hazard,)), Term((Call("sqrt", (hazard,)),))]
            terms += [Term((*term.parts, hazard)) for term in covariates]
            terms += [Term((formula.survival.event, Call("sqrt", (hazard,))))]
        elif is_scalar and is_covariate:
            terms.append(Term((response,)))
            # An interaction of name with z implies that its slope on the response varies with z.
            for term in formula.terms:
                others = tuple(part for part in term.parts if name not in collect_names(part))
                if others and others != term.parts:
                    terms.append(Term((*others, response)))
        return tuple(dict.fromkeys(terms))

    def _needs_observed_values(self, batch: Batch, name: str) -> bool:
        """Whether normal draws of `name` would leave its domain or distort its distribution."""
        formula = self.regression.formula
        if formula.survival:  # given an event time, a covariate is skewed and heteroskedastic
            return True
        if any(reference.name == name for reference in formula.response_references):
            is_linear = self.regression.response_family.is_least_squares
            return not (is_linear and isinstance(formula.response, Name))
        parts = (*(part for term in formula.terms for part in term.parts), *formula.offsets)
        return name in batch.integer_columns or any(
            not isinstance(part, Name) and name in collect_names(part) for part in parts
        )


def pool_estimate(estimate: Estimate, count: int) -> Estimate:
    """Combine each `count` adjacent estimates by Rubin's rules.

    The variance is W + (1 + 1 / count) B, for the mean variance W within imputations and the
    variance B between them. The degrees of freedom are those of Barnard and Rubin (1999).
    """
    values = estimate.value.reshape(-1, count)
    between = (1 + 1 / count) * values.var(1, ddof=1)
    total = (estimate.se.reshape(-1, count) ** 2).mean(1) + between
    fraction = np.nan_to_num(between / total)
    inverse_df = fraction**2 / (count - 1)
    if estimate.df is not None:
        complete_df = np.broadcast_to(estimate.df, estimate.value.shape).reshape(-1, count).mean(1)
        inverse_df += (1 + 2 / (complete_df + 1)) / (complete_df * (1 - fraction))
    return Estimate(values.mean(1), np.sqrt(total), 1 / np.maximum(inverse_df, 1e-9))


def pool_estimates(estimates: Estimates, count: int) -> Estimates:
    """Pool the effect and the terms of each `count` adjacent fits, and average the statistics."""

    def average_copies(values: Array) -> Array:
        return np.asarray(values.reshape(-1, count).mean(1))

    return Estimates(
        merge_failures(*estimates.failure.reshape(-1, count).T),
        average_copies(estimates.row_counts).round().astype(int),
        estimates.effect and pool_estimate(estimates.effect, count),
        {name: pool_estimate(estimate, count) for name, estimate in estimates.terms.items()},
        None if estimates.coefficient is None else average_copies(estimates.coefficient),
        statistics={name: average_copies(values) for name, values in estimates.statistics.items()},
        detail=estimates.detail,
    )


def _estimate_cumulative_hazard(batch: Batch, formula: Formula) -> Array:
    """Return the Nelson-Aalen estimate at each row's own time, ignoring delayed entry."""
    assert formula.survival
    frame = ModelFrame.from_batch(batch, ())
    times, events, is_present = np.broadcast_arrays(
        frame.evaluate_column(formula.survival.stop),
        frame.evaluate_column(formula.survival.event) == 1,
        frame.ones,
    )
    order = times.argsort(1, kind="stable")
    at_risk = np.take_along_axis(is_present, order, 1)[:, ::-1].cumsum(1)[:, ::-1]
    increments = np.take_along_axis(events, order, 1) / np.maximum(at_risk, 1)
    hazard = np.empty(times.shape)
    np.put_along_axis(hazard, order, increments.cumsum(1), 1)
    return hazard


def _fill_missing(column: Column) -> Column:
    """Start the chained equations from each replicate's first observed value."""
    codes, is_absent = get_codes(column), is_missing(column)
    first = np.take_along_axis(codes, is_absent.argmin(1, keepdims=True), 1)
    if isinstance(column, Factor):
        return Factor(np.where(is_absent, np.maximum(first, 0), codes), column.levels)
    return np.where(is_absent, np.nan_to_num(first, nan=1.0), codes)


def _repeat_replicates(batch: Batch, count: int, excluded: str) -> Batch:
    def repeat_rows(values: Array) -> Array:
        return values if len(values) == 1 else values.repeat(count, 0)

    columns = {
        name: Factor(repeat_rows(column.codes), column.levels)
        if isinstance(column, Factor)
        else repeat_rows(column)
        for name, column in batch.columns.items()
        if name != excluded
    }
    return replace(
        batch,
        columns=columns,
        replicate_count=batch.replicate_count * count,
        mask=None if batch.mask is None else repeat_rows(np.atleast_2d(batch.mask)),
        first_replicate=batch.first_replicate * count,
        # With one replicate every column looks shared, though it differs in the next batch.
        study_cache={},
    )


def _draw_normal(generators: Generators, shape: tuple[int, ...]) -> Array:
    draws = np.empty(shape)
    for generator, replicate in zip(generators, draws, strict=True):
        generator.standard_normal(out=replicate)
    return draws


def _match_predicted_means(
    predicted: Array, values: Array, observed: Array, generators: Generators
) -> Array:
    """Give each row the value of one of five neighbors by `predicted`, among resampled donors.

    Resampling the donors for each copy is the approximate Bayesian bootstrap.
    """
    draws = np.broadcast_to(values[:, None], predicted.shape).copy()
    for i, generator in enumerate(generators):
        pool, recipients = np.flatnonzero(observed[i]), np.flatnonzero(~observed[i])
        for copy, means in enumerate(predicted[i] if len(pool) else ()):
            donors = pool[generator.integers(len(pool), size=len(pool))]
            donors = donors[means[donors].argsort(kind="stable")]
            low, high = (means[donors].searchsorted(means[recipients], side) for side in _SIDES)
            is_tied = high - low >= _MIN_TIED_DONORS  # then draw from exactly those donors
            low, high = np.where(is_tied, low, low - 2), np.where(is_tied, high, low + 3)
            indices = generator.integers(low.clip(0, len(pool) - 1), high.clip(1, len(pool)))
            draws[i, copy, recipients] = values[i, donors[indices]]
    return draws
