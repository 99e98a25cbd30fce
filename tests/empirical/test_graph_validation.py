"""A true graph survives, however awkward its equations; a wrong one does not."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import truedag as td
from truedag.empirical.independence.graph_validation import adjust_holm

E = "normal(0, 1)"
SUM = "(a + b + c + d)"
LEVELS = 'categorical(["a", "b", "c"], [0.2, 0.3, 0.5])'


def make_latent(equation, **keys):
    return {"equation": equation, "latent": True, **keys}


def make_siblings(equation, **causes):
    """x and y share their causes and their shape, which is the hardest case."""
    return {"nodes": {**(causes or {"z": E}), "x": equation, "y": equation}}


TRUE_GRAPHS = {
    "line": make_siblings(f"z + {E}"),
    "square": make_siblings(f"z^2 + {E}"),
    "wave": make_siblings(f"2 * sin(4 * z) + 0.5 * {E}"),
    "jump": make_siblings(f"4 * (z > 0.3) + 0.5 * {E}"),
    "funnel": make_siblings("normal(z, exp(z))"),
    "heavy tails": make_siblings("student_t(1, z, 1)", z="student_t(1, 0, 1)"),
    "rare events": make_siblings("bernoulli(logistic(-4 + 2 * z))"),
    "steep logit": make_siblings(f"bernoulli(logistic(2 * {SUM}))", **dict.fromkeys("abcd", E)),
    "counts": make_siblings("negbin(exp(1 + a + 0.5 * b), 2)", a=E, b=E),
    "product": make_siblings(f"2 * a * b * c + {E}", a=E, b=E, c=E),
    "factors": make_siblings('["p", "q", "r"][ordinal(2 * (z == "a"), [0, 2])]', z=LEVELS),
    "series": make_siblings("z + ar1(0.9)", z="ar1(0.8)"),
    "random walks": make_siblings(f"random_walk(0.3) + {E}"),
    "seasons": make_siblings(f"2 * sin(2 * pi * time / 12) + 0.01 * time + {E}"),
    "groups": {
        "groups": {"g": {"size": 15}},
        "nodes": {**dict.fromkeys("uv", make_latent(E, per="g")), "x": f"u + {E}", "y": f"v + {E}"},
    },
    "shared groups": make_siblings(f"u + {E}", u=make_latent(E, per="g"))
    | {"groups": {"g": {"size": 2}}},
    "panel": make_siblings("ar1(0.8)", u=make_latent(E))
    | {"groups": {"g": {"size": 6, "series": True}}},
}  # fmt: skip


@pytest.mark.parametrize("shape", ["max(a, b, c)", "abs(a - b) + abs(c)", "ifelse(a > b, c, 0)"])
def test_a_sharp_function_of_three_parents_is_not_a_missing_edge(shape):
    model = td.Model(**make_siblings(f"{shape} + 0.1 * {E}", a=E, b=E, c=E))
    graph = td.loads("dag { {a b c} -> {x y}; a -> b -> c; a -> c }")
    rejections = [bool(graph.test(model.sample(600, seed=seed)).rejected) for seed in range(4)]
    assert sum(rejections) <= 1


@pytest.mark.parametrize("name", TRUE_GRAPHS)
def test_a_true_graph_is_seldom_rejected(name):
    true_model, runs = td.Model(**TRUE_GRAPHS[name]), 80
    # The bare graph gives no hint of the shapes. Only a spec can tell of groups and series.
    model = (
        true_model
        if true_model.spec.is_temporal or true_model.spec.groups
        else td.Model.from_spec(true_model.graph)
    )
    results = [model.test(true_model.sample(300, seed=seed)) for seed in range(runs)]
    assert all(result.tests and not result.untested for result in results)
    assert sum(bool(result.rejected) for result in results) <= stats.binom.ppf(0.99, runs, 0.05)


@pytest.mark.parametrize(
    ("x", "y", "shape"),
    [
        (f"z + {E}", f"z + 0.3 * x + {E}", "trend"),
        (E, f"z + 0.5 * x^2 + {E}", "curve"),
        ("bernoulli(logistic(z))", "bernoulli(logistic(z + 1.2 * x))", "trend"),
        (f"z^2 + {E}", "poisson(exp(0.5 * z + 0.3 * x))", "trend"),
        (LEVELS, f'z + 0.7 * (x == "b") + {E}', "trend"),
    ],
)
def test_a_missing_edge_is_found(x, y, shape):
    true_model = td.Model(nodes={"z": E, "x": x, "y": y})
    for seed in range(5):
        (test,) = td.loads("dag { x <- z -> y }").test(true_model.sample(600, seed=seed)).rejected
        assert (test.x, test.y, test.given, test.shape) == ("x", "y", ("z",), shape)


@pytest.mark.parametrize("name", ["series", "random walks", "groups", "shared groups", "panel"])
def test_there_is_power_in_groups_and_series(name):
    keys = TRUE_GRAPHS[name]
    true_model = td.Model(
        **keys | {"nodes": keys["nodes"] | {"y": f"{keys['nodes']['y']} + 0.6 * x"}}
    )
    result = td.Model(**keys).test(true_model.sample(900, seed=1))
    assert {result.missing_edges[0].parent, result.missing_edges[0].child} == {"x", "y"}


def test_the_effect_is_the_partial_correlation():
    data = td.Model(nodes={"z": E, "x": f"z + {E}", "y": f"z - 0.5 * x + {E}"}).sample(
        20_000, seed=1
    )
    (test,) = td.loads("dag { x <- z -> y }").test(data).tests
    assert test.effect == pytest.approx(-0.5 / np.sqrt(1.25), abs=0.02)


def test_the_edge_named_explains_every_rejection():
    edges = "a -> b -> c -> d -> e  f -> c"
    data = td.loads(f"dag {{ {edges} a -> d [beta=0.6] }}").sample(3000, seed=1)
    result = td.loads(f"dag {{ {edges} }}").test(data)
    (edge,) = result.missing_edges
    assert (edge.parent, edge.child, edge.directed) == ("a", "d", True)
    assert edge.explains == len(result.rejected) > 1


def test_the_statements_are_the_graph_s():
    model = td.loads("dag { u [latent] a -> b -> c -> d  u -> b  u -> d  e <-> c }")
    tests = model.test(model.sample(200, seed=1)).tests
    implied = model.graph.independencies()
    assert {(t.x, t.y, t.given) for t in tests} == {(i.x, i.y, i.given) for i in implied}


def test_selection_is_no_missing_edge():
    nodes = {"x": E, "y": E, "c": f"x + y + {E}"}
    selected = td.Model(nodes=nodes, select="c > 0")
    assert not selected.test(selected.sample(3000, seed=1)).tests
    gaps = td.Model(nodes=nodes | {"x": {"equation": E, "missing": "c > 0"}})
    result = gaps.test(gaps.sample(3000, seed=1))
    assert not result.tests
    assert "complete rows" in result.untested[0].reason


@pytest.mark.parametrize(
    ("keys", "n", "reason"),
    [
        (TRUE_GRAPHS["line"], 10, "too few complete rows"),
        (TRUE_GRAPHS["groups"], 60, "4 groups are too few"),
        ({"nodes": {"z": E, "x": "z^2", "y": f"z + {E}"}}, 100, "is determined"),
        ({"nodes": {"x": "bernoulli(0)", "y": E}}, 100, "does not vary"),
        (
            make_siblings("bernoulli(logistic(u + z))", z=E, u=make_latent(E, per="g"))
            | {"groups": {"g": {"size": 3}}},
            300,
            "additive",
        ),
    ],
)
def test_what_cannot_be_tested_is_said(keys, n, reason):
    model = td.Model(**keys)
    result = model.test(model.sample(n, seed=1))
    assert not result.tests
    assert reason in result.untested[0].reason
    assert "say nothing" in repr(result)


@given(st.lists(st.floats(0, 1), min_size=1, max_size=12))
def test_holm(p):
    assert adjust_holm(p) == pytest.approx(_adjust_holm(p))


def _adjust_holm(p):
    return [
        min(1, max(other * sum(rest >= other for rest in p) for other in p if other <= value))
        for value in p
    ]
