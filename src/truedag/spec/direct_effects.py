"""Which nodes belong to a direct effect, instead of being mediators that it holds fixed."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from truedag.estimation.formula.references import VariableReference
from truedag.language.syntax import Expr, Name, map_children
from truedag.spec.algebra import apply_link, build_mean_expression, to_affine_form
from truedag.spec.nodes import Node, find_ancestors


def find_direct_nodes(
    nodes: Mapping[str, Node], exposures: Collection[str], outcome: str
) -> frozenset[str]:
    """Find the nodes through which a direct effect passes.

    A node without noise only names a subexpression, so it is part of its children's equations.
    Noise is a draw, or a latent root with no other child. If the outcome has no noise and does not
    reference an exposure, as in ``change = post - pre``, the effect is that on its components.
    """
    child_counts = Counter(name for node in nodes.values() for name in node.parents)
    noise_terms = {
        name
        for name, node in nodes.items()
        if node.latent and node.is_random and not node.parents and child_counts[name] == 1
    }
    deterministic = {
        name
        for name, node in nodes.items()
        if not (node.is_random or node.onset or noise_terms & {*node.parents} or name in exposures)
        and not (
            any(reference.lag for reference in node.references)
            and name in find_ancestors(nodes, node.parents)
        )
    }
    components = find_ancestors({name: nodes[name] for name in deterministic}, [outcome])
    if not components.isdisjoint(exposures):
        components = set()
    return frozenset((deterministic | components) & {*nodes} - {outcome})


def is_mediated_by_person_time(
    nodes: Mapping[str, Node], exposures: Iterable[str], outcome: str
) -> bool:
    """Test whether the only mediators are factors of the outcome's mean, as person-time is.

    Such a factor is the offset of a rate model, so a rate ratio holds it fixed.
    """
    node, exposures = nodes[outcome], {*exposures}
    mediators = [
        name
        for name in node.parents
        if name not in exposures and find_ancestors(nodes, [name]) & exposures
    ]
    log_mean = apply_link(build_mean_expression(node.equation), "log_ratio")

    def is_offset(name: str) -> bool:
        offset = apply_link(Name(name), "log_ratio")
        replaced = replace_subexpression(log_mean, offset, Name("`offset"))
        form = to_affine_form(replaced, lambda reference: reference.name in (name, "`offset"))
        return form is not None and form.weights == {VariableReference("`offset"): 1.0}

    return bool(mediators) and all(map(is_offset, mediators))


def replace_subexpression(expr: Expr, old: Expr, new: Expr) -> Expr:
    """Replace each occurrence of `old` in `expr` with `new`."""
    if expr == old:
        return new
    return map_children(expr, lambda child: replace_subexpression(child, old, new))
