"""The closing advice of an analysis in which no candidate is usable."""

from dataclasses import replace

from truedag.errors import format_list
from truedag.flags import Finding
from truedag.formatting import format_candidate
from truedag.identification.reasons import DesignReason
from truedag.messages.templates import fill_template

_NO_SET = "No adjustment can work: the graph has no valid set. "
_TEMPLATES = {
    DesignReason.LATENT_ENDPOINT: (
        "No candidate {criterion}, and no adjustment can stand in for measuring {nodes}."
    ),
    DesignReason.VALID_SET: ("No candidate {criterion}, but the graph allows: {candidate}"),
    DesignReason.NO_VARIATION: (
        "Positivity fails: {exposures} is a function of {nodes}, so no valid set leaves it any "
        "variation. It needs some of its own."
    ),
    DesignReason.INTERMEDIATE_CONFOUNDER: (
        "No analysis can work: the exposure affects {nodes}, which confounds mediator and outcome. "
        "Ask for the total effect, or make {nodes} a mediator too."
    ),
    DesignReason.CONTROLLED_NEEDS_WEIGHTS: (
        "No adjustment can work: {nodes} confounds {mediators}, and also carries part of the "
        "effect. If {mediators} has two values, make it a second exposure and weight for {nodes}."
    ),
    DesignReason.AFFECTED_POPULATION: (
        "No analysis can work: the exposure affects {nodes}, which defines the population."
    ),
    DesignReason.INCOMPLETE_SET: (
        "No candidate {criterion}. {formula} closes every back-door path, but is flagged as "
        "{kinds}."
    ),
    DesignReason.SELECTION: _NO_SET + "One would, if every row reached the data.",
    DesignReason.REVERSE_CAUSATION: (
        _NO_SET + "The effect runs the other way: ask about that of {nodes}."
    ),
    DesignReason.IMMORTAL_TIME: (
        "No adjustment removes immortal time. Model when the exposure starts, with "
        'onset = "{nodes}".'
    ),
    DesignReason.TIME_VARYING_CONFOUNDING: (
        _NO_SET + 'For treatments over time, weighting may: method = "ipw".'
    ),
    DesignReason.INSTRUMENT: _NO_SET + '{nodes} is an instrument{condition}: try method = "iv".',
    DesignReason.FRONTDOOR: (
        _NO_SET + 'The front door through {nodes} is open: try method = "frontdoor".'
    ),
    DesignReason.NO_DESIGN: (
        _NO_SET + "Measure the hidden causes, find an instrument, or randomise."
    ),
}


def format_design_advice(finding: Finding, criterion: str = "is valid") -> str:
    """Word the result of `CandidateProposer.suggest_alternative_design`.

    `criterion` completes "No candidate …": it is what every candidate failed to be.
    """
    if finding.details.get("has_unfittable"):
        criterion = "is valid and can be fitted"
    given = finding.details.get("given")
    details = {"criterion": criterion, "condition": f" given {format_list(given)}" if given else ""}
    for remedy in finding.remedies:
        details["candidate"] = format_candidate(remedy.set_keys["formula"], remedy.set_keys)
    template = _TEMPLATES[DesignReason(finding.reason)]
    return fill_template(template, replace(finding, details={**finding.details, **details}))
