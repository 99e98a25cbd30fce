"""What the graph proposes: default candidates, and other designs if no candidate is usable."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain, islice
from typing import Any

from truedag.errors import TruedagError
from truedag.estimand.population import PopulationKind
from truedag.estimand.scale import Summary
from truedag.estimation.formula.parser import MAX_TERMS
from truedag.flags import Finding, FlagKind, Remedy
from truedag.graph.adjustment import find_optimal_set, iterate_minimal_sets
from truedag.graph.dag import Dag
from truedag.graph.frontdoor import check_frontdoor, iterate_frontdoor_sets
from truedag.graph.instruments import check_instruments, iterate_instruments
from truedag.graph.mediation import find_intermediate_confounders
from truedag.identification.adjustment_sets import build_formula, build_term, find_faults
from truedag.identification.candidate_graph import CandidateGraph
from truedag.identification.estimand_conditions import (
    check_population,
    find_determining_nodes,
    find_random_intercepts,
    is_exposure_collinear,
)
from truedag.identification.estimand_graph import EstimandGraph
from truedag.identification.reasons import DesignReason
from truedag.identification.remedies import find_adjusting_term
from truedag.identification.survival import build_cumulative_incidence_keys
from truedag.language.syntax import quote_name

MAX_MINIMAL_SETS = 4
_MAX_TRIED_SETS = 20
_MIN_TERM_LIMIT = 200  # a study may use more rows than the spec's n

type CandidateKeys = dict[str, Any]


class CandidateProposer:
    """Proposes candidates for the estimand of a graph.

    Attributes
    ----------
    candidate_graph
        The graph of a fit on the exposures and the outcome alone.
    is_truncated
        Whether `propose_candidates` found more than `MAX_MINIMAL_SETS` minimal sets.
    """

    def __init__(self, estimand_graph: EstimandGraph) -> None:
        self.estimand_graph = estimand_graph
        self.spec, self.estimand = estimand_graph.spec, estimand_graph.estimand
        self.candidate_graph = self._build_candidate_graph(())
        self.is_truncated = False

    @cached_property
    def question(self) -> tuple[Dag, tuple[str, ...], str, str]:
        """The graph, exposures, outcome and effect to which the adjustment criterion applies."""
        graph = self.candidate_graph
        exposures = (*graph.exposures, *self.estimand.mediators)
        return graph.condition_on(())[0], exposures, graph.outcome, graph.effect

    def propose_candidates(self) -> dict[str, CandidateKeys]:
        """Return the keys of a candidate for the empty, full, minimal and optimal sets, once each.

        The method is a regression, unless the estimand calls for its own. A set with more members
        than the rows or than a formula can take is left out.
        """
        selected = self.effective_selection
        sets = iterate_minimal_sets(*self.question, selected=selected)
        minimal = list(islice(sets, MAX_MINIMAL_SETS + 1))
        self.is_truncated = len(minimal) > MAX_MINIMAL_SETS
        named: dict[str, Collection[str]] = {"none": (), "everything": self._list_covariates()}
        for number, nodes in enumerate(minimal[:MAX_MINIMAL_SETS], 1):
            named[f"minimal_{number}" if len(minimal) > 1 else "minimal"] = nodes
        if minimal:
            named["optimal"] = find_optimal_set(*self.question, selected=selected) or ()
        candidates: dict[str, CandidateKeys] = {}
        for name, members in named.items():
            is_fittable = len(members) < min(max(self.spec.n, _MIN_TERM_LIMIT), MAX_TERMS // 2)
            if is_fittable and (keys := self._build_keys(members)) not in candidates.values():
                candidates[name] = keys
        return self._propose_for_population(candidates)

    def _propose_for_population(
        self, candidates: dict[str, CandidateKeys]
    ) -> dict[str, CandidateKeys]:
        population = self.estimand.population
        if population is None or population.variable is None:
            return candidates
        if population.kind is PopulationKind.CUTOFF:
            formula = self._build_formula([population.variable])
            is_sharp = find_determining_nodes(self.candidate_graph, [population.variable])
            return {"rd": {"formula": formula, "method": "rd"}} if is_sharp else candidates
        designs = (
            f for f in self._iterate_instruments() if f.details["node"] == population.variable
        )
        design = next(designs, None)
        formula = design.details["formula"] if design else self._build_formula(())
        instruments = [quote_name(population.variable)]
        return {"iv": {"formula": formula, "method": "iv", "instruments": instruments}}

    @cached_property
    def effective_selection(self) -> frozenset[str]:
        """The selected nodes, or none if the estimand survives them, as an odds ratio can."""
        selected = self.candidate_graph.selected
        if (
            selected
            and self.estimand.scale == "log_odds"
            and find_optimal_set(*self.question, selected=selected) is None
        ):
            nodes = (
                find_optimal_set(*self.question) if self.estimand.conditional else frozenset[str]()
            )
            if nodes is not None and not self.find_faults(nodes):
                return frozenset()
        return selected

    def _list_covariates(self) -> list[str]:
        estimand, spec = self.estimand, self.spec
        endpoints = {
            *estimand.exposures,
            *estimand.transforms,
            *estimand.mediators,
            estimand.outcome,
        }
        return [
            name
            for name in spec.observed
            if endpoints.isdisjoint([name, spec.nodes[name].measures])
            and name not in self.candidate_graph.selected
            and not (spec.nodes[name].event_time or spec.nodes[name].onset)
        ]

    def _build_candidate_graph(self, nodes: Iterable[str]) -> CandidateGraph:
        """Build the graph for a fit on `nodes`, which drops the rows where one is missing."""
        graph = self.estimand_graph
        names = (*graph.declared_exposures, self.estimand.outcome, *nodes)
        return CandidateGraph(graph, [graph.unrolled.origins[name] for name in names])

    def list_terms(self, nodes: Iterable[str]) -> tuple[str, ...]:
        """Return the formula terms that adjust for `nodes`, in the graph's order."""
        graph, members = self.candidate_graph, frozenset(nodes)
        terms = (
            find_adjusting_term(graph, node, members) for node in graph.dag.sort_nodes(members)
        )
        return tuple(dict.fromkeys(terms))

    def list_outcome_terms(self, nodes: Iterable[str]) -> tuple[str, ...]:
        """Return `list_terms(nodes)`, and the random intercepts that the estimand needs."""
        graph, members = self.candidate_graph, frozenset(nodes)
        random_terms = find_random_intercepts(graph)
        if random_terms and not graph.find_violations(members.difference(random_terms)):
            members = members.difference(random_terms)
        added = (term for node, term in random_terms.items() if node not in members)
        return (*self.list_terms(members), *dict.fromkeys(added))

    def _build_formula(self, nodes: Iterable[str]) -> str:
        return build_formula(self.estimand_graph, self.list_outcome_terms(nodes))

    def _build_keys(self, nodes: Iterable[str]) -> CandidateKeys:
        """Return the keys of the estimand's standard analysis that adjusts for `nodes`."""
        estimand, keys = self.estimand, {"formula": self._build_formula(nodes)}
        event_time = self.spec.nodes[estimand.outcome].event_time
        if event_time and event_time.competing and estimand.summary is not Summary.HAZARD:
            return build_cumulative_incidence_keys(estimand, self.list_terms(nodes))
        if not estimand.mediators:
            return keys
        terms = " + ".join([*map(quote_name, estimand.exposures), *self.list_terms(nodes)])
        formulas = [f"{quote_name(mediator)} ~ {terms}" for mediator in estimand.mediators]
        return keys | {"method": "mediation", "mediator_formula": _unwrap_single(formulas)}

    def find_faults(self, nodes: Iterable[str]) -> tuple[Finding, ...]:
        """Return the faults of a regression on the true exposures that adjusts for `nodes`."""
        formula = build_formula(
            self.estimand_graph, self.list_outcome_terms(nodes), use_measurements=False
        )
        return find_faults(self.estimand_graph, {"formula": formula})

    def complete_set(self, nodes: Collection[str]) -> frozenset[str] | None:
        """Add the nodes that the estimand's other conditions need; None if a fault remains.

        Those are, for example, the causes of censoring, or of the outcome in a conditional effect.
        """
        members, graph = frozenset(nodes), self.estimand_graph
        faults = self.find_faults(members)
        terms = {
            term for fault in faults for remedy in fault.remedies[:1] for term in remedy.add_terms
        }
        completed = members.union(node for node in graph.dag.nodes if graph.get_term(node) in terms)
        if faults and completed != members:
            return self.complete_set(completed)
        return None if faults else members

    def iterate_designs(self) -> Iterator[CandidateKeys]:
        """Yield the keys of each analysis that the graph allows, regressions first."""
        for advice in self._iterate_advice(()):
            yield from (dict(remedy.set_keys) for remedy in advice.remedies)

    def suggest_alternative_design(self, unfittable: Sequence[Collection[str]] = ()) -> Finding:
        """Find what the graph suggests if no candidate is usable.

        Parameters
        ----------
        unfittable
            Valid sets that determine the exposure. Their supersets are not suggested.

        Returns
        -------
        Finding
            Its reason is a `DesignReason`. Its remedy, if any, sets the keys of a candidate.
        """
        return next(self._iterate_advice(unfittable))

    def _iterate_advice(self, unfittable: Sequence[Collection[str]]) -> Iterator[Finding]:
        """Yield the usable designs, and then at least one finding that explains their absence."""
        shared, graph, outcome = self.estimand_graph, self.candidate_graph, self.estimand.outcome
        required = [*self.estimand.exposures]
        if self.spec.nodes[outcome].latent and not self._has_usable_measurement():
            required.append(outcome)
        if latent := tuple(name for name in required if self.spec.nodes[name].latent):
            yield _build_advice(DesignReason.LATENT_ENDPOINT, latent)
            return
        if faults := check_population(graph):
            yield _build_advice(DesignReason.AFFECTED_POPULATION, faults[0].nodes)
            return
        if mediators := self.estimand.mediators:
            witnesses = find_intermediate_confounders(
                graph.dag, graph.exposures, outcome, mediators
            )
            if witnesses and self.estimand.effect != "controlled_direct":
                yield _build_advice(DesignReason.INTERMEDIATE_CONFOUNDER, witnesses)
                return
            if witnesses and graph.dag.latent.isdisjoint(witnesses):
                yield _build_advice(
                    DesignReason.CONTROLLED_NEEDS_WEIGHTS, witnesses, mediators=mediators
                )
        if (population := self.estimand.population) and population.variable:
            yield from map(_recommend_keys, self._propose_for_population({}).values())
        is_panel_att = shared.unrolled.series_length and self.estimand.population_side == 1
        if is_panel_att and "time" in graph.dag.find_ancestors(graph.exposures):
            yield _recommend_keys({"formula": self._build_formula(()), "method": "did"})
        selected = self.effective_selection
        if (optimal := find_optimal_set(*self.question, selected=selected)) is None:
            yield from self._iterate_other_designs()
            return
        minimal = islice(iterate_minimal_sets(*self.question, selected=selected), _MAX_TRIED_SETS)
        determining: tuple[str, ...] = ()
        for nodes in chain([optimal], (nodes for nodes in minimal if nodes != optimal)):
            parents = find_determining_nodes(graph, nodes)
            if any(map(nodes.issuperset, unfittable)) or (
                parents and is_exposure_collinear(graph, parents)
            ):
                determining = parents or graph.dag.sort_nodes(nodes)
            elif (completed := self.complete_set(nodes)) is not None:
                yield _recommend_keys(self._build_keys(completed), has_unfittable=bool(unfittable))
        yield from self._iterate_imputations(optimal)
        if determining:
            yield _build_advice(
                DesignReason.NO_VARIATION, determining, exposures=shared.declared_exposures
            )
        kinds = tuple(dict.fromkeys(fault.kind for fault in self.find_faults(optimal)))
        yield _build_advice(
            DesignReason.INCOMPLETE_SET, formula=self._build_formula(optimal), kinds=kinds
        )

    def _has_usable_measurement(self) -> bool:
        """Return whether the outcome has a measurement whose error does not change the effect."""
        graph, outcome = self.estimand_graph, self.estimand.outcome
        return build_term(graph, outcome) != quote_name(outcome) and not any(
            fault.kind is FlagKind.MEASUREMENT_ERROR and outcome in fault.nodes
            for fault in find_faults(graph, {"formula": self._build_formula(())})
        )

    def _iterate_imputations(self, nodes: frozenset[str]) -> Iterator[Finding]:
        """Yield the analysis that adjusts for `nodes` and imputes, if that makes it valid."""
        if not self._build_candidate_graph(nodes).selection.indicators:
            return
        keys = self._build_keys(nodes) | {"missing": "impute"}
        with suppress(TruedagError):  # imputation does not support this model
            faults = find_faults(self.estimand_graph, keys)
            if faults and faults[0].remedies:
                keys |= faults[0].remedies[0].set_keys
                faults = find_faults(self.estimand_graph, keys)
            if not faults:
                yield _recommend_keys(keys)

    def _iterate_other_designs(self) -> Iterator[Finding]:
        shared, graph = self.estimand_graph, self.candidate_graph
        dag, exposures = graph.dag, shared.declared_exposures
        unselected = find_optimal_set(*self.question) if graph.selected else None
        if unselected is not None:
            yield from self._iterate_imputations(unselected)
            yield _build_advice(DesignReason.SELECTION)
        if graph.outcome in dag.find_ancestors(exposures):
            is_event_time = self.spec.nodes[graph.outcome].event_time
            reason = DesignReason.IMMORTAL_TIME if is_event_time else DesignReason.REVERSE_CAUSATION
            yield _build_advice(reason, (graph.outcome,))
        parents = {parent for name in exposures for parent in dag.get_parents(name)}
        if parents & dag.find_descendants(exposures) - {*graph.exposures} - dag.latent:
            propensities = [
                f"{quote_name(name)} ~ {' + '.join(self.list_terms(observed)) or 1}"
                for name in exposures
                for observed in [dag.observed.intersection(dag.get_parents(name))]
            ]
            keys = {"formula": self._build_formula(()), "method": "ipw", "propensity": propensities}
            yield _build_advice(DesignReason.TIME_VARYING_CONFOUNDING, keys=keys)
        if self.estimand.effect == "total" and len(exposures) == 1:
            yield from self._iterate_instruments()
            yield from self._iterate_frontdoors()
        yield _build_advice(DesignReason.NO_DESIGN)

    def _iterate_instruments(self) -> Iterator[Finding]:
        shared, graph = self.estimand_graph, self.candidate_graph
        endpoints = (shared.declared_exposures, graph.outcome)
        instruments = iterate_instruments(graph.dag, *endpoints, graph.selected)
        for instrument in islice(instruments, _MAX_TRIED_SETS):
            node, given = instrument.node, instrument.given
            fitted = self._build_candidate_graph([node, *given])
            # A group's dummies would also absorb an instrument that is drawn per group.
            is_absorbed = node in shared.unrolled.levels and shared.proxy_terms.keys() & given
            if is_absorbed or check_instruments(
                fitted.dag, *endpoints, [node], given, fitted.selected
            ):
                continue
            terms, formula = (shared.get_term(node) or node,), self._build_formula(given)
            keys = {"formula": formula, "method": "iv", "instruments": [*terms]}
            details = {"node": node, "formula": formula, "given": self.list_terms(given)}
            yield _build_advice(DesignReason.INSTRUMENT, terms, keys, **details)

    def _iterate_frontdoors(self) -> Iterator[Finding]:
        graph = self.candidate_graph
        endpoints = (self.estimand_graph.declared_exposures, graph.outcome)
        sets = iterate_frontdoor_sets(graph.dag, *endpoints, graph.selected)
        for mediators in islice(sets, _MAX_TRIED_SETS):
            fitted = self._build_candidate_graph(mediators)
            findings = check_frontdoor(fitted.dag, *endpoints, mediators, selected=fitted.selected)
            if not findings and mediators.isdisjoint(graph.exposures):
                terms = self.list_terms(mediators)
                keys = {"formula": self._build_formula(()), "method": "frontdoor"}
                yield _build_advice(
                    DesignReason.FRONTDOOR, terms, keys | {"mediator": _unwrap_single(terms)}
                )


def _unwrap_single(values: Sequence[str]) -> Any:
    return values[0] if len(values) == 1 else [*values]


def _recommend_keys(keys: CandidateKeys, **details: Any) -> Finding:
    return _build_advice(DesignReason.VALID_SET, keys=keys, **details)


def _build_advice(
    reason: DesignReason,
    nodes: tuple[str, ...] = (),
    keys: CandidateKeys | None = None,
    **details: Any,
) -> Finding:
    remedies = (Remedy(set_keys=keys),) if keys else ()
    return Finding(FlagKind.NOT_IDENTIFIED, reason, nodes, None, remedies, details)
