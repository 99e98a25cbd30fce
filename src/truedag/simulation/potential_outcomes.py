"""One data set with each row's potential outcomes."""

from collections.abc import Collection

import numpy as np

from truedag.errors import TruedagError, format_list
from truedag.estimand.scale import Summary
from truedag.estimation.batch import Batch
from truedag.simulation.counterfactual import build_counterfactuals, build_estimand
from truedag.simulation.effect import compute_true_effect
from truedag.simulation.population import PopulationSampler
from truedag.simulation.sampler import Sampler
from truedag.simulation.state import SimulationState
from truedag.simulation.streams import RandomStreams


def simulate_potential_outcomes(sampler: Sampler, seed: int, names: Collection[str]) -> Batch:
    """Simulate the rows of the question's population, with both potential outcomes.

    For the outcome y, the columns `y_0`, `y_1` and their difference `y_effect` are added. For an
    indirect effect, `y_0` is the outcome at the high end with the mediators held fixed. For a
    conditional estimand, they are each row's mean on the link scale. For an event time, they are
    the event indicators or restricted times at the horizon, or without one the uncensored times.

    Parameters
    ----------
    sampler : Sampler
        The compiled model, with a question.
    seed : int
        The seed, which gives the rows of `sample` before selection and missingness.
    names : collection of str
        The factual columns to include.

    Returns
    -------
    Batch
        One replicate, whose mask is the population.
    """
    spec, estimand, n = sampler.spec, build_estimand(sampler), sampler.structure.n
    total, *direct = counterfactuals = build_counterfactuals(sampler, estimand)
    if opaque := [name for name, _ in total.path if spec.nodes[name].function]:
        raise TruedagError(
            f"the noise inside the Python function of {format_list(opaque)} cannot be held fixed",
            hint="Write it as an equation.",
        )
    mean = estimand.conditional and estimand.summary is not Summary.HAZARD
    if mean:
        compute_true_effect(sampler, estimand, seed, max_rows=1_000_000)  # raises if undefined
    population = PopulationSampler(sampler, estimand)
    coupled = {stream for item in counterfactuals for stream in item.find_coupled_streams()}
    template = SimulationState(sampler.structure, RandomStreams(seed, n))
    state, mask = population.simulate_batch(template, spec.nodes, coupled)
    if mask is not None and not mask.any():
        raise population.build_empty_error(n)
    # At a horizon, the first rows of a series have no earlier step at which to intervene.
    outcomes = np.full((2, 1, n), np.nan)
    arms = [(direct[0], 1) if direct else (total, 0), (total, 1)]
    for outcome, (counterfactual, side) in zip(outcomes, arms, strict=True):
        values, _ = counterfactual.propagate_intervention(state, side, mean=mean)
        outcome[:, sampler.structure.series.steps >= estimand.horizon] = values
    columns, integer_columns = (
        sampler.observation.read_columns(state, names),
        {*sampler.integer_columns},
    )
    for suffix, values in {
        "0": outcomes[0],
        "1": outcomes[1],
        "effect": outcomes[1] - outcomes[0],
    }.items():
        name = f"{estimand.outcome}_{suffix}"
        while name in spec.variable_types:
            name += "_"
        columns[name] = values
        if not mean and (estimand.outcome in integer_columns or estimand.summary is Summary.RISK):
            integer_columns.add(name)
    return Batch(columns, 1, n, mask=mask, integer_columns=frozenset(integer_columns))
