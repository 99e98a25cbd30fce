"""The limit stage: what an estimate converges to as n grows, and why that is not the truth."""

import math
from dataclasses import replace

from truedag.errors import TruedagError
from truedag.estimation.formula.references import find_references
from truedag.estimators.base import Estimator
from truedag.language.syntax import Name
from truedag.simulation.effect import compute_true_effect
from truedag.simulation.sampler import Sampler
from truedag.spec.algebra import build_mean_expression
from truedag.spec.candidates import bind_candidate
from truedag.spec.equations import find_equation_references
from truedag.spec.groups import Group, list_enclosing_groups
from truedag.spec.limits import MAX_CELLS
from truedag.spec.model import Spec
from truedag.spec.variable_types import REAL
from truedag.study.context import Study
from truedag.study.evidence import Evidence, Limit, Match, Target, collect_draws
from truedag.study.linear_limit import compute_linear_limit
from truedag.study.measures import BIAS_Z_THRESHOLD, Measures, compute_measures
from truedag.study.other_estimands import compute_kept_effect, is_close
from truedag.study.plan import PlannedCandidate
from truedag.study.specification import is_correctly_specified

_LARGE_ROW_COUNT = 10_000
_MIN_GROWTH = 4
_MAX_ROWS = 2_000_000
_MIN_LARGE_DATA_SETS = 16
# An inconsistency that the study's replicates do not show must pass all of these.
_MIN_RELATIVE_INCONSISTENCY = 0.05
_HIDDEN_Z_THRESHOLD = 7.5  # a t statistic on 15 df or more: under 2e-6 for each of two looks
_HIDDEN_CHECK_ROWS = (100_000, 500_000)


def find_fixed_effect_groups(spec: Spec, estimator: Estimator) -> tuple[str, ...]:
    """Return the groups that have one coefficient per level (incidental parameters)."""
    names = {item.name for item in estimator.references if item.role != "group"}
    if has_feedback(spec, estimator):  # a short series' mean then biases as its dummy does
        names |= {item.group for item in estimator.references if item.group}
    return tuple(name for name in spec.groups if name in names)


def depends_on_time(spec: Spec, estimator: Estimator) -> bool:
    """Return whether an equation or the candidate references the built-in `time`."""
    return spec.uses_time or any(
        item.name == "time" not in spec.nodes for item in estimator.references
    )


def has_feedback(spec: Spec, estimator: Estimator) -> bool:
    """Return whether a predictor depends on the response (in a valid set, on its past)."""
    if not spec.lagged_edges or estimator.formula is None:
        return False
    reached, count = {item.name for item in estimator.formula.response_references}, 0
    while count < len(reached):
        count = len(reached)
        reached |= {
            name
            for name, node in spec.nodes.items()
            if any(item.name in reached for item in node.references)
        }
    return any(item.name in reached for item in estimator.formula.references)


def _enlarge_groups(spec: Spec, names: tuple[str, ...], growth: int) -> Spec:
    """Multiply the sizes of the groups in `names`, and of those that enclose them, by `growth`."""
    enlarged = {outer for name in names for outer in list_enclosing_groups(name, spec.groups)}
    groups = {
        name: replace(spec.groups[name], sizes=tuple(growth * k for k in spec.groups[name].sizes))
        for name in enlarged
    }
    return replace(spec, groups={**spec.groups, **groups}) if groups else spec


def _repeat_data_set(spec: Spec, n: int) -> Spec:
    """Return the spec in which each `n` consecutive rows are an independent data set."""
    name = "`copy"  # no user-defined name contains a backquote
    copies = Group((n,), series=not any(group.series for group in spec.groups.values()))
    nested = {key: replace(group, outer=(*group.outer, name)) for key, group in spec.groups.items()}
    return replace(spec, groups={name: copies, **nested})


def attach_limit(study: Study, evidence: Evidence, target: Target) -> Target:
    """Return `target` with its limit, if that is exact or if a verdict depends on it.

    A limit is simulated to find the cause of a bias, and to look for an inconsistency that the
    estimates' variance hides at this n.
    """
    planned, truth, measures = evidence.planned, target.truth, target.measures
    limit = None
    if not target.term and (value := compute_linear_limit(study.sampler, planned)) is not None:
        tolerance = max(1e-7 * abs(truth.value), 1e-9 * study.magnitude, 5 * truth.mcse)
        limit = Limit(
            value, 0.0, truth.settled and abs(value - truth.value) > tolerance, exact=True
        )
    elif evidence.has_known_cause or study.is_preview or not planned.estimator.formula:
        return target
    elif measures.biased:
        limit = _explain_bias(study, study.sampler.spec, planned, target)
    elif measures.biased is False and not target.term:
        limit = _find_hidden_inconsistency(study, planned, target)
        if limit and not limit.is_inconsistent:
            target = replace(target, is_borderline=True)
    if limit and limit.is_inconsistent and not (evidence.has_known_cause or study.is_preview):
        limit = _attribute_to_selection(study, planned, target, limit)
    return replace(target, limit=limit)


def _explain_bias(
    study: Study, spec: Spec, planned: PlannedCandidate, target: Target
) -> Limit | None:
    """Decide whether a bias persists in large data sets, at a cost of at most the study's."""
    bias, growth = target.measures.bias or 0.0, _choose_growth(study)
    # Enough rows for a standard error of a twelfth of the bias.
    size = min((12 * target.measures.spread / bias) ** 2, study.replicates)
    if not (large := _simulate_large_sample(study, spec, planned, target, size, abs(bias) / 12)):
        return None
    large_bias, mcse = large.bias or 0.0, large.bias_mcse or 0.0
    # A bias that shrinks at least as fast as the estimates' sd converges to 0.
    is_inconsistent = abs(large_bias) > max(
        BIAS_Z_THRESHOLD * mcse, 1.5 * abs(bias) / math.sqrt(growth)
    )
    if not is_inconsistent and abs(large_bias - bias) <= BIAS_Z_THRESHOLD * mcse:
        # The simulation is compatible with both; the equations, or else the nearer one, decide.
        is_inconsistent = large_bias / bias > 0.5 and not is_correctly_specified(study, planned)
    return Limit(target.truth.value + large_bias, mcse, is_inconsistent)


def _find_hidden_inconsistency(
    study: Study, planned: PlannedCandidate, target: Target
) -> Limit | None:
    """Look for a limit that is over 5% off the truth, if the study is too imprecise to show one.

    A consistent limit is returned only if it is near that threshold.
    """
    spec, regression, truth = study.sampler.spec, planned.estimator.regression, target.truth
    threshold = _MIN_RELATIVE_INCONSISTENCY * abs(truth.value)
    if (
        not (
            regression
            and planned.identification.valid
            and planned.estimator.capabilities.plain_regression
        )
        or regression.formula.random
        or regression.formula.smooths
        or regression.response_family.has_own_solver
        or _is_within(target.measures, threshold)
        or target.measures.spread < 1e-9 * study.magnitude
    ):
        return None
    noiseless = _remove_outcome_noise(study, planned)
    study_rows = study.sampler.structure.n * study.replicates
    is_complete = truth.exact or not planned.identification.drops_rows
    if (not noiseless and study_rows >= _HIDDEN_CHECK_ROWS[-1]) or (
        is_complete and is_correctly_specified(study, planned)
    ):
        return None
    for row_count in _HIDDEN_CHECK_ROWS:
        size = row_count / study.sampler.structure.n
        large = _simulate_large_sample(
            study,
            noiseless or spec,
            planned,
            target,
            size,
            threshold / 10 or target.measures.spread / 100,
        )
        if large is None or _is_within(large, max(threshold, 0.1 * large.spread)):
            return None
        bias, mcse = large.bias or 0.0, large.bias_mcse or 0.0
        if abs(bias) > max(
            _HIDDEN_Z_THRESHOLD * mcse, threshold, 0.1 * large.spread, 1e-6 * study.magnitude
        ):
            return Limit(truth.value + bias, mcse, is_inconsistent=True)
    is_near = abs(bias) > max(4 * mcse, 0.6 * threshold, 1e-6 * study.magnitude)
    return Limit(truth.value + bias, mcse, is_inconsistent=False) if is_near else None


def _is_within(measures: Measures, threshold: float) -> bool:
    return abs(measures.bias or 0.0) + 3 * (measures.bias_mcse or 0.0) <= threshold


def _remove_outcome_noise(study: Study, planned: PlannedCandidate) -> Spec | None:
    """Replace the outcome by its conditional mean, if that leaves the candidate's limit unchanged.

    It does for least squares, which is linear in the outcome, if nothing else reads the outcome.
    """
    spec, regression, estimand = (
        study.sampler.spec,
        planned.estimator.regression,
        study.plan.estimand,
    )
    assert regression
    assert estimand
    node = spec.nodes[estimand.outcome]
    conditions = filter(
        None, [spec.select, *(item for other in spec.nodes.values() for item in other.conditions)]
    )
    readers = [item for expr in conditions for item in find_equation_references(expr)]
    readers += [item for other in spec.nodes.values() for item in other.references]
    readers += [
        *regression.formula.references,
        *(
            item
            for expr in filter(None, (regression.where, regression.weights))
            for item in find_references(expr)
        ),
    ]
    is_linear = regression.response_family.is_least_squares and regression.formula.response == Name(
        node.name
    )
    if (
        not is_linear
        or node.function
        or node.event_time
        or node.terminal
        or any(item.name == node.name for item in readers)
    ):
        return None
    mean = replace(node, equation=build_mean_expression(node.equation))
    return replace(
        spec,
        nodes={**spec.nodes, node.name: mean},
        variable_types={**spec.variable_types, node.name: REAL},
    )


def _attribute_to_selection(
    study: Study, planned: PlannedCandidate, target: Target, limit: Limit
) -> Limit:
    """Compare an inconsistent limit with the effect in the rows that the candidate fits."""
    spec, estimator, estimand, truth = (
        study.sampler.spec,
        planned.estimator,
        study.plan.estimand,
        target.truth,
    )
    gap, kept = limit.value - truth.value, None
    if estimand and not (target.term or truth.exact):
        kept = compute_kept_effect(study, planned, abs(gap) / 30)
        lag = max(item.lag for item in estimator.references)
        if not kept and estimand.horizon < lag < study.sampler.structure.series_shape[1]:
            later = study.compute_other_truth(estimand, abs(gap) / 30, skip=lag)
            kept = Match(estimand, later) if later else None
    if kept and not is_close(truth.value, truth.mcse, kept.effect, 3 * gap):
        return replace(
            limit,
            kept=kept,
            is_due_to_selection=is_close(limit.value, limit.mcse, kept.effect, gap),
        )
    has_missing = any(item.name in study.sampler.missing for item in estimator.references)
    if estimator.capabilities.handles_missing or (
        kept and not is_correctly_specified(study, planned)
    ):
        return limit
    if not target.measures.biased or not (spec.select or has_missing or "where" in planned.keys):
        return limit
    nodes = {name: replace(node, missing=None) for name, node in spec.nodes.items()}
    candidate = planned.candidate.replace_keys(where=None, weights=None)
    unrestricted = replace(
        planned, estimator=bind_candidate(candidate, study.plan.variable_types, spec.columns)
    )
    complete = _explain_bias(study, replace(spec, select=None, nodes=nodes), unrestricted, target)
    return replace(limit, is_due_to_selection=bool(complete and not complete.is_inconsistent))


def _simulate_large_sample(
    study: Study,
    spec: Spec,
    planned: PlannedCandidate,
    target: Target,
    size: float,
    precision: float,
) -> Measures | None:
    """Measure the candidate on large data sets with as many rows as `size` of the study's.

    Returns None if that is infeasible. `precision` is that of the truth in the large data sets.
    """
    estimator, growth, term, truth = (
        planned.estimator,
        _choose_growth(study),
        target.term,
        target.truth,
    )
    if growth < _MIN_GROWTH:
        return None
    n, groups = study.sampler.structure.n, find_fixed_effect_groups(spec, estimator)
    # A longer time would be another model, and so would larger clusters of a fixed count.
    has_fixed_count = not groups and any(
        group.count and not group.outer for group in spec.groups.values()
    )
    repeats = (depends_on_time(spec, estimator) or has_fixed_count) and not any(
        group.crossed for group in spec.groups.values()
    )
    if term:
        planned = replace(planned, identification=replace(planned.identification, estimand=None))
    try:
        sampler = Sampler(
            _repeat_data_set(spec, n) if repeats else _enlarge_groups(spec, groups, growth),
            n * growth,
        )
        count = max(_MIN_LARGE_DATA_SETS, math.ceil(size / growth))
        estimates = study.simulate_candidate(
            planned, count, f"limit {count}", [term] if term else (), sampler
        )
        if (
            study.plan.estimand
            and not (truth.exact or repeats)
            and (spec.is_temporal or spec.groups)
        ):
            # A longer series or a larger group has a slightly different truth.
            truth = compute_true_effect(
                sampler, study.plan.estimand, study.seed, precision, 2_000_000
            )
    except TruedagError:  # the model can be undefined in rows that the study never draws
        return None
    draws = collect_draws(estimates)
    large = compute_measures(draws[term], truth) if term in draws else Measures()
    return None if large.biased is None else large


def _choose_growth(study: Study) -> int:
    """Return the factor by which n grows; 0 if no large enough data set fits in memory."""
    node_count, n = len(study.sampler.spec.nodes), study.sampler.structure.n
    max_rows = min(_MAX_ROWS, MAX_CELLS // 10 // node_count)
    growth = max(16, min(_LARGE_ROW_COUNT // n, study.replicates // 48))
    growth = min(growth, max(_MIN_GROWTH, max_rows // n))
    return growth if growth * n * node_count <= MAX_CELLS // 2 else 0
