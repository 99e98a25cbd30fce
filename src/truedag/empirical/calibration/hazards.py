"""Calibration of an event time: Weibull hazards for the event, a competing event and censoring."""

from dataclasses import replace

import numpy as np

from truedag.empirical.calibration.equation_fitting import EquationFitter
from truedag.empirical.calibration.equation_templates import (
    EquationTemplate,
    build_main_effects_template,
    extract_template,
)
from truedag.empirical.calibration.node_data import NodeData
from truedag.empirical.column_binding import BoundData
from truedag.errors import TruedagError, format_list
from truedag.language.syntax import Expr, Number, format_expression
from truedag.language.values import Array
from truedag.spec.equations import find_equation_references
from truedag.spec.nodes import Node


def fit_event_time(
    bound: BoundData, fitter: EquationFitter, node: Node, mask: Array
) -> tuple[dict[str, dict[str, str | None]], Array]:
    """Fit the cause-specific hazards of `node` to the rows in `mask`.

    If several rows are censored at the largest time, that is the end of follow-up. Any earlier
    censoring gets a hazard of its own, on the variables in the node's `censor`.

    Returns
    -------
    changes : dict
        The new keys of `node`, and of its competing node, by node name.
    weights : (rows,) array
        The inverse of each row's probability of surviving to its entry.
    """
    assert node.event_time
    spec, columns, event_time = bound.spec, bound.batch.columns, node.event_time
    time, codes = (np.asarray(columns[name])[0] for name in (node.name, f"{node.name}_event"))
    mask = mask & np.isfinite(time + codes)
    entry = np.asarray(columns[f"{node.name}_entry"])[0] if event_time.entry else None

    def fit_hazard(expr: Expr, template: EquationTemplate, is_event: Array) -> tuple[str, Array]:
        """Return the equation, and each row's cumulative hazard at its entry."""
        absent = [item.name for item in find_equation_references(expr) if item.name not in columns]
        if absent:
            message = (
                f"its hazards depend on {format_list(absent)}, for which the data have no column"
            )
            raise TruedagError(message, hint=f"Calibrate without {format_list(absent)}.")
        if template.distribution != "weibull_ph" or template.shift or template.multiplier != 1:
            template = EquationTemplate("weibull_ph", template.terms)
        rows = NodeData.from_batch(bound.batch, columns[node.name], template, mask & (time > 0))
        start = None if entry is None else entry[rows.row_indices]
        rows = replace(rows, event=is_event[rows.row_indices], start=start)
        equation, fit = fitter.fit_glm(template, rows)
        cumulative = np.zeros(len(time))
        if start is not None:
            rate = np.exp(fit.design.compute_linear_predictor(fit.solution.beta)[0])
            cumulative[rows.row_indices] = rate * start ** fit.parameters["shape"].value
        return equation, cumulative

    entry_hazard = np.zeros(len(time))
    changes: dict[str, dict[str, str | None]] = {}
    parse = build_main_effects_template if spec.source_graph else extract_template
    for code, name in enumerate(filter(None, (node.name, event_time.competing)), 1):
        equation = spec.nodes[name].equation
        template = parse(equation, bound.variable_types)
        text, cumulative = fit_hazard(equation, template, codes == code)
        changes[name], entry_hazard = {"equation": text}, entry_hazard + cumulative
    end, is_censored = time[mask].max(), mask & (codes == 0)
    has_end = np.count_nonzero(is_censored & (time == end)) > 1
    limits = [format_expression(Number(float(end)))] if has_end else []
    if (is_dropout := is_censored & ~(has_end & (time == end))).any():
        censor = event_time.censor or Number(0)
        template = build_main_effects_template(censor, bound.variable_types)
        limits.insert(0, fit_hazard(censor, template, is_dropout)[0])
    changes[node.name]["censor"] = (
        f"min({', '.join(limits)})" if limits[1:] else "".join(limits) or None
    )
    if event_time.entry:
        fitter.notes.append(
            "its entry is unchanged, and n counts the rows that do not survive to it"
        )
    return changes, np.exp(entry_hazard)
