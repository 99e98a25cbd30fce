"""The replication stage: fitting estimators to many simulated data sets."""

import math
from collections.abc import Collection, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import batched, pairwise
from typing import Any

from truedag.estimation.estimates import Estimates, concatenate_estimates
from truedag.language.syntax import collect_names
from truedag.parallel import Workers
from truedag.simulation.sampler import Sampler
from truedag.study.noise_cache import CachedStreams, NoiseCache
from truedag.study.plan import PlannedCandidate

_BATCH_ROWS = 270_000
_MAX_BATCH_CELLS = 3_000_000
_MIN_BATCH_COUNT = 4
# A least-squares study this small takes less time than threads would lose to the GIL.
_MAX_SERIAL_CELLS = 900_000
_MAX_TASK_COUNT = 512
# A task for another process must be large enough to amortize its serialization.
_MIN_REMOTE_BATCHES = 2


@dataclass(frozen=True, eq=False)
class ReplicateRunner:
    """Draws batches of replicates and fits every candidate to each.

    Attributes
    ----------
    sampler
        The model, compiled for one data set size.
    candidates
        By name.
    seed, purpose
        Together they select the random streams; each purpose has independent data sets.
    terms
        The coefficients to estimate besides the effect; "*" selects all.
    noise_cache
        Random numbers shared with other runs. It changes no result.
    """

    sampler: Sampler
    candidates: Mapping[str, PlannedCandidate]
    seed: int
    terms: Collection[str] = ()
    purpose: str = "data"
    noise_cache: NoiseCache | None = None
    _study_cache: dict[Any, Any] = field(default_factory=dict)

    def run(self, replicates: int, workers: Workers) -> dict[str, Estimates]:
        """Return each candidate's estimates in `replicates` data sets, whatever the `workers`."""
        sampler = self.sampler
        batch_size = sampler.choose_batch_size(sampler.structure)
        # Larger batches amortize each fit's fixed cost, which holds the GIL. They are similar in
        # size and even in number, so that two threads finish together.
        formulas = (item.estimator.formula for item in self.candidates.values())
        is_mixed = any(formula and formula.random for formula in formulas)  # twice the fixed cost
        max_rows = min(_BATCH_ROWS * (1 + is_mixed), _MAX_BATCH_CELLS // len(sampler.spec.nodes))
        unit_count = math.ceil(replicates / batch_size)
        max_units = max(1, max_rows // (batch_size * sampler.structure.n))
        batch_count = 2 * math.ceil(unit_count / max_units / 2)
        if replicates * sampler.structure.n > _BATCH_ROWS:  # each batch costs about 1.5 ms
            batch_count = max(batch_count, _MIN_BATCH_COUNT)
        cell_count = replicates * sampler.structure.n * len(sampler.spec.nodes)
        if cell_count <= _MAX_SERIAL_CELLS and self._is_least_squares:
            batch_count = 1
        batch_count = min(batch_count, unit_count)
        bounds = [unit_count * i // batch_count * batch_size for i in range(batch_count)]
        spans = [range(start, stop) for start, stop in pairwise([*bounds, replicates])]
        min_batches = _MIN_REMOTE_BATCHES if workers.executor else 1
        tasks = list(batched(spans, max(min_batches, batch_count // _MAX_TASK_COUNT), strict=False))
        if sampler.spec.functions and workers.threads is None:
            workers = replace(workers, threads=1)  # users' functions may not be thread-safe
        results: dict[int, list[dict[str, Estimates]]] = {}
        with closing(workers.map_unordered(self._run_task, tasks)) as completed:
            for index, result in completed:
                results[index] = result
                workers.report_progress(len(results) / len(tasks))
        batches = [batch for index in range(len(tasks)) for batch in results[index]]
        return {
            name: concatenate_estimates([batch[name] for batch in batches])
            for name in self.candidates
        }

    @property
    def _is_least_squares(self) -> bool:
        estimators = (item.estimator for item in self.candidates.values())
        return all(
            estimator.capabilities.plain_regression
            and estimator.regression is not None
            and not estimator.regression.is_iterative
            and not estimator.regression.formula.random
            for estimator in estimators
        )

    def _run_task(self, spans: tuple[range, ...]) -> list[dict[str, Estimates]]:
        n, columns, results = self.sampler.structure.n, self.list_required_columns(), []
        for span in spans:
            start, count = span.start, len(span)
            streams = CachedStreams(
                self.seed, n, start, count, self.purpose, cache=self.noise_cache
            )
            # The first batch draws every node, so that an error in any of them is reported.
            all_nodes = start == 0 and self.purpose == "data"
            for sampled in self.sampler.iterate_batches(streams, columns, all_nodes=all_nodes):
                batch = replace(
                    sampled,
                    study_cache=self._study_cache,
                    is_simulated=True,
                    needs_aic=len(self.candidates) > 1,
                )
                results.append(
                    {
                        name: item.estimator.estimate(
                            batch, item.identification.estimand, self.terms
                        )
                        for name, item in self.candidates.items()
                    }
                )
        return results

    def list_required_columns(self) -> tuple[str, ...]:
        """Return the variables that the candidates and their estimands read."""
        candidates = self.candidates.values()
        names = [reference.name for item in candidates for reference in item.estimator.references]
        for estimand in filter(None, (item.identification.estimand for item in candidates)):
            names += [*estimand.exposures, *estimand.transforms, *estimand.mediators]
            if population := estimand.population:
                names += (
                    collect_names(population.condition)
                    if population.condition
                    else [str(population.variable)]
                )
        return tuple(dict.fromkeys(names))
