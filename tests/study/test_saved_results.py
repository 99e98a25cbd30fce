import json
from pathlib import Path

import pytest
from pandas.testing import assert_frame_equal

import truedag as td

FORMAT_1 = Path(__file__).parents[1] / "format_1"
STUDIES = {
    "analysis": lambda: td.load("birth_weight").analyze(200, 50),
    "recovery": lambda: td.load("orchids").analyze(replicates=50),
    "sweep": lambda: td.load("collider").sweep({"n": [3, 50]}, replicates=50),
    "power": lambda: td.load("confounder").power(replicates=200),
}


@pytest.mark.parametrize("kind", STUDIES)
def test_a_result_reopens_whole(tmp_path, kind):
    result = STUDIES[kind]()
    result.save(tmp_path / "r.json")
    reopened = td.load_result(tmp_path / "r.json")
    assert (reopened, repr(reopened)) == (result, repr(result))
    assert_frame_equal(reopened.summary, result.summary)
    if isinstance(result, td.Analysis):
        assert_frame_equal(reopened.estimates, result.estimates)


def test_a_result_holds_all_that_is_needed_to_repeat_it():
    result = td.load("collider").set(effect=0.1).analyze(30, 40, seed=7)
    saved = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert {"truedag", "numpy"} <= saved["versions"].keys()
    assert (
        td.Model(**saved["spec"]).analyze(saved["n"], saved["replicates"], saved["seed"]) == result
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not a saved result"),
        ("[1]", "not a saved result"),
        ('{"format": 1, "kind": "analysis"}', "not a saved result"),
        ('{"format": 2}', "Upgrade truedag"),
    ],
)
def test_another_file_is_refused(tmp_path, text, message):
    (tmp_path / "r.json").write_text(text)
    with pytest.raises(td.TruedagError, match=message):
        td.load_result(tmp_path / "r.json")


@pytest.mark.parametrize(
    "damage",
    [
        lambda cells: cells.clear(),
        lambda cells: cells[0].update(settings=None),
        lambda cells: cells[0]["draws"][0]["se"].pop(),
    ],
)
def test_a_damaged_result_is_refused(tmp_path, damage):
    saved = json.loads((FORMAT_1 / "sweep.json").read_text("utf-8"))
    damage(saved["cells"])
    (tmp_path / "r.json").write_text(json.dumps(saved))
    with pytest.raises(td.TruedagError, match="not a saved result"):
        td.load_result(tmp_path / "r.json")


def test_a_spec_of_format_1_opens():
    """Never edit the files in format_1: every later version must open them."""
    model = td.load(FORMAT_1 / "spec.toml")
    assert model.effect().value == 0.5
    assert model.analyze()["adjusted"].valid


@pytest.mark.parametrize("kind", ["analysis", "sweep", "power"])
def test_a_result_of_format_1_opens_whole(tmp_path, kind):
    def is_contained(old, new):
        if isinstance(old, dict):
            return all(is_contained(value, new[key]) for key, value in old.items())
        if isinstance(old, list):
            return len(old) == len(new) and all(map(is_contained, old, new, strict=True))
        return old == new

    path = FORMAT_1 / f"{kind}.json"
    td.load_result(path).save(tmp_path / "again.json")
    assert is_contained(
        json.loads(path.read_text()), json.loads((tmp_path / "again.json").read_text())
    )
