"""Random models with a random estimand, whose truth comes from plain NumPy potential outcomes.

The nodes, in causal order, are an instrument z, covariates c and u, a binary exposure x, mediators
m and w, and an outcome y. No code is shared with the package.
"""

import random

import numpy as np
from scipy.special import expit, logit

import truedag as td

HORIZON = 1.5
SHAPES = {"{}": lambda a: a, "tanh({})": np.tanh, "({} > 0.5)": lambda a: 1.0 * (a > 0.5)}
PARENTS = {"c": "u", "x": "cu", "m": "xcu", "w": "xmc", "y": "xmwcu", "d": "xc"}
EQUATIONS = {
    "normal": "normal({}, 1)",
    "binary": "bernoulli(logistic({}))",
    "count": "poisson(exp(tanh({})))",
    "event": "weibull_ph(0.3 * exp({}), 1.5)",
}
POPULATIONS = {
    None: lambda values: np.ones(len(values["x"]), bool),
    "x == 1": lambda values: values["x"] == 1,
    "x == 0 and c > 0": lambda values: (values["x"] == 0) & (values["c"] > 0),
    "m > 0.5": lambda values: values["m"] > 0.5,
    "compliers(z)": None,
}
LINKS = {"difference": lambda mean: mean, "log_ratio": np.log, "log_odds": logit}


class RandomEstimand:
    """A model and a question, both drawn from `seed`."""

    def __init__(self, seed):
        self.seed, rng = seed, random.Random(seed)
        self.kinds = {"z": "binary", "u": "normal", "c": "normal", "x": "binary"}
        self.kinds |= {name: rng.choice(["normal", "binary"]) for name in "mw"}
        self.kinds |= {"y": rng.choice([*EQUATIONS]), "d": "event"}
        self.terms = {name: [] for name in self.kinds}  # (weight, shape, parent, modifier)
        self.terms["x"].append((rng.choice([-2, 2]), "{}", "z", None))
        for name, parents in PARENTS.items():
            for parent in parents:
                if rng.random() < 0.7:
                    weight = round(rng.choice([-1, 1]) * rng.uniform(0.3, 0.9), 2)
                    modifier = rng.choice(parents) if rng.random() < 0.3 else None
                    self.terms[name].append((weight, rng.choice(["{}", *SHAPES]), parent, modifier))
        kind = self.kinds["y"]
        effect = rng.choice(["total", "natural_direct", "natural_indirect", "controlled_direct"])
        scales = {"normal": [], "count": ["log_ratio"]}.get(kind, ["log_ratio", "log_odds"])
        self.question = {
            "effect": effect,
            "mediator": rng.choice([["m"], ["w"], ["m", "w"]]),
            "mediator_value": rng.choice([0, 1]),
            "population": rng.choice([*POPULATIONS]),
            "scale": rng.choice(["difference", *scales]),
            "conditional": rng.random() < 0.3,
        }
        self.has_competing_event = kind == "event" and rng.random() < 0.4
        if kind == "event":
            summary = rng.choice(["risk", "restricted_mean", "hazard"])
            self.question |= {"summary": summary, "horizon": HORIZON}
            if summary == "hazard":
                self.question |= {"scale": "log_ratio", "conditional": True}
            elif summary == "restricted_mean" or self.has_competing_event:
                self.question |= {"scale": "difference", "conditional": False}

    def build_model(self):
        nodes = {}
        for name, kind in self.kinds.items():
            terms = [
                f"{weight} * {shape.format(parent)}" + (f" * tanh({modifier})" if modifier else "")
                for weight, shape, parent, modifier in self.terms[name]
            ]
            nodes[name] = {"equation": EQUATIONS[kind].format(" + ".join(terms) or 0)}
        if self.has_competing_event:
            nodes["y"] |= {"competing": "d", "censor": "exponential(2)"}
        question = {"exposure": "x", "outcome": "y"} | self.question
        return td.Model(nodes, question=question, seed=self.seed)

    def simulate_world(self, uniforms, normals, **fixed):
        """Return each node's values, and the outcome's linear predictor under "score"."""
        values = {}
        for name, kind in self.kinds.items():
            score = np.zeros(len(uniforms[name]))
            for weight, shape, parent, modifier in self.terms[name]:
                factor = np.tanh(values[modifier]) if modifier else 1
                score += weight * SHAPES[shape](values[parent]) * factor
            if name in fixed:
                values[name] = fixed[name] + 0 * score
            elif kind == "binary":
                values[name] = 1.0 * (uniforms[name] < expit(score))
            elif kind == "event":
                values[name] = (-np.log(uniforms[name]) / (0.3 * np.exp(score))) ** (1 / 1.5)
            else:
                values[name] = score + normals[name]
            if name == "y":
                values["score"] = score
        return values

    def summarize_outcome(self, values):
        score, summary = values["score"], self.question.get("summary")
        if summary is None:
            means = {"normal": score, "binary": expit(score), "count": np.exp(np.tanh(score))}
            return means[self.kinds["y"]]
        if summary == "hazard":
            return np.exp(score)
        if self.question["conditional"]:
            return -np.expm1(-0.3 * np.exp(score) * HORIZON**1.5)
        times = values["y"]
        if self.has_competing_event:
            times = np.where(values["d"] < times, np.inf, times)
        return 1.0 * (times <= HORIZON) if summary == "risk" else np.minimum(times, HORIZON)

    def compute_truth(self, row_count=60_000, part_count=30):
        """Return the effect, and its standard error from `part_count` equal parts of the rows."""
        rng, question = np.random.default_rng(self.seed), self.question
        uniforms = {name: rng.random(row_count) for name in self.kinds}
        normals = {name: rng.normal(size=row_count) for name in self.kinds}

        def simulate_intervention(**fixed):
            return self.simulate_world(uniforms, normals, **fixed)

        if select_rows := POPULATIONS[question["population"]]:
            mask = select_rows(simulate_intervention())
        else:
            mask = simulate_intervention(z=1)["x"] != simulate_intervention(z=0)["x"]
        low, high = simulate_intervention(x=0), simulate_intervention(x=1)
        crossed = simulate_intervention(x=1, **{name: low[name] for name in question["mediator"]})
        controls = dict.fromkeys(question["mediator"], question["mediator_value"])
        worlds = {
            "total": (low, high),
            "natural_direct": (low, crossed),
            "natural_indirect": (crossed, high),
            "controlled_direct": (
                simulate_intervention(x=0, **controls),
                simulate_intervention(x=1, **controls),
            ),
        }[question["effect"]]
        outcomes = np.array([self.summarize_outcome(world)[mask] for world in worlds])
        link = LINKS[question["scale"]]

        def compare_arms(values):
            means = (
                link(values).mean(axis=1) if question["conditional"] else link(values.mean(axis=1))
            )
            return means[1] - means[0]

        parts = [compare_arms(part) for part in np.array_split(outcomes, part_count, axis=1)]
        return compare_arms(outcomes), np.std(parts, ddof=1) / part_count**0.5
