"""Checks of assumptions that no graph shows, against the model's own potential outcomes."""

from dataclasses import replace

import numpy as np
lazy from scipy.special import stdtr

from truedag.estimand.definition import Estimand
from truedag.estimators.base import Estimator, Simulator
from truedag.estimators.binary_exposure import get_codes
from truedag.estimators.reasons import EstimatorReason
from truedag.flags import Finding, FlagKind
from truedag.language.syntax import format_expression
from truedag.language.values import Factor

_SIMULATED_ROWS = 400_000
_MIN_REPLICATES, _MAX_REPLICATES = 16, 800
_PLACEBO_SIGNIFICANCE = 1e-6


def choose_replicate_count(simulator: Simulator) -> int:
    """Return the number of data sets that a check simulates."""
    count = _SIMULATED_ROWS // simulator.simulate({}, 1).row_count
    return min(max(count, _MIN_REPLICATES), _MAX_REPLICATES)


def check_placebo_effect(
    estimator: Estimator, simulator: Simulator, estimand: Estimand, finding: Finding
) -> tuple[Finding, ...]:
    """Run `estimator` on data whose outcome is the potential outcome without exposure.

    Parameters
    ----------
    estimator, simulator, estimand
        As in `Estimator.check_assumptions`.
    finding
        What to report, with the detail ``placebo`` added, if the mean estimate differs from 0.
    """
    count = choose_replicate_count(simulator)
    natural = simulator.simulate({}, count)
    interventions = {name: format_expression(low) for name, (low, _) in estimand.contrasts.items()}
    outcome = simulator.simulate(interventions, count).columns[estimand.outcome]
    if estimand.outcome not in {reference.name for reference in estimator.references}:
        return ()
    batch = replace(natural, columns={**natural.columns, estimand.outcome: outcome}, cache={})
    estimates = estimator.estimate(batch, estimand)
    values = estimates.effect.value[estimates.failure == 0] if estimates.effect else np.empty(0)
    if len(values) < _MIN_REPLICATES // 2:
        return ()
    placebo = float(values.mean())
    # The floor ignores rounding error in a model without noise.
    se = max(
        values.std(ddof=1) / np.sqrt(len(values)), 1e-9 * np.nanstd(get_codes(outcome)), 1e-300
    )
    if 2 * stdtr(len(values) - 1, -abs(placebo) / se) > _PLACEBO_SIGNIFICANCE:
        return ()
    return (replace(finding, details={"placebo": placebo}),)


def check_monotonicity(simulator: Simulator, instrument: str, exposure: str) -> tuple[Finding, ...]:
    """Report if setting `instrument` raises `exposure` in some rows and lowers it in others."""
    column = simulator.simulate({}, 1).columns[instrument]
    levels = column.levels if isinstance(column, Factor) else (0, 1)
    count = choose_replicate_count(simulator)
    low, high = (
        get_codes(simulator.simulate({instrument: level}, count).columns[exposure])
        for level in (levels[0], levels[-1])
    )
    defiers, compliers = sorted((float(np.mean(high < low)), float(np.mean(high > low))))
    details = {"instrument": instrument, "exposure": exposure}
    finding = Finding(
        FlagKind.NONMONOTONIC,
        EstimatorReason.DEFIERS_EXIST,
        (instrument, exposure),
        details={**details, "defiers": defiers, "compliers": compliers},
    )
    return (finding,) if defiers else ()
