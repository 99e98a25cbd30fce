import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

from truedag.estimation.design.groups import Groups
from truedag.estimation.estimates import Failure
from truedag.estimation.mixed.linear import fit_linear_mixed
from truedag.estimation.mixed.random_design import RandomFactor


def simulate_groups(sizes, replicates, intercept_sd=1.0, slope_sd=0.0, seed=1):
    rng = np.random.default_rng(seed)
    groups = Groups.from_column(np.repeat(np.arange(len(sizes)), sizes)[None])
    x, noise = rng.normal(size=(2, replicates, sum(sizes)))
    intercepts, slopes = groups.expand_to_rows(rng.normal(size=(2, replicates, len(sizes))))
    return groups, x, 1 + intercept_sd * intercepts + (0.5 + slope_sd * slopes) * x + noise


def compute_dense_reml(x, y, z, codes, variances, sigma, weights):
    """The restricted log-likelihood and the coefficients, by the textbook's algebra."""
    covariance = (codes[:, None] == codes) * (z @ variances @ z.T) + np.diag(sigma**2 / weights)
    inverse = np.linalg.inv(covariance)
    beta = np.linalg.solve(x.T @ inverse @ x, x.T @ inverse @ y)
    residuals = y - x @ beta
    twice = np.linalg.slogdet(covariance)[1] + np.linalg.slogdet(x.T @ inverse @ x)[1]
    twice += residuals @ inverse @ residuals + (len(y) - len(beta)) * np.log(2 * np.pi)
    return -twice / 2, beta


def test_a_balanced_design_gives_the_analysis_of_variance_and_its_boundary():
    groups, _, y = simulate_groups([4] * 30, 200, intercept_sd=0.2)
    table = y.reshape(-1, 30, 4)
    within, between = table.var(2, ddof=1).mean(1), 4 * table.mean(2).var(1, ddof=1)
    inner = between > within
    fit = fit_linear_mixed([1.0], y, [RandomFactor(groups)])
    assert 20 < inner.sum() < 180
    assert not fit.failure.any()
    assert ((fit.variances[:, 0, 0] == 0) == ~inner).all()
    assert_allclose(fit.variances[:, 0, 0], np.maximum(between - within, 0) / 4, 1e-6)
    assert_allclose(fit.sigma**2, np.where(inner, within, y.var(1, ddof=1)), 1e-6)
    assert_allclose(fit.compute_satterthwaite_df(np.ones(1)), 29)
    # A mean square on d degrees of freedom has the variance 2 E² / d.
    se = np.sqrt(2 * between**2 / 29 + 2 * within**2 / 90) / 4
    assert_allclose(fit.variances_se[inner, 0, 0], se[inner], 1e-6)
    assert_allclose(fit.sigma_se[inner], np.sqrt(within / 180)[inner], 1e-6)


@pytest.mark.parametrize(("intercept_sd", "slope_sd"), [(1, 1), (0, 1), (0, 0), (30, 0.1)])
def test_slopes_with_weights_and_a_mask_reach_the_likelihoods_maximum(intercept_sd, slope_sd):
    groups, x, y = simulate_groups([1, 2, 3, 5, 8, 8, 9, 6, 4, 7], 2, intercept_sd, slope_sd)
    rng = np.random.default_rng(2)
    weights, mask = rng.uniform(0.5, 2, x.shape), rng.random(x.shape) < 0.85
    hidden = np.where(mask, x, np.nan)
    fit = fit_linear_mixed(
        [1.0, hidden], y, [RandomFactor(groups, [1.0, hidden])], mask=mask, weights=weights
    )
    assert not fit.failure.any()
    for i, rows in enumerate(mask):
        design = np.column_stack([np.ones(rows.sum()), x[i, rows]])
        data = design, y[i, rows], design, groups.codes[0, rows]
        loglik, beta = compute_dense_reml(*data, fit.variances[i], fit.sigma[i], weights[i, rows])
        assert_allclose(fit.loglik[i], loglik, 1e-8)
        assert_allclose(fit.coefficients[i], beta, 1e-6)

        def deviance(v, data=data, weights=weights[i, rows]):
            factor = np.array([[v[0], 0], [v[1], v[2]]])
            return -compute_dense_reml(*data, factor @ factor.T, v[3], weights)[0]

        assert loglik > -optimize.minimize(deviance, [1 + intercept_sd, 0, 1, 1]).fun - 1e-6


def test_pooling_groups_of_one_size_changes_nothing():
    groups, x, y = simulate_groups([2, 3, 2, 3, 5] * 12 + [7], 4)
    pooled = fit_linear_mixed([1.0, x], y, [RandomFactor(groups)])
    apart = fit_linear_mixed([1.0, x], y, [RandomFactor(groups)], mask=np.ones(x.shape, bool))
    assert_allclose(pooled.root, apart.root, 1e-7)
    assert_allclose(pooled.loglik, apart.loglik, 1e-12)


def test_row_order_units_and_batching_change_nothing():
    groups, x, y = simulate_groups([6] * 15, 5, slope_sd=0.5)
    fit = fit_linear_mixed([1.0, x], y, [RandomFactor(groups, [1.0, x])])
    order = np.random.default_rng(3).permutation(90)
    far = 1e6 + 1e-2 * x[3:4, order]
    other = fit_linear_mixed(
        [1.0, far],
        1e7 + y[3:4, order],
        [RandomFactor(Groups.from_column(groups.codes[:, order]), [1.0, far])],
    )
    assert_allclose(other.coefficients[0, 1] * 1e-2, fit.coefficients[3, 1], 1e-5)
    assert_allclose(other.variances[0, 1, 1] * 1e-4, fit.variances[3, 1, 1], 1e-5)


def test_each_bad_replicate_fails_alone():
    groups, x, y = simulate_groups([5] * 20, 7)
    z = np.random.default_rng(4).normal(size=x.shape)
    good = fit_linear_mixed([1.0, x, z], y, [RandomFactor(groups)])
    mask = np.ones(x.shape, bool)
    z[1], z[2], y[3, 0] = 2 * x[1], 0.1, np.inf
    mask[4], mask[5] = False, groups.shared.steps == 0
    fit = fit_linear_mixed([1.0, x, z], y, [RandomFactor(groups)], mask=mask)
    assert [Failure(code).name for code in fit.failure] == [
        "NONE", "COLLINEAR", "COLLINEAR", "NOT_FINITE", "TOO_FEW_ROWS", "NOT_IDENTIFIED", "NONE",
    ]  # fmt: skip
    assert_allclose(fit.coefficients[[0, 6]], good.coefficients[[0, 6]], 1e-7)
    assert fit.aliased[1].tolist() == [False, False, True]
    assert_allclose(
        fit.loglik[1:3], fit_linear_mixed([1.0, x[1:3]], y[1:3], [RandomFactor(groups)]).loglik
    )


def test_intervals_cover_with_few_groups():
    groups, x, y = simulate_groups([10] * 8, 3000, slope_sd=0.7)
    fit = fit_linear_mixed([1.0, x], y, [RandomFactor(groups, [1.0, x])])
    assert not fit.failure.any()
    half_width = (
        stats.t.ppf(0.975, fit.compute_satterthwaite_df(np.array([0.0, 1.0])))
        * fit.sigma
        * np.hypot(*fit.root[:, :, 1].T)
    )
    assert np.mean(abs(fit.coefficients[:, 1] - 0.5) < half_width) == pytest.approx(0.95, abs=0.015)
