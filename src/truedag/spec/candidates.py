"""Candidates: parsed once from their tables, then bound to variable types as estimators."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from truedag.errors import ErrorCollector, TruedagError, find_closest_name, suggest_closest_name
from truedag.estimation.formula.parser import Formula, parse_formula
from truedag.estimation.formula.references import VariableReference
from truedag.estimation.glm.families import FAMILIES
from truedag.estimation.regression import Regression
from truedag.estimators import ESTIMATOR_NAMES, build_estimator, get_estimator_class
from truedag.estimators.base import Estimator, EstimatorOptions
from truedag.formatting import format_candidate
from truedag.language.parser import parse_expression
from truedag.language.syntax import Expr, Name, format_expression, quote_name, substitute_names
from truedag.spec.equations import find_draws, find_equation_references
from truedag.spec.schema import CandidateTable
from truedag.spec.source_map import SourceMap
from truedag.spec.validation import validate_table
from truedag.spec.variable_types import REAL, VariableType
lazy from truedag.estimators.user_function import FunctionEstimator

_CONSTANT_FORMULA = replace(parse_formula("y ~ 1"), response=Name("`response"))


@dataclass(frozen=True, eq=False)
class Candidate:
    """One candidate analysis, independent of variable types. See `parse_candidate`."""

    name: str
    table: CandidateTable
    params: Mapping[str, Expr]
    source_map: SourceMap
    proposed: bool = False
    constants: Mapping[str, Expr] = field(default_factory=dict)
    rewrite_formula: Callable[[Formula], Formula] | None = None

    @property
    def function(self) -> Callable[..., Any] | None:
        """The user's Python function, if the candidate is one."""
        return self.table.formula if callable(self.table.formula) else None

    @property
    def python_object(self) -> Any:
        """The function, or else an option that TOML cannot hold, such as a learner."""
        options = (self.table.model_extra or {}).values()
        values = (
            v for item in options for v in (item.values() if isinstance(item, dict) else [item])
        )
        objects = (value for value in values if not isinstance(value, str | int | float | list))
        return self.function or next(objects, None)

    @property
    def text(self) -> str:
        """The formula, or the function's name."""
        formula = self.table.formula
        return formula if isinstance(formula, str) else format_function_name(formula)

    @property
    def call_text(self) -> str:
        """The formula followed by the explicitly set keys, such as `y ~ x (se = "hc3")`."""
        keys = self.table.model_dump(exclude_unset=True, exclude={"formula"})
        return format_candidate(self.text, keys)

    @property
    def key_path(self) -> tuple[str, ...]:
        """The candidate's key path in the spec; empty for an unnamed candidate."""
        return ("candidates", self.name) if self.name else ()

    @cached_property
    def formula(self) -> Formula | None:
        """The parsed formula; None for a Python function."""
        return None if self.function else self._parse_formula(self.text)

    @cached_property
    def row_expressions(self) -> dict[str, Any]:
        """The parsed `where` and `weights`, if set, with params substituted."""
        values = {**self.constants, **self.params}
        return {
            key: substitute_names(parse_expression(text, self.format_location(key)), values)
            for key in ("where", "weights")
            if (text := getattr(self.table, key)) is not None
        }

    @cached_property
    def options(self) -> EstimatorOptions:
        """The estimator's own keys, validated."""
        method, path, errors = self.table.method, self.key_path, ErrorCollector()
        if method not in ESTIMATOR_NAMES:
            message = f"there is no method {method}"
            raise self.source_map.build_error(
                (*path, "method"),
                message,
                hint=suggest_closest_name(method, ESTIMATOR_NAMES),
                at=method,
            )
        options_type, keys = get_estimator_class(method).options_type, self.table.model_extra or {}
        common_keys = CandidateTable.model_fields
        options = validate_table(options_type, keys, self.source_map, errors, path, common_keys)
        errors.raise_errors()
        assert options is not None
        return options

    @cached_property
    def references(self) -> tuple[VariableReference, ...]:
        """The variables named in the formula and the other keys; empty for a Python function."""
        if self.function:
            return ()
        options, estimator_class = self.options, get_estimator_class(self.table.method)
        assert self.formula
        # The family is not known yet, so the row keys are checked with a formula that any can fit.
        row_keys = self._build_regression(_CONSTANT_FORMULA, "gaussian", None)
        references = (
            *self.formula.response_references,
            *self.formula.references,
            *(
                item
                for item in row_keys.references
                if item not in _CONSTANT_FORMULA.response_references
            ),
            *estimator_class.find_option_references(options, self.format_location()),
        )
        return tuple(dict.fromkeys(references))

    def replace_keys(self, **keys: Any) -> Candidate:
        """Return the candidate with other table keys; None removes a key."""
        merged = self.table.model_dump(exclude_unset=True) | keys
        table = CandidateTable.model_validate({k: v for k, v in merged.items() if v is not None})
        return replace(self, table=table)

    def format_location(self, *keys: str) -> str:
        """Format the location of the candidate, or of one of its keys, for an error message."""
        return self.source_map.format_location(*self.key_path, *keys) if self.name else ""

    def _parse_formula(self, text: str) -> Formula:
        formula = parse_formula(text, self.format_location("formula"), self.constants)
        return self.rewrite_formula(formula) if self.rewrite_formula else formula

    def _build_regression(self, formula: Any, family: str, link: str | None) -> Regression:
        try:
            return Regression(
                formula,
                family,
                link,
                self.table.se,
                quadrature=self.table.quadrature,
                ties=self.table.ties,
                **self.row_expressions,
            )
        except TruedagError as error:
            raise self._locate_error(error) from None

    def _locate_error(self, error: TruedagError, at: str = "") -> TruedagError:
        if error.span or not self.name:
            return error
        return self.source_map.build_error(self.key_path, error.message, error.hint, at)


def parse_candidate(
    name: str,
    table: CandidateTable,
    params: Mapping[str, Expr] | None = None,
    source_map: SourceMap | None = None,
    proposed: bool = False,
    constants: Mapping[str, Expr] | None = None,
    rewrite_formula: Callable[[Formula], Formula] | None = None,
) -> Candidate:
    """Parse a candidate's formula and keys, without knowing the variables or their types.

    Parameters
    ----------
    name : str
        The candidate's name. If empty, errors have no location.
    table : CandidateTable
        The formula and the other keys.
    params : mapping, optional
        The spec's params, which `where` and `weights` may reference.
    source_map : SourceMap, optional
        Source locations for error messages.
    proposed : bool
        Whether the candidate was generated instead of listed by the user.
    constants : mapping, optional
        Names such as ``pi`` that are not variables.
    rewrite_formula : callable, optional
        Applied to the parsed formula, also after `Candidate.replace_keys`.
    """
    source_map = source_map or SourceMap()
    candidate = Candidate(
        name, table, params or {}, source_map, proposed, constants or {}, rewrite_formula
    )
    if candidate.function and (table.model_fields_set != {"formula"} or table.model_extra):
        raise candidate._locate_error(TruedagError("a Python function takes no other keys"))
    _ = candidate.references  # parses every key, and caches the results
    return candidate


def bind_candidate(
    candidate: Candidate, variable_types: Mapping[str, VariableType], observed: Collection[str] = ()
) -> Estimator:
    """Build a candidate's estimator, and check that every variable it references exists.

    Parameters
    ----------
    candidate : Candidate
        The parsed candidate.
    variable_types : mapping
        The type of every variable. The response's type determines the default family.
    observed : collection of str
        The columns of a data set: those that a Python function receives, and that may supply the
        trials of a binomial response.
    """
    if candidate.function:
        return FunctionEstimator(candidate.function, tuple(observed))
    table, location = candidate.table, candidate.format_location()
    formula, family = _resolve_response(candidate, variable_types, observed)
    regression = candidate._build_regression(formula, family, table.link)
    for key, applies, subject in (
        ("quadrature", formula.random, "a random effect"),
        ("ties", formula.survival, "an event time"),
    ):
        if key in table.model_fields_set and not applies:
            unused = TruedagError(f"{key} is for a model with {subject}", hint=f"Remove {key}.")
            raise candidate._locate_error(unused, at=key)
    names = (item.name for item in candidate.references if item.name in variable_types)
    families = {name: variable_types[name].default_family for name in names}
    try:
        estimator = build_estimator(table.method, regression, candidate.options, location, families)
    except TruedagError as error:
        raise candidate._locate_error(error) from None
    errors = ErrorCollector()
    for name, reference in {item.name: item for item in estimator.references}.items():
        if name in variable_types:
            continue
        hint = suggest_closest_name(name, variable_types)
        if name in candidate.params:
            hint = "A formula cannot use a param; make a node that does."
        elif name == "pi":
            hint = "The number pi is not allowed here; make a node that uses it."
        elif reference.role == "group" and not find_closest_name(name, variable_types):
            hint = "Declare it in [groups], or make it a node of the graph."
        unknown = TruedagError(f"{name} is not a variable", reference.span, hint)
        errors.add_error(candidate._locate_error(unknown, at=name))
    errors.raise_errors()
    return estimator


def _resolve_response(
    candidate: Candidate, variable_types: Mapping[str, VariableType], observed: Collection[str]
) -> tuple[Formula, str]:
    """Choose the family, and rewrite a binomial count with observed trials as ``cbind()``."""
    formula, family = candidate.formula, candidate.table.family
    assert formula
    if not isinstance(formula.response, Name):
        return formula, family or ("binomial" if formula.binomial_counts else "gaussian")
    name, terms = formula.response.name, candidate.text.partition("~")[2]
    response_type = variable_types.get(name, REAL)
    if response_type.is_event_time:
        if family in FAMILIES and not FAMILIES[family].is_survival:
            return formula, family
        columns = [
            item for item in (f"{name}_entry", name, f"{name}_event") if item in variable_types
        ]
        response = f"Surv({', '.join(map(quote_name, columns))})"
        return candidate._parse_formula(f"{response} ~{terms}"), family or "cox"
    trials = None if response_type.is_binary else response_type.trials
    if (
        trials is None
        or family not in (None, "binomial")
        or any(find_draws(trials))
        or any(item.name not in observed for item in find_equation_references(trials))
    ):
        return formula, family or response_type.default_family
    successes = quote_name(name)
    response = f"cbind({successes}, ({format_expression(trials)}) - {successes})"
    return candidate._parse_formula(f"{response} ~{terms}"), "binomial"


def format_function_name(function: Callable[..., Any]) -> str:
    """Format a Python function's name as it appears in results: ``<function name>``."""
    return f"<function {getattr(function, '__name__', type(function).__name__)}>"
