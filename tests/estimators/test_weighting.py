import numpy as np
import pytest
import statsmodels.api as sm
from estimators.estimator_tools import (
    analyze_candidate,
    assert_recovers,
    build_estimator,
    fit_first_replicate,
    get_error_message,
    get_fault_kinds,
    join_fault_messages,
    make_candidate,
)
from helpers.reference_fits import load_case, make_batch_from_dataframe
from helpers.regression import make_batch, make_estimand, make_regression
from scipy.optimize import approx_fprime
from scipy.special import expit

both = pytest.mark.parametrize("name", ["ipw", "aipw"])
EXPOSED = "z = e; x = L(0.7 * z)"
CONFOUNDED = f"{EXPOSED}; y = x + z + e"


def make_weighting_candidate(name, formula="y ~ x", propensity="x ~ z", **keys):
    return make_candidate(name, formula, propensity=propensity, **keys)


def fit_reference_propensity(data):
    return sm.Logit(data.x, sm.add_constant(data.z)).fit(disp=0, tol=1e-12)


def test_ipw_is_the_difference_of_weighted_means_with_a_stacked_sandwich():
    data, actual = fit_first_replicate(CONFOUNDED, make_weighting_candidate("ipw"), n=5000)
    z, x, y = data[["z", "x", "y"]].to_numpy(float).T
    propensity = fit_reference_propensity(data)
    p = propensity.predict()
    means = np.average(y, weights=(1 - x) / (1 - p)), np.average(y, weights=x / p)
    assert actual.estimate == pytest.approx(means[1] - means[0], abs=1e-5)

    def equations(theta):
        p = expit(theta[0] + theta[1] * z)
        weighted = (1 - x) / (1 - p) * (y - theta[2]), x / p * (y - theta[3])
        return np.array([x - p, (x - p) * z, *weighted])

    theta = np.array([*propensity.params, *means])
    bread = approx_fprime(theta, lambda at: equations(at).sum(1))
    influence = np.linalg.solve(bread, equations(theta))
    # HC3 adds a little, of the order of 1 / n.
    assert actual.se == pytest.approx(np.linalg.norm(influence[3] - influence[2]), rel=3e-3)


def test_aipw_is_the_mean_of_the_efficient_scores():
    data, actual = fit_first_replicate(
        CONFOUNDED, make_weighting_candidate("aipw", "y ~ x + z"), n=5000
    )
    p, outcome = (
        fit_reference_propensity(data).predict(),
        sm.OLS(data.y, sm.add_constant(data[["x", "z"]])).fit(),
    )
    scores = outcome.params.x + outcome.resid * (data.x / p - (1 - data.x) / (1 - p))
    assert actual.estimate == pytest.approx(scores.mean(), abs=1e-5)
    assert actual.se == pytest.approx(scores.sem(), rel=0.02)


def nhefs(case_id, request):
    case = load_case(case_id, request)
    data = make_batch_from_dataframe(case.data.rename(columns={"qsmk": "x", "wt82_71": "y"}))
    return case, data, case["formula"].replace("qsmk", "x").replace("wt82_71", "y")


def test_nhefs_weighting(request):
    case, data, propensity = nhefs("nhefs_ipw", request)
    effect = (
        build_estimator("ipw", "y ~ x", propensity=propensity)
        .estimate(data, make_estimand("0", "1"))
        .effect
    )
    assert effect.value[0] == pytest.approx(case["ipw"]["effect"], rel=case["tolerance"])
    # Treating fitted weights as known overstates the error.
    assert 0.9 < effect.se[0] / case["ipw"]["se_hc0"] < 1


def test_nhefs_g_formula(request):
    case, data, formula = nhefs("nhefs_gformula", request)
    expected = case["standardised"]["effect"]
    plain = make_regression(formula).estimate(data, make_estimand("0", "1"))
    # Under constant weights the residuals of each arm sum to 0, which leaves the g-formula.
    augmented = build_estimator("aipw", formula, propensity="x ~ 1").estimate(
        data, make_estimand("0", "1")
    )
    assert [plain.effect.value[0], augmented.effect.value[0]] == pytest.approx([expected] * 2)


COUNT = f"{EXPOSED}; y = poisson(exp(0.5 * x + 0.5 * z))"
SCHOOLS = {
    "groups": {"school": {"size": 5}},
    "nodes": {name: {"per": "school"} for name in "zux"},
    "latent": "u",
    "n": 2000,
}
FACTOR = 'z = e; k = L(0.7 * z); x = ifelse(k, "b", "a"); y = (x == "b") + z + e'


@both
@pytest.mark.parametrize(
    ("equations", "own", "keys", "truth"),
    [
        (CONFOUNDED, {}, {}, 1),
        (CONFOUNDED, {"formula": "y ~ x + z"}, {"n": 60}, 1),
        (CONFOUNDED, {}, {"question": {"contrast": [1, 0]}}, -1),
        (CONFOUNDED, {"where": "z > -1"}, {}, 1),
        (CONFOUNDED, {}, {"select": "z < 1"}, 1),
        (CONFOUNDED, {}, {"nodes": {"z": {"missing": "bernoulli(0.3)"}}}, 1),
        (CONFOUNDED, {}, {"nodes": {"y": {"missing": "bernoulli(0.3)"}}}, 1),
        (f"{CONFOUNDED} + 2 * x * z", {"formula": "y ~ x * z"}, {}, 1),
        (f"{CONFOUNDED} + u; u = e", {"se": "cluster(school)"}, SCHOOLS, 1),
        (FACTOR, {}, {"question": {"contrast": ["a", "b"]}}, 1),
        (COUNT, {}, {}, 0.5),
        (COUNT, {}, {"question": {"scale": "difference"}}, np.expm1(0.5) * np.exp(0.125)),
        (f"{EXPOSED}; y = L(-1 + x + 2 * z)", {}, {}, 0.1477),
        (f"{EXPOSED}; y = L(-1 + x + 2 * z)", {}, {"question": {"scale": "log_odds"}}, 0.609),
        (f"{EXPOSED}; y = beta(logistic(-1 + x + 2 * z), 200)", {}, {}, 0.1477),
        (
            f"{EXPOSED}; y = binomial(4, logistic(-1 + x + 2 * z))",
            {},
            {"question": {"scale": "difference"}},
            4 * 0.1477,
        ),
        (
            f"{CONFOUNDED} + m; m = 0.5 * x + e",
            {"propensity": "x ~ z + m"},
            {"question": {"effect": "direct"}},
            1,
        ),
        (
            f"{EXPOSED}; y = lag(x) + lag(z) + e",
            {"formula": "y ~ lag(x)", "propensity": "lag(x) ~ lag(z)"},
            {"question": {"horizon": 1}},
            1,
        ),
    ],
)
def test_recovers_the_truth(name, equations, own, keys, truth):
    result = analyze_candidate(equations, make_weighting_candidate(name, **own), **keys)
    assert result.valid
    assert not get_fault_kinds(result)
    assert_recovers(result, truth)


@both
@pytest.mark.parametrize(
    ("propensity", "formula", "right"),
    [
        ("x ~ I(z^2)", "y ~ x + z", True),
        ("x ~ z", "y ~ x + I(z^2)", True),
        ("x ~ z", "y ~ x + z", False),
    ],
)
def test_one_right_model_is_enough(name, propensity, formula, right):
    equations = "z = uniform(-2, 2); x = L(0.6 * z^2 - 1); y = x + z^2 + e"
    result = analyze_candidate(equations, make_weighting_candidate(name, formula, propensity))
    assert result.valid
    assert get_fault_kinds(result) == (set() if right else {"misspecified"})
    if right:
        assert_recovers(result, 1)


TWO = "z = e; w = e; x = L(0.7 * z + 0.7 * w); y = x + z + w + e"
M_BIAS = "a = e; b = e; x = L(2 * a); m = a + b + 0.3 * e; y = x + b + e"


@both
@pytest.mark.parametrize(
    ("equations", "formula", "propensity", "kind", "message_part"),
    [
        (CONFOUNDED, "y ~ x", "x ~ 1", "confounding", "x ← z → y"),
        (TWO, "y ~ x", "x ~ z", "confounding", "x ← w → y"),
        (TWO, "y ~ x + w", "x ~ z", "confounding", "propensity lacks w"),
        (CONFOUNDED, "y ~ x", "x ~ z + y", "descendant", "uses the outcome"),
        (f"{CONFOUNDED} + m; m = 0.5 * x + e", "y ~ x", "x ~ z + m", "mediator", "x → m → y"),
        (M_BIAS, "y ~ x", "x ~ m", "collider", "a → m ← b"),
        (M_BIAS, "y ~ x + m", "x ~ 1", "collider", "a → m ← b"),
    ],
)
def test_invalid_adjustment_sets(name, equations, formula, propensity, kind, message_part):
    result = analyze_candidate(
        equations, make_weighting_candidate(name, formula, propensity), replicates=200
    )
    assert (result.valid, result.biased) == (False, True)
    assert kind in get_fault_kinds(result)
    assert message_part in join_fault_messages(result)


@both
def test_a_cause_of_the_outcome_alone_may_stay_out_of_the_propensity(name):
    result = analyze_candidate(
        f"{CONFOUNDED} + w; w = e", make_weighting_candidate(name, "y ~ x + w"), replicates=200
    )
    assert result.verdict == "sound"


FEEDBACK = "u = e; a0 = bernoulli(0.5); l = a0 + u + e; a1 = L(l); y = a0 + a1 + 2 * u + e"
GUIDED = "u = e; l = u + e; a0 = bernoulli(0.5); a1 = L(l + 3 * a0 - 2); y = a0 + a1 + 2 * u + e"
TOGETHER = "u = e; z = e; a0 = L(0.5 * z + u); a1 = L(0.5 * z + u); y = a0 + a1 + z + e"


def analyze_sequential_exposures(equations, *propensities, formula="y ~ a0 + a1", **keys):
    candidate = make_weighting_candidate("ipw", formula, list(propensities))
    return analyze_candidate(
        equations, candidate, latent="u", question={"exposure": ["a0", "a1"]}, **keys
    )


@pytest.mark.parametrize(
    ("equations", "propensities"),
    [
        (FEEDBACK, ["a0 ~ 1", "a1 ~ a0 + l"]),
        (FEEDBACK, ["a1 ~ l", "a0 ~ 1"]),
        (TOGETHER, ["a0 ~ z", "a1 ~ z * a0"]),
        (TOGETHER, ["a0 ~ z * a1", "a1 ~ z"]),
    ],
)
def test_several_exposures(equations, propensities):
    result = analyze_sequential_exposures(equations, *propensities, n=2000, replicates=600)
    assert result.verdict == "sound"
    assert_recovers(result, 2)


@pytest.mark.parametrize(
    ("equations", "propensities", "formula", "kind", "message_part"),
    [
        (FEEDBACK, ["a0 ~ 1", "a1 ~ a0"], "y ~ a0 + a1", "confounding", "Add l to the propensity"),
        (FEEDBACK, ["a0 ~ l", "a1 ~ l"], "y ~ a0 + a1", "descendant", "which a0 affects"),
        (FEEDBACK, ["a0 ~ 1", "a1 ~ l + y"], "y ~ a0 + a1", "descendant", "uses the outcome"),
        (FEEDBACK, ["a0 ~ 1", "a1 ~ l"], "y ~ a0 + a1 + l", "collider", "a0 → l ← u → y"),
        (GUIDED, ["a0 ~ 1", "a1 ~ l"], "y ~ a0 + a1", "confounding", "Add a0 to it"),
    ],
)
def test_wrong_weights_over_time(equations, propensities, formula, kind, message_part):
    result = analyze_sequential_exposures(equations, *propensities, formula=formula, replicates=300)
    assert (result.valid, result.biased) == (False, True)
    assert kind in get_fault_kinds(result)
    assert message_part in join_fault_messages(result)


@pytest.mark.parametrize(
    ("equations", "propensities"),
    [(FEEDBACK, ["a0 ~ a1", "a1 ~ l"]), (TOGETHER, ["a0 ~ z", "a1 ~ z"])],
)
def test_undecided_weights(equations, propensities):
    assert analyze_sequential_exposures(equations, *propensities, replicates=20).valid is None


def test_effective_sample_size_is_that_of_kish():
    # Half are exposed: one in five where z is 0, and four in five where it is 1.
    z, x = np.repeat([0, 1], 50), np.repeat([1, 0, 1, 0], [10, 40, 40, 10])
    actual = build_estimator("ipw", "y ~ x", propensity="x ~ z").estimate(
        make_batch(z=z, x=x, y=z), make_estimand("0", "1")
    )
    kish = (20 * 5 + 80 * 1.25) ** 2 / (20 * 5**2 + 80 * 1.25**2)
    assert actual.statistics["effective_rows"] == pytest.approx(kish)
    assert actual.statistics["effective_share"] == pytest.approx(kish / 100)


@both
@pytest.mark.parametrize(
    ("equations", "message_part"),
    [
        ("z = e; x = L(3 * z)", "a few rows carry most of the weight"),
        ("z = bernoulli(0.1); x = bernoulli(0.5 - 0.499 * z)", "of the rows"),
        ("z = bernoulli(0.03); x = bernoulli(0.5 - 0.5 * z)", "in 3% of the rows"),
        ("z = e; x = z > 0", "in 100% of the rows"),
    ],
)
def test_positivity(name, equations, message_part):
    result = analyze_candidate(
        f"{equations}; y = x + z + e", make_weighting_candidate(name, "y ~ x + z"), replicates=100
    )
    assert "positivity" in get_fault_kinds(result)
    assert message_part in join_fault_messages(result)


@both
def test_a_rare_exposure_is_no_lack_of_overlap(name):
    equations = "z = e; x = L(-4 + 0.3 * z); y = x + z + e"
    assert "positivity" not in get_fault_kinds(
        analyze_candidate(equations, make_weighting_candidate(name), n=3000, replicates=50)
    )


@pytest.mark.parametrize(
    ("equations", "candidate", "keys", "message_part"),
    [
        (
            "z = e; x = z + e; y = x + e",
            make_weighting_candidate("ipw"),
            {},
            "an exposure with two values",
        ),
        (
            CONFOUNDED,
            make_weighting_candidate("ipw", propensity="z ~ 1"),
            {},
            "the question is about x",
        ),
        (
            CONFOUNDED,
            make_weighting_candidate("ipw", propensity="I(2 * x) ~ z"),
            {},
            "the exposure itself",
        ),
        (
            CONFOUNDED,
            make_weighting_candidate("ipw", propensity=["x ~ z", "x ~ 1"]),
            {},
            "two propensities",
        ),
        (
            CONFOUNDED,
            make_weighting_candidate("ipw", propensity="x ~ zz"),
            {},
            "zz is not a variable",
        ),
        (CONFOUNDED, make_weighting_candidate("ipw", "y ~ x + s(z)"), {}, "support smooths"),
        (
            CONFOUNDED,
            make_weighting_candidate("aipw"),
            {"question": {"contrast": [0, 2]}},
            "the two values of x",
        ),
        (
            CONFOUNDED,
            make_weighting_candidate("aipw", propensity=["x ~ z", "z ~ 1"]),
            {},
            "one exposure",
        ),
        (
            f"{EXPOSED}; y = exp(x + e)",
            make_weighting_candidate("aipw", "log(y) ~ x"),
            {},
            "y itself",
        ),
    ],
)
def test_unsupported_input_raises(equations, candidate, keys, message_part):
    assert message_part in get_error_message(equations, candidate, **keys)
