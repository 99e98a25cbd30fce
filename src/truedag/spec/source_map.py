"""Source locations of a spec's keys, which tomllib does not record."""

import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from truedag.errors import Location, Source, Span, TruedagError

type KeyPath = tuple[str, ...]

_PART = r"""(?:[A-Za-z0-9_-]+|"(?:[^"\\]|\\.)*"|'[^']*')"""
_KEY = rf"{_PART}(?:[ \t]*\.[ \t]*{_PART})*"
_LINE = re.compile(rf"[ \t]*(?:\[[ \t]*(?P<table>{_KEY})[ \t]*\]|(?P<key>{_KEY})[ \t]*=)")
_ENTRY_NOUNS = {"nodes": "node", "candidates": "candidate", "groups": "group", "params": "param"}


def _split_key(key: str) -> KeyPath:
    if "'" not in key and '"' not in key:
        return tuple(part.strip() for part in key.split("."))
    table: Any = tomllib.loads(f"{key} = 0")
    parts = []
    while isinstance(table, dict):
        ((part, table),) = table.items()
        parts.append(part)
    return tuple(parts)


def scan_keys(text: str) -> Iterator[tuple[int, str, KeyPath, KeyPath]]:
    """Yield (line number, line, table path, key path) for each table header or assignment."""
    table: KeyPath = ()
    for line_number, line in enumerate(text.split("\n"), 1):
        if match := _LINE.match(line):
            try:
                parts = _split_key(match["table"] or match["key"])
            except tomllib.TOMLDecodeError:  # text inside a multi-line string
                continue
            if match["table"]:
                table, parts = (parts[0].lower(), *parts[1:]), ()
            yield line_number, line, table, parts


@dataclass(frozen=True)
class SourceMap:
    """Maps key paths to source lines, and builds errors that point at them.

    Attributes
    ----------
    file : str
        The file name; empty for text or Python input.
    lines : dict
        The line number and text of each key path; empty for Python input.
    """

    file: str = ""
    lines: dict[KeyPath, tuple[int, str]] = field(default_factory=dict)

    @classmethod
    def from_text(cls, text: str, file: str) -> SourceMap:
        """Index the keys of a TOML text."""
        lines: dict[KeyPath, tuple[int, str]] = {}
        for line_number, line, table, key in scan_keys(text):
            lines.setdefault((*table, *key), (line_number, line))
            lines.setdefault((*table, ".".join(key)), (line_number, line))
            lines.setdefault((*table, *key)[:2], (line_number, line))  # y.equation, or [nodes.y]
        return cls(file, lines)

    def drop_prefix(self, *prefix: str) -> SourceMap:
        """Return a map without the key paths under `prefix`, whose values were overridden."""
        remaining = {
            path: line for path, line in self.lines.items() if path[: len(prefix)] != prefix
        }
        remaining.pop(prefix[:1], None)  # otherwise errors would point at the table header
        return SourceMap(self.file, remaining)

    def _find_line(self, path: KeyPath) -> tuple[int, str] | None:
        prefixes = (path[:length] for length in range(len(path), 0, -1))
        return next((self.lines[prefix] for prefix in prefixes if prefix in self.lines), None)

    def format_location(self, *path: str) -> str:
        """Format the location of a key path, such as "study.toml, line 9, node y"."""
        line = self._find_line(path)
        subject = ".".join(path)
        if len(path) > 1 and path[0] in _ENTRY_NOUNS:
            subject = f"{_ENTRY_NOUNS[path[0]]} {path[1]}"
        parts = (self.file, f"line {line[0]}", subject) if line else (subject or self.file,)
        return Location(", ".join(part for part in parts if part), line[0] if line else None)

    def build_error(
        self, path: KeyPath, message: str, hint: str = "", at: str = ""
    ) -> TruedagError:
        """Build an error located at `path`, with the caret under `at` or else the last key."""
        location, line = self.format_location(*path), self._find_line(path)
        if line is None:
            return TruedagError(f"{location}: {message}" if location else message, hint=hint)
        text = line[1]
        word = next((word for word in (at, *reversed(path)) if word and word in text), text.strip())
        start = text.rfind(word) if word == at else text.find(word)
        return TruedagError(message, Span(Source(text, location), start, start + len(word)), hint)
