import pickle
from contextlib import suppress
from pathlib import Path

import formulaic
import numpy as np
import pandas as pd
import pytest
from helpers.reference_fits import make_batch_from_dataframe
from helpers.regression import make_batch, make_regression
from hypothesis import given
from hypothesis import strategies as st

from truedag.errors import TruedagError
from truedag.estimation.formula.parser import parse_formula
from truedag.estimation.formula.references import VariableReference, find_references
from truedag.estimation.glm.families import FAMILIES
from truedag.language.parser import parse_expression

SIDES = [
    "a + b - a", "a * b * c", "a:b + c", "(a + b):(c + d)", "(a + b + c)**2", "a * b - a:b",
    "(a + b) * (a + c)", "a / b", "(a + b) / c", "0 + a", "a - 1", "-1 + a + 1", "b:a + a:b + a",
    "(a + b + c + d)**3 - a:b:c", "1",
]  # fmt: skip


@pytest.mark.parametrize("side", SIDES)
def test_terms_expand_as_in_formulaic(side):
    formula = parse_formula(f"y ~ {side}")
    actual = [{"1"}] * formula.intercept + [set(term.name.split(":")) for term in formula.terms]
    reference = [set(map(str, term.factors)) for term in formulaic.Formula(f"y ~ {side}").rhs]
    assert sorted(map(sorted, actual)) == sorted(map(sorted, reference))


@pytest.mark.parametrize(
    "side",
    ["f * x", "0 + f + g", "f * g", "x + x:f", "x:f", "f + f:g", "C(k) + log(x)", "poly(x, 3)"],
)
def test_columns_and_names_are_formulaic_s(side):
    rng = np.random.default_rng(1)
    data = pd.DataFrame(
        {
            "y": rng.normal(size=60),
            "x": rng.uniform(1, 2, 60),
            "f": rng.choice(["clay", "loam", "sand"], 60),
            "g": rng.choice(["u", "v"], 60),
            "k": rng.integers(1, 4, 60),
        }
    )
    design = make_regression(f"y ~ {side}").build_data(make_batch_from_dataframe(data)).design
    expected = formulaic.model_matrix(side, data)
    assert design.names == list(expected.columns)
    np.testing.assert_allclose(design.matrix[0].T, expected.to_numpy(float), atol=1e-12)


def test_reads_carry_lags_and_roles():
    formula = parse_formula(
        "log(y) ~ lag(lag(x), 2) + C(f) + s(t) + within(w, g) + offset(e) + v + (1 + v + u | h)"
    )
    assert set(formula.references) == {
        VariableReference("x", 3),
        VariableReference("f", role="factor"),
        VariableReference("t", role="smooth"),
        VariableReference("e", role="offset"),
        VariableReference("w", role="within", group="g"),
        VariableReference("g", role="group"),
        VariableReference("h", role="group"),
        VariableReference("v"),
        VariableReference("u", role="group"),
    }
    assert formula.response_references == (VariableReference("y"),)
    assert find_references(parse_expression("a > lag(a)")) == (
        VariableReference("a"),
        VariableReference("a", 1),
    )


def test_a_regression_pickles_and_reads_everything():
    model = make_regression("y ~ x", se="cluster(`my site`)", where="a > 0", weights="w")
    assert [reference.name for reference in model.references] == ["y", "x", "a", "w", "my site"]
    assert pickle.loads(pickle.dumps(model)) == model


def test_any_name_is_a_variable():
    rng = np.random.default_rng(2)
    slopes = {"Intercept": 1, "C": 2, "I": 3, "blood pressure": 4, "sigma": 5, "s": 6}
    columns = {name: rng.normal(size=40) for name in slopes}
    y = 7 + sum(slope * columns[name] for name, slope in slopes.items())
    model = make_regression("y ~ Intercept + C + I + `blood pressure` + sigma + s")
    terms = model.estimate(make_batch(y=y, **columns), None, ["*"]).terms
    actual = {name: term.value[0] for name, term in terms.items()}
    assert actual == pytest.approx(slopes | {"(Intercept)": 7, "(sigma)": 0}, abs=1e-9)


@pytest.mark.parametrize(
    ("text", "expected_text"),
    [
        ("y ~ x + z^2", "I(z^2)"),
        ("y ~ z**2", "I(z^2)"),
        ("y ~ z * z", "I(z^2)"),
        ("y ~ 2 * x", "I()"),
        ("y ~ x > 0", "I()"),
        ("y ~ lgo(x)", "Did you mean log?"),
        ("y ~ factor(x)", "C()"),
        ("y ~ s(x, k=100000)", "from 4 to 200"),
        ("y ~ s(x, z)", "one variable"),
        ("y ~ s(x, bs='zz')", "no basis"),
        ("y ~ s(x, period=12)", "cyclic"),
        ("y ~ s(x):z", "interaction"),
        ("y ~ poly(x, 0.5)", "integer"),
        ("y ~ log(C(x))", "not allowed here"),
        ("y ~ lag(x, -1)", "integer"),
        ("y ~ within(x, 3)", "column's name"),
        ("y ~ x | z | w", "at most one |"),
        ("y ~ C(g, ref=a)", "quoted string"),
        ("y ~ Surv(t, d)", "It is a response"),
        ("Surv(t, d) ~ after(2 * s)", "column's name"),
        ("Surv(t, d) ~ after(a) + after(b)", "one onset time"),
        ("Surv(t, d) ~ x:strata(g)", "interaction"),
        ("y ~ x + (1 | a + b)", "one grouping column"),
        ("y ~ x + y", "lag(y)"),
        ("y ~ 0", "nothing to fit"),
        ("y + x", "one ~"),
        ("y ~ " + "*".join("abcdefghijklmnopqrstuvw"), "limit"),
    ],
)
def test_errors_have_a_span_and_a_hint(text, expected_text):
    with pytest.raises(TruedagError) as caught:
        parse_formula(text, "candidate a")
    assert expected_text in str(caught.value)
    assert str(caught.value).startswith("candidate a: ")
    assert caught.value.span
    assert caught.value.hint


@pytest.mark.parametrize(
    ("formula", "options", "expected_text"),
    [
        ("y ~ x", {"family": "poison"}, "Did you mean poisson?"),
        ("y ~ x", {"family": "poisson", "link": "logit"}, "Choose log"),
        ("y ~ x", {"se": "HC3"}, "Did you mean hc3?"),
        ("y ~ x", {"se": "cluster()"}, "cluster(group)"),
        ("y ~ x", {"where": "normal(0, 1)"}, "no function normal"),
        ("cbind(y, m) ~ x", {"family": "poisson"}, "binomial"),
        ("y ~ x + (1 | g)", {"family": "zip"}, "cluster("),
        ("y ~ x + 1 | g", {}, "(1 | school)"),
        ("y ~ x + strata(g)", {}, "survival family"),
        ("Surv(t, d) ~ x", {"family": "poisson"}, "survival response"),
        ("y ~ s(x) + (1 | g)", {}, "smooth"),
        ("y ~ x + (1 | g)", {"se": "hc3"}, "own standard errors"),
    ],
)
def test_a_regression_checks_itself(formula, options, expected_text):
    with pytest.raises(TruedagError) as caught:
        make_regression(formula, **options)
    assert expected_text in str(caught.value)


PARTS = st.recursive(
    st.sampled_from(["x", "z", "k", "f", "1", "0", "2", "'a'", "[1, 2]", "pi"]),
    lambda inner: st.builds(
        str.format,
        st.sampled_from(
            [
                "{}+{}",
                "{}-{}",
                "{}*{}",
                "{}:{}",
                "{}/{}",
                "({})^2",
                "({}|k)",
                "({}|{})",
                "-{}",
                "I({}*{})",
                "I({}=={})",
                "C({})",
                "s({})",
                "s({},bs='cc')",
                "poly({},2)",
                "lag({})",
                "lag({},{})",
                "log({})",
                "offset({})",
                "within({},k)",
                "between({},{})",
                "standardize({})",
                "ifelse({},{},1)",
                "I({}[{}])",
            ]
        ),
        inner,
        inner,
    ),
    max_leaves=5,
)


def test_random_formulas_are_fitted_or_refused():
    rng = np.random.default_rng(3)
    numbers = {name: rng.integers(0, 5, 30) for name in "yxk"}
    data = pd.DataFrame({**numbers, "z": rng.normal(size=30), "f": rng.choice(["a", "b"], 30)})
    accepted = []

    @given(st.lists(PARTS, min_size=5, max_size=5), st.sampled_from(["gaussian", "poisson"]))
    def fit_formulas(sides, family):
        for side in sides:
            with suppress(TruedagError):
                model = make_regression(f"y ~ {side}", family)
                model.estimate(make_batch_from_dataframe(data), None, ["*"])
                accepted.append(side)

    fit_formulas()
    assert len(set(accepted)) >= 15


def test_the_manual_lists_every_family():
    page = (Path(__file__).parents[2] / "docs" / "formulas.md").read_text("utf-8")
    for name, family in FAMILIES.items():
        if family.is_survival:  # these have a page of their own
            continue
        links = ", ".join(f"`{link}`" for link in family.links)
        assert f"| `{name}` | {links} | {family.support} | {family.summary} |" in page
