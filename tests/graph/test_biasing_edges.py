import random
from itertools import combinations

import pytest

from truedag.graph import biasing_edges
from truedag.graph.biasing_edges import find_biasing_edges
from truedag.graph.dag import Dag


def enumerate_biasing_edges(dag, exposures, outcome, given, is_direct):
    """List every open path, straight from the definition."""
    open_colliders = dag.find_ancestors(given)
    steps = {node: [] for node in dag.nodes}  # (neighbor, has arrowhead here, and there, edge)
    for sign, edges in (("->", dag.edges), ("<->", dag.bidirected)):
        for a, b in edges:
            steps[a].append((b, sign == "<->", True, (a, sign, b)))
            steps[b].append((a, True, sign == "<->", (a, sign, b)))
    expected = set()

    def extend_path(nodes, edges, arrives_at_head, is_causal):
        if nodes[-1] == outcome:
            if not is_causal or (is_direct and len(edges) > 1):
                expected.update(edges)
            return
        for neighbor, head_here, head_there, edge in steps[nodes[-1]]:
            is_collider = arrives_at_head and head_here
            is_open = nodes[-1] in open_colliders if is_collider else nodes[-1] not in given
            if is_open and neighbor not in nodes and neighbor not in exposures:
                extend_path(
                    [*nodes, neighbor], [*edges, edge], head_there, is_causal and not head_here
                )

    for exposure in exposures:
        extend_path([exposure], [], False, True)
    return expected


def generate_case(seed, node_count, edge_count):
    rng = random.Random(seed)
    nodes = [f"v{index}" for index in range(node_count)]
    pairs = list(combinations(nodes, 2))
    dag = Dag(nodes, rng.sample(pairs, edge_count), rng.sample(pairs, rng.randrange(3)))
    rng.shuffle(nodes)
    exposures = [nodes.pop() for _ in range(rng.choice([1, 1, 1, 2]))]
    return dag, exposures, nodes.pop(), nodes[: rng.randrange(5)], rng.random() < 0.2


@pytest.mark.parametrize(
    ("node_count", "edge_count", "case_count"), [(7, 11, 600), (12, 20, 200), (25, 42, 100)]
)
def test_marked_edges_agree_with_path_enumeration(node_count, edge_count, case_count):
    for seed in range(case_count):
        case = generate_case(seed, node_count, edge_count)
        result = find_biasing_edges(*case)
        assert result.is_complete, seed
        assert result.edges == enumerate_biasing_edges(*case), seed


def test_a_complete_graph_needs_no_enumeration():
    nodes = [f"v{index}" for index in range(40)]
    dag = Dag(nodes, combinations(nodes, 2))
    result = find_biasing_edges(dag, ["v38"], "v39", ["v20"])
    expected = {(a, "->", b) for a, b in dag.edges if a not in ("v20", "v38")}
    assert (result.edges, result.is_complete) == (expected, True)


def test_reaching_the_limit_is_reported(monkeypatch):
    monkeypatch.setattr(biasing_edges, "MAX_SEARCH_STATES", 2)
    dag = Dag(edges=[("top", "left"), ("left", "x"), ("top", "right"), ("right", "y")])
    assert not find_biasing_edges(dag, ["x"], "y", []).is_complete
