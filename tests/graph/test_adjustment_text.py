"""The heading of `truedag adjust` identifies the estimand."""

import pytest

import truedag as td
from truedag.render.graph.text import format_adjustment


@pytest.mark.parametrize(
    ("lesson", "expected_parts"),
    [
        ("natural_effects", ["natural indirect", "sleep", "NIE"]),
        ("late", ["compliers(invited)", "LATE"]),
        ("att", ["course == 1", "ATT"]),
        ("discontinuity", ["cutoff(score, 60)"]),
    ],
)
def test_the_heading_names_the_population_and_the_mediators(lesson, expected_parts):
    heading = format_adjustment(td.load(lesson).adjust())[0]
    assert [part for part in expected_parts if part not in heading] == []
