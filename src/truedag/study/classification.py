"""The classification stage: a candidate's findings and verdict. It fits no replicates."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
from scipy.special import bdtr

from truedag.distributions.base import Process
from truedag.estimators.base import INCLUSION_PREFIX, get_inclusion_statistics
from truedag.flags import Finding, FlagKind, Remedy, Status, classify_status
from truedag.graph.roles import classify_roles
from truedag.language.values import Array
from truedag.messages.estimand import name_estimand
from truedag.messages.findings import format_finding
from truedag.messages.simulation_flags import SimulationReason as Reason
from truedag.spec.equations import find_draws
from truedag.spec.model import Spec
from truedag.study.asymptotics import depends_on_time, find_fixed_effect_groups, has_feedback
from truedag.study.context import Study
from truedag.study.evidence import EFFECT_TERM, Evidence, Limit, Match, Target
from truedag.study.measures import MAX_HARMLESS_FAILURE_FRACTION, Measures
from truedag.study.records import (
    NON_CAUSES,
    CandidateResult,
    CoefficientMeaning,
    RecoveryResult,
    SelectionFrequency,
)
from truedag.study.remedies import (
    diagnose_undercoverage,
    filter_applicable,
    has_staggered_adoption,
    iterate_form_remedies,
    iterate_selection_remedies,
)
from truedag.study.specification import has_varying_shape, is_correctly_specified

_MIN_CENTERED_COVERAGE = 0.9


def classify_candidate(study: Study, evidence: Evidence, aic_best: float | None) -> CandidateResult:
    """Combine the graph's findings on a candidate with those of its replicates.

    `aic_best` is the fraction of replicates in which AIC selects the candidate.
    """
    planned, estimates, measures = evidence.planned, evidence.estimates, evidence.measures
    estimator, identification = planned.estimator, planned.identification
    findings, target = (
        [*iterate_findings(study, evidence, explains_bias=not study.is_preview)],
        evidence.targets.get(EFFECT_TERM),
    )
    limit, match = (target.limit, target.match) if target else (None, None)
    causes = [
        index
        for index, item in enumerate(findings)
        if item.is_fault and item.kind not in NON_CAUSES
    ]
    if match and causes:
        cause = findings[causes[-1]]
        note = Finding(cause.kind, Reason.OTHER_ESTIMAND, details=_describe_match(study, match))
        findings[causes[-1]] = replace(cause, notes=(*cause.notes, note))
    biases = [row.biased for row in list_recovery_results(evidence) if row.biased is not None]
    if identification.estimand is None and biases:
        measures = replace(measures, biased=any(biases))
    # The graph's interpretation of a coefficient needs the correct functional form.
    is_specified = measures.estimate is not None and all(
        item.kind != FlagKind.MISSPECIFIED for item in findings
    )
    return CandidateResult(
        **vars(measures),
        name=planned.candidate.name,
        formula=planned.candidate.text,
        method=estimator.name,
        family=estimator.regression.family if estimator.regression else None,
        verdict=_format_verdict(evidence, findings, measures),
        valid=identification.valid,
        flags=tuple(map(format_finding, findings)),
        adjusted=identification.adjusted,
        proposed=planned.candidate.proposed,
        oracle=identification.oracle,
        limit=limit.value if limit else None,
        limit_exact=bool(limit and limit.exact),
        failed=sum(evidence.failure_counts.values()),
        failures=evidence.failure_counts,
        rows=float(estimates.row_counts.mean()),
        aic_best=aic_best,
        coefficient=_summarize_statistic(evidence, estimates.coefficient, use_mean=True),
        coefficients=tuple(
            CoefficientMeaning(variable, meaning)
            for variable, meaning in identification.coefficient_meanings.items()
            if is_specified or meaning == "neither"
        ),
        kept=tuple(_iterate_selection_frequencies(study.sampler.spec, evidence)),
        statistics={
            key: _summarize_statistic(evidence, values)
            for key, values in estimates.statistics.items()
            if not key.startswith(INCLUSION_PREFIX)
        },
        matches=_describe_match(study, match)["name"] if match else None,
    )


def list_recovery_results(evidence: Evidence) -> list[RecoveryResult]:
    """Return the candidate's row for each term of [recover] that it estimates."""
    return [
        RecoveryResult(
            **vars(target.measures),
            candidate=evidence.planned.candidate.name,
            term=term,
            truth=target.truth.value,
            limit=target.limit.value if target.limit else None,
        )
        for term, target in evidence.targets.items()
        if term != EFFECT_TERM
    ]


def _describe_match(study: Study, match: Match) -> dict[str, Any]:
    question, estimand = study.plan.estimand, match.estimand
    assert question
    keys: dict[str, Any] = {
        key: getattr(estimand, key)
        for key in ("effect", "conditional")
        if getattr(estimand, key) != getattr(question, key)
    }
    if estimand.population != question.population:
        keys["population"] = estimand.population and estimand.population.text
    name = name_estimand(estimand, study.sampler.variable_types[estimand.outcome])
    if "conditional" in keys and not estimand.conditional:
        name = f"marginal {name}"
    return {
        "name": "total effect" if keys.get("effect") == "total" else name,
        "value": match.effect.value,
        "keys": keys,
    }


def _format_verdict(evidence: Evidence, findings: Sequence[Finding], measures: Measures) -> str:
    identification = evidence.planned.identification
    kinds = list(dict.fromkeys(str(finding.kind) for finding in findings if finding.is_fault))
    if measures.biased and {*kinds} <= NON_CAUSES and evidence.has_few_failures:
        kinds.append(Status.BIASED)
    if kinds:
        return ", ".join(kinds)
    has_estimate, biased = measures.estimate is not None, measures.biased
    status = classify_status(
        (), valid=identification.valid, biased=biased, has_estimate=has_estimate
    )
    return f"{status} (oracle)" if identification.oracle and biased is False else status.value


def iterate_findings(
    study: Study, evidence: Evidence, *, explains_bias: bool = True
) -> Iterator[Finding]:
    """Yield the candidate's findings; without `explains_bias`, all but the causes of a bias."""
    identification, measures = evidence.planned.identification, evidence.measures
    replicates = len(evidence.estimates.failure)
    details: dict[str, Any] = {"replicates": replicates, "estimator": evidence.planned.estimator}
    yield from (*identification.findings, *evidence.diagnostics)
    if failures := evidence.failure_counts:
        # If every fit fails, the cause is more likely one of these keys than the sample size.
        keys = ("where", "family") if evidence.estimates.failure.all() else ()
        edits = filter_applicable(
            study, evidence.planned, (Remedy(remove_keys=(key,)) for key in keys)
        )
        failure_details = {
            "failures": failures,
            "detail": evidence.estimates.detail,
            "is_selective": not evidence.has_few_failures,
        }
        yield Finding(
            FlagKind.FAILED_FITS,
            Reason.FAILED_FITS,
            remedies=tuple(edits),
            details=details | failure_details,
            fault=sum(failures.values()) > MAX_HARMLESS_FAILURE_FRACTION * replicates,
        )
    has_exposure = all(item.kind != FlagKind.NO_EXPOSURE for item in identification.findings)
    if identification.valid is False and measures.biased is False and has_exposure:
        yield Finding(
            FlagKind.NO_VISIBLE_BIAS,
            Reason.NO_VISIBLE_BIAS,
            details=details | {"n": study.sampler.structure.n},
        )
    for term, target in evidence.targets.items():
        target_details = details | {"term": term, "measures": target.measures}
        if target.measures.missing_intervals and not (term and measures.missing_intervals):
            yield Finding(
                FlagKind.FAILED_FITS,
                Reason.MISSING_INTERVALS,
                details=target_details,
                fault=target.measures.missing_intervals
                > MAX_HARMLESS_FAILURE_FRACTION * replicates,
            )
        if target.measures.unstable:
            yield Finding(
                FlagKind.UNSTABLE, Reason.UNSTABLE, (term,) if term else (), details=target_details
            )
        if explains_bias and target.is_off_target and (term or not evidence.has_known_cause):
            explain = _explain_parameter_bias if term else _explain_effect_bias
            yield from explain(study, evidence, target)
        if not (term and measures.undercovers):
            yield from _check_coverage(study, evidence, target)


def _check_coverage(study: Study, evidence: Evidence, target: Target) -> Iterator[Finding]:
    """Flag narrow intervals. Beside a fault of the graph, only dependent rows are flagged."""
    measures, term = target.measures, target.term
    reason, coverage = Reason.UNDERCOVERAGE, measures.coverage
    if not measures.undercovers or measures.biased is None:
        return
    if measures.biased:
        if term or not evidence.planned.has_graph_fault or not _has_own_dependence(study):
            return
        covered_count, count = evidence.draws[term].compute_centered_coverage()
        if (
            measures.spread < 1e-9 * study.magnitude
            or bdtr(covered_count, count, _MIN_CENTERED_COVERAGE) >= 0.005
        ):
            return
        reason, coverage = Reason.MASKED_UNDERCOVERAGE, covered_count / count
    cause = diagnose_undercoverage(study, evidence.planned, term)
    details = {"term": term, "coverage": coverage}
    yield Finding(
        FlagKind.UNDERCOVERAGE, reason, remedies=cause.remedies, details=details, notes=(cause,)
    )


def _has_own_dependence(study: Study) -> bool:
    """Return whether the outcome's rows are dependent through something other than a confounder."""
    sampler, estimand = study.sampler, study.plan.estimand
    if not estimand or not (sampler.spec.groups or sampler.spec.is_temporal):
        return False
    names = sampler.find_ancestors([estimand.outcome]) - sampler.find_ancestors(estimand.exposures)
    nodes = [node for name, node in sampler.spec.nodes.items() if name in names]
    return any(
        node.per
        or any(item.lag for item in node.references)
        or any(isinstance(draw.source, Process) for draw in find_draws(node.equation))
        for node in nodes
    )


def _explain_effect_bias(study: Study, evidence: Evidence, target: Target) -> Iterator[Finding]:
    spec, planned, limit = study.sampler.spec, evidence.planned, target.limit
    estimator, identification = planned.estimator, planned.identification
    groups = find_fixed_effect_groups(spec, estimator)
    is_linear = estimator.regression and estimator.regression.response_family.is_least_squares
    # Where time cannot grow, groups keep their size, and so their incidental-parameter bias.
    has_fixed_size = depends_on_time(spec, estimator)
    is_incidental = groups and (has_feedback(spec, estimator) or (has_fixed_size and not is_linear))
    if is_incidental and not (
        limit and limit.is_inconsistent and (limit.kept or not has_fixed_size)
    ):
        if evidence.has_few_failures:
            details = {
                "bias": target.measures.bias or 0.0,
                "groups": groups,
                "has_feedback": has_feedback(spec, estimator),
            }
            yield Finding(FlagKind.SMALL_SAMPLE, Reason.INCIDENTAL_PARAMETERS, details=details)
        return
    if limit is None and identification.valid and evidence.has_few_failures:
        # The limit could not be simulated, so the equations decide.
        limit = Limit(*target.asymptotic_value, not is_correctly_specified(study, planned))
    if limit is None or not limit.is_inconsistent:
        yield from _explain_small_sample_bias(study, evidence, replace(target, limit=limit))
        return

    def build_finding(
        kind: FlagKind,
        reason: Reason,
        remedies: Iterator[Remedy],
        nodes: tuple[str, ...] = (),
        **extra: Any,
    ) -> Finding:
        applicable = tuple(islice(filter_applicable(study, planned, remedies), 2))
        details = {
            "limit": limit.value,
            "truth": target.truth.value,
            "estimator": estimator,
            "is_simulated": bool(target.limit),
            **extra,
        }
        return Finding(kind, reason, nodes, remedies=applicable, details=details)

    kept, proxies = limit.kept, identification.proxy_variables
    if kept or limit.is_due_to_selection:
        steps = (
            max(item.lag for item in estimator.references)
            if kept and kept.estimand is study.plan.estimand
            else 0
        )
        yield build_finding(
            FlagKind.SELECTION,
            Reason.SELECTED_POPULATION if kept else Reason.SELECTED_ROWS,
            iterate_selection_remedies(study, planned),
            kept=kept.effect.value if kept else None,
            steps=steps,
            where=planned.keys.get("where"),
            is_sole_cause=limit.is_due_to_selection,
        )
    yield from target.trend_violations
    is_staggered = has_staggered_adoption(study, planned)
    if limit.is_due_to_selection or (target.trend_violations and not is_staggered):
        return
    if proxies and not estimator.capabilities.corrects_measurement_error:
        yield build_finding(FlagKind.MEASUREMENT_ERROR, Reason.PROXY_VARIABLE, iter(()), proxies)
    elif omitted := identification.omitted_causes:
        remedies = [Remedy(add_terms=omitted)] if {*omitted} <= {*spec.columns} else []
        yield replace(
            build_finding(FlagKind.NONCOLLAPSIBLE, Reason.OMITTED_CAUSES, iter(remedies), omitted),
            fault=True,
        )
    elif identification.valid or target.match:
        reason = Reason.STAGGERED_ADOPTION if is_staggered else _diagnose_form(study, evidence)
        yield build_finding(
            FlagKind.MISSPECIFIED,
            reason,
            iterate_form_remedies(study, planned),
            proxies,
            kept=kept.effect.value if kept else None,
        )


def _diagnose_form(study: Study, evidence: Evidence) -> Reason:
    if has_varying_shape(study, evidence.planned):
        return Reason.NONPROPORTIONAL_HAZARDS
    formula = evidence.planned.estimator.formula
    assert formula
    predictors = [item for item in formula.references if item.role != "group"]
    decomposed = {item.name for item in predictors if item.group}
    if decomposed and any(item.name not in decomposed for item in predictors):
        return Reason.PARTIAL_DECOMPOSITION
    return Reason.FUNCTIONAL_FORM if formula.intercept else Reason.NO_INTERCEPT


def _explain_parameter_bias(study: Study, evidence: Evidence, target: Target) -> Iterator[Finding]:
    estimator, term, limit = evidence.planned.estimator, target.term, target.limit
    if limit is None:
        return
    kind, reason = FlagKind.MISSPECIFIED, Reason.MISSPECIFIED_PARAMETER
    if limit.is_due_to_selection:
        kind, reason = FlagKind.SELECTION, Reason.SELECTED_ROWS
    elif term.startswith("between(") and not estimator.capabilities.corrects_group_means:
        kind, reason = FlagKind.MEASUREMENT_ERROR, Reason.GROUP_MEAN_ERROR
    elif not limit.is_inconsistent:
        yield from _explain_small_sample_bias(study, evidence, target)
        return
    elif evidence.planned.identification.coefficient_meanings.get(term) == "neither":
        kind, reason = FlagKind.CONFOUNDING, Reason.CONFOUNDED_PARAMETER
    value = limit.value if limit.is_inconsistent else target.measures.estimate
    details = {"term": term, "limit": value, "truth": target.truth.value, "estimator": estimator}
    yield Finding(kind, reason, (term,), details=details)


def _explain_small_sample_bias(
    study: Study, evidence: Evidence, target: Target
) -> Iterator[Finding]:
    if target.limit and evidence.has_few_failures:
        estimator = evidence.planned.estimator
        details = {
            "term": target.term,
            "bias": target.measures.bias,
            "n": study.sampler.structure.n,
            "groups": find_fixed_effect_groups(study.sampler.spec, estimator),
            "estimator": estimator,
        }
        yield Finding(FlagKind.SMALL_SAMPLE, Reason.SMALL_SAMPLE, details=details)


def _summarize_statistic(
    evidence: Evidence, values: Array | None, use_mean: bool = False
) -> float | None:
    """Return the median, or the mean, of the finite `values` in the successful fits."""
    values = np.empty(0) if values is None else values[evidence.estimates.failure == 0]
    values = values[np.isfinite(values)]
    return float(values.mean() if use_mean else np.median(values)) if values.size else None


def _iterate_selection_frequencies(spec: Spec, evidence: Evidence) -> Iterator[SelectionFrequency]:
    inclusions, question = get_inclusion_statistics(evidence.estimates.statistics), spec.question
    roles = (
        classify_roles(spec.dag, question.exposures, question.outcome)
        if inclusions and question
        else {}
    )
    for name, values in inclusions.items():
        if (fraction := _summarize_statistic(evidence, values, use_mean=True)) is not None:
            yield SelectionFrequency(name, fraction, str(roles.get(name, "")))
