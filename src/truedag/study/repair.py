"""The repair stage: a search, by simulation, for a sound edit of the candidates.

Each attempt passes three tests of rising cost: the graph's check, a screening run on an eighth of
the replicates, and the full study. The faults of a failed attempt give the next edits.
"""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import chain, count, islice

from truedag.errors import TruedagError
from truedag.flags import Finding, FlagKind, Remedy
from truedag.study.classification import iterate_findings
from truedag.study.context import Study
from truedag.study.evaluation import investigate_bias, measure_candidate
from truedag.study.evidence import EFFECT_TERM, Evidence
from truedag.study.formula_edits import CandidateKeys, apply_remedy, normalize_keys
from truedag.study.other_estimands import compute_kept_effect, is_close
from truedag.study.plan import PlannedCandidate
from truedag.study.records import RepairAttempt
from truedag.study.remedies import (
    diagnose_undercoverage,
    filter_applicable,
    iterate_form_remedies,
    iterate_selection_remedies,
)
from truedag.study.specification import find_evident_terms, is_correctly_specified

_BUDGET_FACTOR = 3.5  # of the study's work, which leaves room for wider formulas
_MIN_SCREENING_REPLICATES = 150
_MIN_UNSCREENED_ATTEMPTS = 3
_MAX_GRAPH_CHECKS = 60
_MAX_DESIGNS = 8
_MAX_ALTERNATIVES = 6
_MAX_STARTS = 4
_INHERITED_KEYS = ("se",)


@dataclass(frozen=True, order=True)
class _Edit:
    """A queued candidate. The lowest `distance` from a listed one is tried first."""

    distance: float
    sequence: int
    keys: CandidateKeys = field(compare=False)
    origin: str | None = field(compare=False)
    needs_form: bool = field(compare=False)  # whether its functional form is still unexamined


@dataclass
class RepairSearch:
    """A best-first search over edits.

    Attributes
    ----------
    study
        The analysis, whose `extra_replicates` the budget limits.
    name
        The name that the suggestion will have.
    attempts
        The simulated edits that were not sound.
    """

    study: Study
    name: str
    attempts: list[RepairAttempt] = field(default_factory=list)
    _queue: list[_Edit] = field(default_factory=list)
    _seen: list[CandidateKeys] = field(default_factory=list)
    _simulated_count: int = 0
    _counter: Iterator[int] = field(default_factory=count)

    def run(self, listed: Sequence[Evidence]) -> tuple[Evidence, str | None] | None:
        """Return a sound candidate and the name of the listed one that it repairs, or None."""
        study = self.study
        self._seed_queue(listed)
        # A replicate costs its draws, about as much as one fit, and a fit per candidate.
        budget = _BUDGET_FACTOR * study.replicates * (1 + len(listed)) / 2
        screening_count = max(_MIN_SCREENING_REPLICATES, study.replicates // 8)
        # A study too small for screening is cheap, and its limit has used much of the budget.
        min_attempts = 1 if 2 * screening_count <= study.replicates else _MIN_UNSCREENED_ATTEMPTS
        borderline = None
        for _ in range(_MAX_GRAPH_CHECKS):
            remaining = budget - study.extra_replicates
            if not self._queue or (
                self._simulated_count >= min_attempts and remaining < study.replicates
            ):
                break
            edit = heapq.heappop(self._queue)
            try:
                evidence = self._try_edit(edit, screening_count)
            except TruedagError:  # the estimator refuses this combination of keys
                continue
            if evidence and not evidence.is_borderline:
                return evidence, edit.origin
            if evidence and not borderline:
                borderline = evidence, edit.origin
        return borderline

    def _seed_queue(self, listed: Sequence[Evidence]) -> None:
        editable = [
            item
            for item in listed
            if item.planned.estimator.formula
            and item.planned.identification.estimand
            and not item.planned.identification.oracle
        ]
        self._seen += [normalize_keys(item.planned.keys) for item in editable]
        editable.sort(
            key=lambda item: (
                item.planned.has_graph_fault,
                bool(item.measures.biased),
                len(item.planned.identification.findings),
            )
        )
        for rank, evidence in enumerate(editable[:_MAX_STARTS]):
            start = _Edit(
                rank / 2, 0, evidence.planned.keys, evidence.planned.candidate.name, False
            )
            self._queue_remedies(start, evidence.planned, evidence)
        inherited = {
            key: value
            for item in editable[:1]
            for key, value in item.planned.keys.items()
            if key in _INHERITED_KEYS
        }
        assert self.study.plan.proposals
        for rank, keys in enumerate(
            islice(self.study.plan.proposals.iterate_designs(), _MAX_DESIGNS)
        ):
            self._queue_edit({**keys, **inherited}, 1.75 + rank, None, needs_form=True)

    def _queue_edit(
        self, keys: CandidateKeys, distance: float, origin: str | None, *, needs_form: bool
    ) -> None:
        if normalize_keys(keys) not in self._seen:
            heapq.heappush(
                self._queue, _Edit(distance, next(self._counter), keys, origin, needs_form)
            )

    def _try_edit(self, edit: _Edit, screening_count: int) -> Evidence | None:
        """Return the evidence on `edit` if it is sound, and queue the edits that it suggests."""
        study = self.study
        if normalize_keys(edit.keys) in self._seen:
            return None
        planned = study.plan.plan_keys(edit.keys, self.name)
        is_decidable = (
            planned.identification.valid or planned.estimator.capabilities.identified_by_assumptions
        )
        is_valid = is_decidable and not planned.has_graph_fault
        if is_valid and edit.needs_form:
            # The form that the equations imply goes before the plain formula.
            remedy = replace(
                self._find_evident_weights(planned), add_terms=find_evident_terms(study, planned)
            )
            if any(filter_applicable(study, planned, [remedy], probes=False)):
                self._queue_edit(
                    apply_remedy(edit.keys, remedy), edit.distance, edit.origin, needs_form=False
                )
                self._queue_edit(edit.keys, edit.distance + 1.5, edit.origin, needs_form=False)
                return None
        self._seen.append(normalize_keys(edit.keys))
        if not is_valid or planned.identification.oracle:
            self._queue_remedies(edit, planned, None)
            return None
        self._simulated_count += 1
        if 2 * screening_count <= study.replicates:
            evidence = measure_candidate(
                study, planned, study.simulate_candidate(planned, screening_count, "screening")
            )
            if self._record_faults(edit, evidence):
                return None
        estimates = study.simulate_candidate(
            planned, study.replicates, "data", tuple(study.sampler.spec.recover)
        )
        evidence = investigate_bias(
            study, measure_candidate(study, planned, estimates), explains=False
        )
        if self._record_faults(edit, evidence):
            return None
        if evidence.is_borderline:
            self._queue_remedies(edit, planned, evidence)
        return evidence

    def _find_evident_weights(self, planned: PlannedCandidate) -> Remedy:
        """Return the weights that undo `select` if it changes the effect, or else an empty edit."""
        truth = self.study.truths[EFFECT_TERM]
        remedies = iterate_selection_remedies(self.study, planned)
        if not truth.exact and (
            remedy := next((item for item in remedies if "weights" in item.set_keys), None)
        ):
            kept = compute_kept_effect(self.study, planned, 2 * truth.mcse)
            if kept and not is_close(truth.value, truth.mcse, kept.effect, 0.0):
                return remedy
        return Remedy()

    def _record_faults(self, edit: _Edit, evidence: Evidence) -> bool:
        """Record the attempt and queue its remedies if it is not sound; return whether so."""
        kinds = [
            str(item.kind)
            for item in iterate_findings(self.study, evidence, explains_bias=False)
            if item.is_fault
        ]
        kinds += ["biased"] * any(target.is_off_target for target in evidence.targets.values())
        if not kinds and evidence.measures.biased is False:
            return False
        faults = tuple(dict.fromkeys(kinds)) or ("bias unknown",)
        self.attempts.append(RepairAttempt(evidence.planned.candidate.call_text, faults))
        if not is_correctly_specified(self.study, evidence.planned):  # else it fixed its own fault
            self.study.rejected_keys.append(normalize_keys(edit.keys))
        self._queue_remedies(edit, evidence.planned, evidence)
        return True

    def _queue_remedies(
        self, edit: _Edit, planned: PlannedCandidate, evidence: Evidence | None
    ) -> None:
        """Queue the preferred remedy of every fault together, and then each alternative."""
        findings: Iterable[Finding] = planned.identification.findings
        if evidence:
            findings = iterate_findings(self.study, evidence, explains_bias=False)
        options = [finding.remedies for finding in findings if finding.is_fault]
        is_on_target = False
        if any(item.kind == FlagKind.SELECTION for item in planned.identification.findings):
            for remedy in iterate_selection_remedies(self.study, planned):
                self._queue_edit(
                    apply_remedy(edit.keys, remedy), edit.distance + 2, edit.origin, needs_form=True
                )
        if evidence and not planned.has_graph_fault:
            target = evidence.targets[EFFECT_TERM]
            is_on_target = not (target.is_off_target or target.is_borderline)
            if not is_on_target:
                options.append(self._list_bias_remedies(planned))
            elif evidence.measures.undercovers:  # a wrong form also invalidates standard errors
                for remedy in self._list_bias_remedies(planned)[:1]:
                    self._queue_edit(
                        apply_remedy(edit.keys, remedy),
                        edit.distance + 1.5,
                        edit.origin,
                        needs_form=False,
                    )
            if evidence.has_borderline_coverage:
                options.append(diagnose_undercoverage(self.study, planned).remedies)
        options = [remedies for remedies in options if remedies]
        # With only its standard errors wrong, a candidate is one step from sound.
        distance = edit.distance + (-0.25 if is_on_target else 1.0)
        for index, alternatives in enumerate(options):
            others = [remedies[0] for remedies in (*options[:index], *options[index + 1 :])]
            for rank, remedy in enumerate(alternatives):
                keys = reduce(apply_remedy, (*others, remedy), edit.keys)
                self._queue_edit(
                    keys, distance + 0.6 * rank, edit.origin, needs_form=not is_on_target
                )

    def _list_bias_remedies(self, planned: PlannedCandidate) -> tuple[Remedy, ...]:
        study = self.study
        omitted = tuple(
            name
            for name in planned.identification.omitted_causes
            if name in study.sampler.spec.columns
        )
        # Selection on covariates biases only an effect that varies.
        may_be_selected = not study.truths[EFFECT_TERM].exact or "where" in planned.keys
        remedies = chain(
            [Remedy(add_terms=omitted)],
            iterate_selection_remedies(study, planned) if may_be_selected else (),
            iterate_form_remedies(study, planned),
        )
        return tuple(
            islice(filter_applicable(study, planned, remedies, probes=False), _MAX_ALTERNATIVES)
        )
