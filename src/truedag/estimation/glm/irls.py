"""Iteratively reweighted least squares for a batch: GLMs, with or without penalized smooths."""

import numpy as np

from truedag.estimation.design.model_data import ModelData
from truedag.estimation.estimates import Estimate, Failure
from truedag.estimation.glm.canonical import fit_canonical, has_plain_solver
from truedag.estimation.glm.families.base import Family
from truedag.estimation.glm.initialization import initialize_irls
from truedag.estimation.glm.links import Link
from truedag.estimation.glm.newton import NewtonSolver
from truedag.estimation.glm.separation import find_separation_directions
from truedag.estimation.linalg.elimination import multiply_vectors
from truedag.estimation.solution import Solution


def fit_irls(data: ModelData, family: Family, link: Link) -> Solution:
    """Fit a GLM, choosing the penalties of any smooths by REML.

    Parameters
    ----------
    data : ModelData
    family : Family
    link : Link

    Returns
    -------
    Solution
    """
    design = data.design
    if (
        not has_plain_solver(family, link)
        or design.penalty_blocks
        or design.absorbed_groups is not None
    ):
        return _fit_with_safeguards(data, family, link)
    solution, is_accepted = fit_canonical(data, family, link)
    if is_accepted.all():
        return solution
    if not is_accepted.any():
        return _fit_with_safeguards(data, family, link)
    indices = np.flatnonzero(~is_accepted)
    refitted = _fit_with_safeguards(data.select_replicates(indices), family, link)
    return solution.replace_replicates(indices, refitted)


def _fit_with_safeguards(data: ModelData, family: Family, link: Link) -> Solution:
    design, row_counts = data.design, data.frame.row_counts
    state, transform, aliased, null_directions = initialize_irls(data, family, link)
    y, solver = state.y, NewtonSolver(family, link, list(design.penalty_blocks.values()), state)
    is_parametric = not design.penalty_blocks and design.absorbed_groups is None
    is_regular = is_parametric and link.name != "inverse" and not family.is_constrained(link)
    solver.run(state, is_approximate=is_regular and data.frame.batch.is_simulated)

    mean, df = link.compute_mean(solver.eta), row_counts - solver.edf
    dispersion = np.ones(len(mean))
    if family.has_scale:
        dispersion = data.sum_weighted((y - mean) ** 2 / family.compute_variance(mean)) / df
    extra_parameter_count = int(family.has_scale or bool(family.dispersion_parameter))
    failure = np.where(solver.converged, 0, Failure.NO_CONVERGENCE).astype(np.int8)
    failure[(df < extra_parameter_count / 2) | (row_counts == 0)] = Failure.TOO_FEW_ROWS
    parameters = {}
    if family.dispersion_parameter:
        se = solver.dispersion_parameter / np.sqrt(solver.dispersion_information)
        parameters[family.dispersion_parameter] = Estimate(solver.dispersion_parameter, se)
    return Solution(
        failure,
        beta=multiply_vectors(transform.mT, solver.beta),
        root=solver.root @ transform,
        dispersion=dispersion,
        aliased=aliased,
        edf=solver.edf,
        loglik=family.compute_loglik(data, y, mean, solver.dispersion_parameter[:, None]),
        extra_parameter_count=extra_parameter_count,
        null_directions=null_directions,
        separation_directions=find_separation_directions(
            data, family, mean, solver.may_be_separated, aliased
        ),
        parameters=parameters,
        smooth_edf={
            smooth.name: solver.smooth_edf[:, j] + (not smooth.cyclic)
            for j, smooth in enumerate(design.penalty_blocks)
        },
        eta=solver.eta,
        coupling=multiply_vectors(transform.mT, solver.coupling) if solver.coupling.any() else None,
    )
