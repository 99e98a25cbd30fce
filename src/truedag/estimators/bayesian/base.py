"""Posterior estimates in a Gaussian linear model, for any prior on the covariates' coefficients.

The intercept and the exposure's terms have a flat prior. They are partialled out first, and drawn
last, conditional on the others.
"""

from abc import abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from pydantic import Field

from truedag.estimand.definition import Estimand
from truedag.estimation.batch import Batch
from truedag.estimation.design.matrix import Design
from truedag.estimation.design.model_data import ModelData
from truedag.estimation.estimates import Estimate, Estimates, Failure, add_failure
from truedag.estimation.glm.families import FAMILIES
from truedag.estimation.glm.links import LINKS
from truedag.estimation.inference.standardization import linearize_effect
from truedag.estimation.inference.term_selection import match_terms
from truedag.estimation.linalg.elimination import compute_inverse_root
from truedag.estimation.regression_fit import RegressionFit
from truedag.estimation.solution import Solution
from truedag.estimators.base import EFFECT, EstimatorFit, EstimatorOptions, Feature
from truedag.estimators.bayesian.mcmc_diagnostics import compute_ess, compute_rhat
from truedag.estimators.formula_estimator import create_generators
from truedag.estimators.reasons import EstimatorReason
from truedag.estimators.selection.base import SelectableTerms, SelectionEstimator
from truedag.estimators.selection.scaling import ScaledDesign
from truedag.estimators.selection.sweep_operator import get_swept_mask, sweep_columns
from truedag.flags import Finding, FlagKind
from truedag.language.values import Array

_MAX_RHAT = 1.05
_MIN_EFFECTIVE_DRAWS = 100
_MAX_UNMIXED_FRACTION = 0.1


class SamplerOptions(EstimatorOptions):
    """The keys of the Bayesian estimators."""

    draws: int = Field(default=500, ge=20, le=100_000, description="Draws kept from each chain.")
    chains: int = Field(default=4, ge=1, le=32, description="Independent chains.")


@dataclass(frozen=True)
class PosteriorProblem:
    """The sufficient statistics of the optional columns, with the forced ones partialled out.

    Attributes
    ----------
    products
        The cross-products of those columns and the response, each first scaled to an sd of 1.
    df, row_counts
        Each replicate's residual degrees of freedom and number of rows.
    selectable
        The terms of the optional columns.
    generators
        Each replicate's random stream.
    """

    products: Array
    df: Array
    row_counts: Array
    selectable: SelectableTerms
    generators: Sequence[np.random.Generator]

    @cached_property
    def term_columns(self) -> list[Array]:
        """Each term's indices in `products`."""
        return [
            np.searchsorted(self.selectable.optional_columns, columns)
            for columns in self.selectable.columns
        ]

    def draw_gamma(self, shape: tuple[int, ...]) -> Array:
        """Draw Gamma(df / 2) variates g, so that RSS / (2 g) is a posterior draw of sigma²."""
        pairs = zip(self.generators, self.df, strict=True)
        return np.array([generator.standard_gamma(df / 2, shape) for generator, df in pairs])


class BayesianEstimator(SelectionEstimator):
    """A Gaussian linear model whose subclasses supply the prior on the covariates' coefficients."""

    options_type = SamplerOptions
    options: SamplerOptions
    capabilities = replace(
        SelectionEstimator.capabilities,
        unsupported=(
            *SelectionEstimator.capabilities.unsupported,
            Feature.NON_GAUSSIAN,
            Feature.CUSTOM_SE,
        ),
    )

    @abstractmethod
    def sample_coefficients(self, problem: PosteriorProblem) -> tuple[Array, Array, Array]:
        """Draw from the posterior of the optional columns' coefficients.

        Returns
        -------
        coefficients
            Shape (replicates, columns, chains, draws).
        sigma
            Shape (replicates, chains, draws).
        inclusion
            Each term's inclusion indicator or probability, of shape (replicates, terms).
        """

    def count_cells(self, design: Design, estimand: Estimand | None) -> int:
        """Add the storage of the chains."""
        width = len(design.columns) + 1
        chain_cells = width * (self.options.draws + width)
        return super().count_cells(design, estimand) + self.options.chains * chain_cells

    def fit_chunk(
        self, batch: Batch, estimand: Estimand | None, terms: Collection[str]
    ) -> EstimatorFit:
        """Sample the posterior once, and summarize the effect and `terms` from its draws."""
        data = self.regression.build_data(batch)
        selectable = self.find_selectable_terms(data.design, estimand)
        beta, sigma, effect_noise, inclusion, failure = self._draw_posterior(data, selectable)
        names = data.design.names
        draws = dict(zip(names, beta.swapaxes(0, 1), strict=True))
        draws["(sigma)" if "sigma" in names else "sigma"] = sigma
        matched = match_terms(terms, draws)

        mean: Array = beta.mean(-1)
        variance: Array = sigma.mean(-1) ** 2
        deviations: Array = beta - mean[..., None]
        covariance = deviations @ deviations.mT / ((beta.shape[-1] - 1) * variance[:, None, None])
        solution = Solution(
            failure,
            mean,
            compute_inverse_root(covariance, 1e-15) @ covariance,
            variance,
            aliased=np.zeros(mean.shape, bool),
            edf=np.count_nonzero(mean, axis=1),
            loglik=variance * np.nan,
        )
        fit = RegressionFit(data, solution, FAMILIES["gaussian"], LINKS["identity"])
        estimates = fit.summarize(estimand, (), selectable.compute_inclusion_statistics(inclusion))
        if estimand:
            value, linearization, _ = linearize_effect(fit, estimand)
            draws[EFFECT] = value[:, None] + (linearization.gradient[:, None] @ deviations)[:, 0]
            if linearization.influence is not None:  # the sampling error of the row average
                row_variance = fit.dependence.compute_variance(linearization.influence)
                draws[EFFECT] += effect_noise * np.sqrt(row_variance)[:, None]
            estimates = replace(
                estimates, effect=replace(_summarize_draws(draws[EFFECT]), value=value)
            )
        shape = len(beta), self.options.chains, self.options.draws
        chains = {name: values.reshape(shape) for name, values in draws.items()}
        reported = {*matched.values(), *draws.keys() & {EFFECT}} or draws
        monitored = np.stack([chains[name] for name in reported], 1)
        mixing = {"ess": compute_ess(monitored).min(1), "rhat": compute_rhat(monitored).max(1)}
        estimates = replace(
            estimates,
            failure=add_failure(
                estimates.failure, ~np.isfinite(mixing["rhat"]), Failure.NOT_FINITE
            ),
            terms={spelling: _summarize_draws(draws[name]) for spelling, name in matched.items()},
            statistics={**estimates.statistics, **mixing},
        )
        return EstimatorFit(estimates, fit, chains)

    def _draw_posterior(
        self, data: ModelData, selectable: SelectableTerms
    ) -> tuple[Array, Array, Array, Array, Array]:
        """Return beta, sigma, spare normal variates, term inclusion and failure codes.

        The last axis of the first three runs over the draws of all chains.
        """
        scaled = ScaledDesign.from_model_data(data)
        count = len(scaled.products)
        forced, optional = selectable.forced_columns, selectable.optional_columns
        shape = self.options.chains, self.options.draws
        generators = create_generators(data.frame.batch, count)
        tableau = sweep_columns(scaled.products, forced)
        row_counts = np.broadcast_to(data.frame.row_counts, count)
        failure = np.zeros(count, np.int8)
        failure = add_failure(failure, row_counts < len(forced) + 3, Failure.TOO_FEW_ROWS)
        failure = add_failure(
            failure, ~get_swept_mask(tableau)[:, forced].all(1), Failure.COLLINEAR
        )
        failure = add_failure(failure, tableau[:, -1, -1] < 1e-14, Failure.NOT_FINITE)
        indices = np.append(optional, -1)
        products = tableau[:, indices[:, None], indices] * row_counts[:, None, None]
        products[failure != 0] = np.eye(len(indices))
        df = np.maximum(row_counts - len(forced), 3)
        problem = PosteriorProblem(products, df, row_counts, selectable, generators)
        if len(optional):
            coefficients, sigma, inclusion = self.sample_coefficients(problem)
        else:
            sigma = np.sqrt(products / (2 * problem.draw_gamma(shape)))
            coefficients, inclusion = np.empty((count, 0, *shape)), np.empty((count, 0))

        size = shape[0] * shape[1]
        noise = np.array([rng.standard_normal((len(forced) + 1, size)) for rng in generators])
        sigma = sigma.reshape(count, 1, size) / np.sqrt(row_counts)[:, None, None]
        beta = np.empty((count, len(data.design.columns), size))
        beta[:, optional] = coefficients = coefficients.reshape(count, len(optional), size)
        root = compute_inverse_root(scaled.products[:, forced[:, None], forced])
        beta[:, forced] = (
            tableau[:, forced, -1:]
            - tableau[:, forced[:, None], optional] @ coefficients
            + root.mT @ noise[:, 1:] * sigma
        )
        sigma = sigma[:, 0] * scaled.response_norm[:, None]
        return scaled.unscale_coefficients(beta), sigma, noise[:, 0], inclusion, failure

    def diagnose_estimates(self, estimates: Estimates) -> tuple[Finding, ...]:
        """Report chains whose R-hat or effective sample size fails in over 10% of the fits."""
        rhat, ess = (estimates.statistics[name][estimates.failure == 0] for name in ("rhat", "ess"))
        unmixed = (rhat > _MAX_RHAT) | (ess < _MIN_EFFECTIVE_DRAWS)
        if unmixed.sum() <= _MAX_UNMIXED_FRACTION * len(unmixed):
            return ()
        details = {
            "fraction": unmixed.mean(),
            "fit_count": len(unmixed),
            "rhat": rhat.max(),
            "ess": ess.min(),
            "draws": self.options.draws,
        }
        return (Finding(FlagKind.UNMIXED, EstimatorReason.CHAINS_UNMIXED, details=details),)


def _summarize_draws(draws: Array) -> Estimate:
    low, high = np.quantile(np.sort(draws, 1), (0.025, 0.975), 1)
    return Estimate(draws.mean(1), draws.std(1, ddof=1), None, low, high)
