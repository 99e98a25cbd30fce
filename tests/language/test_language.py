import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from truedag.errors import TruedagError
from truedag.language.evaluate import Evaluator
from truedag.language.parser import MAX_DEPTH, MAX_LENGTH, parse_expression
from truedag.language.syntax import Name, format_expression, quote_name
from truedag.language.values import Factor


def evaluate_text(text, **values):
    with np.errstate(all="ignore"):
        return Evaluator(values)(parse_expression(text))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1 + 2 * 3", 7), ("(1 + 2) * 3", 9), ("8 / 4 / 2", 1), ("8 - 4 - 2", 2),
        ("-2^2", -4), ("2^-1", 0.5), ("2^3^2", 512), ("2**3", 8), ("-7 % 3", 2), ("7 %% 3", 1),
        ("1e3 + .5 + 1_000", 2000.5), ("1 < 2 < 3", 1), ("3 > 2 > 2", 0), ("not 1 > 2", 1),
        ("1 or 0 and 0", 1), ("[4, 5, 6][1]", 5), ("ifelse(0, 1, 2)", 2), ("'a' == \"a\"", 1),
        ("logistic(logit(0.2))", 0.2), ("probit(0.975)", 1.959964), ("log10(1000)", 3),
        ("min(3, 1, 2) + max(3, 1, 2)", 4), ("clip(5, high=2, low=0)", 2), ("floor(-1.5)", -2),
        ("round(2.5) + round(1.234, 2)", 3.23), ("cos(pi)", -1), ("sqrt(abs(-9))", 3),
    ],
)  # fmt: skip
def test_arithmetic(text, expected):
    assert evaluate_text(text) == pytest.approx(expected)


ARITHMETIC = st.recursive(
    st.sampled_from(["x", "2.0", "0.5", "3.0"]),
    lambda inner: st.one_of(
        st.builds("{} {} {}".format, inner, st.sampled_from("+-*/"), inner),
        st.builds("({})".format, inner),
        st.builds("-{}".format, inner),
        st.builds("abs({}) ** 2".format, inner),
    ),
    max_leaves=12,
)


@given(ARITHMETIC)
def test_precedence_is_pythons(text):
    try:
        expected = eval(text, {"x": 1.25})
    except ZeroDivisionError:
        return
    assert evaluate_text(text, x=1.25) == pytest.approx(expected)
    assert parse_expression(format_expression(parse_expression(text))) == parse_expression(text)


@given(ARITHMETIC)
def test_evaluation_does_not_modify_its_columns(text):
    x = np.array([[1.25, -2.0]])
    evaluate_text(text, x=x)
    assert x.tolist() == [[1.25, -2.0]]


@given(st.text(min_size=1).filter(lambda name: "`" not in name))
def test_any_name_can_be_quoted(name):
    assert parse_expression(quote_name(name)) == Name(name)


def test_categories_compare_by_level_and_stay_missing():
    soil = Factor(np.array([[0, 1, -1]]), ("sand", "clay"))
    assert evaluate_text('soil == "clay"', soil=soil)[0] == pytest.approx(
        [0, 1, math.nan], nan_ok=True
    )
    assert evaluate_text("[10, 20][soil]", soil=soil)[0] == pytest.approx(
        [10, 20, math.nan], nan_ok=True
    )
    with pytest.raises(TruedagError, match="Did you mean clay"):
        evaluate_text('soil == "Clay"', soil=soil)
    with pytest.raises(TruedagError, match="a category, not a number"):
        evaluate_text("2 * soil", soil=soil)


@pytest.mark.parametrize(
    ("text", "offending_text", "words"),
    [
        ("2 x", "x", "operator is missing"),
        ("normal(0, 1", "(", "never closed"),
        ("a + ", "", "missing at the end"),
        ("0,5 * x", ",", "Decimals take a point"),
        ("a − b", "−", "Write - instead"),
        ("y = x", "=", "no left-hand side"),
        ("a & b", "&", "Write and instead"),
        ("1e999", "1e999", "too large"),
        ("f(a=1, 2)", "2", "follows a named one"),
    ],
)
def test_a_syntax_error_is_underlined(text, offending_text, words):
    with pytest.raises(TruedagError, match=words) as caught:
        parse_expression(text)
    assert caught.value.span.text == offending_text
    assert "^" in str(caught.value)


@pytest.mark.parametrize(
    "text",
    ["(" * 5000 + "1", "-" * 5000 + "1", "2^" * 5000 + "2", "a" + "[0]" * 5000, "f(" * 5000],
    ids=lambda text: text[:4],
)
def test_deep_nesting_is_refused(text):
    with pytest.raises(TruedagError, match=f"limit of {MAX_DEPTH}"):
        parse_expression(text)


def test_a_long_sum_is_not_deep():
    assert evaluate_text(" + ".join(["1"] * 20_000)) == 20_000
    with pytest.raises(TruedagError, match="limit"):
        parse_expression("1" * (MAX_LENGTH + 1))
