"""Large real tables, from the file to the answer, beside pandas with statsmodels."""

import tempfile
from pathlib import Path

import pandas as pd
import statsmodels.formula.api as smf
from harness import Result, time_best_call

import truedag as td

WORLD = td.Model(
    nodes={
        "a": "normal(0, 1)",
        "b": "lognormal(0, 0.5)",
        "soil": 'categorical(["clay", "loam", "sand"], [0.3, 0.3, 0.4])',
        "x": "bernoulli(logistic(a + 0.3 * b))",
        "m": "normal(x, 1)",
        "y": 'normal(m + a + b + (soil == "sand"), 1)',
    },
    question={"exposure": "x", "outcome": "y"},
)
GRAPH = td.Model.from_spec(WORLD.graph)
LINEAR, LOGISTIC = "y ~ x + a + b + soil", "x ~ a + b + soil"


def _at_size(rows, path):
    WORLD.sample(rows, seed=1).to_csv(path, index=False)
    peer, size = "pandas and statsmodels", f"CSV of {rows:,} rows"
    pairs = {
        "least squares": (
            lambda: td.fit(LINEAR, path).se,
            lambda: smf.ols(LINEAR, pd.read_csv(path)).fit().bse,
        ),
        "logistic regression": (
            lambda: td.fit(LOGISTIC, path).se,
            lambda: smf.logit(LOGISTIC, pd.read_csv(path)).fit(disp=0).bse,
        ),
    }
    for name, (ours, theirs) in pairs.items():
        yield Result(f"{size}: {name}", peer, time_best_call(ours, 2), time_best_call(theirs, 2))
    for name in ("fit", "test", "calibrate"):
        work = getattr(GRAPH, name)
        yield Result(f"{size}: {name}", "", time_best_call(lambda work=work: work(path), 1), None)


def run():
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "data.csv")
        return [result for rows in (100_000, 1_000_000) for result in _at_size(rows, path)]
