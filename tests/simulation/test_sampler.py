"""The guarantees about randomness, and what interventions, groups and lags do to a sample."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from helpers.models import build_model, parse_nodes
from helpers.reference_simulator import RandomModel
from hypothesis import given, settings
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal

import truedag as td
from truedag.simulation.sampler import Sampler
from truedag.simulation.streams import RandomStreams

MIXED = "x = L(z); k = poisson(exp(x)); g = gamma(exp(z), 2); y = x + k + e; t = ar1(0.5)"


@settings(max_examples=25)
@given(st.integers(0, 10**6))
def test_the_order_of_the_nodes_does_not_matter(seed):
    spec = RandomModel(seed).build_model().to_dict()
    shuffled = dict(random.Random(seed).sample(list(spec["nodes"].items()), len(spec["nodes"])))
    first, second = td.Model(**spec).sample(), td.Model(**spec | {"nodes": shuffled}).sample()
    assert_frame_equal(first, second, check_like=True, check_exact=True)


def test_a_new_node_changes_only_its_descendants():
    before = build_model(MIXED).sample()
    after = build_model(MIXED.replace("y = x", "y = w + x")).sample()
    assert_frame_equal(before.drop(columns="y"), after.drop(columns=["y", "w"]), check_exact=True)
    assert (after["y"] - after["w"]).to_numpy() == pytest.approx(before["y"])


def test_results_do_not_depend_on_the_workers():
    mixed = build_model(MIXED, n=300, replicates=700)
    single_threaded = mixed.analyze(workers=1)
    assert mixed.analyze(workers=3) == single_threaded
    with ThreadPoolExecutor(2) as pool:
        assert mixed.analyze(executor=pool) == single_threaded
    assert_frame_equal(mixed.sample(30_000, workers=1), mixed.sample(30_000, workers=3))


@pytest.mark.parametrize("text", [MIXED, "x = L(lag(y)); y = poisson(exp(0.3*x))"])
def test_more_replicates_extend_a_study_and_sample_gives_the_first(text):
    mixed = build_model(
        text, n=300, candidates={"line": {"formula": "y ~ x", "family": "gaussian"}}
    )
    mixed = mixed.ask(scale="difference")
    short, long = (mixed.analyze(replicates=r).estimates["estimate"] for r in (230, 700))
    assert list(short) == pytest.approx(list(long[:230]), rel=1e-12)
    data = mixed.sample()
    assert long[0] == pytest.approx(np.polyfit(data["x"], data["y"], 1)[0])


def test_without_a_seed_one_is_drawn_and_reported_and_global_state_is_untouched():
    unseeded = build_model(MIXED, seed=None)
    state = random.getstate(), np.random.get_state()[1].tolist()  # noqa: NPY002
    data, result = unseeded.sample(), unseeded.analyze(replicates=20)
    assert state == (random.getstate(), np.random.get_state()[1].tolist())  # noqa: NPY002
    assert_frame_equal(data, unseeded.sample(seed=data.attrs["seed"]))
    assert result == unseeded.analyze(replicates=20, seed=result.seed)
    assert not data.equals(unseeded.sample())


def test_parts_of_a_batch_give_the_same_data_as_the_whole():
    sampler, streams = Sampler(build_model(MIXED).spec, 3000), RandomStreams(1, 3000, 21, 50)
    whole = sampler.sample_batch(streams, ["y", "t"]).columns
    for max_count in (8, 45):
        parts = [
            sampler.sample_batch(part, ["y", "t"]) for part in streams.split_replicates(max_count)
        ]
        for name, column in whole.items():
            assert np.array_equal(np.vstack([part.columns[name] for part in parts]), column)


def test_each_call_is_an_independent_draw():
    assert build_model("x = e; y = e - e").sample(20_000)["y"].var() == pytest.approx(2, rel=0.05)


def test_models_are_immutable():
    base = td.load("collider")
    before = base.sample()
    changed = base.set(effect=0).do(temperature=1).sample()
    assert_frame_equal(before, base.sample())
    assert (changed["temperature"] == 1).all()
    noise = before["vegetation"] - 0.75 * before["temperature"]
    assert changed["vegetation"].to_numpy() == pytest.approx(noise)


def test_a_fraction_stays_a_fraction():
    counts = td.Model({"x": "poisson(k)", "y": "2 * x", "z": "k"}, params={"k": 3}, seed=1)
    assert counts.sample()["x"].dtype.kind == "i"
    assert counts.do(x=0.5).set(k=0.5).sample(1).iloc[0].tolist() == [0.5, 1, 0.5]


def test_do_takes_a_level_or_an_equation():
    base = build_model('x = categorical(["a", "b"], [0.5, 0.5]); y = (x == "b") + z')
    data, intervened = base.sample(), base.do(x="b", z="z + 1").sample()
    assert list(intervened["x"].cat.categories) == ["a", "b"]
    assert intervened["y"].to_numpy() == pytest.approx(data["z"] + 2)


def test_standardize_refers_to_the_population():
    base = build_model("x = uniform(0, 12); y = standardize(x); w = center(exp(z))")
    data = base.sample(5)
    assert data["y"].to_numpy() == pytest.approx((data["x"] - 6) / 12**0.5)
    assert data["w"].to_numpy() == pytest.approx(np.exp(data["z"]) - np.exp(0.5), abs=0.01)
    assert base.do(x=6).sample(5)["y"].tolist() == [0] * 5


def test_latent_nodes_selection_and_missing_values():
    keys = {"x": {"missing": "x > 1"}}
    base = build_model("x = u + e; y = x", "u", keys, select="y > 0")
    data = base.sample()
    assert list(data) == ["x", "y"]
    assert "u" in base.sample(latent=True)
    assert data["y"].min() > 0
    assert data["x"].isna().equals(data["y"] > 1)


def test_groups_nest_cycle_and_share_their_draws():
    groups = {"district": {"size": 7}, "school": {"size": [2, 3], "within": "district"}}
    text = "x = u + e; y = group_mean(x, school)"
    data = build_model(text, keys={"u": {"per": "school"}}, groups=groups).sample(14)
    assert data["school"].tolist() == [1, 1, 2, 2, 2, 3, 3, 4, 4, 5, 5, 5, 6, 6]
    assert data["district"].tolist() == [1] * 7 + [2] * 7
    assert data.groupby("school")["u"].nunique().eq(1).all()
    assert data["y"].to_numpy() == pytest.approx(data.groupby("school")["x"].transform("mean"))


@pytest.mark.parametrize("shape", ["{}", "tanh({})"])
def test_feedback_is_stepped_within_each_series(shape):
    loop = f"x = 0.4 * {shape.format('lag(y, 2, 7)')} + a; y = x + 0.3*lag(y) + b"
    data = build_model(loop, groups={"unit": {"size": [5, 3], "series": True}}).sample(16)
    transform = np.tanh if "tanh" in shape else lambda value: value
    for _, unit in data.groupby("unit"):
        y = []
        for t, row in enumerate(unit.itertuples()):
            x = 0.4 * transform(y[t - 2] if t > 1 else 7) + row.a
            y.append(x + 0.3 * (y[t - 1] if t else 0) + row.b)
        assert unit["y"].tolist() == pytest.approx(y)
        assert unit["time"].tolist() == list(range(1, len(unit) + 1))


@pytest.mark.parametrize(
    ("equation", "step"),
    [
        (
            "0.9*tanh(lag(y)) - 0.3*lag(y, 3) + a",
            lambda y, a: 0.9 * np.tanh(y[-1]) - 0.3 * y[-3] + a,
        ),
        ("max(lag(y), a)", lambda y, a: max(y[-1], a)),
        ("(lag(y) + (a > 0)) % 7", lambda y, a: (y[-1] + (a > 0)) % 7),
    ],
    ids=["fast mixing", "slow mixing", "no mixing"],
)
def test_a_segmented_series_equals_a_sequential_pass(equation, step):
    data, expected = build_model(f"x = e; y = {equation}").sample(1237), [0, 0, 0]
    for a in data["a"]:
        expected.append(step(expected, a))
    assert data["y"].tolist() == pytest.approx(expected[3:], abs=1e-12)


def test_a_markov_chain_of_levels():
    chain = 'categorical(["dry", "wet"], [1 - p, p])'
    weather = td.Model({"p": 'ifelse(lag(w) == "wet", 0.8, 0.1)', "w": chain}, seed=1)
    assert (weather.sample(5000)["w"] == "wet").mean() == pytest.approx(1 / 3, abs=0.05)


@pytest.mark.parametrize("equation", ["1.05*lag(y) + e", "lag(y)^2 + 2 + e", "ar1(1.0)"])
def test_an_explosive_process_is_an_error(equation):
    with pytest.raises(td.TruedagError, match="explosive"):
        td.Model(parse_nodes(f"y = {equation}")).sample()


def test_potential_outcomes_share_each_rows_noise():
    data = build_model("x = L(z); y = poisson(exp(0.5*x + z))").potential_outcomes(50_000)
    assert data["y"].equals(data["y_1"].where(data["x"] == 1, data["y_0"]))
    assert data["y_effect"].min() == 0
    assert data["y_effect"].mean() == pytest.approx(np.exp(1) - np.exp(0.5), abs=0.03)


def test_potential_outcomes_leave_the_causes_as_the_sample_has_them():
    world = build_model("z = gamma(1, 2); x = L(z - 1); m = poisson(1 + x + z); y = m + e")
    data = world.potential_outcomes(2000, seed=3)
    assert data[["z", "x"]].equals(world.sample(2000, seed=3)[["z", "x"]])
    assert data["y"].equals(data["y_1"].where(data["x"] == 1, data["y_0"]))


def test_a_python_function_is_a_node():
    def y(x, effect, rng):
        return rng.normal(effect * x, 1)

    spec = {"x": lambda rng, size: rng.binomial(1, 0.5, size), "y": y}
    python = td.Model(spec, params={"effect": 2}, seed=1).ask("x", "y")
    assert isinstance(python.sample(), pd.DataFrame)
    result = python.analyze(replicates=200)
    assert result.truth.value == pytest.approx(2)
    assert (result.truth.contrast, result["none"].verdict) == (("0", "1"), "sound")
    assert result.to_dict()["spec"]["nodes"]["y"] == "<function y>"
    for refused in (python.potential_outcomes, python.to_toml):
        with pytest.raises(td.TruedagError, match="y"):
            refused()


@pytest.mark.parametrize(
    ("function", "pattern"),
    [
        (lambda q: q, "q is not the name of a node"),
        (lambda x: 1 / 0, "raised ZeroDivisionError"),
        (lambda rng: rng.normal(), "Pass size"),
        (lambda x: x[:3], "one a row"),
        (lambda x: x + np.random.default_rng().random(len(x)), "argument rng"),
    ],
)
def test_a_faulty_function_is_named(function, pattern):
    with pytest.raises(td.TruedagError, match=f"(?s)node y.*{pattern}"):
        td.Model({"x": "normal()", "y": function}).sample()


def test_identical_simulated_outcomes_do_not_imply_an_exact_zero():
    result = build_model("y = (x > 50) + e").analyze(replicates=50)
    assert (result.truth.exact, result["none"].biased) == (False, None)
    assert not result.truth.settled
