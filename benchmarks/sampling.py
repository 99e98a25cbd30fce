"""One large data set, as a DataFrame and as a file, and the command's start-up."""

import random
import subprocess
import sys
import tempfile
import warnings
from importlib.util import find_spec

import numpy as np
import pandas as pd
from harness import Result, time_alternately, time_best_call

import truedag as td

NODES, ROWS = 50, 200_000


def generate_weights(count):
    """weights[parent, child], with three parents a node."""
    rng, weights = random.Random(1), np.zeros((count, count))
    for child in range(count):
        for parent in rng.sample(range(child), min(child, 3)):
            weights[parent, child] = round(rng.uniform(0.2, 0.5), 2)
    return weights


def build_linear_model(weights):
    def format_equation(column):
        return " + ".join([*(f"{w} * v{i}" for i, w in enumerate(column) if w), "normal(0, 1)"])

    return td.Model(
        {f"v{i}": format_equation(column) for i, column in enumerate(weights.T)}, seed=1
    )


def sample_with_numpy(weights):
    rng, data = np.random.default_rng(1), {}
    for i, column in enumerate(weights.T):
        parents = (column[j] * data[f"v{j}"] for j in np.flatnonzero(column))
        data[f"v{i}"] = sum(parents) + rng.normal(0, 1, ROWS)
    return pd.DataFrame(data)


def time_sempler(weights):
    if not find_spec("sempler"):
        return None
    with warnings.catch_warnings(action="ignore"):  # about an optional link to R
        import sempler

    model = sempler.LGANM(weights, np.zeros(NODES), np.ones(NODES))
    return time_best_call(lambda: model.sample(ROWS))


def simulate_with_loop(steps):
    rng, y, series = np.random.default_rng(1), 0.0, []
    for x in rng.normal(size=steps):
        y = rng.poisson(np.exp(0.3 * x + 0.4 * np.log(1 + y)))
        series.append(y)
    return series


def time_python(*arguments):
    command = [sys.executable, *arguments]
    return time_best_call(lambda: subprocess.run(command, check=True, capture_output=True))


def run():
    weights = generate_weights(NODES)
    model = build_linear_model(weights)
    ours, single_threaded, sempler, numpy = time_alternately(
        lambda: time_best_call(lambda: model.sample(ROWS)),
        lambda: time_best_call(lambda: model.sample(ROWS, workers=1)),
        lambda: time_sempler(weights),
        lambda: time_best_call(lambda: sample_with_numpy(weights)),
    )
    peers = {"sempler": sempler, "NumPy by hand": numpy}
    counts = td.Model({"x": "normal()", "y": "poisson(exp(0.3 * x + 0.4 * log(1 + lag(y))))"})
    with tempfile.TemporaryDirectory() as directory:
        to_csv = time_python(
            "-m", "truedag", "sample", "collider", "--n=2000000", f"-o{directory}/d.csv"
        )
    return [
        *(
            Result(
                f"sample {ROWS:,} rows of {NODES} nodes",
                peer,
                ours,
                theirs,
                2,
                "call",
                single_threaded,
            )
            for peer, theirs in peers.items()
        ),
        Result(
            "sample a series of 100,000 counts with feedback",
            "a Python loop",
            time_best_call(lambda: counts.sample(100_000)),
            time_best_call(lambda: simulate_with_loop(100_000)),
        ),
        Result("`truedag sample`, 2,000,000 rows to CSV", "", to_csv, None),
        Result(
            "`truedag analyze collider`, start to exit",
            "import statsmodels.api",
            time_python("-m", "truedag", "analyze", "collider"),
            time_python("-c", "import statsmodels.api"),
            goal=1,
        ),
    ]
