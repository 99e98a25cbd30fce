"""The results of `Model.fit` and `Model.test`."""

from typing import Any

lazy import pandas as pd
lazy from matplotlib.figure import Figure

from truedag import files
from truedag.api.base_result import BaseResult, CandidateCollection, write_report
from truedag.empirical.records import (
    CandidateFit,
    FitRecord,
    GraphTestRecord,
    IndependenceTest,
    MissingEdge,
    UntestedImplication,
)
from truedag.spec.model import Spec
from truedag.study.records import FORMAT
from truedag.study.serialization import to_jsonable
lazy from truedag.render.data_report import render_data_report
lazy from truedag.render.data_tables import (
    build_coefficient_frame,
    build_data_page,
    build_data_summary,
)
lazy from truedag.render.plots.candidate_fits import plot_candidate_fits
lazy from truedag.render.tables import Page


class _DataResult[Record: (FitRecord, GraphTestRecord)](BaseResult[Record]):
    @property
    def rows(self) -> int:
        """The number of rows in the table. Each candidate or test also has its own count."""
        return self.record.rows

    @property
    def summary(self) -> pd.DataFrame:
        """One row for each candidate or test."""
        return build_data_summary(self.record)

    @property
    def page(self) -> Page:
        """The printed form, as paragraphs and tables of text."""
        return build_data_page(self.record)

    def to_dict(self) -> dict[str, Any]:
        """Return the result as `--json` prints it: strict JSON, with None for undefined values."""
        return {"format": FORMAT, **to_jsonable(self.record)}


class DataFit(_DataResult[FitRecord], CandidateCollection[CandidateFit]):
    """Each candidate's estimate, with the graph's verdict. `result["name"]` gives one of them."""

    def __init__(self, record: FitRecord, spec: Spec) -> None:
        super().__init__(record)
        self._spec = spec

    @property
    def seed(self) -> int:
        """The seed that the stochastic methods used."""
        return self.record.seed

    @property
    def candidates(self) -> tuple[CandidateFit, ...]:
        """Each candidate's result, in order."""
        return self.record.candidates

    @property
    def coefficients(self) -> pd.DataFrame:
        """One row for each term of each candidate."""
        return build_coefficient_frame(self.record)

    def plot(self, kind: str | None = None, **options: Any) -> Figure:
        """Return a matplotlib figure.

        Parameters
        ----------
        kind : str, optional
            "intervals" (the default if there is a question), "coefficients" or "traces"; or, where
            a method has one, "balance", "event_study", "discontinuity" or "survival".
        **options
            `candidates` and `terms`, which select what is drawn.
        """
        return plot_candidate_fits(self.record, kind, **options)

    def report(self, path: files.PathLike | None = None) -> str:
        """Return a self-contained HTML report.

        Parameters
        ----------
        path : path, optional
            An .html file to which it is also written.
        """
        return write_report(render_data_report(self.record, self._spec), path)


class DagTest(_DataResult[GraphTestRecord]):
    """The tests of a graph's implied independencies on real data."""

    @property
    def tests(self) -> tuple[IndependenceTest, ...]:
        """Every independence that was tested."""
        return self.record.tests

    @property
    def untested(self) -> tuple[UntestedImplication, ...]:
        """The independencies that could not be tested, each with its reason."""
        return self.record.untested

    @property
    def rejected(self) -> tuple[IndependenceTest, ...]:
        """The independencies that are rejected after Holm's correction."""
        return tuple(test for test in self.tests if test.rejected)

    @property
    def missing_edges(self) -> tuple[MissingEdge, ...]:
        """The edges that would explain the rejections, the most explanatory first."""
        return self.record.missing_edges
