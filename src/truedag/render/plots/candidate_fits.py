"""Plots of the candidates on real data, and the panels that plots of one fit share with them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from truedag.curves import Curve, CurveKind
from truedag.empirical.inference import is_scale_parameter
from truedag.empirical.records import CandidateFit, Coefficient, FitRecord
from truedag.errors import TruedagError
from truedag.estimators.base import EFFECT
from truedag.estimators.bayesian.mcmc_diagnostics import compute_ess, compute_rhat
from truedag.language.values import Array
from truedag.render.data_tables import describe_data_size, format_fit_verdict, get_fit_symbol
from truedag.render.plots import bins, style
from truedag.render.plots.curves import list_curve_kinds, plot_curves

MAX_PANELS = 12
_MAX_ROWS = 40
_MAX_TRACES = 6
_MAX_TRACE_POINTS = 1_000


def plot_candidate_fits(
    record: FitRecord, kind: str | None = None, *, title: str | None = None, **options: Any
) -> Figure:
    """Draw the plot `kind` of `record`: "intervals", "coefficients", "traces" or a `CurveKind`."""
    kinds: dict[str, Any] = {"intervals": plot_intervals} if record.estimand else {}
    kinds |= {"coefficients": plot_coefficients, "traces": plot_traces}
    kinds |= {
        kind.value: partial(_plot_curves, kind) for kind in list_curve_kinds(get_curves(record))
    }
    if title is not None:
        record = replace(record, title=str(title))
    return style.dispatch_plot(kinds, kind, record, **options)


def get_curves(record: FitRecord) -> dict[str, tuple[Curve, ...]]:
    """Return each candidate's curves."""
    return {candidate.name: candidate.curves for candidate in record.candidates}


def _plot_curves(kind: CurveKind, record: FitRecord, *, candidates: style.Names = None) -> Figure:
    subtitle = f"{describe_data_size(record)}."
    return plot_curves(get_curves(record), (), kind, record.title, subtitle, candidates=candidates)


def select_first_names(
    requested: style.Names, names: Sequence[str], noun: str, max_count: int
) -> tuple[list[str], str]:
    """Return up to `max_count` of the `requested` names, and a note if some are omitted."""
    selected = style.select_names(requested, names, noun)
    if not selected:
        raise TruedagError(f"there is no {noun} to plot")
    note = f" The first {max_count} of {len(selected):,} {noun}s are drawn." * (
        len(selected) > max_count
    )
    return selected[:max_count], note


def list_default_terms(terms: Iterable[Coefficient]) -> list[str]:
    """Return the estimated terms, without the intercept and scales unless there are no others."""
    names = [*dict.fromkeys(term.term for term in terms if term.estimate is not None)]
    return [name for name in names if name != "Intercept" and not is_scale_parameter(name)] or names


def draw_interval(
    axes: Axes, row: float, estimate: CandidateFit | Coefficient, **line_style: Any
) -> None:
    """Draw a point estimate and its interval at the height `row`."""
    if estimate.low is not None and estimate.high is not None:
        axes.plot([estimate.low, estimate.high], [row, row], color=line_style["color"], linewidth=2)
    if estimate.estimate is not None:
        axes.plot(
            estimate.estimate,
            row,
            **{"marker": "o", **line_style, "linestyle": "none"},
            markersize=7,
        )


def label_rows(axes: Axes, labels: Sequence[str]) -> None:
    """One row for each label, from the top."""
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.4, -0.6)
    axes.spines["left"].set_visible(False)
    axes.tick_params(axis="y", length=0)


def _select_candidates(
    record: FitRecord, requested: style.Names, max_count: int
) -> tuple[list[CandidateFit], str]:
    by_name = {candidate.name: candidate for candidate in record.candidates}
    names, note = select_first_names(requested, [*by_name], "candidate", max_count)
    return [by_name[name] for name in names], note


def plot_intervals(record: FitRecord, *, candidates: style.Names = None) -> Figure:
    """Draw a forest plot of the candidates' effect estimates."""
    assert record.estimand
    fits, note = _select_candidates(record, candidates, _MAX_ROWS)
    figure, (axes,) = style.create_figure(
        title=record.title or "Estimates",
        subtitle=f"{record.estimand.words} {describe_data_size(record)}.{note}",
        height=0.45 * len(fits) + 1.1,
    )
    style.draw_reference_line(axes, x=0)
    for row, candidate in enumerate(fits):
        color = style.STATUS_COLORS[get_fit_symbol(candidate)]
        draw_interval(axes, row, candidate, **_get_status_style(record, candidate))
        axes.annotate(
            style.wrap_label(format_fit_verdict(candidate), 20),
            (1, row),
            (8, 0),
            axes.get_yaxis_transform(),
            "offset points",
            color=color,
            size=style.SMALL_FONT_SIZE,
            va="center",
        )
    label_rows(
        axes,
        [
            style.format_label(label, 34)
            for label in style.abbreviate_names([c.name for c in fits], 34).values()
        ],
    )
    axes.set_xlabel("estimate and 95% interval")
    return figure


def plot_coefficients(
    record: FitRecord, *, candidates: style.Names = None, terms: style.Names = None
) -> Figure:
    """A panel for each term, as each has its own units."""
    fits, note = _select_candidates(record, candidates, MAX_PANELS)
    all_terms = [term for candidate in fits for term in candidate.terms]
    known = (
        list_default_terms(all_terms)
        if terms is None
        else [*dict.fromkeys(term.term for term in all_terms)]
    )
    names, term_note = select_first_names(terms, known, "term", MAX_PANELS)
    figure, panels = style.create_grid(
        len(names),
        max_columns=(column_count := min(len(names), 2 if max(map(len, names)) > 12 else 3)),
        panel_height=0.24 * len(fits) + 0.85,
        title=record.title or "Coefficients",
        subtitle=f"Estimates and 95% intervals. {describe_data_size(record)}.{note}{term_note}",
    )
    labels = style.abbreviate_names([candidate.name for candidate in fits], 24).values()
    for index, (axes, name) in enumerate(zip(panels, names, strict=True)):
        for row, candidate in enumerate(fits):
            for term in (term for term in candidate.terms if term.term == name):
                draw_interval(axes, row, term, **_get_status_style(record, candidate))
        if not is_scale_parameter(name):
            style.draw_reference_line(axes, x=0)
        label_rows(
            axes, [style.format_label(label, 24) * (index % column_count == 0) for label in labels]
        )
        set_term_title(axes, name, len(names))
    return figure


def _get_status_style(record: FitRecord, candidate: CandidateFit) -> dict[str, str]:
    """Return the color and marker of the verdict. Without a question there is none."""
    color = style.STATUS_COLORS[get_fit_symbol(candidate)] if record.estimand else style.GRAY
    return {"color": color, "marker": "X" if candidate.faults else "o"}


def set_term_title(axes: Axes, name: str, panels: int) -> None:
    """Set the title and x ticks of one of `panels` panels."""
    style.set_panel_title(
        axes, style.format_label(name, 66 // min(panels, style.choose_column_count(panels)))
    )
    axes.locator_params(axis="x", nbins=3)
    axes.ticklabel_format(axis="x", scilimits=(-3, 5), useMathText=True)


def plot_traces(
    record: FitRecord, *, candidates: style.Names = None, terms: style.Names = None
) -> Figure:
    """The estimand's draws for each Bayesian candidate, or those of some terms."""
    drawn = replace(record, candidates=tuple(c for c in record.candidates if c.draws))
    fits, _ = _select_candidates(drawn, candidates, _MAX_TRACES) if drawn.candidates else ([], "")
    chains = {}
    for candidate in fits:
        draws = candidate.draws or {}
        default_terms = [EFFECT] if EFFECT in draws else list_default_terms(candidate.terms)
        default_terms = default_terms[: max(_MAX_TRACES // len(fits), 1)]
        for name in default_terms if terms is None else style.select_names(terms, [*draws], "term"):
            chains[f"{candidate.name}: {'the effect' if name == EFFECT else name}"] = draws[name]
    return plot_chains(chains, record.title or "Traces")


def plot_chains(chains: Mapping[str, Array], title: str) -> Figure:
    """Draw the trace and marginal histogram of each (chains, draws) array."""
    if not chains:
        raise TruedagError("only a Bayesian method has traces", hint='Try method = "horseshoe".')
    names, note = select_first_names(None, [*chains], "trace", _MAX_TRACES)
    figure, axes = style.create_figure(
        len(names),
        2,
        title=title,
        subtitle=f"Each colour is a chain. Chains that have mixed overlap and do not drift.{note}",
        height=1.35 * len(names) + 0.7,
        width_ratios=[4, 1],
        sharey="row",
    )
    for trace, margin, name in zip(axes[::2], axes[1::2], names, strict=True):
        draws = chains[name]
        steps = np.arange(draws.shape[1])[:: -(-draws.shape[1] // _MAX_TRACE_POINTS)]
        trace.plot(steps + 1, draws[: len(style.PALETTE), steps].T, linewidth=0.5, alpha=0.7)
        trace.margins(x=0)
        mixing = f"ESS {float(compute_ess(draws)):,.0f}, R-hat {float(compute_rhat(draws)):.2f}"
        style.set_panel_title(trace, f"{style.format_label(name, 36)}  ({mixing})")
        trace.yaxis.set_major_formatter(lambda value, _: f"{value:z.4g}".replace("-", "−"))
        trace.locator_params(axis="y", nbins=3)
        counts, edges = bins.compute_histogram(
            draws.ravel(), float(draws.min()), float(draws.max())
        )
        margin.stairs(
            counts, edges, orientation="horizontal", fill=True, color=style.GRAY, alpha=0.5
        )
        margin.set_axis_off()
    axes[-2].set_xlabel("draw")
    return figure
