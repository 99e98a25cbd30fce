"""The answer key for a class, in which each student has a data set of their own."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from truedag.parallel import Workers, limit_blas_threads
from truedag.simulation.sampler import Sampler
from truedag.spec.limits import MAX_SEED, validate_integer
from truedag.spec.model import Spec
from truedag.study.analysis import resolve_study_size, run_analysis_plan
from truedag.study.evidence import EFFECT_TERM, collect_draws
from truedag.study.plan import plan_simulation
from truedag.study.runner import ReplicateRunner

MAX_DATASETS = 10_000


def assign_seeds(count: int, first_seed: int) -> dict[str, int]:
    """Return `count` file names, which sort in order, with consecutive seeds."""
    count = validate_integer("datasets", count, 1, MAX_DATASETS)
    width = max(2, len(str(count)))
    return {
        f"data_{index + 1:0{width}}.csv": (first_seed + index) % (MAX_SEED + 1)
        for index in range(count)
    }


def build_answer_key(spec: Spec, n: int, seeds: Mapping[str, int]) -> pd.DataFrame:
    """Tabulate each candidate's estimates in the data set of each seed.

    Parameters
    ----------
    spec : Spec
    n : int
        The rows in a data set.
    seeds : mapping of str to int
        The seed of each file.

    Returns
    -------
    pandas.DataFrame
        One row for each file, candidate and estimated quantity. The truth and the verdict come
        from one full study. With nothing to estimate, each file's row has the params' values.
    """
    if spec.question is None and not (spec.recover and spec.candidates):
        params = {f"param_{name}": str(value) for name, value in spec.params.items()}
        return pd.DataFrame({"file": name, "seed": seed, **params} for name, seed in seeds.items())
    with limit_blas_threads():
        return pd.DataFrame(_iterate_answers(Sampler(spec, n), seeds))


def _iterate_answers(sampler: Sampler, seeds: Mapping[str, int]) -> Iterator[dict[str, Any]]:
    spec, plan = sampler.spec, plan_simulation(sampler)
    replicates = resolve_study_size(spec, sampler.structure.n, None)[1]
    study = run_analysis_plan(sampler, plan, replicates, min(seeds.values()), Workers())
    truths = {EFFECT_TERM: study.truth.value} if study.truth else {}
    truths |= spec.recover
    for file, seed in seeds.items():
        runner = ReplicateRunner(sampler, plan.candidates, seed, tuple(spec.recover))
        estimates = runner.run(1, Workers(1))
        for result in study.candidates:
            for term, draws in collect_draws(estimates[result.name]).items():
                yield {
                    "file": file,
                    "seed": seed,
                    "candidate": result.name,
                    "formula": result.formula,
                    "verdict": result.verdict,
                    "term": term or "effect",
                    "truth": truths.get(term, np.nan),
                    **{key: getattr(draws, key)[0] for key in ("estimate", "se", "low", "high")},
                }
