"""Selection of a factor to absorb: to fit by demeaning within its levels, without dummies.

The estimates are unchanged (Frisch-Waugh-Lovell), and the cost does not grow with the levels.
"""

from collections.abc import Collection

import numpy as np

from truedag.estimation.batch import Batch
from truedag.estimation.design.factors import MAX_LEVELS
from truedag.estimation.formula.parser import Formula
from truedag.estimation.formula.terms import Term
from truedag.language.syntax import Call, Name
from truedag.language.values import Factor

_MIN_LEVELS = 12


def select_absorbed_term(
    formula: Formula,
    batch: Batch,
    exposure_terms: Collection[Term],
    requested_terms: Collection[str],
) -> Term | None:
    """Return the factor with the most levels whose coefficients are not needed, or None.

    Parameters
    ----------
    formula : Formula
    batch : Batch
    exposure_terms : collection of Term
        The terms that the contrast changes.
    requested_terms : collection of str
        The names of the coefficients to report.
    """
    if formula.random or not formula.intercept or len(formula.terms) + len(formula.smooths) < 2:
        return None
    if any(name == "*" or "Intercept" in name for name in requested_terms):
        return None
    selected, max_level_count = None, _MIN_LEVELS - 1
    for term in formula.terms:
        if (level_count := _count_levels(term, batch)) <= max_level_count or term in exposure_terms:
            continue
        if not any(term.references[0].name in name and "[" in name for name in requested_terms):
            selected, max_level_count = term, level_count
    return selected


def _count_levels(term: Term, batch: Batch) -> int:
    """Count the levels of a variable or C(variable) in the first replicate; 0 for other terms."""
    match term.parts:
        case (Name(name),):
            is_factor_call = False
        case (Call("C", (Name(name),)),):
            is_factor_call = True
        case _:
            return 0
    column = batch.columns.get(name)
    if isinstance(column, Factor):
        return len(column.levels)
    count = len(np.unique(column[0])) if is_factor_call and column is not None else 0
    return count if count <= MAX_LEVELS else 0  # the design refuses a continuous variable
