"""Design matrices, held as a list of columns so that a plain variable is never copied."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np

from truedag.errors import TruedagError
from truedag.estimation.design.bases import build_polynomial_basis, build_spline_basis
from truedag.estimation.design.factors import FactorLevels
from truedag.estimation.design.groups import Groups, get_groups
from truedag.estimation.design.model_frame import ModelFrame
from truedag.estimation.formula.parser import Formula
from truedag.estimation.formula.references import TERM_FUNCTIONS
from truedag.estimation.formula.terms import Smooth, Term, format_label
from truedag.language.functions import bind_arguments
from truedag.language.syntax import Call, Expr, Name
from truedag.language.values import Array, Factor, Value

MAX_COLUMNS = 5_000


@dataclass(eq=False)
class Design:
    """A formula's columns on a frame's rows: the intercept, the terms, and then the smooths.

    Attributes
    ----------
    formula : Formula
    frame : ModelFrame
    names : list of str
    columns : list of (replicates or 1, rows) array
        0 in rows that are not fitted. Dummies are boolean, and penalized columns come last.
    cache_keys : list of str or None
        Each column's identity across candidates; see `compute_cross_products`.
    term_indices : dict of Term or Smooth to list of int
    penalty_blocks : dict of Smooth to slice
        The penalized columns of each smooth.
    offset : array or None
    empty_level_names : list of str
        The coefficient names of levels without any rows.
    absorbed_groups : Groups or None
        The levels of a factor without columns, whose intercepts are profiled out.
    is_intercept_dropped : bool
        Whether other parameters, such as thresholds, replace the formula's intercept.
    """

    formula: Formula
    frame: ModelFrame
    names: list[str] = field(default_factory=list)
    columns: list[Array] = field(default_factory=list)
    cache_keys: list[str | None] = field(default_factory=list)
    term_indices: dict[Term | Smooth, list[int]] = field(default_factory=dict)
    penalty_blocks: dict[Smooth, slice] = field(default_factory=dict)
    offset: Array | None = None
    empty_level_names: list[str] = field(default_factory=list)
    absorbed_groups: Groups | None = None
    is_intercept_dropped: bool = False

    @property
    def has_intercept(self) -> bool:
        """Whether the first column is the intercept."""
        return (
            self.formula.intercept
            and self.absorbed_groups is None
            and not self.is_intercept_dropped
        )

    @property
    def indices_by_name(self) -> dict[str, list[int]]:
        """The column indices of each term and smooth by name, excluding the intercept."""
        return {term.name: columns for term, columns in self.term_indices.items()}

    @property
    def unpenalized_count(self) -> int:
        """The number of leading columns that are not penalized."""
        return min(
            (block.start for block in self.penalty_blocks.values()), default=len(self.columns)
        )

    @property
    def parametric_count(self) -> int:
        """The number of leading columns that belong to no smooth."""
        return self.unpenalized_count - sum(not smooth.cyclic for smooth in self.penalty_blocks)

    @cached_property
    def matrix(self) -> Array:
        """The columns as one array of (replicates or 1, columns, rows)."""
        return stack_columns(self.columns) if self.columns else self.frame.ones[:, None][:, :0]

    def combine_columns(self, coefficients: Array) -> Array:
        """Return the columns' linear combination with (replicates, columns) `coefficients`."""
        shared = [j for j, column in enumerate(self.columns) if len(column) == 1]
        if "matrix" in vars(self) or not shared or len(coefficients) == 1:
            return (coefficients[:, None] @ self.matrix)[:, 0]
        # Columns that all replicates share, such as dummies of time, are not copied for each.
        total = coefficients[:, shared] @ np.concatenate(
            [self.columns[j] for j in shared], dtype=np.float64
        )
        for j, column in enumerate(self.columns):
            if len(column) > 1:
                total += column * coefficients[:, j, None]
        return total

    def compute_linear_predictor(self, coefficients: Array) -> Array:
        """Return the linear predictor and offset for (replicates, columns) `coefficients`."""
        eta = self.combine_columns(coefficients)
        return eta if self.offset is None else eta + self.offset

    def drop_intercept(self) -> Design:
        """Return the design without its intercept, with factors coded as before."""
        return replace(
            self,
            names=self.names[1:],
            columns=self.columns[1:],
            cache_keys=self.cache_keys[1:],
            term_indices={term: [j - 1 for j in old] for term, old in self.term_indices.items()},
            is_intercept_dropped=True,
        )

    def _add_column(self, name: str, column: Array, key: str | None = None) -> int:
        self.names.append(name)
        self.columns.append(column)
        self.cache_keys.append(key)
        return len(self.columns) - 1


def stack_columns(columns: Sequence[Array]) -> Array:
    """Copy (replicates or 1, rows) `columns` into one array of (replicates, columns, rows)."""
    matrix = np.empty((max(map(len, columns)), len(columns), columns[0].shape[1]))
    for index, column in enumerate(columns):
        matrix[:, index] = column
    return matrix


def build_design(formula: Formula, frame: ModelFrame, absorbed: Term | None = None) -> Design:
    """Evaluate the right-hand side of `formula`.

    Parameters
    ----------
    formula : Formula
    frame : ModelFrame
        On a frame from `with_batch` or `with_counterfactual`, the columns match the original's.
    absorbed : Term, optional
        A factor that gets no columns.

    Returns
    -------
    Design
    """
    design = Design(formula, frame)
    if absorbed:
        design.absorbed_groups = get_groups(frame.batch, absorbed.references[0].name)
    if design.has_intercept:
        is_name_taken = Term((Name("Intercept"),)) in formula.terms
        design._add_column("(Intercept)" if is_name_taken else "Intercept", frame.ones, "")
    for term in formula.terms:
        if term is absorbed:
            continue
        part = term.parts[0]
        if len(term.parts) == 1 and isinstance(part, Name) and not _is_factor(frame, part):
            key = part.name if frame.is_original else None
            design.term_indices[term] = [
                design._add_column(part.name, frame.evaluate_column(part), key)
            ]
            continue
        columns = build_term_columns(formula, frame, term)
        design.term_indices[term] = [
            design._add_column(
                name, column, f"{term.quoted_name}\0{name}" if frame.is_original else None
            )
            for name, column in columns.items()
        ]
        _check_column_count(len(design.columns), term)
        if len(term.parts) == 1 and (levels := get_factor_levels(frame, part)):
            design.empty_level_names += [f"{term.name}[T.{level}]" for level in levels.empty_labels]
    bases = {smooth: build_spline_basis(frame, smooth) for smooth in formula.smooths}
    for smooth, basis in bases.items():
        linear_indices = (
            [] if smooth.cyclic else [design._add_column(f"{smooth.name}[line]", basis.pop(0))]
        )
        design.term_indices[smooth] = linear_indices
    for smooth, basis in bases.items():
        start = len(design.columns)
        for number, column in enumerate(basis, 1):
            design.term_indices[smooth].append(
                design._add_column(f"{smooth.name}[{number}]", column)
            )
        design.penalty_blocks[smooth] = slice(start, len(design.columns))
    design.offset = compute_offset(formula, frame)
    return design


def compute_offset(formula: Formula, frame: ModelFrame) -> Array | None:
    """Return the sum of the formula's offsets, or None if it has none."""
    parts = [frame.evaluate_column(_get_first_argument(call)) for call in formula.offsets]
    return sum(parts[1:], parts[0]) if parts else None


def build_term_columns(formula: Formula, frame: ModelFrame, term: Term) -> Mapping[str, Array]:
    """Return one term's columns by name. The first part's levels vary fastest, as in R."""
    parts = [_build_part_columns(formula, frame, term, part) for part in term.parts]
    _check_column_count(math.prod(map(len, parts)), term)
    columns = {}
    for combination in product(*reversed(parts)):
        (name, column), *others = reversed(combination)
        for other_name, other in others:
            name, column = f"{name}:{other_name}", column * other
        columns[name] = column
    return columns


def get_factor_levels(frame: ModelFrame, part: Expr) -> FactorLevels | None:
    """Return the levels of `part` if the fitted design coded it as a factor, else None."""
    return frame.fitted_state.get((("levels", part), 0))


def build_factor_groups(frame: ModelFrame, term: Term) -> Groups | None:
    """Return the groups defined by the levels of `term`, if all its parts are factors."""
    codes: Any = 0
    for part in term.parts:
        if not (levels := get_factor_levels(frame, part)):
            return None
        column = frame.to_categorical(_evaluate_part(frame, part))
        codes = codes * len(levels.labels) + levels.encode_column(frame, column)
    return Groups.from_column(codes * 1.0)


def find_unseen_levels(
    frame: ModelFrame, terms: Iterable[Term]
) -> Iterator[tuple[Expr, FactorLevels, Array]]:
    """Yield each factor in `terms`, its levels, and the rows at a level that had no fitted rows."""
    for part in dict.fromkeys(part for term in terms for part in term.parts):
        if levels := get_factor_levels(frame, part):
            column = frame.to_categorical(_evaluate_part(frame, part))
            yield part, levels, levels.find_unseen_rows(frame, levels.encode_column(frame, column))


def _build_part_columns(
    formula: Formula, frame: ModelFrame, term: Term, part: Expr
) -> list[tuple[str, Array]]:
    name = format_label(part)
    if isinstance(part, Call) and part.function == "poly":
        return [
            (f"{name}[{i}]", column)
            for i, column in enumerate(build_polynomial_basis(frame, part), 1)
        ]
    value = _evaluate_part(frame, part)
    if not (_is_factor_call(part) or isinstance(value, Factor) or get_factor_levels(frame, part)):
        return [(name, frame.mask_values(value, part))]
    column = frame.to_categorical(value)
    levels = frame.memoize_state(
        ("levels", part), lambda: FactorLevels.from_column(frame, column, part)
    )
    has_reference = _has_margin(formula, frame, term, part)
    dummies = levels.build_dummies(levels.encode_column(frame, column), has_reference)
    return [(name + suffix, dummy) for suffix, dummy in dummies]


def _has_margin(formula: Formula, frame: ModelFrame, term: Term, part: Expr) -> bool:
    """Whether the model holds the term without this factor, which then needs no first level."""
    if margin := set(term.parts) - {part}:
        return any(set(other.parts) == margin for other in formula.terms)
    # Without an intercept, the first factor replaces it.
    earlier = formula.terms[: formula.terms.index(term)]
    return formula.intercept or any(get_factor_levels(frame, other.parts[0]) for other in earlier)


def _is_factor(frame: ModelFrame, name: Name) -> bool:
    if frame.is_original:
        return isinstance(frame.batch.columns.get(name.name), Factor)
    return get_factor_levels(frame, name) is not None


def _evaluate_part(frame: ModelFrame, part: Expr) -> Value:
    return frame(_get_first_argument(part) if _is_factor_call(part) else part)


def _is_factor_call(part: Expr) -> bool:
    return isinstance(part, Call) and part.function == "C"


def _get_first_argument(call: Expr) -> Expr:
    assert isinstance(call, Call)
    return bind_arguments(call, TERM_FUNCTIONS[call.function])[0]


def _check_column_count(count: int, term: Term) -> None:
    if count > MAX_COLUMNS:
        raise TruedagError(
            f"with {term.name}, the model is over the limit of {MAX_COLUMNS:,} coefficients",
            term.parts[0].span,
            "Use fewer levels or fewer interactions.",
        )
