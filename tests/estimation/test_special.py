"""Our gamma functions against SciPy's."""

import numpy as np
from numpy.testing import assert_allclose
from scipy import special

from truedag.estimation.glm.special import (
    compute_log_gamma,
    compute_polygammas,
    evaluate_at_counts,
)

X = np.geomspace(1e-12, 1e15, 2000)[None]


def test_gamma_functions_over_their_range():
    digamma, trigamma = compute_polygammas(X)
    assert_allclose(digamma, special.digamma(X), 1e-12, 3e-12)
    assert_allclose(trigamma, special.polygamma(1, X), 2e-11)


def test_tables_give_what_the_functions_give():
    counts, shift = np.random.default_rng(1).poisson(3, (4, 100)) * 1.0, X[:, 900:904].T
    for values in (counts, counts[:1], counts + 0.5, 100 * counts):
        assert_allclose(
            evaluate_at_counts(compute_polygammas, values, shift),
            compute_polygammas(values + shift),
            1e-14,
        )
        assert_allclose(compute_log_gamma(values), special.gammaln(values + 1), 1e-12, 2e-12)
