"""The reasons of the findings that estimators report."""

from enum import Enum, auto


class EstimatorReason(Enum):
    """The specific cause of a finding, which selects its message."""

    PROPENSITY_USES_OUTCOME = auto()
    PROPENSITY_USES_DESCENDANT = auto()
    PROPENSITY_LACKS_HISTORY = auto()
    CONFOUNDERS_SPLIT = auto()
    WEIGHTS_LEAVE_BLOCKABLE_PATH = auto()
    WEIGHTS_OPEN_COLLIDER = auto()
    WEIGHTS_LEAVE_LATENT_PATH = auto()
    EXPOSURE_DETERMINED = auto()
    WEIGHTS_CONCENTRATED = auto()
    EXTREME_PROPENSITIES = auto()
    INSTRUMENT_IS_EXPOSURE = auto()
    INSTRUMENT_IS_COVARIATE = auto()
    WEAK_FIRST_STAGE = auto()
    MEDIATOR_MISMEASURED = auto()
    SINGLE_VISIT = auto()
    MAY_BE_SELECTED = auto()
    CHAINS_UNMIXED = auto()
    NONPARALLEL_TRENDS = auto()
    DISCONTINUOUS_OUTCOMES = auto()
    DEFIERS_EXIST = auto()
    MEDIATOR_MODEL_CONFOUNDED = auto()
    CURVE_CARRIED_FORWARD = auto()
    CURVE_EXTRAPOLATED = auto()
    CURVE_STARTS_LATE = auto()
