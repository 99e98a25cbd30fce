"""The exact probability limit of least squares in a linear model."""

from collections.abc import Collection

import numpy as np

from truedag.language.evaluate import Evaluator
from truedag.language.syntax import Name
from truedag.language.values import Array
from truedag.simulation.sampler import Sampler
from truedag.study.plan import PlannedCandidate


def compute_linear_limit(
    sampler: Sampler, planned: PlannedCandidate, without: Collection[str] = ()
) -> float | None:
    """Solve the population's normal equations, from the covariance that the model implies.

    Parameters
    ----------
    sampler
        The model.
    planned
        The candidate.
    without
        Predictors to omit from its formula.

    Returns
    -------
    float or None
        The limit of the estimated effect; None unless the candidate is ordinary least squares on
        all rows of variables whose equations are linear.
    """
    regression, estimand = planned.estimator.regression, planned.identification.estimand
    if not (regression and estimand and planned.estimator.capabilities.plain_regression):
        return None
    formula = regression.formula
    parts = [term.parts[0] for term in formula.terms if len(term.parts) == 1]
    names = [expr.name for expr in (*parts, formula.response) if isinstance(expr, Name)]
    if (
        len(names) <= len(formula.terms)
        or not regression.response_family.is_least_squares
        or (estimand.scale, regression.link) != ("difference", "identity")
        or any((formula.smooths, formula.offsets, formula.random, not formula.intercept))
        or any((regression.where, regression.weights, sampler.spec.drops_rows, estimand.horizon))
        or estimand.mediators
        or (estimand.population and estimand.population.condition is None)
        or any(name in sampler.missing for name in names)
    ):
        return None
    names = [name for name in names if name not in without]
    loadings, size = sampler.moments.build_loading_matrix(names), len(names) - 1
    if loadings is None or loadings.shape[1] < size:
        return None
    # The contrast must shift each predictor by the same amount at any value of the exposure.
    probes = dict.fromkeys((*estimand.exposures, *estimand.transforms), np.array([[0.3, 1.7, 9.1]]))
    with np.errstate(all="ignore"):
        low, high = (Evaluator(estimand.evaluate_contrast(probes, side)) for side in (0, 1))
    shifts = np.zeros((size, 3))
    for shift, name in zip(shifts, names, strict=False):
        if name in probes:
            shift[:] = high.evaluate_number(Name(name)) - low.evaluate_number(Name(name))
    triangle = np.asarray(np.linalg.qr(loadings.T, mode="r"))[:size]
    is_independent = np.abs(np.diag(triangle)) > 1e-9 * np.linalg.norm(loadings[:size], axis=1)
    if not is_independent.all() or not np.allclose(shifts, shifts[:, :1]):
        return None
    coefficients: Array = np.linalg.solve(triangle[:, :size], triangle[:, size])
    return float(shifts[:, 0] @ coefficients)
