"""How reliable the advice is, how often a sound candidate is flagged, and what repairs cost."""

import sys
import time
from pathlib import Path
from statistics import median, quantiles

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from helpers.random_studies import RandomStudy, check_advice

import truedag as td
from truedag.parallel import Workers, limit_blas_threads
from truedag.simulation.sampler import Sampler
from truedag.study.analysis import run_analysis_plan
from truedag.study.plan import plan_simulation

FIRST_SEED, MODEL_COUNT, REPLICATES = 10_000, 1_000, 1_000
SOUND_STUDY_COUNT = 20_000
TIMED_MODEL_COUNT = 100


def build_row(measure, count, total):
    return {"measure": measure, "result": f"{count:,} of {total:,}"}


def measure_advice():
    outcomes = [
        check_advice(FIRST_SEED + index, REPLICATES) | {"record": None}
        for index in range(MODEL_COUNT)
    ]
    uses = [item["is_confirmed"] for item in outcomes if item["has_use"]]
    reachable = [
        item["has_suggestion"]
        for item in outcomes
        if item["needs_repair"] and (item["has_suggestion"] or item["is_confirmed"])
    ]
    yield build_row("a `Use:` is not sound on another seed", uses.count(False), len(uses))
    yield build_row(
        "a repair is found, where one is known to exist", sum(reachable), len(reachable)
    )


def measure_false_flags():
    """Run studies of an exactly unbiased estimator whose truth is simulated."""
    model = td.Model({"z": "normal()", "x": "bernoulli(0.5)", "y": "x * (1 + z) + normal()"})
    sampler = Sampler(model.ask("x", "y", candidates=["y ~ x"]).spec, 40)
    plan, flagged, retested = plan_simulation(sampler), 0, 0
    for seed in range(SOUND_STUDY_COUNT):
        (result,) = run_analysis_plan(sampler, plan, 100, seed, Workers(1), repair=False).candidates
        flagged += bool(result.biased or (result.limit is not None and result.faults))
        retested += abs(result.bias) > 3.6 * result.bias_mcse
    yield build_row(
        "a sound candidate passes the first test of bias",
        SOUND_STUDY_COUNT - retested,
        SOUND_STUDY_COUNT,
    )
    yield build_row("a sound candidate is flagged as biased", flagged, SOUND_STUDY_COUNT)


def measure_cost():
    """Time whole analyses against their replicates and truth alone, in CPU seconds."""
    ratios = []
    for index in range(TIMED_MODEL_COUNT):
        spec = RandomStudy(FIRST_SEED + index).build_model().spec
        durations = []
        for preview in (True, True, False):  # the first run loads modules and fills caches
            start, sampler = time.process_time(), Sampler(spec, spec.n)
            run_analysis_plan(
                sampler, plan_simulation(sampler), 2_000, index, Workers(1), preview=preview
            )
            durations.append(time.process_time() - start)
        ratios.append(durations[2] / durations[1] - 1)
    summary = (
        f"median {median(ratios):.1f}, 90th percentile {quantiles(ratios, n=10)[-1]:.1f}, maximum "
        f"{max(ratios):.1f}"
    )
    yield {"measure": "cost of limits and repairs, in studies", "result": summary}
    yield build_row(
        "that cost is over four studies", sum(ratio > 4 for ratio in ratios), len(ratios)
    )


def run():
    with limit_blas_threads():
        return [*measure_advice(), *measure_false_flags(), *measure_cost()]
