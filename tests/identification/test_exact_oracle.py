"""On random discrete models, a set that is called valid has no bias in any stratum."""

import random

import numpy as np
import pandas as pd
from helpers.identification import identify

FUNCTIONS = ["({} == 1)", "({} > 0)", "({} + {})", "({} - {})", "({} * {})", "({} + 3 * {})"]
FUNCTIONS += ["({} + {} > 1)", "({} > 0 and {} > 0)"]


def generate_model(rng):
    """Return deterministic equations, and the logits of the binary nodes that have noise."""
    names, equations, logits = ["a", "b"], {}, {}

    def build_term():
        return rng.choice(["{}", "{}", *FUNCTIONS]).format(*rng.sample(names, 2))

    middle = ["x", "c", "d1", "d2", "d3", "d4"]
    rng.shuffle(middle)
    for name in [*middle, "y"]:
        if name.startswith("d"):
            equations[name] = rng.choice(FUNCTIONS).format(*rng.sample(names, 2))
        else:
            terms = [build_term(), *(["x", build_term()] if name == "y" else [])]
            logits[name] = " + ".join(f"{rng.uniform(0.3, 1):.2f} * {term}" for term in terms)
        names.append(name)
    return names, equations, logits


def evaluate_expression(expression, columns):
    return 1.0 * eval(expression.replace(" and ", ") * 1.0 * ("), {}, columns)


def enumerate_states(names, equations, logits, exposure=None):
    """Return each state with its probability; `exposure` is the value set by intervention."""
    roots = np.indices((3, 3, 2, 2, 2)).reshape(5, -1).astype(float)
    columns, probability = dict(zip("abxcy", roots, strict=True)), np.ones(roots.shape[1])
    for name in names[2:]:
        if name in equations:
            columns[name] = evaluate_expression(equations[name], columns)
        elif name == "x" and exposure is not None:
            probability *= columns["x"] == exposure
        else:
            mean = 1 / (1 + np.exp(-evaluate_expression(logits[name], columns)))
            probability *= np.where(columns[name] == 1, mean, 1 - mean)
    return pd.DataFrame(columns | {"p": probability, "py": probability * columns["y"]})


def compute_means(states, strata):
    sums = states[states.p > 0].groupby(strata)[["py", "p"]].sum()
    return sums.py / sums.p


def test_a_valid_set_gives_the_interventional_mean_in_each_stratum():
    valid_count = 0
    for seed in (*range(50), 574):
        rng = random.Random(seed)
        names, equations, logits = generate_model(rng)
        states = enumerate_states(names, equations, logits)
        treated = enumerate_states(names, equations, logits, exposure=1)
        text = "; ".join(
            [f"{name} = categorical([0, 1, 2], [1/3, 1/3, 1/3])" for name in "ab"]
            + [f"{name} = {equation}" for name, equation in equations.items()]
            + [f"{name} = L({logit})" for name, logit in logits.items()]
        )
        # Which nodes the exposure affects is decided by the plain graph, and tested there.
        affected = {"x", "y"}
        for name in names:
            equation = equations.get(name) or logits.get(name, "")
            tokens = equation.replace("(", " ").replace(")", " ").split()
            affected |= {name} if affected.intersection(tokens) else set()
        covariates = [name for name in names if name not in affected]
        for _ in range(3):
            strata = [
                name for name in covariates if rng.random() < (0.5 if name in equations else 0.2)
            ]
            where = f"{rng.choice(covariates)} {rng.choice(['> 0', '== 1', '< 9', '< 9'])}"
            candidate = {"formula": " + ".join(["y ~ x", *strata]), "where": where}
            if identify(text, candidate).valid:
                valid_count += 1
                observed = compute_means(states.query(f"x == 1 and {where}"), ["x", *strata])
                expected = compute_means(treated.query(where), ["x", *strata])
                assert np.allclose(observed, expected), (seed, text, candidate)
    assert 25 < valid_count < 130


def generate_linear_model(rng):
    """Return the equations, and each node's loadings on the independent noise terms.

    Weights of ±1 and nodes without noise make cancellations and exact systems common.
    """
    names = ["u", "a", *rng.sample(["x", "b", "c", "d"], 4), "post", "y"]
    basis, equations, loadings, effects = np.eye(len(names)), [], {}, {}
    for index, name in enumerate(names):
        parents = rng.sample(names[:index], min(index, 2))
        parents = {"post": ["x", *parents], "y": ["post", *parents[:1]]}.get(name, parents)
        weights = {parent: rng.choice([-1, 1, 1, 2]) for parent in parents}
        has_noise = name in ("u", "a", "x", "post") or rng.random() < 0.45
        terms = [f"{weight}*{parent}" for parent, weight in weights.items()]
        equations.append(f"{name} = {' + '.join(terms + ['e'] * has_noise)}")
        loadings[name] = has_noise * basis[index] + sum(w * loadings[p] for p, w in weights.items())
        effects[name] = name == "x" or sum(w * effects[p] for p, w in weights.items())
    return "; ".join(equations), loadings, effects["y"]


def test_a_valid_set_gives_the_total_effect_in_a_linear_model():
    valid_count = 0
    for seed in range(60):
        rng = random.Random(seed)
        text, loadings, effect = generate_linear_model(rng)
        for _ in range(3):
            terms = ["x", *(name for name in "abcd" if rng.random() < 0.5)]
            design = np.array([loadings[name] for name in terms]).T
            is_estimable = np.linalg.matrix_rank(design) > np.linalg.matrix_rank(design[:, 1:])
            if is_estimable and identify(text, f"y ~ {' + '.join(terms)}", latent="u").valid:
                valid_count += 1
                slope = np.linalg.lstsq(design, loadings["y"])[0][0]
                assert np.isclose(slope, effect), (text, terms)
    assert valid_count > 15
