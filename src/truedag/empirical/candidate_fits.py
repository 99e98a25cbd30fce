"""Each candidate's estimate on real data, with the graph's verdict."""

import math
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from truedag.empirical import inference
from truedag.empirical.column_binding import BoundData, bind_columns
from truedag.empirical.data_estimand import build_data_estimand, build_estimand_record
from truedag.empirical.design_checks import check_design, select_dependence_se
from truedag.empirical.inference import to_scalar
from truedag.empirical.pipeline import check_response_order, describe_default_family, fit_candidate
from truedag.empirical.records import CandidateFit, FitRecord, Sensitivity
from truedag.empirical.sensitivity import assess_effect
from truedag.errors import format_list
from truedag.estimation.batch import Batch
from truedag.estimation.design.absorption import select_absorbed_term
from truedag.estimators.base import EFFECT, Estimator
from truedag.flags import FlagKind
from truedag.io.column_parsing import to_factor
from truedag.io.options import ReadOptions
from truedag.language.values import Factor, is_missing
from truedag.messages.design_advice import format_design_advice
from truedag.messages.findings import format_finding
from truedag.parallel import limit_blas_threads
from truedag.spec.model import Spec
from truedag.spec.serialization import to_plain_document
from truedag.study.plan import AnalysisPlan, PlannedCandidate, build_analysis_plan

_MAX_REPORTED_LEVELS = 30


def fit_candidates(spec: Spec, source: Any, seed: int, options: ReadOptions) -> FitRecord:
    """Fit each candidate of `spec` to the table `source`, and check it against the graph.

    `seed` is for the stochastic estimators.
    """
    if spec.question is None and not spec.candidates:
        hint = "Name an exposure and an outcome, in the spec or with --exposure and --outcome."
        raise spec.source_map.build_error((), "a fit needs a [question] or [candidates]", hint)
    listed = {item.name for candidate in spec.candidates.values() for item in candidate.references}
    bound = bind_columns(spec, source, options, [name for name in spec.nodes if name in listed])
    spec = bound.spec
    data = replace(bound.data, batch=replace(bound.batch, seed=seed))
    bound = replace(bound, data=data)
    estimand = build_data_estimand(bound) if spec.question else None
    plan, notes = build_analysis_plan(spec, bound.variable_types, estimand), [*data.notes]
    with limit_blas_threads():
        fits = [_fit_planned(bound, planned, notes) for planned in plan.candidates.values()]
    used = [
        item.name
        for p in plan.candidates.values()
        for item in p.estimator.references
        if item.role != "onset"
    ]
    if incomplete := bound.list_unexplained_missing(used):
        notes.append(
            f"The verdicts assume that values of {format_list(incomplete)} are missing by chance "
            "alone. If they are not, give the cause with the node's key missing."
        )
    return FitRecord(
        title=spec.title,
        data=data.file,
        rows=data.rows,
        missing=data.count_missing_by_column(used),
        seed=seed,
        estimand=build_estimand_record(bound, estimand) if estimand else None,
        candidates=tuple(fits),
        notes=tuple(notes),
        advice=_format_advice(plan, fits),
        spec=to_plain_document(spec),
        read_options={key: value for key, value in vars(options).items() if value is not None},
    )


def _fit_planned(bound: BoundData, planned: PlannedCandidate, notes: list[str]) -> CandidateFit:
    """Fit one candidate, appending any notes about it to `notes`."""
    candidate, estimator, check = planned.candidate, planned.estimator, planned.identification
    result = CandidateFit(
        name=candidate.name,
        formula=candidate.call_text,
        method=estimator.name,
        valid=check.valid,
        flags=tuple(map(format_finding, check.findings)),
        adjusted=check.adjusted,
        proposed=candidate.proposed,
    )
    batch, regression = bound.batch, estimator.regression
    if absent := {
        item.name: None for item in estimator.references if item.name not in batch.columns
    }:
        return replace(result, failure=f"the data have no column for {format_list(absent)}")
    terms, dependence_se = (
        _select_reported_terms(estimator, batch),
        select_dependence_se(bound, check.estimand),
    )
    check_response_order(estimator, bound.data)
    fitted = fit_candidate(candidate, estimator, batch, check.estimand, terms, dependence_se)
    estimates, draws = fitted.estimates, fitted.draws
    notes += [f"{candidate.name}: {note}" for note in fitted.notes]
    if bound.spec.source_graph:
        notes += [n for n in describe_default_family(candidate, estimator, batch) if n not in notes]
    result = replace(
        result,
        formula=fitted.candidate.call_text,
        family=regression.family if regression else None,
        errors=(fitted.candidate.table if fitted.candidate is not candidate else regression).se
        if regression
        else None,
        rows=int(estimates.row_counts[0]),
        dropped=bound.data.rows - int(estimates.row_counts[0]),
    )
    if cause := inference.describe_failure(estimates):
        return replace(result, failure=cause)
    design_findings = check_design(bound, estimator, check.estimand) if check.estimand else ()
    result = replace(
        result,
        flags=(*result.flags, *map(format_finding, (*fitted.findings, *design_findings))),
        coefficient=to_scalar(estimates.coefficient),
        aic=to_scalar(estimates.aic),
        terms=inference.summarize_terms(estimates.terms, draws),
        statistics={
            name: to_scalar(get_values) for name, get_values in estimates.statistics.items()
        },
        curves=fitted.compute_curves(),
        draws=draws,
    )
    if estimates.effect is None or check.estimand is None:
        return result
    effect = inference.summarize_estimate(EFFECT, estimates.effect, (draws or {}).get(EFFECT))
    model = fitted.model if estimator.capabilities.plain_regression else None
    frequency = _measure_outcome_frequency(bound, check.estimand.outcome)
    sensitivity = assess_effect(estimates.effect, check.estimand, model, frequency)
    is_ratio = check.estimand.scale != "difference" and effect.estimate is not None
    return replace(
        result, estimate=effect.estimate, se=effect.se, low=effect.low, high=effect.high,
        p=effect.p, ess=effect.ess, rhat=effect.rhat, **asdict(sensitivity or Sensitivity()),
        ratio=math.exp(min(effect.estimate or 0, 700)) if is_ratio else None,
    )  # fmt: skip


def _measure_outcome_frequency(bound: BoundData, outcome: str) -> float:
    """Return the fraction of rows with a binary outcome or an event; 1 for any other outcome."""
    columns = bound.batch.columns
    column = columns.get(f"{outcome}_event", columns.get(outcome, np.full((1, 1), np.nan)))
    values = (column.codes if isinstance(column, Factor) else column)[~is_missing(column)]
    return float(np.mean(values == 1)) if len(values) and values.max() <= 2 else 1.0


def _select_reported_terms(estimator: Estimator, batch: Batch) -> list[str]:
    """Select every term, except the dummies of a factor that is large enough to absorb."""
    formula = estimator.formula
    factor = select_absorbed_term(formula, batch, (), ()) if formula else None
    levels = to_factor(batch.columns[factor.references[0].name]).levels if factor else ()
    is_absorbed = len(levels) > _MAX_REPORTED_LEVELS
    return [term.name for term in formula.terms] if formula and is_absorbed else ["*"]


def _format_advice(plan: AnalysisPlan, fits: list[CandidateFit]) -> str:
    """Advise from the verdicts alone, since choosing by estimates would invalidate inference."""
    if plan.proposals is None:
        return ""
    usable = [c for c in fits if not (c.faults or c.failure)]
    sentences = []
    trend_based = [c.name for c in usable if c.valid and _extrapolates_over_time(plan.spec, c)]
    if sound := [c.name for c in usable if c.valid and c.name not in trend_based]:
        sentences.append(f"If the graph and the formula are right, {_format_claim(sound)}.")
    if restricted := [name for name in sound if plan.candidates[name].identification.drops_rows]:
        sentences.append(
            f"For {format_list(restricted)}, that is among the rows kept; in others it may differ."
        )
    estimators = {c.name: plan.candidates[c.name].estimator for c in usable if c.valid is None}
    if assumed := [k for k, v in estimators.items() if v.capabilities.identified_by_assumptions]:
        sentences.append(f"If trends are parallel, which no graph shows, {_format_claim(assumed)}.")
    if trend_based:
        sentences.append(
            "If the graph and the formula are right, and the groups' trends are parallel, "
            f"{_format_claim(trend_based)}."
        )
    if sentences:
        return " ".join(sentences)
    if valid := [c.name for c in fits if c.valid and c.rows]:
        return f"The graph allows {format_list(valid)}, once the faults above are fixed."
    return format_design_advice(plan.proposals.suggest_alternative_design())


def _extrapolates_over_time(spec: Spec, fit: CandidateFit) -> bool:
    """Return whether time and a group determine the exposure, as in a difference in differences."""
    temporal = spec.dag.find_descendants(["time"]) if "time" in spec.dag.nodes else frozenset()
    determining = (flag.nodes for flag in fit.flags if flag.kind is FlagKind.EXTRAPOLATION)
    return any(len(nodes) > 1 and not temporal.isdisjoint(nodes) for nodes in determining)


def _format_claim(names: list[str]) -> str:
    return f"{format_list(names)} {'estimates' if len(names) == 1 else 'estimate'} this effect"
