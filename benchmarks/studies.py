"""Whole studies, from the spec to the verdicts, against each peer's plain loop.

A peer's loop draws the same variables, fits the same candidates and keeps their coefficients. It
finds no truth, standardises nothing and judges nothing; our time includes all of that.
"""

from pathlib import Path

import numpy as np
import statsmodels.api as sm
from harness import Result, run_r_code, time_alternately, time_best_call

import truedag as td

SPECS = Path(__file__).resolve().parent / "specs"

R_LOOP = """
suppressMessages(library({package}))
one <- function() {{ {body} }}
loop <- function() for (i in 1:{count}) one()
set.seed(1); invisible(one())
cat(min(replicate(3, system.time(loop())[["elapsed"]])) / {count})
"""

LM_FIT = """
x <- rnorm(100); y <- rnorm(100, 0.75 * x); z <- rnorm(100, 0.75 * x + 0.75 * y)
lapply(list(cbind(1, x), cbind(1, z), cbind(1, x, z)), function(design) {
  fit <- .lm.fit(design, y); k <- ncol(design)
  c(fit$coefficients, sqrt(diag(chol2inv(fit$qr, k)) * sum(fit$residuals^2) / (100 - k)))
})
"""

GLM_FIT = """
age <- rnorm(500); income <- rnorm(500)
treated <- rbinom(500, 1, plogis(0.8 * age - 0.5 * income)); marker <- rnorm(500, 0.5 * treated)
ill <- rbinom(500, 1, plogis(-0.5 + 0.7 * treated + 0.6 * age + 0.4 * income + 0.3 * marker))
design <- cbind(1, treated, age, income, marker)
lapply(2:5, function(k) {
  fit <- glm.fit(design[, 1:k], ill, family = binomial())
  c(fit$coefficients, sqrt(diag(chol2inv(fit$qr$qr, k))))
})
"""

GAM = """
trend <- as.numeric(arima.sim(list(ar = 0.7), 100)) * sqrt(1 - 0.7^2)
rainfall <- rnorm(100); time <- 1:100; counts <- rpois(100, exp(1 + 0.4 * rainfall + 0.8 * trend))
list(coef(glm(counts ~ rainfall, family = poisson())),
     coef(gam(counts ~ rainfall + s(time, k = 30), family = poisson(), method = "REML")))
"""

LMER = """
school <- rep(1:1000, each = 2); climate <- rnorm(1000, 0, 3)[school]
x <- rnorm(2000, climate); y <- rnorm(2000, 1.5 * climate - 0.5 * x)
between <- colMeans(matrix(x, 2))[school]; within <- x - between
fixef(suppressMessages(lmer(y ~ within + between + (1 | school))))
"""

LMER_SLOPES = """
school <- rep(1:30, each = 20); x <- rnorm(600)
y <- rnorm(600, rnorm(30)[school] + rnorm(30, 0.5, 0.5)[school] * x)
fixef(suppressWarnings(suppressMessages(lmer(y ~ x + (1 + x | school)))))
"""

BETAREG = """
z <- rnorm(200); x <- rnorm(200, 0.5 * z); mean <- plogis(-0.3 + 0.4 * x + 0.3 * z)
share <- rbeta(200, 20 * mean, 20 * (1 - mean))
list(coef(betareg(share ~ x)), coef(betareg(share ~ x + z)))
"""


def r_loop(body, count, package="stats"):
    return lambda: run_r_code(R_LOOP.format(body=body, count=count, package=package))


def python_loop(one, count):
    rng = np.random.default_rng(1)
    return lambda: time_best_call(lambda: [one(rng) for _ in range(count)], 3) / count


def statsmodels_ols(rng):
    x = rng.normal(size=100)
    y = rng.normal(0.75 * x)
    z = rng.normal(0.75 * x + 0.75 * y)
    designs = (np.column_stack([np.ones(100), *columns]) for columns in ([x], [z], [x, z]))
    return [(fit.params, fit.bse) for fit in (sm.OLS(y, design).fit() for design in designs)]


def statsmodels_logit(rng):
    def bernoulli(eta):
        return (rng.random(500) < 1 / (1 + np.exp(-eta))) * 1.0

    age, income = rng.normal(size=(2, 500))
    treated = bernoulli(0.8 * age - 0.5 * income)
    marker = rng.normal(0.5 * treated)
    ill = bernoulli(-0.5 + 0.7 * treated + 0.6 * age + 0.4 * income + 0.3 * marker)
    design = np.column_stack([np.ones(500), treated, age, income, marker])
    fits = (sm.Logit(ill, design[:, :k]).fit(disp=0) for k in range(2, 6))
    return [(fit.params, fit.bse) for fit in fits]


def study(name, workers=None, **size):
    """A timer of seconds a replicate, as are the loops above."""
    model = td.load(SPECS / f"{name}.toml")
    replicates = model.analyze(seed=1, **size).to_dict()["replicates"]
    return lambda: (
        time_best_call(lambda: model.analyze(seed=1, workers=workers, **size), 3) / replicates
    )


def large_least_squares(n=1_000_000, replicates=20):
    """On one thread, against the three normal draws a row that no simulation can do without."""
    rng = np.random.Generator(np.random.SFC64(1))
    draws = time_best_call(lambda: [rng.standard_normal(n) for _ in range(3)])
    ours = study("collider", 1, n=n, replicates=replicates)()
    workload = f"least squares on {n:,} rows, one thread"
    return Result(workload, "the draws alone", ours, draws, 1 / 2.5, "replicate", ours)


def run():
    def against(workload, name, *peers):
        ours, one_thread, *times = time_alternately(
            study(name), study(name, 1), *(p[1] for p in peers)
        )
        return [
            Result(workload, peer, ours, theirs, goal, "replicate", one_thread)
            for (peer, _, goal), theirs in zip(peers, times, strict=True)
        ]

    return [
        *against(
            "least squares",
            "collider",
            ("R .lm.fit", r_loop(LM_FIT, 5000), 15),
            ("statsmodels OLS", python_loop(statsmodels_ols, 500), 100),
        ),
        large_least_squares(),
        *against(
            "logistic regression",
            "logistic",
            ("R glm.fit", r_loop(GLM_FIT, 200), 20),
            ("statsmodels Logit", python_loop(statsmodels_logit, 100), 25),
        ),
        *against("Poisson with a smooth", "ar_trend", ("R mgcv", r_loop(GAM, 30, "mgcv"), 50)),
        *against("random intercepts", "schools", ("R lme4", r_loop(LMER, 30, "lme4"), 150)),
        *against("random slopes", "slopes", ("R lme4", r_loop(LMER_SLOPES, 30, "lme4"), None)),
        *against("beta regression", "shares", ("R betareg", r_loop(BETAREG, 30, "betareg"), None)),
    ]
