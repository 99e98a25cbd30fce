"""The finding for a horizon beyond the follow-up of a survival estimator."""

from truedag.estimation.estimates import Estimates
from truedag.estimation.survival.hazard_model import BEYOND_FOLLOW_UP, EXTRAPOLATED, LATE_ENTRY
from truedag.estimators.reasons import EstimatorReason
from truedag.flags import Finding, FlagKind

_MIN_NOTED_FRACTION = 0.05


def diagnose_follow_up(estimates: Estimates) -> tuple[Finding, ...]:
    """Report that, in some successful fits, no rows are at risk at one end of the horizon.

    A parametric curve is extrapolated, which is a note. A step function stays flat there, which
    is a fault if it happens in most fits.
    """
    is_fitted = estimates.failure == 0
    for statistic, reason in (
        (LATE_ENTRY, EstimatorReason.CURVE_STARTS_LATE),
        (BEYOND_FOLLOW_UP, EstimatorReason.CURVE_CARRIED_FORWARD),
        (EXTRAPOLATED, EstimatorReason.CURVE_EXTRAPOLATED),
    ):
        if statistic in estimates.statistics and is_fitted.any():
            fraction = float(estimates.statistics[statistic][is_fitted].mean())
            if fraction > _MIN_NOTED_FRACTION:
                scope = "" if fraction == 1 else f" in {fraction:.0%} of the data sets"
                fault = statistic != EXTRAPOLATED and fraction > 0.5
                details = {"scope": scope}
                return (Finding(FlagKind.EXTRAPOLATION, reason, details=details, fault=fault),)
    return ()
