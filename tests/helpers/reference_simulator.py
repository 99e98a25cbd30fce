"""Random models that mix the features, with answers that share no code with the package.

The truth comes from intervening on a plain simulation, row by row; validity from listing every
path; and the estimate from statsmodels.
"""

import random
import warnings
from dataclasses import dataclass, field
from itertools import combinations
from types import SimpleNamespace

import numpy as np
import statsmodels.api as sm
from graph.graph_oracle import PathOracle

import truedag as td

GROUP_SIZE = 10
SLICES = 4
SHAPES = {
    "{}": lambda a: a,
    "tanh({})": np.tanh,
    "abs({})": np.abs,
    "({} > 0.5)": lambda a: 1.0 * (a > 0.5),
    "{} * tanh({})": lambda a, b: a * np.tanh(b),
}
DRAWS = {
    "normal": "normal({}, 1)",
    "binary": "bernoulli(logistic({}))",
    "count": "poisson(exp(tanh({})))",
}


@dataclass
class Node:
    kind: str = "normal"
    terms: list = field(default_factory=list)  # (weight, shape, parents, lag)
    latent: bool = False
    per_group: bool = False

    @property
    def equation(self):
        parts = [
            f"{weight} * " + shape.format(*(f"lag({p})" if lag else p for p in parents))
            for weight, shape, parents, lag in self.terms
        ]
        return DRAWS[self.kind].format(" + ".join(parts) or 0)

    def compute_mean(self, read):
        score = sum(w * SHAPES[s](*(read(p, lag) for p in ps)) for w, s, ps, lag in self.terms)
        if self.kind == "binary":
            return 1 / (1 + np.exp(-score))
        return np.exp(np.tanh(score)) if self.kind == "count" else score

    def draw_values(self, mean, rng, size):
        if self.kind == "binary":
            return 1.0 * (rng.random(size) < mean)
        return rng.poisson(mean, size) if self.kind == "count" else mean + rng.normal(size=size)


class RandomModel:
    """`linear` leaves out all but normal nodes, straight lines and latent nodes."""

    def __init__(self, seed, linear=False):
        self.seed, rng = seed, random.Random(seed)

        def draw_flag(p):
            return not linear and rng.random() < p

        def draw_weight(max_size=0.9):
            return round(rng.choice([-1, 1]) * rng.uniform(0.3, max_size), 2)

        names = list("abcde"[: rng.randint(2, 5 if linear else 3)])
        first, second = sorted(rng.sample(range(len(names) + 2), 2))
        names.insert(first, "x")
        names.insert(second, "y")
        self.nodes = {name: Node(latent=name not in "xy" and rng.random() < 0.2) for name in names}
        for node in self.nodes.values():
            node.kind = "binary" if draw_flag(0.25) else "count" if draw_flag(0.12) else "normal"
        for parent, child in combinations(names, 2):
            if rng.random() < (0.8 if (parent, child) == ("x", "y") else 0.45):
                shape = rng.choice(list(SHAPES)) if draw_flag(0.3) else "{}"
                other = [rng.choice(names[: names.index(child)])] * (shape.count("{}") - 1)
                self.nodes[child].terms.append((draw_weight(), shape, (parent, *other), 0))
        self.grouped, self.lagged = draw_flag(0.25), draw_flag(0.3)
        if self.grouped:
            self.nodes = {"g": Node(latent=True, per_group=True)} | self.nodes
            for child in rng.sample(names, 2):
                self.nodes[child].terms.append((draw_weight(), "{}", ("g",), 0))
        for _ in range(2 * self.lagged):
            term = (draw_weight(0.4), rng.choice(["{}", "tanh({})"]), (rng.choice(names),), 1)
            self.nodes[rng.choice(names)].terms.append(term)
        self.selector = rng.choice(names) if draw_flag(0.25) else None
        self.effect = "direct" if rng.random() < 0.2 else "total"
        observed = [name for name in names if name not in "xy" and not self.nodes[name].latent]
        observed += ["C(school)"] * self.grouped + ["lag(y)", "lag(x)"] * self.lagged
        sets = {tuple(term for term in observed if rng.random() < 0.5) for _ in range(4)}
        self.sets = {" + ".join(["y ~ x", *terms]): terms for terms in sorted(sets)}

    def build_model(self, n=200):
        nodes = {
            name: {"equation": node.equation, "latent": node.latent}
            | ({"per": "school"} if node.per_group else {})
            for name, node in self.nodes.items()
        }
        return td.Model(
            nodes,
            n=n,
            seed=self.seed,
            groups={"school": {"size": GROUP_SIZE, "series": self.lagged}} if self.grouped else {},
            select=self.selector and f"bernoulli(logistic(1 + {self.selector}))",
            question={
                "exposure": "x",
                "outcome": "y",
                "effect": self.effect,
                "scale": "difference",
                "contrast": [0, 1] if self.nodes["x"].kind == "binary" else ["x", "x + 1"],
            },
            candidates={formula: formula for formula in self.sets},
        )

    def compute_contrast(self, x):
        return (0 * x, 0 * x + 1) if self.nodes["x"].kind == "binary" else (x, x + 1)

    def simulate_truth(self, n=200, size=20_000):
        """The effect and its standard error. Each series is changed at one random step."""
        steps = 1 if not self.lagged else GROUP_SIZE if self.grouped else n
        when = np.random.default_rng(0).integers(steps, size=size)
        previous, current, differences = {}, {}, np.zeros(size)
        for t in range(steps):
            previous, current = current, self._simulate_row(t, current, size)
            means = [
                self._compute_outcome_mean(t, previous, current, x, size)
                for x in self.compute_contrast(current["x"])
            ]
            differences += np.where(when == t, means[1] - means[0], 0)
        return differences.mean(), differences.std() / size**0.5

    def _simulate_row(self, t, previous, size, x=None):
        current = {}
        for i, (name, node) in enumerate(self.nodes.items()):
            rng = np.random.default_rng([self.seed, i, 0 if node.per_group else t])
            mean = node.compute_mean(
                lambda parent, lag: previous.get(parent, 0.0) if lag else current[parent]
            )
            current[name] = (
                x if name == "x" and x is not None else node.draw_values(mean, rng, size)
            )
        return current

    def _compute_outcome_mean(self, t, previous, current, x, size):
        row = (
            current | {"x": x}
            if self.effect == "direct"
            else self._simulate_row(t, previous, size, x)
        )
        return self.nodes["y"].compute_mean(lambda p, lag: previous.get(p, 0.0) if lag else row[p])

    def is_valid(self, terms):
        def format_node(name, k):
            return name if self.nodes[name].per_group else f"{name}{k}"

        slices = range(SLICES if self.lagged else 1)
        edges = {
            (format_node(parent, k + lag), format_node(name, k))
            for k in slices
            for name, node in self.nodes.items()
            for _, _, parents, lag in node.terms
            for parent in parents
            if k + lag in slices
        }
        term_nodes = {"C(school)": "g", "lag(y)": "y1", "lag(x)": "x1"}
        given = {term_nodes.get(term, f"{term}0") for term in terms}
        # A row is fitted only if the row that it lags was selected too.
        for k in range(1 + any("lag" in term for term in terms)) if self.selector else ():
            edges.add((format_node(self.selector, k), f"kept{k}"))
            given.add(f"kept{k}")
        dag = SimpleNamespace(nodes=["x0", "y0", *given], edges=sorted(edges), bidirected=())
        return PathOracle(dag, ["x0"], "y0").is_valid(given, self.effect)

    def estimate_effect(self, data, terms):
        """By standardisation, on one data set."""
        columns = {"x": data["x"]}
        for term in terms:
            if term == "C(school)":
                columns |= {s: data["school"] == s for s in data["school"].unique()[1:]}
            elif term.startswith("lag"):
                series = data.groupby("school") if self.grouped else data
                follows = series["time"].diff() == 1
                columns[term] = series[term[4]].shift().where(follows)
            else:
                columns[term] = data[term]
        design = np.column_stack([np.ones(len(data)), *columns.values()]).astype(float)
        complete = ~np.isnan(design).any(axis=1)
        families = {"binary": sm.families.Binomial(), "count": sm.families.Poisson()}
        family = families.get(self.nodes["y"].kind)
        with warnings.catch_warnings(action="ignore"):
            fit = sm.GLM(data["y"].to_numpy()[complete], design[complete], family).fit()
        means = []
        for x in self.compute_contrast(design[complete, 1]):
            changed = design[complete]
            changed[:, 1] = x
            means.append(fit.predict(changed).mean())
        return means[1] - means[0]

    def compute_limit(self, terms):
        """For a linear model: the population's slope, from the covariance that it implies."""
        names = list(self.nodes)
        weights = np.zeros((len(names), len(names)))
        for i, node in enumerate(self.nodes.values()):
            for weight, _, (parent,), _ in node.terms:
                weights[i, names.index(parent)] = weight
        total_effects = np.linalg.inv(np.eye(len(names)) - weights)
        covariance, used = (
            total_effects @ total_effects.T,
            [names.index(name) for name in ("x", *terms)],
        )
        x, y = names.index("x"), names.index("y")
        slope = np.linalg.solve(covariance[np.ix_(used, used)], covariance[used, y])[0]
        return slope, (weights if self.effect == "direct" else total_effects)[y, x]
