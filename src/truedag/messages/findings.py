"""Conversion of a structured finding to its stored form, with a message."""

from collections.abc import Iterator

from truedag.flags import Finding, Flag
from truedag.messages import graph_flags
from truedag.messages.templates import MessageTable, fill_template

# Lazy, so that a question about a graph without equations does not import NumPy.
lazy from truedag.messages import candidate_flags, data_flags, estimator_flags, simulation_flags


def format_finding(finding: Finding) -> Flag:
    """Convert `finding` to a flag, whose message also contains the finding's notes.

    The message starts in lower case, to follow a candidate's name and a colon.
    """
    message = " ".join(map(_format_message, (finding, *finding.notes)))
    path = str(finding.path) if finding.path else None
    return Flag(finding.kind, message, finding.nodes, path, finding.is_fault)


def _format_message(finding: Finding) -> str:
    entry = next(table[finding.reason] for table in _iterate_tables() if finding.reason in table)
    return fill_template(entry, finding) if isinstance(entry, str) else entry(finding)


def _iterate_tables() -> Iterator[MessageTable]:
    yield graph_flags.MESSAGES
    yield candidate_flags.MESSAGES
    yield estimator_flags.MESSAGES
    yield simulation_flags.MESSAGES
    yield data_flags.MESSAGES
