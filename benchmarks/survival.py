"""Survival studies beside loops over R's survival package, and single fits to large tables."""

import time

import numpy as np
import pandas as pd
from harness import Result, run_r_code, time_alternately, time_best_call

import truedag as td

MODEL = td.Model(
    {
        "z": "normal(0, 1)",
        "x": "bernoulli(logistic(z))",
        "t": {
            "equation": "weibull_ph(0.1 * exp(-0.5 * x + 0.7 * z), 1.5)",
            "censor": "min(exponential(20), 8)",
        },
    },
    question={"exposure": "x", "outcome": "t"},
    seed=1,
)
R_LOOP = """
library(survival)
control <- coxph.control()
elapsed <- system.time(for (i in 1:{count}) {{
  z <- rnorm({n}); x <- rbinom({n}, 1, plogis(z))
  t <- (rexp({n}) / (0.1 * exp(-0.5 * x + 0.7 * z)))^(1 / 1.5); limit <- pmin(rexp({n}, 0.05), 8)
  y <- cbind(pmin(t, limit), t <= limit)
  for (X in list(cbind(x + 0), cbind(x, z)))
    coxph.fit(X, y, NULL, NULL, NULL, control, NULL, "efron", NULL, resid = FALSE)
}})[["elapsed"]]
cat(elapsed / {count})
"""


def compare_cox_study(n, replicate_count, goal=None):
    def time_study(workers=None):
        start = time.perf_counter()
        MODEL.analyze(n, replicate_count, candidates=["t ~ x", "t ~ x + z"], workers=workers)
        return (time.perf_counter() - start) / replicate_count

    code = R_LOOP.format(n=n, count=replicate_count // 20)
    ours, one_thread, theirs = time_alternately(
        time_study, lambda: time_study(1), lambda: run_r_code(code), rounds=2
    )
    return Result(
        f"two Cox models, {n:,} rows", "R coxph.fit", ours, theirs, goal, "replicate", one_thread
    )


def time_single_fit(n):
    rng = np.random.default_rng(1)
    x, z, age = rng.normal(size=(3, n))
    times = rng.exponential(np.exp(0.5 * x - 0.7 * z))
    frame = pd.DataFrame(
        {"x": x, "z": z, "age": age, "t": np.minimum(times, 2), "event": times < 2}
    )
    seconds = time_best_call(lambda: td.fit("Surv(t, event) ~ x + z + age", frame), repeats=1)
    return Result(f"one Cox fit, {n:,} rows", "", seconds, None)


def run():
    return [
        compare_cox_study(500, 20_000, 10),
        compare_cox_study(5_000, 2_000),
        *map(time_single_fit, (100_000, 1_000_000)),
    ]
