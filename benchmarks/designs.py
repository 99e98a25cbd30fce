"""Matching, two-way fixed effects and multiple imputation, beside loops over R's packages."""

import time

from harness import Result, run_r_code, time_alternately

import truedag as td

QUESTION = {"exposure": "x", "outcome": "y"}
MATCHING = td.Model(
    {"z": "normal(0, 1)", "x": "bernoulli(logistic(0.5 * z))", "y": "normal(x + z, 1)"},
    question={**QUESTION, "population": "x == 1"},
    candidates={"it": {"formula": "y ~ x", "method": "matching", "propensity": "x ~ z"}},
)
MATCHING_LOOP = """
  z <- rnorm(500); x <- rbinom(500, 1, plogis(0.5 * z)); y <- rnorm(500, x + z)
  score <- glm.fit(cbind(1, z), x, family = binomial())$fitted.values
  w <- MatchIt::matchit(x ~ z, data.frame(x, z), distance = score, replace = TRUE)$weights
  weighted.mean(y[x == 1], w[x == 1]) - weighted.mean(y[x == 0], w[x == 0])
"""
PANEL = td.Model(
    {
        "adopter": {"equation": "bernoulli(0.5)", "per": "unit"},
        "level": {"equation": "normal(0, 1)", "per": "unit"},
        "x": "adopter * (time >= 5)",
        "y": "normal(x + level + 0.2 * time, 1)",
    },
    groups={"unit": {"size": 10, "series": True}},
    question=QUESTION,
    candidates={"it": {"formula": "y ~ x + C(unit) + C(time)", "se": "cluster(unit)"}},
)
PANEL_LOOP = """
  unit <- rep(1:50, each = 10); time <- rep(1:10, 50)
  x <- rbinom(50, 1, 0.5)[unit] * (time >= 5); y <- rnorm(500, x + rnorm(50)[unit] + 0.2 * time)
  demeaned <- fixest::demean(cbind(x, y), list(unit, time), nthreads = 1)
  fit <- .lm.fit(demeaned[, 1, drop = FALSE], demeaned[, 2])
  sqrt(sum(rowsum(demeaned[, 1] * fit$residuals, unit)^2)) / sum(demeaned[, 1]^2)
"""
IMPUTATION = td.Model(
    {
        "z": {"equation": "normal(0, 1)", "missing": "bernoulli(logistic(y - 1))"},
        "x": "normal(z, 1)",
        "y": "normal(0.5 * x + z, 1)",
    },
    question=QUESTION,
    candidates={"it": {"formula": "y ~ x + z", "missing": "impute"}},
)
IMPUTATION_LOOP = """
  z <- rnorm(500); x <- rnorm(500, z); y <- rnorm(500, 0.5 * x + z)
  z[runif(500) < plogis(y - 1)] <- NA
  imputed <- mice::mice(data.frame(x, z, y), m = 10, maxit = 1, method = "norm", printFlag = FALSE)
  for (copy in imputed$imp$z) .lm.fit(cbind(1, x, replace(z, is.na(z), copy)), y)
"""
R_PROGRAM = """
run <- function() {{ {body} }}
invisible(run())
cat(system.time(for (i in 1:{count}) run())[["elapsed"]] / {count})
"""


def compare_study(workload, model, replicate_count, peer="", loop=None, goal=None):
    def time_study(workers=None):
        start = time.perf_counter()
        model.analyze(500, replicate_count, seed=1, workers=workers)
        return (time.perf_counter() - start) / replicate_count

    def time_peer():
        return loop and run_r_code(R_PROGRAM.format(body=loop, count=3000 // goal))

    ours, one_thread, theirs = time_alternately(
        time_study, lambda: time_study(1), time_peer, rounds=2
    )
    return Result(f"{workload}, 500 rows", peer, ours, theirs, goal, "replicate", one_thread)


def run():
    did = PANEL.ask(candidates={"it": {"formula": "y ~ x", "method": "did"}})
    return [
        compare_study("propensity matching", MATCHING, 10_000, "R MatchIt", MATCHING_LOOP, 30),
        compare_study("two-way fixed effects", PANEL, 10_000, "R fixest", PANEL_LOOP, 50),
        compare_study("ten imputations", IMPUTATION, 5_000, "R mice", IMPUTATION_LOOP, 100),
        compare_study("did", did, 5_000),
        compare_study("rd: discontinuity.toml", td.load("discontinuity"), 2_000),
        compare_study("mediation: natural_effects.toml", td.load("natural_effects"), 2_000),
    ]
