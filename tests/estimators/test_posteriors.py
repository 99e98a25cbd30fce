from itertools import product

import numpy as np
import pytest
from estimators.estimator_tools import (
    analyze_candidate,
    build_estimator,
    get_fault_kinds,
    make_candidate,
)
from helpers.reference_fits import load_case
from helpers.regression import make_batch, make_estimand
from scipy.signal import lfilter
from scipy.stats import chisquare, t

from truedag.estimators.base import EFFECT
from truedag.estimators.bayesian import bma, shrinkage
from truedag.estimators.bayesian.mcmc_diagnostics import compute_ess, compute_rhat
from truedag.estimators.bayesian.shrinkage import BayesLassoEstimator, HorseshoeEstimator

SCALES = {
    "bayes_lasso": lambda rng, size: np.sqrt(rng.exponential(2, size)),
    "horseshoe": lambda rng, size: np.abs(rng.standard_cauchy(size)),
}


def sample_from_prior(prior, count, rows, p):
    """Standardised covariates, coefficients and outcomes.

    Sigma's prior is improper. It is scale-invariant, though, so ranks are uniform at any one sigma.
    """
    rng = np.random.default_rng(7)
    z = rng.normal(size=(count, p, rows)) + 0.7 * rng.normal(size=(count, 1, rows))
    z = (z - z.mean(2, keepdims=True)) / z.std(2, keepdims=True)
    tau = np.abs(rng.standard_cauchy((count, 1)))
    b = 2 * tau * SCALES[prior](rng, (count, p)) * rng.normal(size=(count, p))
    return z, b, np.einsum("rp,rpn->rn", b, z) + rng.normal(0, 2, (count, rows))


def compute_calibration(prior, sampler):
    """The smallest p-value for the ranks' being uniform (Talts and others 2018)."""
    count, rows = 3000, 6
    z, b, y = sample_from_prior(prior, count, rows, 3)
    data = np.concatenate([z, y[:, None]], 1)
    streams = np.random.default_rng(8).spawn(count)
    drawn, sigma = shrinkage.run_gibbs_sampler(
        data @ data.mT,
        np.full(count, rows),
        sampler.draw_local_variance,
        streams,
        chains=1,
        draws=190,
    )
    drawn, sigma = drawn[:, :, 0, ::10], sigma[:, 0, ::10]
    ranks = [
        *(drawn < b[..., None]).sum(2).T,
        (sigma < 2).sum(1),
        (np.abs(drawn).min(1) < np.abs(b).min(1)[:, None]).sum(1),
        (np.abs(drawn).max(1) < np.abs(b).max(1)[:, None]).sum(1),
    ]
    return min(chisquare(np.bincount(own // 2, minlength=10)).pvalue for own in ranks)


@pytest.mark.parametrize("sampler", [BayesLassoEstimator, HorseshoeEstimator])
def test_simulation_based_calibration(sampler):
    assert compute_calibration(sampler.name, sampler) > 0.001


def test_calibration_detects_the_wrong_prior():
    assert compute_calibration("horseshoe", BayesLassoEstimator) < 1e-4


@pytest.mark.parametrize("name", SCALES)
def test_intervals_cover_draws_from_the_prior(name):
    """Through the whole method: scaling, the exposure's flat prior and the intercept."""
    z, b, y = sample_from_prior(name, 2000, 12, 2)
    x = z[:, 0] + np.random.default_rng(9).normal(size=y.shape)
    data = make_batch(x=x, a=10 * z[:, 0] + 3, c=z[:, 1], y=y + 5 + x)
    actual = build_estimator(name, "y ~ x + a + c", draws=300, chains=2).estimate(
        data, make_estimand(), ["*"]
    )
    truths = {"x": 1, "a": b[:, 0] / 10, "c": b[:, 1], "Intercept": 5 - 0.3 * b[:, 0], "sigma": 2}
    for term, truth in truths.items():
        estimate = actual.terms[term]
        covered = (estimate.low < truth) & (truth < estimate.high)
        assert covered.mean() == pytest.approx(0.95, abs=0.02), term


@pytest.mark.parametrize("name", ["bma", *SCALES])
def test_with_nothing_to_shrink_the_posterior_is_students(name):
    x, y = np.random.default_rng(1).normal(size=(2, 12))
    effect = (
        build_estimator(name, "y ~ x", draws=20_000)
        .estimate(make_batch(x=x, y=y), make_estimand())
        .effect
    )
    (slope, _), covariance = np.polyfit(x, y, 1, cov=True)
    se = np.sqrt(covariance[0, 0])
    ends = t.interval(0.95, 10, slope, se)
    assert [effect.low[0], effect.high[0]] == pytest.approx(ends, abs=0.06 * se)


@pytest.mark.parametrize("listed", [True, False])
def test_bma_against_every_model_fitted_in_turn(listed, monkeypatch):
    if not listed:
        monkeypatch.setattr(bma, "_MAX_ENUMERATED_CELLS", 0)
    n, rng = 40, np.random.default_rng(2)
    x, a, b, noise = rng.normal(size=(4, n)) + [[1], [1], [1], [0]] * rng.normal(size=n)
    g = rng.integers(3, size=n)
    y = x + 0.35 * a + 0.25 * a * b + 0.6 * (g == 1) + noise
    terms = {"a": [a], "b": [b], "a:b": [a * b], "g": [g == 1, g == 2]}

    def fit(columns):
        design = np.column_stack([np.ones(n), x, *columns])
        coefficients, (rss,), *_ = np.linalg.lstsq(design, y)
        return coefficients[1], rss, np.linalg.inv(design.T @ design)[1, 1]

    share, base, models = n / (n + 1), np.array(fit([])), []
    for kept in product([0, 1], repeat=4):
        if kept[2] <= min(kept[:2]):
            columns = [
                c for own, keep in zip(terms.values(), kept, strict=True) for c in own * keep
            ]
            mean, rss, spread = (1 - share) * base + share * np.array(fit(columns))
            evidence = (1 + n) ** (-len(columns) / 2) * rss ** (-(n - 2) / 2)
            models.append((evidence, mean, mean**2 + spread * rss / (n - 4), *kept))
    evidence, *moments = np.array(models).T
    mean, square, *included = moments @ evidence / evidence.sum()

    averaged = build_estimator("bma", "y ~ x + a * b + C(g)", draws=1000, chains=32)
    actual = averaged.estimate(make_batch(x=x, a=a, b=b, g=g, y=y), make_estimand())
    sd = np.sqrt(square - mean**2)
    assert actual.effect.value[0] == pytest.approx(mean, abs=0.03 * sd)
    assert actual.effect.se[0] == pytest.approx(sd, rel=0.02)
    shares = [actual.statistics[f"kept:{name}"][0] for name in "abg"]
    assert shares == pytest.approx(np.delete(included, 2), abs=1e-9 if listed else 0.02)
    assert min(included) > 0.02


@pytest.mark.parametrize("rho", [0, 0.5, 0.9])
def test_effective_draws_of_an_autoregression(rho):
    chains = lfilter([1], [1, -rho], np.random.default_rng(3).normal(size=(20, 4, 4100)))[..., 100:]
    assert compute_ess(chains).mean() == pytest.approx(16_000 * (1 - rho) / (1 + rho), rel=0.05)
    assert compute_rhat(chains).max() < 1.02


def test_rhat_detects_shifted_or_trending_chains():
    draws = np.random.default_rng(4).normal(size=(2, 20_000))
    # Four halves with means of ±1 have a variance between them of 4/3.
    apart, drifting = draws + np.array([[-1], [1]]), draws + np.repeat([-1, 1], 10_000)
    assert [compute_rhat(apart), compute_rhat(drifting)] == pytest.approx(
        [np.sqrt(7 / 3)] * 2, rel=0.01
    )
    assert compute_ess(apart) < 10


@pytest.mark.parametrize(("draws", "faults"), [(20, {"unmixed"}), (500, set())])
def test_short_chains_are_flagged(draws, faults):
    candidate = make_candidate("horseshoe", "y ~ x + z", draws=draws, chains=2)
    result = analyze_candidate("x = e; z = e; y = x + z + e", candidate, n=100, replicates=30)
    assert get_fault_kinds(result) == faults


@pytest.mark.parametrize("name", ["bma", *SCALES])
def test_estimates_summarize_the_returned_draws(name):
    x, z, y = np.random.default_rng(5).normal(size=(3, 2, 30))
    data, estimator = (
        make_batch(x=x, z=z, y=y),
        build_estimator(name, "y ~ x + z", draws=50, chains=3),
    )
    draws, actual = (
        estimator.fit(data, make_estimand()).draws,
        estimator.estimate(data, make_estimand(), ["z"]),
    )
    assert draws["z"].shape == (2, 3, 50)
    assert draws["z"][0].mean() == pytest.approx(actual.terms["z"].value[0])
    assert draws[EFFECT][0].mean() == pytest.approx(actual.effect.value[0])


@pytest.mark.parametrize("name", SCALES)
def test_the_default_chains_mix_on_real_data(name, request):
    case = load_case("voc_lasso_0.02", request)
    estimator = build_estimator(name, case["formula"])
    actual = estimator.estimate(case.batch, None, ["*"])
    assert not estimator.diagnose_estimates(actual)
    # The strongest predictors keep the signs that the lasso gives them.
    assert all(actual.terms[term].value[0] > 0 for term in ("lbuild", "Pop_1000m", "lNOx"))
