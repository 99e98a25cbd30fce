"""Testing all of a graph's implied independencies, and suggesting the edges that it lacks."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import groupby, islice
from typing import Any

import numpy as np

from truedag.empirical.column_binding import BoundData, bind_columns
from truedag.empirical.expressions import evaluate_expression
from truedag.empirical.independence.covariance_measure import IndependenceTester, UntestableError
from truedag.empirical.independence.equation_features import generate_equation_features
from truedag.empirical.independence.implications import Implication, ImplicationFinder
from truedag.empirical.inference import check_fraction
from truedag.empirical.records import (
    GraphTestRecord,
    IndependenceTest,
    MissingEdge,
    UntestedImplication,
)
from truedag.errors import format_list
from truedag.estimation.design.model_frame import get_series
from truedag.graph.separation import is_d_separated
from truedag.io.dataset import take_rows
from truedag.io.options import ReadOptions
from truedag.language.grouping import Grouping
from truedag.language.syntax import Call, Name
from truedag.language.values import Array, Column, Factor, is_missing
from truedag.parallel import limit_blas_threads
from truedag.spec.model import Spec

MAX_TESTS = 2_000
MAX_ROWS = 100_000  # in one test, enough to detect a correlation of 0.02
_MAX_CELLS = 3_000_000  # rows times tests
_MIN_SAMPLED_ROWS = 10_000
_MAX_SUGGESTED_EDGES = 5
_MAX_CANDIDATE_PAIRS = 12


def validate_graph(spec: Spec, source: Any, alpha: float, options: ReadOptions) -> GraphTestRecord:
    """Test the independencies that `spec` implies on the table `source`.

    `alpha` is the family-wise error rate, which Holm's method controls.
    """
    check_fraction("alpha", alpha)
    bound = bind_columns(spec, source, options)
    finder = ImplicationFinder(bound)
    implications = [*islice(finder, MAX_TESTS + 1)]
    capped, implications = len(implications) > MAX_TESTS, implications[:MAX_TESTS]
    max_rows = int(np.clip(_MAX_CELLS // max(len(implications), 1), _MIN_SAMPLED_ROWS, MAX_ROWS))
    with limit_blas_threads(), np.errstate(all="ignore"):
        outcomes = dict(
            _run_tests(_UnrolledData(bound, finder, max_rows), implications, max(alpha, 0.05))
        )
    tested = {
        item: outcome
        for item in implications
        if isinstance(outcome := outcomes[item], IndependenceTest)
    }
    for implication, p in zip(
        tested, adjust_holm([test.p for test in tested.values()]), strict=True
    ):
        tested[implication] = replace(tested[implication], p_holm=p, rejected=p <= alpha)

    notes = [*bound.data.notes]
    used = [
        finder.unrolled.origins[name].name
        for item in tested
        for name in (item.x, item.y, *item.given)
    ]
    if incomplete := bound.list_unexplained_missing(used):
        notes.append(
            f"Each test uses its complete rows, as if values of {format_list(incomplete)} were "
            "missing completely at random. If they are not, set the node's key missing."
        )
    if tested and bound.data.rows > max_rows:
        notes.append(f"Each test uses at most {max_rows:,} of the rows, drawn at random.")
    return GraphTestRecord(
        title=spec.title,
        data=bound.data.file,
        rows=bound.data.rows,
        missing=bound.data.count_missing_by_column(used),
        alpha=alpha,
        tests=tuple(tested.values()),
        untested=tuple(
            outcome
            for item in implications
            if isinstance(outcome := outcomes[item], UntestedImplication)
        ),
        missing_edges=tuple(_suggest_missing_edges(finder, tested)),
        capped=capped,
        notes=tuple(notes),
    )


def adjust_holm(p: Sequence[float]) -> list[float]:
    """Return Holm's step-down adjusted p-values, in the order of `p`."""
    order = np.argsort(p, kind="stable")
    adjusted = np.empty(len(p))
    adjusted[order] = np.maximum.accumulate(np.take(p, order) * np.arange(len(p), 0, -1))
    return [min(value, 1.0) for value in adjusted.tolist()]


class _UnrolledData:
    """The unrolled graph's nodes as columns."""

    def __init__(self, bound: BoundData, finder: ImplicationFinder, max_rows: int) -> None:
        self.spec, self.batch, self.max_rows = bound.spec, bound.batch, max_rows
        self.origins, self.get_column = finder.unrolled.origins, cache(self._build_column)
        self._sampling_ranks = np.random.default_rng(0).permutation(self.batch.row_count)

    def _build_column(self, name: str) -> Column:
        reference = self.origins[name]
        column = self.batch.columns[reference.name]
        if reference.group:
            mean = Call("group_mean", (Name(reference.name), Name(reference.group)))
            column = evaluate_expression(self.batch, mean)
        return get_series(self.batch).lag_column(column, reference.lag) if reference.lag else column

    def select_rows(self, implication: Implication) -> Array:
        """Return the complete rows' indices, or a sample that keeps small groups intact."""
        mask = (
            np.ones(self.batch.row_count, bool) if self.batch.mask is None else self.batch.mask[0]
        )
        for name in filter(
            None, (implication.x, implication.y, *implication.conditioning_set, implication.cluster)
        ):
            mask = mask & ~is_missing(self.get_column(name))[0]
        rows = np.flatnonzero(mask)
        if len(rows) > self.max_rows:
            groups = self.build_grouping(implication.within, rows)
            units = groups.codes if groups and groups.count > self.max_rows / 100 else rows
            ranks = self._sampling_ranks[units]
            rows = rows[ranks < np.partition(ranks, self.max_rows)[self.max_rows]]
        return rows

    def take_rows(self, name: str, rows: Array) -> Column:
        return take_rows(self.get_column(name), rows)

    def build_grouping(self, name: str | None, rows: Array) -> Grouping | None:
        column = self.take_rows(name, rows) if name else None
        return _group_by_codes(column.codes[0]) if isinstance(column, Factor) else None

    def build_tester(
        self, implication: Implication, names: tuple[str, ...], rows: Array
    ) -> IndependenceTester:
        given = {self.origins[n]: self.take_rows(n, rows) for n in implication.given}
        return IndependenceTester(
            lambda name: self.take_rows(name, rows),
            [*given.values()],
            generate_equation_features(self.spec, names, given),
            len(rows),
            self.build_grouping(implication.within, rows),
            self.build_grouping(implication.cluster, rows),
            _group_by_codes(get_series(self.batch).codes[rows]) if implication.serial else None,
        )


def _group_by_codes(codes: Array) -> Grouping:
    return Grouping(np.unique(codes, return_inverse=True)[1])


def _run_tests(
    table: _UnrolledData, implications: list[Implication], confirm_below: float
) -> Iterator[tuple[Implication, IndependenceTest | UntestedImplication]]:
    """Test each implication. Those with equal rows and conditioning sets share regressions."""

    def get_sharing_key(item: Implication) -> tuple[Any, ...]:
        incomplete = sorted(table.batch.incomplete_columns.intersection((item.x, item.y)))
        return (
            item.conditioning_set,
            item.cluster or "",
            item.serial,
            item.untestable_reason,
            incomplete,
        )

    for _, run in groupby(sorted(implications, key=get_sharing_key), get_sharing_key):
        sharing = [*run]
        rows = table.select_rows(sharing[0])
        names = tuple(dict.fromkeys(name for item in sharing for name in (item.x, item.y)))
        tester = table.build_tester(sharing[0], names, rows)
        for item in sharing:
            try:
                if item.untestable_reason:
                    raise UntestableError(item.untestable_reason)
                result = tester.test_pair(item.x, item.y, confirm_below)
                yield (
                    item,
                    IndependenceTest(item.x, item.y, item.conditioning_set, len(rows), *result),
                )
            except UntestableError as error:
                yield item, UntestedImplication(item.x, item.y, item.conditioning_set, str(error))


def _suggest_missing_edges(
    finder: ImplicationFinder, tests: dict[Implication, IndependenceTest]
) -> Iterator[MissingEdge]:
    """Greedily yield the edge that explains the most rejections, breaking ties by effect size."""
    dag = finder.dag
    rejected = sorted(
        (item for item in tests if tests[item].rejected), key=lambda item: -abs(tests[item].effect)
    )

    def find_explained(edge: tuple[str, str], rejections: list[Implication]) -> list[Implication]:
        extended = dag.replace(edges=[*dag.edges, edge])
        conditioned = (
            (item, finder.get_conditioned_nodes(item) | finder.selected) for item in rejections
        )
        return [
            item
            for item, given in conditioned
            if not is_d_separated(extended, [item.x], [item.y], given)
        ]

    for _ in range(_MAX_SUGGESTED_EDGES):
        options = {
            (parent, child): find_explained((parent, child), rejected)
            for pair in islice(
                dict.fromkeys((item.x, item.y) for item in rejected), _MAX_CANDIDATE_PAIRS
            )
            for parent, child in (pair, pair[::-1])
            if parent not in dag.find_descendants([child])
        }
        if not options:
            return
        edge = max(options, key=lambda option: len(options[option]))
        explained, reverse = options[edge], (edge[1], edge[0])
        yield MissingEdge(*edge, len(options.get(reverse, ())) < len(explained), len(explained))
        dag = dag.replace(edges=[*dag.edges, edge])
        rejected = [item for item in rejected if item not in explained]
