"""Risk sets of a batch of right-censored, possibly left-truncated and stratified data sets.

Rows are sorted by stratum and then by descending stop time, with censored rows before tied
events. The risk set of the event at sorted index i is then a prefix of the rows, less those that
have left it, so each sum over risk sets is a cumulative sum. A row is at risk on (start, stop].
"""

from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np

from truedag.language.values import Array

_BLOCK_SIZES = (*range(20, 33), *range(19, 7, -1))  # in order of preference


@dataclass(frozen=True)
class EventTimes:
    """Follow-up of each row. All arrays have the shape (replicates, rows).

    Attributes
    ----------
    stop : array
        Finite and non-negative, also in excluded rows.
    event : bool array
        Whether the event of interest occurred at `stop`. False in excluded rows.
    weights : array, optional
        Case weights, with 0 for excluded rows.
    start : array, optional
        Entry times, below `stop`.
    strata : int array, optional
        Stratum codes from 0.
    competing : bool array, optional
        Whether a competing event occurred at `stop`.
    """

    stop: Array
    event: Array
    weights: Array | None = None
    start: Array | None = None
    strata: Array | None = None
    competing: Array | None = None

    def starts_late(self, horizon: float) -> Array:
        """Return whether each replicate's first entry is after a tenth of `horizon`."""
        if self.start is None:
            return np.zeros(len(self.stop), bool)
        is_used = True if self.weights is None else self.weights > 0
        return self.start.min(1, initial=np.inf, where=is_used) > horizon / 10


@dataclass(frozen=True)
class RiskSets:
    """Sorted follow-up. Arrays have the shape (replicates, rows), in sorted order.

    Attributes
    ----------
    order : int array
        The original index of each sorted row.
    stop, event, weights, strata : array
        As in `EventTimes`.
    tie_first, tie_last : int array, optional
        The bounds of the run of tied events that a row is in. None without tied events.
    exit_index : int array, optional
        The first index whose risk set no longer holds the row, because that index is in a later
        stratum or its time is at or before the row's entry. None without strata and entry times.
    exit_order, exit_count : int array, optional
        The rows by ascending `exit_index`, and the number of rows with ``exit_index <= i``.
    """

    order: Array
    stop: Array
    event: Array
    weights: Array | None = None
    strata: Array | None = None
    tie_first: Array | None = None
    tie_last: Array | None = None
    exit_index: Array | None = None
    exit_order: Array | None = None
    exit_count: Array | None = None

    @classmethod
    def from_event_times(cls, times: EventTimes) -> RiskSets:
        """Sort the rows of `times`, in O(n log n) operations for each replicate."""
        keys = _encode_sort_keys(times.stop, times.event)
        exits: tuple[Array, ...] = ()
        if times.start is None and times.strata is None:
            order, keys = _sort_keys(keys)
        else:
            order, *exit_arrays = _sort_with_exits(keys, times)
            keys, exits = gather_rows(keys, order), tuple(exit_arrays)
        event, stop = (keys & 1).astype(bool), (~keys >> 1).view(float)
        is_tied = (keys[:, 1:] == keys[:, :-1]) & event[:, 1:]
        strata = None if times.strata is None else gather_rows(times.strata, order)
        if strata is not None:
            is_tied &= np.diff(strata) == 0
        tie_first, tie_last = _find_run_bounds(is_tied) if is_tied.any() else (None, None)
        weights = None if times.weights is None else gather_rows(times.weights, order)
        return cls(order, stop, event, weights, strata, tie_first, tie_last, *exits)

    def select_replicates(self, indices: Array) -> RiskSets:
        """Return the risk sets of the replicates at `indices`."""
        arrays = {field.name: getattr(self, field.name) for field in fields(self)}
        return replace(self, **{k: v[indices] for k, v in arrays.items() if v is not None})

    @property
    def is_plain(self) -> bool:
        """Whether there are no weights, tied events, strata or entry times."""
        return self.weights is None and self.tie_first is None and self.exit_index is None

    def sort_rows(self, values: Array) -> Array:
        """Reorder the last axis of `values` from the original order to the sorted one."""
        return gather_rows(values, self.order)

    def unsort_rows(self, values: Array) -> Array:
        """Reorder the last axis of `values` from the sorted order to the original one."""
        return gather_rows(values, self._ranks)

    @cached_property
    def _ranks(self) -> Array:
        ranks = np.empty_like(self.order)
        np.put_along_axis(ranks, self.order, np.arange(self.order.shape[1]), 1)
        return ranks

    @cached_property
    def event_weights(self) -> Array:
        """The case weight of each event, and 0 in other rows."""
        return self.event * (1.0 if self.weights is None else self.weights)

    @cached_property
    def efron_fractions(self) -> Array | None:
        """K / d for the kth of d tied events, counted from 0; None without tied events."""
        if self.tie_first is None or self.tie_last is None:
            return None
        rank = np.arange(self.order.shape[1]) - self.tie_first
        return rank / (self.tie_last - self.tie_first + 1)

    def sum_ties(self, values: Array) -> Array:
        """Sum `values`, of shape (replicates, rows), over each row's run of tied events."""
        if self.tie_first is None or self.tie_last is None:
            return values
        totals = _sum_prefixes(values)
        return gather_rows(totals, self.tie_last + 1) - gather_rows(totals, self.tie_first)

    def sum_at_risk(self, values: Array, fractions: Array | None = None) -> Array:
        """Sum `values` over the risk set of each event.

        Parameters
        ----------
        values : (replicates, rows) or (k, replicates, rows) array
        fractions : (replicates, rows) array, optional
            The fraction of the tied events' values to leave out, as in Efron's approximation.

        Returns
        -------
        array
            Of the shape of `values`. Only the entries of events are meaningful.
        """
        if self.tie_last is None:
            totals = _accumulate_rows(values)
        else:
            totals = gather_rows(np.cumsum(values, -1), self.tie_last)
            if fractions is not None:
                totals -= fractions * self.sum_ties(values)
        if self.exit_order is not None and self.exit_count is not None:
            exited = _sum_prefixes(gather_rows(values, self.exit_order))
            totals -= gather_rows(exited, self.exit_count)
        return totals

    def sum_over_follow_up(self, increments: Array, fractions: Array | None = None) -> Array:
        """Sum `increments` over the events at which each row is at risk.

        This is the transpose of `sum_at_risk`, with the same parameters. `increments` must be 0
        in rows that are not events.
        """
        if self.tie_first is None and self.exit_index is None:
            return _accumulate_rows(increments, reverse=True)
        suffixes = _sum_suffixes(increments)
        totals = suffixes[..., :-1]
        if self.tie_first is not None:
            totals = gather_rows(suffixes, self.tie_first)
            if fractions is not None:
                totals -= self.sum_ties(increments * fractions)
        if self.exit_index is not None:
            totals = totals - gather_rows(suffixes, self.exit_index)
        return totals

    @cached_property
    def _stratum_bounds(self) -> tuple[Array, Array] | None:
        return None if self.strata is None else _find_run_bounds(np.diff(self.strata) == 0)

    def sum_earlier(self, values: Array) -> Array:
        """Sum `values` over each index and those after it (earlier times) in its stratum."""
        suffixes = _sum_suffixes(values)
        if self._stratum_bounds is None:
            return suffixes[..., :-1]
        return suffixes[..., :-1] - gather_rows(suffixes, self._stratum_bounds[1] + 1)

    def sum_later(self, values: Array) -> Array:
        """Sum `values` over each index and those before it (later times) in its stratum."""
        prefixes = _sum_prefixes(values)
        if self._stratum_bounds is None:
            return prefixes[..., 1:]
        return prefixes[..., 1:] - gather_rows(prefixes, self._stratum_bounds[0])

    @cached_property
    def next_times(self) -> Array:
        """The stop time of the previous index in the stratum, and infinity for its first."""
        times = np.pad(self.stop[:, :-1], ((0, 0), (1, 0)), constant_values=np.inf)
        if self.strata is not None:
            times[:, 1:][np.diff(self.strata) != 0] = np.inf
        return times

    def exceeds_follow_up(self, horizon: float) -> Array:
        """Return whether, in each replicate, a stratum's last row is censored before `horizon`."""
        is_last = np.isinf(self.next_times) & (self.stop > 0)
        return (is_last & (self.stop < horizon) & ~self.event).any(1)


def gather_rows(values: Array, indices: Array) -> Array:
    """Return ``values[..., r, indices[r, i]]``, faster than `numpy.take_along_axis` does.

    `values` has the shape (..., replicates or 1, n) and `indices` (replicates, m).
    """
    *leading, count, width = values.shape
    if count > 1:
        indices = indices + np.arange(0, count * width, width)[:, None]
    return values.reshape(*leading, count * width).take(indices, -1)


def _accumulate_rows(values: Array, *, reverse: bool = False) -> Array:
    """Return the cumulative sums along the last axis, from its end if `reverse`."""
    size = next((size for size in _BLOCK_SIZES if values.shape[-1] % size == 0), None)
    direction = slice(None, None, -1 if reverse else 1)
    if size is None or values.dtype != np.float32:
        return np.cumsum(values[..., direction], -1)[..., direction]
    # A cumulative sum is sequential. Blocks times a triangle of ones take half the time.
    triangle = np.tri(size, dtype=np.float32)
    blocks = values.reshape(-1, size) @ (triangle if reverse else triangle.T)
    totals = blocks[:, 0 if reverse else -1].reshape(-1, values.shape[-1] // size)[:, direction]
    blocks += _sum_prefixes(totals)[:, :-1][:, direction].reshape(-1, 1)
    return blocks.reshape(values.shape)


def _sum_prefixes(values: Array) -> Array:
    return np.cumulative_sum(values, axis=-1, include_initial=True)


def _sum_suffixes(values: Array) -> Array:
    suffixes = np.zeros((*values.shape[:-1], values.shape[-1] + 1), values.dtype)
    np.cumsum(values[..., ::-1], -1, out=suffixes[..., -2::-1])
    return suffixes


def _find_run_bounds(continues: Array) -> tuple[Array, Array]:
    """Return each index's first and last index in its run; `continues[i]` joins i and i + 1."""
    indices = np.arange(continues.shape[1] + 1)
    firsts = np.where(np.pad(continues, ((0, 0), (1, 0))), 0, indices)
    lasts = np.where(np.pad(continues, ((0, 0), (0, 1))), len(indices), indices)
    return np.maximum.accumulate(firsts, 1), np.minimum.accumulate(lasts[:, ::-1], 1)[:, ::-1]


def _encode_sort_keys(times: Array, is_event: Array | bool) -> Array:
    """Return integers that sort by descending time, with events last among ties."""
    # Non-negative floats sort as their bit patterns do, and their sign bit is free.
    bits = np.ascontiguousarray(times, float).view(np.uint64)
    keys = bits << 1
    keys |= np.logical_not(is_event)
    return np.invert(keys, out=keys)


def _sort_keys(keys: Array) -> tuple[Array, Array]:
    """Return the argsort of `keys` along the last axis, and the sorted keys."""
    # Sorting values is over twice as fast as argsort, so the index replaces the keys' low bits.
    row_count = keys.shape[1]
    index_mask = np.uint64((1 << row_count.bit_length()) - 1)
    packed = keys & ~index_mask
    packed |= np.arange(row_count, dtype=np.uint64)
    packed.sort()
    order = (packed & index_mask).view(np.int64)
    sorted_keys = gather_rows(keys, order)
    if (sorted_keys[:, 1:] < sorted_keys[:, :-1]).any():  # keys that differ only in the low bits
        order = np.argsort(keys)
        sorted_keys = gather_rows(keys, order)
    return order, sorted_keys


def _sort_with_exits(keys: Array, times: EventTimes) -> tuple[Array, Array, Array, Array]:
    """Return `order`, `exit_index`, `exit_order` and `exit_count` of `RiskSets`."""
    count, row_count = keys.shape
    if times.start is None:
        start_keys = np.full_like(keys, np.iinfo(np.uint64).max)
    else:  # just before the stops at the same time
        start_keys = _encode_sort_keys(times.start, False) - 1
    merged = np.concatenate([keys, np.maximum(start_keys, keys)], 1)
    if times.strata is None:
        merged_order = np.argsort(merged, kind="stable")
    else:
        strata = np.tile(np.broadcast_to(times.strata, keys.shape), 2)
        merged_order = np.lexsort((merged, strata))
    is_stop = merged_order < row_count
    order = merged_order[is_stop].reshape(count, row_count)
    exiting_rows = merged_order[~is_stop].reshape(count, row_count) - row_count
    indices = np.broadcast_to(np.arange(2 * row_count), merged.shape)
    exit_count = indices[is_stop].reshape(count, row_count) - np.arange(row_count)
    stops_before = indices[~is_stop].reshape(count, row_count) - np.arange(row_count)
    ranks, exit_index = np.empty((2, count, row_count), np.intp)
    np.put_along_axis(ranks, order, np.arange(row_count), 1)
    exit_order = gather_rows(ranks, exiting_rows)
    np.put_along_axis(exit_index, exit_order, stops_before, 1)
    return order, exit_index, exit_order, exit_count
