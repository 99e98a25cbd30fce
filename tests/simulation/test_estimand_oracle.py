"""Random combinations of population, mediation, scale and summary against brute force."""

import numpy as np
import pytest
from helpers.estimand_oracle import RandomEstimand

from truedag.simulation.counterfactual import build_estimand
from truedag.simulation.effect import compute_true_effect
from truedag.simulation.sampler import Sampler


@pytest.mark.parametrize("seed", range(30))
def test_the_truth_matches_brute_force(seed):
    oracle = RandomEstimand(seed)
    sampler = Sampler(oracle.build_model().spec, 500)
    effect = compute_true_effect(sampler, build_estimand(sampler), seed, max_rows=130_000)
    expected, error = oracle.compute_truth(30_000)
    tolerance = 4.5 * np.hypot(error, np.nan_to_num(effect.mcse)) + 1e-9
    assert effect.value == pytest.approx(expected, abs=tolerance)
