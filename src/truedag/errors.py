"""The exception for invalid input, and the parts of its message."""

import difflib
import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

_CONTROL_CHARACTERS = re.compile(
    "[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)
INVISIBLE_CHARACTERS = "\xad\u200b\u200e\u200f\u2060\ufeff"  # common in pasted text
_INVISIBLE_ESCAPES = {ord(sign): ascii(sign)[1:-1] for sign in INVISIBLE_CHARACTERS}
_EXCERPT_WIDTH = 100
_MAX_ERRORS = 20


class Location(str):
    """A location as errors print it, such as "study.toml, line 9, node y", with its `line`."""

    line: int | None

    def __new__(cls, text: str, line: int | None = None) -> Location:
        """Attach the one-based `line` to `text`."""
        location = super().__new__(cls, text)
        location.line = line
        return location


@dataclass(frozen=True)
class Source:
    """Text that a user wrote, with a `location` such as "study.toml, line 9, node y"."""

    text: str
    location: str = ""
    first_line: int | None = None  # set for a whole file, whose errors then name their own line


@dataclass(frozen=True)
class Span:
    """The characters `start:end` of a source."""

    source: Source
    start: int
    end: int

    @property
    def text(self) -> str:
        """The characters of the span."""
        return self.source.text[self.start : self.end]

    @property
    def line(self) -> int | None:
        """The one-based line of the span in its file, if that is known."""
        source = self.source
        if source.first_line is None:
            return source.location.line if isinstance(source.location, Location) else None
        return source.first_line + source.text.count("\n", 0, self.start)

    @property
    def location(self) -> str:
        """The source's location, with the span's line number if the source is a whole file."""
        if self.source.first_line is None:
            return self.source.location
        return ", ".join(filter(None, (self.source.location, f"line {self.line}")))

    def format_excerpt(self) -> str:
        """Return the span's line, truncated to a readable width, with carets under the span."""
        text = self.source.text
        begin = max(text.rfind("\n", 0, self.start) + 1, self.start - _EXCERPT_WIDTH * 2 // 3)
        line = text[begin : begin + _EXCERPT_WIDTH].partition("\n")[0].rstrip().replace("\t", " ")
        column = self.start - begin
        indent = _measure_terminal_width(line[:column]) + max(0, column - len(line))
        width = max(1, _measure_terminal_width(line[column : self.end - begin]))
        return f"    {line}\n    {' ' * indent}{'^' * width}"


class TruedagError(ValueError):
    """Invalid input: its location, its cause and how to correct it.

    Parameters
    ----------
    message : str
        The cause.
    span : Span, optional
        The offending text.
    hint : str, optional
        How to correct it.
    """

    def __init__(self, message: str, span: Span | None = None, hint: str = "") -> None:
        super().__init__(message, span, hint)
        self.message = message
        self.span = span
        self.hint = hint

    @property
    def errors(self) -> tuple[TruedagError, ...]:
        """The individual errors: this one, or all those that were collected together."""
        return (self,)

    def __str__(self) -> str:
        lines = [self.message]
        if self.span:
            location = self.span.location
            lines = [
                f"{location}: {self.message}" if location else self.message,
                self.span.format_excerpt(),
            ]
        return _escape_invisible_characters("\n".join([*lines, self.hint] if self.hint else lines))


class MultipleErrors(TruedagError):
    """Several errors in one input, reported together.

    Parameters
    ----------
    errors : iterable of TruedagError
        In the order in which they were found. Nested collections are flattened.
    """

    def __init__(self, errors: Iterable[TruedagError]) -> None:
        self._errors = tuple(single for error in errors for single in error.errors)
        count = len(self._errors)
        heading = f"{count} errors:" if count < _MAX_ERRORS else f"the first {count} errors:"
        super().__init__("\n\n".join([heading, *map(str, self._errors)]))
        self.args = (self._errors,)  # pickle passes these to the constructor

    @property
    def errors(self) -> tuple[TruedagError, ...]:
        """The individual errors."""
        return self._errors


class ErrorCollector:
    """Collects errors, so that one run reports all the errors of a file."""

    def __init__(self) -> None:
        self.errors: list[TruedagError] = []

    def add_error(self, error: TruedagError) -> None:
        """Record `error`, and raise all errors once their count reaches the limit."""
        self.errors.append(error)
        if len(self.errors) >= _MAX_ERRORS:
            self.raise_errors()

    @contextmanager
    def collect_errors(self) -> Iterator[None]:
        """Record a TruedagError that the block raises, instead of propagating it."""
        try:
            yield
        except TruedagError as error:
            if len(self.errors) >= _MAX_ERRORS:
                raise
            self.add_error(error)

    def raise_errors(self) -> None:
        """Raise the recorded error, or `MultipleErrors` for several. Do nothing for none."""
        if len(self.errors) == 1:
            raise self.errors[0] from None
        if self.errors:
            raise MultipleErrors(self.errors) from None


def escape_control_characters(text: str) -> str:
    """Replace control characters with escape sequences, so that a terminal shows `text` as text."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match.group())[1:-1], text)


def _escape_invisible_characters(text: str) -> str:
    return escape_control_characters(text).translate(_INVISIBLE_ESCAPES)


def _measure_terminal_width(text: str) -> int:
    """Return the width of `text` in terminal columns."""
    characters = (
        character
        for character in _escape_invisible_characters(text)
        if not unicodedata.combining(character)
    )
    return sum(1 + (unicodedata.east_asian_width(character) in "WF") for character in characters)


def format_list(names: Iterable[str], conjunction: str = "and", max_items: int = 8) -> str:
    """Join `names` as "a, b and c", with a count in place of the items beyond `max_items`."""
    items = list(names)
    if len(items) > max_items:
        items = [*items[: max_items - 1], f"{len(items) - max_items + 1} more"]
    if len(items) < 2:
        return "".join(items)
    return f"{', '.join(items[:-1])} {conjunction} {items[-1]}"


def find_closest_name(name: object, choices: Iterable[str]) -> str | None:
    """Return the choice that `name` probably misspells, ignoring case, or None."""
    by_folded_name = {choice.casefold(): choice for choice in choices}
    matches = difflib.get_close_matches(str(name)[:100].casefold(), by_folded_name, n=1)
    return by_folded_name[matches[0]] if matches else None


def suggest_closest_name(name: object, choices: Iterable[str]) -> str:
    """Return the hint for an unknown `name`: the closest choice, or else the list of choices."""
    names = sorted({*choices})
    if (closest := find_closest_name(name, names)) is not None:
        return f"Did you mean {closest}?"
    return f"Choose from {format_list(names, 'or', 20)}." if names else ""
