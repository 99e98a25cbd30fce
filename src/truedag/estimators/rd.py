"""The sharp regression discontinuity design, by local polynomials with a triangular kernel.

With a given bandwidth, the fit is local linear. Otherwise the bandwidth is that of Imbens and
Kalyanaraman (2012), times n^(-1/20) to minimize coverage error (Calonico, Cattaneo and Farrell
2020), and the local linear estimate is bias-corrected. With one bandwidth for the estimate and its
bias, the corrected estimate and its robust standard error are those of a local quadratic fit.
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
from pydantic import Field

from truedag.curves import Curve, CurveKind, summarize_curve
from truedag.estimand.definition import Estimand
from truedag.estimand.population import PopulationKind
from truedag.estimand.scale import SCALES
from truedag.estimation.batch import Batch
from truedag.estimation.design.groups import Groups
from truedag.estimation.design.matrix import Design, stack_columns
from truedag.estimation.estimates import Estimate, Estimates, Failure, add_failure
from truedag.estimation.formula.references import VariableReference
from truedag.estimation.glm.working_matrix import compute_weighted_products
from truedag.estimation.linalg.elimination import compute_inverse_root, multiply_vectors
from truedag.estimation.regression import Regression
from truedag.estimators.assumptions import check_placebo_effect
from truedag.estimators.base import (
    CandidateGraphProtocol,
    Capabilities,
    EstimatorFit,
    EstimatorOptions,
    Feature,
    IdentificationCheck,
    Simulator,
)
from truedag.estimators.formula_estimator import FormulaEstimator, with_robust_errors
from truedag.estimators.reasons import EstimatorReason
from truedag.flags import Finding, FlagKind
from truedag.language.syntax import Name
from truedag.language.values import Array

_MIN_SIDE_ROWS = 10  # in a data-driven window, if the side has that many
_BIN_COUNT = 15  # on each side, in the plot
_CURVE_POINT_COUNT = 12


class RdOptions(EstimatorOptions):
    """The keys of ``method = "rd"``."""

    bandwidth: float | None = Field(
        default=None,
        gt=0,
        allow_inf_nan=False,
        description="The half-width of the window around the cutoff. By default it is chosen "
        "from the data, and the estimate is bias-corrected.",
    )


class RdEstimator(FormulaEstimator):
    """The jump in the outcome's regression on the running variable, at the question's cutoff."""

    name = "rd"
    summary = "Compares local polynomial fits on either side of the cutoff that sets the exposure."
    options_type = RdOptions
    options: RdOptions
    capabilities = Capabilities(
        unsupported=(Feature.RANDOM_EFFECTS, Feature.SMOOTHS, Feature.NO_INTERCEPT),
        effects=("total",),
        populations=(PopulationKind.CUTOFF,),
        conditional=False,
    )
    bandwidth_factor = 1.0  # multiplies a data-driven bandwidth

    def __init__(
        self, regression: Regression, options: EstimatorOptions, location: str = ""
    ) -> None:
        super().__init__(regression, options, location)
        self.require_linear_response()
        self.regression = replace(with_robust_errors(regression), family="gaussian", link=None)

    def validate_estimand(self, estimand: Estimand) -> None:
        """Also require one exposure and an untransformed response."""
        super().validate_estimand(estimand)
        self.require_plain_response(estimand)
        if len(estimand.exposures) > 1:
            raise self.build_error("takes one exposure", "Ask about the one that the cutoff sets.")

    def fit_chunk(
        self, batch: Batch, estimand: Estimand | None, terms: Collection[str]
    ) -> EstimatorFit:
        """Fit a polynomial on each side. The formula's other covariates enter additively."""
        if not (estimand and estimand.population and estimand.population.variable):
            raise self.build_error(
                "needs a question with a cutoff", 'Set population = "cutoff(r, 0)" in [question].'
            )
        running, cutoff = estimand.population.variable, estimand.population.cutoff
        formula, (exposure,) = self.regression.formula, estimand.exposures
        covariates = tuple(
            term
            for term in formula.terms
            if not (names := {reference.name for reference in term.references}) <= {running}
            and names.isdisjoint((exposure, *estimand.transforms))
        )
        regression = replace(self.regression, formula=replace(formula, terms=covariates))
        data = regression.build_data(batch, (*self.references, VariableReference(running)))
        frame, binary = data.frame, self.encode_exposure(batch, exposure)
        distance = (frame.evaluate_column(Name(running)) - cutoff) * frame.ones
        exposed = binary.indicator * frame.ones
        sides = np.stack(np.broadcast_arrays(frame.ones - exposed, exposed), 1)
        signed = distance * (2 * exposed - 1)
        if signed.min() < 0 < signed.max():
            raise self.build_error(
                f"needs a sharp design, but {running} at {cutoff:g} does not determine {exposure}",
                "Check the cutoff. For a fuzzy design, ask about compliers() of an indicator of "
                'the side, and use method = "iv" with a window in where.',
            )
        if self.options.bandwidth:
            bandwidth, degree = np.full((1, 1), self.options.bandwidth), 1
        else:
            bandwidth = select_bandwidth(np.abs(distance), data.y, sides, self.bandwidth_factor)
            degree = 2
        scaled = distance / bandwidth
        kernel = np.nan_to_num(np.maximum(1 - np.abs(scaled), 0)) * frame.ones
        weights = kernel if data.weights is None else kernel * data.weights

        # Columns 0 and 1 are the unexposed and the exposed intercept: the two means at the cutoff.
        powers = [np.ones((1, 1)), scaled, scaled * scaled][: degree + 1]
        columns = [side * power for power in powers for side in sides.swapaxes(0, 1)]
        for column in data.design.columns[1:]:
            center = np.vecdot(column, weights) / weights.sum(1)
            columns.append((column - np.nan_to_num(center)[:, None]) * frame.ones)
        design = Design(
            replace(formula, intercept=False),
            frame,
            names=[str(index) for index in range(len(columns))],
            columns=columns,
            cache_keys=[None] * len(columns),
        )
        fit = regression.fit_data(replace(data, design=design, weights=weights))
        beta, low, high = fit.solution.beta, *binary.get_levels(estimand)
        gradient, derivative = np.zeros_like(beta), SCALES[estimand.scale].derivative
        gradient[:, low] -= derivative(beta[:, low])
        gradient[:, high] += derivative(beta[:, high])
        value = estimand.compare_means(beta[:, low], beta[:, high])
        se = np.sqrt(fit.compute_variance(gradient))
        side_counts = np.matvec(sides, kernel > 0)
        window_counts: Array = fit.broadcast_replicates(side_counts.sum(1).astype(int))
        df: Array = np.maximum(window_counts - len(columns), 1)
        if fit.dependence.df is not None:
            df = np.minimum(df, fit.dependence.df)
        failure = add_failure(fit.failure, side_counts.min(1) <= degree + 1, Failure.TOO_FEW_ROWS)
        failure = add_failure(failure, ~np.isfinite(value + se), Failure.NOT_FINITE)
        statistics = {"bandwidth": fit.broadcast_replicates(bandwidth[:, 0])}
        estimates = Estimates(
            failure, window_counts, Estimate(value, se, df), statistics=statistics
        )

        def compute_curves() -> tuple[Curve, ...]:
            curves, typical_bandwidth = [], np.nanmedian(bandwidth)
            for index, side in enumerate(sides.swapaxes(0, 1)):
                if not (side_distances := np.broadcast_to(distance, side.shape)[side > 0]).size:
                    continue
                direction = 1 if side_distances.sum() > 0 else -1
                label = "above the cutoff" if direction > 0 else "below the cutoff"
                extent = np.quantile(np.abs(side_distances), 0.99) or 1
                grid = np.linspace(
                    0, direction * min(extent, typical_bandwidth), _CURVE_POINT_COUNT
                )
                basis = (grid / bandwidth)[..., None] ** np.arange(degree + 1)
                fitted = np.matvec(basis, beta[:, index : 2 * degree + 2 : 2])
                fitted[failure != 0] = np.nan
                bins = np.minimum(np.abs(distance) / extent * _BIN_COUNT, _BIN_COUNT).astype(int)
                groups = Groups(bins, _BIN_COUNT + 1)
                with np.errstate(invalid="ignore"):
                    means = groups.sum_by_group(data.y * side) / groups.sum_by_group(side)
                centers = direction * extent * (np.arange(_BIN_COUNT) + 0.5) / _BIN_COUNT
                kind = CurveKind.DISCONTINUITY
                curves += [
                    summarize_curve(kind, label, cutoff + grid, fitted),
                    summarize_curve(kind, label, cutoff + centers, means[:, :-1], is_scatter=True),
                ]
            return tuple(
                replace(curve, axis_labels=(running, estimand.outcome)) for curve in curves
            )

        return EstimatorFit(estimates, compute_curves=compute_curves)

    def check_identification(
        self, graph: CandidateGraphProtocol, estimand: Estimand
    ) -> IdentificationCheck:
        """Apply the adjustment criterion to the running variable and the covariates."""
        self.validate_estimand(estimand)
        assert estimand.population
        running = graph.get_node(str(estimand.population.variable))
        return graph.check_adjustment_set(
            graph.get_adjustment_set(self.regression.formula) | {running}
        )

    def check_assumptions(self, simulator: Simulator, estimand: Estimand) -> tuple[Finding, ...]:
        """Check continuity: the unexposed potential outcomes must not jump at the cutoff."""
        placebo = RdEstimator(self.regression, RdOptions())
        placebo.bandwidth_factor = 0.5  # divides the smoothing bias by 8
        finding = Finding(FlagKind.DISCONTINUITY, EstimatorReason.DISCONTINUOUS_OUTCOMES)
        return check_placebo_effect(placebo, simulator, estimand, finding)


def select_bandwidth(distance: Array, y: Array, sides: Array, factor: float = 1.0) -> Array:
    """Choose each replicate's bandwidth for a triangular kernel.

    Parameters
    ----------
    distance, y
        The absolute distance from the cutoff and the response, of shape (replicates, rows).
    sides
        Indicators of the fitted rows on each side, of shape (replicates, 2, rows).
    factor
        A multiplier, applied before the window is widened to hold enough rows.

    Returns
    -------
    Array
        Shape (replicates, 1).
    """
    side_counts = sides.sum(-1)
    row_count = side_counts.sum(1, keepdims=True)
    signed = distance * (sides[:, 1] - sides[:, 0])
    center = signed.sum(1, keepdims=True) / row_count
    sd = np.sqrt(np.vecdot(signed, signed)[:, None] / row_count - center**2)
    signed, distance = signed / sd, distance / sd
    sorted_distances = np.where(sides > 0, distance[:, None], np.inf)
    rank = min(_MIN_SIDE_ROWS, distance.shape[1] - 1)
    nearest = np.partition(sorted_distances, rank)[..., : rank + 1]
    min_width = np.where(np.isfinite(nearest), nearest, 0).max(-1) * 1.01

    pilot = np.maximum(1.84 * row_count**-0.2, min_width.max(1, keepdims=True))
    window = sides * (distance <= pilot)[:, None]
    window_counts = window.sum(-1)
    density = window_counts.sum(1, keepdims=True) / (2 * row_count * pilot)
    y = y - (np.vecdot(y, window.sum(1)) / window_counts.sum(1))[:, None]
    variances = np.matvec(window, y * y) - np.matvec(window, y) ** 2 / window_counts
    variances = np.maximum(variances / (window_counts - 1), 1e-300)

    squares = signed * signed
    cubic = stack_columns([sides[:, 0], sides[:, 1], signed, squares, squares * signed, y])
    third_derivative = 6 * _fit_last_coefficient(cubic, sides[:, 0] + sides[:, 1])[:, None]
    widths = 3.56 * (variances / (density * third_derivative**2 * side_counts)) ** (1 / 7)
    max_width = distance.max(1, keepdims=True)
    widths = np.clip(widths, min_width, max_width)
    window = sides * (distance[:, None] <= widths[..., None])
    quadratic = stack_columns([np.ones((1, y.shape[1])), signed, squares, y])
    low, high = (2 * _fit_last_coefficient(quadratic, window[:, j]) for j in (0, 1))
    regularization = (2160 * variances / (window.sum(-1) * widths**4)).sum(1)
    ratio = variances.sum(1) / (density[:, 0] * ((high - low) ** 2 + regularization))
    bandwidth = factor * 3.4375 * ratio[:, None] ** 0.2 * row_count**-0.25
    return np.asarray(
        np.fmax(np.minimum(bandwidth, max_width), min_width.max(1, keepdims=True)) * sd
    )


def _fit_last_coefficient(matrix: Array, weights: Array) -> Array:
    """Regress the last column of `matrix` on the others, and return the last one's coefficient."""
    products = compute_weighted_products(matrix, weights)
    root = compute_inverse_root(products[:, :-1, :-1])
    return np.vecdot(root[:, :, -1], multiply_vectors(root, products[:, :-1, -1]))
