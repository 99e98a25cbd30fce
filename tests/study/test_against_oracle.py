"""Random models, held against a slow oracle that shares no code with the package."""

import math

import pytest
from helpers.random_studies import check_combined_model
from helpers.reference_simulator import RandomModel
from hypothesis import given, settings
from hypothesis import strategies as st

seeds = st.integers(0, 10**6)


@settings(max_examples=50)
@given(seeds)
def test_in_linear_models_the_truth_the_limit_the_graph_and_the_replicates_agree(seed):
    oracle = RandomModel(seed, linear=True)
    result = oracle.build_model().analyze(workers=1)
    for formula, terms in oracle.sets.items():
        candidate, (limit, truth) = result[formula], oracle.compute_limit(terms)
        assert result.truth.exact
        assert result.truth.value == pytest.approx(truth)
        assert candidate.limit == pytest.approx(limit, abs=1e-9)
        assert candidate.valid == oracle.is_valid(terms)
        assert candidate.estimate == pytest.approx(limit, abs=5 * candidate.bias_mcse)
        if candidate.valid:
            assert limit == pytest.approx(truth)
            assert candidate.verdict == "sound"
        elif abs(limit - truth) > 0.5 * candidate.empirical_se:
            assert candidate.biased


@settings(max_examples=30)
@given(seeds)
def test_with_mixed_features_the_truth_the_fits_and_the_graph_match_the_oracle(seed):
    oracle = RandomModel(seed)
    model = oracle.build_model(n=100)
    result, data = model.analyze(replicates=50, workers=1), model.sample()
    truth, error = oracle.simulate_truth(n=100, size=3000)
    tolerance = 4.5 * math.hypot(error, result.truth.mcse) + 1e-9
    assert result.truth.value == pytest.approx(truth, abs=tolerance)
    first = result.estimates.query("replicate == 0").set_index("candidate")
    for formula, terms in oracle.sets.items():
        assert result[formula].valid == oracle.is_valid(terms)
        if not first.loc[formula, "failed"]:
            estimate = oracle.estimate_effect(data, terms)
            assert first.loc[formula, "estimate"] == pytest.approx(estimate, abs=1e-4)


@pytest.mark.parametrize("seed", range(4, 10))
def test_combined_features_are_right_or_refused_with_a_hint(seed):
    record, distances = check_combined_model(seed, 50) or (None, [])
    assert record is None or record.advice
    assert max(distances, default=0) < 5
