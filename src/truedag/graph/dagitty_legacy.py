"""dagitty's legacy format, with percent-encoded names.

It is a block of nodes with their status, a blank line, and either a block of nodes with their
children or an adjacency matrix.
"""

import re
from urllib.parse import unquote

from truedag.errors import Source, Span, TruedagError
from truedag.graph.dag import Dag
from truedag.graph.declarations import Attribute, DagBuilder, TypedEdge

_LEGACY_FIRST_LINE = re.compile(r"\s*+\S++[ \t]++[1EOAUS]{1,3}(?:[ \t]++@\S++)?[ \t\r]*+(?:\n|$)")
_WORD = re.compile(r"\S+")
_NEWER_SYNTAX = re.compile(r'[{\["]|->|<-')


def is_legacy(text: str) -> bool:
    """Return whether `text` is in the legacy format."""
    return bool(_LEGACY_FIRST_LINE.match(text)) and not _NEWER_SYNTAX.search(text)


def parse_legacy(source: Source) -> Dag:
    """Parse `source`, which is in the legacy format."""
    blocks: list[list[list[Span]]] = []
    previous_end = None
    for line in re.finditer(r"\S[^\n]*", source.text):
        if previous_end is None or source.text.count("\n", previous_end, line.start()) > 1:
            blocks.append([])
        previous_end = line.end()
        words = _WORD.finditer(source.text, *line.span())
        blocks[-1].append([Span(source, *word.span()) for word in words])
    graph, names = DagBuilder(), []
    for first, *statuses in blocks[0]:
        names.append(unquote(first.text))
        graph.add_node(names[-1], first)
        _read_status(graph, names[-1], statuses)
    lines = [line for block in blocks[1:] for line in block]
    entries = {word.text for line in lines for word in line}
    if entries and entries <= {"0", "1"} and not entries <= {*names}:
        _read_matrix(graph, names, lines)
    else:
        _read_children(graph, lines)
    return graph.build_dag()


def _read_status(graph: DagBuilder, name: str, words: list[Span]) -> None:
    for word in words:
        if word.text.startswith("@"):
            graph.set_node_attribute([name], Attribute("pos", word.text[1:], word))
        elif re.fullmatch("[1EOAUS]+", word.text):
            for letter in word.text.replace("1", ""):
                graph.set_node_attribute([name], Attribute(letter.lower(), None, word))
        else:
            raise TruedagError(
                "expected a status (1, E, O, A, U or S) or a position such as @0.5,1",
                word,
                "In dagitty's old format, a blank line comes between the nodes and the edges.",
            )


def _read_matrix(graph: DagBuilder, names: list[str], rows: list[list[Span]]) -> None:
    if len(rows) != len(names) or any(len(row) != len(names) for row in rows):
        message = f"the adjacency matrix of {len(names)} nodes must be {len(names)} by {len(names)}"
        raise TruedagError(message, rows[0][0])
    for parent, row in zip(names, rows, strict=True):
        for child, entry in zip(names, row, strict=True):
            if entry.text == "1":
                graph.add_edges([parent], "->", [child], entry)


def _read_children(graph: DagBuilder, lines: list[list[Span]]) -> None:
    """Read adjacency lists. As in dagitty, an edge listed in both directions is bidirected."""
    pairs = {(unquote(line[0].text), unquote(word.text)) for line in lines for word in line[1:]}
    for first, *words in lines:
        graph.add_node(parent := unquote(first.text), first)
        edges: list[TypedEdge] = []
        for word in words:
            if word.text.startswith("@"):
                graph.set_edge_attribute(edges, Attribute("pos", word.text[1:], word))
            else:
                graph.add_node(child := unquote(word.text), word)
                arrow = "<->" if (child, parent) in pairs else "->"
                edges = graph.add_edges([parent], arrow, [child], word)
