"""Bayesian model averaging over which terms belong in a linear model.

Every model that respects marginality, and leaves a residual, is equally likely beforehand. Its
coefficients have Zellner's g-prior with g = n, one row's information, and p(sigma) ∝ 1 / sigma.
"""

from collections.abc import Iterator

import numpy as np

from truedag.estimand.definition import Estimand
from truedag.estimation.design.matrix import Design
from truedag.estimators.bayesian.base import BayesianEstimator, PosteriorProblem
from truedag.estimators.selection.base import SelectableTerms
from truedag.estimators.selection.sweep_operator import (
    TermMoves,
    get_swept_mask,
    sweep_columns,
    sweep_to_subset,
)
from truedag.language.values import Array

_MAX_ENUMERATED_CELLS = 1 << 20  # in all models' tableaus: enough for 12 one-column terms
_BLOCK_SIZE = 25  # draws per vectorized step


class BmaEstimator(BayesianEstimator):
    """Bayesian model averaging, by enumeration of the models or by Gibbs sampling."""

    name = "bma"
    summary = "Averages over every subset of the covariates, weighted by its posterior probability."

    def count_cells(self, design: Design, estimand: Estimand | None) -> int:
        """Add the storage of the enumerated models' tableaus."""
        selectable = self.find_selectable_terms(design, estimand)
        tableaus = (
            2 ** len(selectable.terms) + _BLOCK_SIZE * self.options.chains
            if _can_enumerate(selectable)
            else 0
        )
        return super().count_cells(design, estimand) + tableaus * len(design.columns) ** 2

    def sample_coefficients(self, problem: PosteriorProblem) -> tuple[Array, Array, Array]:
        """Draw a model, then sigma, and then the coefficients given both."""
        shape, generators = (self.options.chains, self.options.draws), problem.generators
        models, p = _ModelSampler(problem, *shape), problem.products.shape[1] - 1
        normal = np.array([generator.standard_normal((*shape, p)) for generator in generators])
        gamma = problem.draw_gamma(shape)
        # Normal variates with covariance X'X: a model's (X'X)⁻¹ maps them to its own covariance.
        # The symmetric root has no arbitrary signs, so rounding cannot change the draws.
        values, vectors = np.linalg.eigh(models.products[:, :p, :p])
        root = (vectors * np.sqrt(np.maximum(values, 0))[:, None]) @ vectors.mT
        noise, shrinkage = normal @ root[:, None], models.shrinkage[..., None]
        coefficients, sigma = np.empty_like(noise), np.empty_like(gamma)
        search = (
            models.sample_by_enumeration
            if _can_enumerate(problem.selectable)
            else models.sample_by_gibbs
        )
        for step, tableaus in search():
            rss = (1 - shrinkage) * models.total_sum_of_squares[..., None] + shrinkage * tableaus[
                ..., p, p
            ]
            sigma[..., step] = np.sqrt(rss / (2 * gamma[..., step]))
            kept = get_swept_mask(tableaus)
            perturbation = (
                noise[:, :, step] * kept * (sigma[..., step] * np.sqrt(shrinkage))[..., None]
            )
            drawn = tableaus[..., :p, p] * shrinkage[..., None]
            drawn += np.einsum("...ij,...j->...i", tableaus[..., :p, :p], perturbation)
            coefficients[:, :, step] = drawn * kept
        return (
            np.moveaxis(coefficients, -1, 1),
            sigma * np.sqrt(models.row_counts),
            models.inclusion_probabilities,
        )


def _can_enumerate(selectable: SelectableTerms) -> bool:
    return (len(selectable.optional_columns) + 1) ** 2 << len(
        selectable.terms
    ) <= _MAX_ENUMERATED_CELLS


class _ModelSampler:
    """Two samplers of models. Each yields tableaus of shape (replicates, chains, block, …)."""

    def __init__(self, problem: PosteriorProblem, chains: int, draws: int) -> None:
        self.problem, self.chains, self.draws = problem, chains, draws
        self.row_counts = problem.row_counts.clip(1)[:, None, None]
        self.products = problem.products / self.row_counts  # scaled to a unit diagonal
        self.total_sum_of_squares, self.shrinkage = (
            self.products[:, -1, -1:],
            (self.row_counts / (self.row_counts + 1))[:, 0],
        )
        self.inclusion_probabilities = np.zeros((len(self.row_counts), len(problem.term_columns)))

    def _compute_log_evidence(
        self, rss: Array, rank: Array, replicates: Array | slice = slice(None)
    ) -> Array:
        """Return the log marginal likelihoods of models with `rss` and `rank` in `replicates`."""
        shrinkage, df = self.shrinkage[replicates], self.problem.df[replicates, None]
        shrunken = (1 - shrinkage) * self.total_sum_of_squares[replicates] + shrinkage * rss
        twice_evidence = rank * np.log1p(-shrinkage) - df * np.log(shrunken)
        has_residual: Array = rank < df
        evidence: Array = np.where(has_residual, twice_evidence / 2, -np.inf)
        return evidence

    def sample_by_enumeration(self) -> Iterator[tuple[slice, Array]]:
        """Independent draws from the exact probabilities of all models."""
        problem, (replicates, k, _) = self.problem, self.products.shape
        count = len(problem.term_columns)
        tableaus = self.products[:, None]
        for columns in problem.term_columns:
            extended = sweep_columns(tableaus.reshape(-1, k, k), columns)
            tableaus = np.concatenate([tableaus, extended.reshape(tableaus.shape)], 1)
        models = np.arange(2**count)[:, None] >> np.arange(count) & 1 == 1
        evidence = self._compute_log_evidence(
            tableaus[..., -1, -1], get_swept_mask(tableaus).sum(-1)
        )
        evidence[:, ((models @ problem.selectable.dependencies) & ~models).any(1)] = -np.inf
        probabilities = np.exp(evidence - evidence.max(1, keepdims=True))
        probabilities /= probabilities.sum(1, keepdims=True)
        self.inclusion_probabilities += probabilities @ models
        model_indices = np.array([
            np.searchsorted(shrinkage.cumsum()[:-1], generator.random((self.chains, self.draws)))
            for generator, shrinkage in zip(problem.generators, probabilities, strict=True)
        ])  # fmt: skip
        own = np.arange(replicates)[:, None, None]
        for start in range(0, self.draws, _BLOCK_SIZE):
            step = slice(start, start + _BLOCK_SIZE)
            yield step, tableaus[own, model_indices[..., step]]

    def sample_by_gibbs(self) -> Iterator[tuple[slice, Array]]:
        """Gibbs sampling of one term after another. Every other chain starts from the full model.

        Most terms stay as they are, so a chain skips straight to the next one that moves.
        """
        problem, (replicates, k, _) = self.problem, self.products.shape
        count, moves = len(problem.term_columns), TermMoves(problem.term_columns)
        replicate_indices, order = np.arange(replicates).repeat(self.chains), np.arange(count)
        term_of = order.repeat([len(columns) for columns in problem.term_columns])
        models = np.tile(np.arange(self.chains)[:, None] % 2 == 1, (replicates, count))
        models[problem.df[replicate_indices] < k] = False  # the full model is saturated
        warmup = max(2, self.draws // (10 * _BLOCK_SIZE)) * _BLOCK_SIZE
        for step in range(-warmup, self.draws):
            if step % _BLOCK_SIZE == 0:  # restart, as sweeps accumulate rounding error
                tableaus = self.products[replicate_indices]
                sweep_to_subset(tableaus, models[:, term_of])
                size = (self.chains, _BLOCK_SIZE, count)
                logistic_variates = np.concatenate(
                    [generator.logistic(size=size) for generator in problem.generators]
                )
            thresholds = logistic_variates[:, step % _BLOCK_SIZE]
            while True:
                rss, change = moves.evaluate_moves(tableaus, models)
                rank = get_swept_mask(tableaus).sum(1, keepdims=True)
                gains = self._compute_log_evidence(rss, rank + change, replicate_indices)
                gains -= self._compute_log_evidence(tableaus[:, -1, -1:], rank, replicate_indices)
                accepted = (gains > thresholds) & problem.selectable.find_allowed_moves(models)
                next_term = np.where(moving := accepted.any(1), accepted.argmax(1), count)[:, None]
                if not moving.any():
                    break
                models ^= order == next_term
                thresholds[order <= next_term] = np.inf
                sweep_to_subset(tableaus, models[:, term_of])
            if step >= 0:
                self.inclusion_probabilities += (
                    models.reshape(replicates, -1, count).mean(1) / self.draws
                )
                yield slice(step, step + 1), tableaus.reshape(replicates, -1, 1, k, k)
