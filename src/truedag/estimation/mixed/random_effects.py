"""The grouping factors and columns of a formula's random terms."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from truedag.errors import TruedagError, format_list
from truedag.estimation.design.groups import Groups, get_groups
from truedag.estimation.design.matrix import build_term_columns
from truedag.estimation.design.model_frame import ModelFrame
from truedag.estimation.formula.parser import Formula
from truedag.estimation.formula.terms import RandomTerm
from truedag.estimation.mixed.random_design import RandomFactor
from truedag.language.grouping import Grouping
from truedag.language.values import Numeric

MAX_RANDOM_COEFFICIENTS = 6


@dataclass(frozen=True)
class BoundRandomTerm:
    """A random term, with its groups and its columns by name on the rows of a frame."""

    term: RandomTerm
    groups: Groups
    columns: Mapping[str, Numeric]

    @property
    def factor(self) -> RandomFactor:
        """The groups and columns, as the fitters take them."""
        return RandomFactor(self.groups, [*self.columns.values()])


def bind_random_terms(formula: Formula, frame: ModelFrame) -> list[BoundRandomTerm]:
    """Evaluate the random terms of `formula`, ordered from the most groups to the least."""
    terms = []
    for term in formula.random:
        groups, *others = (get_groups(frame.batch, column.name) for column in term.columns)
        for other in others:
            groups = Groups.from_column(groups.codes * other.count + other.codes)
        terms.append(BoundRandomTerm(term, groups, build_random_columns(formula, frame, term)))
    if len(terms) > 1:
        fitted = None if frame.mask is None else frame.ones
        terms.sort(key=lambda bound: -bound.groups.count_nonempty(fitted).mean())
    return terms


def build_random_columns(
    formula: Formula, frame: ModelFrame, term: RandomTerm
) -> dict[str, Numeric]:
    """Return the columns whose coefficients vary between the groups of `term`, by name."""
    inner = Formula(formula.text, formula.response, term.intercept, term.slopes)
    columns: dict[str, Numeric] = {}
    for slope in term.slopes:
        for name, column in build_term_columns(inner, frame, slope).items():
            columns[name] = np.asarray(column, float)
    if term.intercept:
        columns = {"(Intercept)" if "Intercept" in columns else "Intercept": 1.0, **columns}
    if not 0 < len(columns) <= (limit := MAX_RANDOM_COEFFICIENTS):
        message = f"from 1 to {limit} coefficients can vary by group, not {len(columns)}"
        raise TruedagError(message, term.group.span, "Keep the slopes that matter most.")
    return columns


def find_parent_groups(frame: ModelFrame, terms: Sequence[BoundRandomTerm]) -> list[Groups] | None:
    """Map the groups of each term to those of the next; None unless all are nested intercepts."""
    if len(terms) > 1 and any(bound.term.slopes for bound in terms):
        return None
    parents = []
    for inner, outer in pairwise(bound.groups for bound in terms):
        codes, is_nested = inner.find_parents(outer, None)
        if not is_nested.all():  # retry without the excluded rows, whose labels may be missing
            codes, is_nested = inner.find_parents(outer, frame.mask)
        if not is_nested.all():
            return None
        is_shared = len(codes) == 1 and len(np.unique(codes)) == outer.count
        parents.append(
            Groups.from_grouping(Grouping(codes[0])) if is_shared else Groups(codes, outer.count)
        )
    return parents


def check_dense_effects(terms: Sequence[BoundRandomTerm], limit: int) -> None:
    """Raise `TruedagError` if `terms` have more than `limit` random effects together."""
    count = sum(bound.groups.count * len(bound.columns) for bound in terms)
    if count > limit:
        names = format_list(dict.fromkeys(bound.term.name for bound in terms))
        raise TruedagError(
            f"the {count:,} random effects of {names} are above the limit of {limit:,} "
            "for a model with several random terms",
            terms[0].term.group.span,
            "Keep one random term, or merge levels.",
        )
