"""The one quantity that the truth and every candidate's estimate refer to."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from truedag.errors import TruedagError, format_list
from truedag.estimand.population import Population, PopulationKind
from truedag.estimand.scale import SCALES, Summary
from truedag.language.evaluate import Evaluator
from truedag.language.syntax import Expr, Infix, Name, Number, String, substitute_names
from truedag.language.values import Column, Factor, Value, as_factor, recode_factor

type EffectKind = Literal[
    "total", "direct", "indirect", "natural_direct", "natural_indirect", "controlled_direct"
]
type Contrast = tuple[Expr, Expr]

_EFFECT_NAMES = {"natural_direct": "NDE", "natural_indirect": "NIE", "controlled_direct": "CDE"}


@dataclass(frozen=True)
class Estimand:
    """The contract between the truth and every estimator.

    It compares a summary of the outcome with every exposure at its high value against that
    summary with every exposure at its low value.

    Attributes
    ----------
    contrasts : mapping of str to (Expr, Expr)
        The low and high value of each exposure. The expressions may mention the exposure.
    outcome : str
    scale : str
        A key of `SCALES`.
    effect : str
        The causal paths that carry the change.
    horizon : int
        Time steps from the change to the outcome. In a formula, the exposure is `lag(x, horizon)`.
    transforms : mapping of str to Expr
        Nodes that are functions of the exposures alone, parents first. They change with them.
    per : str or None
        The group in which the exposure is drawn. Without one, group means do not change.
    nested_groups : frozenset of str
        The groups that are nested in `per`.
    weighted : bool
        Whether a fit's weights are sampling weights, by which the effect is averaged too.
    population : Population or None
        The rows over which the effect is averaged; None for all.
    mediators : tuple of str
        The mediators of a natural or controlled effect.
    mediator_value : Expr or None
        The value at which a controlled direct effect fixes every mediator.
    conditional : bool
        Whether each row's two summaries are compared on the scale before they are averaged.
    summary : Summary
    time_horizon : float or None
        The follow-up time of a risk or a restricted mean.
    per_trial : bool
        Whether a `cbind()` outcome is the success probability of one trial, and not a count.
    """

    contrasts: Mapping[str, Contrast]
    outcome: str
    scale: str = "difference"
    effect: EffectKind = "total"
    horizon: int = 0
    transforms: Mapping[str, Expr] = field(default_factory=dict)
    per: str | None = None
    nested_groups: frozenset[str] = frozenset()
    weighted: bool = False
    population: Population | None = None
    mediators: tuple[str, ...] = ()
    mediator_value: Expr | None = None
    conditional: bool = False
    summary: Summary = Summary.MEAN
    time_horizon: float | None = None
    per_trial: bool = False

    @property
    def population_side(self) -> int | None:
        """1 if the population is the rows at the high value of the contrast, 0 at the low one."""
        match self.population and self.population.condition, [*self.contrasts.items()]:
            case Infix(operands, ("==",)), [(exposure, contrast)]:
                for side, value in enumerate(contrast):
                    if {*operands} == {Name(exposure), value}:
                        return side
            case Name(name), [(exposure, (Number(0), Number(1)))] if name == exposure:
                return 1
        return None

    @property
    def name(self) -> str:
        """The field's name for the effect and its population, such as "ATT" or "NDE"."""
        if self.effect != "total":
            return _EFFECT_NAMES.get(self.effect, f"{self.effect} effect")
        if self.population is None:
            return "ATE"
        return {
            PopulationKind.COMPLIERS: "LATE",
            PopulationKind.CUTOFF: "effect at the cutoff",
            PopulationKind.CONDITION: {0: "ATC", 1: "ATT", None: "CATE"}[self.population_side],
        }[self.population.kind]

    def changes_group_mean(self, group: str | None) -> bool:
        """Whether the means by `group` change, which needs all its rows to change together."""
        return group is not None and (group == self.per or group in self.nested_groups)

    @property
    def exposures(self) -> tuple[str, ...]:
        """The names of the exposures."""
        return tuple(self.contrasts)

    def evaluate_contrast(self, columns: Mapping[str, Column], side: int) -> dict[str, Column]:
        """Evaluate the exposures and their transforms at one end of the contrast.

        Parameters
        ----------
        columns : mapping of str to Column
            The natural values.
        side : int
            0 for the low end, 1 for the high end.

        Returns
        -------
        dict of str to Column
            Those that are in `columns`. A value that is constant has the shape (1, 1).
        """
        values: dict[str, Column] = {}
        for name, contrast in self.contrasts.items():
            if name in columns:
                values[name] = convert_to_column(Evaluator(columns)(contrast[side]), columns[name])
        for name, expr in self.transforms.items():
            if name in columns:
                values[name] = convert_to_column(
                    Evaluator({**columns, **values})(expr), columns[name]
                )
        return values

    def compare_means(self, low: Any, high: Any) -> Any:
        """Return the effect on the estimand's scale, given the outcome's two means."""
        link = SCALES[self.scale].link
        return link(high) - link(low)

    def substitute_measurements(self, measurements: Mapping[str, str]) -> Estimand:
        """Return the same estimand with each node in `measurements` replaced by its measurement."""
        renamed = {name: Name(measurement) for name, measurement in measurements.items()}
        contrasts = {
            measurements.get(name, name): (
                substitute_names(low, renamed),
                substitute_names(high, renamed),
            )
            for name, (low, high) in self.contrasts.items()
        }
        transforms = {
            name: substitute_names(expr, renamed)
            for name, expr in self.transforms.items()
            if name not in contrasts
        }
        outcome = measurements.get(self.outcome, self.outcome)
        return replace(self, contrasts=contrasts, outcome=outcome, transforms=transforms)


def convert_to_column(value: Value, like: Column) -> Column:
    """Convert `value` to a column with the type and levels of `like`."""
    if isinstance(like, Factor) and isinstance(value, str | Factor):
        return Factor(recode_factor(as_factor(value), like.levels), like.levels)
    if isinstance(like, Factor):
        raise TruedagError(f"the value must be one of the levels {format_list(like.levels, 'or')}")
    if isinstance(value, str | Factor | tuple):
        raise TruedagError("a numeric variable can only be set to a number")
    return np.atleast_2d(np.asarray(value, float))


def select_default_contrast(
    exposure: str, *, binary: bool, levels: tuple[str, ...], sd: float | None
) -> Contrast:
    """Choose the contrast of an exposure for which the question gives none.

    Parameters
    ----------
    exposure : str
    binary : bool
        Whether the exposure is 0 or 1.
    levels : tuple of str
        The levels of a categorical exposure, else empty.
    sd : float or None
        The sd of a continuous exposure; None for an integer one.

    Raises
    ------
    TruedagError
        If there are more than two levels.
    """
    if len(levels) == 2:
        return String(levels[0]), String(levels[1])
    if levels:
        raise TruedagError(
            f"{exposure} has the levels {format_list(levels)}, so contrast must name two of them",
            hint=f'Add contrast = ["{levels[0]}", "{levels[-1]}"] to [question].',
        )
    if binary:
        return Number(0), Number(1)
    # A step far beyond the sd would compare extrapolations, and can reverse a verdict.
    step = min(1.0, 10.0 ** round(math.log10(sd))) if sd and math.isfinite(sd) else 1.0
    return Name(exposure), Infix((Name(exposure), Number(step)), ("+",))


def select_default_scale(*, count: bool) -> str:
    """Return "log_ratio" for a `count` outcome, and otherwise "difference"."""
    return "log_ratio" if count else "difference"
