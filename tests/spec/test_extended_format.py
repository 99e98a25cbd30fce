"""Stored specs and results with the keys of 0.2.0. Never edit the files in format_1_extended."""

import json
from pathlib import Path

import pytest

import truedag as td

FIXTURES = Path(__file__).parents[1] / "format_1_extended"


def assert_contained(stored, current):
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_contained(value, current[key])
    elif isinstance(stored, list):
        for pair in zip(stored, current, strict=True):
            assert_contained(*pair)
    else:
        assert stored == current


@pytest.mark.parametrize(
    ("name", "question", "expected"),
    [("trial", {}, 0.8), ("survival", {"summary": "hazard"}, -0.5), ("mediation", {}, 0.5)],
)
def test_a_stored_spec_opens_and_keeps_its_meaning(name, question, expected):
    model = td.load(FIXTURES / f"{name}.toml")
    assert td.loads(model.to_toml()).to_dict() == model.to_dict()
    assert model.effect(**question).value == pytest.approx(expected)
    assert all(candidate.estimate is not None for candidate in model.analyze().candidates)


@pytest.mark.parametrize("kind", ["analysis", "sweep", "power"])
def test_a_stored_result_opens_whole(tmp_path, kind):
    path, copy = FIXTURES / f"{kind}.json", tmp_path / "copy.json"
    result = td.load_result(path)
    result.save(copy)
    assert_contained(json.loads(path.read_text()), json.loads(copy.read_text()))
    assert result.record.title in repr(result)


def test_a_stored_suggestion_and_curves_are_usable():
    result = td.load_result(FIXTURES / "analysis.json")
    assert "z" in result.suggestion.adjusted
    assert result.plot("survival").axes[0].lines
