"""The input of every estimator: many data sets of one shape."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from truedag.language.grouping import Grouping
from truedag.language.values import Array, Column


@dataclass(frozen=True, eq=False)
class Batch:
    """Replicated data sets. Real data are a batch of one.

    Attributes
    ----------
    columns : mapping of str to Column
        Each is (replicates, rows), or (1, rows) if it is the same in every replicate. Candidates
        share them, so they must not be modified.
    replicate_count, row_count : int
    mask : (replicates or 1, rows) bool array or None
        The rows that are in the data. The others still hold values.
    incomplete_columns : frozenset of str
        The columns that may hold missing values.
    integer_columns : frozenset of str
        The columns that a table shows as integers.
    groups : mapping of str to Grouping
        Precomputed groupings, by column name.
    series : Grouping or None
        The separate time series; None if the rows are one series.
    seed, first_replicate : int
        An estimator that draws uses the stream (seed, first_replicate + i) for replicate i.
    cache : dict
        Results that candidates share within this batch.
    study_cache : dict
        Results that all batches of a study share, such as a basis of time.
    is_simulated : bool
        Whether an error of 0.001 standard errors is acceptable, which permits float32.
    needs_aic : bool
        False if no two candidates are compared, so that the likelihood need not be evaluated.
    """

    columns: Mapping[str, Column]
    replicate_count: int
    row_count: int
    mask: Array | None = None
    incomplete_columns: frozenset[str] = frozenset()
    integer_columns: frozenset[str] = frozenset()
    groups: Mapping[str, Grouping] = field(default_factory=dict)
    series: Grouping | None = None
    seed: int = 0
    first_replicate: int = 0
    cache: dict[Hashable, Any] = field(default_factory=dict)
    study_cache: dict[Hashable, Any] = field(default_factory=dict)
    is_simulated: bool = False
    needs_aic: bool = True
