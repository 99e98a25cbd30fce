import pytest
from estimators.estimator_tools import (
    analyze_candidate,
    assert_recovers,
    build_estimator,
    get_error_message,
    make_candidate,
    run_analysis,
)
from helpers.reference_fits import load_case

import truedag as td

SCHOOLS = "c = normal(0, 2); s = 0.5 * e; w = e; x = c + e; y = 1.5 * c - 0.5 * x + 0.5 * w + s + e"
SPLIT = "y ~ within(x, g) + between(x, g)"
TRUTHS = {"within(x, g)": -0.5, "between(x, g)": 1, "contextual(x, g)": 1.5}


def make_group_options(size=3, **nodes):
    per = {name: {"per": "g"} for name in "cs"}
    return {"groups": {"g": {"size": size}}, "nodes": per | nodes, "latent": "c s"}


def test_against_maximum_likelihood(request):
    case = load_case("schools_latent_mean", request)
    actual = build_estimator("latent_mean", case["formula"]).estimate(case.batch, None, ["*"]).terms
    for term, value in case.get_by_term("coef").items():
        ours = actual[term if term == "Intercept" else f"{term}(x, school)"]
        se = case.get_by_term("se")[term]
        assert ours.value[0] == pytest.approx(value, abs=case["tolerance"] * max(abs(value), se))
        assert ours.se[0] == pytest.approx(se, rel=case["tolerance"])
    assert actual["sigma"].value[0] == pytest.approx(case["sigma"], rel=case["tolerance"])
    variance = case["variance_components"][0]["variance"]["(Intercept)"]
    assert actual["sd(Intercept | school)"].value[0] ** 2 == pytest.approx(variance, abs=1e-4)


def test_the_bundled_schools():
    actual = td.load("schools").analyze(replicates=300)
    between = {r.candidate: r for r in actual.record.recovery if r.term.startswith("between")}
    # A mean of two has the reliability 9 / 9.5, and blends the two slopes in that proportion.
    assert between["group_means"].estimate == pytest.approx(-0.5 + 1.5 * 9 / 9.5, abs=0.004)
    assert between["latent_mean"].estimate == pytest.approx(1, abs=0.004)
    assert actual["latent_mean"].statistics["reliability:x"] == pytest.approx(9 / 9.5, abs=0.002)
    assert actual.recommended == "latent_mean"


@pytest.mark.parametrize(
    ("equations", "formula", "own", "keys"),
    [
        (SCHOOLS, SPLIT, {}, make_group_options()),
        (SCHOOLS, "y ~ x + (1 | g)", {}, make_group_options([1, 2, 9])),
        (SCHOOLS, SPLIT, {"where": "w > -0.5"}, make_group_options()),
        (SCHOOLS, SPLIT, {}, make_group_options(y={"missing": "bernoulli(0.3)"})),
        (SCHOOLS, f"{SPLIT} + w", {}, make_group_options(w={"per": "g"})),
        (SCHOOLS.replace("x = c", "x = c + w"), f"{SPLIT} + w", {}, make_group_options()),
    ],
)
def test_recovers_the_truth(equations, formula, own, keys):
    candidate = make_candidate("latent_mean", formula, **own)
    rows = run_analysis(equations, candidate, n=900, recover=TRUTHS, **keys).record.recovery
    assert len(rows) == 3
    for row in rows:
        assert_recovers(row, TRUTHS[row.term])


def test_a_rows_own_effect_is_the_within_slope():
    result = analyze_candidate(
        SCHOOLS, make_candidate("latent_mean", SPLIT), n=600, **make_group_options()
    )
    assert result.verdict == "sound"
    assert_recovers(result, -0.5)


def test_a_confounder_within_groups_is_still_one():
    confounded = SCHOOLS.replace("x = c", "x = c + w")
    result = analyze_candidate(
        confounded,
        make_candidate("latent_mean", SPLIT),
        n=600,
        replicates=50,
        **make_group_options(),
    )
    assert (result.valid, result.verdict) == (False, "confounding")


def test_singleton_groups_do_not_identify_the_error_variance():
    candidate = make_candidate("latent_mean", SPLIT)
    result = analyze_candidate(
        SCHOOLS, candidate, replicates=20, recover=TRUTHS, **make_group_options(1)
    )
    assert result.failures == {"not_identified": 20}


@pytest.mark.parametrize(
    ("formula", "message_part"),
    [
        ("y ~ x", "needs one grouping"),
        ("y ~ x + (1 + x | g)", "random slopes"),
        (f"{SPLIT} + between(x, g):w", "cannot correct"),
    ],
)
def test_unsupported_input_raises(formula, message_part):
    assert message_part in get_error_message(
        SCHOOLS, make_candidate("latent_mean", formula), **make_group_options(4)
    )
