import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from estimators.estimator_tools import (
    analyze_candidate,
    assert_recovers,
    build_estimator,
    build_model,
    get_error_message,
    get_fault_kinds,
    join_fault_messages,
    make_candidate,
)
from helpers.reference_fits import list_case_ids, load_case
from helpers.regression import make_batch, make_estimand
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chi2
from sklearn.linear_model import Lasso, lasso_path

import truedag as td
from truedag.language.values import Factor

NAMES = ["stepwise", "screen", "lasso", "bma", "bayes_lasso", "horseshoe"]
every = pytest.mark.parametrize("name", NAMES)


def build_selection_estimator(name, formula, **keys):
    few = {"draws": 150, "chains": 2} if name in NAMES[3:] else {}
    return make_candidate(name, formula, **few, **keys)


def generate_correlated_data(seed, replicates, rows, count):
    """Covariates of unlike scales, and an outcome that depends weakly on them."""
    rng = np.random.default_rng(seed)
    z = rng.normal(size=(count, replicates, rows)) + rng.normal(size=(replicates, rows))
    y = np.tensordot(rng.normal(0, 0.25, count), z, 1) + rng.normal(size=(replicates, rows))
    return {f"z{j}": values * 3.0 ** (j % 4) + j for j, values in enumerate(z)}, y


def generate_mixed_data(family, replicates):
    """The batch, and each of its replicates as a table."""
    columns, y = generate_correlated_data(3, replicates, 120, 4)
    rng = np.random.default_rng(4)
    codes, mask = rng.integers(3, size=y.shape), rng.random(y.shape) < 0.9
    y += 0.2 * codes
    columns |= {"x": rng.normal(columns["z0"]), "y": y if family == "gaussian" else 1.0 * (y > 0)}
    tables = [
        pd.DataFrame({k: v[i] for k, v in columns.items()} | {"g": codes[i].astype(str)})[mask[i]]
        for i in range(replicates)
    ]
    return make_batch(mask, g=Factor(codes, ("0", "1", "2")), **columns), tables


def fit_reference_model(family, terms, table):
    formula = "y ~ " + " + ".join(["1", *sorted(terms)])
    if family == "gaussian":
        return smf.ols(formula, table).fit()
    return smf.glm(formula, table, family=sm.families.Binomial()).fit(tol=1e-12)


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_stepwise_against_a_search_with_statsmodels(family):
    data, tables = generate_mixed_data(family, 6)
    terms = ["z0", "z1", "z2", "z3", "g", "z1:z2"]
    stepwise = build_estimator("stepwise", f"y ~ x + {' + '.join(terms)}", family=family)
    actual, endings = stepwise.estimate(data, make_estimand(), ["x"]), set()
    for i, table in enumerate(tables):
        kept = frozenset(["x", *terms])
        while True:
            near = [kept, *(kept ^ {term} for term in terms)]
            legal = [other for other in near if "z1:z2" not in other or {"z1", "z2"} <= other]
            fits = {other: fit_reference_model(family, other, table) for other in legal}
            if (best := min(fits, key=lambda other, fits=fits: fits[other].aic)) == kept:
                break
            kept = best
        endings.add(kept)
        assert actual.terms["x"].value[i] == pytest.approx(fits[kept].params.x, abs=1e-6)
        assert actual.terms["x"].se[i] == pytest.approx(fits[kept].bse.x, rel=1e-4)
        assert actual.statistics["kept:g"][i] == ("g" in kept)
    assert len(endings) > 2


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_screen_against_statsmodels(family):
    data, tables = generate_mixed_data(family, 6)
    terms = ["z0", "z1", "z2", "z3", "g"]
    screen = build_estimator("screen", f"y ~ x + {' + '.join(terms)}", family=family, threshold=0.1)
    actual = screen.estimate(data, make_estimand(), ["x"])

    def p_value(fit):
        if family == "gaussian":
            return fit.f_pvalue
        return chi2.sf(fit.null_deviance - fit.deviance, fit.df_model)

    for i, table in enumerate(tables):
        kept = [term for term in terms if p_value(fit_reference_model(family, [term], table)) < 0.1]
        assert [term for term in terms if actual.statistics[f"kept:{term}"][i]] == kept
        expected = fit_reference_model(family, ["x", *kept], table).params.x
        assert actual.terms["x"].value[i] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("name", "share"), [("stepwise", 0.157), ("screen", 0.05)])
def test_noise_is_kept_as_often_as_theory_says(name, share):
    """AIC keeps a column whose chi-squared is over 2."""
    result = analyze_candidate(
        "x = e; q = e; y = x + e", make_candidate(name, "y ~ x + q"), replicates=4000
    )
    assert result.kept[0].share == pytest.approx(share, abs=0.02)


def test_stepwise_keeps_one_of_two_copies():
    result = analyze_candidate(
        "x = e; a = e; b = 2 * a; y = x + a + e", make_candidate("stepwise", "y ~ x + a + b")
    )
    assert sum(kept.share for kept in result.kept) == pytest.approx(1)
    assert not result.failed


@pytest.mark.parametrize("case_id", list_case_ids("glmnet"))
def test_lasso_against_glmnet(case_id, request):
    case = load_case(case_id, request)
    lasso = build_estimator("lasso", case["formula"], penalty=case["lambda"])
    actual = lasso.estimate(case.batch, None, ["*"]).terms
    for term, value in case.get_by_term("coef").items():
        assert actual[term].value[0] == pytest.approx(value, rel=case["tolerance"], abs=0)


@settings(max_examples=25)
@given(st.integers(0, 999), st.integers(8, 60), st.integers(1, 14), st.floats(0.02, 1))
def test_lasso_against_scikit_learn(seed, rows, count, penalty):
    columns, y = generate_correlated_data(seed, 3, rows, count)
    weights = np.random.default_rng(seed).integers(1, 4, y.shape)
    lasso = build_estimator("lasso", f"y ~ {' + '.join(columns)}", penalty=penalty, weights="w")
    actual = lasso.estimate(make_batch(y=y, w=weights, **columns), None, ["*"]).terms
    for i in range(3):
        z = np.column_stack([values[i] for values in columns.values()]).repeat(weights[i], 0)
        fit = Lasso(penalty, tol=1e-13, max_iter=10**6).fit(z / z.std(0), y[i].repeat(weights[i]))
        ours = [actual[name].value[i] for name in columns]
        assert ours * z.std(0) == pytest.approx(fit.coef_, abs=1e-6)
        assert actual["Intercept"].value[i] == pytest.approx(fit.intercept_, abs=1e-5)


def test_the_lasso_never_shrinks_the_exposure():
    columns, y = generate_correlated_data(1, 1, 80, 3)
    x = columns.pop("z0")
    actual = build_estimator("lasso", "y ~ x + z1 + z2", penalty=100).estimate(
        make_batch(x=x, y=y, **columns), make_estimand()
    )
    assert actual.effect.value[0] == pytest.approx(np.polyfit(x[0], y[0], 1)[0])


def test_cross_validation_against_scikit_learn():
    columns, y = generate_correlated_data(5, 5, 90, 6)
    mask = np.random.default_rng(0).random(y.shape) < 0.8
    lasso = build_estimator("lasso", f"y ~ {' + '.join(columns)}")
    actual = lasso.estimate(make_batch(mask, y=y, **columns), None, ["*"]).statistics["penalty"]
    for i, rows in enumerate(mask):
        z, target = np.column_stack([values[i, rows] for values in columns.values()]), y[i, rows]
        top = np.abs((target - target.mean()) @ z / z.std(0)).max() / len(z)
        penalties, errors = top * np.geomspace(1, 1e-3, 100), 0
        for fold in range(10):
            train = np.arange(len(z)) % 10 != fold
            scaled, centred = (
                (z - z[train].mean(0)) / z[train].std(0),
                target - target[train].mean(),
            )
            path = lasso_path(scaled[train], centred[train], alphas=penalties, tol=1e-10)[1]
            errors += ((scaled[~train] @ path - centred[~train, None]) ** 2).sum(0)
        assert actual[i] == pytest.approx(penalties[errors.argmin()])


TRIAL = "x = e; z = e; q = e; y = x + z + e"
GROUPED = f'{TRIAL} + (g == "a"); g = categorical(["a", "b", "c"], [0.5, 0.49, 0.01])'


@pytest.mark.parametrize("name", NAMES[:5])
@pytest.mark.parametrize(
    ("equations", "formula", "own", "keys", "truth"),
    [
        (TRIAL, "y ~ x", {}, {}, 1),
        (TRIAL, "y ~ x + z + q", {"where": "q > -1"}, {"question": {"contrast": [2, 0]}}, -2),
        (TRIAL, "y ~ x + z + q", {}, {"nodes": {"q": {"missing": "bernoulli(0.3)"}}}, 1),
        (TRIAL, "y ~ x + q + offset(z)", {}, {}, 1),
        (GROUPED, "y ~ x + z + g", {}, {}, 1),
        (f"{TRIAL} + 2 * x * z", "y ~ x * z + q", {}, {}, 1),
        ("x = L(0); z = e; y = exp(0.4 * (x + z + e))", "log(y) ~ x + z", {}, {}, 0.57716),
    ],
)
def test_recovers_where_every_choice_is_valid(name, equations, formula, own, keys, truth):
    result = analyze_candidate(
        equations, build_selection_estimator(name, formula, **own), n=150, replicates=600, **keys
    )
    assert result.valid
    assert_recovers(result, truth)


@pytest.mark.parametrize("name", ["stepwise", "screen"])
@pytest.mark.parametrize(
    ("outcome", "truth"),
    [("L(-1 + x + 2 * z)", 0.1477), ("poisson(exp(0.5 * x + 0.8 * z))", 0.5)],
)
def test_other_families(name, outcome, truth):
    result = analyze_candidate(
        f"z = e; q = e; x = L(z); y = {outcome}", make_candidate(name, "y ~ x + z + q")
    )
    assert_recovers(result, truth)


CONFOUNDED = "z = e; q = e; x = z + e; y = x + z + e"
M_BIAS = "a = e; b = e; x = a + e; m = a + b + e; y = x + b + e"


@pytest.mark.parametrize(
    ("equations", "formula", "valid", "faults"),
    [
        (TRIAL, "y ~ x + z + q", True, set()),
        (CONFOUNDED, "y ~ x + z + q", None, set()),  # it may drop z
        (CONFOUNDED, "y ~ x * z + q", True, set()),  # z is part of the exposure's term
        (CONFOUNDED, "y ~ x + q", False, {"confounding"}),
        (M_BIAS, "y ~ x + a + b", True, set()),
        (M_BIAS, "y ~ x + m + b", None, set()),  # valid with both and with neither, but not with m
        (M_BIAS, "y ~ x + m", None, {"collider"}),
        ("x = e; m = x + e; y = m + e", "y ~ x + m", None, {"mediator"}),
    ],
)
def test_the_graph_answers_only_for_every_choice(equations, formula, valid, faults):
    result = analyze_candidate(equations, make_candidate("stepwise", formula), replicates=100)
    assert result.valid is valid
    assert get_fault_kinds(result) == faults


def test_every_method_keeps_the_collider():
    analysis = td.load("variable_selection").analyze(replicates=100)
    assert analysis.recommended == "by_graph"
    for name in NAMES:
        result = analysis[name]
        collider = next(kept for kept in result.kept if kept.variable == "pollinators")
        assert (collider.role, collider.share) == ("collider", pytest.approx(1, abs=0.02))
        assert result.biased
        assert "the selection may keep pollinators" in join_fault_messages(result)


def test_a_penalty_leaves_part_of_the_confounding():
    """Given x, z has a variance of 1/2, so it shrinks by twice the penalty. Half goes to x."""
    result = analyze_candidate(
        CONFOUNDED, make_candidate("lasso", "y ~ x + z", penalty=0.2), replicates=300
    )
    assert result.biased
    assert result.estimate == pytest.approx(1.2, abs=0.015)


@every
def test_too_few_rows_fail(name):
    result = analyze_candidate(
        TRIAL, build_selection_estimator(name, "y ~ x + z + q"), n=2, replicates=20
    )
    assert result.failures == {"too_few_rows": 20}


@pytest.mark.parametrize("name", NAMES[1:])
def test_more_covariates_than_rows(name):
    noise = [f"v{j}" for j in range(24)]
    equations = "; ".join([TRIAL, *(f"{v} = e" for v in noise)])
    candidate = build_selection_estimator(name, f"y ~ x + z + {' + '.join(noise)}")
    actual = build_model(equations, candidates={name: candidate}).analyze(20, 6, seed=1).estimates
    assert actual.failed.sum() <= 1
    assert actual.estimate.median() == pytest.approx(1, abs=0.6)


@pytest.mark.parametrize(
    ("equations", "candidate", "message_part"),
    [
        (
            "x = e; z = e; y = L(x)",
            make_candidate("lasso", "y ~ x + z"),
            "requires the gaussian family",
        ),
        (
            "x = e; z = e; y = poisson(1)",
            make_candidate("horseshoe", "y ~ x + z"),
            "requires the gaussian family",
        ),
        (TRIAL, make_candidate("bma", "y ~ x + z", se="hc3"), "its own standard errors"),
        (TRIAL, make_candidate("stepwise", "y ~ x + s(z)"), "support smooths"),
        (TRIAL, make_candidate("screen", "y ~ x + z - 1"), "an intercept"),
    ],
)
def test_unsupported_input_raises(equations, candidate, message_part):
    assert message_part in get_error_message(equations, candidate)


@pytest.mark.parametrize("penalty", [-1, "auto", float("nan"), True])
def test_a_bad_penalty(penalty):
    with pytest.raises(td.TruedagError, match="penalty"):
        analyze_candidate(TRIAL, make_candidate("lasso", "y ~ x + z", penalty=penalty))
