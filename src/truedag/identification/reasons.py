"""The reasons of the findings that this package produces."""

from enum import Enum, auto


class CandidateReason(Enum):
    """Why a candidate fails in a way that the graph of the spec alone does not show."""

    ORACLE = auto()
    NO_EXPOSURE = auto()
    MISMEASURED_COVARIATE = auto()
    MISMEASURED_EXPOSURE = auto()
    DIFFERENTIAL_ERROR = auto()
    MISSCALED_OUTCOME = auto()
    AFFECTED_POPULATION = auto()
    DIRECT_COMPONENT = auto()
    NONCOLLAPSIBLE = auto()
    NONCOLLAPSIBLE_MEDIATOR = auto()
    DETERMINED_EXPOSURE = auto()
    EXTRAPOLATION = auto()
    NOT_MISSING_AT_RANDOM = auto()
    CENSORING_IGNORED = auto()
    INFORMATIVE_CENSORING = auto()
    ENTRY_IGNORED = auto()
    AVERAGED_OVER_ENTRANTS = auto()
    COMPETING_EVENT = auto()
    EVER_EXPOSED = auto()
    EXPOSURE_NEEDS_SURVIVAL = auto()
    # Notes on another finding.
    REMOVE_WHERE = auto()
    IMPUTATION_VALID = auto()
    FIXED_EFFECTS_DROPOUT = auto()
    LAGGED_PATH = auto()
    PROXY_TERM = auto()
    TIME_TREND = auto()
    ODDS_RATIO_PRESERVED = auto()
    INCOMPLETE_COVARIATE = auto()


class DesignReason(Enum):
    """What the graph suggests if no candidate is usable."""

    LATENT_ENDPOINT = auto()
    VALID_SET = auto()
    AFFECTED_POPULATION = auto()
    INTERMEDIATE_CONFOUNDER = auto()
    CONTROLLED_NEEDS_WEIGHTS = auto()
    NO_VARIATION = auto()
    INCOMPLETE_SET = auto()
    # The graph has no valid set.
    SELECTION = auto()
    REVERSE_CAUSATION = auto()
    IMMORTAL_TIME = auto()
    TIME_VARYING_CONFOUNDING = auto()
    INSTRUMENT = auto()
    FRONTDOOR = auto()
    NO_DESIGN = auto()
