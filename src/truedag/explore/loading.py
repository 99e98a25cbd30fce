"""Reading a spec for the page, within the page's size limits."""

import re
from functools import lru_cache
from pathlib import Path

from truedag import files
from truedag.api.model import Model, examples, load, loads
from truedag.errors import Source, Span, TruedagError
from truedag.explore import requests as limits
from truedag.explore.requests import MAX_REQUEST_BYTES
from truedag.spec import serialization

_LINE_WITH_ARROW = re.compile(r"^.*?(?:->|<-).*", re.MULTILINE)
# Matches quoted names, attributes and comments only to skip them.
_ADJACENT_WORDS = re.compile(r'"[^"\n]*"|\[[^\]\n]*\]|(?:#|//).*|(?<![\w.])([\w.]++(?: [\w.]++)+)')


def read_spec_text(source: str) -> str:
    """Read and validate a file or bundled example, so that errors include its name."""
    path = Path(source)
    if not path.exists() or (path.is_dir() and source in examples()):
        load(source)
        return examples()[source]
    # Half of a request is reserved for JSON escapes and the settings.
    text = files.read_text(source, MAX_REQUEST_BYTES // 2)
    serialization.parse_spec(text, source)
    return text


@lru_cache(maxsize=8)
def load_within_limits(text: str) -> Model:
    """Parse a spec, and raise `TruedagError` if it exceeds one of the page's size limits."""
    model = loads(text)
    spec = model.spec
    if spec.source_graph and "{" not in text:
        _check_unquoted_names(text)
    for count, limit, noun in (
        (len(spec.dag.nodes), limits.MAX_NODES, "nodes"),
        (len(spec.dag.edges + spec.dag.bidirected + spec.lagged_edges), limits.MAX_EDGES, "edges"),
        (len(spec.candidates), limits.MAX_CANDIDATES, "candidates"),
    ):
        if count > limit:
            message = f"the spec has {count:,} {noun}, over the page's limit of {limit:,}"
            raise TruedagError(message, hint="truedag analyze accepts larger specs.")
    return model


def find_unquoted_names(text: str) -> list[re.Match[str]]:
    """Find words that a single space separates, on a line of graph text that has an arrow."""
    return [
        match
        for line in _LINE_WITH_ARROW.finditer(text)
        for match in _ADJACENT_WORDS.finditer(text, *line.span())
        if match[1]
    ]


def _check_unquoted_names(text: str) -> None:
    """Refuse ``ice cream -> drowning``, which dagitty's syntax reads as three nodes."""
    for match in find_unquoted_names(text):
        message = f"{match[1]} would be read as {len(match[1].split())} nodes"
        hint = f'For one node, write "{match[1]}" in quotes. Otherwise put a ; between them.'
        raise TruedagError(message, Span(Source(text, first_line=1), *match.span(1)), hint)
