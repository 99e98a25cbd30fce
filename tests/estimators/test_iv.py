import numpy as np
import pytest
import statsmodels.api as sm
from estimators.estimator_tools import (
    analyze_candidate,
    assert_recovers,
    build_estimator,
    build_model,
    fit_first_replicate,
    get_error_message,
    get_fault_kinds,
    join_fault_messages,
    make_candidate,
)
from helpers.reference_fits import make_batch_from_dataframe
from helpers.regression import make_estimand
from statsmodels.sandbox.regression.gmm import IV2SLS

FIRST_STAGE = "z = e; u = e; x = z + u + e"
SIMPLE = f"{FIRST_STAGE}; y = 0.5 * x + u + e"
CONDITIONAL = "w = e; z = w + e; u = e; x = z + u + e; y = 0.5 * x + u + w + e"
TWO = "w = e; v = e; z = w + e; u = e; x = z + 0.3 * v + u + e; y = 0.5 * x + u + w + e"
SCHOOLS = {"groups": {"school": {"size": 25}}, "nodes": {k: {"per": "school"} for k in "zu"}}


def make_iv_candidate(formula="y ~ x", instruments="z", **keys):
    return make_candidate("iv", formula, instruments=instruments, **keys)


@pytest.mark.parametrize("where", [None, "w > 0"])
def test_against_statsmodels(where):
    keys = {"where": where} if where else {}
    data, actual = fit_first_replicate(
        TWO, make_iv_candidate("y ~ x + w", ["z", "v"], **keys), latent="u"
    )
    data = sm.add_constant(data.query(where) if where else data)
    fit = IV2SLS(data.y, data[["const", "x", "w"]], data[["const", "z", "v", "w"]]).fit()
    assert [actual.estimate, actual.se] == pytest.approx([fit.params.x, fit.bse.x])
    assert [actual.low, actual.high] == pytest.approx(list(fit.conf_int().loc["x"]))


def test_weights_give_the_weighted_ratio_of_covariances():
    data, actual = fit_first_replicate(
        f"{SIMPLE}; w = uniform(1, 5)", make_iv_candidate(weights="w")
    )
    covariances = np.cov(data[["z", "x", "y"]].T, aweights=data.w)
    assert actual.estimate == pytest.approx(covariances[0, 2] / covariances[0, 1])


def test_first_stage_f():
    data = build_model(TWO).sample(200, seed=2)
    actual = build_estimator("iv", "y ~ x + w", instruments=["z", "v"]).estimate(
        make_batch_from_dataframe(data), make_estimand()
    )
    first = sm.OLS(data.x, sm.add_constant(data[["z", "v", "w"]])).fit()
    assert actual.statistics["first_stage_f"] == pytest.approx(first.f_test("z = 0, v = 0").fvalue)


def test_first_stage_f_allows_for_clusters():
    data = build_model(SIMPLE, **SCHOOLS).sample(1000, seed=2)
    clustered = build_estimator("iv", "y ~ x", instruments="z", se="cluster(school)")
    actual = clustered.estimate(make_batch_from_dataframe(data), make_estimand()).statistics[
        "first_stage_f"
    ]
    first = sm.OLS(data.x, sm.add_constant(data.z)).fit("qr", "cluster", {"groups": data.school})
    assert actual == pytest.approx(first.tvalues.z**2 * 999 / 998)  # less their factor for rows


FACTOR = 'z = categorical(["a", "b", "c"], [0.3, 0.3, 0.4]); x = (z == "a") - (z == "b") + u + e'
BINARY = "z = L(0); u = uniform(0, 0.3); x = bernoulli(0.1 + 0.5 * z + u)"
PAIR = f"{FIRST_STAGE}; v = e; a = v + u + e; y = 0.5 * x + a + u + e"


@pytest.mark.parametrize(
    ("equations", "candidate", "keys", "truth"),
    [
        (SIMPLE, make_iv_candidate(), {}, 0.5),
        (SIMPLE.replace("z = e", "z = 1e6 + e"), make_iv_candidate(), {}, 0.5),
        (f"{SIMPLE} * x", make_iv_candidate(se="hc3"), {}, 0.5),
        (SIMPLE, make_iv_candidate(se="cluster(school)"), {**SCHOOLS, "n": 2500}, 0.5),
        (SIMPLE, make_iv_candidate(), {"question": {"contrast": [1, 4]}}, 1.5),
        (SIMPLE, make_iv_candidate(), {"nodes": {"z": {"missing": "bernoulli(0.3)"}}}, 0.5),
        (SIMPLE, make_iv_candidate(), {"select": "z > -1"}, 0.5),
        (CONDITIONAL, make_iv_candidate("y ~ x + w"), {}, 0.5),
        (f"{CONDITIONAL} + x * w", make_iv_candidate("y ~ x * w", ["z", "z:w"]), {}, 0.5),
        (
            f"{FIRST_STAGE}; y = x^2 + u + e",
            make_iv_candidate("y ~ x + I(x^2)", ["z", "I(z^2)"]),
            {"n": 1000},
            1,
        ),
        (f"u = e; {FACTOR}; y = 0.5 * x + u + e", make_iv_candidate(), {}, 0.5),
        (f"{BINARY}; y = bernoulli(0.1 + 0.3 * x + u)", make_iv_candidate(), {}, 0.3),
        (
            PAIR,
            make_iv_candidate("y ~ x + a", ["z", "v"]),
            {"question": {"exposure": ["x", "a"]}},
            1.5,
        ),
        (
            "u = e; x = 0.7 * lag(x) + u + e; y = 0.5 * x + u + e",
            make_iv_candidate("y ~ x", "lag(x)"),
            {},
            0.5,
        ),
        (
            f"{FIRST_STAGE}; y = exp(0.2 * (x + u + e))",
            make_iv_candidate("log(y) ~ x"),
            {"question": {"scale": "log_ratio"}},
            0.2,
        ),
    ],
)
def test_recovers_the_truth(equations, candidate, keys, truth):
    result = analyze_candidate(equations, candidate, latent="u", **keys)
    assert result.valid
    assert get_fault_kinds(result) <= {"small_sample"}  # a ratio is a little biased at any n
    assert_recovers(result, truth)


@pytest.mark.parametrize(
    ("equations", "candidate", "kind", "message_part", "limit"),
    [
        (f"{SIMPLE} + 0.3 * z", make_iv_candidate(), "exclusion", "z → y", 0.8),
        (CONDITIONAL, make_iv_candidate(), "confounding", "Adjust for w", 1),
        (
            f"{SIMPLE}; d = x + e",
            make_iv_candidate(instruments="d"),
            "confounding",
            "d ← x ← u → y",
            0.5 + 1 / 3,
        ),
        (f"{SIMPLE}; d = x + e", make_iv_candidate("y ~ x + d"), "collider", "z → x ← u → y", -0.5),
        (
            f"{FIRST_STAGE}; m = x + e; y = m + x + e",
            make_iv_candidate("y ~ x + m"),
            "mediator",
            "m ",
            1,
        ),
        (SIMPLE, make_iv_candidate(where="x > -1"), "selection", "z → x ← u → y", None),
        (
            SIMPLE,
            make_iv_candidate(instruments="I(x^3)"),
            "exclusion",
            "x is the exposure",
            0.5 + 1 / 3,
        ),
        (
            f"{SIMPLE}; q = e",
            make_iv_candidate(instruments="q"),
            "weak_instrument",
            "no open path",
            None,
        ),
        (
            CONDITIONAL,
            make_iv_candidate("y ~ x + w", "I(w^2)"),
            "exclusion",
            "I(w^2) is a function",
            None,
        ),
    ],
)
def test_invalid_instruments(equations, candidate, kind, message_part, limit):
    result = analyze_candidate(equations, candidate, latent="u", n=2000, replicates=100)
    assert result.valid is False
    assert kind in get_fault_kinds(result)
    assert message_part in join_fault_messages(result)
    if limit is not None:
        assert result.estimate == pytest.approx(limit, abs=4 * result.bias_mcse + 0.01)


def test_a_weak_instrument_is_never_sound():
    result = analyze_candidate(
        "z = e; u = e; x = 0.05 * z + u + e; y = u + e", make_iv_candidate(), latent="u"
    )
    assert result.valid
    assert get_fault_kinds(result) >= {"weak_instrument", "unstable"}
    assert result.estimate == result.median


def test_an_instrument_that_varies_in_few_clusters_is_weak():
    equations = "z = e; u = e; x = 0.3 * z + u + 0.3 * e; y = 0.5 * x + u + e"
    result = analyze_candidate(
        equations, make_iv_candidate(se="cluster(school)"), latent="u", replicates=100, **SCHOOLS
    )
    assert "weak_instrument" in get_fault_kinds(result)


def test_collinear_first_stages_are_weak():
    candidate, question = make_iv_candidate("y ~ x + a", ["z", "v"]), {"exposure": ["x", "a"]}
    result = analyze_candidate(
        PAIR.replace("a = v", "a = z"), candidate, question=question, replicates=100
    )
    assert "weak_instrument" in get_fault_kinds(result)


def test_an_effect_among_compliers_alone_is_not_sound():
    equations = "z = L(0); u = L(0); x = z * u; y = x * (1 + 2 * u) + u + e"
    result = analyze_candidate(equations, make_iv_candidate(), latent="u", replicates=200)
    assert result.biased
    assert result.limit == pytest.approx(3, abs=0.05)  # the population's effect is 2


@pytest.mark.parametrize(
    ("equations", "candidate", "keys", "message_part"),
    [
        (CONDITIONAL, make_iv_candidate("y ~ x * w"), {}, "an instrument for each of x and x:w"),
        (SIMPLE, make_iv_candidate("y ~ x + z"), {}, "as an instrument and in the formula"),
        (SIMPLE, make_iv_candidate(instruments="s(z)"), {}, "cannot be one of the instruments"),
        (SIMPLE, make_iv_candidate(instruments="zz"), {}, "zz is not a variable"),
        (
            SIMPLE,
            make_iv_candidate(),
            {"question": {"effect": "direct"}},
            "estimates the total effect",
        ),
        (f"{FIRST_STAGE}; y = L(x)", make_iv_candidate(link="probit"), {}, "takes no link"),
        (
            f"{FIRST_STAGE}; y = exp(x + e)",
            make_iv_candidate("log(y) ~ x"),
            {},
            "logarithm back",
        ),
    ],
)
def test_unsupported_input_raises(equations, candidate, keys, message_part):
    assert message_part in get_error_message(equations, candidate, **keys)
