"""One analysis, as explicit stages: plan, replicate, truth, limit, classify and repair."""

import math
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import scipy

from truedag.errors import find_closest_name, suggest_closest_name
from truedag.estimand.definition import Estimand
from truedag.estimation.estimates import Estimates
from truedag.graph import dagitty
from truedag.language.values import Factor
from truedag.messages import analysis_notes
from truedag.parallel import Workers, limit_blas_threads
from truedag.simulation.effect import Effect, compute_true_effect
from truedag.simulation.sampler import Sampler
from truedag.simulation.streams import RandomStreams
from truedag.simulation.true_curves import compute_true_curves
from truedag.spec.limits import MAX_REPLICATES, MAX_STUDY_ROWS, validate_integer
from truedag.spec.model import Spec
from truedag.spec.serialization import to_plain_document
from truedag.study.classification import classify_candidate, list_recovery_results
from truedag.study.comparisons import (
    add_comparison_flags,
    compute_aic_win_fractions,
)
from truedag.study.context import Study
from truedag.study.evaluation import investigate_bias, measure_candidate
from truedag.study.evidence import EFFECT_TERM, Draws, Evidence, collect_draws
from truedag.study.noise_cache import NoiseCache
from truedag.study.plan import AnalysisPlan, plan_simulation, resolve_row_count
from truedag.study.recommendation import advise_without_solution, find_best_candidate, format_call
from truedag.study.records import AnalysisRecord, CandidateResult
from truedag.study.repair import RepairSearch
from truedag.study.results import add_curves, build_suggestion, build_truth_record, list_notes
from truedag.study.runner import ReplicateRunner
from truedag.version import VERSION

# The packages on which a seeded result depends.
LIBRARY_VERSIONS = {"truedag": VERSION, "numpy": np.__version__, "scipy": scipy.__version__}


def resolve_study_size(spec: Spec, n: int | None, replicates: int | None) -> tuple[int, int]:
    """Return `n` and `replicates`, or by default the spec's, checked against the size limits."""
    n = resolve_row_count(spec, n)
    replicates = spec.replicates if replicates is None else replicates
    max_replicates = min(MAX_REPLICATES, MAX_STUDY_ROWS // n)
    return n, validate_integer("replicates", replicates, 2, max_replicates)


def run_analysis(
    spec: Spec,
    n: int | None,
    replicates: int | None,
    seed: int,
    workers: Workers,
    reference_estimand: Estimand | None = None,
    noise_cache: NoiseCache | None = None,
) -> AnalysisRecord:
    """Plan and run the analysis of `spec`; see `plan_simulation` and `run_analysis_plan`."""
    n, replicates = resolve_study_size(spec, n, replicates)
    with limit_blas_threads():
        sampler = Sampler(spec, n)
        plan = plan_simulation(sampler, reference_estimand)
        return run_analysis_plan(sampler, plan, replicates, seed, workers, noise_cache=noise_cache)


def run_analysis_plan(
    sampler: Sampler,
    plan: AnalysisPlan,
    replicates: int,
    seed: int,
    workers: Workers,
    *,
    repair: bool = True,
    preview: bool = False,
    estimates: Mapping[str, Estimates] | None = None,
    noise_cache: NoiseCache | None = None,
) -> AnalysisRecord:
    """Run every stage after planning.

    Parameters
    ----------
    sampler
        The model, compiled for the study's n.
    plan
        The estimand and the candidates.
    replicates
        The number of data sets.
    seed
        The seed of every stage's random streams.
    workers
        Where the replicates run.
    repair
        Whether to search for a sound edit if no candidate is sound.
    preview
        Whether to skip retests, simulated limits, curves and repairs. A bias then has a cause only
        if the graph gives one.
    estimates
        The result of the replication stage, if the caller has run it.
    noise_cache
        Random numbers shared with other studies.
    """
    spec, estimand, study = (
        sampler.spec,
        plan.estimand,
        Study(sampler, plan, replicates, seed, workers, preview),
    )
    # Replicate. Beside other threads, the truth's first batch runs now, as it often suffices.
    runner = ReplicateRunner(
        sampler, plan.candidates, seed, tuple(spec.recover), noise_cache=noise_cache
    )
    max_rows, first_truth = min(max(2_000_000, sampler.structure.n * replicates), 30_000_000), None
    if estimand and not (estimates or spec.functions) and workers.thread_count > 1:
        first_truth = ThreadPoolExecutor(1, "truedag").submit(
            compute_true_effect, sampler, estimand, seed, math.inf, max_rows
        )
    estimates = estimates or runner.run(replicates, workers)
    absent_terms = _check_recovery_terms(runner, estimates)
    draws = {name: collect_draws(item) for name, item in estimates.items()}
    # Truth.
    effect = first_truth.result() if first_truth else None
    if estimand:
        precision = _choose_truth_precision(draws.values(), replicates)
        if not (effect and effect.settled and effect.mcse <= precision):
            effect = compute_true_effect(sampler, estimand, seed, precision or None, max_rows)
        study.truths[EFFECT_TERM] = effect
    study.truths |= {term: Effect(value) for term, value in spec.recover.items()}
    study.magnitude, prevalence = _estimate_outcome_scale(sampler, estimand, effect, seed)
    # Measure, retest and limit.
    evidence = {
        name: investigate_bias(
            study, measure_candidate(study, planned, estimates[name], draws[name])
        )
        for name, planned in plan.candidates.items()
    }
    # Classify.
    candidates = _classify_candidates(study, evidence)
    recovery = tuple(row for item in evidence.values() for row in list_recovery_results(item))
    truth = build_truth_record(study, estimand) if estimand else None
    notes = list_notes(study, evidence, candidates, truth, prevalence)
    if absent_terms:
        notes.append(analysis_notes.describe_absent_terms(absent_terms))
    # Repair.
    best = find_best_candidate(candidates, evidence)
    recommended = best.name if best else None
    search, suggestion = RepairSearch(study, "suggested"), None
    while search.name in evidence:
        search.name += "′"
    repair = repair and not preview
    is_solved = best and not evidence[best.name].is_borderline
    solution = search.run([*evidence.values()]) if repair and estimand and not is_solved else None
    if study.rejected_keys:  # the hints that have just failed are withdrawn
        candidates = _classify_candidates(study, evidence)
    candidates = tuple(add_curves(study, item, plan.candidates[item.name]) for item in candidates)
    if solution:
        repaired, origin = solution
        if not (best and repaired.is_borderline):
            best = suggestion = build_suggestion(study, repaired, origin)
            evidence[search.name] = repaired
            notes.append(analysis_notes.describe_suggestion(search.name, origin, recommended))
    if best:
        advice = analysis_notes.format_use_advice(
            format_call(evidence[best.name]),
            best.status,
            is_borderline=evidence[best.name].is_borderline,
        )
    else:
        advice = advise_without_solution(
            plan, candidates, evidence, search.attempts if repair else None
        )
    return AnalysisRecord(
        versions=LIBRARY_VERSIONS,
        spec=to_plain_document(spec),
        title=spec.title,
        seed=seed,
        n=sampler.structure.n,
        replicates=replicates,
        truth=truth,
        recommended=recommended,
        advice=advice,
        notes=tuple(notes),
        candidates=candidates,
        recovery=recovery,
        graph=dagitty.format_dagitty(spec.dag),
        lagged=spec.lagged_edges,
        suggestion=suggestion,
        attempts=tuple(search.attempts),
        true_curves=compute_true_curves(sampler, estimand, seed)
        if estimand and not preview
        else (),
        solved_params={name: float(np.asarray(spec.params[name])) for name in spec.solved_params},
        draws={
            (name, term): item.draws[term]
            for name, item in evidence.items()
            for term in item.targets
            if term in item.draws
        },
    )


def _classify_candidates(
    study: Study, evidence: Mapping[str, Evidence]
) -> tuple[CandidateResult, ...]:
    aic_wins = compute_aic_win_fractions(study.sampler, evidence)
    results = [
        classify_candidate(study, item, aic_wins.get(name)) for name, item in evidence.items()
    ]
    return add_comparison_flags(study.sampler, evidence, results)


def _choose_truth_precision(draws: Iterable[Draws], replicates: int) -> float:
    """Return the Monte Carlo error of the truth that the most precise candidate allows, or 0."""
    sds = (item[EFFECT_TERM].median_and_robust_sd[1] for item in draws if EFFECT_TERM in item)
    # A third of the study's own Monte Carlo error, or far below any bias that is flagged.
    relative_precision = max(1 / (3 * math.sqrt(replicates)), 0.003)
    return min((sd for sd in sds if sd > 0), default=0.0) * relative_precision


def _check_recovery_terms(runner: ReplicateRunner, estimates: Mapping[str, Estimates]) -> list[str]:
    """Return the terms of [recover] that no candidate has, or raise if one looks misspelled."""
    spec, results = runner.sampler.spec, estimates.values()
    absent = [term for term in spec.recover if not any(term in item.terms for item in results)]
    if not absent or not all((item.failure == 0).any() for item in results):
        return []
    all_terms = replace(runner, terms=("*",)).run(2, Workers(1)).values()
    choices = [term for item in all_terms for term in item.terms if term not in spec.recover]
    has_no_target = not spec.question and len(absent) == len(spec.recover)
    for term in absent:
        if has_no_target or find_closest_name(term, choices):
            message, hint = f"no candidate has the term {term}", suggest_closest_name(term, choices)
            raise spec.source_map.build_error(("recover", term), message, hint)
    return absent


def _estimate_outcome_scale(
    sampler: Sampler, estimand: Estimand | None, effect: Effect | None, seed: int
) -> tuple[float, float | None]:
    """Return the outcome's mean absolute value and, if it is binary, its prevalence."""
    if estimand is None:
        return 1.0, None
    outcome, n = estimand.outcome, sampler.structure.n
    is_binary = sampler.variable_types[outcome].is_binary
    if is_binary and effect and effect.means:
        return 1.0, sum(effect.means) / 2
    streams = RandomStreams(seed, n, 0, max(1, 20_000 // n) if is_binary else 1)
    column = sampler.sample_batch(streams, [outcome], observed=False).columns[outcome]
    if isinstance(column, Factor):
        return 1.0, None
    magnitude = float(np.abs(column).mean()) if estimand.scale == "difference" else 1.0
    return magnitude, float(column.mean()) if is_binary else None
