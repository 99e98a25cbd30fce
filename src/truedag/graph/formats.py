"""Recognizing the format of graph text: dagitty, DOT or GML."""

import re

from truedag.errors import Source, Span, TruedagError
from truedag.files import MAX_TEXT_BYTES
from truedag.graph.dag import Dag
from truedag.graph.dagitty_legacy import is_legacy
lazy from truedag.graph.dagitty import parse_dagitty
lazy from truedag.graph.dot import parse_dot
lazy from truedag.graph.networkx_adapter import parse_gml

# The optional closers and possessive repeats keep the scan linear on any input.
_STRING_OR_COMMENT = re.compile(
    r'"(?:[^"\\]++|\\.)*+"?|(?:#|//)[^\n]*+|/\*(?:[^*]++|\*(?!/))*+(?:\*/)?', re.DOTALL
)
_ARROW = re.compile(r"->|<-")
_DOT_HEADER = re.compile(r"\s*+(?:strict\s++)?digraph\b[^{\n]*+\s*+\{", re.IGNORECASE)
# dagitty also accepts the header `digraph`, but DOT has neither <- nor attributes without a value.
_DAGITTY_SYNTAX = re.compile(r"<-|[\[,]\s*+[a-z]\w*+\s*+(?:\]|,\s*+\w++\s*+[=\]])", re.IGNORECASE)
_GML = re.compile(r"\bnode\s*+\[\s*+(?:id|label)\s++[^=\s]")
_DAGITTY_START = re.compile(r"\b(?:c?p?dag|graph|mag|pag)\b[^=\n]{0,200}\{|\w[ \t]*+\[\s*+[a-z]")
# What each R notation looks like, and the line of R that converts it.
_R_NOTATIONS = {
    "a call of ggdag's dagify()": (
        re.compile(r"\bdagify\s*+\("),
        'cat(ggdag::dagify(…), file = "graph.dagitty")',
    ),
    "lavaan model syntax": (
        re.compile(r"^[ \t]*+[\w.]++[ \t]*+(?:=~|~~?)", re.MULTILINE),
        'cat(dagitty::lavaanToGraph(lavaan::lavaanify(model)), file = "graph.dagitty")',
    ),
}


def is_graph_text(text: str) -> bool:
    """Return whether `text` has the syntax of a graph, outside its strings and comments."""
    code = _mask_strings_and_comments(text)
    patterns = (_ARROW, _DOT_HEADER, _GML, _DAGITTY_START, *(p for p, _ in _R_NOTATIONS.values()))
    return is_legacy(text) or any(pattern.search(code) for pattern in patterns)


def parse_graph(text: str, location: str = "") -> Dag:
    """Parse dagitty, DOT or GML text, each with its own meaning.

    Parameters
    ----------
    text : str
    location : str, optional
        The file's name, for errors.

    Raises
    ------
    TruedagError
        If the text is invalid, is not a DAG, or is R code that R must convert.
    """
    if not isinstance(text, str):
        raise TruedagError(f"graph text must be a string, not {type(text).__name__}")
    if len(text) > MAX_TEXT_BYTES:
        raise TruedagError(f"the graph is over the limit of {MAX_TEXT_BYTES:,} characters")
    source = Source(text.removeprefix("\ufeff"), location, first_line=1)
    code = _mask_strings_and_comments(source.text)
    for notation, (pattern, conversion) in _R_NOTATIONS.items():
        if match := pattern.search(code):
            hint = f"Convert it in R: {conversion}"
            raise TruedagError(f"this is {notation}", Span(source, *match.span()), hint)
    if _DOT_HEADER.match(code) and not _DAGITTY_SYNTAX.search(code):
        return parse_dot(source)
    if _GML.search(code) and not _ARROW.search(code):
        return parse_gml(source)
    return parse_dagitty(text, location)


def _mask_strings_and_comments(text: str) -> str:
    """Replace each string by underscores and each comment by spaces, keeping the offsets."""
    return _STRING_OR_COMMENT.sub(lambda m: ("_" if m[0][0] == '"' else " ") * len(m[0]), text)
