"""Solving params so that population statistics reach their targets."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import pairwise

import numpy as np
lazy from scipy import optimize

from truedag.errors import TruedagError
from truedag.language.syntax import collect_names, format_expression
from truedag.language.values import Array
from truedag.simulation.sampler import Sampler
from truedag.simulation.target_statistics import compute_exact_statistic, simulate_statistic
from truedag.spec.build import build_spec
from truedag.spec.equations import Namespace, build_literal
from truedag.spec.model import Spec
from truedag.spec.nodes import find_ancestors
from truedag.spec.targets import Target, parse_target

_SEARCH_ROWS = 32_768
_REFINEMENT_ROWS = 2_000_000
_MAX_CACHED_SOLUTIONS = 256
_BOUNDARY_BISECTIONS = 30
# Positive values come first, so that a param that enters only as a square gets its positive root.
_GRID = (1, 0, *(sign * size for size in (2, 4, 8, 32, 256, 4e3, 1e6, 1e9) for sign in (1, -1)))
_solution_cache: dict[str, dict[str, float]] = {}


def solve_params(spec: Spec) -> Spec:
    """Return the spec with a value for each param that has a `solve` key.

    The statistics are those of the population before selection and any intervention. They are
    exact for linear models, and otherwise simulated from 2,000,000 rows with a fixed seed.

    Raises
    ------
    TruedagError
        If a target cannot be reached. The message gives the reachable range.
    """
    if spec.is_solved or not spec.solved_params:
        return spec
    key = repr([spec.n, *(spec.document.get(table) for table in ("params", "nodes", "groups"))])
    solutions = None if spec.functions else _solution_cache.get(key)
    if solutions is None:
        with np.errstate(all="ignore"):
            solutions = _ParamSolver(spec).solve_targets()
        if len(_solution_cache) >= _MAX_CACHED_SOLUTIONS:
            _solution_cache.clear()
        _solution_cache[key] = solutions
    return build_spec(spec.document, spec.source_map, spec.source_graph, solutions)


class _ParamSolver:
    """Solves each param for its own target in causal order, and then all of them jointly."""

    def __init__(self, spec: Spec) -> None:
        self.spec, self.params = spec, dict(spec.params)
        self.offsets = dict.fromkeys(spec.solved_params, 0.0)  # the search sample's errors
        self.statistics: dict[str, list[float]] = {}  # those seen in each param's last search
        self.simulated: set[str] = set()
        self.error: TruedagError | None = None
        self.operands = {
            name: [
                item for expr in self._parse_target(name).operands for item in collect_names(expr)
            ]
            for name in spec.solved_params
        }
        index = {name: i for i, name in enumerate(spec.variable_types)}
        self.names = sorted(
            self.operands,
            key=lambda name: max(map(index.__getitem__, self.operands[name]), default=0),
        )

    def _parse_target(self, name: str) -> Target:
        spec = self.spec
        params = {key: build_literal(value) for key, value in self.params.items()}
        namespace = Namespace(params, {*spec.variable_types}, spec.groups)
        text = spec.solved_params[name]
        return parse_target(name, text, namespace, spec.natural_nodes, spec.source_map)

    def _compute_statistic(self, name: str, row_count: int) -> float:
        """Compute the statistic of `name`'s target; NaN where the params are invalid."""
        spec, entries = self.spec, self.spec.document["nodes"]
        needed = find_ancestors(spec.natural_nodes, self.operands[name], strata=True)
        if not spec.derived_columns and not any(isinstance(entries.get(n), dict) for n in needed):
            entries = {key: entry for key, entry in entries.items() if key in needed} or entries
        document = {"params": self.params, "nodes": entries, "groups": spec.document.get("groups")}
        try:
            sampler, target = (
                Sampler(build_spec(document, spec.source_map), spec.n),
                self._parse_target(name),
            )
            if (exact := compute_exact_statistic(sampler, target)) is not None:
                return exact
            self.simulated.add(name)
            return simulate_statistic(sampler, target, row_count)
        except TruedagError as error:
            self.error = self.error or error
            return math.nan

    def _compute_residual(self, name: str, value: float | None = None) -> float:
        if value is not None:
            self.params[name] = float(value)
        statistic = self._compute_statistic(name, _SEARCH_ROWS) + self.offsets[name]
        if not math.isfinite(statistic):
            return math.nan
        self.statistics.setdefault(name, []).append(statistic)
        return statistic - self._parse_target(name).value

    def _is_reached(self, name: str) -> bool:
        scale = abs(self._parse_target(name).value) or 1.0
        return abs(self._compute_residual(name)) <= scale * (
            2e-3 if name in self.simulated else 1e-7
        )

    def solve_targets(self) -> dict[str, float]:
        """Solve all params on a small sample, and correct for its error with a large one."""
        self._solve_system(check=False)
        for name in self.simulated:
            large, small = (
                self._compute_statistic(name, n) for n in (_REFINEMENT_ROWS, _SEARCH_ROWS)
            )
            self.offsets[name] = large - small if math.isfinite(large - small) else 0.0
        self._solve_system(check=True)
        return {name: float(np.ravel(self.params[name])[0]) for name in self.names}

    def _solve_system(self, *, check: bool) -> None:
        if check and not self.simulated and all(map(self._is_reached, self.names)):
            return
        for name in self.names:
            self._solve_param(name)
        unreached = [name for name in self.names if not self._is_reached(name)]
        if unreached and len(self.names) > 1:
            start, statistics = dict(self.params), self.statistics
            self.statistics = {}

            def compute_residuals(values: Array) -> Array:
                self.params |= dict(zip(self.names, values.tolist(), strict=True))
                return np.nan_to_num([self._compute_residual(name) for name in self.names], nan=1e6)

            values = np.array([start[name] for name in self.names])
            step = 1e-2 if self.simulated else None
            result = optimize.least_squares(
                compute_residuals,
                values,
                diff_step=step,
                max_nfev=25,
                xtol=1e-10,
                ftol=1e-3,
                gtol=1e-14,
            )
            compute_residuals(result.x)
            if all(map(self._is_reached, self.names)):
                return
            self.params, self.statistics = start, statistics
        if unreached and check:
            raise self._build_range_error(unreached[0])

    def _solve_param(self, name: str) -> None:
        """Bracket and find a root in one param, or else keep the value nearest to the target."""
        self.statistics[name] = []
        compute_residual, residuals = partial(self._compute_residual, name), dict[float, float]()
        start = float(np.ravel(self.params[name])[0])
        for value in _iterate_probes(start, residuals):
            residuals[value] = compute_residual(value)
            brackets = [
                (a, b) for a, b in pairwise(sorted(residuals)) if residuals[a] * residuals[b] <= 0
            ]
            if not brackets:
                continue
            low, high = brackets[-1]
            tolerance = 1e-5 if name in self.simulated else 1e-13
            try:
                root = optimize.brentq(
                    compute_residual, low, high, rtol=tolerance, xtol=tolerance**2, disp=False
                )
            except ValueError:  # the model is invalid somewhere inside the bracket
                break
            self.params[name] = float(f"{root:.12g}")
            return
        valid = [value for value in residuals if not math.isnan(residuals[value])]
        self.params[name] = min(valid, key=lambda value: abs(residuals[value]), default=start)

    def _build_range_error(self, name: str) -> TruedagError:
        target, statistics = self._parse_target(name), self.statistics[name]
        if not statistics and self.error:
            return self.error
        statistic = format_expression(target.call)
        low, high = min(statistics, default=math.nan), max(statistics, default=math.nan)
        reach = f"is from {_format_bound(low)} to {_format_bound(high)}"
        hint = "Change the target, or the other coefficients."
        if not statistics:
            reach = "is undefined"
        elif math.isclose(low, high, rel_tol=1e-9):
            reach, hint = (
                f"is {low:.4g} for every {name}",
                f"Use {name} in an equation that affects it.",
            )
        elif low <= target.value <= high:
            reach, hint = "jumps past that value", "Solve for a param on which it depends smoothly."
        message = (
            f"no {name} reaches the target {statistic} == {target.value:g}: {statistic} {reach}"
        )
        return TruedagError(message, target.call.span, hint)


def _iterate_probes(start: float, residuals: dict[float, float]) -> Iterator[float]:
    """Yield values to try: `start`, a widening grid, then the edges of the valid region."""
    yield from dict.fromkeys((start, 1.05 * start, 0.95 * start, *_GRID))
    for low, high in pairwise(sorted(residuals)):
        if math.isnan(residuals[low]) != math.isnan(residuals[high]):
            valid, invalid = (high, low) if math.isnan(residuals[low]) else (low, high)
            for _ in range(_BOUNDARY_BISECTIONS):
                yield (middle := (valid + invalid) / 2)
                valid, invalid = (
                    (valid, middle) if math.isnan(residuals[middle]) else (middle, invalid)
                )


def _format_bound(value: float) -> str:
    if abs(value) >= 1e8:
        return "infinity" if value > 0 else "-infinity"
    return f"{round(value, 7) + 0.0:.4g}"
