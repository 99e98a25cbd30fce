"""Fitting one node's equation, and formatting it as spec text."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from scipy import special
lazy from scipy.optimize import minimize_scalar
lazy from scipy.stats import weibull_min

from truedag.empirical.calibration.equation_templates import INVERSE_LINKS, EquationTemplate
from truedag.empirical.calibration.node_data import NodeData, estimate_bounds
from truedag.empirical.inference import measure_overdispersion
from truedag.errors import TruedagError
from truedag.estimation.batch import Batch
from truedag.estimation.design.model_frame import get_series
from truedag.estimation.regression_fit import RegressionFit
from truedag.language.syntax import (
    PRECEDENCE,
    Call,
    Expr,
    Infix,
    Name,
    Number,
    String,
    format_expression,
    map_children,
    quote_name,
)
from truedag.language.values import Array, Factor

_FAMILIES = {"bernoulli": "binomial", "exponential": "gamma", "weibull_ph": "weibull"}
_ROUNDING_TOLERANCE = 0.002  # of the noise's scale: the largest rounding error in a term
_MAX_LEVELS = 20  # of a factor that has parents
_MAX_STACKED_ROWS = 1_000_000  # rows times cuts


def round_significant(value: float, tolerance: float = math.inf) -> float:
    """Round to three significant figures, or to more if the error would exceed `tolerance`."""
    if not value:
        return 0.0
    exponent = math.floor(math.log10(min(abs(value) / 100, tolerance or math.inf)))
    return round(float(value), -exponent)


def _format_literal(value: float) -> str:
    return format_expression(Number(value))


def _format_rounded(values: Iterable[float], tolerance: float = math.inf) -> str:
    return ", ".join(_format_literal(round_significant(value, tolerance)) for value in values)


@dataclass
class EquationFitter:
    """Fits templates and formats the results.

    A param that was the whole of one coefficient keeps its name, so that sweeps over it still
    work. Its fitted value is stored in `params`.
    """

    free_params: Collection[str]  # the params that are used just once
    batch: Batch
    params: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def format_coefficient(
        self, value: float, original: Expr | None, tolerance: float = math.inf
    ) -> str:
        """Format `value`, or assign it to the param that `original` names and return that name."""
        name = (
            original.span.text.strip("`")
            if isinstance(original, Number) and original.span
            else None
        )
        if name is None or name not in self.free_params:
            return _format_literal(round_significant(value, tolerance))
        self.params[name] = round_significant(value, tolerance)
        return quote_name(name)

    def _format_multiplicand(self, expr: Expr) -> str:
        product = isinstance(expr, Infix) and {*expr.operators} == {"*"}
        return format_expression(self._simplify_term(expr), 0 if product else PRECEDENCE["*"])

    def _simplify_term(self, expr: Expr) -> Expr:
        """Restore `pi`, and give each lag a typical initial value instead of 0."""
        match expr:
            case Number(math.pi) if "pi" not in self.batch.columns:
                return Name("pi")
            case Call("lag", (Name(name) as subject, steps, _)):
                column = self.batch.columns[name]
                if isinstance(column, Factor):
                    mode = column.levels[np.bincount(column.codes[column.codes >= 0]).argmax()]
                    return Call("lag", (subject, steps, String(mode)))
                median = float(np.nanquantile(column, 0.5, method="lower"))
                if abs(median) > (sd := float(np.nanstd(column))) / 4:
                    return Call("lag", (subject, steps, Number(round_significant(median, sd))))
                return Call("lag", (subject,) if steps == Number(1) else (subject, steps))
        return map_children(expr, self._simplify_term)

    def format_predictor(
        self,
        template: EquationTemplate,
        rows: NodeData,
        fit: RegressionFit,
        scale: float = 1.0,
        intercept: bool = True,
    ) -> str:
        """Format the linear predictor of `fit`, with rounding errors small against `scale`."""
        beta, tolerance = fit.solution.beta[0], _ROUNDING_TOLERANCE * scale
        if fit.diverging.any():
            self.notes.append("its parents predict some rows perfectly (separation)")
        parts = (
            [self.format_coefficient(beta[0], template.constants.get(None), tolerance)]
            if intercept
            else []
        )
        for (term, values), slope in zip(rows.terms.items(), beta[1:], strict=False):
            size = math.sqrt(np.mean(values * values)) or 1.0
            number = self.format_coefficient(slope, template.constants.get(term), tolerance / size)
            parts.append(f"{number} * {self._format_multiplicand(term)}")
        signed = (f"- {part[1:]}" if part[0] == "-" else f"+ {part}" for part in parts[1:])
        return " ".join([*parts[:1], *signed]) or "0"

    def fit_equation(self, template: EquationTemplate, rows: NodeData) -> str:
        """Fit a numeric node, and return its equation."""
        if template.distribution in INVERSE_LINKS:
            unscaled = replace(
                rows, y=np.round((rows.y - template.shift) / template.multiplier, 12)
            )
            is_scaled = template.shift or template.multiplier != 1
            prefix = f"{_format_literal(template.shift)} + " if template.shift else ""
            prefix += f"{_format_literal(template.multiplier)} * " * (template.multiplier != 1)
            return prefix + self.fit_glm(template, unscaled if is_scaled else rows)[0]
        if template.distribution in ("normal", "lognormal", "student_t", "ar1"):
            return self.fit_additive(template, rows)[0]
        if template.distribution == "ordinal":
            return self._fit_ordinal(template, rows)
        if template.distribution == "uniform":
            limits = _format_rounded(
                [rows.y.min(), rows.y.max()], _ROUNDING_TOLERANCE * np.ptp(rows.y)
            )
            return f"uniform({limits})"
        if template.distribution == "bounded":
            low, width = estimate_bounds(rows.y)
            mean, variance = (rows.y.mean() - low) / width, rows.y.var() / width**2
            offset, scale = (
                _format_rounded([v], _ROUNDING_TOLERANCE * width) for v in (low, width)
            )
            precision = mean * (1 - mean) / variance - 1
            return f"{offset} + {scale} * beta({_format_rounded([mean, precision])})"
        if template.distribution == "weibull":
            return (
                f"weibull({_format_rounded(weibull_min.fit(rows.y, floc=0)[::2])})"  # shape, scale
            )
        values, counts = np.unique(rows.y, return_counts=True)
        return _format_categorical([*map(_format_literal, values)], counts)

    def fit_glm(
        self, template: EquationTemplate, rows: NodeData, suffix: str = ""
    ) -> tuple[str, RegressionFit]:
        """Fit a GLM or hazard. Return the equation, with `suffix` in its predictor, and the fit."""
        distribution, inverse = template.distribution, INVERSE_LINKS[template.distribution]
        if distribution == "bernoulli" and not template.has_declared_terms:
            rows = rows.add_nonlinear_terms("binomial")
        fit = rows.fit(_FAMILIES.get(distribution, distribution))
        if distribution == "poisson" and (ratio := measure_overdispersion(fit)):
            self.notes.append(f"it varies {ratio:.1f} times as much as a Poisson, and so is negbin")
            return self.fit_glm(replace(template, distribution="negbin"), rows, suffix)
        if rows.terms or template.exposure or suffix:
            mean = f"{inverse}({self.format_predictor(template, rows, fit)}{suffix})"
        else:
            level = (
                math.exp(fit.coef.item()) if fit.family.is_survival else float(np.nanmean(fit.mean))
            )
            tolerance = min(level, 1 - level) / 100 if inverse != "exp" else math.inf
            mean = self.format_coefficient(
                level,
                next(filter(None, map(template.constants.get, ("p", "mean", "rate"))), None),
                tolerance,
            )
        arguments = [
            f"{self._format_multiplicand(template.exposure)} * {mean}"
            if template.exposure
            else mean
        ]
        if template.trials:
            arguments.insert(0, format_expression(template.trials))
        if extra := {"negbin": "size", "gamma": "shape", "beta": "precision"}.get(distribution):
            value = (
                1 / fit.dispersion[0]
                if fit.dispersion_parameter is None
                else fit.dispersion_parameter.item()
            )
            arguments.append(self.format_coefficient(value, template.constants.get(extra)))
        elif fit.family.is_survival:
            shape = fit.parameters["shape"].value.item()
            tolerance = _ROUNDING_TOLERANCE / max(float(np.abs(np.log(rows.y)).max()), 1)
            arguments.append(
                self.format_coefficient(shape, template.constants.get("shape"), tolerance)
            )
        return f"{distribution}({', '.join(arguments)})", fit

    def fit_additive(
        self, template: EquationTemplate, rows: NodeData, suffix: str = ""
    ) -> tuple[str, RegressionFit]:
        """Fit additive noise. Return the equation, with `suffix` in its mean, and the fit."""
        if template.distribution == "lognormal":
            rows = replace(rows, y=np.log(rows.y))
        elif not template.has_declared_terms:
            rows = rows.add_nonlinear_terms("gaussian")
        noise_scale = np.ones(len(rows.y)) if rows.noise_scale is None else np.abs(rows.noise_scale)
        if not noise_scale.all():
            raise TruedagError("its sd is 0 in some rows", hint="Give it a simpler equation.")
        fit = rows.fit(weights=None if rows.noise_scale is None else noise_scale**-2)
        sd, shape = math.sqrt(fit.dispersion[0]), ""
        if template.distribution == "student_t":
            fit, df, sd = _fit_student_t(rows, noise_scale)
            shape = self.format_coefficient(df, template.constants.get("df"))
        if template.distribution == "ar1":
            residuals = np.full((1, self.batch.row_count), np.nan)
            residuals[0, rows.row_indices] = fit.compute_residuals()[0] / noise_scale
            pairs = np.vstack(
                [residuals, np.asarray(get_series(self.batch).lag_column(residuals, 1))]
            )
            current, previous = pairs[:, np.isfinite(pairs).all(0)]
            if len(current) < 3:
                raise TruedagError("its series are too short for ar1()", hint="Use normal().")
            rho = float(np.clip(current @ previous / (previous @ previous), -0.999, 0.999))
            sd, shape = (
                float(np.std(current - rho * previous)),
                self.format_coefficient(rho, template.constants.get("rho")),
            )
        if (
            sd * noise_scale.max() <= 1e-9 * np.abs(rows.y).max()
            and template.distribution == "normal"
        ):
            return self.format_predictor(
                template, rows, fit, rows.y.std() / 1000
            ) + suffix, fit  # a deterministic node
        mean = (
            self.format_predictor(template, rows, fit, sd * float(np.median(noise_scale))) + suffix
        )
        name = {"student_t": "scale", "lognormal": "sdlog"}.get(template.distribution, "sd")
        scale = self.format_coefficient(sd, template.constants.get(name))
        scale += (
            f" * {self._format_multiplicand(template.noise_scale)}" if template.noise_scale else ""
        )
        if template.distribution == "ar1":
            return f"{mean} + ar1({shape}, {scale})", fit
        return f"{template.distribution}({shape and shape + ', '}{mean}, {scale})", fit

    def _fit_ordinal(self, template: EquationTemplate, rows: NodeData) -> str:
        """Fit proportional odds as one logistic regression on rows stacked for each threshold."""
        values = np.unique(rows.y)
        if not 1 < len(values) <= _MAX_LEVELS:
            raise TruedagError(f"{len(values):,} values cannot be ordinal", hint="Use normal().")
        if len(rows.y) > (max_rows := _MAX_STACKED_ROWS // len(values)):
            sampled = np.random.default_rng(0).choice(len(rows.y), max_rows, replace=False)
            rows = rows.take_rows(np.union1d(sampled, np.unique(rows.y, return_index=True)[1]))
            self.notes.append(f"it is fitted to about {max_rows:,} of the rows, drawn at random")
        cut = np.repeat(np.arange(len(values) - 1), len(rows.y))
        stacked = rows.take_rows(np.tile(np.arange(len(rows.y)), len(values) - 1))
        dummies: dict[Expr, Array] = {Number(k): cut == k for k in range(1, len(values) - 1)}
        stacked = replace(stacked, y=stacked.y > values[cut], terms={**stacked.terms, **dummies})
        fit = stacked.fit("binomial")
        beta = fit.solution.beta[0]
        cuts = -beta[0] - np.append(0, beta[1 + len(rows.terms) :])
        tolerance = min(_ROUNDING_TOLERANCE, np.diff(cuts).min(initial=1) / 10)
        score = self.format_predictor(template, rows, fit, intercept=False)
        draw = f"ordinal({score}, [{_format_rounded(cuts, tolerance)}])"
        if np.any(np.diff(values) != 1):
            return f"[{', '.join(map(_format_literal, values))}][{draw}]"
        return f"{_format_literal(values[0])} + {draw}" if values[0] else draw

    def fit_factor(self, template: EquationTemplate, rows: NodeData, levels: Sequence[str]) -> str:
        """Return a continuation-ratio equation: each level against those after it."""
        codes, counts = np.unique(rows.y, return_counts=True)
        labels = [format_expression(String(levels[code])) for code in codes]
        if not rows.terms or len(codes) == 1:
            return _format_categorical(labels, counts)
        if len(codes) > _MAX_LEVELS:
            message = f"a factor with parents can have {_MAX_LEVELS} levels, not {len(codes):,}"
            raise TruedagError(message, hint="Merge the rare levels.")
        text = labels[-1]
        for code, label in zip(codes[-2::-1], labels[-2::-1], strict=True):
            remaining = rows.take_rows(rows.y >= code)
            choice = EquationTemplate(
                "bernoulli", template.terms, has_declared_terms=template.has_declared_terms
            )
            condition = self.fit_glm(choice, replace(remaining, y=remaining.y == code))[0]
            text = f"ifelse({condition}, {label}, {text})"
        return text


def _format_categorical(labels: Sequence[str], counts: Array) -> str:
    decimal_count = max(3, 1 - math.floor(math.log10(counts.min() / counts.sum())))
    fractions = np.round(counts / counts.sum(), decimal_count)
    fractions[fractions.argmax()] += 1 - fractions.sum()
    probabilities = ", ".join(
        _format_literal(round(share, decimal_count)) for share in fractions.tolist()
    )
    return f"categorical([{', '.join(labels)}], [{probabilities}])"


def _fit_student_t(rows: NodeData, noise_scale: Array) -> tuple[RegressionFit, float, float]:
    """Fit Student's t by alternating maximization. Return the fit, the df and the scale."""
    residuals = (rows.y - np.median(rows.y)) / noise_scale
    scale, df = float(np.median(np.abs(residuals)) or residuals.std()), 4.0

    def compute_loss(log_df: float) -> float:
        v = math.exp(log_df)
        tails = np.log1p((residuals / scale) ** 2 / v).mean() * (v + 1) / 2
        return float(tails + special.betaln(v / 2, 0.5) + log_df / 2)

    for _ in range(100):
        weights, previous = (df + 1) / (df + (residuals / scale) ** 2), (scale, df)
        fit = rows.fit(weights=weights / noise_scale**2)
        residuals = fit.compute_residuals()[0] / noise_scale
        scale = math.sqrt(weights @ residuals**2 / weights.sum())
        df = math.exp(minimize_scalar(compute_loss, bounds=(-1, 5), options={"xatol": 1e-3}).x)
        if np.allclose((scale, df), previous, rtol=1e-3, atol=0):
            break
    return fit, df, scale
