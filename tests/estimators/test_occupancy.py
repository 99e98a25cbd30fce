import numpy as np
import pytest
from estimators.estimator_tools import (
    build_estimator,
    get_error_message,
    get_fault_kinds,
    join_fault_messages,
    make_candidate,
    run_analysis,
)
from helpers.regression import make_batch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize
from scipy.stats import binom, binomtest

import truedag as td

COUNTS = "cbind(d, m) ~ 1"


def fit_occupancy(detections, misses):
    return build_estimator("occupancy", COUNTS).estimate(
        make_batch(d=detections, m=misses), None, ["*"]
    )


@settings(max_examples=30)
@given(st.integers(0, 999), st.floats(0.2, 1), st.floats(0.15, 0.95), st.integers(20, 200))
def test_no_optimiser_finds_a_higher_likelihood(seed, psi, p, sites):
    rng = np.random.default_rng(seed)
    visits = rng.integers(0, 6, sites)
    detections = rng.binomial(visits, p * (rng.random(sites) < psi))

    def cost(at):
        chances = at[0] * binom.pmf(detections, visits, at[1]) + (1 - at[0]) * (detections == 0)
        return -np.log(chances).sum()

    actual = fit_occupancy(detections, visits - detections)
    assert bool(actual.failure[0]) == (not detections.any())
    if detections.any():
        ours = [actual.terms[name].value[0] for name in ("occupancy", "detection")]
        assert cost(ours) < minimize(cost, [0.5, 0.5], bounds=[(1e-6, 1 - 1e-9)] * 2).fun + 1e-7


def test_two_visits_have_a_closed_form():
    """Of 100 sites, 30 with one detection and 10 with two (MacKenzie and Royle 2005)."""
    detections = np.repeat([0, 1, 2], [60, 30, 10])
    actual = fit_occupancy(detections, 2 - detections).terms
    p, psi, ever = 0.4, 0.625, 1 - 0.6**2
    variance = psi / 100 * (1 - psi + (1 - ever) / (ever - 2 * p * (1 - p)))
    assert actual["detection"].value[0] == pytest.approx(p, rel=1e-5)
    assert actual["occupancy"].value[0] == pytest.approx(psi, rel=1e-5)
    assert actual["occupancy"].se[0] == pytest.approx(np.sqrt(variance), rel=1e-4)


def test_with_perfect_detection_the_interval_is_wilsons():
    detections = np.repeat([0, 3], [4, 36])
    actual = fit_occupancy(detections, 3 - detections).terms["occupancy"]
    expected = binomtest(36, 40).proportion_ci(method="wilson")
    assert [actual.low[0], actual.high[0]] == pytest.approx(list(expected), abs=1e-4)


@pytest.mark.parametrize(
    ("psi", "p", "visits", "n", "own"),
    [
        (0.75, 0.4, 3, 100, {}),
        (0.9, 0.9, 3, 40, {}),
        (0.2, 0.5, 4, 100, {}),
        (0.5, 0.01, 300, 100, {}),
        (0.5, 0.4, "poisson(2)", 300, {}),
        (0.5, 0.4, "poisson(2)", 300, {"where": "k > 1"}),
    ],
)
def test_recovers_the_truth(psi, p, visits, n, own):
    equations = f"z = bernoulli({psi}); k = {visits}; d = binomial(k, {p} * z); m = k - d"
    candidate, truths = (
        make_candidate("occupancy", COUNTS, **own),
        {"occupancy": psi, "detection": p},
    )
    rows = run_analysis(equations, candidate, n=n, replicates=2000, recover=truths).record.recovery
    assert [row.median for row in rows] == pytest.approx([psi, p], rel=0.02)
    assert [row.coverage for row in rows] == pytest.approx([0.95, 0.95], abs=0.02)


def test_naive_occupancy_is_biased_downwards():
    result = td.load("occupancy").analyze(replicates=500)["model"]
    assert result.statistics["naive_occupancy"] == pytest.approx(0.75 * (1 - 0.6**3), abs=0.01)


def test_one_visit_is_not_identified():
    actual = td.load("occupancy").set(visits=1).analyze(replicates=50)
    assert actual["model"].failures == {"not_identified": 50}
    assert "not_identified" in get_fault_kinds(actual["model"])
    assert "occupancy and detection are not separately identified" in join_fault_messages(
        actual["model"]
    )
    assert actual.recommended is None


@pytest.mark.parametrize(
    ("formula", "message_part"),
    [
        ("cbind(d, m) ~ z", "no covariates"),
        ("z ~ 1", "cbind() response"),
        ("cbind(d / 2, m) ~ 1", "integer counts"),
    ],
)
def test_unsupported_input_raises(formula, message_part):
    equations = "z = L(0); d = binomial(3, 0.5 * z); m = 3 - d"
    assert message_part in get_error_message(
        equations, make_candidate("occupancy", formula), recover={"occupancy": 0.5}
    )
