"""Random exercises: a linear model in which the student must find a valid adjustment set."""

import math
import random
from itertools import combinations

from truedag.graph.adjustment import iterate_minimal_sets
from truedag.graph.biasing_edges import find_biasing_edges
from truedag.graph.dag import Dag

_COVARIATE_NAMES = "abcdefghjk"
_MEAN_DEGREE = 2.8
_MIN_SIZE_WITH_LATENT = 6
_HEADER = '''title = "Practice: {size} nodes"
description = """
Which nodes would you adjust for, to estimate the total effect of x on y? Choose a set, and then
check it: the study simulates your regression, and shows its bias."""
n = 500
replicates = 500
seed = {seed}

[nodes]
'''


def generate_exercise(size: int, seed: int) -> str:
    """Generate the TOML of an exercise.

    Parameters
    ----------
    size : int
        The number of nodes, from 4 to 12.
    seed : int
        The same size and seed give the same exercise.

    Returns
    -------
    str
        A spec in which x affects y, some observed set is valid, and adjusting for everything
        is not. In most exercises, adjusting for nothing is not valid either.
    """
    rng = random.Random(f"{size}/{seed}")
    needs_adjustment = rng.random() < 0.85
    while not _is_instructive(dag := _generate_dag(rng, size), needs_adjustment):
        pass
    lines = []
    for name in sorted(dag.nodes):  # alphabetical, so that the order gives no hint
        parents = sorted(dag.get_parents(name))
        # Weights are positive, so that the biases of several back doors do not cancel.
        terms = [f"{rng.uniform(0.7, 1.2) / math.sqrt(len(parents)):.1f} * {p}" for p in parents]
        equation = '"' + " + ".join([*terms, "normal(0, 1)"]) + '"'
        entry = f"{{ equation = {equation}, latent = true }}" if name in dag.latent else equation
        lines.append(f"{name} = {entry}\n")
    question = '\n[question]\nexposure = "x"\noutcome = "y"\n'
    return _HEADER.format(size=size, seed=seed % 2**32) + "".join(lines) + question


def _generate_dag(rng: random.Random, size: int) -> Dag:
    covariates = list(_COVARIATE_NAMES[: size - 2])
    latent = rng.sample(covariates, size >= _MIN_SIZE_WITH_LATENT and rng.random() < 0.6)
    order = rng.sample([*covariates, "x", "y"], size)
    pairs = list(combinations(order, 2))
    edge_count = min(round(_MEAN_DEGREE * size / 2), len(pairs) - 1)
    return Dag(order, rng.sample(pairs, edge_count), latent=latent)


def _is_instructive(dag: Dag, needs_adjustment: bool) -> bool:
    covariates = dag.observed - {"x", "y"}
    if "y" not in dag.find_descendants(["x"]) or any(
        len(dag.get_parents(node) + dag.get_children(node)) < (2 if node in dag.latent else 1)
        for node in dag.nodes
    ):
        return False
    minimal_set = next(iterate_minimal_sets(dag, ["x"], "y"), None)
    if minimal_set is None or bool(minimal_set) != needs_adjustment:
        return False
    has_descendant = not covariates.isdisjoint(
        dag.find_descendants(dag.find_descendants(["x"]) & dag.find_ancestors(["y"]) - {"x"})
    )
    return has_descendant or bool(find_biasing_edges(dag, ["x"], "y", covariates).edges)
