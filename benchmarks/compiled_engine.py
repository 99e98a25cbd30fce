"""Whole studies beside MCPower, a threaded Rust engine, and GEE beside geepack.

Both MCPower and truedag use every core. The model has a Bernoulli exposure with the coefficient
0.3 and independent normal covariates with 0.2 each; groups have 20 rows.
"""

import time
from functools import partial

from harness import Result, run_r_code, time_alternately

import truedag as td

try:
    from mcpower import MCPower
except ImportError:
    MCPower = None

# Label, family, rows, predictors, whether there is a random intercept, and the goal.
WORKLOADS = (
    ("Gaussian", "ols", 100, 3, False, 2),
    ("Gaussian", "ols", 1_000, 5, False, 1.5),
    ("Gaussian", "ols", 500, 20, False, 1.5),
    ("logistic", "logit", 100, 3, False, 2),
    ("logistic", "logit", 500, 3, False, 2),
    ("logistic", "logit", 2_000, 10, False, 1.5),
    ("Poisson", "poisson", 500, 3, False, 2.5),
    ("random intercept", "lme", 600, 3, True, 2),
)
OUTCOMES = {
    "ols": "{} + normal()",
    "lme": "{} + normal()",
    "logit": "bernoulli(logistic(-0.847 + {}))",
    "poisson": "poisson(exp(0.693 + {}))",
}
GEEPACK = """
library(geepack)
id <- rep(1:30, each = 20)
seconds <- system.time(for (i in 1:100) {
  x <- rbinom(600, 1, 0.5); z <- rnorm(600)
  y <- rbinom(600, 1, plogis(-0.847 + 0.3 * x + 0.2 * z + rnorm(30, 0, 0.5)[id]))
  geese.fit(cbind(1, x, z), y, id, family = binomial(), corstr = "exchangeable")
})[["elapsed"]]
cat(seconds / 100)
"""


def list_effects(predictor_count):
    return {"x": 0.3} | {f"z{i}": 0.2 for i in range(1, predictor_count)}


def build_formula(effects, has_random_intercept):
    return "y ~ " + " + ".join([*effects, *["(1 | g)"] * has_random_intercept])


def build_model(family, row_count, predictor_count, has_groups, **candidate):
    effects = list_effects(predictor_count)
    nodes = dict.fromkeys(effects, "normal()") | {"x": "bernoulli(0.5)"}
    terms = [f"{value} * {name}" for name, value in effects.items()]
    if has_groups:
        nodes["u"] = {"equation": "normal(0, 0.5)", "per": "g", "latent": True}
        terms.append("u")
    nodes["y"] = OUTCOMES[family].format(" + ".join(terms))
    formula = build_formula(effects, has_groups and not candidate)
    return td.Model(
        nodes=nodes,
        groups={"g": {"size": 20}} if has_groups else {},
        question={"exposure": "x", "outcome": "y"},
        candidates={"adjusted": {"formula": formula, **candidate}},
        n=row_count,
        seed=1,
    )


def build_peer(family, row_count, predictor_count, has_groups):
    effects = list_effects(predictor_count)
    peer = MCPower(build_formula(effects, has_groups), family=family)
    peer.set_variable_type("x=binary").set_effects(effects)
    if family == "logit":
        peer.set_baseline_probability(0.3)
    if family == "poisson":
        peer.set_baseline_rate(2.0)
    if has_groups:
        peer.set_cluster("g", ICC=0.2, n_clusters=row_count // 20)
    return peer


def measure_seconds(function, count=1, clock=time.perf_counter):
    if function is None:
        return None
    start = clock()
    function()
    return (clock() - start) / count


def compare_calls(label, ours, theirs, goal, count, rounds):
    calls = (ours, theirs, partial(ours, workers=1))
    times = time_alternately(
        *(partial(measure_seconds, call, count) for call in calls), rounds=rounds
    )
    unit = "replicate" if count > 1 else "call"
    return Result(label, "MCPower", times[0], times[1], goal, unit, times[2])


def run():
    results, quiet = [], {"progress_callback": False, "verbose": False}
    for label, *workload, goal in WORKLOADS:
        model, (_, row_count, predictor_count, _) = build_model(*workload), workload
        # The largest workloads would take a minute at 20,000 replicates.
        for count in (2_000, 20_000)[: 1 + (row_count * predictor_count <= 2_000)]:
            ours = partial(model.analyze, replicates=count)
            theirs = MCPower and partial(
                build_peer(*workload).find_power, row_count, n_sims=count, **quiet
            )
            name = f"{label}, {row_count:,} x {predictor_count}, {count:,} replicates"
            results.append(
                compare_calls(name, ours, theirs, goal, count, 3 if count < 9_000 else 2)
            )
    for label, family, to_size in (("Gaussian", "ols", 600), ("logistic", "logit", 2_400)):
        ours = partial(build_model(family, 200, 3, False).power, replicates=2_000)
        search = {"target_test": "x", "from_size": to_size // 6, "to_size": to_size}
        theirs = MCPower and partial(
            build_peer(family, 200, 3, False).find_sample_size, n_sims=2_000, **search, **quiet
        )
        results.append(compare_calls(f"sample size, {label}", ours, theirs, None, 1, 2))
    study = partial(build_model("logit", 600, 2, True, method="gee", cluster="g").analyze)
    ours, one_thread = time_alternately(
        *(partial(measure_seconds, partial(study, workers=count), 2_000) for count in (None, 1)),
        rounds=3,
    )
    label, peer = "GEE, binary, 30 clusters of 20", "geepack::geese.fit, one core"
    return [*results, Result(label, peer, ours, run_r_code(GEEPACK), 100, "replicate", one_thread)]
