"""A precedence-climbing parser. It builds syntax trees and assigns them no meaning."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import NamedTuple

from truedag.errors import INVISIBLE_CHARACTERS, Source, Span, TruedagError
from truedag.language.syntax import (
    KEYWORDS,
    LOOKALIKES,
    NAME,
    PRECEDENCE,
    Call,
    Expr,
    Index,
    Infix,
    ListOf,
    Name,
    Number,
    Prefix,
    String,
)

MAX_LENGTH = 100_000
MAX_DEPTH = 64

_TOKEN = re.compile(
    r"""\s*(?:(?P<number>(?:[0-9]+(?:_[0-9]{3})*\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)"""
    rf"""|(?P<name>{NAME.pattern})|(?P<quoted>`[^`]+`)|(?P<string>"[^"]*"|'[^']*')"""
    r"""|(?P<symbol>\*\*|%%|[<>=!]=|[-+*/%^<>=~|:,()\[\]])|(?P<stray>\S))"""
)
_SPELLINGS = {"**": "^", "%%": "%"}
_REPLACEMENTS = {**LOOKALIKES, "&": "and", "!": "not", "{": "(", "}": ")", ";": ","}
_UNKNOWN_CHARACTER_HINTS = {
    **{sign: f"Write {right} instead." for sign, right in _REPLACEMENTS.items()},
    **dict.fromkeys(INVISIBLE_CHARACTERS, "Delete this invisible character."),
    ".": "Name each variable: a dot does not stand for all the others.",
    "#": "Put a comment after the closing quote.",
    "$": "Name the variable alone, with no data frame.",
}
_TOKEN_PAIR_HINTS = {
    **dict.fromkeys(["//", "%/"], "For integer division, write floor(a / b)."),
    "<>": "Write != instead.",
    "||": "Write or in an equation, and one | in a random effect.",
    "%": "Write a percentage as a fraction: 0.1 for 10%.",
}
_CLOSERS = {"(": ")", "[": "]"}


class _Token(NamedTuple):
    kind: str
    text: str
    start: int
    end: int


@lru_cache(maxsize=256)  # a sweep or a slider rebuilds the model from the same texts
def parse_expression(text: str, location: str = "") -> Expr:
    """Parse an equation or a formula.

    Parameters
    ----------
    text : str
    location : str, optional
        The prefix of any error about the text, including those raised after parsing.

    Raises
    ------
    TruedagError
        If `text` is not valid syntax, or exceeds `MAX_LENGTH` or `MAX_DEPTH`.
    """
    return _Parser(Source(text, location)).parse_source()


class _Parser:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.depth = 0
        if len(source.text) > MAX_LENGTH:
            raise TruedagError(
                f"this is over the limit of {MAX_LENGTH:,} characters",
                Span(source, 0, 1),
                "Split it into several nodes.",
            )
        end = len(source.text.rstrip())
        self.tokens = [*map(self._create_token, _TOKEN.finditer(source.text, 0, end))]
        self.tokens.append(_Token("end", "", end, end))
        self.token_index = 0

    def _create_token(self, match: re.Match[str]) -> _Token:
        kind = str(match.lastgroup)
        token = _Token(kind, match[kind], *match.span(kind))
        if kind == "stray":
            if token.text in "\"'`":
                raise self._create_error(
                    "this quote is never closed", token, "Add the closing quote."
                )
            hint = _UNKNOWN_CHARACTER_HINTS.get(
                token.text, "Put a name that has it in backquotes: `like this`."
            )
            raise self._create_error(f"{token.text} is not valid here", token, hint)
        if kind == "symbol" or (kind == "name" and token.text in KEYWORDS):
            return token._replace(kind=_SPELLINGS.get(token.text, token.text))
        return token

    @property
    def next_token(self) -> _Token:
        return self.tokens[self.token_index]

    def _consume_token(self) -> _Token:
        self.token_index += 1
        return self.tokens[self.token_index - 1]

    def _get_span_from(self, start: int) -> Span:
        return Span(self.source, start, self.tokens[self.token_index - 1].end)

    def _create_error(self, message: str, token: _Token, hint: str) -> TruedagError:
        return TruedagError(message, Span(self.source, token.start, token.end), hint)

    @contextmanager
    def _enter_level(self) -> Iterator[None]:
        depth = self.depth
        self._increase_depth()
        yield
        self.depth = depth

    def _increase_depth(self) -> None:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            message = f"this is nested beyond the limit of {MAX_DEPTH} levels"
            raise self._create_error(message, self.next_token, "Split it into several nodes.")

    def parse_source(self) -> Expr:
        expr = self._parse_expression(0)
        if self.next_token.kind != "end":
            raise self._create_unexpected_token_error()
        return expr

    def _create_unexpected_token_error(self) -> TruedagError:
        token = self.next_token
        if token.kind in (")", "]"):
            return self._create_error(
                f"this {token.text} closes nothing", token, "Check the brackets."
            )
        before, after = self.tokens[self.token_index - 1], self.tokens[self.token_index + 1]
        words = {other.text for other in self.tokens}
        hint = "Write * to multiply, or put a name with spaces in `backquotes`."
        if "if" in words:
            hint = "Write ifelse(condition, yes, no)."
        elif token.kind == "=":
            hint = "Write == to compare. An equation has no left-hand side; a formula has a ~."
        elif token.kind == "," and before.kind == after.kind == "number":
            hint = "Decimals take a point: 0.5."
        elif token.text == "in":
            hint = 'Compare with each value in turn: x == "a" or x == "b".'
        elif "~" in words:
            hint = "Join terms with +, and put a name with spaces in `backquotes`."
        return self._create_error(f"an operator is missing before {token.text}", token, hint)

    def _parse_expression(self, outer_precedence: int) -> Expr:
        start = self.next_token.start
        with self._enter_level():
            left = self._parse_operand()
            while (precedence := self._peek_precedence()) > outer_precedence:
                operands, operators = [left], []
                while self._peek_precedence() == precedence:
                    operators.append(self._consume_token().kind)
                    # Powers group to the right, and their exponent may carry a sign.
                    operands.append(self._parse_expression(precedence - (operators[-1] == "^")))
                left = Infix(tuple(operands), tuple(operators), span=self._get_span_from(start))
                if self._peek_precedence() > outer_precedence:
                    self._increase_depth()
        return left

    def _peek_precedence(self) -> int:
        return 0 if self.next_token.kind == "not" else PRECEDENCE.get(self.next_token.kind, 0)

    def _parse_operand(self) -> Expr:
        token = self.next_token
        if token.kind in ("-", "+", "not"):
            self._consume_token()
            operand = self._parse_expression(PRECEDENCE["not" if token.kind == "not" else "sign"])
            return Prefix(token.kind, operand, span=self._get_span_from(token.start))
        expr = self._parse_atom()
        while self.next_token.kind == "[":
            self._increase_depth()
            opener = self._consume_token()
            index = self._parse_expression(0)
            self._consume_closer(opener)
            expr = Index(expr, index, span=self._get_span_from(token.start))
        return expr

    def _parse_atom(self) -> Expr:
        token = self._consume_token()
        span = Span(self.source, token.start, token.end)
        match token.kind:
            case "number":
                if not math.isfinite(value := float(token.text)):
                    raise self._create_error(
                        "this number is too large", token, "Rescale the variable."
                    )
                return Number(value, span=span)
            case "string":
                return String(token.text[1:-1], span=span)
            case "quoted":
                return Name(token.text[1:-1], span=span)
            case "name" if self.next_token.kind == "(":
                arguments, keywords = self._parse_items(self._consume_token())
                return Call(token.text, arguments, keywords, span=self._get_span_from(token.start))
            case "name":
                return Name(token.text, span=span)
            case "[":
                return ListOf(self._parse_items(token)[0], span=self._get_span_from(token.start))
            case "(":
                expr = self._parse_expression(0)
                self._consume_closer(token)
                return expr
        where = "at the end" if token.kind == "end" else f"before {token.text}"
        hint = _TOKEN_PAIR_HINTS.get(self.tokens[self.token_index - 2].text + token.text, "Add it.")
        raise self._create_error(f"a name or a number is missing {where}", token, hint)

    def _parse_items(self, opener: _Token) -> tuple[tuple[Expr, ...], tuple[tuple[str, Expr], ...]]:
        items: list[Expr] = []
        keywords: list[tuple[str, Expr]] = []
        while self.next_token.kind not in (_CLOSERS[opener.kind], "end"):
            token = self.next_token
            if (
                opener.kind == "("
                and token.kind == "name"
                and self.tokens[self.token_index + 1].kind == "="
            ):
                self.token_index += 2
                keywords.append((token.text, self._parse_expression(0)))
            elif keywords:
                message = "an argument without a name follows a named one"
                raise self._create_error(message, token, "Name it too. To compare, write ==.")
            else:
                items.append(self._parse_expression(0))
            if self.next_token.kind != ",":
                break
            self._consume_token()
        self._consume_closer(opener)
        return tuple(items), tuple(keywords)

    def _consume_closer(self, opener: _Token) -> None:
        closer = _CLOSERS[opener.kind]
        if self.next_token.kind in ("end", ")", "]") and self.next_token.kind != closer:
            raise self._create_error(
                f"this {opener.text} is never closed", opener, f"Add a {closer}."
            )
        if self.next_token.kind != closer:
            raise self._create_unexpected_token_error()
        self._consume_token()
