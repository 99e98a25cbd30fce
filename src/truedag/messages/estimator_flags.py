"""Messages for the findings of estimators, and estimator-specific advice."""

from dataclasses import dataclass, replace

from truedag.errors import format_list
from truedag.estimators.base import Estimator
from truedag.estimators.reasons import EstimatorReason
from truedag.flags import Finding
from truedag.messages.templates import MessageTable
lazy from truedag.messages.findings import format_finding

_POSITIVITY_HINT = (
    " Restrict the rows to where both values occur, drop from the propensity what causes only "
    "the exposure, or model the outcome instead."
)


def _describe_selectable_fault(finding: Finding) -> str:
    message = format_finding(finding.details["cause"]).message
    return (
        f"the selection may keep {format_list(finding.details['selectable'])}, since a good fit "
        f"does not imply an unbiased estimate; and {message}"
    )


def _describe_unmixed_chains(finding: Finding) -> str:
    details = finding.details
    scope = f" in {details['fraction']:.0%} of the fits" if details["fit_count"] > 1 else ""
    return (
        f"the chains have not mixed{scope}: R-hat reaches {details['rhat']:.2f}, and the effective "
        f"sample size is as low as {details['ess']:.0f}. Raise draws above {details['draws']}."
    )


MESSAGES: MessageTable = {
    EstimatorReason.PROPENSITY_USES_OUTCOME: (
        "the propensity of {exposure} uses the outcome, so the weights remove the effect. "
        "Leave {nodes} out of it."
    ),
    EstimatorReason.PROPENSITY_USES_DESCENDANT: (
        "the propensity of {exposure} uses {nodes}, which {exposure} affects. "
        "Use only variables that precede {exposure}."
    ),
    EstimatorReason.PROPENSITY_LACKS_HISTORY: (
        "{exposure} depends on {nodes}, which its propensity lacks, so the weights remove only "
        "part of the confounding. Add {nodes} to it."
    ),
    EstimatorReason.CONFOUNDERS_SPLIT: (
        "the propensity lacks {outcome_only} and the outcome's formula lacks {propensity_only}, "
        "so neither model is correct. Put them all in one of the two."
    ),
    EstimatorReason.WEIGHTS_LEAVE_BLOCKABLE_PATH: (
        "the weights for {exposure} leave {path} open. "
        "Add {blocker} to the propensity of {exposure}."
    ),
    EstimatorReason.WEIGHTS_OPEN_COLLIDER: (
        "the weights for {exposure} leave {path} open. Leave the collider and its descendants out."
    ),
    EstimatorReason.WEIGHTS_LEAVE_LATENT_PATH: (
        "the weights for {exposure} leave {path} open. No observed variable blocks it."
    ),
    EstimatorReason.EXPOSURE_DETERMINED: (
        "in {fraction:.0%} of the rows the covariates determine the exposure, so those rows have "
        "no counterparts to compare with." + _POSITIVITY_HINT
    ),
    EstimatorReason.WEIGHTS_CONCENTRATED: (
        "a few rows carry most of the weight: the effective sample size of one exposure group is "
        "only {fraction:.0%} of its rows." + _POSITIVITY_HINT
    ),
    EstimatorReason.EXTREME_PROPENSITIES: (
        "{fraction:.0%} of the rows have a probability near 0 of one of the exposure's values, "
        "which weights cannot compensate for." + _POSITIVITY_HINT
    ),
    EstimatorReason.INSTRUMENT_IS_EXPOSURE: (
        "{nodes} is the exposure, so it is not an instrument. Choose a cause of it."
    ),
    EstimatorReason.INSTRUMENT_IS_COVARIATE: (
        "{instruments} is a function of the covariates, so identification rests on the formula's "
        "functional form and not on the graph. Choose an instrument that is not in the formula."
    ),
    EstimatorReason.WEAK_FIRST_STAGE: (
        "{nodes} predicts the exposure only weakly: the first-stage F is {first_stage_f:.1f}, "
        "under {threshold}. The estimate is then unstable, and biased towards the confounded one. "
        "Find a stronger instrument, or collect more rows."
    ),
    EstimatorReason.MEDIATOR_MISMEASURED: (
        "{measurement} is an error-prone measurement of {mediator}, so the front door misses part "
        "of the effect. Measure {mediator} more precisely."
    ),
    EstimatorReason.SINGLE_VISIT: (
        "with one visit to each site, occupancy and detection are not separately identified: a "
        "common species that is hard to detect gives the same data as a rare one that is easy to "
        "detect. Visit each site at least twice."
    ),
    EstimatorReason.NONPARALLEL_TRENDS: (
        "parallel trends fails: had no unit been exposed, the adopters' outcome would still have "
        "changed by {placebo:+.3g} relative to the controls'. If a covariate explains the trends, "
        "add it to the formula; otherwise choose other controls."
    ),
    EstimatorReason.DISCONTINUOUS_OUTCOMES: (
        "continuity fails: had no row been exposed, the outcome would still jump by "
        "{placebo:+.2g} at the cutoff. Something else changes there, or rows sort themselves "
        "around it."
    ),
    EstimatorReason.DEFIERS_EXIST: (
        "monotonicity fails: {instrument} moves {exposure} one way in {compliers:.1%} of the rows "
        "and the other way in {defiers:.1%} (defiers), so the estimate need not be the compliers' "
        "effect. Choose an instrument that acts in one direction."
    ),
    EstimatorReason.MEDIATOR_MODEL_CONFOUNDED: (
        "the model of {mediator} leaves {path} open. Add {nodes} to mediator_formula."
    ),
    EstimatorReason.CURVE_CARRIED_FORWARD: (
        "the horizon is beyond the last observed time{scope}, so the curve is carried forward "
        "from there. Choose an earlier horizon, or follow up for longer."
    ),
    EstimatorReason.CURVE_EXTRAPOLATED: (
        "the horizon is beyond the last observed time{scope}, so the estimate rests on the "
        "family's form of the hazard."
    ),
    EstimatorReason.CURVE_STARTS_LATE: (
        "no row is followed from near time 0{scope}, so the risk is conditional on surviving to "
        "the first entry. Ask for the hazard ratio, or measure time from that entry."
    ),
    EstimatorReason.MAY_BE_SELECTED: _describe_selectable_fault,
    EstimatorReason.CHAINS_UNMIXED: _describe_unmixed_chains,
}


@dataclass(frozen=True)
class EstimatorAdvice:
    """The estimator-specific sentences that complete the messages of simulation findings.

    Attributes
    ----------
    misspecified
        Why a graphically valid candidate converges to the wrong value.
    undercoverage
        Why its intervals are too narrow; empty if the usual causes apply.
    small_sample
        The remedy for a finite-sample bias.
    unstable
        The remedy for a heavy-tailed sampling distribution.
    wrong_terms
        A further reason why a term in ``[recover]`` converges to the wrong value.
    unexplained
        What to check in a biased candidate on which the graph is undecided.
    """

    misspecified: str = "the formula has the wrong functional form."
    undercoverage: str = ""
    small_sample: str = "Add rows."
    unstable: str = "Add rows or, if the outcome has heavy tails, ask about a transform of it."
    wrong_terms: str = ""
    unexplained: str = "The graph has no condition for it, and so cannot give the cause."


_OUTCOME_TERMS = "Its terms are those of the outcome's model alone, and are not the effect."
_WEIGHTING_ADVICE = EstimatorAdvice(
    misspecified="neither the propensity nor the formula has the right functional form."
)
_SELECTION_ADVICE = EstimatorAdvice(
    undercoverage="Selecting terms from the data adds variance: choose them from the graph.",
    small_sample="Add rows, or choose terms from the graph: selection can drop a confounder.",
    unstable="They can come from a term that is rarely selected: choose terms from the graph.",
    wrong_terms="Selecting or shrinking terms can also bias those that remain.",
    unexplained="It may drop or shrink a confounder, or have the wrong functional form. To tell "
    "which, add the same formula as a plain regression.",
)
_ADVICE_BY_NAME = {
    "aipw": replace(_WEIGHTING_ADVICE, wrong_terms=_OUTCOME_TERMS),
    "did": EstimatorAdvice(
        undercoverage="Errors clustered by unit need more adopters and more controls than this.",
        small_sample="Add units.",
        unexplained="It averages over the exposed rows that have an earlier unexposed period and "
        "a control unit, and assumes no effect before adoption. Check the population.",
    ),
    "matching": EstimatorAdvice(
        misspecified="the propensity has the wrong functional form, or a caliper drops rows.",
        undercoverage="A few rows are matched many times: add rows, or use aipw.",
        small_sample="Matches are inexact: add the covariates to the formula too, or add rows.",
    ),
    "mediation": EstimatorAdvice(
        misspecified="the outcome's or a mediator's formula has the wrong functional form, or a "
        "mediator is not distributed as its mediator_family assumes.",
        wrong_terms=_OUTCOME_TERMS,
    ),
    "rd": EstimatorAdvice(
        misspecified="the outcome is not linear within the bandwidth.",
        undercoverage="Narrow the bandwidth, or add rows near the cutoff.",
        small_sample="The outcome curves within the bandwidth: narrow it, or add rows.",
    ),
    "frontdoor": EstimatorAdvice(
        misspecified="the formula has the wrong functional form, or the exposure does more to the "
        "mediator than shift it.",
        wrong_terms=_OUTCOME_TERMS,
    ),
    "function": EstimatorAdvice(
        unexplained="The graph cannot check a function. Check that it returns the effect as it is "
        "stated above: on that scale, and for that contrast."
    ),
    "ipw": _WEIGHTING_ADVICE,
    "iv": EstimatorAdvice(
        misspecified="the effect is not linear, or it varies: an instrument identifies it only in "
        "the rows whose exposure it changes.",
        unstable="Find a stronger instrument, or add rows.",
    ),
    "latent_mean": EstimatorAdvice(
        wrong_terms="If the sample mean of the group is the cause, it needs no correction: remove "
        "the key method."
    ),
}


def get_estimator_advice(estimator: Estimator) -> EstimatorAdvice:
    """Return the advice for `estimator`, or the default advice if it has none of its own."""
    default = _SELECTION_ADVICE if estimator.capabilities.selects_terms else EstimatorAdvice()
    return _ADVICE_BY_NAME.get(estimator.name, default)
