"""A replicate fails alone, and only for what reaches the question."""

import numpy as np
import pytest
from helpers.regression import make_batch, make_estimand, make_regression

from truedag.errors import TruedagError
from truedag.estimation.estimates import Failure
from truedag.estimation.glm.families import FAMILIES
from truedag.language.values import Factor

BINARY = make_estimand("0", "1")


@pytest.fixture
def rng():
    return np.random.default_rng(1)


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
@pytest.mark.parametrize(
    "side", ["x + z", "z + x", "z + x + w + I(w^2) + I(w^3) + sin(w) + cos(w)"]
)
def test_a_copy_of_the_exposure_is_collinear_in_any_order(rng, side, family):
    x, z, w, y = rng.normal(size=(4, 200, 80))
    z[::2] = 1e6 + 1.8 * x[::2]
    model = make_regression(f"y ~ {side}", family)
    failure = model.estimate(make_batch(x=x, z=z, w=w, y=y > 0), make_estimand()).failure
    assert failure.tolist() == [Failure.COLLINEAR, Failure.NONE] * 100


@pytest.mark.parametrize(
    ("more", "family"), [("", "gaussian"), ("", "binomial"), (" + (1 | g)", "gaussian")]
)
def test_collinear_covariates_do_no_harm(rng, more, family):
    x, a, b, y = rng.normal(size=(4, 50, 60))
    data = make_batch(
        x=1e5 + x, a=a, b=b, c=a - 2 * b + 3, k=np.full(60, 0.1), y=y > 0, g=np.arange(60) // 4
    )
    full = make_regression(f"y ~ a + k + x + b + c{more}", family)
    actual = full.estimate(data, make_estimand())
    expected = (
        make_regression(f"y ~ x + a + b{more}", family).estimate(data, make_estimand()).effect
    )
    assert not actual.failure.any()
    np.testing.assert_allclose(
        [actual.effect.value, actual.effect.se], [expected.value, expected.se], rtol=1e-5
    )
    assert np.isnan(full.fit(data).coef).all(0).tolist() == [False, False, True, False, False, True]
    assert not full.estimate(data, (), ["x"]).failure.any()
    assert (full.estimate(data, (), ["a"]).failure == Failure.COLLINEAR).all()


def test_an_exposure_that_does_not_vary_is_collinear(rng):
    g = np.arange(60) // 3
    x, y = rng.normal(size=(4, 20))[:, g], rng.normal(size=(4, 60))
    for side in ("within(x, g)", "x + C(g)"):
        estimates = make_regression(f"y ~ {side}").estimate(
            make_batch(x=x, y=y, g=g), make_estimand(per="g")
        )
        assert (estimates.failure == Failure.COLLINEAR).all()
    for side in ("x", "standardize(x)", "poly(x, 2)", "s(x)", "C(x)"):
        estimates = make_regression(f"y ~ {side}").estimate(make_batch(x=np.zeros(60), y=y), BINARY)
        assert (estimates.failure == Failure.COLLINEAR).all(), side


def test_a_level_without_rows_matters_only_if_the_contrast_names_it():
    codes = np.array([[0, 0, 1, 1, 2, 2], [1, 1, 1, 2, 2, 2], [0, 0, 0, 2, 2, 2]])
    data = make_batch(
        x=Factor(codes, ("a", "b", "c")), y=codes**2 + np.array([1, -1, 0, 0, 1, -1]) * 1e-9
    )
    model = make_regression("y ~ x")
    for low, high, failed, truth in (("a", "c", 1, 4), ("b", "c", 2, 3)):
        estimates = model.estimate(data, make_estimand(repr(low), repr(high)))
        assert np.flatnonzero(estimates.failure).tolist() == [failed]
        assert np.delete(estimates.effect.value, failed) == pytest.approx([truth] * 2)
    assert not model.estimate(data, (), ["*"]).failure.any()


@pytest.mark.parametrize("link", ["logit", "probit"])
def test_separation_is_exactly_an_empty_cell(rng, link):
    x = rng.random((2000, 30)) < 0.5
    y = rng.random(x.shape) < np.where(x, 0.38, 0.12)
    empty = np.any([((x == a) & (y == b)).sum(1) == 0 for a in (0, 1) for b in (0, 1)], axis=0)
    failure = (
        make_regression("y ~ x", "binomial", link=link)
        .estimate(make_batch(x=x, y=y), BINARY)
        .failure
    )
    assert failure.tolist() == np.where(empty, Failure.SEPARATION, Failure.NONE).tolist()


def test_separation_by_a_number_is_exactly_no_overlap(rng):
    x = rng.normal(size=(2000, 20))
    y = rng.logistic(size=x.shape) < 5 * x
    apart = np.where(y, x, np.inf).min(1) > np.where(y, -np.inf, x).max(1)
    failure = (
        make_regression("y ~ x", "binomial").estimate(make_batch(x=x, y=y), make_estimand()).failure
    )
    assert failure.tolist() == np.where(apart, Failure.SEPARATION, Failure.NONE).tolist()


@pytest.mark.parametrize("se", ["model", "hc3"])
def test_a_site_without_events_is_no_failure(rng, se):
    site, x = np.arange(120) // 6, rng.random((100, 120)) < 0.5
    y = rng.poisson(np.exp(-0.5 + 0.6 * x + rng.normal(0, 0.7, (100, 20))[:, site]))
    events = y.reshape(100, 20, 6).any(2)
    assert not events[:, 0].all()
    model, question = (
        make_regression("y ~ x + C(site)", "poisson", se=se),
        make_estimand(scale="log_ratio"),
    )
    actual = model.estimate(make_batch(x=x, y=y, site=site), question)
    without = model.estimate(make_batch(events[:, site], x=x, y=y, site=site), question).effect
    assert not actual.failure.any()
    np.testing.assert_allclose(actual.effect.value, without.value, atol=1e-7)
    np.testing.assert_allclose(actual.effect.se, without.se, rtol=1e-3)
    diverging = model.fit(make_batch(x=x, y=y, site=site)).diverging
    assert (diverging[:, 2:] == ~events[:, 1:] | ~events[:, :1]).all()


def test_counts_without_overdispersion_fit_as_poisson(rng):
    x = rng.normal(size=(20, 200))
    data = make_batch(x=x, y=rng.binomial(4, 1 / (1 + np.exp(-x / 2))))
    negbin, poisson = (make_regression("y ~ x", name).fit(data) for name in ("negbin", "poisson"))
    assert not negbin.failure.any()
    np.testing.assert_allclose([negbin.coef, negbin.se], [poisson.coef, poisson.se], atol=1e-5)


def test_theta_converges_where_the_likelihood_is_all_but_flat(rng):
    x = rng.normal(size=(4000, 30))
    data = make_batch(x=x, y=rng.poisson(np.exp(0.5 + 0.3 * x)))
    assert not make_regression("y ~ x", "negbin").fit(data).failure.any()


def test_theta_converges_beside_a_smooth_in_small_samples(rng):
    x, z, noise = rng.normal(size=(3, 300, 36))
    data = make_batch(x=x, z=z, y=rng.poisson(np.exp(-1 + x + np.sin(2 * z) + noise / 2)))
    assert np.mean(make_regression("y ~ x + s(z)", "negbin").fit(data).failure > 0) < 0.01


@pytest.mark.parametrize(
    ("family", "side"),
    [
        (name, side)
        for name, family in FAMILIES.items()
        for side in ("x + z", "x + s(z)", "x + C(z)")
        if not family.is_survival and not (family.has_own_solver and "s(" in side)
    ],
)
def test_too_few_rows_fail_alone(rng, family, side):
    x, z = rng.normal(size=(3, 40)), rng.integers(0, 6, (3, 40))
    is_discrete = FAMILIES[family].is_count or FAMILIES[family].has_own_solver
    y = rng.integers(0, 9, x.shape) if is_discrete else rng.random(x.shape)
    data = make_batch(np.arange(40) < np.array([[0], [1], [40]]), x=x, z=z, y=y)
    failure = make_regression(f"y ~ {side}", family).estimate(data, make_estimand(), ["*"]).failure
    assert failure[0] == Failure.TOO_FEW_ROWS
    assert failure[1] != Failure.NONE
    assert failure[2] == Failure.NONE


def test_one_cluster_is_too_few(rng):
    data = make_batch(x=rng.normal(size=9), y=rng.normal(size=9), g=np.ones(9))
    estimates = make_regression("y ~ x", se="cluster(g)").estimate(data, make_estimand())
    assert estimates.failure == Failure.TOO_FEW_ROWS


def test_a_ratio_of_negative_means_is_not_finite():
    data = make_batch(x=[0, 0, 1, 1], y=[[1, 2, 3, 5], [-1, -2, 3, 5]])
    failure = (
        make_regression("y ~ x").estimate(data, make_estimand("0", "1", scale="log_ratio")).failure
    )
    assert failure.tolist() == [Failure.NONE, Failure.NOT_FINITE]


@pytest.mark.parametrize(
    ("formula", "options", "expected_text"),
    [
        ("y ~ log(x)", {}, "log(x) is not a finite number in 50.0% of rows"),
        ("y ~ x + wild", {}, "wild is not a finite number"),
        ("x ~ y", {"family": "poisson"}, "must be 0 or more"),
        ("y ~ x", {"family": "binomial"}, "cbind(hits, misses)"),
        ("y ~ x", {"family": "beta"}, "strictly between"),
        ("cbind(y, 2 - y) ~ x", {}, "2 - y is negative"),
        ("y ~ x", {"weights": "x"}, "a weight"),
        ("y ~ wilt", {}, "Did you mean wild?"),
    ],
)
def test_impossible_values_are_errors(formula, options, expected_text):
    data = make_batch(x=[-1, 0, 1, 2], y=[1, 2, 3, 5], wild=[0, 1, 2, np.inf])
    with pytest.raises(TruedagError) as caught:
        make_regression(formula, **options).estimate(data, None)
    assert expected_text in str(caught.value)


def test_a_continuous_variable_is_no_factor(rng):
    data = make_batch(x=rng.normal(size=6000), y=rng.normal(size=6000))
    with pytest.raises(TruedagError, match="levels"):
        make_regression("y ~ C(x)").fit(data)
