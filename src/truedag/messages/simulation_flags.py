"""The messages of the findings that come from the replicates."""

from collections.abc import Callable
from enum import Enum, auto

from truedag.errors import format_list
from truedag.estimation.estimates import Failure
from truedag.flags import Finding, Remedy
from truedag.formatting import format_keys, format_number, format_percent
from truedag.messages.estimator_flags import get_estimator_advice
from truedag.messages.templates import MessageTable, fill_template


class SimulationReason(Enum):
    """The specific cause of a finding of `truedag.study`."""

    FAILED_FITS = auto()
    MISSING_INTERVALS = auto()
    UNSTABLE = auto()
    NO_VISIBLE_BIAS = auto()
    SMALL_SAMPLE = auto()
    INCIDENTAL_PARAMETERS = auto()
    # An inconsistent effect.
    FUNCTIONAL_FORM = auto()
    PARTIAL_DECOMPOSITION = auto()
    NO_INTERCEPT = auto()
    SELECTED_POPULATION = auto()
    SELECTED_ROWS = auto()
    STAGGERED_ADOPTION = auto()
    NONPROPORTIONAL_HAZARDS = auto()
    OMITTED_CAUSES = auto()
    OTHER_ESTIMAND = auto()
    PROXY_VARIABLE = auto()
    # An inconsistent term of [recover].
    MISSPECIFIED_PARAMETER = auto()
    CONFOUNDED_PARAMETER = auto()
    GROUP_MEAN_ERROR = auto()
    # Undercoverage, and its causes.
    UNDERCOVERAGE = auto()
    MASKED_UNDERCOVERAGE = auto()
    SMALL_ERRORS = auto()
    MODEL_BASED_ERRORS = auto()
    CLUSTERED_ROWS = auto()
    DEPENDENCE_IN_GROUPS = auto()
    SERIAL_CORRELATION = auto()
    HETEROSKEDASTICITY = auto()
    SHORT_SERIES = auto()
    FEW_CLUSTERS = auto()
    # Comparisons.
    PRECISION = auto()
    AMPLIFICATION = auto()
    NONCOLLAPSIBLE = auto()


_FAILURES = {
    Failure.NO_CONVERGENCE: ("no convergence", "Simplify the model, or add rows."),
    Failure.SEPARATION: ("separation: some rows are predicted perfectly", "Add rows."),
    Failure.COLLINEAR: (
        "collinearity: the exposure does not vary apart from the other terms",
        "Drop the term that duplicates it, or add rows.",
    ),
    Failure.TOO_FEW_ROWS: ("too few rows or groups for the terms", "Add more."),
    Failure.NOT_FINITE: ("an estimate that is not finite", "Try another scale, or add rows."),
    Failure.RAISED: ("the function raised an exception", ""),
    Failure.NO_EVENTS: ("no events", "Add rows, or follow them for longer."),
    Failure.NOT_IDENTIFIED: ("the data cannot tell the parameters apart", ""),
}


def describe_failure(name: str) -> str:
    """Describe the `Failure` with this `name`, in any letter case."""
    return _FAILURES[Failure[name.upper()]][0]


def _describe_failed_fits(finding: Finding) -> str:
    failures, replicates = finding.details["failures"], finding.details["replicates"]
    count = sum(failures.values())
    cause, remedy = _FAILURES[Failure[max(failures, key=failures.get).upper()]]
    cause = ": ".join(
        filter(None, [f"mostly {cause}" if len(failures) > 1 else cause, finding.details["detail"]])
    )
    if finding.remedies:
        remedy = ""
    elif failures.get("collinear") == replicates:
        remedy = "Drop what determines it. If the graph needs that, these data hold no comparison."
    if finding.details["is_selective"] and count < replicates:
        remedy = f"The measures are among the rest, which are not typical. {remedy}"
    return f"{count:,} of {replicates:,} fits failed ({cause}). {remedy}".strip()


def _describe_edit(remedy: Remedy) -> str:
    steps = [f"remove {key}" for key in remedy.remove_keys]
    if remedy.set_keys:
        steps.append(f"set {format_list(format_keys(remedy.set_keys))}")
    if remedy.add_terms:
        target = "" if remedy.formula_key == "formula" else f" to {remedy.formula_key}"
        steps.append(f"add {' + '.join(remedy.add_terms)}{target}")
    return format_list(steps)


def _append_remedies(cause: str | Callable[[Finding], str]) -> Callable[[Finding], str]:
    """Build the message function that follows `cause` with the finding's first two remedies."""

    def describe_finding(finding: Finding) -> str:
        text = fill_template(cause, finding) if isinstance(cause, str) else cause(finding)
        edits = "; or ".join(map(_describe_edit, finding.remedies[:2]))
        return f"{text} {edits[0].upper()}{edits[1:]}." if edits else text.strip()

    return describe_finding


def _format_limit(finding: Finding, reference: float | None = None) -> str:
    limit, truth = finding.details["limit"], finding.details["truth"]
    verb = "converges to" if finding.details.get("is_simulated", True) else "averages"
    return (
        f"{finding.details.get('term') or 'the estimate'} {verb} "
        f"{format_number(limit, max(abs(truth), abs(limit)))}, not "
        f"{format_number(truth if reference is None else reference)}"
    )


def _describe_inconsistency(cause: str | Callable[[Finding], str]) -> Callable[[Finding], str]:
    """Build the message function that states the limit and the truth, followed by `cause`."""

    def describe_limit(finding: Finding) -> str:
        kept = finding.details.get("kept")
        suffix = "" if kept is None else " (the effect in the kept rows)"
        return f"{_format_limit(finding, kept)}{suffix}: {_append_remedies(cause)(finding)}"

    return describe_limit


def _describe_selected_population(finding: Finding) -> str:
    details = finding.details
    rows = (
        f'the rows that where = "{details["where"]}" keeps'
        if details["where"]
        else "the rows that are kept"
    )
    if count := details["steps"]:
        rows = (
            f"the steps that its lags keep (all but the first{'' if count == 1 else f' {count}'} "
            "of each series)"
        )
    kept, truth = (
        format_number(details["kept"], max(abs(details["kept"]), abs(details["truth"]))),
        format_number(details["truth"]),
    )
    if details["is_sole_cause"]:
        return (
            f"{_format_limit(finding)}: the effect varies, and it estimates the effect in {rows}, "
            f"which is {kept}."
        )
    return f"the effect varies: in {rows} it is {kept}, not {truth}."


def _describe_other_estimand(finding: Finding) -> str:
    keys = finding.details["keys"]
    remedy = Remedy(
        set_keys={key: value for key, value in keys.items() if value},
        remove_keys=tuple(key for key, value in keys.items() if not value),
    )
    return (
        f"It estimates the {finding.details['name']}, which is "
        f"{format_number(finding.details['value'])}; "
        f"to ask for that, {_describe_edit(remedy)} in [question]."
    )


def _describe_instability(finding: Finding) -> str:
    measures, term = finding.details["measures"], finding.details["term"]
    return (
        f"a few outlying estimates{f' of {term}' if term else ''} dominate (sd "
        f"{format_number(measures.empirical_se)}, robust sd "
        f"{format_number(measures.robust_sd)}), so the median and the robust sd are shown in place "
        "of the mean and the sd. " + get_estimator_advice(finding.details["estimator"]).unstable
    )


def _describe_small_sample(finding: Finding) -> str:
    details = finding.details
    remedy = get_estimator_advice(details["estimator"]).small_sample
    if details["groups"]:
        remedy = f"Add rows to each {format_list(details['groups'])}."
    return (
        f"{details['term'] or 'the estimate'} is off by "
        f"{format_number(details['bias'], sign=True)} "
        f"at {details['n']:,} rows, but converges to the truth. {remedy}"
    )


def _describe_incidental_parameters(finding: Finding) -> str:
    bias, group = (
        format_number(finding.details["bias"], sign=True),
        format_list(finding.details["groups"]),
    )
    cause = f"each {group} has too few rows to estimate its own level in a nonlinear model"
    if finding.details["has_feedback"]:
        cause = (
            f"the terms depend on earlier outcomes, and each {group} is too short to separate that "
            "from its own level"
        )
    return (
        f"the estimate is off by {bias}: {cause}. Add rows to each {group}; more series would not "
        "help."
    )


def _describe_precision(finding: Finding) -> str:
    ratio = finding.details["ratio"]
    return (
        f"adjusting for {format_list(finding.nodes)} makes the estimates' spread "
        f"{format_percent(abs(ratio - 1))} "
        f"{'narrower' if ratio < 1 else 'wider'} than {finding.details['other']}'s."
    )


def _describe_amplification(finding: Finding) -> str:
    before, after = finding.details["before"], finding.details["after"]
    return (
        f"{format_list(finding.nodes)} explains the exposure and none of its confounding, so "
        "adjusting "
        f"for it enlarges the bias from {format_number(before, after, True)} to "
        f"{format_number(after, sign=True)}. Leave it out."
    )


MESSAGES: MessageTable = {
    SimulationReason.FAILED_FITS: _append_remedies(_describe_failed_fits),
    SimulationReason.MISSING_INTERVALS: lambda finding: (
        f"{finding.details['measures'].missing_intervals:,} of {finding.details['replicates']:,} "
        "fits gave no standard error. "
        "They count as intervals that do not cover, and as tests that do not reject."
    ),
    SimulationReason.UNSTABLE: _describe_instability,
    SimulationReason.NO_VISIBLE_BIAS: (
        "no bias shows in {replicates:,} data sets of {n:,} rows: the paths cancel, or are too "
        "weak to show. With other equations it could."
    ),
    SimulationReason.SMALL_SAMPLE: _describe_small_sample,
    SimulationReason.INCIDENTAL_PARAMETERS: _describe_incidental_parameters,
    SimulationReason.FUNCTIONAL_FORM: _describe_inconsistency(
        lambda finding: get_estimator_advice(finding.details["estimator"]).misspecified
    ),
    SimulationReason.PARTIAL_DECOMPOSITION: _describe_inconsistency(
        "some terms are split into their parts within and between groups, and others are not."
    ),
    SimulationReason.NO_INTERCEPT: _describe_inconsistency(
        "the formula has no intercept, or else the wrong functional form."
    ),
    SimulationReason.STAGGERED_ADOPTION: _describe_inconsistency(
        "units start treatment at different times, so two-way fixed effects compare them with "
        "units that are already treated, whose own effect still changes."
    ),
    SimulationReason.NONPROPORTIONAL_HAZARDS: _describe_inconsistency(
        "the model assumes proportional hazards, and they are not."
    ),
    SimulationReason.OMITTED_CAUSES: _describe_inconsistency(
        "the conditional effect compares rows alike in {nodes}, which the formula omits. That is "
        "noncollapsibility, not confounding."
    ),
    SimulationReason.SELECTED_POPULATION: _append_remedies(_describe_selected_population),
    SimulationReason.SELECTED_ROWS: _describe_inconsistency(
        "it is consistent in all the rows, but only some are kept."
    ),
    SimulationReason.OTHER_ESTIMAND: _describe_other_estimand,
    SimulationReason.PROXY_VARIABLE: _describe_inconsistency(
        "{nodes} is an error-prone measurement. Measure more precisely."
    ),
    SimulationReason.MISSPECIFIED_PARAMETER: _describe_inconsistency(
        lambda finding: (
            "the model is not the one that generated the data. Check its family, and what it "
            "omits. " + get_estimator_advice(finding.details["estimator"]).wrong_terms
        )
    ),
    SimulationReason.CONFOUNDED_PARAMETER: _describe_inconsistency(
        "the other terms leave its own paths to the outcome biased. Ask about it alone."
    ),
    SimulationReason.GROUP_MEAN_ERROR: _describe_inconsistency(
        "a small group's mean is an error-prone measurement of the group's own level. "
        'Try method = "latent_mean".'
    ),
    SimulationReason.UNDERCOVERAGE: lambda finding: (
        f"its 95% intervals cover {finding.details['term'] or 'the truth'} in only "
        f"{format_percent(finding.details['coverage'])} of data sets."
    ),
    SimulationReason.SMALL_ERRORS: "Its standard errors are too small.",
    SimulationReason.MODEL_BASED_ERRORS: lambda finding: (
        get_estimator_advice(finding.details["estimator"]).undercoverage
        or "Its errors assume the model that it fits. Check that model, or add rows."
    ),
    SimulationReason.MASKED_UNDERCOVERAGE: lambda finding: (
        "even without its bias, its 95% intervals would cover in only "
        f"{format_percent(finding.details['coverage'])} of data sets."
    ),
    SimulationReason.CLUSTERED_ROWS: _append_remedies("Rows are clustered by {group}."),
    SimulationReason.DEPENDENCE_IN_GROUPS: _append_remedies(
        "Within each {group}, the effect may vary or the errors be correlated."
    ),
    SimulationReason.SERIAL_CORRELATION: _append_remedies("Rows are serially correlated."),
    SimulationReason.HETEROSKEDASTICITY: _append_remedies(
        "The variance is not the one that its family assumes, or the rows are too few."
    ),
    SimulationReason.SHORT_SERIES: _append_remedies(
        "HAC errors need more rows, and a series with a short memory."
    ),
    SimulationReason.FEW_CLUSTERS: _append_remedies(
        "Robust errors need more rows, or more groups, than this."
    ),
    SimulationReason.PRECISION: _describe_precision,
    SimulationReason.AMPLIFICATION: _describe_amplification,
    SimulationReason.NONCOLLAPSIBLE: lambda finding: (
        f"the coefficient, {format_number(finding.details['coefficient'])}, compares rows alike in "
        f"{format_list(finding.nodes)}, while the population's log odds ratio is "
        f"{format_number(finding.details['marginal'])}. That gap is no bias."
    ),
}
