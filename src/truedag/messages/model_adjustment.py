"""The adjustment summary of a model, which accounts for its estimand, lags, groups and rows."""

from collections.abc import Iterable
from dataclasses import replace

from truedag.graph.criterion import AdjustmentCriterion
from truedag.identification.adjustment_sets import check_terms
from truedag.identification.default_candidates import CandidateProposer
from truedag.identification.estimand_graph import build_estimand_graph
from truedag.language.syntax import Number
from truedag.messages.adjustment import Adjustment, AdjustmentSetCheck, summarize_adjustment
from truedag.messages.findings import format_finding
from truedag.spec.model import Spec


def summarize_model_adjustment(spec: Spec, check: Iterable[str] | None = None) -> Adjustment:
    """List the valid adjustment sets for the question of `spec`, and check the set `check`.

    A set is valid exactly if an analysis would find no fault in the graph for its regression.
    `check` contains node names, or terms such as ``lag(y)`` and ``C(school)``.
    """
    question = spec.question
    if question is None:
        raise spec.build_missing_question_error()
    if question.effect == "indirect":
        message = "no adjustment set gives an indirect effect"
        hint = "Ask for the total, the direct or a natural effect."
        raise spec.source_map.build_error((), message, hint)
    if (dag := spec.source_graph) and not (question.mediators or question.population):
        members = dag.sort_nodes(dag.adjusted) or None if check is None else check
        return summarize_adjustment(
            dag, question.exposures, question.outcome, members, question.effect
        )
    contrasts = dict.fromkeys(question.exposures, (Number(0), Number(1)))
    has_mean = len(spec.variable_types[question.outcome].levels) <= 2
    scale = question.resolve_scale(spec.variable_types) if has_mean else "difference"
    estimand = spec.build_estimand(contrasts, scale, lambda node: node.equation)
    shared_graph = build_estimand_graph(spec, spec.variable_types, estimand)
    proposer = CandidateProposer(shared_graph)
    dag, exposures, outcome, effect = proposer.question
    summary = summarize_adjustment(
        dag.replace(selected=proposer.effective_selection), exposures, outcome, None, effect
    )
    # Without these, the adjustment criterion is the only condition.
    has_other_conditions = has_mean and (
        estimand.conditional
        or estimand.population
        or estimand.mediators
        or spec.select
        or not shared_graph.unrolled.deterministic_parents.keys().isdisjoint(question.exposures)
        or any(node.missing or node.event_time for node in spec.nodes.values())
    )

    def list_terms(nodes: tuple[str, ...] | None) -> tuple[str, ...] | None:
        members = (
            proposer.complete_set(nodes) if has_other_conditions and nodes is not None else nodes
        )
        if members is None:
            return None
        terms = proposer.list_outcome_terms(members)
        return tuple(sorted({term[1:-1] if term.startswith("`") else term for term in terms}))

    completed = [terms for terms in map(list_terms, summary.sets) if terms is not None]
    sets = [terms for terms in completed if not any({*other} < {*terms} for other in completed)]
    obstacles = summary.obstacles
    if not sets and (summary.sets or estimand.mediators or spec.nodes[question.outcome].event_time):
        criterion = AdjustmentCriterion(*proposer.question, proposer.effective_selection)
        attempt = summary.optimal if summary.sets else criterion.find_allowed_ancestors()
        obstacles = tuple(map(format_finding, proposer.find_faults(attempt or ())))
    checked = None
    if check is not None:
        members = tuple(check)
        checked = AdjustmentSetCheck.from_findings(members, check_terms(shared_graph, members))
    optimal = list_terms(summary.optimal)
    return replace(
        summary,
        exposures=shared_graph.declared_exposures,
        effect=question.effect,
        mediators=tuple(question.mediators),
        population=question.population.text if question.population else None,
        estimand_name=estimand.name if question.mediators or question.population else None,
        selected=dag.sort_nodes(proposer.candidate_graph.selected),
        sets=tuple(dict.fromkeys(sets)),
        optimal=sets[0] if optimal is None and sets else optimal,
        canonical=list_terms(summary.canonical),
        obstacles=obstacles,
        checked=checked,
    )
