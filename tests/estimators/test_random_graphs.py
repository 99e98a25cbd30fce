"""Whatever a method's condition calls valid must give the truth, in models of the right form."""

import numpy as np
import pytest
from estimators.estimator_tools import analyze_without_repair, make_candidate

import truedag as td

NAMES = "abcdefg"
GRAPH_COUNT = 25


def generate_linear_model(rng, binary_nodes=()):
    """Each node depends on about half of the earlier ones, and `binary_nodes` are 0 or 1."""
    nodes = {}
    for j, name in enumerate(NAMES):
        parents = [p for p in NAMES[:j] if rng.random() < 0.45]
        weights = rng.uniform(0.5, 1, len(parents)) * rng.choice([-1, 1], len(parents))
        mean = " + ".join(["0", *(f"{w:.2f} * {p}" for w, p in zip(weights, parents, strict=True))])
        nodes[name] = (
            f"bernoulli(logistic(0.6 * ({mean})))" if name in binary_nodes else f"normal({mean}, 1)"
        )
    return nodes


def choose_subset(rng, names, probability=0.35):
    return [name for name in names if rng.random() < probability]


def build_formula(response, *terms):
    return f"{response} ~ {' + '.join(terms) or 1}"


def generate_iv_case(rng):
    others = list(rng.permutation(list("abceg")))
    candidate = make_candidate(
        "iv", build_formula("f", "d", *choose_subset(rng, others[1:])), instruments=str(others[0])
    )
    return "d", candidate


def generate_frontdoor_case(rng):
    return "c", make_candidate(
        "frontdoor", build_formula("f", "c", *choose_subset(rng, "abeg")), mediator="d"
    )


def generate_weighting_case(rng):
    name, propensity = (
        str(rng.choice(["ipw", "aipw"])),
        build_formula("d", *choose_subset(rng, "abceg", 0.5)),
    )
    return "d", make_candidate(
        name, build_formula("f", "d", *choose_subset(rng, "abceg")), propensity=propensity
    )


def generate_sequential_case(rng):
    steps = [
        build_formula("b", *choose_subset(rng, "acg", 0.4)),
        build_formula("d", *choose_subset(rng, "abceg", 0.55)),
    ]
    return ["b", "d"], make_candidate(
        "ipw", build_formula("f", "b", "d", *choose_subset(rng, "ac", 0.15)), propensity=steps
    )


def generate_selection_case(rng):
    return "d", make_candidate(
        "screen", build_formula("f", "d", *choose_subset(rng, "abceg", 0.5)), threshold=1e-200
    )


def generate_mediation_case(rng):
    formula = build_formula("f", "c", "e", *choose_subset(rng, "abdg", 0.5))
    mediator_formula = build_formula("e", "c", *choose_subset(rng, "abd", 0.5))
    return "c", make_candidate("mediation", formula, mediator_formula=mediator_formula)


def generate_two_mediator_case(rng):
    formula = build_formula("f", "c", *choose_subset(rng, "abg"))
    return "c", make_candidate("frontdoor", formula, mediator=["d", "e"])


def generate_imputation_case(rng):
    formula = build_formula("f", "d", *choose_subset(rng, "abc", 0.7))
    auxiliary = choose_subset(rng, "aeg", 0.5)
    return "d", {"formula": formula, "missing": "impute", "imputations": 5, "auxiliary": auxiliary}


@pytest.mark.parametrize(
    ("draw", "binary_nodes"),
    [
        (generate_iv_case, ""),
        (generate_frontdoor_case, ""),
        (generate_weighting_case, "d"),
        (generate_sequential_case, "bd"),
        (generate_selection_case, ""),
        (generate_mediation_case, ""),
        (generate_two_mediator_case, ""),
        (generate_imputation_case, ""),
    ],
)
def test_valid_candidates_are_unbiased(draw, binary_nodes):
    rng, errors = np.random.default_rng(1), {True: [], False: [], None: []}
    for _ in range(GRAPH_COUNT):
        nodes, drawn = generate_linear_model(rng, binary_nodes), [draw(rng) for _ in range(4)]
        question = {"exposure": drawn[0][0], "outcome": "f"}
        if draw is generate_mediation_case:
            effect = str(rng.choice(["natural_direct", "natural_indirect"]))
            question |= {"effect": effect, "mediator": "e"}
            nodes["e"], nodes["f"] = nodes["e"] + " + c", nodes["f"] + " + e"
        if draw is generate_imputation_case:
            name, cause = rng.choice(list("bcdf")), rng.choice(list(NAMES))
            nodes[name] = {"equation": nodes[name], "missing": f"bernoulli(logistic({cause} - 1))"}
        model = td.Model(
            nodes,
            question=question,
            candidates={f"c{i}": candidate for i, (_, candidate) in enumerate(drawn)},
        )
        # So few replicates can show no bias, and so start no search for its limit.
        actual = analyze_without_repair(model, 10_000, 2)
        for result in actual.candidates:
            assert result.valid is not False or result.faults
            if not result.failed:
                errors[result.valid].append(abs(result.bias) / result.model_se)
    assert len(errors[True]) >= 5
    assert max(errors[True]) < 3.5
    assert max(errors[False]) > 10
