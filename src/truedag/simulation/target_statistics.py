"""The population statistics that a param can be solved for: exact if linear, else simulated."""

from dataclasses import replace
from typing import Any

import numpy as np

from truedag.language.syntax import Expr, Name, collect_names
from truedag.language.values import Array
from truedag.simulation.sampler import Sampler
from truedag.simulation.schedule import find_observation_inputs
from truedag.simulation.state import EquationEvaluator
from truedag.spec.algebra import build_mean_expression, build_variance_expression
from truedag.spec.equations import find_draws
from truedag.spec.groups import list_enclosing_groups
from truedag.spec.targets import Target


def compute_exact_statistic(sampler: Sampler, target: Target) -> float | None:
    """Compute a target's statistic from loadings on the draws; None unless it is linear."""
    moments, statistic = sampler.moments, target.call.function
    exprs = [*target.operands]
    if statistic == "r2":
        exprs.append(build_mean_expression(_get_equation(sampler, exprs[0])))
    results = [result for expr in exprs if (result := moments.compute_moments(expr))]
    if len(results) < len(exprs):
        return None
    if statistic == "mean":
        return results[0][0]
    first, last = results[0][1], results[-1][1]
    if target.group:
        levels = list_enclosing_groups(target.group, sampler.spec.groups)
        nodes = (node for node in sampler.spec.nodes.values() if node.per in levels)
        streams = {draw.stream for node in nodes for draw in find_draws(node.equation)}
        last = first * [stream in streams for stream in moments.stream_indices]
    return _combine_moments(statistic, first @ first, last @ last, first @ last[: len(first)])


def simulate_statistic(sampler: Sampler, target: Target, row_count: int) -> float:
    """Estimate a target's statistic from `row_count` rows, with the same noise on every call.

    A single node's own draw is replaced by its conditional mean and variance where those are
    known, which makes the estimate smooth in the params.
    """
    spec, statistic = sampler.spec, target.call.function
    names = tuple(name for expr in target.operands for name in collect_names(expr))
    state = sampler.run_pilot(find_observation_inputs(spec, names), row_count)
    derived = [name for name in names if name in spec.derived_columns]
    state = replace(state, values=state.values | sampler.observation.read_columns(state, derived))

    def evaluate_rows(expr: Expr, per: str | None = None) -> Array:
        values = np.atleast_2d(EquationEvaluator(state, per).evaluate_number(expr))
        return state.broadcast_to_batch(values)

    operand = target.operands[0]
    equation, per = _get_equation(sampler, operand), None
    if isinstance(operand, Name) and operand.name in spec.nodes:
        per = spec.nodes[operand.name].per
    if statistic == "mean":
        return float(evaluate_rows(build_mean_expression(equation), per).mean())
    if statistic == "cor":
        (first, covariance), (_, last) = np.cov([evaluate_rows(e).ravel() for e in target.operands])
        return _combine_moments(statistic, first, last, covariance)
    if noise_variance := build_variance_expression(equation):
        means = evaluate_rows(build_mean_expression(equation), per)
        variance = means.var() + evaluate_rows(noise_variance, per).mean()
    else:
        means = evaluate_rows(operand)
        variance = means.var()
        if statistic == "r2":
            # The covariance of two draws given the same parents is the explained variance.
            redrawn = replace(state, streams=replace(state.streams, seed=1), noise={})
            repeated: Any = sampler.evaluate_node(spec.nodes[names[0]], redrawn)
            return float(np.mean((means - means.mean()) * repeated) / variance)
    explained = means.var()
    if target.group and per in list_enclosing_groups(target.group, spec.groups):
        explained = variance
    elif target.group:
        # The covariance of two different rows of one cluster.
        grouping, centered = state.structure.groups[target.group], means - means.mean()
        products = np.square(grouping.sum_by_group(centered)).sum() - np.square(centered).sum()
        explained = products / (len(means) * (grouping.sizes * (grouping.sizes - 1)).sum())
    return _combine_moments(statistic, variance, explained, 0.0)


def _get_equation(sampler: Sampler, operand: Expr) -> Expr:
    """Return the equation of the node `operand`, or else `operand` itself."""
    node = sampler.spec.nodes.get(operand.name) if isinstance(operand, Name) else None
    is_equation = node and not (node.function or node.onset or node.name in sampler.onsets)
    return sampler.equations[node.name] if node and is_equation else operand


def _combine_moments(statistic: str, variance: Any, other: Any, covariance: Any) -> float:
    """`other` is the second operand's variance for cor, and the explained variance for a ratio."""
    if statistic == "cor":
        return float(covariance / np.sqrt(variance * other))
    return float({"sd": np.sqrt(variance), "var": variance}.get(statistic, other / variance))
