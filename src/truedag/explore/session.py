"""An analysis plan extended with the user's candidate: the regression on the clicked nodes."""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache

from truedag.api.model import Model
from truedag.errors import TruedagError
from truedag.estimators.formula_estimator import FormulaEstimator
from truedag.explore.requests import PageEffect
from truedag.language.syntax import quote_name
from truedag.parallel import ProgressCallback, Workers, limit_blas_threads
from truedag.simulation.sampler import Sampler
from truedag.spec.build import build_spec
from truedag.spec.candidates import Candidate
from truedag.spec.model import Spec
from truedag.spec.schema import CandidateTable
from truedag.spec.source_map import SourceMap
from truedag.study.analysis import run_analysis_plan
from truedag.study.plan import AnalysisPlan, PlannedCandidate, plan_simulation
from truedag.study.records import AnalysisRecord

USER_CANDIDATE_NAME = "your model"
_MAX_EXTRA_TERMS = 12


@dataclass(frozen=True)
class Session:
    """The study that corresponds to one state of the page.

    Attributes
    ----------
    sampler : Sampler
        The compiled spec, with the page's `n`, replicate count and seed.
    plan : AnalysisPlan
        The spec's candidates and the user's.
    user_candidate : str or None
        The name of the user's candidate in `plan`, or None if the spec has no question.
    is_user_candidate_new : bool
        False if the spec already has a candidate with the same terms.
    adjustable_terms : dict of str to str
        The formula term for each node, or extra term such as ``lag(y)``, that can be toggled.
    adjustment_set : tuple of str
        The keys of `adjustable_terms` that the user's candidate includes.
    unadjusted_formula : str
        The user's formula with an empty adjustment set. It is empty if a regression cannot answer
        the question.
    refusals : dict of str to TruedagError
        The candidates that were removed from `plan` because they cannot answer the question.
    """

    sampler: Sampler
    plan: AnalysisPlan
    user_candidate: str | None = None
    is_user_candidate_new: bool = False
    adjustable_terms: dict[str, str] = field(default_factory=dict)
    adjustment_set: tuple[str, ...] = ()
    unadjusted_formula: str = ""
    refusals: dict[str, TruedagError] = field(default_factory=dict)

    @property
    def spec(self) -> Spec:
        """The spec, without the user's candidate."""
        return self.sampler.spec

    def build_formula(self, adjustment_set: Iterable[str]) -> str:
        """Return the formula that adjusts for some keys of `adjustable_terms`."""
        terms = (self.adjustable_terms[key] for key in adjustment_set)
        return " + ".join([self.unadjusted_formula, *terms])

    def add_user_candidate(self, requested_terms: Collection[str]) -> Session:
        """Add the regression on `requested_terms`, ignoring any that are not adjustable."""
        if not self.unadjusted_formula:
            return self
        adjustment_set = tuple(key for key in self.adjustable_terms if key in requested_terms)
        formula = self.build_formula(adjustment_set)
        listed = self.spec.document.get("candidates", {})
        for name, planned in self.plan.candidates.items():
            entry = listed.get(name, planned.candidate.text)
            if isinstance(entry, str) and _split_terms(entry) == _split_terms(formula):
                return replace(self, user_candidate=name, adjustment_set=adjustment_set)
        name = USER_CANDIDATE_NAME
        while name in self.plan.candidates:
            name += "′"
        return replace(
            self,
            plan=self.plan.add_candidate(create_candidate(name, formula)),
            user_candidate=name,
            is_user_candidate_new=True,
            adjustment_set=adjustment_set,
        )

    def run_analysis(
        self,
        replicates: int,
        progress: ProgressCallback | None = None,
        *,
        repair: bool = True,
        preview: bool = False,
    ) -> AnalysisRecord:
        """Fit every candidate to `replicates` data sets. The keywords are `run_analysis_plan`'s."""
        seed, workers = self.spec.seed, Workers(None, None, progress)
        assert seed is not None
        with limit_blas_threads():
            return run_analysis_plan(
                self.sampler, self.plan, replicates, seed, workers, repair=repair, preview=preview
            )

    def build_model(self) -> Model:
        """Build a model that lists every candidate explicitly, including the user's."""
        listed = self.spec.document.get("candidates", {})
        candidates = {
            name: listed.get(name, planned.candidate.text)
            for name, planned in self.plan.candidates.items()
        }
        overrides: dict[str, object] = {
            "candidates": candidates,
            "propose": self.spec.propose or None,
        }
        return Model.from_spec(override_keys(self.spec, overrides))


def create_candidate(name: str, formula: str) -> Candidate:
    """Create a plain regression that is not in the spec's text."""
    return Candidate(name, CandidateTable(formula=formula), {}, SourceMap())


def override_keys(spec: Spec, overrides: dict[str, object]) -> Spec:
    """Rebuild `spec` with top-level keys replaced; a value of None removes its key."""
    return build_spec({**spec.document, **overrides}, spec.source_map, spec.source_graph)


def apply_question(
    spec: Spec, exposure: str | None, outcome: str | None, effect: PageEffect | None
) -> tuple[Spec, dict[str, TruedagError]]:
    """Change the question, and remove the candidates that cannot answer the new one.

    Returns
    -------
    spec : Spec
        With another exposure or outcome, it has none of its own candidates.
    refusals : dict of str to TruedagError
        The error of each candidate that does not support `effect`.
    """
    if not (exposure or outcome or effect):
        return spec, {}
    listed = {} if exposure or outcome else dict(spec.document.get("candidates", {}))
    recover = None if exposure or outcome else spec.document.get("recover")
    model = Model.from_spec(override_keys(spec, {"candidates": None, "recover": recover}))
    spec = model.ask(exposure, outcome, effect=effect).spec
    refusals = {}
    for name, entry in listed.items():
        try:
            plan_simulation(Sampler(override_keys(spec, {"candidates": {name: entry}}), spec.n))
        except TruedagError as error:
            refusals[name] = error
    supported = {name: entry for name, entry in listed.items() if name not in refusals}
    return override_keys(spec, {"candidates": supported or None}), refusals


def create_session(spec: Spec) -> Session:
    """Plan the spec's study, and list the terms that the user can adjust for."""
    sampler = Sampler(spec, spec.n)
    plan = plan_simulation(sampler)
    if plan.proposals is None or plan.estimand is None:
        return Session(sampler, plan)
    estimand = plan.estimand
    unadjusted = str(next(iter(plan.proposals.propose_candidates().values()))["formula"])
    refusals = {
        name: error
        for name, planned in plan.candidates.items()
        if (error := _check_capabilities(planned))
    }
    supported = {name: item for name, item in plan.candidates.items() if name not in refusals}
    plan = replace(plan, candidates=supported)
    if error := _check_capabilities(plan.plan_candidate(create_candidate("", unadjusted))):
        if not supported:
            raise next(iter(refusals.values()), error)
        return Session(sampler, plan, refusals=refusals)
    excluded = {estimand.outcome, *estimand.exposures, *estimand.transforms, *spec.dag.selected}
    terms = {name: quote_name(name) for name in spec.dag.nodes if name not in excluded}
    terms |= {term: term for term in _list_extra_terms(plan)}
    terms = {key: term for key, term in terms.items() if term not in _split_terms(unadjusted)}
    return Session(
        sampler, plan, adjustable_terms=terms, unadjusted_formula=unadjusted, refusals=refusals
    )


def _check_capabilities(planned: PlannedCandidate) -> TruedagError | None:
    """Return the error that fitting the candidate would raise about its estimand, if any."""
    estimator, estimand = planned.estimator, planned.identification.estimand
    try:
        if estimand and isinstance(estimator, FormulaEstimator):
            estimator.validate_estimand(estimand)
    except TruedagError as error:
        return error
    return None


@lru_cache(maxsize=8)
def extract_saved_adjustment(spec: Spec) -> tuple[Spec, tuple[str, ...]]:
    """Turn the user's candidate in a downloaded spec back into clicked nodes.

    Returns
    -------
    spec : Spec
        Without that candidate. It is unchanged if clicks cannot produce the candidate's formula.
    adjustment_set : tuple of str
        The nodes and terms that start out clicked.
    """
    listed = dict(spec.document.get("candidates", {}))
    if spec.question and isinstance(formula := listed.pop(USER_CANDIDATE_NAME, None), str):
        with suppress(TruedagError):
            reduced = override_keys(spec, {"candidates": listed or None})
            session, terms = create_session(reduced), _split_terms(formula)
            keys = tuple(key for key, term in session.adjustable_terms.items() if term in terms)
            if _split_terms(session.build_formula(keys)) == terms:
                return reduced, keys
    return spec, spec.dag.sort_nodes(spec.dag.adjusted)


def _list_extra_terms(plan: AnalysisPlan) -> list[str]:
    """List terms that are not nodes: group effects, a time smooth, lags and group means."""
    assert plan.proposals
    graph = plan.proposals.estimand_graph
    spec, unrolled, estimand = graph.spec, graph.unrolled, graph.estimand
    terms = [f"C({quote_name(name)})" for name in spec.groups]
    if spec.is_temporal and "time" not in (estimand.outcome, *estimand.exposures):
        is_panel = any(group.series for group in spec.groups.values())
        terms += ["C(time)", "s(time)"] if is_panel else ["s(time)"]
    max_lag = estimand.horizon + max((lag for _, _, lag in spec.lagged_edges), default=0)
    for name, reference in unrolled.origins.items():
        if (term := unrolled.terms[name]) and (reference.group or 0 < reference.lag <= max_lag):
            terms.append(term)
    return terms[:_MAX_EXTRA_TERMS]


def _split_terms(formula: str) -> set[str]:
    return {part.strip() for part in re.findall("(?:`[^`]*`|[^`~+])+", formula)}
