"""The true curves against which estimated ones are plotted."""

from dataclasses import replace
from itertools import islice

import numpy as np

from truedag.curves import Curve, CurveKind
from truedag.distributions.hazards import NEVER
from truedag.estimand.definition import Estimand
from truedag.estimand.scale import Summary
from truedag.language.syntax import String, format_expression
from truedag.language.values import Array
from truedag.simulation.effect import TruthSimulation, sum_population
from truedag.simulation.sampler import Sampler
from truedag.simulation.streams import RandomStreams

_CURVE_ROWS = 60_000
_TIME_POINTS = 41


def compute_true_curves(sampler: Sampler, estimand: Estimand, seed: int) -> tuple[Curve, ...]:
    """Compute the survival curves of an event time, or the event-time effects of a panel's ATT.

    Returns
    -------
    tuple of Curve
        Empty for every other estimand.
    """
    if estimand.effect != "total":
        return ()
    if estimand.summary is not Summary.MEAN:
        return _compute_survival_curves(sampler, estimand, seed)
    is_panel_att = sampler.structure.panel and estimand.population_side == 1 and not estimand.per
    is_binary = sampler.variable_types[estimand.exposures[0]].is_binary
    if is_panel_att and is_binary and estimand.scale == "difference":
        return _compute_event_study(sampler, estimand, seed)
    return ()


def _compute_survival_curves(sampler: Sampler, estimand: Estimand, seed: int) -> tuple[Curve, ...]:
    """Compute one minus the cumulative incidence at each end of the contrast."""
    n, outcome = sampler.structure.n, estimand.outcome
    pilot = sampler.sample_batch(RandomStreams(seed, n, 0, 1 + 2_000 // n), [outcome])
    observed: Array = np.asarray(pilot.columns[outcome])
    finite: Array = observed[observed < NEVER / 2]
    follow_up = float(np.quantile(finite, 0.98)) if finite.size else 0.0
    times = np.linspace(0, max(follow_up, estimand.time_horizon or 0), _TIME_POINTS)
    risk = replace(estimand, summary=Summary.RISK, conditional=False, scale="difference")
    simulation = TruthSimulation(sampler, risk, seed, max_batch_rows=_CURVE_ROWS // 3)
    risks, row_count = np.zeros((2, len(times))), 0
    for state, mask in islice(
        simulation.iterate_batches(), 1 + _CURVE_ROWS // simulation.batch_rows
    ):
        row_count += simulation.batch_rows if mask is None else int(mask.sum())
        for side, total in enumerate(risks):
            values, _ = simulation.counterfactuals[0].propagate_intervention(
                state, side, mean=simulation.mean, time=times[:, None, None]
            )
            total += sum_population(values, mask).sum(axis=1)
    if not row_count:
        return ()
    exposure, contrast = next(iter(estimand.contrasts.items()))
    levels = (end.value if isinstance(end, String) else format_expression(end) for end in contrast)
    return tuple(
        Curve(
            CurveKind.SURVIVAL, f"{exposure} = {level}", (*times.tolist(),), (*survival.tolist(),)
        )
        for level, survival in zip(levels, 1 - risks / row_count, strict=True)
    )


def _compute_event_study(sampler: Sampler, estimand: Estimand, seed: int) -> tuple[Curve, ...]:
    """Average the effect in the treated rows by the periods since adoption."""
    simulation = TruthSimulation(sampler, estimand, seed)
    state, mask = next(simulation.iterate_batches())
    assert mask is not None
    is_treated = state.structure.to_series(mask)
    if np.any(is_treated[..., :-1] > is_treated[..., 1:]) or not mask.any():
        return ()  # without adoption for good, there is no event time
    low, high = (
        simulation.counterfactuals[0].propagate_intervention(state, side, mean=simulation.mean)[0]
        for side in (0, 1)
    )
    periods = state.structure.to_rows(np.cumsum(is_treated, axis=-1) - 1)[mask]
    effects = np.bincount(periods, (high - low)[mask]) / np.bincount(periods)
    max_lead = int(np.argmax(is_treated, axis=-1).max())
    x = tuple(map(float, range(-max_lead, len(effects))))
    return (Curve(CurveKind.EVENT_STUDY, "effect", x, (*[0.0] * max_lead, *effects.tolist())),)
