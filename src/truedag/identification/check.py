"""The graph's verdict on a candidate, which needs neither data nor simulation."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from truedag.errors import TruedagError
from truedag.estimand.definition import Estimand
from truedag.estimation.formula.parser import Formula
from truedag.estimation.formula.references import find_references
from truedag.estimation.regression import Regression
from truedag.estimators.base import Estimator, IdentificationCheck
from truedag.flags import Finding, FlagKind, Remedy
from truedag.graph.adjustment import find_bias_amplifiers
from truedag.graph.coefficients import interpret_coefficient
from truedag.graph.separation import is_d_separated
from truedag.identification.candidate_graph import CandidateGraph
from truedag.identification.estimand_conditions import (
    accept_case_control,
    check_collapsibility,
    check_direct_components,
    check_population,
    check_positivity,
    find_omitted_causes,
)
from truedag.identification.estimand_graph import (
    EstimandGraph,
    extend_estimand_graph,
)
from truedag.identification.measurement import (
    check_proxy_variables,
    find_proxy_variables,
    substitute_proxy_variables,
)
from truedag.identification.reasons import CandidateReason
from truedag.identification.remedies import complete_finding
from truedag.identification.survival import (
    check_censoring,
    check_delayed_entry,
    check_immortal_time,
)
from truedag.language.syntax import collect_names, quote_name
from truedag.spec.algebra import compute_slopes
from truedag.spec.model import Spec


@dataclass(frozen=True)
class IdentificationResult:
    """What the graph implies about one candidate.

    Attributes
    ----------
    estimand
        What the candidate estimates, with measurements substituted for the nodes that they
        measure. None if it only recovers parameters.
    valid
        Whether the candidate identifies the estimand. None if the graph does not decide that.
    findings
        The faults and notes. Their remedies contain formula terms.
    adjusted
        The nodes that the candidate adjusts for.
    oracle
        Whether it references a latent node.
    drops_rows
        Whether `select`, `where` or missing values exclude any rows.
    proxy_variables
        The measurements that replace an exposure or the outcome.
    amplifiers
        The adjusted nodes that are associated with the outcome only through the exposure.
    coefficient_meanings
        The effect that each covariate's coefficient is: "total", "direct", "both" or "neither".
    omitted_causes
        For a conditional effect, the outcome's parents that are neither adjusted nor confounders.
    """

    estimand: Estimand | None
    valid: bool | None = None
    findings: tuple[Finding, ...] = ()
    adjusted: tuple[str, ...] = ()
    oracle: bool = False
    drops_rows: bool = False
    proxy_variables: tuple[str, ...] = ()
    amplifiers: tuple[str, ...] = ()
    coefficient_meanings: Mapping[str, str] = frozendict()
    omitted_causes: tuple[str, ...] = ()


def check_oracle_variables(spec: Spec, estimator: Estimator) -> tuple[Finding, ...]:
    """Return a note if `estimator` or the population references latent nodes."""
    names = [reference.name for reference in estimator.references]
    population = spec.question.population if spec.question else None
    names += collect_names(population.condition) if population and population.condition else ()
    latent = tuple(n for n in dict.fromkeys(names) if n in spec.nodes and spec.nodes[n].latent)
    return (Finding(FlagKind.ORACLE, CandidateReason.ORACLE, latent),) if latent else ()


def check_identification(shared_graph: EstimandGraph, estimator: Estimator) -> IdentificationResult:
    """Check whether `estimator` identifies the estimand of `shared_graph`.

    The estimator's own condition comes first. The conditions that apply to every estimator follow,
    and each adds its findings, so that one fault does not hide another.

    Raises
    ------
    TruedagError
        If the formula's response is not the outcome, and the spec recovers no parameters.
    """
    spec, estimand, regression = shared_graph.spec, shared_graph.estimand, estimator.regression
    if regression is None:
        return IdentificationResult(estimand)
    formula, references = regression.formula, estimator.references
    shared_graph = extend_estimand_graph(shared_graph, references)
    notes = check_oracle_variables(spec, estimator)
    proxies = find_proxy_variables(spec, estimand, formula)
    if not _models_outcome(shared_graph, formula, proxies):
        return IdentificationResult(None, findings=notes, oracle=bool(notes))
    graph = CandidateGraph(shared_graph, references, regression.where, proxies, formula)
    absent = _find_absent_exposures(graph, formula)
    is_regression = estimator.capabilities.plain_regression
    check = IdentificationCheck(False, (), graph.get_adjustment_set(formula))
    if is_regression or not absent:
        check = estimator.check_identification(graph, estimand)
    if absent:
        kind, reason = FlagKind.NO_EXPOSURE, CandidateReason.NO_EXPOSURE
        finding = Finding(kind, reason, absent, remedies=(Remedy(absent),))
        check = replace(check, valid=False, findings=(finding, *check.findings))
    criterion_check = check
    if is_regression:
        check = accept_case_control(graph, regression, check)
    # Sampling on the outcome changes no coefficient of a logistic model but its intercept.
    is_case_control = check.valid and not criterion_check.valid
    biasing_selection = frozenset[str]() if is_case_control else graph.selected
    check = _account_for_weights(graph, regression, check, is_regression)
    check = check_proxy_variables(graph, estimator, check)
    check = check_immortal_time(graph, formula, check)
    omitted = find_omitted_causes(graph, formula, check.adjustment_set)
    faults = (
        *check_population(graph),
        *check_direct_components(graph, check.adjustment_set),
        *check_delayed_entry(graph, formula, check.adjustment_set),
        *check_censoring(graph, estimator, formula),
        *check_collapsibility(graph, omitted),
    )
    valid = False if faults else check.valid
    if is_regression and valid is not False:
        notes = check_positivity(graph, formula, check.adjustment_set) + notes
    check = replace(check, valid=valid, findings=check.findings + faults)
    findings = tuple(complete_finding(f, graph, regression, check) for f in check.findings)
    adjusted = graph.dag.sort_nodes(check.adjustment_set)
    restores_rows = estimator.capabilities.handles_missing and check.valid is not False
    selection = (graph.without_missingness() if restores_rows else graph).selection
    drops_rows = bool(selection.nodes or selection.indicators or spec.select)
    # If rows are dropped, weights can only be meant to represent them.
    weighted = drops_rows and regression.weights is not None
    result = IdentificationResult(
        replace(substitute_proxy_variables(estimand, proxies), weighted=weighted),
        check.valid,
        findings + notes,
        adjusted,
        oracle=any(note.kind is FlagKind.ORACLE for note in notes),
        drops_rows=drops_rows,
        proxy_variables=tuple(proxies),
        omitted_causes=omitted,
    )
    if absent or not is_regression:
        return result
    return replace(
        result,
        amplifiers=find_bias_amplifiers(graph.dag, graph.exposures, graph.outcome, adjusted),
        coefficient_meanings=_interpret_coefficients(
            graph, formula, check.adjustment_set, biasing_selection
        ),
    )


def _models_outcome(graph: EstimandGraph, formula: Formula, proxies: Mapping[str, str]) -> bool:
    outcome = graph.estimand.outcome
    if any(outcome in (r.name, proxies.get(r.name)) for r in formula.response_references):
        return True
    if graph.spec.recover:
        return False
    raise TruedagError(
        f"the response is not the question's outcome, {outcome}",
        formula.response.span,
        f"Write {quote_name(outcome)} ~ …, or change the question.",
    )


def _find_absent_exposures(graph: CandidateGraph, formula: Formula) -> tuple[str, ...]:
    """Find the exposures and mediators whose contrast changes no term of `formula`."""
    estimand, sources = graph.estimand, {**graph.spec.derived_columns, **graph.proxy_variables}
    present = {
        sources.get(reference.name, reference.name)
        for reference in formula.references
        if reference.lag == estimand.horizon
        and reference.role != "group"
        and (reference.role != "between" or estimand.changes_group_mean(reference.group))
    }
    for name in reversed([*estimand.transforms]):
        if name in present:
            present |= {reference.name for reference in graph.spec.nodes[name].references}
    names = (*estimand.exposures, *estimand.mediators)
    return tuple(graph.get_node(name, estimand.horizon) for name in names if name not in present)


def _account_for_weights(
    graph: CandidateGraph, regression: Regression, check: IdentificationCheck, is_regression: bool
) -> IdentificationCheck:
    """Keep only the faults that informative weights cannot remove; they can also cause a bias."""
    if regression.weights is None:
        return check
    dag, given = graph.dag, {*check.adjustment_set, *graph.exposures, *graph.selected}
    nodes = set(map(graph.unrolled.get_node, find_references(regression.weights)))
    if graph.outcome not in nodes and is_d_separated(dag, nodes - given, [graph.outcome], given):
        return check
    kinds = {FlagKind.NO_EXPOSURE}
    covariates = nodes.difference(graph.exposures, [graph.outcome])
    if is_regression and covariates.isdisjoint(dag.find_descendants(graph.exposures)):
        remaining = graph.check_adjustment_set(check.adjustment_set | covariates).findings
        kinds |= {finding.kind for finding in remaining} - {FlagKind.SELECTION}
    findings = tuple(finding for finding in check.findings if finding.kind in kinds)
    return IdentificationCheck(False if findings else None, findings, check.adjustment_set)


def _interpret_coefficients(
    graph: CandidateGraph, formula: Formula, adjusted: frozenset[str], selected: frozenset[str]
) -> dict[str, str]:
    """Determine which effect each covariate's coefficient is."""
    variables = dict.fromkeys(
        graph.get_node(reference.name, reference.lag)
        for reference in formula.references
        if reference.role in ("plain", "factor", "smooth")
    )
    regressors = adjusted.union(graph.exposures) - graph.selected
    varying = graph.spec.nodes.keys() - graph.unrolled.constants
    meanings = {
        name: interpret_coefficient(graph.dag, name, graph.outcome, regressors - {name}, selected)
        for name in variables
        if name in adjusted - graph.selected and graph.unrolled.origins[name].name in varying
    }
    # In an interaction, a coefficient is the effect where the other variables are 0.
    terms = ({graph.get_node(r.name, r.lag) for r in term.references} for term in formula.terms)
    if interacting := {name for names in terms if len(names) > 1 for name in names}:
        slopes = compute_slopes(graph.spec.nodes[graph.estimand.outcome].equation)
        interacting -= set(map(graph.unrolled.get_node, slopes))
    return {
        name: meaning
        for name, meaning in meanings.items()
        if name not in interacting or meaning == "neither"
    }
