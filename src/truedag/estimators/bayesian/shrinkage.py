"""The Bayesian lasso and the horseshoe, which differ only in the prior on each local scale.

    b_j ~ Normal(0, sigma² tau² lambda_j²),    tau ~ half-Cauchy(0, 1),    p(sigma) ∝ 1 / sigma

One Gibbs sampler serves both (Park and Casella 2008; Makalic and Schmidt 2016). The chains of all
replicates lie along the last axis of every array.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from truedag.estimators.bayesian.base import BayesianEstimator, PosteriorProblem
from truedag.language.values import Array

# The next lambda², from the last, from |b| / (sigma tau), and from standard normal and exponential
# variates: one and two for each coefficient.
type LocalVarianceSampler = Callable[[Array, Array, Array, Array], Array]

_BLOCK_SIZE = 125  # iterations whose random numbers are drawn together
# Bounds that keep the posterior precision positive definite.
_MIN_PRIOR_VARIANCE, _MAX_PRIOR_VARIANCE = 1e-30, 1e10


def run_gibbs_sampler(
    products: Array,
    df: Array,
    draw_local_variance: LocalVarianceSampler,
    generators: Sequence[np.random.Generator],
    chains: int,
    draws: int,
) -> tuple[Array, Array]:
    """Run the blocked Gibbs sampler on all replicates' chains together.

    Parameters
    ----------
    products
        [X y]'[X y] for p columns, after partialling out the columns with a flat prior.
    df
        Each replicate's residual degrees of freedom.
    draw_local_variance
        The conditional sampler of lambda².
    generators
        Each replicate's random stream.
    chains, draws
        The number of chains, and of draws kept from each.

    Returns
    -------
    b, sigma
        Shapes (replicates, p, chains, draws) and (replicates, chains, draws).
    """
    p = products.shape[1] - 1
    warmup = max(100, draws // 4)
    system = np.repeat(products.transpose(1, 2, 0), chains, -1)
    xx, xy = system[:p, :p], system[p, :p]
    # Overdispersed initial values, so that R-hat can detect non-convergence.
    tau2 = np.tile(np.geomspace(1e-3, 10, chains), len(generators))
    variance = np.ones_like(xy)
    kept = np.empty((draws, p + 1, len(tau2)))
    factor = np.empty_like(system)
    pivots = np.einsum("iib->ib", factor)
    noise = _generate_variates(generators, df, p, chains)
    for step, (normal, exponential, gamma) in zip(range(-warmup, draws), noise, strict=False):
        # sigma with b integrated out, then b: one Cholesky factor serves both.
        factor[:] = system
        pivots[:p] += 1 / np.clip(tau2 * variance, _MIN_PRIOR_VARIANCE, _MAX_PRIOR_VARIANCE)
        _factorize_cholesky(factor)
        sigma = pivots[p] / np.sqrt(2 * gamma[0])
        b = factor[p, :p] / sigma + normal[:p]  # in units of sigma
        for j in reversed(range(p)):
            b[j] /= pivots[j]
            if j:
                b[:j] -= factor[j, :j] * b[j]

        magnitude = np.abs(b) / np.sqrt(tau2)
        variance = draw_local_variance(
            variance, magnitude, normal[p:-1], exponential[2:].reshape(2, p, -1)
        )
        tau2 = (exponential[0] * tau2 / (1 + tau2) + (b * b / variance).sum(0) / 2) / gamma[1]
        # Interweaving: tau mixes slowly given a small b, so redraw it with b / tau fixed.
        precision = np.einsum("ijb,ib,jb->b", xx, b, b) + 2 * exponential[1] * tau2 / (1 + tau2)
        stretch = ((xy * b).sum(0) / sigma + np.sqrt(precision) * normal[-1]) / precision
        tau2 *= stretch * stretch
        if step >= 0:
            scale: Array = stretch * sigma
            kept[step, :p] = b * scale
            kept[step, p] = sigma
    arranged = kept.reshape(draws, p + 1, -1, chains).transpose(2, 1, 3, 0).copy()
    return arranged[:, :p], arranged[:, p]


def _factorize_cholesky(matrices: Array) -> None:
    """Overwrite the lower triangle with the factor: faster than LAPACK for small matrices."""
    for j in range(len(matrices)):
        column = matrices[j:, j]
        if j:
            column -= np.einsum("ikb,kb->ib", matrices[j:, :j], matrices[j, :j])
        column /= np.sqrt(column[0])


def _generate_variates(
    generators: Sequence[np.random.Generator], df: Array, p: int, chains: int
) -> Iterator[tuple[Array, Array, Array]]:
    """Yield one iteration's variates at a time. A replicate's chains use only its generator."""
    normal, exponential, gamma = (
        np.empty((_BLOCK_SIZE, count, len(generators) * chains))
        for count in (2 * p + 1, 2 * p + 2, 2)
    )
    while True:
        for i, generator in enumerate(generators):
            chain_slice = slice(i * chains, (i + 1) * chains)
            normal[..., chain_slice] = generator.standard_normal((_BLOCK_SIZE, 2 * p + 1, chains))
            exponential[..., chain_slice] = generator.standard_exponential(
                (_BLOCK_SIZE, 2 * p + 2, chains)
            )
            gamma[:, 0, chain_slice] = generator.standard_gamma(df[i] / 2, (_BLOCK_SIZE, chains))
            gamma[:, 1, chain_slice] = generator.standard_gamma((p + 1) / 2, (_BLOCK_SIZE, chains))
        yield from zip(normal, exponential, gamma, strict=True)


class ShrinkageEstimator(BayesianEstimator):
    """A global-local shrinkage prior. A term counts as kept if its 95% interval excludes 0."""

    draw_local_variance: LocalVarianceSampler

    def sample_coefficients(self, problem: PosteriorProblem) -> tuple[Array, Array, Array]:
        """Run the Gibbs sampler with the subclass's `draw_local_variance`."""
        options, selectable = self.options, problem.selectable
        coefficients, sigma = run_gibbs_sampler(
            problem.products,
            problem.df,
            self.draw_local_variance,
            problem.generators,
            options.chains,
            options.draws,
        )
        excludes_zero = np.zeros((len(sigma), len(selectable.design.columns)), bool)
        excludes_zero[:, selectable.optional_columns] = (
            np.abs((coefficients > 0).mean((2, 3)) - 0.5) > 0.475
        )
        return coefficients, sigma, selectable.reduce_to_terms(excludes_zero)


class BayesLassoEstimator(ShrinkageEstimator):
    """The Bayesian lasso (Park and Casella 2008): lambda² is exponential with mean 2."""

    name = "bayes_lasso"
    summary = "Shrinks the covariates' coefficients by a Laplace prior with an estimated scale."

    @staticmethod
    def draw_local_variance(
        variance: Array, magnitude: Array, normal: Array, exponential: Array
    ) -> Array:
        """Draw lambda², whose reciprocal is conditionally inverse Gaussian."""
        half_square = normal * normal / 2
        root = magnitude + half_square + np.sqrt(half_square * (half_square + 2 * magnitude))
        keeps_root: Array = exponential[0] > np.log1p(magnitude / root)
        return np.where(keeps_root, root, magnitude * magnitude / root)


class HorseshoeEstimator(ShrinkageEstimator):
    """The horseshoe prior, sampled as by Makalic and Schmidt (2016): lambda is half-Cauchy."""

    name = "horseshoe"
    summary = "Shrinks small coefficients strongly and large ones little, by the horseshoe prior."

    @staticmethod
    def draw_local_variance(
        variance: Array, magnitude: Array, normal: Array, exponential: Array
    ) -> Array:
        """Draw lambda², which is inverse gamma with an inverse gamma scale."""
        scale = exponential[0] * variance / (1 + variance) + magnitude * magnitude / 2
        return np.asarray(scale / exponential[1])
