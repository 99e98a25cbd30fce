"""The contents of an exported file. The browser tests use one as a student would."""

import base64
import gzip
import json
import re

import pytest

import truedag as td
from truedag.cli import main
from truedag.explore import export
from truedag.explore.handlers import handle_request
from truedag.explore.requests import Request


@pytest.fixture(autouse=True)
def _use_the_smallest_grid(monkeypatch):
    monkeypatch.setattr(export, "_TIME_BUDGET", 0)
    monkeypatch.setattr(export, "_EXERCISE_COUNTS", {})
    monkeypatch.setattr(export, "MAX_REPLICATES", 40)


def decompress_json(text):
    return json.loads(gzip.decompress(base64.b64decode(text)))


def export_spec(source, directory):
    notes = export.export_lesson(str(source), str(path := directory / "lesson.html"))
    html = path.read_text("utf-8")
    assert not re.search(r'(src|href)="(?!data:)', html)
    return decompress_json(re.search(r'id="bundle">([^<]*)', html)[1])["lessons"][0], notes


def test_exported_rows_equal_the_live_rows(tmp_path):
    lesson, _ = export_spec("mediator", tmp_path)
    outline = lesson["outline"]
    for key, point in lesson["points"].items():
        size_index, *positions = map(int, key.split(","))
        params = {
            slider["name"]: slider["values"][position]
            for slider, position in zip(outline["sliders"], positions, strict=True)
        }
        for subset in decompress_json(point)["subsets"]:
            request = Request(
                text=lesson["text"],
                n=outline["sizes"][size_index],
                params=params,
                adjust=subset["candidate"]["adjusted"],
                replicates=40,
            )
            live = json.loads(handle_request("analysis", request, lambda fraction: None))
            assert subset["rows"][0] == live["panels"][0]["rows"][0] | {"term": ""}
            assert subset["candidate"]["diagram"] == live["candidates"][0]["diagram"]
    assert len(lesson["points"]) >= 4


def test_a_large_model_keeps_a_valid_set_and_names_what_was_left_out(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "MAX_TOGGLED_TERMS", 3)
    nodes = dict.fromkeys(("a", "b", "c", "d", "z"), "normal(0, 1)")
    nodes |= {"x": "z + normal(0, 1)", "y": "p * x + q * z + r * a + normal(0, 1)"}
    question = {"exposure": "x", "outcome": "y"}
    model = td.Model(nodes, params={"p": 1, "q": 1, "r": 1}, question=question, n=20)
    model.save(tmp_path / "large.toml")
    lesson, notes = export_spec(tmp_path / "large.toml", tmp_path)
    point = decompress_json(next(iter(lesson["points"].values())))
    assert point["analysis"]["nodes"] == ["a", "b", "z"]
    assert "c and d cannot be clicked" in notes[0]
    assert "r cannot be changed" in notes[1]


@pytest.mark.parametrize("file_name", ["lesson.txt", "missing/lesson.html"])
def test_an_invalid_output_path_is_refused(file_name, tmp_path):
    with pytest.raises(SystemExit) as exit_info:
        main(["explore", "collider", "--export", str(tmp_path / file_name)])
    assert exit_info.value.code == 2
    assert not list(tmp_path.iterdir())
