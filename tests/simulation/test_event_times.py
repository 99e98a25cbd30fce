"""Event-time nodes: what reaches the data, and their true effects by closed forms."""

import numpy as np
import pytest
from scipy import stats

import truedag as td
from truedag.simulation.counterfactual import build_estimand
from truedag.simulation.sampler import Sampler
from truedag.simulation.survival import compute_event_fractions
from truedag.simulation.true_curves import compute_true_curves

COHORT = {
    "z": "normal()",
    "x": "bernoulli(logistic(z))",
    "t": {
        "equation": "weibull_ph(0.1*exp(-0.5*x + 0.7*z), 1.5)",
        "censor": "min(exponential(20), 8)",
    },
}
COMPETING = {
    "x": "bernoulli(0.5)",
    "other": "weibull_ph(0.1 + 0.2*x, 1)",
    "t": {"equation": "weibull_ph(0.1, 1)", "competing": "other", "censor": 10},
}
ONSET = {
    "x": {"equation": "weibull_ph(0.3, 1)", "onset": "t"},
    "t": {"equation": "weibull_ph(0.2*exp(-0.7*x), 1)", "censor": 10},
}


def build_survival_model(nodes, **keys):
    return td.Model(nodes, question={"exposure": "x", "outcome": "t"}, seed=1, **keys)


def compute_incidence(rate, other_rate, time):
    return rate / (rate + other_rate) * -np.expm1(-(rate + other_rate) * time)


@pytest.mark.parametrize(
    ("nodes", "question", "expected"),
    [
        (COHORT, {}, -0.5),
        (COHORT, {"horizon": 5}, -0.1501),
        (COHORT, {"horizon": 5, "summary": "restricted_mean"}, 0.4872),
        (COMPETING, {}, 0),
        (
            COMPETING,
            {"horizon": 5},
            compute_incidence(0.1, 0.3, 5) - compute_incidence(0.1, 0.1, 5),
        ),
        (
            COMPETING,
            {"horizon": 5, "scale": "log_ratio"},
            np.log(compute_incidence(0.1, 0.3, 5) / compute_incidence(0.1, 0.1, 5)),
        ),
        ({"x": "bernoulli(0.5)", "t": "weibull_ph(0.2, 0.7 + x)"}, {"horizon": 1}, 0),
        ({"x": "bernoulli(0.5)", "t": "piecewise_exponential([1, 1 + x], [2])"}, {"horizon": 1}, 0),
        (ONSET, {}, -0.7),
        (ONSET, {"horizon": 2.5}, np.exp(-0.5) - np.exp(-0.5 * np.exp(-0.7))),
        (
            {"x": "bernoulli(0.5)", "t": "piecewise_exponential([1 + x, 2 + 2*x], [1])"},
            {},
            np.log(2),
        ),
        ({"x": "bernoulli(0.5)", "t": "gompertz(0.1 + 0.2*x, 0.3)"}, {}, np.log(3)),
        ({"x": "bernoulli(0.5)", "t": {"equation": "weibull(2, exp(x))", "censor": 3}}, {}, -2),
        (
            {"x": "bernoulli(0.5)", "t": {"equation": "lognormal(x, 1)", "censor": 3}},
            {"horizon": 1},
            stats.norm.cdf(-1) - 0.5,
        ),
    ],
)
def test_truth(nodes, question, expected):
    effect = build_survival_model(nodes).effect(**question)
    assert effect.settled
    assert effect.value == pytest.approx(expected, abs=4 * effect.mcse + 1e-4)


@pytest.mark.parametrize(
    "equation",
    ["weibull_ph(0.1, 1 + x)", "piecewise_exponential([1, 1 + x], [0.5])", "gompertz(1, x)"],
)
def test_non_proportional_hazards_have_no_hazard_ratio(equation):
    model = build_survival_model({"x": "bernoulli(0.5)", "t": equation})
    with pytest.raises(td.TruedagError, match="no single hazard ratio"):
        model.effect()
    assert model.effect(horizon=2).value > 0


def test_the_data_hold_the_first_of_event_competing_event_and_censoring():
    model = build_survival_model(COMPETING)
    assert list(model.sample(5)) == ["x", "t", "t_event"]
    data = model.do(x=0).sample(20_000, latent=True)
    assert data["t_event"].dtype.kind == "i"
    assert (data["t"] == data["other"]).equals(data["t_event"] == 2)
    assert (data["t"] == 10).equals(data["t_event"] == 0)
    incidence = compute_incidence(0.1, 0.1, 10)
    fractions = compute_event_fractions(Sampler(model.do(x=0).spec, 500), "t", 1)
    assert fractions == pytest.approx([np.exp(-2), incidence, incidence], abs=0.006)


def test_delayed_entry_drops_the_rows_that_ended_before_it():
    data = td.Model({"t": {"equation": "weibull_ph(1, 1)", "entry": "exponential(1)"}}).sample(
        20_000, 1
    )
    assert len(data) / 20_000 == pytest.approx(0.5, abs=0.015)
    assert (data["t"] - data["t_entry"]).min() > 0
    assert (data["t"] - data["t_entry"]).mean() == pytest.approx(1, abs=0.04)


def test_the_hazard_changes_at_the_onset():
    data = build_survival_model(ONSET).sample(50_000)
    assert data["x_time"].notna().equals(data["x"] == 1)
    exposed_time = (data["t"] - data["x_time"]).sum()
    events = data.groupby("x")["t_event"].sum()
    assert events[1] / exposed_time == pytest.approx(0.2 * np.exp(-0.7), rel=0.03)
    assert events[0] / (data["t"].sum() - exposed_time) == pytest.approx(0.2, rel=0.03)


def test_a_hazard_of_zero_is_censored():
    nodes = {"x": "bernoulli(0.5)", "t": {"equation": "weibull_ph(x, 2)", "censor": 50}}
    data = build_survival_model(nodes).sample(200)
    assert data["t_event"].equals(data["x"])


def test_true_survival_curves():
    sampler = Sampler(build_survival_model(COMPETING).spec, 500)
    curves = compute_true_curves(sampler, build_estimand(sampler), 1)
    for curve, other_rate in zip(curves, (0.1, 0.3), strict=True):
        assert curve.y == pytest.approx(
            1 - compute_incidence(0.1, other_rate, np.array(curve.x)), abs=0.005
        )


def test_a_terminal_event_ends_its_series_and_its_effect_is_among_rows_at_risk():
    nodes = {
        "frail": {"equation": "bernoulli(0.5)", "per": "person"},
        "x": "bernoulli(0.5)",
        "t": {"equation": "bernoulli(frail * (0.4 + 0.2*x))", "terminal": True},
    }
    model = build_survival_model(nodes, groups={"person": {"size": 3, "series": True}}, n=600)
    for _, rows in model.sample().groupby("person"):
        assert not rows["t"].iloc[:-1].any()
        assert len(rows) == 3 or rows["t"].iloc[-1] == 1
    effect = model.effect()  # a frail person is at risk for 1.75 steps, and the others for 3
    assert effect.value == pytest.approx(0.2 * 1.75 / 4.75, abs=4 * effect.mcse)


@pytest.mark.parametrize(
    ("nodes", "question", "pattern"),
    [
        ({"t": {"equation": "normal()", "censor": 1}}, {}, "time t must be 0 or more"),
        ({"t": {"equation": "weibull_ph(1, 1)", "censor": "normal()"}}, {}, "censoring time of t"),
        ({"t": {"equation": "weibull_ph(1, 1)", "competing": "tt"}}, {}, "tt is not another node"),
        ({"t": "weibull_ph(1, 1)", "t_event": "1"}, {}, "name is taken"),
        ({"t": {"equation": "bernoulli(0.1)", "terminal": True}}, {}, "series = true"),
        (ONSET | {"w": "x + 1"}, {}, "only t can depend on it"),
        (ONSET, {"contrast": [0, 2]}, "0 .never. against 1"),
        (COHORT, {"summary": "risk"}, "needs a horizon"),
        (COHORT, {"scale": "difference"}, "no scale difference"),
        ({"t": {"equation": "lognormal(x, 1)", "censor": 3}}, {}, "no closed form"),
    ],
)
def test_an_invalid_event_time_is_an_error(nodes, question, pattern):
    def run_model():
        model = build_survival_model({"x": "bernoulli(0.5)"} | nodes)
        model.sample()
        model.effect(**question)

    with pytest.raises(td.TruedagError, match=pattern):
        run_model()
