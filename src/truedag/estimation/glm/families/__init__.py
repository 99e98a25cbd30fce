"""Response distributions. Every module here is imported, and registers its `Family` by name."""

import importlib
import pkgutil

from truedag.estimation.glm.families.base import FAMILIES, Family

__all__ = ["FAMILIES", "Family"]

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
