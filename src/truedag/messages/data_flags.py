"""Messages for the findings of a fit to real data."""

from enum import Enum, auto

from truedag.messages.templates import MessageTable


class DataReason(Enum):
    """The causes that only a fit to real data detects."""

    OVERDISPERSION = auto()
    DEPENDENT_ROWS = auto()
    IGNORED_CLUSTERS = auto()
    STAGGERED_ADOPTION = auto()
    SEPARATION = auto()
    ALIASED = auto()


OVERDISPERSION_CLAUSE = "the counts vary {ratio:.1f} times as much as the {family} family allows"

MESSAGES: MessageTable = {
    DataReason.OVERDISPERSION: OVERDISPERSION_CLAUSE
    + ', so the intervals are too narrow. Set se = "{se}".',
    DataReason.DEPENDENT_ROWS: "the rows are not independent, so its interval is too narrow. Set "
    'se = "{se}", which makes the standard error {robust_error}, not {model_error}.',
    DataReason.IGNORED_CLUSTERS: "the exposure is assigned by {nodes}, whose rows are not "
    "independent, so its interval is too narrow. {edit}.",
    DataReason.STAGGERED_ADOPTION: "{nodes} is adopted at different times, so two-way fixed "
    "effects compare later adopters with units already treated. That is biased if the effect "
    'changes with time. Use method = "did".',
    DataReason.SEPARATION: "separation: the outcome is predicted perfectly, so {nodes} can have no "
    "finite estimate. Merge levels, remove a term or add rows.",
    DataReason.ALIASED: "{nodes} is collinear with earlier terms, and is dropped.",
}
