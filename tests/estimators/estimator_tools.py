"""Helpers that construct an estimator, or analyze one through the public interface."""

import pytest
from helpers.models import parse_nodes
from helpers.regression import make_regression

import truedag as td
from truedag import estimators
from truedag.parallel import Workers
from truedag.simulation.sampler import Sampler
from truedag.study.analysis import run_analysis_plan
from truedag.study.plan import plan_simulation


def build_estimator(name, formula, **keys):
    options_type = estimators.get_estimator_class(name).options_type
    options = {key: keys.pop(key) for key in list(keys) if key in options_type.model_fields}
    return estimators.build_estimator(
        name, make_regression(formula, **keys), options_type(**options)
    )


def build_model(equations, latent="", question=None, nodes=(), **keys):
    """As helpers.models.build_model, but a model with [recover] has no question by default."""
    if "recover" not in keys or question is not None:
        keys["question"] = {"exposure": "x", "outcome": "y", **(question or {})}
    return td.Model(nodes=parse_nodes(equations, latent, **dict(nodes)), **keys)


def make_candidate(method, formula="y ~ x", **keys):
    return {"formula": formula, "method": method, **keys}


def run_analysis(equations, candidate, *, n=500, replicates=1000, **keys):
    return build_model(equations, candidates={"it": candidate}, **keys).analyze(
        n, replicates, seed=1
    )


def analyze_candidate(equations, candidate, *, n=500, replicates=1000, **keys):
    """One candidate's result."""
    model = build_model(equations, candidates={"it": candidate}, **keys)
    return analyze_without_repair(model, n, replicates).candidates[0]


def fit_first_replicate(equations, candidate, *, n=300, **keys):
    """Return a study's first data set, and the candidate's estimates from it."""
    actual = run_analysis(equations, candidate, n=n, replicates=3, **keys).estimates
    data = build_model(equations, candidates={"it": candidate}, **keys).sample(n, seed=1)
    return data, actual.iloc[0]


def get_error_message(equations, candidate, **keys):
    with pytest.raises(td.TruedagError) as caught:
        run_analysis(equations, candidate, n=200, replicates=3, **keys)
    assert caught.value.hint
    return str(caught.value)


def get_fault_kinds(result):
    return {flag.kind for flag in result.faults}


def join_fault_messages(result):
    return " ".join(flag.message for flag in result.faults)


def assert_recovers(result, truth):
    """Assert a negligible bias, and intervals that cover at 95% within Monte Carlo error."""
    assert abs(result.estimate - truth) < max(4 * result.bias_mcse, 0.15 * result.empirical_se)
    assert result.coverage == pytest.approx(0.95, abs=0.028)
    assert result.model_se == pytest.approx(result.empirical_se, rel=0.12)


def analyze_without_repair(model, n, replicates):
    """Skip the search for a repaired candidate, which costs several times the study."""
    sampler = Sampler(model.spec, n)
    return run_analysis_plan(
        sampler, plan_simulation(sampler), replicates, 1, Workers(), repair=False
    )
