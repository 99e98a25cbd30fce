"""Calibration of latent group effects, as the random intercepts of a mixed model."""

import math
from dataclasses import replace

from truedag.empirical.calibration.equation_fitting import EquationFitter
from truedag.empirical.calibration.equation_templates import (
    EquationTemplate,
)
from truedag.empirical.calibration.node_data import NodeData
from truedag.empirical.column_binding import BoundData
from truedag.errors import TruedagError, format_list
from truedag.estimation.design.groups import get_groups
from truedag.estimation.formula.references import VariableReference
from truedag.language.syntax import Name, quote_name
from truedag.spec.equations import Draw, find_equation_references
from truedag.spec.nodes import Node

_NEGLIGIBLE_SD = 0.01  # relative to the residual sd, or on the scale of the link
_MIXED_DISTRIBUTIONS = ("normal", "bernoulli", "binomial", "poisson", "negbin")


def find_random_intercept(
    bound: BoundData, node: Node, template: EquationTemplate, name: str
) -> Node:
    """Return the only identifiable kind of latent parent: a random intercept with one child."""
    parent, nodes = bound.spec.nodes[name], bound.spec.nodes
    terms = [t for t in template.terms if VariableReference(name) in find_equation_references(t)]
    children = [other for other in nodes.values() if name in other.parents]
    siblings = [
        n for n in node.parents if n not in bound.batch.columns and nodes[n].per == parent.per
    ]
    is_identified = len(children) == len(siblings) == 1 and terms == [Name(name)]
    if is_identified and parent.per and not (parent.references or node.per):
        return parent
    raise TruedagError(
        f"it depends on {name}, for which the data have no column",
        hint=f"Calibrate without {name}; then add it back with an assumed coefficient.",
    )


def fit_random_intercepts(
    fitter: EquationFitter, template: EquationTemplate, rows: NodeData, intercept_nodes: list[Node]
) -> tuple[str, dict[str, str]]:
    """Fit a mixed model. Return the child's equation, and each intercept's by node name."""
    names = [node.name for node in intercept_nodes]
    if (
        template.distribution not in _MIXED_DISTRIBUTIONS
        or template.shift
        or template.multiplier != 1
    ):
        choices = format_list(_MIXED_DISTRIBUTIONS, "or")
        message = f"the random effect {names[0]} needs a node that is {choices}"
        raise TruedagError(message, hint=f"Calibrate without {format_list(names)}.")
    groups = {
        f"g{index}": get_groups(fitter.batch, str(node.per)).codes[0, rows.row_indices]
        for index, node in enumerate(intercept_nodes)
    }
    suffix = "".join(f" + {quote_name(name)}" for name in names)
    fit_node = fitter.fit_additive if template.distribution == "normal" else fitter.fit_glm
    equation, fit = fit_node(template, replace(rows, groups=groups), suffix)
    intercepts = {}
    for group, node in zip(groups, intercept_nodes, strict=True):
        sd = fit.parameters[f"sd(Intercept | {group})"].value.item()
        original = node.equation.arguments[-1] if isinstance(node.equation, Draw) else None
        intercepts[node.name] = f"normal(0, {fitter.format_coefficient(sd, original)})"
        if sd < _NEGLIGIBLE_SD * math.sqrt(fit.dispersion[0]):
            fitter.notes.append(
                f"the fitted sd of {node.name} is about 0, as few groups often give"
            )
    return equation, intercepts
