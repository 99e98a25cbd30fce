"""A nonparametric test of one conditional independence.

This is the generalised covariance measure of Shah and Peters (2020): regress both variables on
the conditioning columns, and test whether the products of the residuals have mean 0. Its bias is
the product of the two regressions' errors, and its variance is robust. A significant result must
also persist under finer regressions, and after removing what neighboring rows have in common.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import repeat

import numpy as np
from scipy import special

from truedag.empirical.independence.piecewise_linear import build_piecewise_basis
from truedag.empirical.independence.residualization import (
    Residualizer,
    compute_coordinates,
    encode_column,
    find_neighbors,
)
from truedag.language.grouping import Grouping
from truedag.language.values import Array, Column, Factor

MIN_ROWS = 20
_MIN_BLOCK_DF = 6  # degrees of freedom among clusters or time blocks
_MAX_LEVELS = 8
_MIN_SERIES_AS_BLOCKS = 30
_SHAPES = (("trend", "trend"), ("curve", "trend"), ("trend", "curve"))
_CURVE_ALPHA_FRACTION = 0.1  # of the significance level, for each curvature test
_CENTERS_PER_ROW = (0.1, 0.25, 0.5)  # of the radial basis, at each resolution
_REFINEMENT_ALPHA = 0.1  # at which a higher resolution counts as a better fit
_MAX_CENTERS = 600
_MAX_CELLS = 15_000_000
_MAX_PIECEWISE_COLUMNS = 8
_NEIGHBOR_COUNT = 10


class UntestableError(Exception):
    """An independence cannot be tested, for the reason in the message."""


@dataclass(frozen=True)
class Residuals:
    """One variable's residuals, as (columns, rows).

    Attributes
    ----------
    trend
        The residuals of the variable.
    curve
        The residuals of its absolute residuals; empty for a discrete variable.
    leverage
        Each row's leverage, with the shape (rows,).
    """

    trend: Array
    curve: Array
    leverage: Array

    def select_shape(self, shape: str) -> Array:
        """Return `trend` or `curve`, by name."""
        return self.trend if shape == "trend" else self.curve


@dataclass(eq=False)
class IndependenceTester:
    """Tests pairs of variables on one set of complete rows and one conditioning set.

    Attributes
    ----------
    get_column
        Returns a variable's values in those rows.
    given, features, rows, within
        As for `Residualizer`.
    clusters, series
        The groups or time series within which rows are dependent.
    """

    get_column: Callable[[str], Column]
    given: Sequence[Column]
    features: Iterable[Array]
    rows: int
    within: Grouping | None = None
    clusters: Grouping | None = None
    series: Grouping | None = None
    _residualizers: dict[int, Residualizer] = field(default_factory=dict)
    _residuals: dict[tuple[str, int], Residuals] = field(default_factory=dict)

    @cached_property
    def varying_columns(self) -> list[Column]:
        """The given columns that are not constant in each cluster."""
        if (clusters := self.clusters) is None:
            return [*self.given]
        first_rows = clusters.broadcast_to_rows(clusters.order[clusters.starts])
        values = (c.codes[0] if isinstance(c, Factor) else c[0] for c in self.given)
        return [c for c, v in zip(self.given, values, strict=True) if (v != v[first_rows]).any()]

    @property
    def _unit_count(self) -> int:
        return self.rows - (self.within.count if self.within else 0)

    @cached_property
    def _base_residualizer(self) -> Residualizer:
        units = self._unit_count
        width = sum(len(np.unique(c.codes)) if isinstance(c, Factor) else 1 for c in self.given)
        if units < max(MIN_ROWS, 3 * width):
            raise UntestableError(f"there are too few complete rows ({self.rows:,})")
        if width > 500:
            raise UntestableError(f"the given factors have {width:,} levels")
        if self.clusters and len(self.varying_columns) < len(self.given):
            units = self.clusters.count
        return Residualizer(self.given, self.features, self.rows, units, self.within)

    @cached_property
    def _points(self) -> Array:
        return compute_coordinates(self.varying_columns)

    @cached_property
    def _neighbors(self) -> Array:
        group_axes = [self.within.codes * 2.0] if self.within else []
        return find_neighbors(
            np.column_stack([self._points, *group_axes]), min(_NEIGHBOR_COUNT, self.rows // 4)
        )

    def _get_residualizer(self, resolution: int) -> Residualizer:
        if not resolution:
            return self._base_residualizer
        if resolution not in self._residualizers:
            capacity = min(
                self._unit_count, _MAX_CENTERS / _CENTERS_PER_ROW[-1], _MAX_CELLS / self.rows
            )
            count = int(_CENTERS_PER_ROW[resolution - 1] * capacity) + 1
            self._residualizers[resolution] = self._base_residualizer.add_radial_basis(
                self._points, count
            )
        return self._residualizers[resolution]

    def _get_residuals(self, name: str, resolution: int) -> Residuals:
        if (name, resolution) not in self._residuals:
            self._residuals[name, resolution] = _compute_residuals(
                name, self.get_column(name), self._get_residualizer(resolution)
            )
        return self._residuals[name, resolution]

    def test_pair(self, x: str, y: str, confirm_below: float) -> tuple[float, str, float]:
        """Test `x` against `y`. A p-value under `confirm_below` is checked by finer regressions.

        Returns
        -------
        tuple
            The `effect`, `shape` and `p` of an `IndependenceTest`.
        """
        x_residuals, y_residuals = self._get_residuals(x, 0), self._get_residuals(y, 0)
        shapes = [
            pair
            for pair in _SHAPES
            if len(x_residuals.select_shape(pair[0])) and len(y_residuals.select_shape(pair[1]))
        ]
        fractions = [
            1 - _CURVE_ALPHA_FRACTION * (len(shapes) - 1),
            _CURVE_ALPHA_FRACTION,
            _CURVE_ALPHA_FRACTION,
        ]
        p_values = [
            self._compute_refined_p(x, y, pair, fraction * confirm_below) / fraction
            for pair, fraction in zip(shapes, fractions, strict=False)
        ]
        best = int(np.argmin(p_values)) if min(p_values) < confirm_below else 0
        correlations = (
            x_residuals.select_shape(shapes[best][0]) @ y_residuals.select_shape(shapes[best][1]).T
        )
        effect = correlations.item() if correlations.size == 1 else np.linalg.norm(correlations, 2)
        return float(effect), "curve" if best else "trend", min(*p_values, 1.0)

    def _compute_refined_p(self, x: str, y: str, shapes: tuple[str, str], alpha: float) -> float:
        """Return the largest p-value, raising the resolution while that improves both fits."""
        p, previous = 0.0, None
        for resolution in range(len(_CENTERS_PER_ROW) + 1):
            residualizer, x_residuals, y_residuals = (
                self._get_residualizer(resolution),
                self._get_residuals(x, resolution),
                self._get_residuals(y, resolution),
            )
            a, b = x_residuals.select_shape(shapes[0]), y_residuals.select_shape(shapes[1])
            if not (len(a) and len(b)):
                return 1.0
            leverage = np.maximum(x_residuals.leverage, y_residuals.leverage)
            blocks = self.clusters or (self.series and _split_time_blocks(self.series, a, b))
            p = max(p, self._compute_p(a, b, residualizer, leverage, blocks))
            if p >= alpha or not self.varying_columns:
                return p
            if previous and not all(
                self._improves_fit(remainder, resolution) for remainder in previous
            ):
                break
            previous = a, b
        if (
            resolution > 1
            and (p := max(p, self._compute_piecewise_p(x, y, shapes, blocks))) >= alpha
        ):
            return p
        neighbors = self._neighbors
        local = residualizer.compute_residuals(
            b - self._predict_from_neighbors(a, b), residualizer.basis
        )
        if np.sum((a @ local.T) * (a @ b.T)) <= 0:  # the neighbours account for all of it
            return 1.0
        return max(p, self._compute_p(a, local, residualizer, leverage, blocks, neighbors))

    def _compute_piecewise_p(
        self, x: str, y: str, shapes: tuple[str, str], blocks: Grouping | None
    ) -> float:
        """Return the p-value with kinks fitted to each variable, or 0 if that does not apply."""
        numeric = [c[0] for c in self.varying_columns if not isinstance(c, Factor)]
        columns = [self.get_column(name) for name in (x, y)]
        if not 1 < len(numeric) <= min(_MAX_PIECEWISE_COLUMNS, self._unit_count / 80):
            return 0.0
        pieces = [build_piecewise_basis(np.array(numeric), encode_column(c)[0]) for c in columns]
        residualizer = self._get_residualizer(1).add_columns(np.vstack(pieces))
        first, second = map(_compute_residuals, (x, y), columns, repeat(residualizer))
        a, b = first.select_shape(shapes[0]), second.select_shape(shapes[1])
        leverage = np.maximum(first.leverage, second.leverage)
        return self._compute_p(a, b, residualizer, leverage, blocks) if len(a) * len(b) else 1.0

    def _improves_fit(self, residuals: Array, resolution: int) -> bool:
        """Return whether this resolution explains `residuals` better than the previous one."""
        coarse, fine = (
            self._get_residualizer(resolution - 1).basis,
            self._get_residualizer(resolution).basis,
        )
        added, remainder = len(fine) - len(coarse), self._unit_count - len(fine)
        fraction = min(float(((residuals @ fine.T) ** 2).sum(1).max()), 1)
        return (
            added > 0
            and remainder > 0
            and special.betainc(remainder / 2, added / 2, 1 - fraction) < _REFINEMENT_ALPHA
        )

    def _predict_from_neighbors(self, a: Array, b: Array) -> Array:
        """Predict `b` from its neighbors' values.

        If both residuals correlate with their neighbors', the regressions have missed structure,
        of which even the nearest rows show only a part. The prediction is then tripled.
        """
        neighbors = self._neighbors
        nearest = neighbors[: len(neighbors) // 3 + 1]
        similarities = (np.vecdot(v, v[:, nearest].mean(1)).max() for v in (a, b))
        if min(similarities) * math.sqrt(self.rows * len(nearest) / 2) > 1:
            return np.asarray(3 * b[:, nearest].mean(1))
        return np.asarray(b[:, neighbors].mean(1))

    def _compute_p(
        self, a: Array, b: Array, residualizer: Residualizer, leverage: Array,
        blocks: Grouping | None, neighbors: Array | None = None,
    ) -> float:  # fmt: skip
        """Return the largest p-value over several variances, as the robust one fails if sparse."""
        products = _multiply_pairwise(a, b)
        total, df = products.sum(1), self.rows - leverage.sum()
        inflation = 1 / np.maximum(1 - leverage, 0.05)
        p_values = [
            _compute_hotelling_p(total, products * inflation @ products.T, df),
            _compute_hotelling_p(total, np.kron(a @ a.T, b @ b.T) / df, df),
        ]
        if neighbors is not None:
            swapped = (_multiply_pairwise(a, b[:, rows]) for rows in neighbors)
            variance = sum(permuted * inflation @ permuted.T for permuted in swapped) / len(
                neighbors
            )
            p_values.append(_compute_hotelling_p(total, np.asarray(variance), df))
        if blocks:
            # What the regression fits of a block's mean is missing from its residuals.
            fitted = (blocks.sum_by_group(residualizer.basis) ** 2).sum(0) / blocks.sizes
            fitted += blocks.sizes / self.rows
            if (df := blocks.count - fitted.sum()) < _MIN_BLOCK_DF + len(total) - 1:
                unit_name = "groups" if self.clusters else "independent time blocks"
                raise UntestableError(f"{blocks.count} {unit_name} are too few")
            sums = blocks.sum_by_group(products)
            p_values.append(
                _compute_hotelling_p(total, sums / np.maximum(1 - fitted, 0.05) @ sums.T, df)
            )
        return max(p_values)


def _compute_residuals(name: str, column: Column, residualizer: Residualizer) -> Residuals:
    discrete = isinstance(column, Factor) or len(np.unique(column)) < 3
    encoded = encode_column(_pool_rare_levels(column) if isinstance(column, Factor) else column)
    if not encoded.any():
        raise UntestableError(f"{name} does not vary")
    trends, curves, basis = [], [], residualizer.basis
    for values in encoded:
        basis = residualizer.build_basis(values)
        remainder = values if discrete else residualizer.compute_robust_residuals(values, basis)
        trends.append(residualizer.compute_residuals(remainder, basis))
        if not discrete:
            curves.append(
                residualizer.compute_residuals(
                    np.abs(remainder), residualizer.build_basis(np.abs(remainder))
                )
            )
    trend = residualizer.orthonormalize_columns(
        [remainder for remainder in trends if remainder.std() > 1e-7]
    )
    if not len(trend):
        raise UntestableError(f"{name} is determined by the conditioning set")
    if len(trend) == 1:  # the effect has a sign, which orthonormalization loses
        trend *= np.sign(trend[0] @ max(trends, key=np.std))
    leverage, within = np.einsum("kn,kn->n", basis, basis), residualizer.within
    leverage += 1 / (within.broadcast_to_rows(within.sizes) if within else residualizer.rows)
    curved = [remainder for remainder in curves if remainder.std() > 1e-6 * trends[0].std()]
    return Residuals(
        trend, np.array([remainder / np.linalg.norm(remainder) for remainder in curved]), leverage
    )


def _multiply_pairwise(a: Array, b: Array) -> Array:
    return np.asarray((a[:, None] * b).reshape(-1, a.shape[1]))


def _compute_hotelling_p(total: Array, squares: Array, count: float) -> float:
    """Hotelling's test that `count` terms have a mean of 0, from their sum and sum of squares."""
    solution, _, rank, _ = np.linalg.lstsq(squares, total, rcond=1e-10)
    if not 0 < rank < count:
        return 1.0
    fraction = np.clip(total @ solution / count, 0, 1)
    # A few terms that all agree would make the share 1, and p 0, whatever their number.
    min_p = 2.0 ** (1 - count) if count < 1000 else 0.0
    return max(float(special.betainc((count - rank) / 2, rank / 2, 1 - fraction)), min_p)


def _pool_rare_levels(factor: Factor) -> Factor:
    """Pool all but the commonest levels, which preserves any independence."""
    counts = np.bincount(factor.codes[0])
    max_levels = min(_MAX_LEVELS, max(2, round(math.sqrt(counts.sum()) / 2.5)))
    if np.count_nonzero(counts) <= max_levels:
        return factor
    ranks = np.argsort(np.argsort(-counts, kind="stable"))
    return Factor(np.minimum(ranks, max_levels - 1)[factor.codes], factor.levels)


def _split_time_blocks(series: Grouping, a: Array, b: Array) -> Grouping:
    """Split the series into blocks long enough for their sums to be nearly independent."""
    if series.count >= _MIN_SERIES_AS_BLOCKS:
        return series
    autocorrelations = (np.max(np.vecdot(v[:, 1:], v[:, :-1]) / np.vecdot(v, v)) for v in (a, b))
    autocorrelation = min(abs(math.prod(autocorrelations)), 0.999)
    length = max(math.sqrt(a.shape[1]) / 2, 20 * autocorrelation / (1 - autocorrelation**2))
    block_counts = np.maximum(series.sizes // length, 1).astype(np.intp)
    block_index = (
        series.steps
        * series.broadcast_to_rows(block_counts)
        // series.broadcast_to_rows(series.sizes)
    )
    return Grouping(series.broadcast_to_rows(np.cumsum(block_counts) - block_counts) + block_index)
