"""Random intercepts at several levels. The comparison with lme4 is in test_against_r.py."""

import numpy as np
import pytest
from helpers.regression import make_batch, make_estimand, make_regression
from numpy.testing import assert_allclose
from scipy import stats

from truedag.estimation.design.groups import Groups
from truedag.estimation.estimates import Failure
from truedag.estimation.mixed.derivatives import differentiate_nested
from truedag.estimation.mixed.sufficient_statistics import SufficientStatistics

MODEL = make_regression("y ~ x + (1 | district) + (1 | school)")


def simulate_districts(replicates, district_sd=1.0, school_sd=1.0):
    """Six districts of four schools of three pupils. x is drawn per district."""
    rng, school = np.random.default_rng(1), np.arange(72) // 3
    x, level = rng.normal(size=(2, replicates, 6))[..., school // 4]
    y = 0.5 * x + district_sd * level + rng.normal(0, school_sd, (replicates, 24))[:, school]
    return {"x": x, "y": y + rng.normal(size=y.shape), "school": school, "district": school // 4}


def test_a_balanced_design_gives_the_analysis_of_variance():
    columns = simulate_districts(200)
    fit = make_regression("y ~ 1 + (1 | district/school)").fit(make_batch(**columns))
    table = columns["y"].reshape(-1, 6, 4, 3)
    pupils = table.var(3, ddof=1).mean((1, 2))
    schools = 3 * table.mean(3).var(2, ddof=1).mean(1)
    top = 12 * table.mean((2, 3)).var(1, ddof=1)
    inner = (top > schools) & (schools > pupils)
    assert not fit.failure.any()
    assert 150 < inner.sum() < 200
    expected = {
        "sigma": pupils,
        "sd(Intercept | district:school)": (schools - pupils) / 3,
        "sd(Intercept | district)": (top - schools) / 12,
    }
    assert fit.parameters.keys() == expected.keys()
    for name, variance in expected.items():
        assert_allclose(fit.parameters[name].value[inner] ** 2, variance[inner], 1e-6)
    assert_allclose(fit.se[inner, 0] ** 2, top[inner] / 72, 1e-6)
    assert_allclose(fit.compute_df(np.ones(1))[inner], 5)


def test_the_derivatives_equal_the_dense_algebra():
    rng = np.random.default_rng(2)
    codes = [np.array([0, 1, 0, 2, 3, 3, 4, 4, 4]), np.array([0, 1, 1, 2, 0]), np.array([0, 0, 1])]
    ones, data, sds = rng.uniform(1, 2, 9), rng.normal(size=(3, 9)), rng.uniform(0.3, 2, 4)
    parents = tuple(Groups.from_column(level[None]) for level in codes)
    sums = SufficientStatistics(
        np.zeros((1, 3, 3)), ones[None, None, None], data[None, None], np.ones(9), parents
    )
    actual = differentiate_nested(sums, np.diag(sds)[None])
    members = [np.arange(9)]
    for level in codes:
        members.append(level[members[-1]])
    changes = np.array([(m[:, None] == m) * np.outer(ones, ones) for m in members])
    inverse = np.linalg.inv(np.eye(9) + np.tensordot(sds**2, changes, 1))
    turned, solved, matrix = inverse @ changes, data @ inverse, np.cov(rng.normal(size=(3, 5)))
    assert_allclose(actual.products[0], solved @ data.T)
    assert_allclose(actual.log_det[0], -np.linalg.slogdet(inverse)[1])
    assert_allclose(actual.traces[0], np.einsum("mii->m", turned))
    assert_allclose(actual.pair_traces[0], np.einsum("mij,lji->ml", turned, turned))
    assert_allclose(actual.first_order[0], solved @ changes @ solved.T)
    bends = matrix @ solved @ changes[:, None] @ turned @ solved.T
    assert_allclose(actual.second_order(matrix[None])[0], np.einsum("mlii->ml", bends))


@pytest.mark.parametrize(("district_sd", "school_sd"), [(1, 1), (30, 0), (2, 0.2)])
def test_intervals_cover_with_few_districts(district_sd, school_sd):
    actual = MODEL.estimate(
        make_batch(**simulate_districts(2000, district_sd, school_sd)), make_estimand()
    )
    assert not actual.failure.any()
    half_width = stats.t.ppf(0.975, actual.effect.df) * actual.effect.se
    assert np.mean(abs(actual.effect.value - 0.5) < half_width) == pytest.approx(0.95, abs=0.017)


def test_rows_without_a_label_are_dropped():
    columns = simulate_districts(3)
    known = np.arange(72) % 7 > 0
    gaps = columns | {"school": np.where(known, columns["school"], np.nan)}
    actual, expected = MODEL.fit(make_batch(**gaps)), MODEL.fit(make_batch(known, **columns))
    assert_allclose(actual.loglik, expected.loglik)


def test_levels_that_coincide_cannot_be_told_apart():
    columns = simulate_districts(3)
    failure = MODEL.fit(make_batch(**columns | {"school": columns["district"]})).failure
    assert (failure == Failure.NOT_IDENTIFIED).all()
