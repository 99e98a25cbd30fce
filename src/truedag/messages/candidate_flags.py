"""Messages for the findings that depend on a candidate's formula, rows or measurements."""

from truedag.flags import Finding
from truedag.identification.reasons import CandidateReason
from truedag.messages.templates import MessageTable, fill_template, format_path

_OR_LATENT_MEAN = ', or try method = "latent_mean"'


def _describe_measurement_error(finding: Finding) -> str:
    proxy, measured = finding.nodes
    if finding.reason is CandidateReason.DIFFERENTIAL_ERROR:
        return f"the error in {proxy} depends on the exposure. Measure {measured} blind to it."
    consequence = "which distorts the estimate, most often towards 0"
    alternative = ", or use an instrument"
    if finding.path:
        consequence, alternative = f"so {format_path(finding.path)} stays partly open", ""
    return (
        f"{proxy} measures {measured} with error, {consequence}. Measure {measured} more precisely"
        f"{_OR_LATENT_MEAN if finding.details['is_repeated'] else alternative}."
    )


def _describe_informative_censoring(finding: Finding) -> str:
    advice = "No observed variable that the exposure leaves unchanged closes it."
    if finding.remedies:
        advice = "Use a Cox model. {remedy}" if finding.remedies[0].remove_keys else "{remedy}"
    return fill_template("the {mechanism} is informative: {path} is open. " + advice, finding)


MESSAGES: MessageTable = {
    CandidateReason.ORACLE: (
        "it uses {nodes}, which real data would lack, so it is only a benchmark."
    ),
    CandidateReason.NO_EXPOSURE: (
        "the formula leaves out {nodes}, so it says nothing of the effect. Add it."
    ),
    CandidateReason.MISMEASURED_COVARIATE: _describe_measurement_error,
    CandidateReason.MISMEASURED_EXPOSURE: _describe_measurement_error,
    CandidateReason.DIFFERENTIAL_ERROR: _describe_measurement_error,
    CandidateReason.MISSCALED_OUTCOME: (
        "the mean of {proxy} does not change one for one with {measured}, so its error rescales "
        "the effect, as misclassification does. Measure {measured} more accurately."
    ),
    CandidateReason.AFFECTED_POPULATION: (
        "the population is defined by {nodes}, which the exposure affects ({path}), so its rows "
        "cannot be found under the other exposure value. Define it by variables that precede the "
        "exposure."
    ),
    CandidateReason.DIRECT_COMPONENT: (
        "the direct effect passes through {nodes}, so adjusting for it blocks that effect. {remedy}"
    ),
    CandidateReason.NONCOLLAPSIBLE: lambda finding: fill_template(
        "the question compares rows alike in {nodes}, and the model leaves that out. The {measure} "
        "is not collapsible, so it then differs even without confounding. "
        + ("{remedy}" if finding.remedies else "That is unobserved, so ask for {alternative}."),
        finding,
    ),
    CandidateReason.NONCOLLAPSIBLE_MEDIATOR: (
        "the question compares rows alike in the noise of the mediator {nodes}, which no term "
        "holds fixed. The {measure} is not collapsible, so it then differs even without "
        "confounding. Ask for {alternative}, or for the direct effect."
    ),
    CandidateReason.DETERMINED_EXPOSURE: (
        "{exposure} is a function of {nodes}, so positivity fails: no rows with the same {nodes} "
        "differ in {exposure}, and there is nothing to compare."
    ),
    CandidateReason.EXTRAPOLATION: (
        "{exposure} is a function of {nodes}, so one end of the contrast is predicted where there "
        "are no rows. The estimate rests on the formula's shape."
    ),
    CandidateReason.NOT_MISSING_AT_RANDOM: lambda finding: fill_template(
        "the data are not missing at random given the variables used: {path} is open. "
        + (
            "Add {auxiliary} to auxiliary."
            if finding.details["auxiliary"]
            else "No complete variable closes it."
        ),
        finding,
    ),
    CandidateReason.CENSORING_IGNORED: (
        "{nodes} is cut short in some rows, and this model takes those times for events. Use a "
        'survival model, such as family = "cox".'
    ),
    CandidateReason.INFORMATIVE_CENSORING: _describe_informative_censoring,
    CandidateReason.ENTRY_IGNORED: (
        "only rows that survive until their entry are in the data (left truncation), and the "
        "response has no entry time. Write the response as {nodes} alone, which includes it."
    ),
    CandidateReason.AVERAGED_OVER_ENTRANTS: (
        "the curves are averaged over the rows that survived until their entry, whose {nodes} "
        "differs from the population's. Ask for the hazard ratio, which needs no such average."
    ),
    CandidateReason.COMPETING_EVENT: (
        "it treats {nodes} as censoring, and so estimates the risk if {nodes} never happened. "
        'Use method = "kaplan_meier", which is Aalen-Johansen under competing events.'
    ),
    CandidateReason.EVER_EXPOSED: (
        "{nodes} starts during follow-up, so a row must survive until then to count as exposed. "
        "That immortal time is credited to it. Use the time-varying term {term} instead."
    ),
    CandidateReason.EXPOSURE_NEEDS_SURVIVAL: (
        "{nodes} depends on {outcome} itself ({path}), so a row must survive long enough to count "
        "as exposed: that time is immortal. Make the exposure a node whose equation is its time "
        'of onset, with onset = "{outcome}", and write after() of its _time column in the formula.'
    ),
    CandidateReason.REMOVE_WHERE: "Remove where, which selects those rows.",
    CandidateReason.IMPUTATION_VALID: lambda finding: fill_template(
        'The values are missing at random, so missing = "impute" or "weight" can undo that'
        + (", with {nodes} as auxiliary." if finding.nodes else "."),
        finding,
    ),
    CandidateReason.FIXED_EFFECTS_DROPOUT: (
        "Fixed effects compare the rows of one series, so it matters which later rows are kept."
    ),
    CandidateReason.LAGGED_PATH: "The path runs through the past.",
    CandidateReason.PROXY_TERM: "Although unobserved, {nodes} can be held fixed by {term}.",
    CandidateReason.TIME_TREND: (
        "A function of time takes out the slow part of a trend, and so only part of the bias."
    ),
    CandidateReason.ODDS_RATIO_PRESERVED: (
        "The logit coefficient (the log odds ratio) survives, though; risks do not."
    ),
    CandidateReason.INCOMPLETE_COVARIATE: "Leaving {nodes} out would keep those rows.",
}
