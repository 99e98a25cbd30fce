"""What holds for all of the registered methods."""

import pickle
from pathlib import Path

import pandas as pd
import pytest
from estimators.estimator_tools import build_model, make_candidate

from truedag.estimators import ESTIMATOR_NAMES, assumptions, formula_estimator, get_estimator_class

EQUATIONS = (
    "c = e; z = c + e; w = e; x = L(0.4 * z + w); m = x + e; y = m + z + e; "
    "here = L(1); hits = binomial(3, 0.5 * here); misses = 3 - hits; "
    "start = 3 + 99 * (c > 0); policy = time >= start; above = w > 0; t = weibull_ph(exp(x), 1)"
)
FULL, FEW = "y ~ x + z + w", {"draws": 30, "chains": 2}
CANDIDATES = {
    "regression": make_candidate("regression", FULL),
    "ipw": make_candidate("ipw", propensity="x ~ z"),
    "aipw": make_candidate("aipw", FULL, propensity="x ~ z"),
    "matching": make_candidate("matching", propensity="x ~ z", caliper=0.1),
    "did": make_candidate("did", "y ~ policy + z"),
    "rd": make_candidate("rd", "y ~ above + z"),
    "mediation": make_candidate("mediation", "y ~ x * m + z"),
    "gee": make_candidate("gee", FULL, cluster="g"),
    "kaplan_meier": make_candidate("kaplan_meier", "t ~ x"),
    "impute": make_candidate("ipw", propensity="x ~ z", missing="impute", imputations=3),
    "weight": make_candidate("aipw", FULL, propensity="x ~ z", missing="weight"),
    "iv": make_candidate("iv", "y ~ x + z", instruments="w"),
    "frontdoor": make_candidate("frontdoor", mediator="m"),
    "latent_mean": make_candidate("latent_mean", "y ~ x + between(z, g)"),
    "occupancy": make_candidate("occupancy", "cbind(hits, misses) ~ 1"),
    **{name: make_candidate(name, FULL) for name in ("stepwise", "screen", "lasso")},
    **{name: make_candidate(name, FULL, **FEW) for name in ("bma", "bayes_lasso", "horseshoe")},
}
QUESTIONS = {
    "did": {"exposure": "policy", "population": "policy == 1"},
    "rd": {"exposure": "above", "population": "cutoff(w, 0)"},
    "mediation": {"effect": "natural_indirect", "mediator": "m"},
    "kaplan_meier": {"outcome": "t", "horizon": 1},
}
every = pytest.mark.parametrize("name", [*ESTIMATOR_NAMES, "impute", "weight"])


@pytest.fixture(autouse=True)
def shorten_assumption_checks(monkeypatch):
    monkeypatch.setattr(assumptions, "_SIMULATED_ROWS", 1)


def run_estimator(name, replicates, **options):
    keys = (
        {"recover": {"occupancy": 0.731}}
        if name == "occupancy"
        else {"question": QUESTIONS.get(name)}
    )
    nodes = {"c": {"per": "g"}, "start": {"per": "g"}, "y": {"missing": "bernoulli(0.1)"}}
    candidates, groups = {name: CANDIDATES[name]}, {"g": {"size": 4, "series": True}}
    study = build_model(EQUATIONS, nodes=nodes, groups=groups, candidates=candidates, **keys)
    actual = study.analyze(2000, replicates, seed=1, **options).estimates
    assert not actual.failed.any()
    return actual


@every
def test_results_are_independent_of_worker_count(name):
    pd.testing.assert_frame_equal(
        run_estimator(name, 35, workers=1), run_estimator(name, 35, workers=3), check_exact=True
    )


@every
def test_more_replicates_extend_a_study(name):
    pd.testing.assert_frame_equal(
        run_estimator(name, 17), run_estimator(name, 35).head(17), rtol=1e-5
    )


@every
def test_results_are_independent_of_chunk_size(name, monkeypatch):
    whole = run_estimator(name, 4)
    monkeypatch.setattr(formula_estimator, "CHUNK_CELLS", 1)
    pd.testing.assert_frame_equal(run_estimator(name, 4), whole, rtol=1e-5)


@pytest.mark.parametrize("name", ESTIMATOR_NAMES)
def test_it_describes_itself_and_is_in_the_manual(name):
    kind = pickle.loads(pickle.dumps(get_estimator_class(name)))
    assert kind.name == name
    manual = (Path(__file__).parents[2] / "docs" / "methods.md").read_text("utf-8")
    for word in (name, *kind.options_type.model_fields):
        assert f"`{word}`" in manual
    assert all(field.description for field in kind.options_type.model_fields.values())
