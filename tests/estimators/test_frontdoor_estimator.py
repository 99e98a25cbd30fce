import numpy as np
import pytest
import statsmodels.api as sm
from estimators.estimator_tools import (
    analyze_candidate,
    assert_recovers,
    fit_first_replicate,
    get_error_message,
    get_fault_kinds,
    join_fault_messages,
    make_candidate,
)

CHAIN = "u = e; x = u + e; m = 0.8 * x + e"
LINEAR = f"{CHAIN}; y = 0.5 * m + u + e"
COVARIATE = "w = e; u = e; x = u + w + e; m = 0.8 * x + w + e; y = 0.5 * m + u + w + e"
BINARY_CHAIN = "u = L(0); x = L(2 * u - 1); m = bernoulli(0.2 + 0.5 * x)"
BINARY = (
    f"{BINARY_CHAIN}; y = bernoulli(0.1 + 0.4 * m + 0.3 * u)"  # 0.33 unexposed, and 0.53 exposed
)
LEVELS = 'u = e; x = L(u); k = bernoulli(0.2 + 0.5 * x); m = ifelse(k, "b", "a")'


def make_frontdoor_candidate(formula="y ~ x", mediator="m", **keys):
    return make_candidate("frontdoor", formula, mediator=mediator, **keys)


def test_a_linear_front_door_is_a_product_of_coefficients():
    data, actual = fit_first_replicate(LINEAR, make_frontdoor_candidate(), n=4000)
    first = sm.OLS(data.m, sm.add_constant(data.x)).fit(cov_type="HC3")
    second = sm.OLS(data.y, sm.add_constant(data[["x", "m"]])).fit(cov_type="HC3")
    a, b = first.params.x, second.params.m
    assert actual.estimate == pytest.approx(a * b)
    assert actual.se == pytest.approx(np.hypot(a * second.bse.m, b * first.bse.x), rel=0.03)


def test_saturated_models_give_pearls_formula():
    data, actual = fit_first_replicate(BINARY, make_frontdoor_candidate("y ~ x * m"))
    by_mediator = data.groupby(["m", "x"]).y.mean().unstack() @ data.x.value_counts(normalize=True)
    moved = data.groupby("x").m.mean()
    expected = (moved[1] - moved[0]) * (by_mediator[1] - by_mediator[0])
    assert actual.estimate == pytest.approx(expected)


@pytest.mark.parametrize(
    ("equations", "candidate", "keys", "truth"),
    [
        (LINEAR, make_frontdoor_candidate(), {}, 0.4),
        (LINEAR, make_frontdoor_candidate(), {"n": 60}, 0.4),
        (f"{LINEAR}; w = e", make_frontdoor_candidate(where="w > 0"), {}, 0.4),
        (LINEAR, make_frontdoor_candidate(), {"nodes": {"m": {"missing": "bernoulli(0.3)"}}}, 0.4),
        (COVARIATE, make_frontdoor_candidate("y ~ x + w"), {}, 0.4),
        (
            f"{CHAIN}; y = 0.5 * m^2 + u + e",
            make_frontdoor_candidate("y ~ x + m + I(m^2)"),
            {},
            0.32,
        ),
        (
            f"{CHAIN}; y = m * u + m + e",
            make_frontdoor_candidate("y ~ x * m"),
            {"question": {"contrast": [0, 2]}},
            1.6,
        ),
        (f"{CHAIN}; y = poisson(exp(0.25 * m + 0.2 * u))", make_frontdoor_candidate(), {}, 0.2),
        (BINARY, make_frontdoor_candidate("y ~ x * m"), {}, 0.2),
        (
            BINARY,
            make_frontdoor_candidate("y ~ x * m"),
            {"question": {"scale": "log_ratio"}},
            np.log(0.53 / 0.33),
        ),
        (f'{LEVELS}; y = (m == "b") + u + e', make_frontdoor_candidate(), {}, 0.5),
        ("u = e; x = L(u); m = poisson(1 + x); y = m + u + e", make_frontdoor_candidate(), {}, 1),
    ],
)
def test_recovers_the_truth(equations, candidate, keys, truth):
    result = analyze_candidate(equations, candidate, latent="u", **keys)
    assert result.verdict == "sound"
    assert_recovers(result, truth)


@pytest.mark.parametrize(
    ("equations", "candidate", "kind", "message_part"),
    [
        (f"{LINEAR} + 0.3 * x", make_frontdoor_candidate(), "mediator", "x → y"),
        (
            LINEAR.replace("0.8 * x", "0.8 * x + u"),
            make_frontdoor_candidate(),
            "confounding",
            "x ← u → m",
        ),
        (COVARIATE, make_frontdoor_candidate(), "confounding", "m ← w → y"),
        (
            f"{LINEAR}; c = y + e",
            make_frontdoor_candidate("y ~ x + c"),
            "descendant",
            "Leave c out",
        ),
        (
            f"{LINEAR}; c = 3 + y + e",
            make_frontdoor_candidate("y ~ x + m + m:c"),
            "descendant",
            "Leave c out",
        ),
        (LINEAR, make_frontdoor_candidate(where="m > 0"), "selection", "selected on"),
    ],
)
def test_invalid_mediators(equations, candidate, kind, message_part):
    result = analyze_candidate(equations, candidate, latent="u", replicates=200)
    assert result.valid is False
    assert kind in get_fault_kinds(result)
    assert message_part in join_fault_messages(result)


@pytest.mark.parametrize(
    ("equations", "candidate", "keys", "message_part"),
    [
        (LINEAR, make_frontdoor_candidate(mediator="x"), {}, "cannot have the exposure"),
        (LINEAR, make_frontdoor_candidate(mediator="y"), {}, "cannot have the outcome"),
        (LINEAR, make_frontdoor_candidate("y ~ m + x:m"), {}, "a term without the mediator"),
        (
            LINEAR,
            make_frontdoor_candidate(),
            {"question": {"effect": "direct"}},
            "estimates the total effect",
        ),
        (
            "x = L(0); m = poisson(1 + x); y = m + e",
            make_frontdoor_candidate("y ~ x + C(m)"),
            {},
            "has two levels",
        ),
        (
            "x = L(0); m = exp(x + e); y = m + e",
            make_frontdoor_candidate("y ~ x + log(m)"),
            {},
            "by a linear model",
        ),
    ],
)
def test_unsupported_input_raises(equations, candidate, keys, message_part):
    assert message_part in get_error_message(equations, candidate, **keys)
