"""Parsing of the options whose values are terms or formulas."""

from truedag.errors import TruedagError
from truedag.estimation.formula.parser import parse_formula
from truedag.estimation.formula.terms import Term
from truedag.language.syntax import Name


def locate_option(location: str, key: str) -> str:
    """Return the location of the option `key` of the candidate at `location`."""
    return f"{location}, {key}" if location else key


def to_list(value: str | list[str]) -> list[str]:
    """Return an option that accepts one string or several as a list."""
    return [value] if isinstance(value, str) else value


def parse_terms(texts: str | list[str], key: str, location: str) -> tuple[Term, ...]:
    """Parse the option `key`, whose `texts` are variable names or terms such as ``"z:w"``."""
    terms = []
    for text in to_list(texts):
        if set(text).isdisjoint("(:*+`"):
            terms.append(Term((Name(text),)))
            continue
        formula = parse_formula(f"{key} ~ {text}", locate_option(location, key))
        if formula.smooths or formula.random or formula.offsets or not formula.terms:
            message = f"{text} cannot be one of the {key}"
            raise TruedagError(message, formula.response.span, "Use a variable or a plain term.")
        terms += formula.terms
    return tuple(dict.fromkeys(terms))
