import numpy as np
import pytest
from scipy import integrate, stats

from truedag.estimation.estimates import Estimate
from truedag.simulation.effect import Effect
from truedag.study.measures import Replicates, compute_measures, compute_normal_crps


def build_replicates(values, se=1.0, failure=0):
    values = np.array(values, float)
    return Replicates.from_estimate(
        Estimate(values, se + 0 * values), np.zeros(len(values)) + failure
    )


def test_the_measures_of_a_small_study_by_hand():
    measures = compute_measures(
        build_replicates([0, 1, 2, 5, 99], failure=np.array([0, 0, 0, 0, 1])), Effect(1.0)
    )
    variance = (4 + 1 + 0 + 9) / 3
    assert (measures.estimate, measures.bias, measures.model_se) == (2, 1, 1)
    assert (measures.empirical_se, measures.bias_mcse) == pytest.approx(
        (variance**0.5, variance**0.5 / 2)
    )
    assert measures.rmse == pytest.approx(((1 + 0 + 1 + 16) / 4) ** 0.5)
    assert (measures.coverage, measures.coverage_mcse) == pytest.approx(
        (0.75, (0.75 * 0.25 / 4) ** 0.5)
    )
    assert measures.power == 2 / 5  # the failed fit is a miss


@pytest.mark.parametrize(("error", "sd"), [(0, 1), (-2, 0.5), (0.3, 4)])
def test_the_crps_is_its_integral(error, sd):
    distribution = stats.norm(error, sd)
    below = integrate.quad(lambda t: distribution.cdf(t) ** 2, -np.inf, 0)[0]
    above = integrate.quad(lambda t: distribution.sf(t) ** 2, 0, np.inf)[0]
    assert compute_normal_crps(np.array(error), np.array(sd)) == pytest.approx(below + above)


@pytest.mark.parametrize("count", [10, 200, 2000])
def test_an_unbiased_estimator_is_called_biased_less_than_once_in_a_thousand(count):
    studies = np.random.default_rng(count).normal(size=(6000, count))
    assert (
        sum(compute_measures(build_replicates(study), Effect(0.0)).biased for study in studies) < 6
    )


def test_a_bias_must_matter_and_stand_clear_of_the_truths_own_error():
    values = build_replicates(stats.norm.ppf((np.arange(100_000) + 0.5) / 100_000))
    assert compute_measures(values, Effect(0.15)).biased
    assert not compute_measures(values, Effect(0.05)).biased
    assert not compute_measures(values, Effect(0.15, mcse=0.1, exact=False)).biased
    assert compute_measures(values, Effect(5.0, exact=False, settled=False)).biased is None


def test_rounding_is_no_difference():
    measures = compute_measures(build_replicates([0.1 + 0.2] * 50, se=0.0), Effect(0.3))
    assert (measures.biased, measures.coverage) == (False, 1)
