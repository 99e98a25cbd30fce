"""The results of studies: a frozen record, with its tables, plots and files."""

from typing import Any, override

lazy import pandas as pd
lazy from matplotlib.figure import Figure

from truedag import files
from truedag.api.base_result import BaseResult, CandidateCollection, write_report
from truedag.study import serialization
from truedag.study.records import (
    AnalysisRecord,
    CandidateResult,
    PowerRecord,
    SampleSize,
    Suggestion,
    SweepRecord,
    TruthRecord,
)
lazy from truedag.render.dataframes import (
    build_estimates_frame,
    build_recovery_frame,
    build_study_summary,
)
lazy from truedag.render.plots.studies import plot_study
lazy from truedag.render.study_report import render_study_report
lazy from truedag.render.tables import Page, build_study_page


class StudyResult[Record: (AnalysisRecord, SweepRecord, PowerRecord)](BaseResult[Record]):
    """The members that `Analysis`, `Sweep` and `Power` share."""

    @property
    def seed(self) -> int:
        """The seed that reproduces the study."""
        return self.record.seed

    @property
    def summary(self) -> pd.DataFrame:
        """The main table, as a tidy DataFrame."""
        return build_study_summary(self.record)

    @property
    def page(self) -> Page:
        """The printed form, as paragraphs and tables of text."""
        return build_study_page(self.record)

    def to_dict(self) -> dict[str, Any]:
        """Return what `--json` prints.

        Returns
        -------
        dict
            Strict JSON values, with None for what is undefined.
        """
        return serialization.record_to_dict(self.record)

    def save(self, path: files.PathLike) -> None:
        """Save the result, with every replicate's estimate, for `load_result`.

        Parameters
        ----------
        path : str or path-like
            Must end in .json.
        """
        files.check_extension(path, ["json"])
        serialization.save_record(self.record, path)

    def plot(self, kind: str | None = None, **options: Any) -> Figure:
        """Plot the result.

        Parameters
        ----------
        kind : str, optional
            The manual lists the kinds, as does the error for an unknown one.
        **options
            The options of that kind.

        Returns
        -------
        matplotlib.figure.Figure
        """
        return plot_study(self.record, kind, **options)

    def report(self, path: files.PathLike | None = None) -> str:
        """Render a self-contained HTML report.

        Parameters
        ----------
        path : str or path-like, optional
            An .html file to write it to.

        Returns
        -------
        str
            The HTML.
        """
        return write_report(render_study_report(self.record), path)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StudyResult) and self.to_dict() == other.to_dict()


class Analysis(StudyResult[AnalysisRecord], CandidateCollection[CandidateResult]):
    """The verdict on each candidate, as `Model.analyze` returns it.

    `result["name"]` gives one candidate, and iteration yields their names.
    """

    @property
    def truth(self) -> TruthRecord | None:
        """The true effect, or None if the spec has only `[recover]`."""
        return self.record.truth

    @property
    def candidates(self) -> tuple[CandidateResult, ...]:
        """Each candidate's verdict, flags and performance measures."""
        return self.record.candidates

    @property
    def recommended(self) -> str | None:
        """The name of the listed candidate to use, or None if none is sound."""
        return self.record.recommended

    @property
    def suggestion(self) -> Suggestion | None:
        """A repaired candidate that was simulated and found sound, if no listed one is.

        Its keys are in `.candidate`, which `Model.analyze(candidates=[...])` accepts.
        """
        return self.record.suggestion

    @property
    def advice(self) -> str:
        """The last line of the output: what to use, or why no candidate is sound."""
        return self.record.advice

    @property
    def notes(self) -> tuple[str, ...]:
        """The notes about the study as a whole."""
        return self.record.notes

    @property
    def estimates(self) -> pd.DataFrame:
        """One row for each candidate in each replicate, with NaN where the fit failed."""
        return build_estimates_frame(self.record)

    @property
    def recovery(self) -> pd.DataFrame:
        """The measures for each term of [recover]."""
        return build_recovery_frame(self.record)


class Sweep(StudyResult[SweepRecord]):
    """An analysis for each combination of settings, as `Model.sweep` returns it."""

    @property
    def cells(self) -> list[tuple[dict[str, float], Analysis]]:
        """The settings and the `Analysis` of each cell."""
        return [(dict(cell.settings), Analysis(cell.analysis)) for cell in self.record.cells]

    @override
    def report(self, path: files.PathLike | None = None, *, x: str | None = None) -> str:
        """Render a self-contained HTML report.

        Parameters
        ----------
        path : str or path-like, optional
            An .html file to write it to.
        x : str, optional
            The setting on the x axis of its plots; by default, the one with the most values.

        Returns
        -------
        str
            The HTML.
        """
        return write_report(render_study_report(self.record, x), path)


class Power(StudyResult[PowerRecord], CandidateCollection[SampleSize]):
    """The sample size that each candidate needs, as `Model.power` returns it.

    `result["name"].n` gives one of them.
    """

    @property
    def candidates(self) -> tuple[SampleSize, ...]:
        """Each candidate's sample size, with its interval and power curve."""
        return self.record.candidates


def load_result(path: files.PathLike) -> Analysis | Sweep | Power:
    """Open a saved result.

    Parameters
    ----------
    path : str or path-like
        A file that `save` wrote, in this or an earlier version.

    Returns
    -------
    Analysis, Sweep or Power
    """
    record = serialization.load_record(path)
    if isinstance(record, AnalysisRecord):
        return Analysis(record)
    return Sweep(record) if isinstance(record, SweepRecord) else Power(record)
