"""The planning stage: the estimand, the candidates and the graph's verdict on each."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from truedag.errors import ErrorCollector, TruedagError
from truedag.estimand.definition import Estimand
from truedag.estimators.base import Estimator
from truedag.identification.check import (
    IdentificationResult,
    check_identification,
    check_oracle_variables,
)
from truedag.identification.default_candidates import CandidateProposer
from truedag.identification.estimand_graph import build_estimand_graph
from truedag.language.syntax import Pi
from truedag.simulation.counterfactual import build_estimand
from truedag.simulation.sampler import Sampler
from truedag.spec.candidates import Candidate, bind_candidate, parse_candidate
from truedag.spec.equations import build_literal, find_equation_references
from truedag.spec.exposure_terms import substitute_exposure_terms
from truedag.spec.limits import MAX_CELLS, MAX_ROWS, validate_integer
from truedag.spec.model import Spec
from truedag.spec.schema import CandidateTable
from truedag.spec.variable_types import VariableType
from truedag.study.selection_weights import is_inverse_probability


@dataclass(frozen=True)
class PlannedCandidate:
    """A candidate, its bound estimator, and the graph's verdict on it."""

    candidate: Candidate
    estimator: Estimator
    identification: IdentificationResult

    @property
    def keys(self) -> dict[str, Any]:
        """The candidate's explicitly set keys, as an entry of [candidates]."""
        return self.candidate.table.model_dump(exclude_unset=True)

    @property
    def has_graph_fault(self) -> bool:
        """Whether the graph already explains why the candidate would be biased."""
        result = self.identification
        return result.valid is False or any(finding.is_fault for finding in result.findings)


@dataclass(frozen=True)
class AnalysisPlan:
    """The checked candidates for one question, from which simulations and real-data fits start.

    Attributes
    ----------
    spec
        The model.
    variable_types
        The types that select each candidate's default family.
    estimand, proposals
        None if the spec only recovers parameters.
    candidates
        By name.
    """

    spec: Spec
    variable_types: Mapping[str, VariableType]
    estimand: Estimand | None
    proposals: CandidateProposer | None
    candidates: Mapping[str, PlannedCandidate] = field(default_factory=dict)
    _planned_by_keys: dict[str, PlannedCandidate] = field(
        default_factory=dict, init=False, repr=False
    )

    def plan_candidate(self, candidate: Candidate) -> PlannedCandidate:
        """Bind `candidate` to the variables, and check it on the graph."""
        estimator = bind_candidate(candidate, self.variable_types, self.spec.columns)
        if self.proposals:
            result = check_identification(self.proposals.estimand_graph, estimator)
            weights = estimator.regression.weights if estimator.regression else None
            if weights and not result.valid and is_inverse_probability(self.spec, weights):
                result = self._check_without_selection(candidate)
        else:
            notes = check_oracle_variables(self.spec, estimator)
            result = IdentificationResult(None, findings=notes, oracle=bool(notes))
        return PlannedCandidate(candidate, estimator, result)

    def _check_without_selection(self, candidate: Candidate) -> IdentificationResult:
        """Check a candidate whose weights restore the unselected population, on that population."""
        assert self.estimand
        spec = replace(self.spec, select=None)
        estimator = bind_candidate(
            candidate.replace_keys(weights=None), self.variable_types, spec.columns
        )
        result = check_identification(
            build_estimand_graph(spec, self.variable_types, self.estimand), estimator
        )
        estimand = replace(result.estimand, weighted=True) if result.estimand else None
        return replace(result, estimand=estimand, drops_rows=True)

    def parse_keys(self, keys: Mapping[str, Any], name: str = "") -> Candidate:
        """Parse generated candidate `keys` as the spec would parse a listed candidate."""
        spec, question = self.spec, self.spec.question
        params = {key: build_literal(value) for key, value in spec.params.items()}
        rewrite_formula = (
            partial(
                substitute_exposure_terms,
                exposures=question.exposures,
                nodes=spec.nodes,
                variable_types=spec.variable_types,
            )
            if question
            else None
        )
        constants = {} if "pi" in spec.variable_types else {"pi": Pi()}
        return parse_candidate(
            name,
            CandidateTable(**keys),
            params,
            constants=constants,
            rewrite_formula=rewrite_formula,
        )

    def plan_keys(self, keys: Mapping[str, Any], name: str = "") -> PlannedCandidate:
        """Parse, bind and check the candidate with these `keys`."""
        if (cache_key := repr((keys, name))) not in self._planned_by_keys:
            self._planned_by_keys[cache_key] = self.plan_candidate(self.parse_keys(keys, name))
        return self._planned_by_keys[cache_key]

    def add_candidate(self, *candidates: Candidate) -> AnalysisPlan:
        """Return this plan with further candidates, raising the errors of all of them together."""
        planned, errors = dict(self.candidates), ErrorCollector()
        for candidate in candidates:
            with errors.collect_errors():
                planned[candidate.name] = self.plan_candidate(candidate)
        errors.raise_errors()
        return replace(self, candidates=planned)


def resolve_row_count(spec: Spec, n: int | None) -> int:
    """Return `n`, or by default the spec's, after checking it against the size limits."""
    max_rows = min(MAX_ROWS, MAX_CELLS // len(spec.nodes))
    return validate_integer("n", spec.n if n is None else n, 1, max_rows)


def plan_simulation(sampler: Sampler, reference_estimand: Estimand | None = None) -> AnalysisPlan:
    """Plan the analysis of the sampler's spec.

    `reference_estimand` supplies the default contrast and scale, so that the cells of a sweep
    share them.
    """
    spec = sampler.spec
    if spec.question is None and not (spec.recover and spec.candidates):
        message = "an analysis needs a [question], or [recover] with [candidates]"
        hint = "Name an exposure and an outcome, in the spec or with --exposure and --outcome."
        raise spec.source_map.build_error((), message, hint)
    estimand = build_estimand(sampler) if spec.question else None
    if estimand and reference_estimand and spec.question:
        contrasts = (estimand if spec.question.table.contrast else reference_estimand).contrasts
        estimand = replace(estimand, contrasts=contrasts, scale=reference_estimand.scale)
    return build_analysis_plan(spec, sampler.variable_types, estimand)


def build_analysis_plan(
    spec: Spec, variable_types: Mapping[str, VariableType], estimand: Estimand | None
) -> AnalysisPlan:
    """Plan the spec's candidates for `estimand`, with the proposed ones if the spec asks for them.

    Raises
    ------
    TruedagError
        If there is no candidate, or one cannot be bound to `variable_types`.
    """
    candidates, proposals = dict(spec.candidates), None
    if estimand and estimand.effect == "indirect":
        message = "no single regression estimates an indirect effect"
        hint = 'Set effect = "natural_indirect" with a mediator; model.effect gives the indirect.'
        raise spec.source_map.build_error(("question", "effect"), message, hint)
    if estimand:
        variable_types = _drop_mediating_trials(spec, variable_types, estimand)
        proposals = CandidateProposer(build_estimand_graph(spec, variable_types, estimand))
    if proposals and spec.propose:
        for name, keys in proposals.propose_candidates().items():
            candidate = parse_candidate(
                name + " (proposed)" * (name in candidates), CandidateTable(**keys), proposed=True
            )
            if all(candidate.call_text != other.call_text for other in candidates.values()):
                candidates[candidate.name] = candidate
    if not candidates:
        raise TruedagError("there are no candidates", hint="Add some under [candidates].")
    plan = AnalysisPlan(spec, variable_types, estimand, proposals)
    return plan.add_candidate(*candidates.values())


def _drop_mediating_trials(
    spec: Spec, variable_types: Mapping[str, VariableType], estimand: Estimand
) -> Mapping[str, VariableType]:
    """Type a binomial outcome as a count if its trials, which a fit conditions on, mediate."""
    outcome_type = variable_types[estimand.outcome]
    if outcome_type.trials is None or estimand.effect == "direct":
        return variable_types
    mediators = spec.dag.find_descendants(estimand.exposures) - {*estimand.exposures}
    references = find_equation_references(outcome_type.trials)
    if mediators.isdisjoint(reference.name for reference in references):
        return variable_types
    return {**variable_types, estimand.outcome: replace(outcome_type, trials=None)}
