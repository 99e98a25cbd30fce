"""Draws and quantiles against scipy.stats, and series against their autocovariances."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from statsmodels.tsa.arima_process import arma_acovf

import truedag as td
from truedag.distributions.independent import DISTRIBUTIONS
from truedag.distributions.quantiles import logistic_bernoulli_quantile
from truedag.language.parser import parse_expression
from truedag.spec.algebra import evaluate_moment
from truedag.spec.equations import Namespace

REFERENCES = {
    "normal(sd=2, mean=1)": stats.norm(1, 2),
    "lognormal(1, 0.5)": stats.lognorm(0.5, scale=np.e),
    "uniform(2, 5)": stats.uniform(2, 3),
    "student_t(5, 1, 2)": stats.t(5, 1, 2),
    "bernoulli(0.3)": stats.bernoulli(0.3),
    "binomial(12, 0.3)": stats.binom(12, 0.3),
    "poisson(0.2)": stats.poisson(0.2),
    "poisson(40000)": stats.poisson(40000),
    "negbin(6, 0.5)": stats.nbinom(0.5, 0.5 / 6.5),
    "gamma(6, 2)": stats.gamma(2, scale=3),
    "exponential(4)": stats.expon(scale=4),
    "weibull(1.5, 3)": stats.weibull_min(1.5, scale=3),
    "weibull_ph(0.25, 2)": stats.weibull_min(2, scale=2),
    "gompertz(0.1, 0.5)": stats.gompertz(0.2, scale=2),
    "gompertz(0.5, 0)": stats.expon(scale=2),
    "piecewise_exponential([0.5, 0.5, 0.5], [1, 3])": stats.expon(scale=2),
    "negbin(5, 1e18)": stats.poisson(5),
    "beta(0.2, 10)": stats.beta(2, 8),
    "categorical([1, 2, 7], [0.2, 0.3, 0.5])": stats.rv_discrete(
        values=([1, 2, 7], [0.2, 0.3, 0.5])
    ),
    "ordinal(0.5, [0, 2])": stats.rv_discrete(
        values=([0, 1, 2], np.diff([0, *stats.logistic.cdf([-0.5, 1.5]), 1]))
    ),
}


def test_every_distribution_has_a_reference():
    assert {text.partition("(")[0] for text in REFERENCES} == set(DISTRIBUTIONS)


@pytest.mark.parametrize("text", REFERENCES)
def test_draws_match_scipy_in_samples_and_in_potential_outcomes(text):
    model, reference = td.Model({"x": "normal()", "y": text}, seed=1), REFERENCES[text]
    points = reference.ppf([0.05, 0.25, 0.5, 0.75, 0.95])
    coupled = model.potential_outcomes(40_000, exposure="x", outcome="y")
    for drawn in (model.sample(40_000)["y"], coupled["y_1"]):
        assert [(drawn <= point).mean() for point in points] == pytest.approx(
            reference.cdf(points), abs=0.01
        )


@pytest.mark.parametrize("text", REFERENCES)
def test_declared_moments(text):
    draw, reference = (
        Namespace({}).resolve_expression(parse_expression(text), "y"),
        REFERENCES[text],
    )
    assert evaluate_moment(draw, draw.source.mean) in (None, pytest.approx(reference.mean()))
    assert evaluate_moment(draw, draw.source.variance) in (None, pytest.approx(reference.var()))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("ar1(0.8, 2)", arma_acovf([1, -0.8], [1], 4, sigma2=4)),
        ("arma([0.5, 0.3], [0.7])", arma_acovf([1, -0.5, -0.3], [1, 0.7], 4)),
        ("arma([], [0.7, -0.4], 2)", arma_acovf([1], [1, 0.7, -0.4], 4, sigma2=4)),
        ("random_walk(2)", [4, 4, 4, 4]),
    ],
)
def test_a_process_has_its_covariances_from_the_first_row_and_no_leak(text, expected):
    model = td.Model({"y": text}, groups={"unit": {"size": 4, "series": True}}, seed=1)
    series = model.sample(200_000)["y"].to_numpy().reshape(-1, 4)
    assert series[:, 0] @ series / len(series) == pytest.approx(expected, abs=0.03 * expected[0])
    assert abs(np.corrcoef(series[1:, 0], series[:-1, -1])[0, 1]) < 0.02


@pytest.mark.parametrize("offset", [-1e-15, 0, 1e-15, 1e-7, -1e-4, 1e-3])
def test_the_float32_bernoulli_draw_equals_the_float64_one_even_at_ties(offset):
    log_odds = np.r_[-np.inf, -800, np.linspace(-40, 40, 9999), 800, np.inf][None]
    with np.errstate(all="ignore"):
        p = 1 / (1 + np.exp(-log_odds))
        u = np.minimum(p * (1 + offset), 1 - 2**-53)
        assert np.array_equal(logistic_bernoulli_quantile(u, log_odds), u < p)


def test_a_nan_log_odds_is_an_error():
    with pytest.raises(td.TruedagError, match="bernoulli's p"):
        td.Model({"y": "bernoulli(logistic(log(normal())))"}).sample()


@given(st.floats(0.001, 300), st.floats(0.05, 50))
def test_count_quantiles_are_scipys(mean, size):
    u = np.random.default_rng(0).random((1, 200))
    means, trials, p = mean * np.linspace(0.5, 1, 200), np.ceil(mean), size / 51
    assert np.all(DISTRIBUTIONS["poisson"].quantile(u, means) == stats.poisson.ppf(u, means))
    expected = stats.nbinom.ppf(u, size, size / (size + means))
    assert np.all(DISTRIBUTIONS["negbin"].quantile(u, means, size) == expected)
    assert np.all(DISTRIBUTIONS["binomial"].quantile(u, trials, p) == stats.binom.ppf(u, trials, p))
