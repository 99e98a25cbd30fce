"""A slider for each param, with its range found by testing which values the model accepts."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from truedag.api.model import Model
from truedag.errors import TruedagError
from truedag.language.parser import parse_expression
from truedag.language.syntax import collect_names
from truedag.simulation.sampler import Sampler
from truedag.simulation.streams import RandomStreams

MAX_SLIDERS = 40
_STEPS = {1: 0.01, 2: 0.05, 5: 0.1, 10: 0.1}  # keyed by the leading digit of the bound
_VALIDATION_ROW_COUNT = 1_000


@dataclass(frozen=True)
class Slider:
    """The range of one param, or of the element at `index` if the param is a list."""

    name: str
    index: int | None
    value: float
    low: float
    high: float
    step: float


def generate_sliders(model: Model) -> Iterator[Slider]:
    """Yield a slider for each scalar param and each element of a list param, unless solved."""
    targets = model.spec.solved_params
    target_names = {
        name for text in targets.values() for name in collect_names(parse_expression(text))
    }
    if targets:  # solving again for each tested value would be slow
        model = model.set({name: model.params[name] for name in targets})
    for name, param in model.params.items():
        if name in targets:
            continue
        for index, value in enumerate(param) if isinstance(param, list) else [(None, param)]:
            is_valid = partial(_accepts_value, model, name, index)
            if name in target_names:
                is_valid = partial(_is_plausible_target, value)
            yield Slider(name, index, value, *_choose_range(value, is_valid))


def _is_plausible_target(current: float, value: float) -> bool:
    """Keep a positive target positive, and a proportion below 1."""
    return current <= 0 or 0 < value < (1 if current < 1 else math.inf)


def _accepts_value(model: Model, name: str, index: int | None, value: float) -> bool:
    """Return whether a data set can be sampled with the param set to `value`."""
    param = model.params[name]
    param = [*param[:index], value, *param[index:][1:]] if isinstance(param, list) else value
    try:
        spec = model.set({name: param}).spec
        n = spec.n if spec.groups else min(spec.n, _VALIDATION_ROW_COUNT)
        Sampler(spec, n).sample_batch(RandomStreams(0, n), spec.observed, all_nodes=True)
    except TruedagError:
        return False
    return True


def _choose_range(value: float, is_valid: Callable[[float], bool]) -> tuple[float, float, float]:
    """Return (low, high, step): about ±2 * `value`, restricted to the param's valid values."""
    magnitude = min(max(2 * abs(value), 1e-100), 1e100) if value else 2.0
    exponent = math.floor(math.log10(magnitude))
    digit = next(digit for digit in _STEPS if magnitude <= digit * 10.0**exponent or digit == 10)
    bound, step = float(f"{digit}e{exponent}"), float(f"{_STEPS[digit]}e{exponent}")
    if value == round(value) and step < 1 and not any(map(is_valid, (value + step, value - step))):
        bound, step = max(bound, 10.0), 1.0
    limits = sorted({bound, bound / 2, 1.0, 1 - step, 0.0, -step, -1.0}, reverse=True)
    high = next((limit for limit in limits if value < limit <= bound and is_valid(limit)), value)
    low = next((-limit for limit in limits if -bound <= -limit < value and is_valid(-limit)), value)
    return (low + 0.0, high, step) if low < high else (-bound, bound, step)
