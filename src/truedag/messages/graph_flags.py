"""Messages for the findings of the adjustment, instrument and front-door criteria."""

from truedag.flags import Finding
from truedag.graph.findings import AdjustmentReason
from truedag.graph.frontdoor import FrontdoorReason
from truedag.graph.instruments import InstrumentReason
from truedag.graph.mediation import MediationReason
from truedag.messages.templates import MessageTable, fill_template, format_subject

_KEEP_ROWS = "Keep the rows regardless of it."


def _describe_collider(finding: Finding) -> str:
    template = "adjusting for {adjusted} opens {path}."
    if finding.reason is AdjustmentReason.COLLIDER_DESCENDANT:
        template = "adjusting for {adjusted}, an effect of the collider {collider}, opens {path}."
    if others := finding.details["others"]:
        verb = "is" if len(others) == 1 else "are"
        template += f" {{others}} {verb} also at or below a collider."
    if finding.details["required"]:
        template += " Other paths need {required}."
    return fill_template(template + " {remedy}", finding)


def _describe_instrument_path(finding: Finding) -> str:
    assert finding.path
    instrument, outcome = finding.path.nodes[0], finding.path.nodes[-1]
    remedy = finding.remedies[0] if finding.remedies else None
    if remedy is None and finding.details["selecting"]:
        advice = f"Selecting the rows on {{selecting}} opens that path. {_KEEP_ROWS}"
    elif remedy is None:
        advice = "Choose another instrument."
    elif remedy.drop_terms:
        advice = "A covariate opens that path. {remedy}"
    else:
        advice = "Put it in the formula instead. {remedy}" if remedy.set_keys else "{remedy}"
    return f"{instrument} is no instrument: it is also associated with {outcome} " + fill_template(
        "by {path}. " + advice, finding
    )


MESSAGES: MessageTable = {
    AdjustmentReason.BACKDOOR_PATH: "the back-door path {path} is open. {remedy}",
    AdjustmentReason.REVERSE_CAUSATION: (
        "the effect runs the other way: {outcome} causes the exposure, by {path}. {remedy}"
    ),
    AdjustmentReason.COLLIDER: _describe_collider,
    AdjustmentReason.COLLIDER_DESCENDANT: _describe_collider,
    AdjustmentReason.BLOCKED_MEDIATOR: (
        "adjusting for {nodes} blocks {path}, which is part of the effect of {exposures}. "
        "Leave {nodes} out."
    ),
    AdjustmentReason.OPEN_MEDIATOR: (
        "{path} is open, so the estimate includes more than the direct effect. {remedy}"
    ),
    AdjustmentReason.OUTCOME_ADJUSTED: (
        "{outcome} is the outcome, so it cannot be adjusted for. Leave {nodes} out."
    ),
    AdjustmentReason.OUTCOME_DESCENDANT: (
        "{descendant} is an effect of the outcome ({path}), so adjusting for it distorts the "
        "effect. Leave {nodes} out."
    ),
    AdjustmentReason.MEDIATOR_DESCENDANT: (
        "{descendant} is an effect of a mediator ({path}), so adjusting for it distorts the "
        "effect. Leave {nodes} out."
    ),
    AdjustmentReason.SELECTION_OPENS_PATH: (
        "keeping only the rows selected by {selecting} opens {path}. {remedy}"
    ),
    AdjustmentReason.SELECTION_ON_OUTCOME: (
        "which rows are kept depends on the outcome ({path}). {remedy}"
    ),
    AdjustmentReason.SELECTION_ON_MEDIATOR: (
        "which rows are kept depends on a mediator of {exposures} ({path}). {remedy}"
    ),
    AdjustmentReason.LATENT_MEMBER: (
        "the set contains {nodes}, which is not observed. Use observed variables."
    ),
    AdjustmentReason.BLOCKERS_CAUSE_BIAS: (
        "No set of observed variables closes it without leaving another bias."
    ),
    AdjustmentReason.BLOCKERS_LATENT: lambda finding: (
        f"{format_subject(finding.nodes)} unobserved, so no adjustment can close it."
    ),
    AdjustmentReason.NO_BLOCKERS: "No adjustment can close it.",
    AdjustmentReason.INVALID_EITHER_WAY: "No set is valid, with or without {nodes}.",
    AdjustmentReason.IRREPARABLE_SELECTION: (
        "No adjustment undoes that: sample the rows regardless, or weight them."
    ),
    InstrumentReason.SELECTION_AFFECTED: (
        "the rows are selected on {nodes}, which {exposures} affects. " + _KEEP_ROWS
    ),
    InstrumentReason.MEDIATOR_COVARIATE: "the effect of {exposures} runs through {nodes}. {remedy}",
    InstrumentReason.AFFECTED_COVARIATE: "{exposures} affects {nodes}. {remedy}",
    InstrumentReason.AFFECTED_INSTRUMENT: "{exposures} affects {nodes}, so it is no instrument.",
    InstrumentReason.OPEN_PATH: _describe_instrument_path,
    InstrumentReason.IRRELEVANT: (
        "no open path joins {nodes} to {exposures}. Choose an instrument that causes {exposures}."
    ),
    MediationReason.INTERMEDIATE_CONFOUNDER: (
        "the exposure affects {nodes}, which confounds {mediators} and the outcome ({path}). No "
        "data identify the natural effects, whether or not {nodes} is adjusted for. Ask for the "
        "total effect, or make {nodes} a mediator too."
    ),
    FrontdoorReason.BYPASSING_PATH: (
        "{path} bypasses {nodes}, so the front door misses part of the effect. The mediators "
        "must carry all of it."
    ),
    FrontdoorReason.BACKDOOR_PATH: (
        "the front door through {mediators} is itself confounded, by {path}. Close that path "
        "with a covariate, or choose another mediator."
    ),
    FrontdoorReason.AFFECTED_COVARIATE: (
        "the covariates must come before {exposures} and {mediators}. {remedy}"
    ),
    FrontdoorReason.SELECTION_AFFECTED: (
        "the rows are selected on {nodes}, downstream of {exposures} or {mediators}. " + _KEEP_ROWS
    ),
}
