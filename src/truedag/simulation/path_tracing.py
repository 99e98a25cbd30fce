"""Exact effects by path tracing, for models whose means are affine along the causal paths."""

import math

import numpy as np

from truedag.estimand.scale import Summary
from truedag.estimation.formula.references import VariableReference
from truedag.language.evaluate import Evaluator
from truedag.language.syntax import Expr, Infix, Name, String, map_children
from truedag.language.values import Column, Factor
from truedag.simulation.counterfactual import Counterfactual, NodeAtLag
from truedag.spec.algebra import (
    apply_link,
    build_log_hazard,
    build_mean_expression,
    prune_zero_terms,
    to_affine_form,
)
from truedag.spec.equations import find_draws, find_equation_references, is_constant


def trace_effect(counterfactual: Counterfactual) -> float | None:
    """Compute the exact effect, or return None if it must be simulated."""
    path, estimand = counterfactual.effect_path, counterfactual.estimand
    if not path:
        return 0.0
    if counterfactual.accumulates or estimand.summary in (Summary.RISK, Summary.RESTRICTED_MEAN):
        return None
    for name, _ in path:
        # The population may be selected by a node's noise, and an onset's effect varies over time.
        node = counterfactual.sampler.spec.nodes[name]
        is_averaged = name == estimand.outcome and estimand.conditional
        if node.onset or (
            node.is_random and name in counterfactual.conditioned and not is_averaged
        ):
            return None
    with np.errstate(all="ignore"):
        tracer = _PathTracer(counterfactual)
        for node_at_lag in path:
            if not tracer.trace_node(node_at_lag):
                return None
    effect = tracer.shifts[counterfactual.target]
    return effect if math.isfinite(effect) else None


class _PathTracer:
    """Propagates mean differences. `shifts` is NaN for a node whose difference is not constant."""

    def __init__(self, counterfactual: Counterfactual) -> None:
        self.counterfactual = counterfactual
        contrasts = counterfactual.estimand.contrasts
        self.shifts: dict[NodeAtLag | None, float] = {
            (name, 0): _compute_contrast_difference(*contrast)
            for name, contrast in contrasts.items()
        }
        # Between two constants, any function of the exposures alone moves by one known amount.
        self.contrast_values: list[dict[str, Column]] = [{}, {}]
        if all(is_constant(end) for contrast in contrasts.values() for end in contrast):
            placeholders = {
                name: self._build_placeholder(name)
                for name in (*contrasts, *counterfactual.estimand.transforms)
            }
            self.contrast_values = [
                counterfactual.estimand.evaluate_contrast(placeholders, side) for side in (0, 1)
            ]

    def _build_placeholder(self, name: str) -> Column:
        levels = self.counterfactual.sampler.variable_types[name].levels
        return Factor(np.zeros((1, 1), np.intp), levels) if levels else np.zeros((1, 1))

    def trace_node(self, node_at_lag: NodeAtLag) -> bool:
        counterfactual, (name, k) = self.counterfactual, node_at_lag
        if k == 0 and name in self.contrast_values[0]:
            self.shifts[node_at_lag] = self._compute_difference(Name(name))
            return True
        if counterfactual.sampler.spec.nodes[name].function:
            return False
        estimand, is_target = counterfactual.estimand, node_at_lag == counterfactual.target
        equation = prune_zero_terms(counterfactual.sampler.equations[name])
        mean = build_mean_expression(equation)
        if estimand.scale != "difference" and not estimand.conditional:
            # A common factor on every row's mean is that factor on the overall mean.
            has_constant_path = all(
                node in self.contrast_values[0] for node, _ in counterfactual.effect_path[:-1]
            )
            if not (estimand.scale == "log_ratio" and is_target and has_constant_path):
                return False
        if is_target and estimand.summary is Summary.HAZARD:
            if (log_hazard := build_log_hazard(equation)) is None:
                return False
            mean = log_hazard
        elif is_target:
            if name in counterfactual.sampler.onsets:
                return False
            mean = apply_link(mean, estimand.scale)
        mean = mean if k else self._replace_exposure_functions(mean)
        form = to_affine_form(
            mean, lambda reference: counterfactual.resolve_reference(reference, k) in self.shifts
        )
        if form is None:
            return False
        self.shifts[node_at_lag] = sum(
            weight * self.shifts[counterfactual.resolve_reference(reference, k)]
            for reference, weight in form.weights.items()
            if isinstance(reference, VariableReference)
        )
        return True

    def _replace_exposure_functions(self, expr: Expr) -> Expr:
        """Replace each function of only the exposures with a variable that has a known shift."""
        references = find_equation_references(expr)
        is_known = all(
            reference.is_same_row and reference.name in self.contrast_values[0]
            for reference in references
        )
        if (
            references
            and is_known
            and not any(find_draws(expr))
            and not math.isnan(difference := self._compute_difference(expr))
        ):
            name = f"`{len(self.shifts)}"  # no node's name has a backquote
            self.shifts[name, 0] = difference
            return Name(name)
        return map_children(expr, self._replace_exposure_functions)

    def _compute_difference(self, expr: Expr) -> float:
        low, high = (Evaluator(end)(expr) for end in self.contrast_values)
        if isinstance(low, str | Factor | tuple) or isinstance(high, str | Factor | tuple):
            return math.nan
        return float(np.ravel(high - low)[0])


def _compute_contrast_difference(low: Expr, high: Expr) -> float:
    step = None if isinstance(low, String) else to_affine_form(Infix((high, low), ("-",)))
    if step is None or step.constant is None or any(step.weights.values()):
        return math.nan
    return step.constant
