"""The answer to "what should I adjust for?", as one record with worded flags."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from itertools import islice
from typing import Any

from truedag.flags import Finding, Flag
from truedag.graph import findings
from truedag.graph.adjustment import find_optimal_set
from truedag.graph.criterion import AdjustmentCriterion
from truedag.graph.dag import Dag
from truedag.graph.frontdoor import iterate_frontdoor_sets
from truedag.graph.instruments import Instrument, iterate_instruments
from truedag.messages.findings import format_finding

MAX_SETS = 20
_MAX_ALTERNATIVES = 5


@dataclass(frozen=True)
class AdjustmentSetCheck:
    """The verdict on the set `adjust`, with its `flags`. It is true exactly if the set is valid."""

    adjust: tuple[str, ...]
    flags: tuple[Flag, ...]

    @classmethod
    def from_findings(
        cls, adjust: tuple[str, ...], faults: Iterable[Finding]
    ) -> AdjustmentSetCheck:
        """Word the `faults` of the set `adjust`."""
        return cls(adjust, tuple(map(format_finding, faults)))

    @property
    def valid(self) -> bool:
        """Whether the set has no fault."""
        return not self.flags

    def __bool__(self) -> bool:
        return self.valid


@dataclass(frozen=True)
class Adjustment:
    """The valid adjustment sets for one effect, or the alternatives if there are none.

    Attributes
    ----------
    exposures, outcome, effect
        The question.
    selected
        The nodes that row selection conditions on.
    has_effect
        Whether the graph has a path for this effect.
    sets
        The minimal sets, smallest first: ``((),)`` if no adjustment is needed, and ``()`` if none
        suffices.
    capped
        Whether there are more minimal sets than are listed.
    optimal, canonical
        The set with the lowest asymptotic variance, and the set of all usable ancestors.
    instruments, frontdoor_sets
        Other designs. They are listed only for a total effect that has no valid set.
    obstacles
        Why no set is valid.
    checked
        The verdict on the set that was passed as `check`.
    required
        The nodes marked `adjusted`, which every listed set includes.
    mediators
        The mediators of a natural or controlled effect.
    population
        The question's `population` key as written, or None for all rows.
    estimand_name
        The field's name for the estimand, such as "ATT" or "NDE"; None for a plain total or direct
        effect.
    """

    exposures: tuple[str, ...]
    outcome: str
    effect: str
    selected: tuple[str, ...]
    has_effect: bool
    sets: tuple[tuple[str, ...], ...]
    capped: bool
    optimal: tuple[str, ...] | None
    canonical: tuple[str, ...] | None
    instruments: tuple[Instrument, ...]
    frontdoor_sets: tuple[tuple[str, ...], ...]
    obstacles: tuple[Flag, ...]
    checked: AdjustmentSetCheck | None
    required: tuple[str, ...] = ()
    mediators: tuple[str, ...] = ()
    population: str | None = None
    estimand_name: str | None = None

    @property
    def valid(self) -> bool | None:
        """Whether the checked set is valid; None if no set was checked."""
        return None if self.checked is None else self.checked.valid

    @property
    def flags(self) -> tuple[Flag, ...]:
        """The faults of the checked set."""
        return () if self.checked is None else self.checked.flags

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON form, as `truedag adjust --json` prints it."""
        return {
            "exposure": list(self.exposures),
            "outcome": self.outcome,
            "effect": self.effect,
            **({"mediator": list(self.mediators)} if self.mediators else {}),
            **({"population": self.population} if self.population else {}),
            "selected": list(self.selected),
            "required": list(self.required),
            "sets": [list(members) for members in self.sets],
            "capped": self.capped,
            "optimal": None if self.optimal is None else list(self.optimal),
            "canonical": None if self.canonical is None else list(self.canonical),
            "instruments": [{"node": i.node, "given": sorted(i.given)} for i in self.instruments],
            "frontdoor_sets": [list(members) for members in self.frontdoor_sets],
            "obstacles": _serialize_flags(self.obstacles),
            "checked": None if self.checked is None else list(self.checked.adjust),
            "valid": self.valid,
            "flags": _serialize_flags(self.flags),
        }


def check_set(
    dag: Dag, exposures: tuple[str, ...], outcome: str, adjust: Iterable[str], effect: str = "total"
) -> AdjustmentSetCheck:
    """Word the result of `truedag.graph.findings.check_set`."""
    members = dag.require_nodes(adjust)
    faults = findings.check_set(dag, exposures, outcome, members, effect)
    return AdjustmentSetCheck.from_findings(members, faults)


def summarize_adjustment(
    dag: Dag,
    exposures: tuple[str, ...],
    outcome: str,
    check: Iterable[str] | None = None,
    effect: str = "total",
) -> Adjustment:
    """List the valid sets and check the set `check`, conditional on `dag.selected`."""
    criterion = AdjustmentCriterion(dag, exposures, outcome, effect, dag.selected)
    required = (dag.adjusted & dag.observed) - criterion.endpoints - dag.selected
    minimal = islice(criterion.iterate_valid_sets(required), MAX_SETS + 1)
    sets = sorted((tuple(sorted(members)) for members in minimal), key=lambda s: (len(s), s))
    optimal = find_optimal_set(dag, exposures, outcome, effect, dag.selected)
    canonical = criterion.find_canonical_set()
    limit = (
        0 if canonical is not None or effect != "total" or len(exposures) > 1 else _MAX_ALTERNATIVES
    )
    instruments = islice(iterate_instruments(dag, exposures, outcome, dag.selected), limit)
    frontdoor_sets = islice(iterate_frontdoor_sets(dag, exposures, outcome, dag.selected), limit)
    causes = dag.find_ancestors([outcome]) if effect == "total" else dag.get_parents(outcome)
    # The obstacles are the faults that remain after adjusting for every usable ancestor.
    ancestors = criterion.find_allowed_ancestors() | required

    def include_required(members: frozenset[str] | None) -> tuple[str, ...] | None:
        if members is not None and criterion.is_satisfied_by(members | required):
            return tuple(sorted(members | required))
        return sets[0] if sets else None

    return Adjustment(
        exposures=exposures,
        outcome=outcome,
        effect=effect,
        selected=dag.sort_nodes(dag.selected),
        has_effect=any(exposure in causes for exposure in exposures),
        sets=tuple(sets[:MAX_SETS]),
        capped=len(sets) > MAX_SETS,
        optimal=include_required(optimal),
        canonical=include_required(canonical),
        instruments=tuple(instruments),
        frontdoor_sets=tuple(tuple(sorted(mediators)) for mediators in frontdoor_sets),
        obstacles=() if sets else check_set(dag, exposures, outcome, ancestors, effect).flags,
        checked=None if check is None else check_set(dag, exposures, outcome, check, effect),
        required=dag.sort_nodes(required),
    )


def _serialize_flags(flags: Iterable[Flag]) -> list[dict[str, Any]]:
    return [asdict(flag) | {"nodes": list(flag.nodes)} for flag in flags]
