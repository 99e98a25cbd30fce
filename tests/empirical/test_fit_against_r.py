"""td.fit and its diagnostics against R, through the public API."""

import numpy as np
import pytest
from helpers.reference_fits import list_case_ids, load_case

import truedag as td

SEPARATED = ["separation_complete", "separation_quasi"]
PLAIN = [key for key in list_case_ids("lm", "glm", "glm.nb") if key not in SEPARATED]


def fit_case(case, **keys):
    reml = not case["engine"].endswith(" ML")
    keys |= {key: case[key] for key in ("family", "link", "weights") if key in case}
    return td.fit(case["formula"], case.data, reml=reml, **keys)


def approximate_reference(expected, case, absolute=False):
    rel, within = (0, case["tolerance"]) if absolute else (case["tolerance"], 0)
    return pytest.approx(expected, rel=rel, abs=within, nan_ok=True)


@pytest.mark.parametrize("case_id", [*PLAIN, *list_case_ids("betareg", "lmer", "lme")])
def test_the_table(case_id, request):
    case = load_case(case_id, request)
    fit = fit_case(case)
    case.assert_coefficients(fit.coef)
    assert fit.se.to_dict() == approximate_reference(case.get_by_term("se"), case)
    assert (fit.rows, fit.dropped) == (case["n"], len(case.data) - case["n"])
    assert (fit.aic, fit.loglik) == approximate_reference((case["aic"], case["loglik"]), case)
    for name in filter(case.__contains__, fit.parameters.index):
        assert fit.parameters[name] == approximate_reference(case[name], case)
    if "p_value" in case:
        assert fit.table["p"].dropna().to_dict() == approximate_reference(
            case.get_by_term("p_value"), case, absolute=True
        )
    if case["engine"] == "lm":
        for term, ends in case.get_by_term("conf_int").items():
            if np.isfinite(fit.coef[term]):
                within = case["tolerance"] * max(abs(fit.coef[term]), fit.se[term])
                assert [*fit.intervals().loc[term]] == pytest.approx(ends, rel=0, abs=within)


@pytest.mark.parametrize("case_id", PLAIN)
def test_the_diagnostics(case_id, request):
    case = load_case(case_id, request)
    fit = fit_case(case)
    actual = fit.diagnostics()
    for field in filter(case.__contains__, ("vif", "durbin_watson", "acf")):
        assert actual[field] == approximate_reference(case[field], case, absolute=field == "acf"), (
            field
        )
    tests = {"breusch_pagan": (actual["breusch_pagan"], case.expected.get("breusch_pagan"))}
    if "drop1" in case:
        table = fit.drop1()
        assert [*table.index] == [*case["drop1"]]
        tests |= {term: (table.loc[term], row) for term, row in case["drop1"].items()}
    for name, (actual_value, reference) in tests.items():
        for key, value in (reference or {}).items():
            assert actual_value[key] == approximate_reference(value, case, absolute=key == "p"), (
                name,
                key,
            )


@pytest.mark.parametrize("case_id", [key for key in PLAIN if "large_mean" not in key])
def test_statsmodels_gets_the_same_model(case_id, request):
    case = load_case(case_id, request)
    result = fit_case(case).to_statsmodels()
    errors = {term: se for term, se in case.get_by_term("se").items() if np.isfinite(se)}
    assert result.bse.to_dict() == pytest.approx(errors, rel=1e-4)


@pytest.mark.parametrize("case_id", list_case_ids("gam"))
def test_smooth_models(case_id, request):
    case = load_case(case_id, request)
    fit = fit_case(case)
    case.assert_coefficients(fit.coef)
    assert fit.se.to_dict() == pytest.approx(case.get_by_term("se"), rel=0.15)
    if case["engine"] == "gam REML":  # another criterion chooses another smoothness
        assert [*fit.acf()] == pytest.approx(case["acf"], abs=0.05)


@pytest.mark.parametrize("case_id", list_case_ids("glmnet"))
def test_the_lasso(case_id, request):
    case = load_case(case_id, request)
    fit = td.fit(case["formula"], case.data, method="lasso", penalty=case["lambda"])
    assert fit.coef.to_dict() == approximate_reference(case.get_by_term("coef"), case)


def test_the_latent_mean(request):
    case = load_case("schools_latent_mean", request)
    fit = td.fit(case["formula"], case.data, method="latent_mean")
    for part in ("within", "between", "contextual"):
        assert fit.coef[f"{part}(x, school)"] == approximate_reference(case["coef"][part], case)


@pytest.mark.parametrize("case_id", SEPARATED)
def test_separation_is_reported_and_gives_no_number(case_id, request):
    case = load_case(case_id, request)
    with pytest.warns(UserWarning, match="separation"):
        fit = fit_case(case)
    assert [*fit.coef.index[fit.coef.isna()]] == [*map(case.translate_term, case["diverging"])]
    assert "separation" in repr(fit)


@pytest.mark.parametrize("case_id", ["nhefs_gformula", "nhefs_death"])
def test_the_standardised_effect(case_id, request):
    case = load_case(case_id, request)
    outcome = case["formula"].split()[0]
    causes = [
        name for name in case.data if name in case["formula"] and name not in ("qsmk", outcome)
    ]
    edges = " ".join(f"{name} -> qsmk {name} -> {outcome}" for name in causes)
    graph = td.loads(f"dag {{ {edges} qsmk -> {outcome} }}")
    result = graph.fit(
        case.data, exposure="qsmk", outcome=outcome, candidates={"g": case["formula"]}
    )
    assert result["g"].valid
    assert result["g"].estimate == approximate_reference(case["standardised"]["effect"], case)
