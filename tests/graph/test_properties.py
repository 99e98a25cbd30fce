"""Seeded random graphs against path enumeration, networkx and linear algebra."""

import random
from itertools import pairwise

import networkx as nx
import numpy as np
import pytest
from graph.graph_oracle import (
    PathOracle,
    expand_bidirected,
    filter_minimal,
    generate_dag,
    list_subsets,
)

from truedag.graph.adjustment import (
    check_adjustment,
    find_bias_amplifiers,
    find_canonical_set,
    find_optimal_set,
    iterate_minimal_sets,
)
from truedag.graph.coefficients import interpret_coefficient
from truedag.graph.criterion import AdjustmentCriterion
from truedag.graph.findings import classify_violation
from truedag.graph.frontdoor import check_frontdoor, iterate_frontdoor_sets
from truedag.graph.instruments import check_instruments, iterate_instruments
from truedag.graph.roles import classify_roles
from truedag.graph.separation import find_open_path
from truedag.messages.findings import format_finding

SEEDS = range(200)
EFFECTS = ["total", "direct"]


def generate_cases(max_nodes=7):
    for seed in SEEDS:
        dag, xs, y = generate_dag(seed, max_nodes)
        yield dag, xs, y, sorted(set(dag.nodes) - {*xs, y}), random.Random(seed)


def sample_nodes(nodes, rng, fraction):
    return frozenset(node for node in sorted(nodes) if rng.random() < fraction)


def assert_path_exists(path, dag):
    assert path.is_simple
    for (a, b), arrow in zip(pairwise(path.nodes), path.arrows, strict=True):
        assert b in {"->": dag.get_children, "<-": dag.get_parents, "<->": dag.get_spouses}[arrow](
            a
        )


class LinearModel:
    """The graph as a linear model with generic coefficients and unit noise."""

    def __init__(self, dag, rng):
        graph = expand_bidirected(dag)
        self.index = {node: i for i, node in enumerate(graph)}
        self.direct = np.zeros((len(graph), len(graph)))
        for a, b in graph.edges:
            self.direct[self.index[a], self.index[b]] = rng.choice([-1, 1]) * rng.uniform(0.5, 1.5)
        self.total = np.linalg.inv(np.eye(len(graph)) - self.direct)
        self.covariance = self.total.T @ self.total

    def compute_partial_covariance(self, a, b, given):
        i, j, rest, s = (
            self.index[a],
            self.index[b],
            [self.index[n] for n in given],
            self.covariance,
        )
        return s[i, j] - s[i, rest] @ np.linalg.solve(s[np.ix_(rest, rest)], s[rest, j])

    def compute_slope_variance(self, x, y, given):
        return self.compute_partial_covariance(y, y, {x, *given}) / self.compute_partial_covariance(
            x, x, given
        )


def test_separation_agrees_with_networkx_and_shows_a_real_path():
    for dag, xs, y, others, rng in generate_cases(10):
        for _ in range(6):
            given = sample_nodes(others, rng, 0.4)
            path = find_open_path(dag, xs, [y], given)
            assert (path is None) == nx.is_d_separator(
                expand_bidirected(dag), set(xs), {y}, set(given)
            )
            if path:
                assert_path_exists(path, dag)
                assert path.is_open(dag, given)


@pytest.mark.parametrize("effect", EFFECTS)
def test_faults_are_real_and_their_repair_works(effect):
    for dag, xs, y, others, rng in generate_cases():
        oracle, selected = PathOracle(dag, xs, y), sample_nodes(others, rng, 0.1)
        possible = find_canonical_set(dag, xs, y, effect, selected) is not None
        for adjust in list_subsets(set(others) - selected):
            given = adjust | selected
            violations = check_adjustment(dag, xs, y, adjust, effect, selected)
            assert (not violations) == oracle.is_valid(given, effect)
            kinds = [violation.kind for violation in violations]
            assert len(kinds) == len(set(kinds))
            assert ("confounding" in kinds) == any(
                not oracle.find_colliders(path) and path not in oracle.causal
                for path in oracle.find_open_paths(given, effect)
            )
            for violation in violations:
                assert_path_exists(violation.path, dag)
                finding = classify_violation(violation, dag, xs, y, effect)
                assert format_finding(finding).message.endswith(".")
                if violation.kind == "collider":
                    assert violation.path.colliders
                    assert adjust.issuperset(violation.nodes)
                    assert violation.path.is_open(dag, given)
                if repair := violation.repair:
                    assert dag.latent.isdisjoint(repair.add_terms)
                    assert oracle.is_valid(
                        given.union(repair.add_terms).difference(repair.drop_terms), effect
                    )
                else:
                    assert not possible


@pytest.mark.parametrize("effect", EFFECTS)
def test_listed_sets_are_those_of_brute_force(effect):
    for dag, xs, y, others, rng in generate_cases(8):
        oracle, selected = PathOracle(dag, xs, y), sample_nodes(others, rng, 0.1)
        free = set(others) - dag.latent - selected
        valid = {s for s in list_subsets(free) if oracle.is_valid(s | selected, effect)}
        for best in (find_canonical_set, find_optimal_set):
            assert best(dag, xs, y, effect, selected) in (valid or {None})
        include = sample_nodes(free, rng, 0.15)
        exclude = sample_nodes(free - include, rng, 0.15)
        valid = {s for s in valid if include <= s and not exclude & s}
        actual = list(iterate_minimal_sets(dag, xs, y, effect, include, exclude, selected))
        assert sorted(map(sorted, actual)) == sorted(map(sorted, filter_minimal(valid)))
        actual = list(
            AdjustmentCriterion(dag, xs, y, effect, selected).iterate_valid_sets(
                include, exclude, minimal=False
            )
        )
        assert sorted(map(sorted, actual)) == sorted(map(sorted, valid))


@pytest.mark.parametrize("effect", EFFECTS)
def test_the_optimal_set_has_the_lowest_variance_when_nothing_is_hidden(effect):
    for dag, (x, *_), y, others, rng in generate_cases():
        dag = dag.replace(bidirected=(), latent=())
        if y not in dag.find_descendants([x]):
            continue
        oracle, model = PathOracle(dag, [x], y), LinearModel(dag, rng)
        best = model.compute_slope_variance(x, y, find_optimal_set(dag, [x], y, effect))
        for adjust in list_subsets(others):
            if oracle.is_valid(adjust, effect):
                assert best <= model.compute_slope_variance(x, y, adjust) * (1 + 1e-9)


def test_with_hidden_nodes_the_optimal_set_is_never_worse_than_the_canonical():
    for dag, (x, *_), y, _, rng in generate_cases(10):
        if (
            y in dag.find_descendants([x])
            and (canonical := find_canonical_set(dag, [x], y)) is not None
        ):
            variance = LinearModel(dag, rng).compute_slope_variance
            assert variance(x, y, find_optimal_set(dag, [x], y)) <= variance(x, y, canonical) + 1e-9


def test_amplifiers_widen_the_interval():
    for dag, (x, *_), y, others, rng in generate_cases():
        model, adjust = LinearModel(dag, rng), sample_nodes(others, rng, 0.6)
        for node in find_bias_amplifiers(dag, [x], y, adjust):
            if not check_adjustment(dag, [x], y, adjust):
                without = model.compute_slope_variance(x, y, adjust - {node})
                assert model.compute_slope_variance(x, y, adjust) > without


def test_coefficient_meanings_follow_the_two_criteria():
    names = {(1, 1): "both", (1, 0): "total", (0, 1): "direct", (0, 0): "neither"}
    for dag, xs, y, others, rng in generate_cases():
        regressors = sample_nodes([*xs, *others], rng, 0.6)
        for node in regressors:
            oracle, rest = PathOracle(dag, [node], y), regressors - {node}
            expected = names[oracle.is_valid(rest, "total"), oracle.is_valid(rest, "direct")]
            assert interpret_coefficient(dag, node, y, rest) == expected


def test_instruments_recover_the_total_effect_and_none_is_missed():
    for dag, (x, *_), y, _, rng in generate_cases():
        model = LinearModel(dag, rng)
        usable = dag.observed - dag.find_descendants([x, y])
        actual = {
            instrument.node: instrument.given for instrument in iterate_instruments(dag, x, y)
        }
        for z in sorted(usable):
            valid_sets = []
            for given in list_subsets(usable - {z}):
                first_stage, response = (
                    model.compute_partial_covariance(z, x, given),
                    model.compute_partial_covariance(z, y, given),
                )
                truth = model.total[model.index[x], model.index[y]]
                is_valid = abs(first_stage) > 1e-9 and abs(response - truth * first_stage) < 1e-9
                assert is_valid == (not check_instruments(dag, [x], y, [z], given))
                valid_sets += [given] * bool(is_valid)
            if z in actual:
                assert actual[z] in valid_sets
            else:
                assert not any(given <= dag.find_ancestors([z, y]) for given in valid_sets)


def test_frontdoor_sets_are_the_minimal_ones_of_the_definition():
    def has_open_backdoor(dag, start, end, given):
        oracle = PathOracle(dag, start, end)
        entering = [path for path in oracle.paths if oracle.graph.has_edge(path[1], path[0])]
        return any(oracle.is_open(path, given) for path in entering)

    for dag, (x, *_), y, _, _ in generate_cases():
        dag = dag.drop_edges([(x, y)])
        if not (causal := PathOracle(dag, [x], y).causal):
            assert not list(iterate_frontdoor_sets(dag, x, y))
            continue
        valid = []
        for mediators in list_subsets(dag.observed - {x, y})[1:]:
            is_valid = (
                all(mediators.intersection(path) for path in causal)
                and not any(has_open_backdoor(dag, [x], m, set()) for m in mediators)
                and not has_open_backdoor(dag.drop_outgoing_edges(mediators), mediators, y, {x})
            )
            assert is_valid == (not check_frontdoor(dag, [x], y, mediators))
            valid += [mediators] * is_valid
        assert sorted(map(sorted, iterate_frontdoor_sets(dag, x, y))) == sorted(
            map(sorted, filter_minimal(valid))
        )


def test_roles_agree_with_the_paths():
    for dag, xs, y, others, _ in generate_cases():
        oracle, role = PathOracle(dag, xs, y), classify_roles(dag, xs, y)
        mediators = {node for path in oracle.causal for node in path[1:-1]}
        assert {node for node in others if role[node] == "mediator"} == mediators
        if oracle.is_valid(set()) and len(xs) == 1:
            assert "confounder" not in role.values()
            for node in others:
                if role[node] in ("instrument", "precision", "unrelated"):
                    assert oracle.is_valid({node})
                if role[node] == "collider":
                    assert not oracle.is_valid({node})
