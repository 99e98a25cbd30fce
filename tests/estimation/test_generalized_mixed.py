"""Generalized and crossed mixed models: against lme4, and against their definitions."""

from dataclasses import replace

import numpy as np
import pytest
from helpers.r_records import RECORDS, assert_terms_match, load_batch, parametrize_records
from helpers.regression import make_batch, make_estimand, make_regression
from numpy.testing import assert_allclose
from scipy import integrate, optimize, special, stats

from truedag.errors import TruedagError
from truedag.estimation.design.groups import Groups
from truedag.estimation.estimates import Failure, compute_interval
from truedag.estimation.inference.standardization import standardize_effect
from truedag.estimation.mixed.laplace import MarginalLikelihood
from truedag.estimation.mixed.log_densities import BinomialLogit, NegativeBinomialLog, PoissonLog
from truedag.estimation.mixed.random_design import CrossedDesign, GroupedDesign

CONDITIONAL = make_estimand("0", "1", scale="log_odds", conditional=True)


def simulate_trial(replicate_count, cluster_count, size, sd=0.8):
    rng, cluster = np.random.default_rng(1), np.arange(cluster_count * size) // size
    effects = rng.normal(0, sd, (replicate_count, cluster_count))[:, cluster]
    y = rng.logistic(size=effects.shape) < -1 + 0.6 * (cluster % 2) + effects
    return {"x": cluster % 2, "y": y, "g": cluster}


@parametrize_records("glmer", "lmer")
def test_fits_match_lme4(record):
    options = record["options"]
    regression = make_regression(
        record["formula"], options.get("family", "gaussian"), quadrature=options.get("nAGQ", 1)
    )
    fit = regression.fit(load_batch(record))
    assert_terms_match(fit, fit.coef, record["coef"], 1e-4)
    assert_terms_match(fit, fit.se, record["se"], 1e-4)
    assert fit.loglik[0] == pytest.approx(record["loglik"], rel=1e-7)
    for component in record["variance_components"]:
        for name, variance in component["variance"].items():
            sd = fit.parameters[f"sd({name.strip('()')} | {component['group']})"].value[0]
            assert sd**2 == pytest.approx(variance, rel=1e-4, abs=0)
        if "correlation" in component:
            assert fit.parameters["cor(Intercept, z | clinic)"].value[0] == pytest.approx(
                component["correlation"], abs=1e-4
            )


def test_crossed_slopes_and_crossed_logistic_intercepts_match_lme4():
    """The expected values are those of lmer and of glmer with tolPwrss = 1e-13."""
    batch = load_batch(RECORDS["lmer_crossed"])
    fit = make_regression("y ~ x + (1 + x | subject) + (1 + x | item)").fit(batch)
    assert_allclose([*fit.coef[0], fit.loglik[0]], [1.0336048, 0.5595310, -519.2275095], 1e-5)
    assert_allclose(
        np.diag(fit.components.variances[0]), [0.99837, 0.042816, 0.29699, 0.029638], 1e-3
    )
    fit = make_regression("I(y > 1) ~ x + (1 | subject) + (1 | item)", "binomial").fit(batch)
    assert_allclose([*fit.coef[0], fit.loglik[0]], [0.1679425, 1.1083614, -165.6577646], 1e-4)
    assert_allclose(fit.se[0], [0.5321175, 0.2088490], 1e-4)


@pytest.mark.parametrize("density", [BinomialLogit(), PoissonLog(), NegativeBinomialLog()])
@pytest.mark.parametrize("structure", ["intercept", "slope", "crossed", "quadrature"])
def test_derivatives_equal_finite_differences(density, structure):
    rng, rows = np.random.default_rng(1), np.arange(30)[None]
    groups, matrix = Groups.from_column(rows % 7), rng.normal(size=(1, 2, 30))
    design = {
        "slope": GroupedDesign(groups, rng.normal(size=(1, 2, 30))),
        "crossed": CrossedDesign([groups, Groups.from_column(rows // 8)]),
    }.get(structure, GroupedDesign(groups))
    y, weights = rng.integers(0, 2, (1, 1, 30)) * 1.0, rng.uniform(0.5, 2, (1, 1, 30))
    node_count = 3 if structure == "quadrature" else 1
    likelihood = MarginalLikelihood(
        matrix, y, None, weights, design, density, 1e-12, node_count, np.full((1, 1, 1), 2.0)
    )
    point = rng.uniform(0.3, 1, (1, 2 + len(design.basis)))
    actual = likelihood.evaluate_at(point)
    for index, shift in enumerate(1e-5 * np.eye(point.shape[1])):
        above, below = likelihood.evaluate_at(point + shift), likelihood.evaluate_at(point - shift)
        assert_allclose(actual.score[:, index], (above.loglik - below.loglik) / 2e-5, atol=1e-6)
        if node_count == 1:
            assert_allclose(
                actual.information[:, index], (below.score - above.score) / 2e-5, atol=1e-6
            )


def test_a_negative_binomial_fit_maximizes_the_integrated_likelihood():
    rng, cluster = np.random.default_rng(1), np.arange(120) // 10
    x = rng.normal(size=120)
    y = rng.negative_binomial(3, 3 / (3 + np.exp(1 + 0.4 * x + rng.normal(0, 0.6, 12)[cluster])))
    fit = make_regression("y ~ x + (1 | g)", "negbin", quadrature=15).fit(
        make_batch(x=x, y=y, g=cluster)
    )
    grid = np.linspace(-6, 6, 121)[:, None]

    def compute_loglik(point):
        intercept, slope, sd, theta = point
        rows = stats.nbinom.logpmf(
            y, theta, theta / (theta + np.exp(intercept + slope * x + sd * grid))
        )
        return special.logsumexp(
            rows.reshape(-1, 12, 10).sum(2), 0, 0.1 * stats.norm.pdf(grid)
        ).sum()

    point = [
        *fit.coef[0],
        *(fit.parameters[name].value[0] for name in ("sd(Intercept | g)", "theta")),
    ]
    assert fit.loglik[0] == pytest.approx(compute_loglik(point), abs=1e-5)
    assert_allclose(optimize.approx_fprime(point, compute_loglik, 1e-7), 0, atol=5e-3)


@pytest.mark.parametrize("sd", [0, 0.8, 3])
def test_the_logistic_mean_is_integrated(sd):
    actual = BinomialLogit().integrate_mean(np.array([[-1.3]]), np.array([[sd * sd]]))[0]
    expected = integrate.quad(lambda u: special.expit(-1.3 + sd * u) * stats.norm.pdf(u), -9, 9)[0]
    assert actual.item() == pytest.approx(expected, abs=2e-6)


def test_a_random_slope_of_the_exposure_changes_the_marginal_rate_ratio():
    record = RECORDS["glmer_random_slope"]
    fit = make_regression(record["formula"], "poisson").fit(load_batch(record))
    estimand = make_estimand("0", "1", scale="log_ratio")
    estimand = replace(estimand, outcome="episodes", contrasts={"z": estimand.contrasts["x"]})
    (_, covariance), (_, variance) = fit.components.variances[0]
    marginal, _ = standardize_effect(fit, estimand)
    conditional, _ = standardize_effect(fit, replace(estimand, conditional=True))
    assert conditional.value[0] == pytest.approx(record["coef"]["z"], rel=1e-4)
    assert marginal.value[0] == pytest.approx(
        record["coef"]["z"] + covariance + variance / 2, rel=1e-4
    )


def test_aggregated_rows_give_the_fit_of_the_individual_rows():
    columns = simulate_trial(2, 12, 20)
    hits = columns["y"].reshape(2, 12, 20).sum(2)
    batch = make_batch(y=hits, misses=20 - hits, x=np.arange(12) % 2, g=np.arange(12))
    actual = make_regression("cbind(y, misses) ~ x + (1 | g)").fit(batch)
    expected = make_regression("y ~ x + (1 | g)", "binomial").fit(make_batch(**columns))
    assert_allclose([actual.coef, actual.se], [expected.coef, expected.se], 1e-5)
    assert_allclose(actual.loglik - expected.loglik, np.log(special.comb(20, hits)).sum(1))


def test_simulated_fits_are_within_a_thousandth_of_a_standard_error():
    batch, regression = (
        make_batch(**simulate_trial(200, 20, 15, 0.4)),
        make_regression("y ~ x + (1 | g)", "binomial"),
    )
    expected = regression.estimate(batch, make_estimand("0", "1"))
    actual = regression.estimate(replace(batch, is_simulated=True), make_estimand("0", "1"))
    assert not (actual.failure | expected.failure).any()
    assert np.abs((actual.effect.value - expected.effect.value) / expected.effect.se).max() < 1e-3


@pytest.mark.parametrize(("cluster_count", "sd"), [(8, 0.8), (12, 0.4)])
def test_intervals_cover_with_few_clusters(cluster_count, sd):
    batch = replace(make_batch(**simulate_trial(1500, cluster_count, 25, sd)), is_simulated=True)
    estimates = make_regression("y ~ x + (1 | g)", "binomial").estimate(batch, CONDITIONAL)
    low, high = compute_interval(estimates.effect)
    critical = stats.t.ppf(0.975, cluster_count - 2) * np.sqrt(cluster_count / (cluster_count - 2))
    assert_allclose(high - low, 2 * critical * estimates.effect.se, 1e-3)
    assert np.mean((low < 0.6) & (high > 0.6)) == pytest.approx(0.95, abs=0.025)


def test_each_bad_replicate_fails_alone():
    columns = simulate_trial(5, 10, 10)
    columns["x"], mask = np.tile(columns["x"], (5, 1)), np.ones((5, 100), bool)
    columns["y"][1] &= columns["x"][1] == 0
    columns["x"][2], mask[3, 10:] = 1, False
    regression = make_regression("y ~ x + (1 | g)", "binomial")
    failure = regression.estimate(make_batch(mask, **columns), CONDITIONAL).failure
    assert [Failure(code).name for code in failure] == [
        "NONE",
        "SEPARATION",
        "COLLINEAR",
        "TOO_FEW_ROWS",
        "NONE",
    ]


def test_balanced_crossed_intercepts_give_the_analysis_of_variance():
    rng, rows = np.random.default_rng(1), np.arange(96)
    table = rng.normal(size=(5, 12, 8)) + rng.normal(0, 2, (5, 12, 1)) + rng.normal(0, 2, (5, 1, 8))
    batch = make_batch(y=table.reshape(5, -1), subject=rows // 8, item=rows % 8)
    fit = make_regression("y ~ 1 + (1 | subject) + (1 | item)").fit(batch)
    by_subject, by_item = 8 * table.mean(2).var(1, ddof=1), 12 * table.mean(1).var(1, ddof=1)
    residual = (95 * table.var((1, 2), ddof=1) - 11 * by_subject - 7 * by_item) / 77
    total = by_subject + by_item - residual
    assert_allclose(
        fit.parameters["sd(Intercept | item)"].value ** 2, (by_item - residual) / 12, 1e-6
    )
    assert_allclose(fit.se[:, 0] ** 2, total / 96, 1e-6)
    df = total**2 / (by_subject**2 / 11 + by_item**2 / 7 + residual**2 / 77)
    assert_allclose(fit.compute_df(np.ones(1)), df, 1e-6)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ x + (1 | g)", {"family": "gamma"}, "not gamma"),
        ("y ~ x + (1 | g)", {"family": "binomial", "link": "probit"}, "logit link"),
        ("y ~ x + (1 + x | g) + (1 | h)", {"family": "poisson"}, "only the intercept"),
        ("y ~ x + (1 + x | g)", {"family": "poisson", "quadrature": 9}, "one random coefficient"),
        ("y ~ x + (1 + x | g) + (1 | g)", {}, "share a coefficient"),
    ],
)
def test_unsupported_models_are_refused(formula, options, message):
    batch = make_batch(**simulate_trial(1, 4, 5), h=np.arange(20) % 3)
    with pytest.raises(TruedagError, match=message):
        make_regression(formula, **options).fit(batch)


def test_three_crossed_factors_with_weights_and_a_mask_equal_the_dense_algebra():
    rng = np.random.default_rng(3)
    codes = {
        name: rng.integers(0, count, (2, 90)) for name, count in (("a", 12), ("b", 7), ("c", 5))
    }
    x, y, weights = rng.normal(size=(2, 90)), rng.normal(size=(2, 90)), rng.uniform(0.5, 2, (2, 90))
    y += sum(rng.normal(size=12)[each] + rng.normal(size=12)[each] * x for each in codes.values())
    mask = rng.random((2, 90)) < 0.9
    regression = make_regression("y ~ x + (1 + x | a) + (1 + x | b) + (1 | c)", weights="w")
    fit = regression.fit(make_batch(mask, x=x, y=y, w=weights, **codes))
    assert not fit.failure.any()
    for index, rows in enumerate(mask):
        fixed = np.column_stack([np.ones(rows.sum()), x[index, rows]])
        same = [each[index, rows][:, None] == each[index, rows] for each in codes.values()]

        def compute_reml(variances, index=index, rows=rows, fixed=fixed, same=same):
            covariance = (
                np.diag(fit.dispersion[index] / weights[index, rows]) + same[2] * variances[4, 4]
            )
            covariance += sum(
                same[j // 2] * (fixed @ variances[j : j + 2, j : j + 2] @ fixed.T) for j in (0, 2)
            )
            precision = fixed.T @ np.linalg.solve(covariance, fixed)
            mean = fixed @ np.linalg.solve(
                precision, fixed.T @ np.linalg.solve(covariance, y[index, rows])
            )
            loglik = stats.multivariate_normal.logpdf(y[index, rows], mean, covariance)
            return loglik - np.linalg.slogdet(precision / (2 * np.pi))[1] / 2

        variances = fit.components.variances[index]
        assert fit.loglik[index] == pytest.approx(compute_reml(variances), rel=1e-9)
        for transform in np.eye(5) + 0.01 * rng.normal(size=(10, 5, 5)) * (variances != 0):
            assert compute_reml(transform @ variances @ transform.T) < fit.loglik[index] + 1e-9
