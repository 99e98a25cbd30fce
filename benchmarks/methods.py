"""Whole analyses by each method, beside a loop over statsmodels or scikit-learn on arrays.

The loops draw the same model and give an estimate and, where the library has one, its error.
In large data sets, drawing the rows takes over a tenth of most loops' time, so that no fitter could
be ten times faster on one thread. Those sizes are shown without a goal.
"""

import numpy as np
import statsmodels.api as sm
from harness import Result, time_alternately, time_best_call
from sklearn.linear_model import Lasso, LassoCV
from statsmodels.sandbox.regression.gmm import IV2SLS

import truedag as td

SIZES = ((30, 3), (100, 5), (500, 3), (500, 10), (2_000, 50), (100_000, 3))  # rows and covariates
CELLS = 40_000_000  # covariates' values in one of our analyses, at most
MAX_SMALL_CELLS = 1_500  # covariates' values in one data set
PENALTY = 0.05
CONFOUNDER_COUNT = 3  # of the covariates confound; the others are noise


def build_model(covariates, method, **keys):
    names = [f"z{j}" for j in range(covariates)]
    causes, terms = " + ".join(names[:CONFOUNDER_COUNT]), " + ".join(names)
    nodes = dict.fromkeys(names, "normal(0, 1)")
    nodes |= {"x": f"normal(0.3 * ({causes}), 1)", "y": f"normal(x + 0.3 * ({causes}), 1)"}
    candidate = {"formula": f"y ~ x + {terms}", "method": method, **keys}
    if method in ("ipw", "aipw"):
        nodes["x"] = f"bernoulli(logistic(0.3 * ({causes})))"
        candidate["propensity"] = f"x ~ {terms}"
    if method == "ipw":
        candidate["formula"] = "y ~ x"
    if method == "iv":
        nodes |= {"w": "normal(0, 1)", "x": f"normal(w + 0.3 * ({causes}), 1)"}
        candidate["instruments"] = ["w"]
    return td.Model(nodes, question={"exposure": "x", "outcome": "y"}, candidates={"it": candidate})


def draw_data(rng, n, covariates, *, binary=False, instrument=0.0):
    z = rng.standard_normal((n, covariates))
    cause = 0.3 * z[:, :CONFOUNDER_COUNT].sum(1)
    x = 1.0 * (rng.logistic(cause) > 0) if binary else rng.normal(cause + instrument)
    return z, x, rng.normal(x + cause)


def build_design(*columns):
    return np.column_stack([np.ones(len(columns[0])), *columns])


def fit_ipw(rng, n, covariates):
    z, x, y = draw_data(rng, n, covariates, binary=True)
    score = sm.Logit(x, build_design(z)).fit(disp=0).predict()
    fit = sm.WLS(y, build_design(x), x / score + (1 - x) / (1 - score)).fit(cov_type="HC0")
    return fit.params[1], fit.bse[1]


def fit_aipw(rng, n, covariates):
    z, x, y = draw_data(rng, n, covariates, binary=True)
    score = sm.Logit(x, build_design(z)).fit(disp=0).predict()
    fit = sm.OLS(y, build_design(x, z)).fit()
    scores = fit.params[1] + fit.resid * (x / score - (1 - x) / (1 - score))
    return scores.mean(), scores.std() / n**0.5


def fit_iv(rng, n, covariates):
    w = rng.standard_normal(n)
    z, x, y = draw_data(rng, n, covariates, instrument=w)
    fit = IV2SLS(y, build_design(x, z), build_design(w, z)).fit()
    return fit.params[1], fit.bse[1], sm.OLS(x, build_design(w, z)).fit().tvalues[1] ** 2


def fit_stepwise(rng, n, covariates):
    z, x, y = draw_data(rng, n, covariates)

    def fit(kept):
        return sm.OLS(y, build_design(x, z[:, sorted(kept)])).fit()

    kept = set(range(covariates))
    current = fit(kept)
    while True:
        moves = ((fit(kept ^ {j}), j) for j in range(covariates))
        better, j = min(moves, key=lambda move: move[0].aic)
        if better.aic >= current.aic:
            return current.params[1], current.bse[1]
        current, kept = better, kept ^ {j}


def fit_lasso(rng, n, covariates, penalty=PENALTY):
    """The exposure is not penalised, so it is regressed out first."""
    z, x, y = draw_data(rng, n, covariates)
    both = np.column_stack([z / z.std(0), y])
    slopes = np.linalg.lstsq(build_design(x), both)[0]
    residuals = both - build_design(x) @ slopes
    fit = (LassoCV(cv=10) if penalty == "cv" else Lasso(penalty)).fit(
        residuals[:, :-1], residuals[:, -1]
    )
    return slopes[1, -1] - slopes[1, :-1] @ fit.coef_


COMPARISONS = {
    "ipw": ("statsmodels", fit_ipw, {"method": "ipw"}),
    "aipw": ("statsmodels", fit_aipw, {"method": "aipw"}),
    "iv": ("statsmodels", fit_iv, {"method": "iv"}),
    "stepwise": ("statsmodels", fit_stepwise, {"method": "stepwise"}),
    "lasso": ("scikit-learn", fit_lasso, {"method": "lasso", "penalty": PENALTY}),
    "lasso by cv": ("scikit-learn", lambda *size: fit_lasso(*size, "cv"), {"method": "lasso"}),
}


def time_study(study, n, replicates, workers=None):
    return lambda: (
        time_best_call(lambda: study.analyze(n, replicates, seed=1, workers=workers), 1)
        / replicates
    )


def time_peer(loop, n, covariates):
    rng = np.random.default_rng(1)
    count = int(np.clip(0.2 / time_best_call(lambda: loop(rng, n, covariates), 1), 1, 200))
    return lambda: (
        time_best_call(lambda: [loop(rng, n, covariates) for _ in range(count)], 1) / count
    )


def run():
    results = []

    def add_result(workload, study, n, replicates, peer="", loop=lambda: None, goal=None):
        timers = time_study(study, n, replicates), time_study(study, n, replicates, 1), loop
        both, one, time = time_alternately(*timers, rounds=5 if goal else 1)
        results.append(Result(workload, peer, both, time, goal, "replicate", one))

    for name, (peer, loop, keys) in COMPARISONS.items():
        for n, covariates in SIZES:
            replicates = min(CELLS // (n * covariates), 4_000)
            workload = f"{name}: {n:,} rows, {covariates} covariates"
            timer = time_peer(loop, n, covariates)
            goal = 10 if n * covariates <= MAX_SMALL_CELLS else None
            add_result(workload, build_model(covariates, **keys), n, replicates, peer, timer, goal)
    add_result("screen: 500 rows, 10 covariates", build_model(10, "screen"), 500, 2_000)
    for name in ("bma", "bayes_lasso", "horseshoe"):
        for covariates, replicates in ((3, 500), (10, 130), (50, 8)):
            add_result(
                f"{name}: 500 rows, {covariates} covariates",
                build_model(covariates, name),
                500,
                replicates,
            )
    for name, example, candidate in (
        ("frontdoor", "front_door", "front_door"),
        ("latent_mean", "schools", "latent_mean"),
        ("occupancy", "occupancy", "model"),
    ):
        study = td.load(example)
        study = study.ask(candidates={name: study.to_dict()["candidates"][candidate]})
        add_result(f"{name}: {example}.toml", study, None, 2_000)
    return results
