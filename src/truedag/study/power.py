"""The smallest n, cluster count, cluster size or param at which each candidate reaches a power."""

import math
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from truedag.errors import TruedagError
from truedag.estimation.estimates import Estimates, compute_interval
from truedag.flags import FlagKind, Status
from truedag.messages import power_notes
from truedag.parallel import Workers, limit_blas_threads
from truedag.simulation.sampler import Sampler
from truedag.spec.limits import MAX_CELLS, MAX_REPLICATES, MAX_ROWS, validate_integer
from truedag.spec.model import Spec
from truedag.study.analysis import run_analysis_plan
from truedag.study.measures import Replicates, compute_proportion_mcse
from truedag.study.noise_cache import NoiseCache
from truedag.study.plan import AnalysisPlan, plan_simulation, resolve_row_count
from truedag.study.records import CandidateResult, PowerPoint, PowerRecord, SampleSize, TruthRecord
from truedag.study.runner import ReplicateRunner
from truedag.study.search_axis import SearchAxis, build_search_axis

DEFAULT_MAX_N = 1_000_000
_Z_95 = 1.959964
_PILOT_REPLICATES = 400  # in each step of the coarse search
_REPLICATES = 8_000  # in each fine step
_MAX_ROWS_PER_STEP = 30_000_000
_MIXED_MODEL_COST = 15  # of a row in a generalized mixed model, relative to other fits
_MAX_STEPS = 16


def find_sample_sizes(
    spec: Spec,
    target: float,
    n: int | None,
    replicates: int | None,
    seed: int,
    workers: Workers,
    max_n: int = DEFAULT_MAX_N,
    over: str | None = None,
    alpha: float = 0.05,
) -> PowerRecord:
    """Find the smallest value of `over` at which each candidate reaches the `target` power.

    Parameters
    ----------
    spec, seed, workers
        The model and candidates, the seed that every step shares, and where replicates run.
    target
        The required power.
    n, max_n
        The rows at which the search starts (None for the spec's), and their upper bound.
    replicates
        The data sets in each fine step; None lets the search choose.
    over
        None for the rows; a group for its count; "group.size"; or a param, which is varied at `n`.
    alpha
        The level of the two-sided test.
    """
    if not isinstance(target, Real) or not 0.1 <= target <= 0.999:
        raise TruedagError(
            f"the target power must be from 0.1 to 0.999, not {target!r}", hint="For 80%, give 0.8."
        )
    if not isinstance(alpha, Real) or not 1e-9 <= alpha <= 0.5 or not alpha < target:
        raise TruedagError(
            f"alpha must be from 1e-9 to 0.5, and under the target power, not {alpha!r}",
            hint="For 1%, give 0.01.",
        )
    if spec.question is None:
        raise spec.source_map.build_error(
            (), "power needs a [question]", "Name an exposure and an outcome."
        )
    max_n = min(validate_integer("max_n", max_n, 2, MAX_ROWS), MAX_CELLS // 10 // len(spec.nodes))
    if replicates is not None:
        replicates = validate_integer("replicates", replicates, 100, MAX_REPLICATES)
    silent_workers, noise_cache, sizes = replace(workers, progress=None), NoiseCache(), []
    with limit_blas_threads():
        sampler = Sampler(replace(spec, recover={}), min(resolve_row_count(spec, n), max_n))
        axis, plan = (
            build_search_axis(sampler.spec, over, sampler.structure.n, max_n),
            plan_simulation(sampler),
        )
        estimates = ReplicateRunner(sampler, plan.candidates, seed, noise_cache=noise_cache).run(
            _PILOT_REPLICATES, silent_workers
        )
        pilot = run_analysis_plan(
            sampler,
            plan,
            _PILOT_REPLICATES,
            seed,
            silent_workers,
            repair=False,
            estimates=estimates,
        )
        assert pilot.truth
        for result in pilot.candidates:
            search = _PowerSearch(
                axis,
                plan,
                result,
                float(target),
                float(alpha),
                replicates,
                seed,
                silent_workers,
                noise_cache,
            )
            sizes.append(search.run(pilot.truth))
            workers.report_progress(len(sizes) / len(pilot.candidates))
    answered = sorted(
        (size for size in sizes if size.truth), key=lambda size: size.status is not Status.SOUND
    )
    return PowerRecord(
        versions=pilot.versions,
        spec=pilot.spec,
        title=spec.title,
        seed=seed,
        target=float(target),
        start=sampler.structure.n,
        max_n=max_n,
        replicates=replicates,
        truth=(answered and answered[0].truth) or pilot.truth,
        candidates=tuple(sizes),
        over=None if axis.unit == "n" and not axis.is_param else over,
        unit=axis.unit,
        alpha=float(alpha),
    )


class _Step(NamedTuple):
    """The simulation at one value of the axis."""

    value: float
    sampler: Sampler
    plan: AnalysisPlan
    estimates: Estimates
    point: PowerPoint


@dataclass
class _PowerSearch:
    """One candidate's search. The probit of the power is near linear in ``value ** exponent``."""

    axis: SearchAxis
    plan: AnalysisPlan
    pilot: CandidateResult
    target: float
    alpha: float
    replicates: int | None
    seed: int
    workers: Workers
    noise_cache: NoiseCache
    curve: dict[float, PowerPoint] = field(default_factory=dict)
    maximum: float = math.inf  # lowered where a param's value makes the model undefined

    def run(self, pilot_truth: TruthRecord) -> SampleSize:
        """Return the candidate's answer, or the reason that it has none."""
        pilot, axis, planned = self.pilot, self.axis, self.plan.candidates[self.pilot.name]
        if planned.identification.estimand is None or any(
            flag.kind == FlagKind.NO_EXPOSURE for flag in pilot.flags
        ):
            return self._build_result(pilot, power_notes.NO_EXPOSURE)
        if pilot_truth.exact and pilot_truth.value == 0 and not axis.is_param:
            return self._build_result(pilot, power_notes.NULL_EFFECT)
        if pilot.estimate is not None and pilot.power is None:
            return self._build_result(pilot, power_notes.NO_TEST)
        self.maximum = axis.maximum
        if not (step := (value := self._bracket_value()) and self._refine_value(value)):
            value, point = max(self.curve.items(), key=lambda item: item[0])
            message = power_notes.describe_unreachable(
                self.target, axis.unit, axis.sign * self.maximum, point.power, axis.sign * value
            )
            return replace(self._build_result(pilot, message), power=point.power)
        if axis.is_param and step.value == axis.minimum:
            return replace(
                self._build_result(
                    pilot, power_notes.describe_null_rejection(axis.unit, step.point.power)
                ),
                power=step.point.power,
            )
        count, estimates = len(step.estimates.failure), {pilot.name: step.estimates}
        analysis = run_analysis_plan(
            step.sampler,
            step.plan,
            count,
            self.seed,
            self.workers,
            repair=False,
            estimates=estimates,
        )
        (result,), truth = analysis.candidates, analysis.truth
        messages = []
        if result.biased or result.valid is False:
            messages.append(power_notes.BIASED)
        elif result.undercovers:
            messages.append(power_notes.UNDERCOVERAGE)
        if self.alpha != 0.05 and step.estimates.effect and step.estimates.effect.low is not None:
            messages.append(power_notes.RESCALED_INTERVALS)
        margin = _Z_95 * step.point.power_mcse
        low, high = (self._extrapolate_value(step, self.target + sign * margin) for sign in (-1, 1))
        values = step.value, min(low, step.value), max(high, step.value)
        n, low_n, high_n = (
            step.point.n if axis.is_param else axis.apply_value(value)[1] for value in values
        )
        value_low, value_high = sorted(axis.sign * value for value in values[1:])
        return replace(
            self._build_result(result, " ".join(messages)),
            n=n,
            low=low_n,
            high=high_n,
            power=step.point.power,
            value=axis.sign * step.value,
            value_low=value_low,
            value_high=value_high,
            truth=truth,
            events=truth.event_fraction * result.rows if truth and truth.event_fraction else None,
        )

    def _build_result(self, result: CandidateResult, message: str) -> SampleSize:
        return SampleSize(
            name=result.name,
            formula=result.formula,
            n=None,
            low=None,
            high=None,
            power=None,
            valid=result.valid,
            biased=result.biased,
            verdict=result.verdict,
            flags=result.faults,
            message=message,
            curve=tuple(self.curve[value] for value in sorted(self.curve)),
        )

    @property
    def _critical_value(self) -> float:
        return float(ndtri(1 - self.alpha / 2))

    def _clip_value(self, value: float) -> float:
        return min(self.axis.round_up(max(value, self.axis.minimum)), self.maximum)

    def _simulate_step(self, value: float, *, is_fine: bool) -> _Step:
        spec, n = self.axis.apply_value(value)
        sampler, plan, name = Sampler(spec, n), self.plan, self.pilot.name
        if self.axis.is_param:  # `where` and `weights` can read the param
            candidate = spec.candidates.get(name, plan.candidates[name].candidate)
            plan = plan_simulation(sampler, plan.estimand).add_candidate(candidate)
        plan = replace(plan, candidates={name: plan.candidates[name]})
        regression = plan.candidates[name].estimator.regression
        is_costly = (
            regression
            and regression.formula.random
            and not regression.response_family.is_least_squares
        )
        max_count = max(100, _MAX_ROWS_PER_STEP // n // (_MIXED_MODEL_COST if is_costly else 1))
        count = (
            (self.replicates or min(_REPLICATES, max_count))
            if is_fine
            else min(_PILOT_REPLICATES, max_count)
        )
        estimates = ReplicateRunner(
            sampler, plan.candidates, self.seed, noise_cache=self.noise_cache
        ).run(count, self.workers)[name]
        if (effect := estimates.effect) is None:
            raise TruedagError(f"candidate {name} gives no estimate of the effect")
        low, high = compute_interval(effect, 1 - self.alpha)
        if effect.low is not None:
            factor = self._critical_value / _Z_95
            low, high = (effect.value + factor * (end - effect.value) for end in (low, high))
        power = float(np.mean((estimates.failure == 0) & ((low > 0) | (high < 0))))
        self.curve[value] = PowerPoint(
            n, power, compute_proportion_mcse(power, count), self.axis.sign * value
        )
        return _Step(value, sampler, plan, estimates, self.curve[value])

    def _bracket_value(self) -> float | None:
        """Return a value within about 20% of the answer; None if the target is unreachable."""
        axis, required_z = self.axis, self._critical_value + float(ndtri(self.target))
        value, below, above, unit = (
            self._clip_value(axis.start),
            0.0,
            math.inf,
            0 if axis.is_param else 1,
        )
        for _ in range(2 * _MAX_STEPS):
            try:
                step = self._simulate_step(value, is_fine=False)
            except TruedagError:
                if not (axis.is_param and below):
                    raise
                # A larger param is outside the model's domain, such as a probability over 1.
                self.maximum = value = (
                    axis.round_up((below + value) / 2) if value > 1.03 * below else below
                )
                continue
            power, effect = step.point.power, step.estimates.effect
            assert effect
            if 2 * self.alpha < power < 0.99 and power > 0.1:
                ratio = required_z / (self._critical_value + float(ndtri(power)))
            else:
                # Near 0 or 1 the power says little, but the estimates still give their z.
                median, sd = Replicates.from_estimate(
                    effect, step.estimates.failure
                ).median_and_robust_sd
                z, noise = abs(median) / sd if sd > 0 else 0.0, 4 / math.sqrt(len(effect.value))
                if (
                    power < 0.99
                    and sd > 0
                    and value * (required_z / (z + noise)) ** (1 / axis.exponent) > self.maximum
                ):
                    return None
                ratio = min(max(required_z / max(z, noise), 0.1), 10)
                ratio = (
                    max(ratio, 1.4)
                    if power < self.target
                    else min(
                        ratio, 0.1 if axis.is_param and len(self.curve) > 2 and not below else 0.85
                    )
                )
            below, above = (value, above) if power < self.target else (below, value)
            if power < self.target and (value >= self.maximum or self._has_plateau(value)):
                return None
            guess = self._clip_value(value * ratio ** (1 / axis.exponent))
            if abs(guess - value) <= 0.15 * value + unit or above - below <= 0.2 * value + unit:
                return self._clip_value(min(max(guess, below), above))
            if power < self.target and len(self.curve) > 2:  # the power may be leveling off
                guess = self._clip_value(max(guess, 4 * value))
            value = (
                guess
                if below < guess < above
                else self._clip_value(math.sqrt(max(below, axis.minimum) * above))
            )
        return value

    def _has_plateau(self, value: float) -> bool:
        """Return whether the power is short of the target, and barely rose in a 16-fold step."""
        power = self.curve[value].power
        earlier = [point.power for other, point in self.curve.items() if 16 * other <= value]
        if not earlier or power < 0.1 + self.alpha:
            return False
        return (
            power + max(power - max(earlier), 0) + 3 * self.curve[value].power_mcse < self.target
            and power - max(earlier) < 0.08
        )

    def _refine_value(self, value: float) -> _Step | None:
        """Return a step whose simulated power reaches the target, by at most about its error."""
        below, best = 0.0, None
        for _ in range(_MAX_STEPS):
            step = self._simulate_step(value, is_fine=True)
            excess, mcse = step.point.power - self.target, step.point.power_mcse
            if excess >= 0:
                best = step
            elif value >= self.maximum:
                return None
            else:
                below = value
            guess = self._extrapolate_value(step, self.target + mcse / 2)
            if best and (
                0 <= excess <= 1.5 * mcse or guess >= best.value > value or guess == best.value
            ):
                return best
            guess = max(guess, self._clip_value(below * (1 + 1e-6)))
            if best and guess >= best.value:
                return best
            value = guess
        return best

    def _extrapolate_value(self, step: _Step, power: float) -> float:
        """Return the value at which the line through `step` has this `power`.

        Its slope is that to the nearest point with a clearly different power, or else that of a
        test statistic proportional to ``value ** exponent``.
        """
        exponent = self.axis.exponent
        z_by_position = {
            value**exponent: _to_probit(point.power) for value, point in self.curve.items()
        }
        position = step.value**exponent
        z = z_by_position[position]
        slopes = [
            (z - other_z) / (position - other)
            for other, other_z in sorted(
                z_by_position.items(), key=lambda item: abs(item[0] - position)
            )
            if abs(z - other_z) > 0.4 and abs(other_z) < 2.6
        ]
        slope = (
            slopes[0] if slopes and slopes[0] > 0 else max(z + self._critical_value, 0.5) / position
        )
        return self._clip_value(
            min(max(position + (_to_probit(power) - z) / slope, position / 3), 3 * position)
            ** (1 / exponent)
        )


def _to_probit(power: float) -> float:
    return float(ndtri(min(max(power, 1e-4), 1 - 1e-4)))
