"""Randomization, crossed groups, group numbers, solved params and `define`."""

import numpy as np
import pandas as pd
import pytest

import truedag as td
from truedag.simulation.param_solver import solve_params
from truedag.simulation.sampler import Sampler
from truedag.simulation.streams import RandomStreams


def sample_replicates(model, name, n, count):
    return Sampler(model.spec, n).sample_batch(RandomStreams(1, n, 0, count), [name]).columns[name]


def solve_model(nodes, **params):
    groups = params.pop("groups", {})
    params = {name: {"solve": p} if isinstance(p, str) else p for name, p in params.items()}
    return solve_params(td.Model(nodes, params=params, groups=groups).spec).params


def test_clusters_are_randomized_to_equal_arms_in_every_order():
    nodes = {"x": {"equation": "randomize([0, 1])", "per": "clinic"}}
    arms = sample_replicates(td.Model(nodes, groups={"clinic": {"count": 6}}), "x", 12, 4000)[
        :, ::2
    ]
    assert np.all(arms.sum(axis=1) == 3)
    _, counts = np.unique(arms, axis=0, return_counts=True)
    assert counts == pytest.approx([200] * 20, rel=0.3)  # 6 choose 3 assignments


def test_a_remainder_is_assigned_with_the_right_probability():
    arms = sample_replicates(td.Model({"x": "randomize([0, 1], [0.75, 0.25])"}), "x", 5, 8000)
    assert set(arms.sum(axis=1)) == {1, 2}
    assert arms.mean(axis=0) == pytest.approx([0.25] * 5, abs=0.02)


@pytest.mark.parametrize("block", ["6", "site", "sex"])
def test_arms_are_balanced_in_each_block(block):
    nodes = {"x": f'randomize(["a", "b", "c"], block={block})', "sex": "bernoulli(0.4)"}
    model = td.Model(nodes, groups={"site": {"size": 6}}, seed=1)
    data = model.sample(120)
    counts = pd.crosstab(data["sex" if block == "sex" else "site"], data["x"])
    assert (counts.max(axis=1) - counts.min(axis=1)).max() <= (block == "sex")
    assert not model.graph.edges


@pytest.mark.parametrize(
    "groups",
    [
        {"subject": {"size": 4}, "item": {"count": 4, "crossed": True}},
        {"item": {"count": 4, "crossed": True}, "subject": {"count": 3, "crossed": True}},
    ],
)
def test_each_subject_meets_each_item_once(groups):
    nodes = {
        "a": {"equation": "normal()", "per": "item"},
        "b": {"equation": "normal(a, 0)", "per": "item"},
    }
    data = td.Model(nodes, groups=groups, seed=1).sample(12)
    assert pd.crosstab(data["subject"], data["item"]).to_numpy().tolist() == [[1] * 4] * 3
    assert data.groupby("item")["a"].nunique().tolist() == [1] * 4
    assert data["a"].equals(data["b"])


def test_a_group_is_a_number_in_arithmetic_and_a_label_in_a_comparison_with_text():
    nodes = {"x": "time > ward", "first": 'ward == "1"', "size": "[10, 20][ward]"}
    data = td.Model(nodes, groups={"ward": {"size": 3, "series": True}}).sample(6)
    assert data["x"].tolist() == [0, 1, 1, 0, 0, 1]
    assert data["first"].tolist() == [1, 1, 1, 0, 0, 0]
    assert data["size"].tolist() == [10] * 3 + [20] * 3


LOGISTIC = {"x": "normal()", "z": "normal()", "y": "bernoulli(logistic(a + x + z))"}


def test_a_prevalence_is_solved_before_interventions_and_again_for_other_params():
    model = td.Model(LOGISTIC, params={"a": {"solve": "mean(y) == p"}, "p": 0.1})
    assert solve_params(model.spec).params["a"] == pytest.approx(-2.880, abs=0.004)
    assert solve_params(model.do(x=3).spec).params == solve_params(model.spec).params
    assert solve_params(model.set(p=0.5).spec).params["a"] == pytest.approx(0, abs=0.004)
    assert td.loads(model.to_toml()).to_dict()["params"]["a"] == {"solve": "mean(y) == p"}


def build_standardized_nodes(weight):
    return {"a": "normal()", "b": "0.5*a + normal(0, s)", "y": f"{weight}*(a + b) + r*normal()"}


def test_linear_targets_are_solved_exactly():
    params = solve_model(build_standardized_nodes(0.4), r="sd(y) == 1", s="sd(b) == 1")
    assert (params["s"] ** 2, params["r"]) == pytest.approx((0.75, 0.52**0.5), rel=1e-9)


def test_an_unreachable_target_gives_the_range():
    with pytest.raises(
        td.TruedagError, match=r"no r reaches .* from 1\.386 to infinity"
    ):  # sqrt(1.92)
        solve_model(build_standardized_nodes(0.8), r="sd(y) == 1", s="sd(b) == 1")


CLUSTERED = {"u": {"equation": "normal(0, b)", "per": "g"}}


@pytest.mark.parametrize(
    ("nodes", "target", "expected", "tolerance"),
    [
        ({"y": "b*x + normal()"}, "cor(x, y) == -0.6", -0.75, 1e-9),
        ({"y": "b*x + normal()"}, "r2(y) == 0.36", 0.75, 1e-9),
        ({"y": "b*x^2 + normal()"}, "r2(y) == 0.5", 0.5**0.5, 0.006),
        ({"y": "poisson(b + 0*x^2)"}, "var(y) == 0.01", 0.01, 1e-5),
        ({"y": "x + b"}, "mean(y > 0) == 0.8413", 1, 0.006),
        (CLUSTERED | {"y": "u + normal()"}, "icc(y) == 0.2", 0.5, 1e-9),
        # With v = exp(b^2), the variance is sqrt(v) + v (v - 1), of which v (v - 1) is between.
        (CLUSTERED | {"y": "poisson(exp(u))"}, "icc(y, g) == 0.24348", 0.5, 0.01),
        (
            {"y": {"equation": "weibull_ph(b, 1)", "censor": 1}},
            "mean(y_event) == 0.5",
            np.log(2),
            0.004,
        ),
    ],
)
def test_each_statistic(nodes, target, expected, tolerance):
    params = solve_model({"x": "normal()"} | nodes, b=target, groups={"g": {"size": 5}})
    assert params["b"] == pytest.approx(expected, abs=tolerance)


def test_targets_that_depend_on_each_other_are_solved_together():
    nodes = {"x": "normal()", "y": "b*x + normal(0, s)"}
    params = solve_model(nodes, b="cor(x, y) == 0.6", s="sd(y) == 2")
    assert (params["b"], params["s"]) == pytest.approx((1.2, 1.6), rel=1e-6)


@pytest.mark.parametrize(
    ("target", "pattern"),
    [
        ("mean(y) == 1.5", "from 0 to 1"),
        ("mean(x) == 1", "is 0 for every a"),
        ("median(y) == 1", "a statistic == a value"),
        ("mean(w) == 1", "w is not a node"),
        ("icc(y) == 0.1", "exactly one group"),
    ],
)
def test_an_invalid_target_is_an_error(target, pattern):
    with pytest.raises(td.TruedagError, match=pattern):
        solve_model(LOGISTIC, a=target)


def test_unused_params_are_listed():
    params = {"b": 1, "beta": 2, "k": 5, "p": 0.2, "cut": 1, "a": {"solve": "mean(y) == p"}}
    model = td.Model(
        {"x": "beta(0.5, 2)", "y": "a + b*x"},
        params=params,
        groups={"g": {"size": "k"}},
        candidates={"c": {"formula": "y ~ x", "where": "x < cut"}},
    )
    assert model.spec.unused_params == ("beta",)


def test_define_adds_and_replaces_nodes():
    model = td.Model({"u": {"equation": "normal()", "latent": True}, "y": "u"}, seed=1)
    data = model.define(u="2", w="y + 1").sample(1)
    assert data.to_dict("records") == [{"y": 2, "w": 3}]
