"""Calibrating on data from a known spec gives that spec back."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import truedag as td

E = "normal(0, 1)"
NUMBER = re.compile(r"(?<![\w.])(?:- ?|\+ )?\d+\.?\d*(?:e-?\d+)?")
PARENTS = {
    "x": "normal(1, 1)",
    "t": "uniform(1, 3)",
    "g": 'categorical(["b", "a", "c"], [0.2, 0.3, 0.5])',
}


def assert_similar(actual, expected):
    """The same text, with nearly the same numbers."""
    actual = actual.replace("'", '"')
    assert NUMBER.sub("#", actual) == NUMBER.sub("#", expected), actual
    simulated, original = (
        [float(n.replace(" ", "")) for n in NUMBER.findall(t)] for t in (actual, expected)
    )
    assert simulated == pytest.approx(original, rel=0.12, abs=0.06), actual


def calibrate_equation(equation, *, bare=False, n=20_000):
    true_model = td.Model(nodes=PARENTS | {"y": equation})
    model = (td.Model.from_spec(true_model.graph) if bare else true_model).calibrate(
        true_model.sample(n, seed=1)
    )
    return td.loads(model.to_toml()).to_dict()["nodes"]


INFERRED_EQUATIONS = [
    "normal(2 - 0.5 * x + 1.5 * t, 3)",
    'normal(1 + 2 * (g == "a") - 1 * (g == "c"), 1)',
    "normal(1 + 1 * x + 0.5 * t + 0.7 * x^2 - 0.8 * x * t, 1)",
    "bernoulli(logistic(-1 + 0.8 * x))",
    "bernoulli(0.3)",
    "poisson(exp(0.2 + 0.5 * x))",
    "poisson(0.7)",
    "poisson(exp(3 + 0.2 * x))",
    "20 + 50 * beta(0.4, 3)",
    "negbin(exp(1 + 0.5 * x), 2)",
    "lognormal(1 + 0.5 * x, 0.8)",
    "gamma(exp(1 + 0.5 * x), 2)",
    "beta(logistic(-1 + 0.5 * x), 6)",
    "1 + ordinal(0.8 * x, [-1, 0.5, 2])",
    "categorical([1, 2, 5], [0.2, 0.3, 0.5])",
    'ifelse(bernoulli(logistic(-1 + 1 * x)), "p", ifelse(bernoulli(logistic(1 - 1 * x)), "q", '
    '"r"))',
]
DECLARED_EQUATIONS = [
    "normal(1 + 2 * log(t) + 0.5 * sin(x), 1)",
    "normal(1 + 2 * x, 0.5 * t)",
    "student_t(2, 1 + 2 * x, 0.5)",
    "binomial(10, logistic(-1 + 0.8 * x))",
    "poisson(t * exp(0.2 + 0.5 * x))",
    "exponential(exp(1 + 0.5 * x))",
    "weibull(2, 3)",
    "1 + 2 * x + ar1(0.7, 0.5)",
    "normal(0 + 0.5 * lag(y) + 0.01 * lag(x, 2, 1), 1)",
    "normal(1 + 2 * sin(2 * pi * time / 12), 1)",
    "x^2",
]


@pytest.mark.parametrize("equation", INFERRED_EQUATIONS)
def test_from_a_bare_graph(equation):
    nodes = calibrate_equation(equation, bare=True)
    for name, expected in (PARENTS | {"y": equation}).items():
        assert_similar(nodes[name], expected)


@pytest.mark.parametrize("equation", INFERRED_EQUATIONS + DECLARED_EQUATIONS)
def test_from_the_spec_itself(equation):
    assert_similar(calibrate_equation(equation)["y"], equation)


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (f"2 * (x - t / 4) + 3 * {E}", "normal(0 + 2 * x - 0.5 * t, 3)"),
        (f"[0, 2, 1][g] + {E}", 'normal(0 + 2 * (g == "a") + 1 * (g == "c"), 1)'),
    ],
)
def test_other_spellings(written, expected):
    actual = calibrate_equation(written, n=60_000)["y"]
    assert_similar(actual, expected)


def test_the_numbers_come_from_the_data_and_params_keep_their_names():
    collider = td.load("collider")
    actual = collider.calibrate(collider.set(effect=-2).sample(5000, seed=1))
    assert actual.params["effect"] == pytest.approx(-2, abs=0.05)
    assert actual.set(effect=0.25).effect().value == 0.25
    assert actual.spec.n == 5000
    assert actual.to_dict()["candidates"] == collider.to_dict()["candidates"]


def test_a_placeholder_takes_its_kind_from_the_column():
    data = td.Model(nodes=PARENTS | {"y": 'bernoulli(logistic(1 - (g == "c")))'}).sample(
        20_000, seed=1
    )
    actual = td.Model(nodes={"g": E, "y": "g"}).calibrate(data).to_dict()["nodes"]["y"]
    assert_similar(actual, 'bernoulli(logistic(1 + 0 * (g == "a") - 1 * (g == "c")))')


def test_groups():
    true_model = td.Model(
        groups={"school": {"size": [4, 8]}},
        nodes={
            "u": {"equation": "normal(0, 2)", "per": "school", "latent": True},
            "x": {"equation": "bernoulli(0.3)", "per": "school"},
            "y": "normal(1 + 3 * x + u, 0.5)",
        },
    )
    data = true_model.sample(60_000, seed=1)
    actual = true_model.calibrate(data).to_dict()
    assert_similar(actual["nodes"]["u"]["equation"], "normal(0, 2)")
    assert_similar(actual["nodes"]["x"]["equation"], "bernoulli(0.3)")
    assert_similar(actual["nodes"]["y"], "normal(1 + 3 * x + u, 0.5)")
    assert sorted(actual["groups"]["school"]["size"]) == [4] * 12 + [8] * 12
    with pytest.raises(td.TruedagError, match="varies within a school"):
        true_model.calibrate(data.assign(x=data.x.to_numpy()[::-1] * (data.y > 0)))


def test_missing_values_that_a_parent_explains():
    cause = "bernoulli(logistic(-1 + 1 * x))"
    true_model = td.Model(
        nodes={"x": E, "y": {"equation": "normal(1 + 2 * x, 1)", "missing": cause}}
    )
    actual = true_model.calibrate(true_model.sample(20_000, seed=1)).to_dict()["nodes"]["y"]
    assert_similar(actual["equation"], "normal(1 + 2 * x, 1)")
    assert_similar(actual["missing"], cause)


@pytest.mark.parametrize(
    ("true_model", "message"),
    [
        (td.load("instrument"), "depends on motivation"),
        (td.loads("dag { x -> y  x <-> y }"), "no column"),
        (td.load("missing_data"), "selection on"),
        (td.Model(nodes={"x": E, "y": f"x + {E}"}, select="y > 0"), "selection on"),
        (td.Model(nodes={"y": "random_walk(1)"}), "random_walk"),
        (td.Model(nodes={"y": "0.3 * lag(y) + ar1(0.5)"}), "its own lag"),
    ],
)
def test_what_the_data_cannot_show_is_refused(true_model, message):
    with pytest.raises(td.TruedagError, match=message):
        true_model.calibrate(true_model.sample(300, seed=1))


@settings(max_examples=25)
@given(st.integers(-6, 6), st.integers(-6, 6), st.sampled_from([0, 2000]))
def test_rounding_never_shows_whatever_the_units(x_unit, y_unit, center):
    true_model = td.Model(nodes={"the dose": f"{center} + {E}", "y": f"3.14159 * `the dose` + {E}"})
    data = true_model.sample(300, seed=1) * [10.0**x_unit, 10.0**y_unit]
    model = td.loads(td.Model.from_spec(true_model.graph).calibrate(data).to_toml())
    slope, intercept = np.polyfit(data["the dose"], data.y, 1)
    dose = data["the dose"].max()
    mean = model.do({"the dose": dose}).sample(20_000, seed=1).y.mean()
    assert mean == pytest.approx(intercept + slope * dose, rel=0, abs=0.05 * 10.0**y_unit)


def test_a_long_tail_is_not_squared():
    true_model = td.Model(nodes={"x": "lognormal(0, 1.2)", "y": "normal(2 * log(x), 1)"})
    calibrated = td.Model.from_spec(true_model.graph).calibrate(true_model.sample(1000, seed=1))
    sd = np.hypot(2 * 1.2, 1)
    assert calibrated.sample(100_000, seed=2).y.std() == pytest.approx(sd, rel=0.15)


def test_a_node_that_simulates_unlike_its_column_is_named():
    data = td.Model(nodes={"a": E, "b": f"a + 0.1 * {E}", "y": f"a - b + 0.1 * {E}"}).sample(500, 1)
    notes = td.loads("dag { a -> y <- b }").calibrate(data).to_dict()["description"]
    assert re.findall(r"(\w+): it simulates", notes) == ["y"]


def test_a_large_ordinal_column_is_sampled():
    actual = calibrate_equation("ordinal(1 * x, [-1, 0.5, 2, 3])", n=250_000)["y"]
    assert_similar(actual, "ordinal(1 * x, [-1, 0.5, 2, 3])")


def calibrate_own_sample(nodes, n, **keys):
    """Return the nodes and params of a model after calibration to its own sample."""
    model = td.Model(nodes, **keys)
    calibrated = model.calibrate(model.sample(n, seed=1))
    assert len(calibrated.sample(seed=2)) == n
    document = calibrated.to_dict()
    tables = {
        k: v if isinstance(v, dict) else {"equation": v} for k, v in document["nodes"].items()
    }
    return tables, document.get("params")


def list_numbers(equation):
    return [float(text.replace(" ", "")) for text in NUMBER.findall(equation)]


@pytest.mark.parametrize(
    ("trials", "start"),
    [
        ("1 + poisson(8)", "1 + poisson("),
        ("2 * poisson(3) + 4", "4 + 2 * poisson("),
        ("max(round(normal(40, 5)), 1)", "max(round("),
    ],
)
def test_a_count_of_trials_stays_an_integer(trials, start):
    nodes, _ = calibrate_own_sample({"k": trials, "y": "binomial(k, 0.3)"}, 2000)
    assert nodes["k"]["equation"].startswith(start)
    assert nodes["y"]["equation"].startswith("binomial(k, ")


def test_hazards_and_censoring():
    event = {
        "equation": "weibull_ph(0.1 * exp(-0.5 * x), 1.5)",
        "censor": "min(exponential(20), 8)",
        "competing": "other",
    }
    nodes, _ = calibrate_own_sample(
        {"x": "bernoulli(0.5)", "other": "weibull_ph(0.05, 1)", "t": event}, 20_000
    )
    assert list_numbers(nodes["t"]["equation"]) == pytest.approx([np.log(0.1), -0.5, 1.5], rel=0.1)
    assert list_numbers(nodes["t"]["censor"]) == pytest.approx([0.05, 1, 8], rel=0.1)
    assert list_numbers(nodes["other"]["equation"]) == pytest.approx([0.05, 1], rel=0.1)


def test_a_cluster_trial_with_a_binary_outcome():
    nodes, params = calibrate_own_sample(
        {
            "x": {"equation": "randomize([0, 1])", "per": "clinic"},
            "u": {"equation": "normal(0, spread)", "per": "clinic", "latent": True},
            "y": "bernoulli(logistic(-1 + effect * x + u))",
        },
        10_000,
        groups={"clinic": {"size": 25}},
        params={"effect": 0.6, "spread": 0.8},
    )
    assert nodes["x"]["equation"] == "randomize([0, 1])"
    assert params == pytest.approx({"effect": 0.6, "spread": 0.8}, abs=0.2)


def test_crossed_random_intercepts():
    nodes, _ = calibrate_own_sample(
        {
            "a": {"equation": "normal(0, 2)", "per": "subject", "latent": True},
            "b": {"equation": "normal(0, 0.5)", "per": "item", "latent": True},
            "y": f"a + b + {E}",
        },
        2000,
        groups={"subject": {"size": 40}, "item": {"count": 40, "crossed": True}},
    )
    sds = [list_numbers(nodes[name]["equation"])[-1] for name in "aby"]
    assert sds == pytest.approx([2, 0.5, 1], rel=0.3)


def test_delayed_entry_does_not_truncate_twice():
    event = {
        "equation": "weibull_ph(0.2 * exp(0.5 * z), 1)",
        "entry": "uniform(0, 4)",
        "censor": "9",
    }
    model = td.Model({"z": E, "t": event})
    data = model.sample(20_000, seed=1)
    calibrated = model.calibrate(data).to_dict()
    assert data.z.mean() < -0.12
    assert list_numbers(calibrated["nodes"]["z"]) == pytest.approx([0, 1], abs=0.05)
    assert calibrated["n"] == pytest.approx(20_000, rel=0.03)
