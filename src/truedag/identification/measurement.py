"""Error-prone measurements that replace an exposure or the outcome."""

import math
from collections.abc import Mapping
from dataclasses import replace

from truedag.estimand.definition import Estimand
from truedag.estimation.formula.parser import Formula
from truedag.estimation.formula.references import VariableReference
from truedag.estimators.base import Estimator, IdentificationCheck
from truedag.flags import Finding, FlagKind
from truedag.identification.candidate_graph import CandidateGraph
from truedag.identification.reasons import CandidateReason
from truedag.spec.algebra import build_mean_expression, to_affine_form
from truedag.spec.equations import find_draws
from truedag.spec.model import Spec
from truedag.spec.variable_types import evaluate_at_both_levels


def find_proxy_variables(spec: Spec, estimand: Estimand, formula: Formula) -> dict[str, str]:
    """Map each measurement in `formula` to the exposure or outcome that it replaces."""
    proxies = dict[str, str]()
    for targets, references in (
        (estimand.exposures, formula.references),
        ((estimand.outcome,), formula.response_references),
    ):
        names = [reference.name for reference in references if reference.role != "group"]
        for name in names:
            if (measured := _find_measured_node(spec, name)) in targets and measured not in names:
                proxies[name] = str(measured)
    return proxies


def _find_measured_node(spec: Spec, name: str) -> str | None:
    """Return the node that `name` measures, by its own key or as a mean of measurements."""
    node = spec.nodes.get(name)
    if node is None or node.measures or node.is_random:
        return node.measures if node else None
    parents = [spec.nodes.get(reference.name) for reference in node.references]
    measured = {parent.measures if parent else None for parent in parents}
    form = to_affine_form(node.equation) if len(measured) == 1 else None
    return measured.pop() if form and math.isclose(sum(form.weights.values()), 1) else None


def substitute_proxy_variables(estimand: Estimand, proxies: Mapping[str, str]) -> Estimand:
    """Return the estimand in which the contrast changes every measurement of an exposure."""
    result = estimand.substitute_measurements({node: proxy for proxy, node in proxies.items()})
    for proxy, node in proxies.items():
        if node in estimand.contrasts:
            contrast = estimand.substitute_measurements({node: proxy}).contrasts[proxy]
            result = replace(result, contrasts={**result.contrasts, proxy: contrast})
    return result


def check_proxy_variables(
    graph: CandidateGraph, estimator: Estimator, check: IdentificationCheck
) -> IdentificationCheck:
    """Add a finding for each mismeasured exposure or outcome that must cause a bias."""
    capabilities = estimator.capabilities
    for measured, proxy in {n: p for p, n in reversed([*graph.proxy_variables.items()])}.items():
        is_repeated = graph.measures_group_variable(proxy, measured)
        reason: CandidateReason | None = CandidateReason.MISMEASURED_EXPOSURE
        if measured == graph.estimand.outcome:
            if proxy in graph.dag.find_descendants(graph.exposures, avoid=[measured]):
                reason = CandidateReason.DIFFERENTIAL_ERROR
            elif preserves_effect := _preserves_effect(graph, proxy):
                continue
            else:
                reason = None if preserves_effect is None else CandidateReason.MISSCALED_OUTCOME
        elif (
            capabilities.corrects_measurement_error
            or (is_repeated and capabilities.corrects_group_means)
            or measured in graph.dag.find_descendants([proxy])  # Berkson error
        ):
            reason = None
        if reason is None:  # whether a bias remains depends on the other equations
            check = replace(check, valid=check.valid and None)
            continue
        details = {"is_repeated": is_repeated, "proxy": proxy, "measured": measured}
        finding = Finding(FlagKind.MEASUREMENT_ERROR, reason, (proxy, measured), details=details)
        check = replace(check, valid=False, findings=(*check.findings, finding))
    return check


def _preserves_effect(graph: CandidateGraph, proxy: str) -> bool | None:
    """Return whether the effect on the mean of `proxy` equals that on the outcome's mean.

    None means that the equation of `proxy` does not show it.
    """
    node, outcome = graph.spec.nodes[proxy], VariableReference(graph.estimand.outcome)
    mean = build_mean_expression(node.equation)
    if node.function or node.references != (outcome,):
        form = None if node.function else to_affine_form(mean, outcome.__eq__)
        is_additive = form and form.weights.get(outcome) == 1
        return True if is_additive and graph.estimand.scale == "difference" else None
    values = (
        None if any(find_draws(mean)) else evaluate_at_both_levels(mean, graph.spec.variable_types)
    )
    if values:
        intercept, slope = values[0], values[1] - values[0]
    elif (form := to_affine_form(mean)) and form.constant is not None:
        intercept, slope = form.constant, form.weights.get(outcome, 0.0)
    else:
        return None
    keeps_slope = math.isclose(slope, 1) or graph.estimand.scale == "log_ratio"
    return keeps_slope and (abs(intercept) < 1e-12 or graph.estimand.scale == "difference")
