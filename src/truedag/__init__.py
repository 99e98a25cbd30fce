"""Simulate a structural causal model and see which analysis recovers the true effect.

>>> import truedag as td
>>> td.load("collider").analyze().recommended
'simple'
"""

from truedag.errors import TruedagError
from truedag.version import VERSION

# Lazy, so that `truedag --help` and work on bare graphs need no NumPy.
lazy from truedag.api.fit import Fit, fit
lazy from truedag.api.graph import Graph
lazy from truedag.api.model import Model, examples, load, loads
lazy from truedag.api.results import Analysis, Power, Sweep, load_result

__version__ = VERSION
__all__ = [
    "Analysis", "Fit", "Graph", "Model", "Power", "Sweep", "TruedagError",
    "examples", "fit", "load", "load_result", "loads",
]  # fmt: skip
