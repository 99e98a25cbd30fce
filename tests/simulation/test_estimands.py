"""The truth of populations, mediation, conditional effects and default contrasts, by algebra."""

import numpy as np
import pytest
from helpers.models import build_model
from scipy import integrate, special, stats

import truedag as td
from truedag.simulation.counterfactual import build_estimand
from truedag.simulation.sampler import Sampler
from truedag.simulation.simulator import InterventionSimulator
from truedag.simulation.true_curves import compute_true_curves

MEDIATION = "x = B(0.5); m = 1 + x + e; y = 0.5*x + 0.4*m + 0.6*x*m + e"
LATE = "z = B(0.5); u = uniform(); x = u < 0.1 + 0.3*z; y = 4*u*x + u + e"
NORMAL_TAIL = stats.norm.pdf(0) / 0.5  # E[z | z > 0]


def assert_effect(effect, expected, tolerance=1e-4):
    assert effect.settled
    assert effect.value == pytest.approx(expected, abs=4 * effect.mcse + tolerance)


@pytest.mark.parametrize(
    ("text", "question", "expected"),
    [
        ("x = L(z); y = x*(1 + z) + z + e", {"population": "x == 1"}, 1.4132),
        ("x = L(z); y = x*(1 + z) + z + e", {"population": "x == 0"}, 0.5868),
        ("g = B(0.5); x = B(0.5); y = 2*x*g + e", {"population": "g == 1"}, 2),
        # Among rows with y > 0, the effect b is selected on: x = 0 leaves y = 0.
        ("x = B(0.5); y = x * normal(0, 1)", {"population": "y > 0"}, NORMAL_TAIL),
        # Of the rows with m = 1, 0.6 / 2 / 0.5 have a uniform between 0.2 and 0.8.
        ("x = B(0.5); m = B(0.2 + 0.6*x); y = m + e", {"population": "m == 1"}, 0.6),
        ("x = B(0.5); m = B(0.1 + 0.3*x); y = m + e", {"population": "m == 1"}, 0.15 / 0.25),
        (LATE, {"population": "compliers(z)"}, 1),
        (LATE.replace("0.3*z", "0.3*(1 - z)"), {"population": "compliers(z)"}, 1),
        ("z = B(0.5); u = uniform(); x = B(u*z); y = 3*u*x + e", {"population": "compliers(z)"}, 2),
        (
            "r = uniform(-1, 1); x = r >= 0; y = r + x*(1 + 2*r^2) + e",
            {"population": "cutoff(r, 0)"},
            1,
        ),
        # Conditioning on r = 1 gives E[u] = 0.5, whereas setting r would leave it at 0.
        ("r = u + e; x = r >= 1; y = x*(1 + u) + e", {"population": "cutoff(r, 1)"}, 1.5),
        ("r = poisson(3); x = r >= 2; y = x*r + e", {"population": "cutoff(r, 2)"}, 2),
        (MEDIATION, {"effect": "natural_direct", "mediator": "m"}, 1.1),
        (MEDIATION, {"effect": "natural_indirect", "mediator": "m"}, 1.0),
        (MEDIATION, {"effect": "controlled_direct", "mediator": "m", "mediator_value": 0}, 0.5),
        (MEDIATION, {"effect": "controlled_direct", "mediator": "m", "mediator_value": 2}, 1.7),
        (MEDIATION, {"effect": "direct"}, 1.4),
        (
            "x = B(0.5); m = B(0.3); w = m + e; y = x*w + e",
            {"effect": "controlled_direct", "mediator": "m", "mediator_value": 2},
            2,
        ),
        ("x = B(0.5); y = L(-1 + x + x*z + z)", {"conditional": True, "scale": "log_odds"}, 1),
        (
            "x = B(0.5); m = B(0.2 + 0.5*x); y = L(x + 2*m*z + m)",
            {"conditional": True, "scale": "log_odds"},
            1.5,
        ),
    ],
)
def test_simulated_truth(text, question, expected):
    assert_effect(build_model(text, question=question).effect(), expected, 1e-3)


CHAIN = "x = B(0.5); w = x + e; m = 2*x + w + e; y = 0.5*x + 0.4*m + w + e"
PERSON_TIME = "x = B(0.5); pt = uniform(1, 5)*(1 + x); y = poisson(pt*0.2*exp(-0.5*x))"


@pytest.mark.parametrize(
    ("text", "question", "expected"),
    [
        (CHAIN, {"effect": "natural_direct", "mediator": "m"}, 1.5),
        (CHAIN, {"effect": "natural_indirect", "mediator": "m"}, 1.2),
        (CHAIN, {"effect": "natural_indirect", "mediator": ["m", "w"]}, 2.2),
        (CHAIN, {"effect": "controlled_direct", "mediator": "w", "mediator_value": 3}, 1.3),
        (
            "x = B(0.5); m = x + e; y = tanh(m) + e",
            {"effect": "natural_direct", "mediator": "m"},
            0,
        ),
        ("x = L(z); y = 2*x + z + e", {"population": "x == 1"}, 2),
        ("x = B(0.5); y = L(-1 + x + 2*z)", {"conditional": True, "scale": "log_odds"}, 1),
        ("x = B(0.5); y = L(-1 + x + 2*z)", {"conditional": True}, 1),
        (PERSON_TIME, {"conditional": True}, -0.5),
        (
            "x = B(0.5); m = x + e; post = 0.3*x + m + pre + e; y = post - pre",
            {"effect": "direct"},
            0.3,
        ),
        ("x = B(0.5); m = x + e; score = 0.3*x + m; y = score + e", {"effect": "direct"}, 0.3),
        ("x = B(0.5); m = x + e; y = 0.3*x + m + z", {"effect": "direct"}, 0.3),
    ],
)
def test_exact_truth(text, question, expected):
    effect = build_model(text, question=question).effect()
    assert (effect.exact, effect.value) == (True, pytest.approx(expected))


def test_a_latent_noise_node_makes_a_mediator():
    model = build_model("x = B(0.5); m = x + u; y = 0.3*x + m + e", latent="u")
    assert model.effect(effect="direct").value == pytest.approx(0.3)


def test_an_explicit_total_effect_includes_person_time():
    effect = build_model(PERSON_TIME).effect(effect="total", conditional=True)
    assert_effect(effect, np.log(2) - 0.5)


@pytest.mark.parametrize(
    ("equation", "expected"),
    [
        ("categorical([0, 1, 2], [0.2, 0.2, 0.6])", [1, 2]),
        ("categorical([0, 5, 10], [0.6, 0.2, 0.2])", [0, 5]),
        ("0.5 * bernoulli(0.5)", [0, 0.5]),
        ("2 * poisson(3)", [6, 8]),
        ("binomial(4, 0.5)", [2, 3]),
    ],
)
def test_the_default_contrast_stays_in_the_support(equation, expected):
    sampler = Sampler(build_model(f"x = {equation}; y = x + e").spec, 100)
    assert [end.value for end in build_estimand(sampler).contrasts["x"]] == expected


@pytest.mark.parametrize("equation", ["poisson(3)", "binomial(100, 0.02)"])
def test_an_unbounded_count_is_raised_by_one(equation):
    mean = 3 if "poisson" in equation else 2
    assert_effect(build_model(f"x = {equation}; y = x^2 + e").effect(), 2 * mean + 1)


@pytest.mark.parametrize(
    ("text", "question", "pattern"),
    [
        ("x = L(z); y = x + e", {"population": "z > 50"}, "no rows"),
        ("x = L(z); y = x*z + e", {"population": "z + 1"}, "must be a condition"),
        ("x = L(z); y = x + e", {"population": "compliers(z)"}, "z has exactly two values"),
        ("x = L(z); y = x + w", {"population": "compliers(w)"}, "of which w is a cause"),
        ("z = B(0.5); x = L(0*z); y = x + e", {"population": "compliers(z)"}, "no rows"),
        ("r = uniform(); x = r > 0.5; y = x + e", {"population": "cutoff(r, 3)"}, "range of r"),
        (MEDIATION, {"effect": "natural_direct"}, "Set mediator to m"),
        (MEDIATION, {"effect": "controlled_direct", "mediator": "m"}, "needs a mediator_value"),
        ("x = L(z); y = x + e", {"effect": "natural_direct", "mediator": "z"}, "cause of the"),
        (MEDIATION, {"mediator": "m"}, "Set effect to natural_direct"),
        (MEDIATION, {"mediator_value": 1}, "Set effect to natural_direct"),
        (MEDIATION, {"population": "ATT"}, 'Write "x == 1"'),
        ("x = randomize([0, 1], [2, 1]); y = x", {}, "ratio 2:1:1"),
        (MEDIATION, {"summary": "risk"}, "for an event time"),
        (MEDIATION, {"horizon": 0.5}, "must be an integer"),
        ("x = B(0.5); y = x + e > 0", {"conditional": True, "scale": "log_odds"}, "no closed form"),
    ],
)
def test_an_undefined_estimand_is_an_error(text, question, pattern):
    with pytest.raises(td.TruedagError, match=pattern):
        build_model(text, question=question).effect()


@pytest.mark.parametrize(
    ("text", "question", "expected"),
    [
        (LATE, {"population": "compliers(z)"}, 1),
        (MEDIATION, {"effect": "natural_indirect", "mediator": "m"}, 1.0),
        (MEDIATION, {"effect": "natural_direct", "mediator": "m", "population": "x == 1"}, 1.1),
        ("x = B(0.5); y = L(x + z)", {"conditional": True, "scale": "log_odds"}, 1),
    ],
)
def test_potential_outcomes_average_to_the_estimand(text, question, expected):
    data = build_model(text).potential_outcomes(20_000, **question)
    assert data["y_effect"].mean() == pytest.approx(expected, abs=0.025)


def test_a_marginal_log_odds_ratio_integrates_over_the_clusters():
    keys = {"u": {"per": "school"}, "x": {"per": "school"}}
    text = "x = randomize([0, 1]); u = normal(0, 0.8); y = L(-1 + 0.6*x + u)"
    model = build_model(text, keys=keys, groups={"school": {"size": 25}}, n=1000)
    low, high = (
        integrate.quad(lambda u, a=a: special.expit(a + u) * stats.norm.pdf(u, 0, 0.8), -9, 9)[0]
        for a in (-1, -0.4)
    )
    assert_effect(model.effect(scale="log_odds"), special.logit(high) - special.logit(low))
    assert model.effect(scale="log_odds", conditional=True).value == pytest.approx(0.6)


def test_the_true_event_study_is_the_effect_by_period_since_adoption():
    text = "s = categorical([3, 6, 99], [0.34, 0.33, 0.33]); x = time >= s; "
    text += "y = x*(1 + 0.5*(time - s)) + e"
    groups = {"school": {"size": 10, "series": True}}
    model = build_model(text, keys={"s": {"per": "school"}}, groups=groups).ask(population="x == 1")
    assert_effect(model.effect(), (0.34 * 22 + 0.33 * 10) / (0.34 * 8 + 0.33 * 5))
    sampler = Sampler(model.spec, 500)
    (curve,) = compute_true_curves(sampler, build_estimand(sampler), 1)
    assert curve.y == pytest.approx([1 + 0.5 * k if k >= 0 else 0 for k in curve.x])
    assert (curve.x[0], curve.x[-1]) == (-5, 7)


def test_the_simulator_shares_noise_between_interventions():
    simulator = InterventionSimulator(
        Sampler(build_model("x = L(z); y = poisson(1 + x)").spec, 200), 1
    )
    natural, treated = (simulator.simulate(values, 5).columns for values in ({}, {"x": 1}))
    assert np.array_equal(natural["y"][natural["x"] == 1], treated["y"][natural["x"] == 1])
    assert np.all(treated["y"] >= natural["y"])
    assert np.any(treated["y"] > natural["y"])
