"""A replicate's result depends on its own fitted rows and on nothing else."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from helpers.regression import make_batch, make_estimand, make_regression

from truedag.estimation import regression as regression_module
from truedag.estimation.chunking import slice_batch
from truedag.language.grouping import Grouping
from truedag.language.values import Factor

SHAPE = (6, 150)
LEVELS = ("a", "b", "c")


def simulate_batch(family, seed=1):
    rng = np.random.default_rng(seed)
    z, f = rng.normal(size=SHAPE), rng.integers(0, 3, SHAPE)
    x, g = z / 2 + rng.normal(size=SHAPE), np.arange(SHAPE[1]) // 10
    eta = 0.4 * x + 0.5 * np.sin(2 * z) + 0.2 * f + rng.normal(0, 0.4, (SHAPE[0], 15))[:, g]
    probability = 1 / (1 + np.exp(-eta))
    y = {
        "gaussian": np.exp(eta / 2 + rng.normal(0, 0.4, SHAPE)),
        "binomial": rng.random(SHAPE) < probability,
        "poisson": rng.poisson(np.exp(eta)),
        "gamma": rng.gamma(3, np.exp(eta)),
        "negbin": rng.poisson(rng.gamma(2, np.exp(eta))),
        "beta": rng.beta(9 * probability, 9 * (1 - probability)),
    }[family]
    w, k, time = rng.uniform(0.5, 2, SHAPE), rng.integers(1, 13, SHAPE), np.arange(SHAPE[1])
    return {"y": y, "x": x, "z": z, "f": Factor(f, LEVELS), "g": g, "w": w, "k": k, "time": time}


MODELS = [
    ("y ~ x + z", "gaussian", {}),
    ("y ~ z + x + w + k + g + time + f", "gaussian", {}),
    ("y ~ x + C(g) + poly(time, 2)", "gaussian", {"se": "cluster(g)"}),
    ("y ~ x + poly(time, 9)", "gaussian", {"se": "hc3", "weights": "time + 1"}),
    ("y ~ x * f + poly(z, 3)", "gaussian", {"weights": "w"}),
    ("log(y) ~ standardize(x) * center(z)", "gaussian", {"se": "hc3"}),
    ("standardize(y) ~ x + C(k) + offset(z)", "gaussian", {"se": "cluster(g)"}),
    ("y ~ within(x, g) + between(x, g) + between(z, k)", "gaussian", {"se": "cluster(k)"}),
    ("y ~ s(x) + s(time, k=6)", "gaussian", {}),
    ("y ~ x * z + (1 | g)", "gaussian", {"weights": "w"}),
    ("y ~ x + (1 | k)", "gaussian", {"reml": False}),
    ("y ~ x + (1 | g/f)", "gaussian", {}),
    ("y ~ x * z", "binomial", {"where": "z > -1"}),
    ("y ~ x + f", "binomial", {"link": "probit", "se": "hc3"}),
    ("y ~ x + z", "binomial", {"link": "log", "where": "abs(x) < 1"}),
    ("y ~ x + s(z) + offset(log(w))", "poisson", {}),
    ("y ~ x + s(z, k=5) + s(time, k=12)", "poisson", {}),
    ("y ~ x + z", "gamma", {"link": "inverse"}),
    ("y ~ x + s(z)", "gamma", {"weights": "w"}),
    ("y ~ x + s(k, bs='cc', period=12)", "negbin", {}),
    ("y ~ x + z", "beta", {"se": "cluster(g)"}),
]
ESTIMAND = make_estimand("x", "x - 0.2")


def extract_values(estimates, replicate):
    assert not estimates.failure.any()
    actual = {"rows": estimates.row_counts, "aic": estimates.aic}
    for name, estimate in {"effect": estimates.effect, **estimates.terms}.items():
        actual |= {name: estimate.value, f"se {name}": estimate.se, f"df {name}": estimate.df}
    return {name: values[replicate] for name, values in actual.items() if values is not None}


@pytest.mark.parametrize("terms", [(), ("*",)])
@pytest.mark.parametrize(("formula", "family", "options"), MODELS)
def test_a_batch_equals_one_at_a_time(formula, family, options, terms):
    model, data = make_regression(formula, family, **options), make_batch(**simulate_batch(family))
    together = model.estimate(data, ESTIMAND, terms)
    for i in range(SHAPE[0]):
        alone = model.estimate(slice_batch(data, i, i + 1), ESTIMAND, terms)
        assert extract_values(together, i) == pytest.approx(extract_values(alone, 0), rel=1e-7)


@pytest.mark.parametrize(("formula", "family", "options"), MODELS)
def test_masks_and_missing_values_equal_dropping_rows(formula, family, options):
    columns, model = simulate_batch(family), make_regression(formula, family, **options)
    selected, measured = np.random.default_rng(2).random((2, *SHAPE)) < 0.85
    corrupted = {
        "y": np.where(selected, columns["y"], -1),
        "x": np.where(measured, columns["x"], np.nan),
        "z": np.where(selected, columns["z"], np.inf),
    }
    together = model.estimate(make_batch(selected, **columns | corrupted), ESTIMAND, ["*"])
    for i, kept in enumerate(selected & measured):
        rows = {
            name: np.broadcast_to(getattr(column, "codes", column), SHAPE)[i, kept]
            for name, column in columns.items()
        }
        rows["f"] = Factor(rows["f"][None], LEVELS)
        alone = model.estimate(make_batch(**rows), ESTIMAND, ["*"])
        assert extract_values(together, i) == pytest.approx(
            extract_values(alone, 0), rel=1e-5, abs=1e-8
        )


def test_slices_join_to_the_whole(monkeypatch):
    model = make_regression("y ~ x * f", "poisson")
    whole = model.estimate(make_batch(**simulate_batch("poisson")), ESTIMAND, ["*"])
    monkeypatch.setattr(regression_module, "_ITERATIVE_CHUNK_CELLS", 5000)
    parts = model.estimate(make_batch(**simulate_batch("poisson")), ESTIMAND, ["*"])
    for i in range(SHAPE[0]):
        assert extract_values(parts, i) == pytest.approx(extract_values(whole, i), rel=1e-9)


def test_candidates_that_share_a_batch_do_not_disturb_each_other():
    models = [
        make_regression(f, **options) for f, family, options in MODELS if family == "gaussian"
    ]
    models += [make_regression("y ~ x + z", where="z > 0"), make_regression("y ~ x + z + lag(z)")]
    for side in ("x * z * k", "x * z * k + time", "x * z + f * k", "x + z:f + k + g", "x + z * f"):
        options = [{}, {"weights": "w"}, {"weights": "2 * k"}, {"where": "w"}, {"where": "z > 0"}]
        models += [make_regression(f"y ~ {side}", **option) for option in options]
    shared = make_batch(**simulate_batch("gaussian"))
    for model in models:
        fresh = model.estimate(make_batch(**simulate_batch("gaussian")), ESTIMAND)
        assert extract_values(model.estimate(shared, ESTIMAND), 1) == pytest.approx(
            extract_values(fresh, 1)
        )


def build_dataframe(columns, i):
    values = {
        k: np.broadcast_to(getattr(v, "codes", v), SHAPE)[i] * 1.0 for k, v in columns.items()
    }
    return pd.DataFrame(values).assign(f=np.take(LEVELS, columns["f"].codes[i]))


@pytest.mark.filterwarnings("ignore::statsmodels.tools.sm_exceptions.DomainWarning")
@pytest.mark.parametrize(
    ("family", "link", "reference"),
    [
        ("gaussian", None, sm.families.Gaussian()),
        ("binomial", None, sm.families.Binomial()),
        ("binomial", "probit", sm.families.Binomial(sm.families.links.Probit())),
        ("poisson", None, sm.families.Poisson()),
        ("gamma", None, sm.families.Gamma(sm.families.links.Log())),
        ("gamma", "inverse", sm.families.Gamma()),
    ],
)
def test_a_batch_equals_statsmodels(family, link, reference):
    columns, formula = simulate_batch(family), "y ~ x * f + z"
    terms = make_regression(formula, family, link=link, weights="w").estimate(
        make_batch(**columns), None, "*"
    )
    for i in range(SHAPE[0]):
        data = build_dataframe(columns, i)
        model = smf.glm(formula, data, family=reference, var_weights=data.w)
        # statsmodels has no guard against negative means, so under this link it starts near ours.
        near = [1.01 * terms.terms[name].value[i] for name in model.exog_names]
        expected = model.fit(near if link == "inverse" else None, tol=1e-13)
        for name, value in expected.params.items():
            actual = terms.terms[name]
            assert actual.value[i] == pytest.approx(value, abs=1e-6)
            assert actual.se[i] == pytest.approx(expected.bse[name], rel=1e-5)


def test_newey_west_equals_statsmodels():
    columns = simulate_batch("gaussian")
    fit = make_regression("y ~ x + z", se="hac").fit(make_batch(**columns))
    lags = fit.dependence.bandwidth - 1
    options = {"cov_type": "HAC", "cov_kwds": {"maxlags": lags, "use_correction": True}}
    expected = smf.ols("y ~ x + z", build_dataframe(columns, 2)).fit(**options).cov_params()
    np.testing.assert_allclose(fit.covariance[2], expected * fit.dependence.correction, rtol=1e-9)


def test_newey_west_stays_within_each_series():
    unit = np.random.default_rng(3).integers(0, 4, SHAPE[1])
    data = make_batch(series=Grouping(unit), **simulate_batch("gaussian"))
    serial = make_regression("y ~ x", se="hac").fit(data).dependence
    steps = data.series.steps
    kernel = np.maximum(1 - abs(steps[:, None] - steps) / serial.bandwidth, 0)
    kernel *= unit[:, None] == unit
    x = data.columns["x"]
    np.testing.assert_allclose(
        serial.compute_variance(x), np.vecdot(x @ kernel, x) / (1 - kernel.mean())
    )


def test_lags_start_afresh_in_each_series_and_skip_unselected_rows():
    columns, unit = simulate_batch("gaussian"), np.arange(SHAPE[1]) // 50
    selected = np.random.default_rng(4).random(SHAPE) < 0.8
    data = make_batch(selected, Grouping(unit), **columns)
    fit = make_regression("y ~ lag(x, 2) + lag(f)", where="z > -1").fit(data)
    rows = build_dataframe(columns, 0).where(pd.Series(selected[0]), axis=0)
    rows = rows.assign(past=rows.x.groupby(unit).shift(2), was=rows.f.groupby(unit).shift(1))
    expected = smf.ols("y ~ past + was", rows[rows.z > -1]).fit()
    assert fit.row_counts[0] == expected.nobs
    np.testing.assert_allclose(sorted(fit.coef[0]), sorted(expected.params))


def test_predictions_keep_the_fitted_bases():
    data = make_batch(**simulate_batch("poisson"))
    fit = make_regression("y ~ poly(x, 2) * f + standardize(w) + s(z) + C(k)", "poisson").fit(data)
    first = {name: data.columns[name][:, :7] for name in "xwzk"}
    eta, se = fit.predict(
        make_batch(f=Factor(2 - data.columns["f"].codes[:, :7], LEVELS[::-1]), **first)
    )
    np.testing.assert_allclose(eta, fit.eta[:, :7], atol=1e-9)
    np.testing.assert_allclose(se, fit.predict()[1][:, :7])


def test_ill_conditioned_columns_keep_their_digits():
    rng = np.random.default_rng(5)
    year, y = rng.uniform(1990, 2020, SHAPE), rng.normal(size=SHAPE)
    for family, response in (("gaussian", y), ("binomial", y > 0)):
        raw, orthogonal = (
            make_regression(f"y ~ {side}", family).estimate(
                make_batch(x=year, y=response), make_estimand()
            )
            for side in ("x + I(x^2) + I(x^3)", "poly(x, 3)")
        )
        assert extract_values(raw, 0) == pytest.approx(extract_values(orthogonal, 0), rel=1e-6)


def test_columns_that_are_alike_in_every_replicate_still_give_each_an_estimate():
    data = make_batch(x=[0, 1, 2, 3], y=[0, 1, 2, 4], other=np.zeros((3, 4)))
    assert make_regression("y ~ x").estimate(data, make_estimand()).effect.value == pytest.approx(
        [1.3] * 3
    )
