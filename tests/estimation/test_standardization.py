"""Standardised effects against truths from algebra or quadrature, and their intervals' coverage."""

import numpy as np
import pytest
from helpers.regression import make_batch, make_estimand, make_regression
from scipy import signal, special, stats

from truedag.errors import TruedagError
from truedag.language.grouping import Grouping
from truedag.language.values import Factor

SHAPE = (1500, 300)
NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(60)


def integrate_normal(function):
    """Over a standard normal variable."""
    return WEIGHTS @ function(NODES) / WEIGHTS.sum()


def compute_coverage(estimate, truth):
    law = stats.norm if estimate.df is None else stats.t(estimate.df)
    return np.mean(abs(estimate.value - truth) <= law.ppf(0.975) * estimate.se)


def assert_sound(estimates, truth):
    effect = estimates.effect
    assert not estimates.failure.any()
    assert abs(effect.value.mean() - truth) < 0.15 * effect.value.std()
    assert compute_coverage(effect, truth) == pytest.approx(0.95, abs=0.02)


@pytest.fixture
def rng():
    return np.random.default_rng(1)


@pytest.mark.parametrize("se", ["model", "hc3"])
def test_a_strong_interaction(rng, se):
    m = rng.random(SHAPE) < 0.5
    x = rng.random(SHAPE) < 0.5 - 0.3 * m
    data = make_batch(x=x, m=m, y=1.0 * x + m + 6 * x * m + rng.normal(size=SHAPE))
    assert_sound(make_regression("y ~ x * m", se=se).estimate(data, make_estimand("0", "1")), 4)


@pytest.mark.parametrize(
    ("scale", "link"),
    [("difference", lambda p: p), ("log_ratio", np.log), ("log_odds", special.logit)],
)
def test_a_logistic_model_on_each_scale(rng, scale, link):
    z = rng.normal(size=SHAPE)
    x = rng.random(SHAPE) < special.expit(z)
    y = rng.random(SHAPE) < special.expit(-1 + x + 2 * z)
    low, high = (integrate_normal(lambda z, x=x: special.expit(-1 + x + 2 * z)) for x in (0, 1))
    model = make_regression("y ~ x + z", "binomial")
    estimates = model.estimate(make_batch(x=x, y=y, z=z), make_estimand("0", "1", scale=scale))
    assert_sound(estimates, link(high) - link(low))
    assert estimates.coefficient.mean() == pytest.approx(1, abs=0.05)


def test_a_ratio_of_counts_with_an_interaction(rng):
    z, x = rng.normal(size=SHAPE), rng.random(SHAPE) < 0.5
    data = make_batch(x=x, z=z, y=rng.poisson(np.exp(2 + 0.5 * x + 0.5 * x * z)))
    estimates = make_regression("y ~ x * z", "poisson").estimate(
        data, make_estimand("0", "1", scale="log_ratio")
    )
    assert_sound(estimates, 0.5 + 0.5**2 / 2)


@pytest.mark.parametrize("response", ["log(y)", "log10(y)"])
def test_smearing(rng, response):
    z, x = rng.normal(size=SHAPE), rng.random(SHAPE) < 0.5
    data = make_batch(x=x, z=z, y=rng.lognormal(2 * x + 0.3 * z, 0.6))
    model = make_regression(f"{response} ~ x + z")
    assert_sound(
        model.estimate(data, make_estimand("0", "1")), np.expm1(2) * np.exp((0.09 + 0.36) / 2)
    )
    assert_sound(model.estimate(data, make_estimand("0", "1", scale="log_ratio")), 2)


@pytest.mark.parametrize("family", ["gamma", "negbin", "beta"])
def test_other_families(rng, family):
    z, x = rng.normal(size=(600, 200)), rng.random((600, 200)) < 0.5
    inverse = special.expit if family == "beta" else np.exp
    mean = inverse(1 + 0.5 * x + 0.4 * z)
    y = rng.beta(12 * mean, 12 * (1 - mean)) if family == "beta" else rng.gamma(3, mean / 3)
    data = make_batch(x=x, z=z, y=rng.poisson(y) if family == "negbin" else y)
    truth = integrate_normal(lambda z: inverse(1.5 + 0.4 * z) - inverse(1 + 0.4 * z))
    estimates = make_regression("y ~ x + z", family).estimate(
        data, make_estimand("0", "1"), ["theta", "phi"]
    )
    assert_sound(estimates, truth)
    assert list(estimates.terms) == {"gamma": [], "negbin": ["theta"], "beta": ["phi"]}[family]
    for name, estimate in estimates.terms.items():
        assert compute_coverage(estimate, {"theta": 3, "phi": 12}[name]) == pytest.approx(
            0.95, abs=0.025
        )


def test_hits_out_of_trials_are_predicted_as_hits(rng):
    x, m = rng.random(SHAPE) < 0.5, rng.integers(0, 11, SHAPE)
    data = make_batch(x=x, m=m, y=rng.binomial(m, 0.2 + 0.5 * x))
    hits = make_regression("cbind(y, m - y) ~ x").estimate(data, make_estimand("0", "1"))
    # Rows without trials are not fitted, and the others have 5.5 on average.
    assert_sound(hits, 0.5 * 5.5)
    misses = make_regression("cbind(m - y, y) ~ x").estimate(data, make_estimand("0", "1"))
    np.testing.assert_allclose(misses.effect.value, hits.effect.value)
    np.testing.assert_allclose(misses.effect.se, hits.effect.se, rtol=1e-5)


@pytest.mark.parametrize("scale", ["difference", "log_ratio"])
@pytest.mark.parametrize(
    "formula",
    [
        "standardize(y) ~ x + z",
        "I(y / 100) ~ standardize(x) + z",
        "I(3 - 2 * center(y)) ~ poly(x, 1) + z",
        "-y ~ I(2 * x) + z",
        "y ~ x + z + offset(x)",
    ],
)
def test_rescaling_changes_nothing(rng, formula, scale):
    x, z, noise = rng.normal(size=(3, 4, 50))
    data, question = make_batch(x=x, z=z, y=20 + x + z + noise), make_estimand(scale=scale)
    plain = make_regression("y ~ x + z").estimate(data, question).effect
    actual = make_regression(formula).estimate(data, question).effect
    np.testing.assert_allclose([actual.value, actual.se], [plain.value, plain.se])


def test_curves_and_transforms(rng):
    x = 1 + rng.normal(size=SHAPE)
    data = make_batch(x=x, x2=x**2, y=x + 0.5 * x**2 + rng.normal(size=SHAPE))
    assert_sound(
        make_regression("y ~ x + x2").estimate(data, make_estimand(transforms={"x2": "x^2"})), 2.5
    )
    assert_sound(make_regression("y ~ poly(x, 2)").estimate(data, make_estimand("0", "1")), 1.5)


def test_a_factor_is_compared_between_its_named_levels(rng):
    codes = rng.integers(0, 3, SHAPE)
    y = np.take([0, 5, 1], codes) + rng.normal(size=SHAPE)
    data = make_batch(x=Factor(codes, ("a", "b", "c")), y=y)
    assert_sound(make_regression("y ~ x").estimate(data, make_estimand("'b'", "'c'")), -4)
    assert_sound(
        make_regression("y ~ C(x)").estimate(make_batch(x=codes, y=y), make_estimand("0", "2")), 1
    )


def test_only_the_lag_at_the_horizon_changes(rng):
    x = rng.normal(size=(2, 40))
    data = make_batch(x=x, y=2 * x + 3 * np.roll(x, 1, 1))
    for formula in ("y ~ x + lag(x)", "y ~ I(2 * x) + lag(standardize(x))"):
        effects = [
            make_regression(formula).estimate(data, make_estimand(horizon=h)).effect
            for h in (0, 1, 2)
        ]
        assert [effect.value[0] for effect in effects] == pytest.approx([2, 3, 0])


def test_group_means_move_only_with_an_exposure_drawn_per_group(rng):
    g, x = np.arange(40) // 4, rng.normal(size=40)
    data = make_batch(x=x, g=g, y=2 * x + 5 * x.reshape(10, 4).mean(1)[g])
    model = make_regression("y ~ within(x, g) + between(x, g)")
    assert model.estimate(data, make_estimand()).effect.value == pytest.approx(2)
    assert model.estimate(data, make_estimand(per="g")).effect.value == pytest.approx(7)


def test_a_formula_without_the_exposure_estimates_no_effect(rng):
    data = make_batch(**dict(zip("xyz", rng.normal(size=(3, 2, 20)), strict=True)))
    estimates = make_regression("y ~ z").estimate(data, make_estimand())
    assert not np.any([estimates.failure, estimates.effect.value, estimates.effect.se])


def test_an_exposure_of_twenty_schools(rng):
    g = np.arange(200) // 10
    x, u = rng.normal(size=(2, 1500, 20))[..., g]
    data = make_batch(x=x, g=g, y=0.5 * x + u + rng.normal(size=x.shape))
    estimates = make_regression("y ~ x + (1 | g)").estimate(
        data, make_estimand(per="g"), ["sd(Intercept|g)"]
    )
    assert_sound(estimates, 0.5)
    assert np.median(estimates.effect.df) == pytest.approx(18)
    assert compute_coverage(estimates.terms["sd(Intercept|g)"], 1) > 0.91
    assert estimates.aic is None


def test_a_modifier_that_varies_by_cluster(rng):
    g = np.arange(400) // 5
    m, u = rng.normal(size=(2, 1000, 80))[..., g]
    x = rng.normal(size=m.shape)
    data = make_batch(x=x, m=m, g=g, y=x + 2 * x * m + u + rng.normal(size=m.shape))
    assert_sound(make_regression("y ~ x * m", se="cluster(g)").estimate(data, make_estimand()), 1)
    assert_sound(make_regression("y ~ x * m + (1 | g)").estimate(data, make_estimand()), 1)


@pytest.mark.parametrize("length", [500, 5])
def test_newey_west_covers_autocorrelated_series(rng, length):
    noise = rng.normal(size=(2, 3000, 500 // length, length))
    x, error = signal.lfilter([1], [1, -0.8], noise).reshape(2, 3000, 500)
    data = make_batch(series=Grouping(np.arange(500) // length), x=x, y=0.5 * x + error)
    assert (
        compute_coverage(make_regression("y ~ x").estimate(data, make_estimand()).effect, 0.5)
        < 0.85
    )
    assert (
        compute_coverage(
            make_regression("y ~ x", se="hac").estimate(data, make_estimand()).effect, 0.5
        )
        > 0.915
    )


def test_smooths_remove_curved_confounding(rng):
    z, v = rng.uniform(-2, 2, (2, 600, 200))
    x = z**2 + rng.normal(size=z.shape)
    data = make_batch(x=x, z=z, v=v, y=0.5 * x + z**2 + np.sin(2 * v) + rng.normal(size=z.shape))
    effect = make_regression("y ~ x + s(z) + s(v)").estimate(data, make_estimand()).effect
    # Unadjusted, the bias is 0.59. A penalty always leaves a little of it.
    assert effect.value.mean() == pytest.approx(0.5, abs=0.03)
    assert compute_coverage(effect, 0.5) > 0.92


def test_a_smooth_of_the_exposure_goes_on_in_a_straight_line(rng):
    x = rng.uniform(0, 3, (3, 400))
    data = make_batch(x=x, y=x**2 + rng.normal(0, 0.01, x.shape))
    model = make_regression("y ~ s(x, k=20)")
    assert model.estimate(data, make_estimand("1", "2")).effect.value == pytest.approx(
        [3] * 3, abs=0.02
    )
    far, farther = (model.estimate(data, make_estimand(a, b)).effect.value for a, b in ("45", "89"))
    assert far == pytest.approx(farther)
    assert far == pytest.approx([6] * 3, abs=0.3)


def test_a_period_keeps_december_apart_from_january(rng):
    month = np.arange(240) % 12 + 1
    season = np.sin(2 * np.pi * month / 12)
    data = make_batch(month=month, y=season + rng.normal(0, 0.01, 240))
    fit = make_regression("y ~ s(month, bs='cc', period=12)").fit(data)
    np.testing.assert_allclose(fit.mean[0], season, atol=0.01)


@pytest.mark.parametrize(
    ("formula", "contrast", "expected_text"),
    [
        ("y ~ log(x)", ("0", "1"), "under the contrast, log(x)"),
        ("y ~ C(x)", ("x", "x + 1"), "a level that the data lack"),
        ("sqrt(y) ~ x", ("0", "1"), "Make it a node"),
        ("I(1 / y) ~ x", ("0", "1"), "Make it a node"),
        ("I(y * z) ~ x", ("0", "1"), "Make it a node"),
        ("z ~ x", ("0", "1"), "the question's outcome is y"),
    ],
)
def test_what_cannot_be_standardized_is_refused(formula, contrast, expected_text):
    data = make_batch(x=[1, 2, 3, 1, 2, 3], y=[1, 2, 3, 5, 5, 7], z=[1, 0, 0, 1, 1, 0])
    with pytest.raises(TruedagError) as caught:
        make_regression(formula).estimate(data, make_estimand(*contrast))
    assert expected_text in str(caught.value)
