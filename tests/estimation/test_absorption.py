"""A factor that is absorbed gives what its dummies give."""

import numpy as np
import pytest
from helpers.regression import make_batch, make_estimand, make_regression
from numpy.testing import assert_allclose

from truedag.estimation.design import absorption
from truedag.estimation.estimates import Failure
from truedag.estimation.formula.parser import parse_formula
from truedag.language.values import Factor

SHAPE = (12, 160)


def simulate_batch(family, shared, masked, seed=1):
    """Twenty sites. Some have no events, and `level` is constant in each."""
    rng = np.random.default_rng(seed)
    site = np.arange(SHAPE[1])[None] // 8 if shared else rng.integers(0, 20, SHAPE)
    level = np.take_along_axis(rng.normal(size=(SHAPE[0], 20)), site, 1)
    x, z = rng.normal(size=(2, *SHAPE)) + level / 2
    eta = 0.4 * x + 0.3 * np.sin(2 * z) + level - 0.5
    y = {
        "gaussian": np.exp(eta / 2 + rng.normal(0, 0.4, SHAPE)),
        "binomial": rng.logistic(size=SHAPE) < eta,
        "poisson": rng.poisson(np.exp(eta)),
        "gamma": rng.gamma(3, np.exp(eta)),
        "negbin": rng.poisson(rng.gamma(1, np.exp(eta))),
        "beta": rng.beta(9 / (1 + np.exp(-eta)), 9 / (1 + np.exp(eta))).clip(1e-9, 1 - 1e-9),
    }[family]
    mask = (rng.random(SHAPE) < 0.8) & (site != 3) if masked else None
    site = Factor(site, tuple(f"s{i}" for i in range(20)))
    w, town = rng.uniform(0.5, 2, SHAPE), np.arange(SHAPE[1]) % 9
    return make_batch(mask, x=x, z=z, y=y, w=w, level=level, site=site, town=town)


def estimate_with_and_without_absorption(monkeypatch, model, data, *arguments):
    assert absorption.select_absorbed_term(
        model.formula, data, model.plan_contrast(arguments[0]).terms, ["z"]
    )
    absorbed = model.estimate(data, *arguments)
    monkeypatch.setattr(absorption, "_MIN_LEVELS", 1000)
    return absorbed, model.estimate(data, *arguments)


@pytest.mark.parametrize(("shared", "masked"), [(True, False), (False, False), (True, True)])
@pytest.mark.parametrize(
    ("formula", "family", "options"),
    [
        ("y ~ x + z + site", "gaussian", {}),
        ("y ~ x * z + level + C(site) + offset(w)", "gaussian", {"weights": "w", "se": "hc3"}),
        ("log(y) ~ x + z + site + C(town)", "gaussian", {}),
        ("log(y) ~ x + z + site", "gaussian", {"se": "cluster(town)"}),
        ("y ~ s(x) + z + site", "gaussian", {"se": "hac"}),
        ("y ~ x + z + site", "binomial", {}),
        ("y ~ x + z + site", "binomial", {"link": "probit", "se": "cluster(site)"}),
        ("y ~ x + z + level + site + offset(log(w))", "poisson", {"se": "hc3"}),
        ("y ~ x + z + s(w, k=5) + site", "poisson", {"weights": "w"}),
        ("y ~ x + z + site", "negbin", {}),
        ("y ~ x + z + site", "beta", {"weights": "w"}),
        ("y ~ x + z + site", "gamma", {"weights": "w"}),
    ],
)
def test_absorbed_equals_dummies(monkeypatch, formula, family, options, shared, masked):
    model, data = (
        make_regression(formula, family, **options),
        simulate_batch(family, shared, masked),
    )
    absorbed, dummies = estimate_with_and_without_absorption(
        monkeypatch, model, data, make_estimand(), ["z"]
    )
    assert not absorbed.failure.any()
    assert not dummies.failure.any()
    tolerance = 2e-3 if "s(" in formula else 1e-5  # penalties are settled only so far
    assert_allclose(absorbed.aic, dummies.aic, tolerance)
    for actual, reference in (
        (absorbed.effect, dummies.effect),
        (absorbed.terms["z"], dummies.terms["z"]),
    ):
        assert_allclose(actual.value / reference.se, reference.value / reference.se, atol=tolerance)
        assert_allclose(actual.se, reference.se, tolerance)
        if reference.df is not None:
            assert_allclose(actual.df, reference.df, tolerance)


def test_separation_within_levels_is_found(monkeypatch):
    rng, site = np.random.default_rng(2), np.arange(48) // 4
    x = rng.random((300, 48)) < 0.5
    y = rng.logistic(size=x.shape) < 3 * x - 2 + rng.normal(size=(300, 12))[:, site]
    # The estimate is finite just if, within sites, events fall on each side of a non-event.
    events, others = (np.where(y == side, x, np.nan).reshape(300, 12, 4) for side in (1, 0))
    gaps = events[..., None] - others[..., None, :]
    finite = (gaps > 0).any((1, 2, 3)) & (gaps < 0).any((1, 2, 3))
    model = make_regression("y ~ x + C(site)", "binomial")
    for actual in estimate_with_and_without_absorption(
        monkeypatch, model, make_batch(x=x, y=y, site=site), make_estimand("0", "1")
    ):
        assert actual.failure.tolist() == np.where(finite, 0, Failure.SEPARATION).tolist()


@pytest.mark.parametrize("requested", ["*", "Intercept", "site[T.s4]"])
def test_a_factor_stays_when_its_coefficients_are_requested(requested):
    formula, data = parse_formula("y ~ x + site"), simulate_batch("gaussian", True, False)
    assert absorption.select_absorbed_term(formula, data, (), [requested]) is None


def test_more_groups_than_a_design_could_have_columns():
    rng, pair = np.random.default_rng(3), np.arange(20_000) // 2
    x, y = rng.normal(size=(2, 20_000))
    pairs = Factor(pair[None], tuple(map(str, range(10_000))))
    actual = make_regression("y ~ x + pair").estimate(
        make_batch(x=x, y=y, pair=pairs), make_estimand()
    )
    dx, dy = x[::2] - x[1::2], y[::2] - y[1::2]
    assert actual.effect.value == pytest.approx(dx @ dy / (dx @ dx))
    assert actual.effect.df == 9_999
