"""A simulated batch may be fitted in float32, but only to within 0.001 standard errors."""

from dataclasses import replace

import numpy as np
import pytest
from helpers.regression import make_batch, make_estimand, make_regression
from numpy.testing import assert_allclose

from truedag.estimation.estimates import Failure


def assert_same_estimates(model, data, estimand):
    expected = model.estimate(data, estimand, ["x"])
    actual = model.estimate(replace(data, cache={}, is_simulated=True), estimand, ["x"])
    assert actual.failure.tolist() == expected.failure.tolist()
    fitted = expected.failure == 0
    for ours, reference in (
        (actual.effect, expected.effect),
        (actual.terms["x"], expected.terms["x"]),
    ):
        assert (np.abs(ours.value - reference.value) < 1e-3 * reference.se)[fitted].all()
        # HC3 divides by 1 - leverage, which magnifies the error in an extreme row.
        assert_allclose(ours.se[fitted], reference.se[fitted], 0.05 if model.se == "hc3" else 0.005)
    assert_allclose(actual.aic[fitted], expected.aic[fitted], atol=0.05)
    return expected.failure


@pytest.mark.parametrize("scale", ["difference", "log_ratio"])
@pytest.mark.parametrize(
    ("family", "intercept", "slope", "center", "row_count"),
    [
        ("binomial", -0.5, 0.3, 0, 100),
        ("binomial", -0.5, 3, 0, 60),
        ("binomial", -4, 0.5, 0, 300),
        ("binomial", 5, 0.5, 0, 16_000),
        ("binomial", 0, 0.5, 15, 300),
        ("binomial", 0, 0.5, 2000, 300),
        ("poisson", 0.5, 0.3, 0, 100),
        ("poisson", -3, 1.5, 0, 200),
        ("poisson", 4, 0.3, 10, 16_000),
        ("poisson", 14, 0.3, 0, 200),
        ("gaussian", 1, 0.3, 0, 200),
        ("gaussian", 1e4, 50, 15, 2000),
    ],
)
def test_float32_estimates_agree_with_float64(family, intercept, slope, center, row_count, scale):
    rng, shape = np.random.default_rng(1), (min(200, 100_000 // row_count), row_count)
    x, z, w = rng.random(shape) < 0.4, rng.normal(size=shape), rng.uniform(0.5, 2, shape)
    eta = intercept + 0.5 * x + slope * z
    if family == "poisson":
        y = rng.poisson(np.exp(eta))
    else:
        y = rng.logistic(size=shape) < eta if family == "binomial" else eta + rng.normal(size=shape)
    data = make_batch(x=x, y=y, z=z + center, w=w)
    for formula, options in (
        ("y ~ x", {}),
        ("y ~ x + z", {}),
        ("y ~ x * z + offset(w / 9)", {"weights": "w", "se": "hc3", "where": "w > 0.6"}),
    ):
        model = make_regression(formula, family, **options)
        assert_same_estimates(model, data, make_estimand("0", "1", scale=scale))


@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_a_rare_group_without_events_is_still_separation(family):
    rng, x = np.random.default_rng(2), np.arange(5000) < 2
    y = rng.random((30, 5000)) < np.where(x, 0.3, 0.001)
    failure = assert_same_estimates(
        make_regression("y ~ x", family), make_batch(x=x, y=y), make_estimand("0", "1")
    )
    assert (failure[~y[:, :2].any(1)] == Failure.SEPARATION).all()
    assert not failure[(y[:, :2].sum(1) == 1) & y[:, 2:].any(1)].any()


@pytest.mark.parametrize(("row_count", "center"), [(100, 0), (2000, 1), (2000, 9), (16_000, 0)])
@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_wide_float32_fits_agree_with_float64_even_if_some_are_collinear(family, row_count, center):
    rng, shape = np.random.default_rng(3), (8, row_count)
    columns = {f"z{i}": rng.normal(center * (i == 0), 1, shape) for i in range(16)}
    x = 1.0 * (rng.random(shape) < 0.5)
    columns["z1"][3] = x[3]
    columns["z2"][4] = x[4] + rng.normal(0, 1e-4, row_count)
    columns["z3"][5] += 1e5
    y = 0.3 * x + 0.2 * columns["z5"] + rng.logistic(size=shape)
    data = make_batch(x=x, y=y if family == "gaussian" else y > 0, **columns)
    model, estimand = (
        make_regression("y ~ x + " + " + ".join(columns), family),
        make_estimand("0", "1"),
    )
    expected = model.estimate(data, estimand)
    actual = model.estimate(replace(data, cache={}, is_simulated=True, needs_aic=False), estimand)
    assert actual.failure.tolist() == [0, 0, 0, Failure.COLLINEAR, 0, 0, 0, 0]
    errors = np.abs(actual.effect.value - expected.effect.value) / expected.effect.se
    assert np.delete(errors, 3).max() < 1e-3
    assert_allclose(np.delete(actual.effect.se, 3), np.delete(expected.effect.se, 3), 5e-3)


@pytest.mark.parametrize(
    ("family", "link"),
    [(name, None) for name in ("negbin", "gamma", "beta", "ordinal", "zip")]
    + [("binomial", "probit")],
)
def test_the_tolerance_of_a_study_is_within_a_thousandth_of_a_standard_error(family, link):
    rng, shape = np.random.default_rng(4), (100, 80)
    x, z = rng.random(shape) < 0.3, rng.normal(size=shape)
    y = rng.gamma(1.5, np.exp(0.5 * x + 0.6 * z))
    counts = rng.poisson(y)
    y = {"gamma": y, "beta": y / (1 + y), "binomial": y > 3, "ordinal": counts.clip(0, 3)}.get(
        family, counts
    )
    model = make_regression("y ~ x + z | 1" if family == "zip" else "y ~ x + z", family, link=link)
    assert_same_estimates(model, make_batch(x=x, y=y, z=z), make_estimand("0", "1"))
