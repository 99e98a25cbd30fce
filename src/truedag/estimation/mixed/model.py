"""From a formula with random terms to a fitted mixed model."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np

from truedag.errors import TruedagError, format_list
from truedag.estimation.design.matrix import stack_columns
from truedag.estimation.design.model_data import ModelData
from truedag.estimation.estimates import Estimate, Failure
from truedag.estimation.formula.parser import Formula
from truedag.estimation.glm.families import FAMILIES, Family
from truedag.estimation.glm.links import Link
from truedag.estimation.linalg.cross_products import compute_cross_products
from truedag.estimation.linalg.elimination import view_diagonal
from truedag.estimation.linalg.orthogonalization import orthogonalize_columns
from truedag.estimation.maximization import choose_tolerance
from truedag.estimation.mixed.fits import GeneralizedMixedModelFit, LinearMixedModelFit
from truedag.estimation.mixed.fits import MixedModelFit as MixedModelFit
from truedag.estimation.mixed.generalized import fit_generalized_mixed
from truedag.estimation.mixed.linear import fit_linear_mixed
from truedag.estimation.mixed.random_effects import (
    BoundRandomTerm,
    bind_random_terms,
    check_dense_effects,
    find_parent_groups,
)
from truedag.estimation.solution import Solution
from truedag.language.syntax import quote_name
from truedag.language.values import Numeric

# The limit on the random effects that are fitted as one dense block, whose cost is cubic.
MAX_DENSE_EFFECTS = 1_500
MAX_QUADRATURE_NODES = 50


def check_random_terms(
    formula: Formula, family: Family, se: str, link: str | None = None, quadrature: int = 1
) -> None:
    """Raise `TruedagError` unless the random terms of `formula` suit the other arguments."""
    terms, group = formula.random, formula.random[0].group
    clustered = f'se = "cluster({quote_name(group.name)})"'
    if not family.is_least_squares:
        if (density := family.log_density) is None:
            names = [
                name for name, one in FAMILIES.items() if one.is_least_squares or one.log_density
            ]
            message = (
                f"random effects require the {format_list(names, 'or')} family, not {family.name}"
            )
            raise TruedagError(message, group.span, f"Remove this term, and set {clustered}.")
        if link not in (None, density.link):
            message = f"a {family.name} mixed model requires the {density.link} link, not {link}"
            raise TruedagError(
                message, group.span, f"Remove the key link, or this term and set {clustered}."
            )
        if len(terms) > 1 and any(term.slopes for term in terms):
            message = (
                f"with several random terms in a {family.name} model, only the intercept can vary"
            )
            hint = "Write (1 | subject) + (1 | item), or keep one term with its slopes."
            raise TruedagError(message, group.span, hint)
    for first, second in combinations(terms, 2):
        if first.name == second.name and (
            (first.intercept and second.intercept) or {*first.slopes} & {*second.slopes}
        ):
            message = f"two random terms of {first.name} share a coefficient"
            raise TruedagError(
                message,
                second.group.span,
                f"Merge them, or start one with 0, as in (0 + x | {first.name}).",
            )
    if not 1 <= quadrature <= MAX_QUADRATURE_NODES:
        message = f"quadrature must be from 1 to {MAX_QUADRATURE_NODES}, not {quadrature}"
        raise TruedagError(message, group.span, "1 is Laplace's approximation; 15 is nearly exact.")
    if formula.smooths:
        message = "a formula cannot have both a random effect and a smooth"
        raise TruedagError(message, group.span, f"Use poly() for the curve, or set {clustered}.")
    if se != "model":
        message = f"a mixed model has its own standard errors, so se cannot be {se}"
        raise TruedagError(message, group.span, "Remove either se or the random effect.")


def count_random_cells(data: ModelData, family: Family) -> int:
    """Return the array elements that the random terms of `data` add to each replicate's fit."""
    terms = bind_random_terms(data.design.formula, data.frame)
    sizes = [len(bound.columns) for bound in terms]
    parameter_count = sum(size * (size + 1) // 2 for size in sizes)
    if not family.is_least_squares:
        parameter_count += len(data.design.columns)
    elif find_parent_groups(data.frame, terms) is not None:
        return 0
    counts = [size * bound.groups.count for size, bound in zip(sizes, terms, strict=True)]
    dense_count = sum(counts[family.is_least_squares :]) if len(terms) > 1 else sizes[0]
    return (parameter_count + 2) * sum(counts) * dense_count * (2 if family.is_least_squares else 4)


def fit_mixed_model(
    data: ModelData, family: Family, link: Link, *, reml: bool, quadrature: int = 1
) -> MixedModelFit:
    """Fit the formula of `data`, which has random terms.

    Parameters
    ----------
    data : ModelData
    family : Family
    link : Link
    reml : bool
        Whether a linear model is fitted by restricted maximum likelihood.
    quadrature : int
        The number of adaptive quadrature nodes of a generalized model; 1 is Laplace's method.

    Returns
    -------
    MixedModelFit
    """
    terms = bind_random_terms(data.design.formula, data.frame)
    if quadrature > 1 and (
        family.is_least_squares or sum(len(bound.columns) for bound in terms) > 1
    ):
        raise TruedagError(
            "quadrature requires one random coefficient, in a model that is not gaussian",
            terms[0].term.group.span,
            "Remove the key quadrature.",
        )
    if family.is_least_squares:
        return _fit_linear_model(data, family, link, terms, reml)
    return _fit_generalized_model(data, family, link, terms, quadrature)


def _count_covariance_parameters(terms: Sequence[BoundRandomTerm]) -> int:
    return sum(len(bound.columns) * (len(bound.columns) + 1) // 2 for bound in terms)


def _fit_linear_model(
    data: ModelData, family: Family, link: Link, terms: Sequence[BoundRandomTerm], reml: bool
) -> LinearMixedModelFit:
    design, frame = data.design, data.frame
    fixed: list[Numeric] = [np.asarray(column, float) for column in design.columns]
    if design.formula.intercept:
        fixed[0] = 1.0
    if (parents := find_parent_groups(frame, terms)) is None:
        check_dense_effects(terms[1:], MAX_DENSE_EFFECTS)
    fit = fit_linear_mixed(
        fixed,
        data.y if design.offset is None else data.y - design.offset,
        [bound.factor for bound in (terms if parents is None else terms[:1])],
        mask=frame.mask,
        weights=data.weights,
        reml=reml,
        parents=parents or (),
        is_simulated=frame.batch.is_simulated,
    )
    null = None
    if fit.aliased.any():
        products = compute_cross_products(frame, design.columns, design.cache_keys, None)
        null = orthogonalize_columns(
            products, design.columns, None, design.formula.intercept
        ).null_directions
        # The fitter aliases columns at a larger tolerance than least squares does.
        null = np.zeros(fit.root.shape) + (0 if null is None else null)
        view_diagonal(null)[fit.aliased] = 1
    solution = Solution(
        np.where(fit.failure == Failure.COLLINEAR, 0, fit.failure).astype(np.int8),
        beta=fit.coefficients,
        root=fit.root,
        dispersion=fit.sigma**2,
        aliased=fit.aliased,
        edf=(~fit.aliased).sum(1),
        loglik=fit.loglik,
        extra_parameter_count=1 + _count_covariance_parameters(terms),
        null_directions=null,
    )
    return LinearMixedModelFit(data, solution, family, link, components=fit, random_terms=terms)


def _fit_generalized_model(
    data: ModelData, family: Family, link: Link, terms: Sequence[BoundRandomTerm], node_count: int
) -> GeneralizedMixedModelFit:
    design, density, y = data.design, family.log_density, data.y
    assert density
    if len(terms) > 1:
        check_dense_effects(terms, MAX_DENSE_EFFECTS)
    factors = [bound.factor for bound in terms]
    arrays: list[Any] = [
        y,
        design.offset,
        data.prior_weights,
        *(a for f in factors for a in (f.groups.codes, *f.columns)),
    ]
    shape = np.broadcast_shapes(*(np.shape(array) for array in (*arrays, *design.columns)))
    average = data.sum_weighted(y) / data.sum_weighted(np.ones_like(y))
    fit = fit_generalized_mixed(
        stack_columns([np.broadcast_to(column, shape) for column in design.columns]),
        y,
        factors,
        density,
        family.initialize_predictor(y, average[:, None], link),
        offset=design.offset,
        weights=data.prior_weights,
        has_intercept=design.has_intercept,
        has_dispersion=family.dispersion_parameter is not None,
        node_count=node_count,
        tolerance=choose_tolerance(data.frame.batch),
    )
    parameters = {}
    if fit.dispersion is not None:
        se = fit.dispersion * np.linalg.norm(fit.root[:, :, -1], axis=1)
        parameters[str(family.dispersion_parameter)] = Estimate(fit.dispersion, se)
    solution = Solution(
        fit.failure,
        beta=fit.coefficients,
        root=np.linalg.qr(fit.root[:, :, : len(design.columns)], "r"),
        dispersion=np.ones(shape[0]),
        aliased=fit.aliased,
        edf=(~fit.aliased).sum(1),
        loglik=fit.loglik + density.sum_constants(data),
        extra_parameter_count=len(parameters) + _count_covariance_parameters(terms),
        null_directions=fit.null_directions if fit.aliased.any() else None,
        separation_directions=fit.separation_directions
        if fit.separation_directions.any()
        else None,
        parameters=parameters,
    )
    return GeneralizedMixedModelFit(
        data, solution, family, link, components=fit, random_terms=terms
    )
