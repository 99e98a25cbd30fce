"""Application of a remedy to a candidate's keys, with formulas edited as text."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from truedag.estimation.formula.parser import parse_formula
from truedag.estimation.formula.references import (
    VariableReference,
    find_references,
    parse_lag_arguments,
)
from truedag.flags import Remedy
from truedag.language.parser import parse_expression
from truedag.language.syntax import (
    PRECEDENCE,
    Call,
    Expr,
    Infix,
    Number,
    format_expression,
    map_children,
)

type CandidateKeys = Mapping[str, Any]


def apply_remedy(keys: CandidateKeys, remedy: Remedy) -> dict[str, Any]:
    """Return the candidate `keys` after `remedy`. Whatever it does not mention is preserved."""
    edited = {key: value for key, value in keys.items() if key not in remedy.remove_keys}
    edited |= {
        key: list(value) if isinstance(value, tuple) else value
        for key, value in remedy.set_keys.items()
    }
    if "auxiliary" in remedy.set_keys and (previous := keys.get("auxiliary")):
        previous = [previous] if isinstance(previous, str) else previous
        edited["auxiliary"] = [*dict.fromkeys([*previous, *edited["auxiliary"]])]
    if (remedy.add_terms or remedy.drop_terms) and (text := edited.get(remedy.formula_key)):
        edited[remedy.formula_key] = (
            edit_formula(text, remedy.add_terms, remedy.drop_terms)
            if isinstance(text, str)
            else [edit_formula(item, remedy.add_terms, remedy.drop_terms) for item in text]
        )
    return edited


def normalize_keys(keys: CandidateKeys) -> CandidateKeys:
    """Return a form of `keys` that ignores the spacing and the order of the formula's terms."""
    response, _, terms = edit_formula(keys["formula"], ()).partition(" ~ ")
    expressions = {
        key: format_expression(parse_expression(keys[key]))
        for key in ("where", "weights")
        if key in keys
    }
    return {**keys, **expressions, "formula": (response, frozenset(terms.split(" + ")))}


def edit_formula(text: str, add_terms: Iterable[str], drop_terms: Iterable[str] = ()) -> str:
    """Remove every term that references a variable of `drop_terms`, then append `add_terms`.

    The term "1" restores the intercept. A term that the formula already has is not repeated.
    """
    tree = parse_expression(text)
    assert isinstance(tree, Infix)
    response, right = tree.operands
    right, *zero_part = (
        right.operands if _is_two_part(right) and isinstance(right, Infix) else [right]
    )
    dropped = {
        item.variable for term in drop_terms for item in find_references(parse_expression(term))
    }
    add_terms, items, removed = [*add_terms], [], []
    is_sum = isinstance(right, Infix) and right.operators[0] in "+-"
    signed = (
        zip(("+", *right.operators), right.operands, strict=True)
        if is_sum and isinstance(right, Infix)
        else [("+", right)]
    )
    for sign, item in signed:
        if isinstance(item, Number) and "1" in add_terms:
            continue
        if sign == "-":
            removed.append(f" - {_format_item(item)}")
        else:
            items += _filter_item(item, dropped)
    present = list_term_keys(f"`response` ~ {' + '.join(['1', *items])}")
    for term in add_terms:
        term_keys = list_term_keys(f"`response` ~ {term}")
        if term != "1" and term not in items and not (term_keys and term_keys <= present):
            # Fixed effects make a random intercept of the same group redundant.
            items = [
                *(item for item in items if item != f"(1 | {term[2:-1]})" or term[:2] != "C("),
                term,
            ]
    suffix = "".join([*removed, *(f" | {format_expression(part)}" for part in zero_part)])
    return (
        f"{format_expression(response)} ~ {' + '.join(_merge_interactions(items)) or '1'}{suffix}"
    )


def list_term_keys(text: str) -> set[frozenset[str]]:
    """Return each ordinary term of the formula `text` as the set of its parts."""
    terms = parse_formula(text).terms
    return {
        frozenset(format_expression(_normalize_lags(part)) for part in term.parts) for term in terms
    }


def _normalize_lags(expr: Expr) -> Expr:
    """Write ``lag(x)`` and ``lag(x, k=1)`` as ``lag(x, 1)``."""
    if isinstance(expr, Call) and expr.function == "lag":
        operand, steps = parse_lag_arguments(expr)
        expr = Call("lag", (operand, Number(steps)))
    return map_children(expr, _normalize_lags)


def _is_two_part(right: Expr) -> bool:
    """Tell ``count terms | zero terms`` from a lone random term, which is parenthesized."""
    if not (isinstance(right, Infix) and right.operators == ("|",) and right.span):
        return False
    return not right.span.source.text[right.span.end :].lstrip().startswith(")")


def _format_item(item: Expr) -> str:
    return format_expression(item, PRECEDENCE["+"])


def _filter_item(item: Expr, dropped: Collection[VariableReference]) -> list[str]:
    """Return the terms of one summand that reference no `dropped` variable."""

    def is_dropped(references: Iterable[VariableReference]) -> bool:
        return any(
            reference.role != "group"
            and (
                reference.variable in dropped
                or VariableReference(reference.name, reference.lag) in dropped
            )
            for reference in references
        )

    if not isinstance(item, Infix):
        return [] if is_dropped(find_references(item)) else [_format_item(item)]
    if item.operators[0] == "|" or not is_dropped(find_references(item)):
        return [_format_item(item)]
    terms = parse_formula(f"`response` ~ {_format_item(item)}").terms
    return [term.quoted_name for term in terms if not is_dropped(term.references)]


def _merge_interactions(items: list[str]) -> list[str]:
    """Write ``a + b + a:b`` as ``a * b``."""
    items, merged, main_effects = [*dict.fromkeys(items)], {}, set[str]()
    for item in items:
        expr = parse_expression(item)
        if isinstance(expr, Infix) and expr.operators == (":",):
            parts = [*map(format_expression, expr.operands)]
            if {*parts} <= {*items}:
                merged[item] = " * ".join(sorted(parts, key=items.index))
                main_effects.update(parts)
    return [
        *merged.values(),
        *(item for item in items if item not in merged and item not in main_effects),
    ]
