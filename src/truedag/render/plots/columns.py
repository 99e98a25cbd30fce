"""A data set's columns as numbers that can be drawn, whatever their type."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import EngFormatter, MaxNLocator

from truedag.language.values import Array
from truedag.render.plots import bins, style
from truedag.spec.model import Spec


@dataclass(frozen=True)
class PlotColumn:
    """One column as floats, with the level labels of a factor."""

    name: str
    values: Array  # a factor's are its codes; NaN where missing
    levels: tuple[str, ...] = ()

    @classmethod
    def from_frame(cls, frame: pd.DataFrame, name: str) -> PlotColumn:
        """Convert the column `name` of `frame`."""
        if pd.api.types.is_numeric_dtype(frame[name]):
            return cls(name, frame[name].to_numpy(float, na_value=np.nan))
        factor = pd.Categorical(frame[name])
        return cls(
            name,
            np.where(factor.codes < 0, np.nan, factor.codes),
            tuple(map(str, factor.categories)),
        )

    @cached_property
    def finite_values(self) -> Array:
        """The values that are not missing or infinite."""
        return bins.drop_non_finite(self.values)

    @cached_property
    def range(self) -> tuple[float, float]:
        """The range of the values, without outliers."""
        if self.levels:
            return 0, len(self.levels) - 1
        return (
            bins.compute_robust_range(self.finite_values, 5) if self.finite_values.size else (0, 0)
        )

    @cached_property
    def is_discrete(self) -> bool:
        """Whether it takes so few values that points would hide each other."""
        low, high = self.range
        return bool(self.levels or (high - low <= 15 and np.all(self.finite_values % 1 == 0)))

    @property
    def limits(self) -> tuple[float, float]:
        """The axis limits: `range` with a margin."""
        low, high = self.range
        return (low - 0.6, high + 0.6) if self.is_discrete else bins.pad_range(low, high)

    @property
    def omission_notes(self) -> list[str]:
        """The counts of the missing and off-scale values, as text."""
        low, high = self.limits
        outlier_count = np.count_nonzero((self.finite_values < low) | (self.finite_values > high))
        counts = {"missing": len(self.values) - len(self.finite_values), "off scale": outlier_count}
        return [f"{count:,} {reason}" for reason, count in counts.items() if count]

    def configure_axis(self, axis: Axis, character_count: int) -> None:
        """Set the limits and ticks of `axis`, whose length fits `character_count` characters."""
        is_vertical = axis is axis.axes.yaxis
        (axis.axes.set_ylim if is_vertical else axis.axes.set_xlim)(self.limits)
        if not self.levels:
            ticks = min(max(character_count // 5, 2), 5)
            axis.set_major_locator(
                MaxNLocator(
                    ticks,
                    steps=[1, 2, 5, 10],
                    integer=self.is_discrete,
                    min_n_ticks=1 if self.is_discrete else 2,
                )
            )
            if max(map(abs, self.range)) >= 1e4 and np.ptp(self.range) >= 1e3:
                axis.set_major_formatter(EngFormatter(sep=""))
            return
        positions = range(
            0, len(self.levels), math.ceil(len(self.levels) / max(character_count // 3, 3))
        )
        names = [style.format_label(self.levels[i], 12) for i in positions]
        axis.set_ticks(positions, names)
        if not is_vertical and (max(map(len, names)) + 1) * len(names) > character_count:
            axis.set_ticks(positions, names, rotation=40, ha="right", rotation_mode="anchor")


@dataclass(frozen=True)
class PlotData:
    """A sampled data set, with the spec that generated it."""

    frame: pd.DataFrame
    spec: Spec
    title: str

    def select_columns(
        self, requested: style.Names, max_count: int
    ) -> tuple[list[PlotColumn], str]:
        """Return the `requested` columns (by default the nodes), and a subtitle with omissions."""
        available = list(self.frame.columns)
        names = style.select_names(requested, available, "column")
        if requested is None:
            names = [name for name in available if name in self.spec.nodes] or available
        seed = self.frame.attrs.get("seed")
        subtitle = f"One data set of {len(self.frame):,} rows" + f", seed {seed}" * (
            seed is not None
        )
        if len(names) > max_count:
            subtitle += f". Only {max_count} of {len(names):,} columns fit: choose with columns="
            question = self.spec.question
            question_nodes = {*question.exposures, question.outcome} if question else set()
            kept = set(sorted(names, key=lambda name: name not in question_nodes)[:max_count])
            names = [name for name in names if name in kept]
        return [PlotColumn.from_frame(self.frame, name) for name in names], subtitle


def draw_histogram(axes: Axes, column: PlotColumn) -> None:
    """Draw the histogram of `column`, with one bar for each value if it is discrete."""
    if not column.finite_values.size:
        return
    low, high = column.range
    if column.is_discrete:
        positions = np.arange(low, high + 1)
        counts, _ = np.histogram(column.finite_values, np.append(positions, high + 1) - 0.5)
        axes.bar(positions, counts, width=0.8, color=style.BLUE, alpha=0.6)
    else:
        counts, edges = bins.compute_histogram(column.finite_values, low, high)
        axes.stairs(counts, edges, fill=True, color=style.BLUE, alpha=0.6, linewidth=0)
    axes.yaxis.set_major_locator(MaxNLocator(3, steps=[1, 2, 5, 10], integer=True))
