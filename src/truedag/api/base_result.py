"""The base classes of all results, simulated or fitted to real data."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Protocol

lazy import pandas as pd

from truedag import files
from truedag.errors import TruedagError, suggest_closest_name
lazy from truedag.render.document import render_fragment
lazy from truedag.render.export import export_table
lazy from truedag.render.tables import Page
lazy from truedag.render.terminal import render_text


class _HasName(Protocol):
    @property
    def name(self) -> str: ...


class BaseResult[Record](ABC):
    """A frozen record, with its table and its printed form.

    Attributes
    ----------
    record : dataclass
        The data of the result. Its fields are the keys of the JSON.
    """

    def __init__(self, record: Record) -> None:
        self.record = record

    @property
    @abstractmethod
    def summary(self) -> pd.DataFrame:
        """The main table, as a tidy DataFrame."""

    @property
    @abstractmethod
    def page(self) -> Page:
        """The printed form, as paragraphs and tables of text."""

    def export(self, path: files.PathLike) -> None:
        """Write `summary` to a file.

        Parameters
        ----------
        path : str or path-like
            The extension selects the format: .csv, .tsv or .parquet.
        """
        export_table(self.summary, path)

    def __repr__(self) -> str:
        return render_text(self.page)

    def _repr_html_(self) -> str:
        return render_fragment(self.page)


class CandidateCollection[Candidate: _HasName](ABC):
    """A result in which `result["name"]` is a candidate, and iteration yields their names."""

    @property
    @abstractmethod
    def candidates(self) -> Sequence[Candidate]:
        """The candidates' results, in the order of the spec."""

    def __getitem__(self, name: str) -> Candidate:
        for candidate in self.candidates:
            if candidate.name == name:
                return candidate
        raise TruedagError(f"there is no candidate {name}", hint=suggest_closest_name(name, self))

    def __iter__(self) -> Iterator[str]:
        return (candidate.name for candidate in self.candidates)


def write_report(html: str, path: files.PathLike | None) -> str:
    """Write `html` to `path`, unless that is None, and return it."""
    if path is not None:
        files.check_extension(path, ("html", "htm"))
        files.write_atomically(path, html)
    return html
