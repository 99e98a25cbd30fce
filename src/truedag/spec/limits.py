"""Size limits, which are checked before any memory is allocated."""

from numbers import Integral

from truedag.errors import TruedagError

MAX_ROWS = 50_000_000
MAX_CELLS = 500_000_000  # rows times nodes, which one data set must hold in memory
MAX_REPLICATES = 10_000_000
MAX_STUDY_ROWS = 100_000_000_000  # rows times replicates
MAX_NODES = 5_000
MAX_CANDIDATES = 500
MAX_SOLVED_PARAMS = 100
MAX_LAG = 400
MAX_VALUE = 1e70  # the Monte Carlo error of a variance takes fourth powers
MAX_LIST = 10_000
MAX_WORKERS = 1_024
MAX_SEED = 2**63 - 1


def validate_integer(name: str, value: object, low: int, high: int) -> int:
    """Return the argument `name` as an int, or raise unless it is an integer in [low, high]."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise TruedagError(f"{name} must be an integer from {low:,} to {high:,}, not {value!r}")
    return int(value)
