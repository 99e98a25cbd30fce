"""One node's complete rows: regressions on them, and the distribution that fits them best."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import combinations, compress

import numpy as np
from scipy import special

from truedag.empirical.calibration.equation_templates import EquationTemplate, multiply_factors
from truedag.empirical.expressions import evaluate_expression
from truedag.empirical.inference import measure_overdispersion
from truedag.errors import TruedagError
from truedag.estimation.batch import Batch
from truedag.estimation.estimates import Failure
from truedag.estimation.formula.parser import parse_formula
from truedag.estimation.regression import Regression
from truedag.estimation.regression_fit import RegressionFit
from truedag.io.dataset import infer_variable_type, resembles_count
from truedag.language.syntax import Call, Expr, Infix, Name, Number
from truedag.language.values import Array, Column, Factor, is_missing
from truedag.messages.simulation_flags import describe_failure

_MAX_DISCRETE_VALUES = 10
_AIC_MARGIN = 10  # by which another distribution must improve on the normal
_MAX_SAMPLED_ROWS = 20_000
_LARGE_COUNT_MEAN = 10  # above which continuous distributions are also compared
_MIN_Z_SCORE = 4  # standard errors, for a curve or a product to be added automatically
_MAX_SCREENED_ROWS = 20_000
_MAX_INTERACTING_TERMS = 10
_MAX_SKEWNESS = 2  # an exponential distribution's skewness


@dataclass(frozen=True)
class NodeData:
    """The complete rows of one node's regression. Every array has the shape (rows,).

    Attributes
    ----------
    y
        The node's values, or a factor's codes.
    terms
        The values of each predictor.
    trials, exposure, noise_scale
        The values of the corresponding parts of the `EquationTemplate`.
    groups
        The group codes of each random intercept, by a name that is valid in a formula.
    event, start
        For an event time, whether the event was observed at `y`, and the time of entry.
    """

    y: Array
    terms: Mapping[Expr, Array]
    row_indices: Array  # in the batch
    trials: Array | None = None
    exposure: Array | None = None
    noise_scale: Array | None = None
    groups: Mapping[str, Array] = frozendict()
    event: Array | None = None
    start: Array | None = None

    @classmethod
    def from_batch(
        cls, batch: Batch, column: Column, template: EquationTemplate, mask: Array
    ) -> NodeData:
        """Evaluate `template` on the rows of `batch` that are complete and in `mask`."""
        extra_terms = (template.trials, template.exposure, template.noise_scale)
        evaluated = {
            expr: evaluate_expression(batch, expr)
            for expr in (*template.terms, *filter(None, extra_terms))
        }
        for values in (column, *evaluated.values()):
            mask = mask & ~is_missing(values)[0]
        rows = np.flatnonzero(mask)
        if len(rows) < len(template.terms) + 3:
            raise TruedagError(f"there are too few complete rows ({len(rows)})", hint="Add rows.")

        def take_values(values: Column) -> Array:
            return np.asarray((values.codes if isinstance(values, Factor) else values)[0, rows])

        terms = {term: take_values(evaluated[term]) for term in template.terms}
        trials, exposure, noise_scale = (
            take_values(evaluated[expr]) if expr else None for expr in extra_terms
        )
        return cls(take_values(column), terms, rows, trials, exposure, noise_scale)

    def take_rows(self, rows: Array | slice) -> NodeData:
        """Return the subset of rows selected by a mask, indices or a slice."""
        arrays = {k: v[rows] for k, v in vars(self).items() if isinstance(v, np.ndarray)}
        return replace(
            self,
            terms={k: v[rows] for k, v in self.terms.items()},
            groups={k: v[rows] for k, v in self.groups.items()},
            **arrays,
        )

    def resample_rows(self, weights: Array) -> NodeData:
        """Return a systematic sample of the same size, in proportion to `weights`."""
        order = np.argsort(self.y, kind="stable")  # which keeps the sampling error of `y` small
        positions = (np.arange(len(order)) + 0.5) * weights.mean()
        return self.take_rows(order[np.searchsorted(np.cumsum(weights[order]), positions)])

    def fit(
        self,
        family: str = "gaussian",
        *,
        weights: Array | None = None,
        se: str = "model",
        strict: bool = True,
    ) -> RegressionFit:
        """Regress `y` on an intercept and the terms, in that order.

        With `strict`, a failed fit raises. Separation does not: it simulates as a near certainty.
        """
        columns = {f"t{i}": values for i, values in enumerate(self.terms.values())}
        predictors = ["1", *columns, *(f"(1 | {name})" for name in self.groups)]
        predictors += [] if self.exposure is None else ["offset(log(exposure))"]
        response = "y" if self.trials is None else "cbind(y, trials - y)"
        if self.event is not None:
            response = "Surv(y, event)" if self.start is None else "Surv(start, y, event)"
        arrays = {
            name: np.asarray(values, float)[None]
            for name, values in {**vars(self), **columns, **self.groups, "weight": weights}.items()
            if isinstance(values, np.ndarray)
        }
        formula = parse_formula(f"{response} ~ {' + '.join(predictors)}")
        weight = None if weights is None else Name("weight")
        fit = Regression(formula, family, se=se, weights=weight).fit(Batch(arrays, 1, len(self.y)))
        if strict and (code := fit.failure[0]) and not fit.diverging.any():
            cause = describe_failure(Failure(code).name)
            raise TruedagError(f"the fit failed ({cause})", hint="Give it a simpler equation.")
        return fit

    def add_nonlinear_terms(self, family: str) -> NodeData:
        """Add the curves and pairwise products whose z score exceeds `_MIN_Z_SCORE`."""
        subsample = self.take_rows(slice(None, None, -(-len(self.y) // _MAX_SCREENED_ROWS)))
        # Lags are excluded: a squared lag can make the simulated series diverge.
        simple_terms = [term for term in self.terms if isinstance(term, Name) or _is_dummy(term)]
        extra_terms = [
            _build_curve_term(term, subsample.terms[term])
            for term in simple_terms
            if len(np.unique(subsample.terms[term])) > 4
        ]
        extra_terms += (
            map(multiply_factors, combinations(simple_terms, 2))
            if len(simple_terms) <= _MAX_INTERACTING_TERMS
            else ()
        )
        if not extra_terms or len(subsample.y) < 10 * (len(self.terms) + len(extra_terms)):
            return self
        fit = (
            replace(subsample, groups={})
            ._add_terms(extra_terms)
            .fit(family, se="hc3", strict=False)
        )
        with np.errstate(all="ignore"):
            is_significant = (
                (np.abs(fit.coef / fit.se) > _MIN_Z_SCORE) & ~fit.diverging & (fit.failure == 0)
            )
        return self._add_terms([*compress(extra_terms, is_significant[0, -len(extra_terms) :])])

    def _add_terms(self, extra_terms: list[Expr]) -> NodeData:
        return replace(
            self, terms={**self.terms, **{term: self._evaluate_term(term) for term in extra_terms}}
        )

    def _evaluate_term(self, extra_term: Expr) -> Array:
        match extra_term:
            case Call("sqrt", (Call("abs", (term,)),)):
                return np.asarray(np.sqrt(np.abs(self.terms[term])))
            case Infix((term, _), ("^",)):
                return self.terms[term] ** 2
        assert isinstance(extra_term, Infix)
        return np.asarray(self.terms[extra_term.operands[0]] * self.terms[extra_term.operands[1]])


def _build_curve_term(term: Expr, values: Array) -> Expr:
    """Return the square of `term`, or its square root if it has a long right tail.

    A long tail is simulated beyond the data, where a square would dominate the equation. `abs`
    guards against a parent whose fitted equation yields negative values.
    """
    if (
        values.min() >= 0
        and np.mean((values - values.mean()) ** 3) > _MAX_SKEWNESS * values.std() ** 3
    ):
        return Call("sqrt", (Call("abs", (term,)),))
    return Infix((term, Number(2)), ("^",))


def _is_dummy(term: Expr) -> bool:
    return isinstance(term, Infix) and isinstance(term.operands[0], Name)


def has_few_values(rows: NodeData) -> bool:
    """Return whether the response has few distinct values, each in several rows on average."""
    count = len(np.unique(rows.y))
    return count <= _MAX_DISCRETE_VALUES and len(rows.y) >= 5 * count


def select_distribution(rows: NodeData, column: Column) -> str:
    """Return the name of the best distribution by AIC, or "bounded" for a rescaled beta."""
    if infer_variable_type(column).is_binary:
        return "bernoulli"
    sample = rows.take_rows(slice(None, None, -(-len(rows.y) // _MAX_SAMPLED_ROWS)))
    y, is_discrete = sample.y, has_few_values(rows)
    aic: dict[str, float] = {}
    if resembles_count(column):
        fit = sample.fit("poisson", strict=False)
        # Codes such as 0, 1 and 2 lack the upper tail that a count would have.
        if not (is_discrete and special.pdtrc(y.max(), fit.mean).sum() > 4):
            distribution = "negbin" if measure_overdispersion(fit) else "poisson"
            if y.mean() < _LARGE_COUNT_MEAN:
                return distribution
            aic[distribution] = sample.fit(distribution, strict=False).aic[0] - 2 * _AIC_MARGIN
    if is_discrete and not aic:
        return "ordinal" if rows.terms else "categorical"
    aic["normal"] = sample.add_nonlinear_terms("gaussian").fit().aic[0] - _AIC_MARGIN
    if not rows.terms and np.ptp(y):
        low, width = estimate_bounds(y)
        log_jacobian = 2 * len(y) * math.log(width)
        aic["uniform"] = log_jacobian + 4
        if not (fit := replace(sample, y=(y - low) / width).fit("beta", strict=False)).failure[0]:
            aic["bounded"] = fit.aic[0] + log_jacobian + 4 + _AIC_MARGIN
    if rows.y.min() > 0:
        aic["lognormal"] = replace(sample, y=np.log(y)).fit().aic[0] + 2 * np.log(y).sum()
        for family in ("gamma", "beta")[: 1 + (rows.y.max() < 1)]:
            if not (fit := sample.fit(family, strict=False)).failure[0]:
                aic[family] = fit.aic[0]
    return min(aic, key=lambda distribution: np.nan_to_num(aic[distribution], nan=np.inf))


def estimate_bounds(y: Array) -> tuple[float, float]:
    """Return the lower bound and the width of the range, extended by half a mean spacing."""
    values = np.unique(y)
    step = float(np.ptp(values)) / (len(values) - 1)
    return float(values[0]) - step / 2, step * len(values)
