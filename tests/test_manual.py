"""Every example in the manual runs, and prints what the manual shows."""

import difflib
import re
import runpy
from decimal import Decimal
from pathlib import Path

import pytest

GENERATE = runpy.run_path(Path(__file__).parents[1] / "docs/generate.py")
pages = pytest.mark.parametrize("page", GENERATE["PAGES"], ids=lambda page: page.name)


NUMBER = re.compile(r"[-+]?(?:\d[\d,]*)?\.?\d+(?:e[-+]\d+)?")


def find_differences(actual, expected):
    """Compare the words exactly, and the numbers to 1% or two units of the last printed digit."""
    actual_words, expected_words = (NUMBER.sub("0", text).split() for text in (actual, expected))
    if actual_words != expected_words:
        return [*difflib.unified_diff(expected_words, actual_words, n=2)]
    differences = []
    for pair in zip(NUMBER.findall(actual), NUMBER.findall(expected), strict=True):
        first, second = (Decimal(number.replace(",", "")) for number in pair)
        last_digit = Decimal(10) ** second.as_tuple().exponent
        if abs(first - second) > max(2 * last_digit, abs(second) / 100):
            differences.append(pair)
    return differences


def test_the_comparison_tolerates_rounding_only():
    assert not find_differences("0.750  95%", "0.749 94%")
    assert find_differences("-7.1 3%", "0.749 94%") == [("-7.1", "0.749"), ("3", "94")]
    assert find_differences("0.749 sound", "0.749 collider")


@pages
def test_examples_run_and_their_output_is_current(page, tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    regenerated = GENERATE["regenerate_page"](page, tmp_path)
    assert not find_differences(regenerated, page.read_text("utf-8"))
    for figure in tmp_path.glob("*.svg"):
        labels = [
            re.findall(r">([^<>]+)</text>", path.read_text("utf-8"))
            for path in (figure, GENERATE["DOCS"] / "figures" / figure.name)
        ]
        assert labels[0] == labels[1]


@pages
def test_link_targets_exist(page):
    prose = GENERATE["BLOCK"].sub("", page.read_text("utf-8"))
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
