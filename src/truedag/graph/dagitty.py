"""dagitty text, in and out: `dag { x [exposure]  y [outcome]  x <- z -> y  x -> y }`."""

import re
from collections.abc import Iterator

from truedag.errors import Source, Span, TruedagError, suggest_closest_name
from truedag.graph.dag import Attributes, Dag
from truedag.graph.dagitty_legacy import is_legacy, parse_legacy
from truedag.graph.declarations import MARKS, NODE_ATTRIBUTES, Attribute, DagBuilder, TypedEdge

MAX_NESTING = 20

# Possessive repeats never backtrack, which keeps the scan linear on any input.
_TOKEN = re.compile(
    r"""(?:[\s;,]++|(?:\#|//)[^\n]*+)*+
    (?:(?P<word>[\w.]++(?:(?<=[\d.][eE])[-+]\d++)?)
      |(?P<partial>[<@]-@|@->|@--|--@|--(?!>))
      |(?P<arrow><->|->|<-)
      |(?P<signed>[-+][\d.]++(?:[eE][-+]?\d++)?)
      |(?P<quoted>"(?:[^"\\]++|\\.)*+")
      |(?P<mark>[{}\[\]=])
      |(?P<end>\Z)
      |(?P<stray>.))""",
    re.VERBOSE | re.DOTALL,
)
_DECIMAL_COMMA = re.compile(r"[-+]?[\d.]++,[-+]?\d")
_UNSUPPORTED_GRAPH_TYPES = {
    "pdag": "a partially directed graph",
    "cpdag": "an equivalence class of DAGs",
    "mag": "a maximal ancestral graph",
    "pag": "a partial ancestral graph",
    "graph": "an undirected graph",
}
# `graph [bb="…"]`, as opposed to the attributes of a node called graph.
_DEFAULTS_STATEMENT = re.compile(
    rf"(graph|node|edge)\s*+\[\s*+(?!(?:{'|'.join(NODE_ATTRIBUTES)})\b)\w++\s*+="
)
# dagitty rejects the names graph and node, so they are written with a trailing space.
_RESERVED_NAME = re.compile("(?:graph|node) *")
_ORIENTATION_HINT = "Direct each edge with ->, or write <-> for a hidden common cause."


def parse_dagitty(text: str, location: str = "") -> Dag:
    """Parse dagitty text in the current or the legacy format. Errors start with `location`."""
    source = Source(text.removeprefix("\ufeff"), location, first_line=1)
    return parse_legacy(source) if is_legacy(source.text) else _Parser(source).parse_graph()


def format_dagitty(dag: Dag) -> str:
    """Return text that `parse_dagitty` reads back as `dag`."""
    lines = [_format_attribute(key, value) for key, value in dag.attributes.items()]
    for node in dag.nodes:
        attributes: dict[str, str | None] = {m: None for m in MARKS if node in getattr(dag, m)}
        if node in dag.pos:
            attributes["pos"] = ",".join(repr(float(value)) for value in dag.pos[node])
        if node in dag.labels:
            attributes["label"] = dag.labels[node]
        lines.append(
            _format_node(node)
            + _format_attribute_list({**attributes, **dag.node_attributes.get(node, {})})
        )
    for arrow, edges, beta in (
        ("->", dag.edges, dag.beta),
        ("<->", dag.bidirected, dag.beta_bidirected),
    ):
        for a, b in edges:
            attributes = {"beta": repr(float(beta[a, b]))} if (a, b) in beta else {}
            attributes |= dag.edge_attributes.get((a, arrow, b), {})
            lines.append(
                f"{_format_node(a)} {arrow} {_format_node(b)}{_format_attribute_list(attributes)}"
            )
    return "\n".join([f"dag {_format_name(dag.name)} {{" if dag.name else "dag {", *lines, "}\n"])


class _Parser:
    """Recursive descent with one token of lookahead: `kind` and `text` are the next token's."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.builder = DagBuilder()
        self.tokens: Iterator[re.Match[str]] = _TOKEN.finditer(source.text)
        self.kind, self.text, self.start = "", "", 0
        self.skipped_text = ""  # what was skipped before the next token
        self.advance_token()

    @property
    def span(self) -> Span:
        return Span(self.source, self.start, self.start + len(self.text))

    def advance_token(self) -> None:
        token = next(self.tokens)
        self.kind = kind = token.lastgroup or ""
        self.text, self.start = token[kind], token.start(kind)
        self.skipped_text = self.source.text[token.start() : self.start]

    def parse_graph(self) -> Dag:
        if self.kind == "end":
            raise TruedagError("there is no graph here", self.span, "For example: dag { x -> y }")
        if self.parse_header():
            self.parse_group(depth=0)
        else:
            self.parse_statements(depth=0)
        if self.kind != "end":
            raise self.build_syntax_error("the end of the graph")
        return self.builder.build_dag()

    def parse_header(self) -> bool:
        """Consume `dag name` if a brace follows it. dagitty also accepts statements without one."""
        word_count = 0
        for token in _TOKEN.finditer(self.source.text):
            if token.lastgroup not in ("word", "quoted") or word_count == 3:
                break
            word_count += 1
        if token["mark"] != "{" or not word_count:
            return False
        if self.text == "strict" and word_count > 1:
            self.advance_token()
        kind = self.text.casefold()
        if kind in _UNSUPPORTED_GRAPH_TYPES:
            message = (
                f"this is a {kind} ({_UNSUPPORTED_GRAPH_TYPES[kind]}), and only a dag is supported"
            )
            raise TruedagError(message, self.span, _ORIENTATION_HINT)
        if kind not in ("dag", "digraph"):
            raise TruedagError(
                f"unknown graph type {self.text}", self.span, suggest_closest_name(kind, ["dag"])
            )
        self.advance_token()
        if self.text != "{":
            self.builder.name = self.parse_name("a name")
        if self.text != "{":
            raise self.build_syntax_error("{")
        return True

    def parse_group(self, depth: int) -> list[str]:
        opening = self.span
        if depth > MAX_NESTING:
            raise TruedagError(f"groups are nested over the limit of {MAX_NESTING} deep", opening)
        self.advance_token()
        members = self.parse_statements(depth)
        if self.kind == "end":
            raise TruedagError("this { is never closed", opening, "Add a } at the end.")
        self.advance_token()
        return members

    def parse_statements(self, depth: int) -> list[str]:
        """Return every node in the statements, since an edge to a group connects to all of them."""
        members: list[str] = []
        was_single_node = was_chain = False
        while self.kind != "end" and self.text != "}":
            if statement := _DEFAULTS_STATEMENT.match(self.source.text, self.start):
                self.parse_graph_attributes(statement[1])
                continue
            comma = self.span if not depth and self.skipped_text.strip(" \t") == "," else None
            nodes = self.parse_operand(depth, may_assign=True)
            members += nodes or []
            if nodes is None:
                continue
            links: list[TypedEdge] = []
            is_chain = self.kind == "arrow"
            is_single_node = not is_chain and self.text != "["
            # `a, b -> y` reads as two edges, but would give one.
            if comma and (
                (was_single_node and not is_single_node) or (was_chain and is_single_node)
            ):
                hint = "Put them in braces: {a b} -> y. End a statement with ; or a new line."
                raise TruedagError("a comma does not group nodes", comma, hint)
            was_single_node, was_chain = is_single_node, is_chain
            while self.kind == "arrow":
                arrow, arrow_span = self.text, self.span
                self.advance_token()
                left, nodes = nodes, self.parse_operand(depth) or []
                members += nodes
                links += self.builder.add_edges(left, arrow, nodes, arrow_span)
            while self.text == "[":
                for attribute in self.parse_attributes():
                    if is_chain:
                        self.builder.set_edge_attribute(links, attribute)
                    else:
                        self.builder.set_node_attribute(nodes, attribute)
        return list(dict.fromkeys(members))

    def parse_graph_attributes(self, keyword: str) -> None:
        if keyword != "graph":
            message = f"{keyword} [...] is DOT, but the rest of this text is dagitty"
            raise TruedagError(message, self.span, f'Remove it, or write a node as "{keyword}".')
        self.advance_token()
        self.builder.attributes |= {key: value for key, value, _ in self.parse_attributes()}

    def parse_operand(self, depth: int, may_assign: bool = False) -> list[str] | None:
        """A node or a group. None for an attribute of the whole graph, such as `bb="0,0,1,1"`."""
        if self.text == "{":
            return self.parse_group(depth + 1)
        start, end = self.start, self.start + len(self.text)
        name = self.parse_name("a node")
        if may_assign and self.text == "=":
            self.builder.attributes[name] = self.parse_value()
            return None
        if _RESERVED_NAME.fullmatch(name):
            name = name.removesuffix(" ")
        if name not in self.builder:
            self.builder.add_node(name, Span(self.source, start, end))
        return [name]

    def parse_attributes(self) -> Iterator[Attribute]:
        self.advance_token()
        while self.text != "]":
            span = self.span
            key = self.parse_name("an attribute or ]")
            yield Attribute(key, self.parse_value() if self.text == "=" else None, span)
        self.advance_token()

    def parse_name(self, expected: str) -> str:
        if self.kind not in ("word", "quoted"):
            raise self.build_syntax_error(expected)
        if "\n" in self.text:
            raise TruedagError("this quote is not closed on its line", self.span, 'Add a ".')
        return self.consume_token()

    def parse_value(self) -> str:
        self.advance_token()
        if self.kind not in ("word", "quoted", "signed"):
            raise self.build_syntax_error("a value")
        if _DECIMAL_COMMA.match(self.source.text, self.start):
            hint = 'Write a decimal with a point, and a pair in quotes: pos="1,2".'
            raise TruedagError("a comma cuts this value in two", self.span, hint)
        return self.consume_token()

    def consume_token(self) -> str:
        text = _unquote_string(self.text) if self.kind == "quoted" else self.text
        self.advance_token()
        return text

    def build_syntax_error(self, expected: str) -> TruedagError:
        if self.kind == "partial":
            message = f"the edge {self.text} belongs to a pdag, mag or pag, not to a dag"
            return TruedagError(message, self.span, _ORIENTATION_HINT)
        if self.text == '"':
            return TruedagError("this quote is never closed", self.span, 'Add a ".')
        actual = "the end of the text" if self.kind == "end" else self.text[:40]
        hint = ""
        if self.text in ("(", "~"):
            hint = "If this is R code, keep only the graph's text: dag { x -> y }."
        elif self.kind in ("stray", "signed"):
            hint = 'The arrows are ->, <- and <->. Put a name with other signs in "quotes".'
        return TruedagError(f"expected {expected}, found {actual}", self.span, hint)


# As in dagitty, a backslash is itself unless a quote follows. There we double it, so that any
# text can be written.
def _unquote_string(token: str) -> str:
    def unescape_run(backslashes: re.Match[str]) -> str:
        return (
            backslashes[1][: len(backslashes[1]) // 2] + '"' if backslashes[2] else backslashes[0]
        )

    return re.sub(r'(\\++)("?)', unescape_run, token)[1:-1]


def _quote_string(text: str) -> str:
    def escape_run(backslashes: re.Match[str]) -> str:
        return (
            backslashes[0] * 2
            if text[backslashes.end() : backslashes.end() + 1] in ('"', "")
            else backslashes[0]
        )

    return '"' + re.sub(r"\\++", escape_run, text).replace('"', '\\"') + '"'


def _format_node(name: str) -> str:
    if name == "edge":
        return '"edge"'
    return _format_name(f"{name} " if _RESERVED_NAME.fullmatch(name) else name)


def _format_name(name: str) -> str:
    if "\n" in name or not name.strip():
        raise TruedagError(f"dagitty text cannot hold the name {name!r}", hint="Rename it.")
    return name if re.fullmatch(r"[0-9a-zA-Z_.]+", name) else _quote_string(name)


def _format_attribute(key: str, value: str | None) -> str:
    return _format_name(key) if value is None else f"{_format_name(key)}={_quote_string(value)}"


def _format_attribute_list(attributes: Attributes) -> str:
    text = ",".join(_format_attribute(key, value) for key, value in attributes.items())
    return f" [{text}]" if text else ""
