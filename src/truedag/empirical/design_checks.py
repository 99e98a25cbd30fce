"""Checks of a candidate against the groups and series of a real table."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from truedag.empirical.column_binding import BoundData, is_serial
from truedag.estimand.definition import Estimand
from truedag.estimation.design.model_frame import get_series
from truedag.estimators.base import Estimator
from truedag.flags import Finding, FlagKind, Remedy
from truedag.language.syntax import quote_name
from truedag.language.values import Factor
from truedag.messages.data_flags import DataReason

_MIN_CLUSTERS = 4


def select_dependence_se(bound: BoundData, estimand: Estimand | None) -> str | None:
    """Return the value of `se` that the spec's groups or series require, if any."""
    spec, nodes = bound.spec, bound.spec.nodes.values()
    shared = {node.per for node in nodes} | {r.group for node in nodes for r in node.references}
    assigned = _list_assignment_groups(bound, estimand)
    for name in sorted(spec.groups, key=lambda name: name not in assigned):  # then outer ones first
        if name in shared and len(bound.variable_types[name].levels) >= _MIN_CLUSTERS:
            return f"cluster({quote_name(name)})"
    return "hac" if any(map(is_serial, nodes)) else None


def check_design(bound: BoundData, estimator: Estimator, estimand: Estimand) -> Iterator[Finding]:
    """Yield the faults that a simulation would measure, where the design alone implies them."""
    if (regression := estimator.regression) is None:
        return
    spec, formula = bound.spec, regression.formula
    referenced = {reference.name for reference in estimator.references}
    is_plain = estimator.capabilities.plain_regression
    # For model-based errors without random terms, `fit_candidate` measures the difference instead.
    is_measured = is_plain and regression.se == "model" and not formula.random
    groups = _list_assignment_groups(bound, estimand)
    causes = spec.dag.find_ancestors([estimand.outcome], avoid=estimand.exposures)
    has_group_effect = any(
        node.latent and node.per in groups for node in spec.nodes.values() if node.name in causes
    )
    has_own_errors = estimator.capabilities.identified_by_assumptions
    if has_group_effect and referenced.isdisjoint(groups) and not (is_measured or has_own_errors):
        group = quote_name(groups[0])
        se, term = f"cluster({group})", f"(1 | {group})"
        remedy = Remedy(add_terms=(term,)) if formula.random else Remedy(set_keys={"se": se})
        details = {"edit": f"Add {term}" if formula.random else f'Set se = "{se}"'}
        reason = DataReason.IGNORED_CLUSTERS
        yield Finding(FlagKind.UNDERCOVERAGE, reason, groups[:1], None, (remedy,), details)
    series = {name for name, group in spec.groups.items() if group.series}
    factors = {reference.name for reference in formula.references if reference.role == "factor"}
    exposure = estimand.exposures[0]
    terms = [t for t in formula.terms if any(item.name == exposure for item in t.references)]
    is_two_way = is_plain and "time" in factors and series & referenced and len(terms) == 1
    if is_two_way and not formula.random and _is_staggered(bound, exposure):
        yield Finding(FlagKind.EXTRAPOLATION, DataReason.STAGGERED_ADOPTION, (exposure,))


def _list_assignment_groups(bound: BoundData, estimand: Estimand | None) -> tuple[str, ...]:
    """Return the group in which the exposure is drawn, and the groups that enclose it."""
    per = estimand.per if estimand else None
    return (per, *bound.spec.groups[per].outer) if per else ()


def _is_staggered(bound: BoundData, exposure: str) -> bool:
    """Return whether the series adopt a binary `exposure` for good, at several different times."""
    columns = bound.batch.columns
    values, time = columns.get(exposure), columns["time"]
    if values is None or isinstance(time, Factor) or not bound.variable_types[exposure].is_binary:
        return False
    rows = pd.DataFrame({"series": get_series(bound.batch).codes, "time": time[0]})
    first_exposed = rows[np.ravel(values == 1)].groupby("series")["time"].min()
    last_unexposed = rows[np.ravel(values == 0)].groupby("series")["time"].max()
    return first_exposed.nunique() > 1 and not (last_unexposed - first_exposed > 0).any()
