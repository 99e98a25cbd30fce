"""The worked example of docs/architecture.md, applied to a copy of the package."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import truedag

PAGE = (Path(__file__).parents[1] / "docs/architecture.md").read_text("utf-8")
ADDITION = re.compile(r"```py\n# (\S+\.py)(?:, after: (.*))?\n((?s:.*?))```")


FIT_SCRIPT = """
import json, truedag as td
model = td.load("new.toml")
data = model.sample(4000, seed=1)
fit = td.fit("y ~ x", data, family="inverse_gaussian")
print(json.dumps({
    "difference": data.groupby("x").y.mean().diff().iloc[1],
    "estimate": model.fit(data)["new"].estimate,
    "means": data.groupby("x").y.mean().tolist(),
    "predictions": fit.predict({"x": [0, 1]})["mean"].tolist(),
    "dropped_terms": len(fit.drop1()),
}))
"""


@pytest.fixture(scope="module")
def run_extended(tmp_path_factory):
    """Return a function that runs Python with the extended package, and parses its JSON."""
    directory = tmp_path_factory.mktemp("extended")
    package = shutil.copytree(Path(truedag.__file__).parent, directory / "truedag")
    for file, marker, code in ADDITION.findall(PAGE):
        path = package / file
        if marker:
            code = path.read_text("utf-8").replace(marker, f"{marker}\n{code},", 1)
        path.write_text(code, "utf-8")
    (directory / "new.toml").write_text(re.search(r"(?s)```text\n(.*?)```", PAGE)[1])
    environment = os.environ | {"PYTHONPATH": str(directory)}
    return lambda *arguments: json.loads(
        subprocess.check_output([sys.executable, *arguments], cwd=directory, env=environment)
    )


def test_a_new_distribution_family_and_estimator_are_analyzed(run_extended):
    result = run_extended("-m", "truedag", "analyze", "new.toml", "--seed=1", "--json")
    (new,) = result["candidates"]
    assert (result["truth"]["value"], result["truth"]["exact"]) == (0.5, True)
    assert (new["verdict"], new["family"]) == ("sound", "inverse_gaussian")
    assert new["model_se"] == pytest.approx(3 * new["empirical_se"], rel=0.1)


def test_a_new_family_fits_real_data_predicts_and_drops_terms(run_extended):
    result = run_extended("-c", FIT_SCRIPT)
    # A saturated GLM reproduces the mean of each group.
    assert result["estimate"] == pytest.approx(result["difference"])
    assert result["predictions"] == pytest.approx(result["means"])
    assert result["dropped_terms"] >= 1
