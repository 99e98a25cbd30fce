"""Conversion of a graph without equations to a spec with generated linear equations."""

import math
import zlib
from typing import Any

from truedag.graph.dag import Dag
from truedag.language.syntax import quote_name
from truedag.spec.build import build_spec
from truedag.spec.model import Spec
from truedag.spec.source_map import SourceMap

GENERATED_EQUATIONS_NOTE = (
    "The graph has no equations, so each node is the weighted sum of its parents plus standard "
    "normal noise. An edge's weight is its beta or else a value from 0.4 to 0.8, divided by the "
    "square root of the number of parents. The size of each bias depends on these weights."
)


def _compute_default_weight(parent: str, child: str, parent_count: int) -> float:
    # Weights that differ from edge to edge prevent path cancellation; the square root
    # bounds the variances in dense graphs.
    jitter = zlib.crc32(f"{parent}->{child}".encode()) / 2**32
    return round((0.4 + 0.4 * jitter) / math.sqrt(parent_count), 3)


def build_spec_from_graph(dag: Dag, file: str = "") -> Spec:
    """Build a linear Gaussian spec whose graph is `dag`.

    Each bidirected edge becomes a latent common cause, the adjusted nodes become a candidate, and
    rows are selected where every selected node is positive.

    Parameters
    ----------
    dag : Dag
        The graph. An edge's ``beta`` is its coefficient; other edges get a deterministic default.
    file : str
        The file name for error locations.
    """
    weights: dict[str, dict[str, float | None]] = {name: {} for name in dag.nodes}
    for parent, child in dag.edges:
        weights[child][parent] = dag.beta.get((parent, child))
    for a, b in dag.bidirected:
        cause = f"cause of {a} and {b}"
        covariance = dag.beta_bidirected.get((a, b), dag.beta_bidirected.get((b, a)))
        root = None if covariance is None else math.sqrt(abs(covariance))
        weights[cause] = {}
        weights[a][cause] = root
        weights[b][cause] = root and math.copysign(root, covariance or 0)

    nodes = {}
    for name, parents in weights.items():
        terms = []
        for parent, weight in parents.items():
            default = _compute_default_weight(parent, name, len(parents))
            terms.append(f"{default if weight is None else weight} * {quote_name(parent)}")
        variance = float(dag.node_attributes.get(name, {}).get("eps") or 1)
        nodes[name] = {
            "equation": " + ".join([*terms, f"normal(0, {math.sqrt(variance):.12g})"]).replace(
                " + -", " - "
            ),
            "latent": name in dag.latent or name not in dag.nodes or None,
            "pos": dag.pos.get(name),
            "label": dag.labels.get(name),
        }
    document: dict[str, Any] = {"description": GENERATED_EQUATIONS_NOTE, "nodes": nodes}
    if dag.selected:
        document["select"] = " and ".join(
            f"{quote_name(name)} > 0" for name in dag.sort_nodes(dag.selected)
        )
    exposures, outcomes = (
        dag.sort_nodes(dag.exposure),
        dag.sort_nodes(dag.outcome),
    )
    if exposures and len(outcomes) == 1:
        exposure = [*exposures] if len(exposures) > 1 else exposures[0]
        document["question"] = {"exposure": exposure, "outcome": outcomes[0]}
        if dag.adjusted:
            terms = [*map(quote_name, dict.fromkeys([*exposures, *dag.sort_nodes(dag.adjusted)]))]
            formula = f"{quote_name(outcomes[0])} ~ {' + '.join(terms)}"
            document |= {"candidates": {"adjusted": formula}, "propose": True}
    return build_spec(document, SourceMap(file), dag)
