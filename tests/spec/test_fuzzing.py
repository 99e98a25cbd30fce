"""Fuzzing: any input either works or raises TruedagError, and some inputs of each kind work."""

import contextlib
import re

import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st

import truedag as td
from truedag.language.functions import FUNCTIONS
from truedag.simulation.counterfactual import build_estimand
from truedag.simulation.effect import compute_true_effect
from truedag.simulation.sampler import Sampler
from truedag.simulation.true_curves import compute_true_curves
from truedag.spec.equations import RANDOM_SOURCES, SPECIAL_FORMS

ATOMS = [
    "x", "z", "f", "k", "y", "p", "v", "g", "u", "time", "0", "1", "2", "0.5", "-1", "1e300",
    "1e-300", '"a"', '"q"', "[]", "[0.5, 0.5]", '["a", "b"]', "`z`",
]  # fmt: skip
OPERATORS = ["+", "-", "*", "/", "%", "^", "==", "<", "and", "or", ":", "|", "~"]
TERMS = ["I", "C", "poly", "offset", "s", "within", "between", "cbind", "lag", "standardize", "log"]
SLOW = ("variable_selection", "birth_weight", "schools", "cluster_trial")
EXAMPLES = [text for name, text in td.examples().items() if name not in SLOW]
GRAPH = 'dag { bb="0,0,1,1" x [exposure,pos="1,2"] y [outcome] "a b" [latent] z [adjusted] '
GRAPH += 'x -> y [beta=0.5] z -> { x y } "a b" <-> z }'


def generate_expressions(functions):
    def extend_expression(inner):
        arguments = st.lists(inner | st.builds("k={}".format, inner), max_size=3).map(", ".join)
        return st.one_of(
            st.builds("{} {} {}".format, inner, st.sampled_from(OPERATORS), inner),
            st.builds("{}({})".format, st.sampled_from(functions), arguments),
            st.builds("({})".format, inner),
            st.builds("[{}, {}][{}]".format, inner, inner, inner),
        )

    return st.recursive(st.sampled_from(ATOMS), extend_expression, max_leaves=5)


EQUATIONS = generate_expressions([*FUNCTIONS, *SPECIAL_FORMS, *RANDOM_SOURCES, *RANDOM_SOURCES])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 40) | st.floats() | st.sampled_from(ATOMS),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["equation", "size", "x", "formula", "exposure", 1]), inner
        )
    ),
    max_leaves=4,
)


def build_document(**nodes):
    return {
        "nodes": {
            "u": {"equation": "normal()", "per": "g"},
            "z": "normal()",
            "f": 'categorical(["a", "b"], [0.5, 0.5])',
            "k": "poisson(2)",
            "x": "z + normal()",
            "y": "x + z + normal()",
        }
        | nodes,
        "params": {"p": 0.5, "v": [1, 2]},
        "groups": {"g": {"size": 5}},
        "question": {"exposure": "x", "outcome": "y"},
        "seed": 1,
    }


ACCEPTED_MODELS = []


def require_accepted(min_count):
    """Fail a fuzz test in which fewer than `min_count` inputs ran without an error."""

    def decorate_test(fuzz_test):
        def run_test():
            ACCEPTED_MODELS.clear()
            fuzz_test()
            assert len(ACCEPTED_MODELS) >= min_count

        return run_test

    return decorate_test


def exercise_model(load):
    with contextlib.suppress(td.TruedagError):
        model = load()
        assert len(model.sample(20)) <= 20
        result = model.analyze(20, 4, workers=1)
        assert repr(result)
        assert result.to_dict()["candidates"]
        model.adjust()
        ACCEPTED_MODELS.append(model)


@require_accepted(10)
@settings(max_examples=300)
@given(EQUATIONS, st.sampled_from(["x", "y", "z"]), st.sampled_from(["{}", "{} + normal()"]))
@example('ifelse("a" == "q", "a", "b")', "z", "{}")
@example("1", "y", "{}")
def test_equations(equation, node, form):
    exercise_model(lambda: td.Model(**build_document(**{node: form.format(equation)})))


@require_accepted(10)
@settings(max_examples=200)
@given(
    generate_expressions(TERMS), st.sampled_from(["y ~ x + {}", "y ~ {}", "{} ~ x", "k ~ x * {}"])
)
@example("within(x, f) + between(x, k)", "y ~ {}")
def test_formulas(terms, form):
    exercise_model(lambda: td.Model(**build_document(), candidates={"c": form.format(terms)}))


@require_accepted(10)
@settings(max_examples=200)
@given(EQUATIONS, st.integers(0, 6))
@example("1e300", 2)
def test_conditions_contrasts_and_interventions(text, key_index):
    overrides = [
        {"select": text},
        {"do": {"z": text}},
        {"recover": {"x": text}},
        {"question": {"exposure": "x", "outcome": "y", "contrast": ["x", text]}},
        {"candidates": {"c": {"formula": "y ~ x", "where": text}}},
        {"candidates": {"c": {"formula": "y ~ x", "weights": text}}},
        build_document(z={"equation": "normal()", "missing": text}),
    ]
    exercise_model(lambda: td.Model(**build_document() | overrides[key_index]))


@require_accepted(10)
@settings(max_examples=200)
@given(
    st.sampled_from([*build_document(), "candidates", "do", "n", "select", "recover", "title"]),
    VALUES,
)
def test_values_of_any_type(key, value):
    exercise_model(lambda: td.Model(**build_document() | {key: value}))


def draw_some_keys(max_count, values_by_key):
    """Return a strategy for tables with a few of the keys. With many, nearly all are refused."""
    items = st.one_of(st.tuples(st.just(key), values) for key, values in values_by_key.items())
    return st.lists(items, max_size=max_count).map(dict)


QUESTION_KEYS = draw_some_keys(
    4,
    {
        "outcome": st.sampled_from(["y", "t", "b", "k"]),
        "population": st.sampled_from(
            ["x == 1", "compliers(v1)", "cutoff(z, 0)", 'f == "a"', "y > 0", "g > 2"]
        )
        | EQUATIONS,
        "effect": st.sampled_from(
            ["direct", "natural_direct", "natural_indirect", "controlled_direct"]
        ),
        "mediator_value": st.sampled_from([0, 1.5, "a", "p", "v"]),
        "conditional": st.booleans(),
        "scale": st.sampled_from(["difference", "log_ratio", "log_odds"]),
        "horizon": st.sampled_from([0, 1, 2.5]),
        "summary": st.sampled_from(["risk", "restricted_mean", "hazard"]),
    },
)
EVENT_KEYS = draw_some_keys(
    2,
    {
        "censor": st.just("exponential(3)") | EQUATIONS,
        "entry": st.just("uniform(0, 0.5)") | EQUATIONS,
        "competing": st.sampled_from(["d", "d", "k", "f", "z", "g"]),
        "missing": st.just("z > 1"),
    },
)
EXPOSURES = st.sampled_from(
    [
        {"equation": "bernoulli(logistic(z + v1))"},
        {"equation": "randomize([0, 1], block=f)"},
        {"equation": "randomize([0, 1])", "per": "g"},
        {"equation": "weibull_ph(1, 1)", "onset": "t"},
        {"equation": "bernoulli(logistic(lag(y) + v1))", "terminal": True},
    ]
)


@require_accepted(4)
@settings(max_examples=120)
@given(QUESTION_KEYS, EVENT_KEYS, EXPOSURES, st.sampled_from(["m", "f", ["m", "k"]]))
@example({"population": "x == 1"}, {}, {"equation": "bernoulli(0.5)"}, "m")
@example({"effect": "natural_direct"}, {}, {"equation": "bernoulli(0.5)"}, "m")
@example({"outcome": "t", "horizon": 1}, {"censor": "2"}, {"equation": "bernoulli(0.5)"}, "m")
def test_estimands_and_event_times(question, event_keys, exposure, mediator):
    x = "0" if "onset" in exposure else "x"
    document = build_document(
        v1="bernoulli(0.5)",
        x=exposure,
        m=f"{x} + normal()",
        y=f"{x} * m + 0.2 * lag(y) + normal()",
        b=f"bernoulli(logistic({x} + m))",
        d={"equation": f"gompertz(0.2 + {x}, -0.1)", "latent": True},
        t={"equation": "weibull_ph(exp(x + m), 2)"} | event_keys,
    )
    document["groups"] = {"g": {"size": 5, "series": True}}
    document["question"] |= {"mediator": mediator} | question
    with contextlib.suppress(td.TruedagError):
        model = td.Model(**document)
        assert len(model.sample(40, latent=True)) <= 40
        assert len(model.potential_outcomes(40)) <= 40
        sampler = Sampler(model.spec, 40)
        estimand = build_estimand(sampler)
        assert np.isfinite(compute_true_effect(sampler, estimand, 1, max_rows=1).value)
        compute_true_curves(sampler, estimand, 1)
        ACCEPTED_MODELS.append(model)


@require_accepted(1)
@settings(max_examples=10)
@given(
    st.sampled_from(["mean(y)", "sd(y)", "r2(y)", "icc(y)", "cor(y, f)", "cor(x, y)"]), EQUATIONS
)
@example("mean(y)", "x")
def test_solved_params(statistic, equation):
    document = build_document(y=f"p * ({equation}) + p + u")
    document["params"]["p"] = {"solve": f"{statistic} == 0.3"}
    with contextlib.suppress(td.TruedagError):
        ACCEPTED_MODELS.append(td.Model(**document).sample(20))


@require_accepted(10)
@settings(max_examples=250)
@given(st.sampled_from([*EXAMPLES, *[GRAPH] * 10]), st.randoms(), st.text(max_size=2))
def test_damaged_files(text, rng, noise):
    tokens = re.findall(r"\w+|\s+|.", re.sub(r'(?s)description = """.*?"""', "", text))
    tokens[rng.randrange(len(tokens))] = rng.choice([noise, "", rng.choice(tokens)])
    exercise_model(lambda: td.loads("".join(tokens)))
