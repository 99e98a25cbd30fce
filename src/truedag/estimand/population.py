"""The rows over which an effect is averaged."""

from dataclasses import dataclass
from enum import StrEnum

from truedag.language.syntax import Expr


class PopulationKind(StrEnum):
    """How a population is defined."""

    CONDITION = "condition"
    COMPLIERS = "compliers"
    CUTOFF = "cutoff"


@dataclass(frozen=True)
class Population:
    """A subpopulation, defined by natural values, before any intervention.

    Attributes
    ----------
    kind : PopulationKind
    text : str
        The `population` key as written.
    condition : Expr or None
        For `CONDITION`: true in the population's rows, with params already substituted.
    variable : str or None
        The instrument of `COMPLIERS`, or the running variable of `CUTOFF`.
    cutoff : float
        For `CUTOFF`: the value of the running variable.
    """

    kind: PopulationKind
    text: str
    condition: Expr | None = None
    variable: str | None = None
    cutoff: float = 0.0
