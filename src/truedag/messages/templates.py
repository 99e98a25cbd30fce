"""Message templates, and the phrases for paths and remedies that they share."""

from collections.abc import Callable, Mapping
from enum import Enum

from truedag.errors import format_list
from truedag.flags import Finding, GraphPath
from truedag.graph.paths import Path

type MessageTable = Mapping[Enum, str | Callable[[Finding], str]]

_MAX_DISPLAYED_PATH_LENGTH = 12


def fill_template(template: str, finding: Finding) -> str:
    """Substitute the values of `finding` into `template`.

    The fields are ``{nodes}``, ``{path}``, ``{remedy}`` (the term edits of the first remedy, as a
    sentence) and each key of `finding.details`. A tuple is formatted as a list in prose.
    """
    values = {"nodes": finding.nodes, "remedy": describe_remedy(finding), **finding.details}
    fields = {
        key: format_list(value) if isinstance(value, tuple) else value
        for key, value in values.items()
    }
    return template.format(path=finding.path and format_path(finding.path), **fields).strip()


def describe_remedy(finding: Finding) -> str:
    """Return the term edits of the first remedy as a sentence, or "" if there are none."""
    steps = []
    for remedy in finding.remedies[:1]:
        if remedy.add_terms:
            steps.append(f"adjust for {format_list(remedy.add_terms)}")
        if remedy.drop_terms:
            index = len(steps) if set(finding.nodes).isdisjoint(remedy.drop_terms) else 0
            steps.insert(index, f"leave {format_list(remedy.drop_terms)} out")
    sentence = ", and ".join(steps)
    return sentence and f"{sentence[0].upper()}{sentence[1:]}."


def format_path(path: GraphPath) -> str:
    """Format `path` with Unicode arrows, eliding the middle of a long one."""
    nodes, arrows = path.nodes, path.arrows
    if len(nodes) > _MAX_DISPLAYED_PATH_LENGTH:
        count = _MAX_DISPLAYED_PATH_LENGTH // 2 - 1
        nodes, arrows = (*nodes[:count], "…", *nodes[-count:]), arrows[:count] + arrows[-count:]
    return Path(nodes, arrows).unicode_text


def format_subject(names: tuple[str, ...]) -> str:
    """Return `names` followed by "is" or "are"."""
    return f"{format_list(names)} {'is' if len(names) == 1 else 'are'}"
