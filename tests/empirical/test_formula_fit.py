"""One fit in depth. Expected values are statsmodels' own, or from algebra."""

import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import stats

import truedag as td

MODEL = td.Model(
    groups={"site": {"size": 10}},
    nodes={
        "u": {"equation": "normal(0, 2)", "per": "site", "latent": True},
        "g": 'categorical(["a", "b", "c"], [0.3, 0.3, 0.4])',
        "z": "normal(5, 1)",
        "x": "normal(0.5 * z, 1)",
        "y": 'normal(1 + x + 0.3 * z + (g == "b") * x, 2)',
        "grouped": "normal(x + u, 1)",
        "event": "bernoulli(logistic(x - 2.5))",
        "count": "poisson(exp(0.4 * x))",
        "wide": "negbin(exp(0.4 * x), 1)",
        "cost": "gamma(exp(0.3 * x), 3)",
        "share": "beta(logistic(0.3 * x - 1), 8)",
        "hits": "binomial(12, logistic(x - 2.5))",
    },
)
DATA, NEW = MODEL.sample(400, seed=1), MODEL.sample(4000, seed=2)


def test_predictions_have_both_bands():
    reference = smf.ols("y ~ x * g + z", DATA).fit().get_prediction(NEW[:9]).summary_frame(0.1)
    our_fit = td.fit("y ~ x * g + z", DATA).predict(NEW[:9][["x", "g", "z"]], level=0.9)
    assert our_fit.to_numpy() == pytest.approx(reference.to_numpy())


def test_a_glm_predicts_on_the_scale_of_the_response():
    reference = (
        smf.glm("event ~ x", DATA, family=sm.families.Binomial()).fit().get_prediction(NEW[:9])
    )
    our_fit = td.fit("event ~ x", DATA).predict(NEW[:9])[["mean", "se", "low", "high"]]
    assert our_fit.to_numpy() == pytest.approx(reference.summary_frame().to_numpy(), rel=1e-5)


@pytest.mark.parametrize(
    ("formula", "keys"),
    [
        ("cost ~ x", {"family": "gamma"}),
        ("share ~ x", {"family": "beta"}),
        ("wide ~ x", {"family": "negbin"}),
        ("wide ~ x", {"family": "poisson", "se": "hc3"}),
        ("count ~ s(x)", {"family": "poisson"}),
        ("grouped ~ x + (1 | site)", {}),
        ("grouped ~ x + (1 | site/g)", {}),
        ("y ~ x * g + z", {"method": "horseshoe", "seed": 1}),
    ],
)
def test_new_observations_fall_in_their_band(formula, keys):
    band, y = td.fit(formula, DATA, **keys).predict(NEW, level=0.8), NEW[formula.split()[0]]
    # A count's band holds its ends, so 80% lies between the open and the closed band.
    assert y.between(band.new_low, band.new_high).mean() > 0.74
    assert y.between(band.new_low, band.new_high, inclusive="neither").mean() < 0.86


def test_predictions_keep_labels_gaps_and_levels():
    fit = td.fit("y ~ x + g", DATA)
    actual = fit.predict(pd.DataFrame({"x": [1, None], "g": ["c", "a"]}, index=["p", "q"]))["mean"]
    assert actual["p"] == pytest.approx(fit.coef[["Intercept", "x", "g[T.c]"]].sum())
    assert np.isnan(actual["q"])
    with pytest.raises(td.TruedagError, match="level"):
        fit.predict({"x": [1], "g": ["d"]})


def test_crps():
    # For a normal of the right sd it averages sd / √π; for 0 or 1 it is Brier's score.
    assert td.fit("y ~ x * g + z", DATA).crps(NEW) == pytest.approx(2 / np.sqrt(np.pi), rel=0.04)
    fit = td.fit("event ~ x", DATA)
    assert fit.crps() == pytest.approx((fit.residuals() ** 2).mean(), abs=0.002)
    fit = td.fit("cbind(hits, 12 - hits) ~ x", DATA)
    cdf = stats.binom.cdf(np.arange(12)[:, None], 12, fit.predict()["mean"])
    exact = ((cdf - (np.arange(12)[:, None] >= DATA.hits.to_numpy())) ** 2).mean()
    assert fit.crps() == pytest.approx(exact, rel=0.01)


def test_draws_follow_the_covariance():
    fit, reference = td.fit("y ~ x + z", DATA), smf.ols("y ~ x + z", DATA).fit()
    draws = fit.draws(50_000, seed=1)
    assert fit.covariance.to_numpy() == pytest.approx(reference.cov_params().to_numpy())
    assert draws.cov().to_numpy() == pytest.approx(reference.cov_params().to_numpy(), rel=0.2)
    assert [*draws.mean()] == pytest.approx([*reference.params], abs=0.01)
    assert draws.equals(fit.draws(50_000, seed=1))


def test_type_two_deletions():
    reference = sm.stats.anova_lm(smf.ols("y ~ x * g + z", DATA).fit(), typ=2).drop("Residual")
    fit = td.fit("y ~ x * g + z", DATA)
    assert [*fit.drop1().index] == ["z", "x:g"]
    assert fit.drop1(margins=True)["f"].to_dict() == pytest.approx(reference["F"].to_dict())


def test_nested_fits():
    small, large = td.fit("y ~ I(x + z)", DATA), td.fit("y ~ x + z + g", DATA)
    f, p, df = (
        smf.ols("y ~ x + z + g", DATA).fit().compare_f_test(smf.ols("y ~ I(x + z)", DATA).fit())
    )
    assert [*small.compare(large)[["f", "p", "df"]]] == pytest.approx([f, p, df])
    assert large.compare(small).equals(small.compare(large))
    ratio = 2 * (
        smf.logit("event ~ x + g", DATA).fit(disp=0).llf
        - smf.logit("event ~ x", DATA).fit(disp=0).llf
    )
    wider = td.fit("event ~ x + g", DATA)
    assert wider.compare(td.fit("event ~ x", DATA))["chi2"] == pytest.approx(ratio)
    assert wider.drop1().loc["g", "p"] == pytest.approx(stats.chi2.sf(ratio, 2))


@pytest.mark.parametrize(
    ("formula", "keys", "message"),
    [
        ("y ~ g", {}, "not nested"),
        ("grouped ~ x + z", {}, "response"),
        ("y ~ x + z", {"where": "z > 4"}, "rows"),
        ("count ~ x + z", {"family": "poisson"}, "family"),
    ],
)
def test_fits_that_are_not_nested_are_refused(formula, keys, message):
    with pytest.raises(td.TruedagError, match=message):
        td.fit("y ~ x", DATA).compare(td.fit(formula, DATA, **keys))


def test_tests_of_terms_use_robust_errors():
    reference = (
        smf.ols("y ~ x + g", DATA).fit(cov_type="HC3").f_test("g[T.b] = 0, g[T.c] = 0").fvalue
    )
    fit = td.fit("y ~ x + g", DATA, se="hc3")
    assert fit.drop1().loc["g", "f"] == pytest.approx(reference)
    assert fit.compare(td.fit("y ~ x", DATA))["f"] == pytest.approx(reference)
    clustered = td.fit("grouped ~ x", DATA, se="cluster(site)")
    assert [*clustered.to_statsmodels().bse] == pytest.approx([*clustered.se])


def test_a_term_that_another_repeats_costs_nothing_to_drop():
    table = td.fit("y ~ x + z + I(x + z) + g", DATA).drop1()
    assert [*table["df"]] == [0, 0, 0, 2]


@pytest.mark.parametrize(
    ("formula", "keys", "test", "cause"),
    [
        ("y ~ s(x)", {}, "drop1", "smooths"),
        ("grouped ~ x + (1 | site)", {}, "vif", "mixed"),
        ("share ~ x", {"family": "beta"}, "to_statsmodels", "beta"),
        ("event ~ x", {}, "breusch_pagan", "binomial"),
        ("y ~ x + z", {"method": "lasso"}, "draws", "lasso"),
        ("y ~ x", {"method": "iv", "instruments": ["z"]}, "predict", "iv"),
    ],
)
def test_what_does_not_apply_is_refused_by_name(formula, keys, test, cause):
    fit = td.fit(formula, DATA, **keys)
    with pytest.raises(td.TruedagError, match=f"{test}.*{cause}"):
        getattr(fit, test)()
    assert fit.diagnostics()["breusch_pagan"] is None
    assert json.loads(json.dumps(fit.to_dict(), allow_nan=False))["rows"] == 400


def test_the_ellipse_is_where_the_f_test_turns():
    fit, reference = td.fit("y ~ x + z", DATA), smf.ols("y ~ x + z", DATA).fit()
    for point in fit.ellipse("x", "z", 0.9).to_numpy()[::40]:
        assert reference.f_test((np.eye(3)[1:], point)).pvalue == pytest.approx(0.1)
    joint = fit.intervals(0.9, bonferroni=True, terms=["x", "z"])
    assert joint.to_numpy() == pytest.approx(reference.conf_int(0.05).to_numpy()[1:])


def test_partial_residuals_have_the_slope_of_their_term():
    fit = td.fit("y ~ x + z", DATA)
    assert np.polyfit(DATA.z, fit.partial_residuals()["z"], 1)[0] == pytest.approx(fit.coef["z"])


def test_a_posterior_with_flat_priors_is_near_least_squares():
    fit = td.fit("y ~ x", DATA, method="bayes_lasso", seed=3)
    assert fit.coef["x"] == pytest.approx(smf.ols("y ~ x", DATA).fit().params["x"], abs=0.03)
    assert fit.posterior.shape == (2000, 3)
    assert fit.posterior["x"].mean() == pytest.approx(fit.coef["x"])
    assert (fit.table["ess"] > 300).all()


def test_a_count_family_is_never_guessed():
    data = DATA.assign(age=(10 * DATA.z).round(), rating=DATA.hits // 3 + 1)
    families = {
        name: td.fit(f"{name} ~ x", data).family for name in ("event", "count", "age", "rating")
    }
    assert [*families.values()] == ["binomial", "gaussian", "gaussian", "gaussian"]
    shifted = td.fit("count ~ x", DATA.assign(count=DATA["count"] + 10))
    assert td.fit("count ~ x", DATA).coef["x"] == pytest.approx(shifted.coef["x"])
    assert td.fit("event ~ x", DATA, link="probit").family == "binomial"


def test_overdispersed_counts_get_robust_errors_unless_the_user_chose_poisson():
    robust = smf.glm("wide ~ x", NEW, family=sm.families.Poisson()).fit(cov_type="HC0")
    model = td.Model({"x": "normal()", "wide": "poisson(exp(x))"}, candidates={"c": "wide ~ x"})
    assert model.fit(NEW)["c"].terms[1].se == pytest.approx(robust.bse["x"], rel=0.02)
    assert [flag.kind for flag in td.fit("wide ~ x", NEW, family="poisson").flags] == [
        "undercoverage"
    ]


def test_lags_follow_time_within_each_series():
    panel = DATA.assign(time=np.tile(np.arange(10), 40), before=DATA.groupby("site").x.shift())
    dropped = panel.index[panel.time == 4]
    expected = smf.ols("y ~ before", panel.drop(dropped).drop(dropped + 1)).fit()
    shuffled = panel.drop(dropped).sample(frac=1, random_state=0)
    fit = td.fit("y ~ lag(x)", shuffled, series="site")
    assert [*fit.coef] == pytest.approx([*expected.params])
    assert fit.residuals().to_dict() == pytest.approx(expected.resid.to_dict())
    with pytest.raises(td.TruedagError, match="duplicated"):
        td.fit("y ~ lag(x)", shuffled)


def test_monthly_dates_are_even_steps():
    series = DATA.assign(time=pd.date_range("1990-01-01", periods=400, freq="MS"))[::-1]
    assert [*td.fit("y ~ lag(x)", series).coef] == pytest.approx([*td.fit("y ~ lag(x)", DATA).coef])
    with pytest.raises(td.TruedagError, match="evenly"):
        td.fit("y ~ lag(x)", DATA.assign(time=np.cumsum(DATA.z)))


@pytest.mark.parametrize(
    ("formula", "keys", "message"),
    [
        ("y ~ x", {"famly": "poisson"}, "family"),
        ("y ~ xx", {}, "Did you mean x"),
        ("y ~ x", {"where": "z > 99"}, "0 of the table's 400 rows"),
        (None, {}, "string"),
    ],
)
def test_invalid_arguments_are_named(formula, keys, message):
    with pytest.raises(td.TruedagError, match=message):
        td.fit(formula, DATA, **keys)


@pytest.mark.parametrize(
    ("formula", "keys"),
    [
        ("y ~ x", {"se": "hc3"}),
        ("grouped ~ x", {"se": "cluster(site)"}),
        ("cost ~ x", {"family": "gamma"}),
        ("event ~ x", {}),
    ],
)
def test_statsmodels_gives_the_same_intervals(formula, keys):
    fit = td.fit(formula, DATA, **keys)
    assert fit.to_statsmodels().conf_int().to_numpy() == pytest.approx(fit.intervals().to_numpy())


def test_statsmodels_gets_the_likelihood_of_counts():
    reference = td.fit("cbind(hits, 12 - hits) ~ x", DATA).to_statsmodels()
    assert reference.llf == pytest.approx(stats.binom.logpmf(DATA.hits, 12, reference.mu).sum())


def test_one_row_can_be_predicted():
    fit, row = td.fit("y ~ x + g", DATA), NEW.iloc[0]
    expected = [*smf.ols("y ~ x + g", DATA).fit().predict(NEW[:1])]
    for source in (row, {"x": row.x, "g": row.g}):
        assert [*fit.predict(source)["mean"]] == pytest.approx(expected)


def test_autocorrelation_is_within_each_series_in_order_of_time():
    true_model = td.Model(
        groups={"unit": {"size": 4, "series": True}},
        nodes={"x": "normal(0, 1)", "y": "x + ar1(0.6)"},
    )
    fit = td.fit(
        "y ~ x", true_model.sample(20_000, seed=1).sample(frac=1, random_state=1), series="unit"
    )
    assert [*fit.acf()] == pytest.approx([0.6, 0.6**2, 0.6**3], abs=0.04)
    assert fit.durbin_watson() == pytest.approx(2 * (1 - 0.6), abs=0.04)
