import json

import numpy as np
import pandas as pd
import pytest
from estimators.estimator_tools import (
    analyze_candidate,
    build_model,
    get_error_message,
    join_fault_messages,
    run_analysis,
)

LINE = "x = e; y = 1 + 2 * x + e"


def estimate_slope(data):
    (value, _), covariance = np.polyfit(data.x, data.y, 1, cov=True)
    return value, np.sqrt(covariance[0, 0])


def terms(data):
    values, covariance = np.polyfit(data.x, data.y, 1, cov=True)
    pairs = zip(values, np.sqrt(np.diag(covariance)), strict=True)
    return dict(zip(["x", "Intercept"], pairs, strict=True))


def assert_matches_formula(function, equations=LINE, **keys):
    candidates = {"function": function, "formula": "y ~ x"}
    actual = build_model(equations, candidates=candidates, **keys).analyze(80, 20, seed=1)
    ours, theirs = (table for _, table in actual.estimates.groupby("candidate"))
    assert len(ours) >= 20
    assert ours[["estimate", "se"]].values == pytest.approx(theirs[["estimate", "se"]].values)
    assert actual["function"].valid is None


@pytest.mark.parametrize("keys", [{}, {"select": "x > 0"}])
def test_a_pair_is_the_effect(keys):
    assert_matches_formula(estimate_slope, **keys)


@pytest.mark.parametrize(
    ("equations", "keys"),
    [
        (LINE, {}),
        (LINE, {"recover": {"x": 2, "Intercept": 1}}),
        (LINE, {"question": {"contrast": [3, 1]}, "recover": {"x": 2}}),
        ("x = normal(0, 0.1); y = 2 * x + e", {}),  # whose default step is 0.1
    ],
)
def test_terms_are_coefficients(equations, keys):
    assert_matches_formula(terms, equations, **keys)


def test_the_dataframe_matches_the_sample():
    seen = []

    def record_frame(data):
        seen.append(data.copy())
        del data["y"]
        data["x"] *= 0
        return 1, 1

    nodes = {"x": {"missing": "bernoulli(0.2)"}}
    equations = f'{LINE} + u; u = e; g = categorical(["a", "b"], [0.5, 0.5])'
    both = build_model(
        equations,
        "u",
        nodes=nodes,
        select="y > 0",
        candidates={"a": record_frame, "b": record_frame},
    )
    both.analyze(50, 2, seed=1)
    for data in seen[::2]:  # the second function gets the data unharmed
        pd.testing.assert_frame_equal(data, both.sample(50, seed=1))


def test_an_exception_is_a_failed_fit():
    def fail_sometimes(data):
        if data.x.iloc[0] > 0:
            raise ValueError("no convergence")
        return estimate_slope(data)

    result = analyze_candidate(LINE, fail_sometimes, n=30, replicates=200)
    assert result.failures == {"raised": pytest.approx(100, abs=25)}
    assert "ValueError: no convergence" in join_fault_messages(result)
    assert result.estimate == pytest.approx(2, abs=0.08)


@pytest.mark.parametrize("value", [np.nan, np.inf, None])
def test_no_estimate_is_a_failed_fit(value):
    assert analyze_candidate(LINE, lambda data: (value, 1), replicates=5).failures == {
        "not_finite": 5
    }


@pytest.mark.parametrize(("se", "coverage"), [(None, None), (np.nan, None), (np.inf, 1)])
def test_an_estimate_without_an_error_still_has_a_bias(se, coverage):
    actual = run_analysis(LINE, lambda data: (estimate_slope(data)[0] + 1, se), replicates=30)
    assert (actual["it"].biased, actual["it"].coverage) == (True, coverage)
    assert json.dumps(actual.to_dict(), allow_nan=False)


@pytest.mark.parametrize(
    ("result", "keys", "message_part"),
    [
        (None, {}, "returned None, not two numbers"),
        (1.5, {}, "returned 1.5, not two numbers"),
        ((1, 2, 3, 4), {}, "not two numbers"),
        (("a", "b"), {}, "not two numbers"),
        ((True, False), {}, "not two numbers"),
        ((np.ones(3), 1), {}, "not two numbers"),
        (pd.Series({"Intercept": 1.0, "x": 2.0}), {}, "not two numbers"),
        ({"x": 2.0}, {}, "not two numbers"),
        ((1, -1), {}, "a negative standard error"),
        ({"z": (1, 1)}, {}, "no entry for the exposure, x"),
        ({"x": (1, 1)}, {"question": {"contrast": ["x", "2 * x"]}}, "no fixed step"),
        ((1, 1), {"recover": {"x": 2, "Intercept": 1}}, "returned one estimate"),
    ],
)
def test_an_invalid_return_value_raises(result, keys, message_part):
    def estimate_custom(data):
        return result

    message = get_error_message(LINE, estimate_custom, **keys)
    assert "the function estimate_custom" in message
    assert message_part in message
