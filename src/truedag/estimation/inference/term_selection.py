"""The coefficients and fitted parameters that a study requests by name."""

from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

import numpy as np

from truedag.estimation.design.matrix import get_factor_levels
from truedag.estimation.estimates import Estimate, Failure, add_failure
from truedag.estimation.formula.terms import Term
from truedag.language.values import Array

if TYPE_CHECKING:
    from truedag.estimation.regression_fit import RegressionFit


def match_terms(requested: Collection[str], names: Iterable[str]) -> dict[str, str]:
    """Map each spelling in `requested` to the one of `names` that it denotes; "*" selects all."""
    exact = {name: name for name in names}
    matches = dict(exact) if "*" in requested else {}
    normalized = None
    for spelling in requested:
        if spelling in exact:
            matches[spelling] = spelling
        elif spelling != "*":
            normalized = normalized or {
                _normalize_term_name(name): name for name in reversed(exact)
            }
            if name := normalized.get(_normalize_term_name(spelling)):
                matches[spelling] = name
    return matches


def _normalize_term_name(name: str) -> tuple[str, ...]:
    text = "".join(name.split()).replace("`", "").replace("**", "^").replace("'", '"')
    return tuple(sorted(("Intercept" if text == "(Intercept)" else text).split(":")))


def estimate_terms(
    fit: RegressionFit, requested: Collection[str]
) -> tuple[dict[str, Estimate], Array]:
    """Return the `requested` estimates, NaN where undefined, and the failure codes they imply."""
    design, solution = fit.design, fit.solution
    indices = {name: j for j, name in enumerate(design.names[: design.parametric_count])}
    # A variable may be called sigma, and then keeps that name for its coefficient.
    fitted_parameters = {} if indices.keys() >= set(requested) else fit.parameters
    parameters = {f"({k})" if k in indices else k: v for k, v in fitted_parameters.items()}
    explicit_names = [name for name in requested if name != "*"]
    matches = match_terms(explicit_names, [*indices, *parameters, *design.empty_level_names])
    selected = {name: name for name in (*indices, *parameters) if "*" in requested} | matches
    is_undefined = solution.aliased | fit.diverging
    values = np.where(is_undefined, np.nan, solution.beta)
    errors = (
        np.where(is_undefined, np.nan, fit.se) if indices.keys() & selected.values() else values
    )
    missing = np.full(len(values), np.nan)
    terms = {}
    for spelling, name in selected.items():
        if (j := indices.get(name)) is None:
            terms[spelling] = parameters.get(name, Estimate(missing, missing))
        else:
            df = fit.compute_df(np.eye(1, len(design.names), j))
            terms[spelling] = Estimate(values[:, j], errors[:, j], df)

    columns = [indices[name] for name in selected.values() if name in indices]
    collinear = np.full(
        len(values), any(name in design.empty_level_names for name in matches.values())
    )
    if solution.null_directions is not None:
        is_undetermined = solution.null_directions.any(1)
        is_exempt = _find_empty_levels(fit)
        is_exempt[:, [indices[name] for name in matches.values() if name in indices]] = False
        collinear |= (is_undetermined & ~is_exempt)[:, columns].any(1)
    failure = add_failure(solution.failure, collinear, Failure.COLLINEAR)
    if solution.separation_directions is not None:
        unexplained = np.isin(failure, (Failure.NONE, Failure.NO_CONVERGENCE))
        failure[fit.diverging[:, columns].any(1) & unexplained] = Failure.SEPARATION
    return terms, failure


def _find_empty_levels(fit: RegressionFit) -> Array:
    """The dummies that R would not have made at all, since their level has no rows."""
    design, empty = fit.design, np.zeros_like(fit.aliased)
    for term, columns in design.term_indices.items():
        if (
            isinstance(term, Term)
            and len(term.parts) == 1
            and get_factor_levels(design.frame, *term.parts)
        ):
            for j in columns:
                empty[:, j] = ~design.columns[j].any(1)
    return empty
