"""The structured parts of a verdict: findings, their remedies, and the overall status.

A check produces a `Finding`, which contains no prose. `truedag.messages.findings.format_finding`
converts it to a `Flag`, the form that results store and display.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from enum import Enum, StrEnum, auto
from typing import Any, Protocol


class FlagKind(StrEnum):
    """The category of a finding. The values are public, and are stored in saved results."""

    CONFOUNDING = auto()
    COLLIDER = auto()
    MEDIATOR = auto()
    DESCENDANT = auto()
    SELECTION = auto()
    UNOBSERVED = auto()
    NO_EXPOSURE = auto()
    MEASUREMENT_ERROR = auto()
    EXCLUSION = auto()
    WEAK_INSTRUMENT = auto()
    POSITIVITY = auto()
    NOT_IDENTIFIED = auto()
    NONPARALLEL_TRENDS = auto()
    NONMONOTONIC = auto()
    DISCONTINUITY = auto()
    CENSORING = auto()
    IMMORTAL_TIME = auto()
    MISSPECIFIED = auto()
    SMALL_SAMPLE = auto()
    UNDERCOVERAGE = auto()
    FAILED_FITS = auto()
    UNSTABLE = auto()
    UNMIXED = auto()
    SEPARATION = auto()
    COLLINEAR = auto()
    PRECISION = auto()
    AMPLIFICATION = auto()
    NONCOLLAPSIBLE = auto()
    NO_VISIBLE_BIAS = auto()
    EXTRAPOLATION = auto()
    ORACLE = auto()

    @property
    def is_fault(self) -> bool:
        """Whether this kind counts against a candidate by default. The others are notes."""
        return self not in _NOTE_KINDS


_NOTE_KINDS = frozenset(
    [
        FlagKind.PRECISION,
        FlagKind.AMPLIFICATION,
        FlagKind.NONCOLLAPSIBLE,
        FlagKind.NO_VISIBLE_BIAS,
        FlagKind.EXTRAPOLATION,
        FlagKind.ORACLE,
    ]
)


class GraphPath(Protocol):
    """The part of `truedag.graph.paths.Path` that a finding needs."""

    @property
    def nodes(self) -> tuple[str, ...]:
        """The nodes in path order."""

    @property
    def arrows(self) -> tuple[str, ...]:
        """The edge, "->", "<-" or "<->", between each pair of consecutive nodes."""


@dataclass(frozen=True)
class Remedy:
    """An edit to a candidate that is expected to remove a fault.

    Attributes
    ----------
    add_terms
        Terms to add to the formula, such as ``z``, ``C(school)`` or ``x:z``.
    drop_terms
        Variables to remove, with every term that references them.
    set_keys
        Candidate keys to set, such as ``{"se": "cluster(school)"}``.
    remove_keys
        Candidate keys to remove, such as ``where``.
    formula_key
        The candidate key whose formula `add_terms` and `drop_terms` edit.
    """

    add_terms: tuple[str, ...] = ()
    drop_terms: tuple[str, ...] = ()
    set_keys: Mapping[str, Any] = frozendict()
    remove_keys: tuple[str, ...] = ()
    formula_key: str = "formula"


@dataclass(frozen=True)
class Finding:
    """One result of a check, as data.

    Attributes
    ----------
    kind
        The public category.
    reason
        The specific cause: a member of an enum that the check defines. It selects the message.
    nodes
        The nodes or terms responsible.
    path
        A path in the graph that demonstrates the finding.
    remedies
        Alternative edits, the preferred one first.
    details
        Further values that the message needs.
    notes
        Subordinate findings, whose sentences are appended to the message.
    fault
        True for a fault and False for a note; None leaves that to `kind`.
    """

    kind: FlagKind
    reason: Enum
    nodes: tuple[str, ...] = ()
    path: GraphPath | None = None
    remedies: tuple[Remedy, ...] = ()
    details: Mapping[str, Any] = frozendict()
    notes: tuple[Finding, ...] = ()
    fault: bool | None = None

    @property
    def is_fault(self) -> bool:
        """Whether the finding counts against the candidate."""
        return self.kind.is_fault if self.fault is None else self.fault

    def add_note(self, reason: Enum, nodes: tuple[str, ...] = (), **details: Any) -> Finding:
        """Return a copy with one more note."""
        note = Finding(self.kind, reason, nodes, details=details)
        return replace(self, notes=(*self.notes, note))


@dataclass(frozen=True)
class Flag:
    """A finding in its stored form.

    Attributes
    ----------
    kind
        The category, which compares equal to its string value.
    message
        The cause and the remedy, in sentences.
    nodes
        The nodes or terms responsible.
    path
        A path that demonstrates the finding, such as ``"x -> c <- y"``.
    fault
        Whether the flag counts against the candidate. By default, `kind` decides.
    """

    kind: FlagKind
    message: str
    nodes: tuple[str, ...] = ()
    path: str | None = None
    fault: bool | None = None

    def __post_init__(self) -> None:
        if self.fault is None:
            object.__setattr__(self, "fault", self.kind not in _NOTE_KINDS)

    @property
    def is_fault(self) -> bool:
        """Whether the flag counts against the candidate."""
        return bool(self.fault)


class Status(StrEnum):
    """The overall result for a candidate. Each value but `FAULTY` is also its verdict string."""

    SOUND = "sound"
    NO_BIAS_SEEN = "no bias seen"  # unbiased in simulation, with no graphical condition
    BIAS_UNKNOWN = "valid, bias unknown"
    UNKNOWN = "unknown"
    NO_ESTIMATE = "no estimate"
    BIASED = "biased"  # with no flag that explains the bias
    FAULTY = "faulty"


def classify_status(
    flags: Iterable[Flag | Finding], *, valid: bool | None, biased: bool | None, has_estimate: bool
) -> Status:
    """Combine the graphical and the simulated evidence on a candidate.

    Parameters
    ----------
    flags
        The candidate's faults and notes.
    valid
        Whether the graph identifies the estimand; None if no graphical condition applies.
    biased
        Whether the replicates show a bias; None if that is undetermined.
    has_estimate
        Whether the question's effect was estimated. It is not if the candidate only recovers
        parameters, in which case `biased` refers to those.
    """
    if valid is False or any(flag.is_fault for flag in flags):
        return Status.FAULTY
    if biased:
        return Status.BIASED
    if biased is not None:
        return Status.SOUND if valid or not has_estimate else Status.NO_BIAS_SEEN
    if not has_estimate:
        return Status.NO_ESTIMATE
    return Status.BIAS_UNKNOWN if valid else Status.UNKNOWN
