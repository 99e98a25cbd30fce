"""An analysis for each combination of settings, with an optional checkpoint."""

import hashlib
import json
import math
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import product
from numbers import Real
from pathlib import Path
from typing import Any

from truedag.errors import TruedagError, suggest_closest_name
from truedag.estimand.definition import Estimand
from truedag.files import PathLike, read_text, remove_temporary_files, write_atomically
from truedag.parallel import Workers
from truedag.simulation.counterfactual import build_estimand
from truedag.simulation.sampler import Sampler
from truedag.simulation.streams import choose_seed
from truedag.spec.model import Spec
from truedag.spec.overrides import override_params
from truedag.spec.serialization import require_serializable, to_plain_document
from truedag.study import serialization
from truedag.study.analysis import LIBRARY_VERSIONS, resolve_study_size, run_analysis
from truedag.study.noise_cache import NoiseCache
from truedag.study.records import AnalysisRecord, SweepCell, SweepRecord
from truedag.study.search_axis import check_variable_param

type Settings = dict[str, float | int]

MAX_SWEEP_CELLS = 10_000
_MIN_CELLS_TO_DISTRIBUTE = 8  # with fewer, an executor gets parts of cells


def run_sweep(
    spec: Spec,
    vary: Mapping[str, Iterable[float]],
    n: int | None,
    replicates: int | None,
    seed: int | None,
    workers: Workers,
    checkpoint: PathLike | None = None,
) -> SweepRecord:
    """Run an analysis for each combination of the values in `vary`.

    Parameters
    ----------
    spec
        The model.
    vary
        The values of "n" and of scalar params.
    n, replicates, seed
        None selects the spec's. Every cell has the same seed, contrast and scale.
    workers
        Where the cells run.
    checkpoint
        A directory in which completed cells are saved, and from which they are reused.
    """
    grid = _build_grid(spec, vary)
    n, replicates = resolve_study_size(spec, n, replicates)
    for settings in grid:  # so that a bad value is found before any work is done
        resolve_study_size(*_apply_settings(spec, settings, n), replicates)
    estimand = build_estimand(Sampler(spec, n)) if spec.question else None
    store = _Checkpoint(Path(checkpoint), spec, n, replicates) if checkpoint is not None else None
    if store and seed is None and spec.seed is None:
        seed = store.load_or_create_seed()
    job = _CellJob(spec, n, replicates, choose_seed(seed, spec.seed), estimand, NoiseCache())
    records = {
        i: saved
        for i, settings in enumerate(grid)
        if store and (saved := store.load_cell(job.seed, settings))
    }
    pending = [i for i in range(len(grid)) if i not in records]

    def run_locally(settings: Settings) -> AnalysisRecord:
        cell_workers = replace(
            workers,
            progress=lambda fraction: workers.report_progress(
                (len(records) + fraction) / len(grid)
            ),
        )
        return job(settings, cell_workers)

    distributes_cells = workers.executor is not None and len(pending) >= _MIN_CELLS_TO_DISTRIBUTE
    runner, function = (workers, job) if distributes_cells else (Workers(1), run_locally)
    with closing(runner.map_unordered(function, [grid[i] for i in pending])) as completed:
        for index, record in completed:
            records[pending[index]] = record
            if store:
                store.save_cell(job.seed, grid[pending[index]], record)
            workers.report_progress(len(records) / len(grid))
    cells = tuple(SweepCell(settings, records[i]) for i, settings in enumerate(grid))
    return SweepRecord(
        versions=LIBRARY_VERSIONS,
        spec=to_plain_document(spec),
        title=spec.title,
        seed=job.seed,
        cells=cells,
    )


def _build_grid(spec: Spec, vary: Mapping[str, Iterable[float]]) -> list[Settings]:
    if not isinstance(vary, Mapping) or not vary:
        raise TruedagError(
            "vary must map n or a param to a list of values", hint='For example, {"n": [50, 100]}.'
        )
    axes = {}
    for name, values in vary.items():
        if name != "n" and name not in spec.params:
            hint = suggest_closest_name(str(name), ["n", *spec.params])
            raise TruedagError(f"cannot vary {name}: it is not n or a param", hint=hint)
        if name in spec.params:
            check_variable_param(spec, name)
        items: list[Any] = [values]
        if isinstance(values, Iterable):
            items = [value for _, value in zip(range(MAX_SWEEP_CELLS + 1), values, strict=False)]
        if not items or not all(
            isinstance(value, Real) and math.isfinite(value) for value in items
        ):
            raise TruedagError(f"{name} needs a list of numbers to vary over")
        axes[name] = [
            *dict.fromkeys(int(x) if name == "n" and x % 1 == 0 else float(x) for x in items)
        ]
    if math.prod(map(len, axes.values())) > MAX_SWEEP_CELLS:
        raise TruedagError(f"the sweep is over the limit of {MAX_SWEEP_CELLS:,} cells")
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]


def _apply_settings(spec: Spec, settings: Settings, n: int) -> tuple[Spec, Any]:
    params = {name: value for name, value in settings.items() if name in spec.params}
    return override_params(spec, params), n if "n" in params else settings.get("n", n)


@dataclass(frozen=True)
class _CellJob:
    spec: Spec
    n: int
    replicates: int
    seed: int
    estimand: Estimand | None
    noise_cache: NoiseCache

    def __call__(self, settings: Settings, workers: Workers | None = None) -> AnalysisRecord:
        spec, n = _apply_settings(self.spec, settings, self.n)
        return run_analysis(
            spec,
            n,
            self.replicates,
            self.seed,
            workers or Workers(1),
            self.estimand,
            self.noise_cache,
        )


class _Checkpoint:
    """One file per cell, named by a hash of everything that determines its result."""

    def __init__(self, directory: Path, spec: Spec, n: int, replicates: int) -> None:
        require_serializable(spec, "a checkpoint")
        try:
            directory.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise TruedagError(
                f"cannot keep a checkpoint in {directory}: {error.strerror}"
            ) from None
        remove_temporary_files(directory)
        self.directory = directory
        self.study = [to_plain_document(spec), n, replicates, LIBRARY_VERSIONS]

    def _get_path(self, name: str, *key: Any) -> Path:
        digest = hashlib.sha256(json.dumps([self.study, *key]).encode()).hexdigest()
        return self.directory / f"{name}-{digest[:24]}.json"

    def load_or_create_seed(self) -> int:
        """Return the seed that was drawn when this sweep first started."""
        path = self._get_path("seed")
        if not path.exists():
            write_atomically(path, str(choose_seed()))
        if not (text := read_text(path).strip()).isdecimal():
            raise TruedagError(f"{path} does not hold a seed", hint="Delete it to start again.")
        return int(text)

    def load_cell(self, seed: int, settings: Settings) -> AnalysisRecord | None:
        """Return the saved analysis at `settings`, or None."""
        try:
            record = serialization.load_record(self._get_path("cell", seed, settings))
        except TruedagError:  # absent or corrupt, so the cell is computed again
            return None
        return record if isinstance(record, AnalysisRecord) else None

    def save_cell(self, seed: int, settings: Settings, record: AnalysisRecord) -> None:
        """Save the analysis at `settings`."""
        serialization.save_record(record, self._get_path("cell", seed, settings))
