"""Studies with generalized and crossed mixed models, beside MCPower and loops over lme4."""

import time
from functools import partial

from compiled_engine import MCPower, build_model, build_peer, compare_calls
from harness import Result, run_r_code, time_best_call

import truedag as td

QUESTION = {"exposure": "x", "outcome": "y"}
R_LOOP = """
suppressMessages(library(lme4))
g <- rep(1:30, each = 20); item <- rep(1:20, 30)
fit_once <- function() {{
  x <- rbinom(600, 1, 0.5)
  eta <- 0.3 * x + rnorm(30, 0, 0.6)[g] + {eta}
  y <- {response}
  suppressMessages(suppressWarnings({call}))
}}
invisible(fit_once())
cat(system.time(for (i in 1:8) fit_once())[["elapsed"]] / 8)
"""
# The formula's random terms, and what they add to the linear predictor here and in R.
STRUCTURES = {
    "random intercept": ("(1 | g)", "0", "0"),
    "random slope": ("(1 + x | g)", "slope * x", "rnorm(30, 0, 0.5)[g] * x"),
    "crossed intercepts": ("(1 | g) + (1 | item)", "ease", "rnorm(20, 0, 0.5)[item]"),
    "crossed slopes": (
        "(1 + x | g) + (1 | item)",
        "slope * x + ease",
        "rnorm(30, 0, 0.5)[g] * x + rnorm(20, 0, 0.5)[item]",
    ),
}


def compare_study(structure, is_logistic, replicate_count):
    random_terms, addend, r_addend = STRUCTURES[structure]
    eta, formula = f"0.3 * x + level + {addend}", f"y ~ x + {random_terms}"
    effects = {"level": (0.6, "g"), "slope": (0.5, "g"), "ease": (0.5, "item")}
    nodes = {
        name: {"equation": f"normal(0, {sd})", "per": group, "latent": True}
        for name, (sd, group) in effects.items()
        if name in eta
    }
    nodes |= {
        "x": "bernoulli(0.5)",
        "y": f"bernoulli(logistic({eta}))" if is_logistic else f"normal({eta}, 1)",
    }
    groups = {"g": {"size": 20}, "item": {"count": 20, "crossed": True}}
    model = td.Model(
        nodes, groups=groups, question=QUESTION, candidates={"mixed": formula}, n=600, seed=1
    )
    model.analyze(replicates=20)
    start = time.perf_counter()
    model.analyze(replicates=replicate_count)
    ours = (time.perf_counter() - start) / replicate_count
    response = "rbinom(600, 1, plogis(eta))" if is_logistic else "rnorm(600, eta)"
    call = f"glmer({formula}, family = binomial)" if is_logistic else f"lmer({formula})"
    theirs = run_r_code(R_LOOP.format(eta=r_addend, response=response, call=call))
    return Result(
        f"{'logistic' if is_logistic else 'linear'}, {structure}",
        "R lme4",
        ours,
        theirs,
        unit="replicate",
    )


def time_power_search():
    model = td.Model(
        {
            "x": {"equation": "bernoulli(0.5)", "per": "clinic"},
            "u": {"equation": "normal(0, 0.8)", "per": "clinic", "latent": True},
            "y": "bernoulli(logistic(-1 + 0.6 * x + u))",
        },
        groups={"clinic": {"size": 25}},
        question=QUESTION,
        candidates={"glmm": "y ~ x + (1 | clinic)"},
        n=1000,
        seed=1,
    )
    seconds = time_best_call(lambda: model.power(over="clinic"), repeats=1)
    return Result("power search, binary trial, from 40 clusters of 25", "", seconds, None)


def compare_compiled_engine(replicate_count=2000):
    workload, quiet = ("logit", 600, 3, True), {"progress_callback": False, "verbose": False}
    ours = partial(build_model(*workload).analyze, replicates=replicate_count)
    theirs = MCPower and partial(
        build_peer(*workload).find_power, 600, n_sims=replicate_count, **quiet
    )
    return compare_calls("logistic, random intercept, 600 x 3", ours, theirs, 4, replicate_count, 3)


def run():
    return [
        compare_compiled_engine(),
        compare_study("random intercept", True, 4000),
        compare_study("random slope", True, 1000),
        compare_study("crossed intercepts", True, 500),
        compare_study("crossed intercepts", False, 1000),
        compare_study("crossed slopes", False, 500),
        time_power_search(),
    ]
