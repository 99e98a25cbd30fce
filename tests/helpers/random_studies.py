"""Random studies for testing advice: modifiers, deterministic nodes, calendar terms and dropout.

The truth comes from evaluating the equations as Python with NumPy, which shares no code with the
package. Each study also knows a reference analysis, written from the outcome's own terms.
"""

import math
import random

import numpy as np
from helpers.estimand_oracle import RandomEstimand

import truedag as td
from truedag.parallel import Workers
from truedag.simulation.sampler import Sampler
from truedag.study.analysis import run_analysis_plan
from truedag.study.plan import plan_simulation

ROW_COUNT = 360
SERIES_LENGTH = 6


class RandomStudy:
    """A model of x and y with up to four covariates, and one or two arbitrary candidates."""

    def __init__(self, seed):
        self.seed, self.rng = seed, random.Random(seed)
        self.equations, self.keys, self.features, self.select = {}, {}, set(), None
        covariates = self._add_covariates()
        is_panel, is_clustered = self._draw_feature("dropout", 0.15), False
        if not is_panel:
            is_clustered = self._draw_feature("clusters", 0.15)
        self.groups = (
            {"id": {"size": SERIES_LENGTH, "series": is_panel}} if is_panel or is_clustered else {}
        )
        x_terms = [name for name in covariates if self.rng.random() < 0.6]
        y_terms = ["x", *(name for name in covariates if self.rng.random() < 0.7)]
        if self._draw_feature("calendar", 0.2):
            self.equations["month"] = "time % 3" if is_panel else "time % 12"
            season = f"sin(2 * pi * time / {3 if is_panel else 12})"
            x_terms, y_terms = [*x_terms, season], [*y_terms, season]
        if self._draw_feature("modification", 0.5):
            y_terms.append(f"x * {self.rng.choice(covariates)}")
        if self._draw_feature("curve", 0.25):
            y_terms.append(self.rng.choice(["a * a", "tanh(a)", "abs(a)"]))
        self.is_binary_exposure = self.rng.random() < 0.6
        self.equations["x"] = self._format_draw(x_terms, self.is_binary_exposure)
        reference_terms, is_binary_outcome = (
            list(y_terms),
            self._draw_feature("binary outcome", 0.2),
        )
        if self._draw_feature("mediator", 0.25):
            self.equations["m"] = self._format_draw(["x"], False)
            y_terms.append("m")
        if self.groups:
            self.equations["u"], self.keys["u"] = "normal(0, 1)", {"per": "id", "latent": True}
            y_terms.append("u")
        self.equations["y"] = self._format_draw(y_terms, is_binary_outcome)
        if self._draw_feature("collider", 0.25):
            self.equations["k"] = self._format_draw(["x", "y"], False)
        if is_panel:
            self.keys["y"] = {
                "missing": f"bernoulli(logistic({self.rng.choice(['lag(y)', 'lag(x)', 'a'])} - 2))"
            }
        elif self._draw_feature("selection", 0.12):
            self.select = "bernoulli(logistic(1 + 0.7 * a))"
        self.reference = self._build_reference(reference_terms)
        self.candidates = [self._draw_candidate() for _ in range(self.rng.randint(1, 2))]

    def _draw_feature(self, name, probability):
        if self.rng.random() < probability:
            self.features.add(name)
        return name in self.features

    def _format_draw(self, terms, is_binary):
        weights = (self.rng.choice([-1, 1]) * round(self.rng.uniform(0.3, 0.8), 2) for _ in terms)
        predictor = (
            " + ".join(f"{w} * {term}" for w, term in zip(weights, terms, strict=True)) or "0"
        )
        return f"bernoulli(logistic({predictor}))" if is_binary else f"normal({predictor}, 1)"

    def _add_covariates(self):
        names = list("abcd"[: self.rng.randint(1, 4)])
        for index, name in enumerate(names):
            parents = [parent for parent in names[:index] if self.rng.random() < 0.3]
            self.equations[name] = self._format_draw(parents, index and self.rng.random() < 0.4)
        if self._draw_feature("deterministic", 0.4):
            self.equations["w"] = self.rng.choice(
                ["(a > 0.3)", f"a + 2 * {names[-1]}", f"a * {names[-1]}"]
            )
            names.append("w")
        return names

    def _build_reference(self, terms):
        parts = [
            term.replace("x * ", "x:")
            if term.startswith("x * ")
            else term.replace("a * a", "I(a^2)")
            for term in terms
        ]
        parts += [term.removeprefix("x * ") for term in terms if term.startswith("x * ")]
        keys = {"formula": "y ~ " + " + ".join(dict.fromkeys([*parts, *["a"] * bool(self.select)]))}
        if self.select:
            keys |= {"weights": "1 / logistic(1 + 0.7 * a)", "se": "hc3"}
        return keys | ({"se": "cluster(id)"} if self.groups else {})

    def _draw_candidate(self):
        names = [name for name in self.equations if name not in ("x", "y", "u")]
        terms = [
            "C(month)" if name == "month" else name for name in names if self.rng.random() < 0.45
        ]
        if self.groups and self.rng.random() < 0.2 and "binary outcome" not in self.features:
            terms.append("C(id)")
        return " + ".join(["y ~ x", *terms])

    def build_model(self):
        contrast = [0, 1] if self.is_binary_exposure else ["x", "x + 1"]
        return td.Model(
            {
                name: {"equation": text} | self.keys.get(name, {})
                for name, text in self.equations.items()
            },
            n=ROW_COUNT,
            seed=self.seed,
            groups=self.groups,
            select=self.select,
            question={"exposure": "x", "outcome": "y", "contrast": contrast},
            candidates={f"c{index}": formula for index, formula in enumerate(self.candidates)},
        )

    def compute_truth(self, size=ROW_COUNT * 500):
        """Return the average effect and its standard error, by simulating both interventions."""
        low, high = (self._simulate_outcome(size, side) for side in (0, 1))
        return (high - low).mean(), (high - low).std() / size**0.5

    def _simulate_outcome(self, size, side):
        rng = np.random.default_rng(self.seed)
        period = SERIES_LENGTH if "dropout" in self.features else ROW_COUNT
        values = {
            "time": np.arange(size) % period + 1,
            "pi": np.pi,
            "sin": np.sin,
            "tanh": np.tanh,
            "logistic": lambda z: 1 / (1 + np.exp(-z)),
            "normal": lambda mean, sd: mean + sd * rng.normal(size=size),
            "bernoulli": lambda p: 1.0 * (rng.random(size) < p),
        }
        for name, text in self.equations.items():
            values[name] = eval(text, values)
            if name == "x":
                values["x"] = side + (0 if self.is_binary_exposure else values["x"])
        return values["y"]


def check_advice(seed, replicates):
    """Analyze a random study, and rerun its advice, or else its reference, on another seed.

    Returns
    -------
    dict
        `has_use`: the advice is "Use:". `is_confirmed`: the rerun is sound. `needs_repair`: no
        listed candidate is sound. `has_suggestion`: a repair is.
    """
    study = RandomStudy(seed)
    model = study.build_model()
    record = model.analyze(replicates=replicates, workers=1).record
    has_use = record.advice.startswith("Use:")
    keys = study.reference
    if record.suggestion:
        keys = dict(record.suggestion.candidate)
    elif record.recommended:
        keys = study.candidates[int(record.recommended[1:])]
    sampler_seed = seed + 10**6
    rerun = run_without_repair(model.ask(candidates={"rerun": keys}), replicates, sampler_seed)
    return {
        "has_use": has_use,
        "is_confirmed": rerun.verdict == "sound",
        "needs_repair": record.recommended is None,
        "has_suggestion": record.suggestion is not None,
        "record": record,
        "rerun": rerun,
    }


def run_without_repair(model, replicates, seed):
    """Return the result of the model's only candidate."""
    sampler = Sampler(model.spec, model.spec.n)
    plan = plan_simulation(sampler)
    return run_analysis_plan(sampler, plan, replicates, seed, Workers(1), repair=False).candidates[
        0
    ]


def build_combined_model(seed):
    """Return a `RandomEstimand` and its model, with features added that leave the truth unchanged.

    They are clusters (u is drawn per cluster), a solved param whose solution is the oracle's
    intercept of 0, missing covariate values, and censoring.
    """
    oracle, rng = RandomEstimand(seed), random.Random(-seed)
    if rng.random() < 0.6:
        oracle.question["effect"] = "total"
    document = oracle.build_model().to_dict()
    nodes = {
        name: node if isinstance(node, dict) else {"equation": node}
        for name, node in document["nodes"].items()
    }
    if not oracle.has_competing_event:
        del nodes["d"]
    if oracle.kinds["y"] == "event" and rng.random() < 0.7:
        nodes["y"]["censor"] = "exponential(4)"
    if rng.random() < 0.35:
        document["groups"], nodes["u"] = {"clinic": {"size": 10}}, nodes["u"] | {"per": "clinic"}
    if rng.random() < 0.3:
        document["params"] = {"intercept": {"solve": "mean(z) == 0.5"}}
        nodes["z"]["equation"] = "bernoulli(logistic(intercept))"
    if rng.random() < 0.3:
        nodes["c"]["missing"] = "bernoulli(logistic(x - 2))"
    return oracle, td.Model(**document | {"nodes": nodes, "n": 600})


def check_combined_model(seed, replicates):
    """Analyze a combined model with the proposed candidates; None if it is refused.

    Returns the record, and the distance from the oracle's truth, in standard errors, of the truth
    and of each sound estimate beyond a bias of 0.1 sd.
    """
    oracle, model = build_combined_model(seed)
    try:
        record = model.analyze(replicates=replicates, workers=1).record
    except td.TruedagError as error:
        if not all(item.hint for item in error.errors):
            raise
        return None
    truth, error = oracle.compute_truth()
    distances = [
        abs(record.truth.value - truth) / (math.hypot(error, record.truth.mcse or 0) + 1e-9)
    ] * record.truth.settled
    distances += [
        (abs(result.estimate - truth) - 0.1 * result.spread)
        / (math.hypot(error, result.bias_mcse) + 1e-9)
        for result in record.results
        if result.verdict == "sound"
    ]
    return record, distances
