"""Every answer that R's dagitty gave; see data/README.md."""

import json
from pathlib import Path

import pytest

from truedag.api.graph import Graph
from truedag.graph.dag import Dag

DATA = Path(__file__).parent / "data"


def read_records(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def sort_sets(items):
    return sorted(map(sorted, items))


def assert_matches(case):
    graph = Graph.parse(case["text"])
    assert sorted(graph.nodes) == case["nodes"]
    assert sorted(map(list, graph.edges)) == case["edges"]
    assert sort_sets(graph.bidirected) == case["bidirected"]
    assert sorted(graph.latent) == case["latent"]
    assert (sorted(graph.exposure), graph.outcome) == (case["exposure"], (case["outcome"],))
    for effect in ("total", "direct"):
        assert sort_sets(graph.adjustment_sets(effect=effect)) == case[f"minimal_{effect}"]
        optimal = graph.optimal_set(effect=effect)
        assert (optimal is None) == (not case[f"minimal_{effect}"])
        assert optimal is None or graph.check(adjust=optimal, effect=effect).valid
    canonical = graph.canonical_set()
    assert (None if canonical is None else sorted(canonical)) == case["canonical"]
    if case["n_all_total"] is not None:
        assert len(list(graph.adjustment_sets(minimal=False))) == case["n_all_total"]
    for check in case["checks"]:
        assert graph.check(adjust=check["adjust"]).valid == check["valid"]
    for test in case["dsep"]:
        assert graph.separated(test["x"], test["y"], test["given"]) == test["separated"]
    if case["paths"] is not None:
        paths = sorted((str(path), path.open) for path in graph.paths())
        assert paths == [(path["path"], path["open"]) for path in case["paths"]]
    if case["independencies"] is not None:
        actual = sorted((i.x, i.y, list(i.given)) for i in graph.independencies())
        assert actual == sorted((i["x"], i["y"], i["given"]) for i in case["independencies"])


@pytest.mark.parametrize("case", read_records(DATA / "graphs.jsonl"), ids=lambda case: case["id"])
def test_random_graph(case):
    assert_matches(case)


def test_published_examples(shared):
    cases = read_records(shared / "reference/graphs/graphs.jsonl")
    examples = [case for case in cases if case["id"].startswith("example-")]
    assert len(examples) == 10
    for case in examples:
        assert_matches(case)


@pytest.mark.parametrize("case", read_records(DATA / "controls.jsonl"), ids=lambda case: case["id"])
def test_good_and_bad_controls(case):
    graph = Graph(Dag(edges=[(a, b) for a, b, _ in case["edges"]], latent=case["latent"]))
    assert graph.check("X", "Y", []).valid == case["valid_without"]
    assert graph.check("X", "Y", ["Z"]).valid == case["valid_with"]


EXPECTED = json.loads((DATA / "dagitty_text/expected.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize("name", EXPECTED)
def test_text_is_read_as_dagitty_reads_it_and_written_back_whole(name):
    graph = Graph.parse((DATA / "dagitty_text" / name).read_bytes().decode())
    dag = graph.dag
    marks = ("nodes", "exposure", "outcome", "latent", "adjusted", "selected")
    assert EXPECTED[name] == {
        **{mark: sorted(getattr(dag, mark)) for mark in marks},
        "edges": sorted(map(list, dag.edges)),
        "bidirected": sort_sets(dag.bidirected),
        "pos": {node: list(pos) for node, pos in dag.pos.items()},
        "beta": sorted([*edge, beta] for edge, beta in dag.beta.items()),
        "beta_bidirected": sorted([*edge, beta] for edge, beta in dag.beta_bidirected.items()),
    }
    assert Graph.parse(graph.to_dagitty()) == graph
