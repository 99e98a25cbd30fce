"""A one-line notation for small models, and assertions on their verdicts."""

import re

import pytest

import truedag as td
from truedag.language.parser import parse_expression
from truedag.language.syntax import collect_names


def parse_nodes(text, latent=(), **keys):
    """From "x = L(z); y = x + e". `keys` gives nodes further keys: w={"measures": "x"}.

    `e` is normal(0, 1), `B(p)` is bernoulli(p), `L(t)` is bernoulli(logistic(t)), and a name with
    no equation is normal(0, 1).
    """
    equations = {}
    for statement in text.split(";"):
        name, equation = statement.split("=", 1)
        equation = re.sub(r"\bL\((.*)\)", r"bernoulli(logistic(\1))", equation.strip())
        equations[name.strip()] = re.sub(
            r"\be\b", "normal(0, 1)", equation.replace("B(", "bernoulli(")
        )
    for equation in list(equations.values()):
        for name in set(collect_names(parse_expression(equation))) - {"time", "pi", "school"}:
            equations.setdefault(name, "normal(0, 1)")
    return {
        name: {"equation": equation, "latent": name in latent.split() if latent else False}
        | keys.get(name, {})
        for name, equation in equations.items()
    }


def build_model(text, latent="", keys=None, question=None, **spec):
    question = {"exposure": "x", "outcome": "y"} | (question or {})
    return td.Model(
        parse_nodes(text, latent, **(keys or {})), question=question, **{"seed": 1} | spec
    )


def run_study(text, *candidates, n=500, replicates=600, **spec):
    """The analysis, followed by each candidate's result."""
    result = build_model(text, **spec).analyze(n, replicates, candidates=list(candidates) or None)
    return (result, *result.candidates) if candidates else result


def get_flag_kinds(candidate):
    return {flag.kind for flag in candidate.flags}


def get_fault_kinds(candidate):
    return {flag.kind for flag in candidate.faults}


def join_messages(candidate):
    return " ".join(flag.message for flag in candidate.flags)


def assert_truth(result, value, digits=3):
    """Assert the true effect, given `value` to `digits` significant digits."""
    tolerance = 4 * result.truth.mcse + 5 * 10.0**-digits * abs(value) + 1e-12
    assert result.truth.value == pytest.approx(value, abs=tolerance)


def assert_sound(candidate):
    assert (candidate.valid, candidate.biased, get_fault_kinds(candidate)) == (True, False, set())
    assert candidate.verdict == "sound"
    assert candidate.coverage == pytest.approx(0.95, abs=0.035)


def assert_converges_to(candidate, value, *flags, rel=0.01):
    """Assert that the candidate converges to `value`, is biased, and has exactly these faults."""
    tolerance = 4 * candidate.bias_mcse + rel * abs(value)
    assert candidate.estimate == pytest.approx(value, abs=tolerance)
    assert candidate.biased
    # Dependent rows are flagged beside a bias, whatever its cause.
    assert get_fault_kinds(candidate) - ({"undercoverage"} - set(flags)) == set(flags)
    if candidate.limit_exact:
        assert candidate.limit == pytest.approx(value, abs=6e-4)
