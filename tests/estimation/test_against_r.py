"""Every fitter against R, to the tolerance that each reference case states."""

from dataclasses import replace

import numpy as np
import pytest
from helpers.reference_fits import list_case_ids, load_case
from scipy import stats

from truedag.estimand.definition import Estimand
from truedag.estimation.estimates import Failure
from truedag.estimation.formula.parser import parse_formula
from truedag.estimation.regression import Regression
from truedag.language.syntax import Name, Number

SEPARATED = ["separation_complete", "separation_quasi"]
EXACT = [key for key in list_case_ids("lm", "glm", "glm.nb", "betareg") if key not in SEPARATED]
ROBUST = [
    key for key in list_case_ids("lm", "glm") if key not in (*SEPARATED, "large_mean_logistic")
]


def build_regression(case):
    weights = Name(case["weights"]) if "weights" in case else None
    formula, reml = parse_formula(case["formula"]), not case["engine"].endswith(" ML")
    return Regression(formula, case["family"], case["link"], weights=weights, reml=reml)


def label_by_term(fit, values):
    count = fit.design.parametric_count
    return dict(zip(fit.names[:count], values[0, :count], strict=True))


def approximate_reference(expected, case):
    return pytest.approx(expected, rel=case["tolerance"], abs=0, nan_ok=True)


@pytest.mark.parametrize("case_id", EXACT)
def test_fit(case_id, request):
    case = load_case(case_id, request)
    fit = build_regression(case).fit(case.batch)
    assert fit.failure == Failure.NONE
    assert not fit.diverging.any()
    assert fit.names == list(case.get_by_term("coef"))
    case.assert_coefficients(label_by_term(fit, fit.coef))
    assert label_by_term(fit, fit.se) == approximate_reference(case.get_by_term("se"), case)
    actual = {
        "n": fit.row_counts, "df_resid": fit.df_resid, "loglik": fit.loglik, "aic": fit.aic,
        "dispersion": fit.dispersion, "deviance": fit.deviance,
        "pearson_chi2": np.nansum(fit.compute_residuals("pearson") ** 2, axis=1),
    }  # fmt: skip
    for name, estimate in fit.parameters.items():
        actual |= {name: estimate.value, f"{name}_se": estimate.se}
    for field in filter(case.__contains__, actual):
        assert actual[field][0] == approximate_reference(case[field], case), field


@pytest.mark.parametrize("case_id", EXACT)
def test_estimates_give_the_p_values(case_id, request):
    case = load_case(case_id, request)
    terms = build_regression(case).estimate(case.batch, None, ["*"]).terms
    case.assert_coefficients({name: term.value[0] for name, term in terms.items()})
    for name, p in case.get_by_term("p_value").items() if "p_value" in case else ():
        term = terms[name]
        law = stats.norm if term.df is None else stats.t(term.df)
        actual = 2 * law.sf(abs(term.value / term.se))[0]
        assert actual == pytest.approx(p, abs=case["tolerance"], nan_ok=True)


@pytest.mark.parametrize("case_id", ROBUST)
def test_robust_errors(case_id, request):
    case = load_case(case_id, request)
    expected_errors = {"hc3": case["se_hc3"]} if "se_hc3" in case else {}
    if "se_cluster" in case:
        expected_errors[f"cluster({case['se_cluster']['cluster']})"] = case["se_cluster"]["se"]
    assert expected_errors
    for kind, errors in expected_errors.items():
        fit = replace(build_regression(case), se=kind).fit(case.batch)
        errors = dict.fromkeys(fit.names, np.nan) | case.get_by_term(errors)  # R omits the aliased
        assert label_by_term(fit, fit.se) == approximate_reference(errors, case), kind


@pytest.mark.parametrize("case_id", SEPARATED)
def test_separation_names_the_diverging_terms(case_id, request):
    case = load_case(case_id, request)
    regression, diverging = (
        build_regression(case),
        list(map(case.translate_term, case["diverging"])),
    )
    fit = regression.fit(case.batch)
    assert [name for name, lost in label_by_term(fit, fit.diverging).items() if lost] == diverging
    for name in fit.names:
        expected = Failure.SEPARATION if name in diverging else Failure.NONE
        assert regression.estimate(case.batch, None, [name]).failure == expected


@pytest.mark.parametrize("case_id", list_case_ids("gam"))
def test_smooths(case_id, request):
    case = load_case(case_id, request)
    fit = build_regression(case).fit(case.batch)
    assert fit.failure == Failure.NONE
    case.assert_coefficients(label_by_term(fit, fit.coef))
    assert label_by_term(fit, fit.se) == pytest.approx(case.get_by_term("se"), rel=0.15)
    if "edf" in case and case["engine"] == "gam REML":
        edf = {name: value[0] for name, value in fit.solution.smooth_edf.items()}
        assert edf == pytest.approx(case["edf"], rel=0.15, abs=0.05)


@pytest.mark.parametrize("case_id", list_case_ids("lmer", "lme"))
def test_mixed_models(case_id, request):
    case = load_case(case_id, request)
    fit = build_regression(case).fit(case.batch)
    assert fit.failure == Failure.NONE
    case.assert_coefficients(label_by_term(fit, fit.coef))
    assert label_by_term(fit, fit.se) == approximate_reference(case.get_by_term("se"), case)
    actual = fit.parameters["sigma"].value[0], fit.loglik[0], fit.aic[0]
    assert actual == approximate_reference((case["sigma"], case["loglik"], case["aic"]), case)
    for component in case["variance_components"]:
        for term, variance in case.get_by_term(component["variance"]).items():
            sd = fit.parameters[f"sd({term} | {component['group']})"].value[0]
            assert abs(sd**2 - variance) <= case["tolerance"] * max(variance, case["sigma"] ** 2)
            assert (sd == 0) == case.expected.get("singular", False)
        if "correlation" in component:
            (actual,) = (one for name, one in fit.parameters.items() if name.startswith("cor("))
            assert actual.value[0] == pytest.approx(component["correlation"], abs=case["tolerance"])


@pytest.mark.parametrize("case_id", ["nhefs_gformula", "nhefs_death"])
def test_standardised_effect(case_id, request):
    case = load_case(case_id, request)
    expected, regression = case["standardised"], build_regression(case)
    treatment = expected["treatment"]
    estimand = Estimand({treatment: (Number(0), Number(1))}, regression.formula.response.name)
    effect = regression.estimate(case.batch, estimand).effect
    assert effect.value[0] == approximate_reference(expected["effect"], case)
    # R holds the covariates fixed; we add the variance of the mean of the rows' own effects.
    fit = regression.fit(case.batch)
    worlds = [replace(case, data=case.data.assign(**{treatment: x})).batch for x in (0, 1)]
    low, high = (fit.link.compute_mean_and_slope(fit.predict(world)[0])[0] for world in worlds)
    assert low.mean() == approximate_reference(expected["mean_untreated"], case)
    assert high.mean() == approximate_reference(expected["mean_treated"], case)
    variance = expected["se_delta"] ** 2 + np.var(high - low) / case["n"]
    assert effect.se[0] == approximate_reference(np.sqrt(variance), case)
