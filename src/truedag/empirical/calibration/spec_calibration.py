"""Calibration: fitting each node's equation, so that the spec simulates data like a table's."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import PurePath
from typing import Any

import numpy as np

from truedag.distributions.base import Process
from truedag.empirical.calibration.equation_fitting import EquationFitter
from truedag.empirical.calibration.equation_templates import (
    EquationTemplate,
    build_main_effects_template,
    extract_template,
)
from truedag.empirical.calibration.hazards import fit_event_time
from truedag.empirical.calibration.node_data import NodeData, has_few_values, select_distribution
from truedag.empirical.calibration.random_intercepts import (
    find_random_intercept,
    fit_random_intercepts,
)
from truedag.empirical.column_binding import BoundData, bind_columns
from truedag.empirical.expressions import evaluate_expression
from truedag.errors import ErrorCollector, TruedagError, format_list
from truedag.estimand.definition import Estimand
from truedag.estimation.design.groups import get_groups
from truedag.estimation.design.model_frame import get_series
from truedag.estimation.formula.references import VariableReference
from truedag.formatting import format_number
from truedag.graph.separation import is_d_separated
from truedag.identification.candidate_graph import CandidateGraph
from truedag.identification.estimand_graph import build_estimand_graph
from truedag.io.options import ReadOptions
from truedag.language.syntax import Expr, Name, Number, format_expression, quote_name, walk_tree
from truedag.language.values import Array, Column, Factor, is_missing, recode_factor
from truedag.parallel import Workers, limit_blas_threads
from truedag.spec.build import build_spec
from truedag.spec.equations import find_draws, find_equation_references
from truedag.spec.limits import MAX_CELLS
from truedag.spec.model import Spec
from truedag.spec.nodes import Node
from truedag.study.samples import sample_data_set

_MAX_GROUP_SIZES = 24
_CHECK_ROW_COUNT = 20_000
_MOMENT_TOLERANCE = 0.25  # of a column's sd
_SCALING_FUNCTIONS = ("standardize", "center")
_CONTINUOUS_DISTRIBUTIONS = (
    "normal",
    "lognormal",
    "student_t",
    "uniform",
    "gamma",
    "exponential",
    "weibull",
)


def calibrate_spec(spec: Spec, source: Any, options: ReadOptions) -> Spec:
    """Return a spec with the graph of `spec` and equations fitted to the table `source`.

    Raises
    ------
    TruedagError
        For each node whose equation the data do not identify.
    """
    bound = bind_columns(spec, source, options, latent=spec.nodes)
    spec = bound.spec
    if "time" in bound.batch.columns and "time" not in spec.nodes:
        steps = get_series(bound.batch).steps[None] + 1.0  # as in a simulation
        bound = replace(bound, data=bound.data.with_columns({"time": steps}))
    calibrator, errors = _Calibrator(bound), ErrorCollector()
    with limit_blas_threads(), np.errstate(all="ignore"):
        # Event times come first, as delayed entry weights the rows for the other nodes.
        for node in sorted(spec.nodes.values(), key=lambda node: node.event_time is None):
            with errors.collect_errors():
                calibrator.calibrate_node(node)
    errors.raise_errors()
    calibrator.notes += calibrator.compare_moments(build_spec(calibrator.build_document()))
    return build_spec(calibrator.build_document())


class _Calibrator:
    def __init__(self, bound: BoundData) -> None:
        self.bound, self.spec, self.batch = bound, bound.spec, bound.batch
        spec = self.spec
        free_params = [name for name in spec.params if _count_references(name, spec.document) == 1]
        self.fitter = EquationFitter(free_params, self.batch)
        self.changes: dict[str, dict[str, str | None]] = {name: {} for name in spec.nodes}
        self.notes = [*bound.data.notes]
        self.weights = np.ones(self.batch.row_count)
        lags = [VariableReference(name, lag) for name, _, lag in spec.lagged_edges]
        self.estimand_graph = build_estimand_graph(
            spec, bound.variable_types, Estimand({}, ""), lags
        )

    def calibrate_node(self, node: Node) -> None:
        """Fit the equation and missingness of `node`. A node without a column is unchanged."""
        if (column := self.batch.columns.get(node.name)) is None:
            return
        try:
            self._check_event_parents(node)
            if node.event_time:
                mask = self._select_rows(node, column)
                changes, weights = fit_event_time(self.bound, self.fitter, node, mask)
                self.weights *= weights
                for name, keys in changes.items():
                    self.changes[name] |= keys
            elif not (self._is_design(node) or self._is_exact(node, column)):
                self.changes[node.name]["equation"] = self._fit_equation(node, column)
            if node.missing:
                self.changes[node.name] |= self._fit_missingness(node.missing, column)
        except TruedagError as error:
            message = f"it cannot be calibrated: {error.message}"
            raise self.spec.source_map.build_error(
                ("nodes", node.name), message, error.hint
            ) from None
        finally:
            self.notes += [f"{node.name}: {note}." for note in dict.fromkeys(self.fitter.notes)]
            self.fitter.notes.clear()

    def _check_event_parents(self, node: Node) -> None:
        """Raise if `node` is or depends on a time that the data show only when it is uncensored."""
        for other in filter(None, map(self.spec.nodes.get, (node.name, *node.parents))):
            if other.onset or (other.event_time and other is not node):
                message = f"the time of {other.name} is censored, so its effects cannot be fitted"
                raise TruedagError(message, hint=f"Calibrate without {other.name}.")

    def _is_design(self, node: Node) -> bool:
        """Return whether `node` is randomized, or determined by randomization, groups and time."""
        if node.function or any(d.function != "randomize" for d in find_draws(node.equation)):
            return False
        nodes = self.spec.nodes
        parents = [nodes[name] for name in node.parents if name in nodes and name != node.name]
        has_source = node.is_random or any(name in self.spec.groups for name in node.parents)
        # With observed parents, `_is_exact` can check the equation against the data instead.
        has_source |= any(parent.name not in self.batch.columns for parent in parents)
        is_acyclic = not any(reference.lag for reference in node.references)
        return has_source and is_acyclic and all(map(self._is_design, parents))

    def _is_exact(self, node: Node, column: Column) -> bool:
        """Return whether a deterministic equation already reproduces `column`."""
        if (
            node.is_random
            or node.function
            or any(reference.name not in self.batch.columns for reference in node.references)
        ):
            return False
        try:
            predicted = evaluate_expression(self.batch, node.equation)
        except TruedagError:  # a placeholder, such as a sum of factors
            return False
        if isinstance(predicted, Factor) and isinstance(column, Factor):
            is_equal = recode_factor(predicted, column.levels) == column.codes
        elif isinstance(predicted, Factor) or isinstance(column, Factor):
            return False
        else:
            if any(
                getattr(part, "function", "") in _SCALING_FUNCTIONS
                for part in walk_tree(node.equation)
            ):
                # The data may be scaled by a population's mean and sd, rather than by their own.
                predicted = (
                    (predicted - np.nanmean(predicted)) * np.nanstd(column) / np.nanstd(predicted)
                )
                predicted += np.nanmean(column)
            is_equal = np.isclose(predicted, column, rtol=1e-3, atol=1e-3 * np.nanstd(column))
        return bool(np.all(is_equal | is_missing(predicted) | is_missing(column)))

    def _fit_equation(self, node: Node, column: Column) -> str:
        variable_types, variable_type = (
            self.bound.variable_types,
            self.bound.variable_types[node.name],
        )
        has_equation = not (self.spec.source_graph or node.function)
        template = (extract_template if has_equation else build_main_effects_template)(
            node.equation, variable_types
        )
        if (
            has_equation
            and node.references
            and (template.is_link_replaced or not template.has_declared_terms)
        ):
            self.fitter.notes.append(
                "its equation has been replaced by a regression with the default link"
            )
        absent_parents = [
            reference.name
            for reference in node.references
            if reference.name not in self.batch.columns
        ]
        intercept_nodes = [
            find_random_intercept(self.bound, node, template, name) for name in absent_parents
        ]
        template = replace(
            template,
            terms=tuple(t for t in template.terms if t not in [*map(Name, absent_parents)]),
        )
        self._check_selection(node)
        rows = NodeData.from_batch(self.batch, column, template, self._select_rows(node, column))
        if not node.per and np.ptp(self.weights):
            rows = rows.resample_rows(self.weights[rows.row_indices])
        if np.ptp(rows.y) == 0 and not isinstance(column, Factor):
            self.fitter.notes.append("it is constant")
            return format_expression(Number(float(rows.y[0])))
        is_declared_type = variable_type is self.spec.variable_types[node.name] and not isinstance(
            column, Factor
        )
        if not (template.distribution and is_declared_type) or (
            template.distribution in _CONTINUOUS_DISTRIBUTIONS and has_few_values(rows)
        ):
            rows = replace(rows, trials=None, exposure=None, noise_scale=None)
            distribution = "" if isinstance(column, Factor) else select_distribution(rows, column)
            template = EquationTemplate(
                distribution, template.terms, has_declared_terms=template.has_declared_terms
            )
        _check_serial_noise(node, template)
        if intercept_nodes:
            equation, intercepts = fit_random_intercepts(
                self.fitter, template, rows, intercept_nodes
            )
            for name, intercept in intercepts.items():
                self.changes[name]["equation"] = intercept
            return equation
        if isinstance(column, Factor):
            return self.fitter.fit_factor(template, rows, column.levels)
        equation = self.fitter.fit_equation(template, rows)
        is_continuous = template.distribution in (*_CONTINUOUS_DISTRIBUTIONS, "bounded")
        if not (is_continuous and has_equation and is_declared_type and variable_type.is_integer):
            return equation
        # Other equations may need an integer, as a binomial does for its trials.
        low = variable_type.low
        return f"max(round({equation}), {low:g})" if np.isfinite(low) else f"round({equation})"

    def _check_selection(self, node: Node) -> None:
        """Raise unless `node` is independent of selection given its parents."""
        if not (self.spec.select or any(other.missing for other in self.spec.nodes.values())):
            return
        graph = CandidateGraph(
            self.estimand_graph, [VariableReference(node.name), *node.references]
        )
        parents = {*graph.dag.get_parents(node.name)}
        selected = graph.selected - parents
        if node.name in selected or not is_d_separated(graph.dag, [node.name], selected, parents):
            raise TruedagError(
                f"selection on {format_list(sorted(selected))} depends on its values",
                hint="To simulate rows like the complete ones, remove select and missing.",
            )

    def _select_rows(self, node: Node | None, column: Column) -> Array:
        """Return the mask of rows to fit: for a node drawn per group, one row of each group."""
        mask = (
            np.ones(self.batch.row_count, bool) if self.batch.mask is None else self.batch.mask[0]
        )
        if not (node and node.per):
            return np.asarray(mask)
        rows = np.flatnonzero(mask & ~is_missing(column)[0])
        groups = get_groups(self.batch, node.per).codes[0, rows]
        _, first_rows, group_indices = np.unique(groups, return_index=True, return_inverse=True)
        values = (column.codes if isinstance(column, Factor) else column)[0, rows]
        if np.any(values != values[first_rows][group_indices]):
            raise TruedagError(f"it varies within a {node.per}", hint="Remove its key per.")
        return np.isin(np.arange(len(mask)), rows[first_rows])

    def _fit_missingness(self, condition: Expr, column: Column) -> dict[str, str | None]:
        missing = is_missing(column) * 1.0
        if not self.bound.data.count_missing(column):
            return {"missing": None}
        complete_columns = self.batch.columns.keys() - self.batch.incomplete_columns
        template = extract_template(condition, self.bound.variable_types)
        if template.distribution != "bernoulli" or any(
            reference.name not in complete_columns
            for reference in find_equation_references(condition)
        ):
            self.fitter.notes.append("its missing condition is unchanged")
            return {}
        rows = NodeData.from_batch(self.batch, missing, template, self._select_rows(None, missing))
        return {"missing": self.fitter.fit_equation(template, rows)}

    def compare_moments(self, calibrated: Spec) -> list[str]:
        """Return a note for each node whose simulated mean or sd differs from its column's.

        Equations that fit separately can diverge jointly, as with a squared long-tailed parent.
        """
        if calibrated.is_temporal:  # the moments of a series vary too much between realizations
            return []
        try:
            rows = min(_CHECK_ROW_COUNT, MAX_CELLS // len(calibrated.nodes))
            sample = sample_data_set(calibrated, rows, 0, False, Workers(1)).select_dtypes("number")
        except TruedagError as error:
            return [f"The calibrated spec cannot be simulated: {error.message}."]
        notes = []
        for name, column in self.batch.columns.items():
            if name not in sample or isinstance(column, Factor):
                continue
            actual, simulated = column[0, self._select_rows(None, column)], sample[name]
            mean, sd = float(np.nanmean(actual)), float(np.nanstd(actual))
            if (
                sd
                and max(abs(simulated.mean() - mean), abs(simulated.std() - sd))
                > _MOMENT_TOLERANCE * sd
            ):
                notes.append(
                    f"{name}: it simulates with mean {format_number(simulated.mean())} and sd "
                    f"{format_number(simulated.std())}, but the data have "
                    f"{format_number(mean)} and {format_number(sd)}."
                )
        return notes

    def build_document(self) -> dict[str, Any]:
        """Return the document of the calibrated spec."""
        spec, data, notes = self.spec, self.bound.data, [*self.notes]
        document = {key: value for key, value in spec.document.items() if key != "recover"}
        order = (
            [name for name in spec.variable_types if name in spec.nodes]
            if spec.source_graph
            else spec.nodes
        )
        entries = ((name, document["nodes"][name]) for name in order)
        document["nodes"] = {
            name: (entry if isinstance(entry, dict) else {"equation": entry}) | self.changes[name]
            for name, entry in entries
        }
        if spec.groups:
            document["groups"] = {
                name: {**table, "count": len(self.bound.variable_types[name].levels)}
                if spec.groups[name].crossed
                else {**table, "count": None, "size": self._summarize_group_sizes(name)}
                for name, table in document["groups"].items()
            }
        used = {k: v for k, v in spec.params.items() if _count_references(k, document)}
        fitted = self.fitter.params
        recover = {k: v for k, v in spec.document.get("recover", {}).items() if v in fitted}
        if missing := self.bound.list_unexplained_missing(spec.nodes):
            counts = format_list(
                f"{name} in {count:,}"
                for name, count in data.count_missing_by_column(missing).items()
            )
            notes.append(f"Rows with missing values were left out node by node: {counts}.")
        source = f" of {PurePath(data.file).name}" if data.file else ""
        return document | {
            "description": " ".join([f"Calibrated to {data.rows:,} rows{source}.", *notes]),
            "n": min(round(data.rows * float(self.weights.mean())), MAX_CELLS // len(spec.nodes)),
            "params": (used | fitted) or None,
            "recover": recover or None,
        }

    def _summarize_group_sizes(self, group: str) -> int | list[int]:
        """Return the group sizes; for many groups, the means of equal-count bins of them."""
        column = self.batch.columns[group]
        assert isinstance(column, Factor)
        sizes = np.unique(column.codes[column.codes >= 0], return_counts=True)[1]
        if np.ptp(sizes) == 0:
            return int(sizes[0])
        if len(sizes) > _MAX_GROUP_SIZES:
            means = [part.mean() for part in np.array_split(np.sort(sizes), _MAX_GROUP_SIZES)]
            sizes = np.round(np.random.default_rng(0).permutation(means))
        return [*map(int, sizes)]


def _check_serial_noise(node: Node, template: EquationTemplate) -> None:
    processes = [d.function for d in find_draws(node.equation) if isinstance(d.source, Process)]
    if processes and template.distribution != "ar1":
        message = f"serial noise must be an additive ar1(), not this {processes[0]}()"
        raise TruedagError(message, hint=f"Write lag({quote_name(node.name)}) instead.")
    if processes and any(reference.name == node.name for reference in node.references):
        message = "least squares cannot separate its own lag from its ar1() noise"
        raise TruedagError(message, hint="Keep one of the two, and add a second lag if necessary.")


def _count_references(name: str, document: Mapping[str, Any]) -> int:
    """Count the references to the param `name` outside [recover] and [params]."""
    pattern = re.compile(rf"(?<![\w.]){re.escape(name)}(?![\w.(])")
    skipped = ("title", "description", "recover", "params")
    texts = _iterate_strings({key: value for key, value in document.items() if key not in skipped})
    return sum(len(pattern.findall(text)) for text in texts)


def _iterate_strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif callable(value):
        yield " ".join(getattr(getattr(value, "__code__", None), "co_varnames", ()))
    elif isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _iterate_strings(item)
