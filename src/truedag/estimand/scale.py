"""What is summarized of the outcome, and the scale on which two summaries are compared."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import numpy as np


class Summary(StrEnum):
    """The functional of the outcome's distribution. All but `MEAN` are for event times."""

    MEAN = "mean"
    RISK = "risk"
    RESTRICTED_MEAN = "restricted_mean"
    HAZARD = "hazard"


@dataclass(frozen=True)
class Scale:
    """A link function and its derivative. The effect is `link(high) - link(low)`."""

    link: Callable[[Any], Any]
    derivative: Callable[[Any], Any]


SCALES: Mapping[str, Scale] = {
    "difference": Scale(lambda mean: mean, lambda mean: 1.0),
    "log_ratio": Scale(np.log, lambda mean: 1 / mean),
    "log_odds": Scale(lambda mean: np.log(mean / (1 - mean)), lambda mean: 1 / (mean * (1 - mean))),
}
