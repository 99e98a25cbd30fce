"""The notes on an analysis as a whole, and its closing advice."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from truedag.errors import format_list
from truedag.estimand.definition import Estimand
from truedag.estimators.base import Estimator
from truedag.flags import FlagKind, Status
from truedag.formatting import format_number, format_percent
from truedag.identification.default_candidates import MAX_MINIMAL_SETS
from truedag.messages.estimator_flags import get_estimator_advice
from truedag.simulation.counterfactual import Counterfactual
from truedag.simulation.effect import Effect
from truedag.simulation.sampler import Sampler
from truedag.spec.from_graph import GENERATED_EQUATIONS_NOTE
from truedag.spec.model import Spec

NO_RECOVERY_ADVICE = "No candidate recovers the true values."

_MIN_PREVALENCE = 0.002
_MAX_LISTED_ATTEMPTS = 3
_SAMPLE_SIZE_FAULTS = (
    FlagKind.SMALL_SAMPLE,
    FlagKind.UNDERCOVERAGE,
    FlagKind.FAILED_FITS,
    FlagKind.UNSTABLE,
)


def describe_model(spec: Spec, has_more_minimal_sets: bool) -> list[str]:
    """Return the notes on generated equations, interventions, params and truncated proposals."""
    notes = [GENERATED_EQUATIONS_NOTE] if spec.source_graph else []
    if interventions := spec.document.get("do"):
        notes.append(f"The model is run under an intervention on {format_list(interventions)}.")
    if solved := [
        f"{name} = {spec.params[name]:.4g} for {target}"
        for name, target in spec.solved_params.items()
    ]:
        notes.append(f"Solved params: {'; '.join(solved)}.")
    if spec.unused_params:
        notes.append(f"Nothing uses the param {format_list(spec.unused_params)}.")
    if has_more_minimal_sets:
        notes.append(f"Only the first {MAX_MINIMAL_SETS} minimal sets are tried; there are more.")
    return notes


def describe_kept_rows(
    row_counts: Mapping[str, float], n: int, estimand: Estimand | None, *, is_terminal: bool
) -> list[str]:
    """Return the note on how many of the `n` rows each candidate fits on average, if not all."""
    names_by_percent: dict[str, list[str]] = {}
    for name, count in row_counts.items():
        names_by_percent.setdefault(format_percent(count / n), []).append(name)
    if min(row_counts.values()) == n:
        return []
    counts = [
        (f"{row_counts[names[0]]:,.0f} ({percent})", names)
        for percent, names in names_by_percent.items()
    ]
    text = f"On average {counts[0][0]} of the {n:,} rows are kept."
    if len(counts) > 1:
        parts = (f"{count} by {format_list(names)}" for count, names in counts)
        text = f"Of the {n:,} rows, the mean number kept is {'; '.join(parts)}."
    rows = "before selection" if estimand and estimand.population else "for all rows"
    return [f"{text} The truth is {'among the rows at risk' if is_terminal else rows}."]


def describe_retest(name: str, term: str, bias: float, retest_bias: float) -> str:
    """Return the note on an apparent bias that fresh replicates did not confirm."""
    subject = f"{name}'s bias{f' in {term}' if term else ''}"
    return (
        f"{subject}, {format_number(bias, sign=True)}, is near the threshold, and is not flagged: "
        f"on fresh replicates it was {format_number(retest_bias, bias, sign=True)}."
    )


def describe_conservative_errors(name: str, ratio: float) -> str:
    """Return the note on a sound candidate whose standard errors are `ratio` times too large."""
    return (
        f"{name}'s standard errors are {ratio:.1f} times its sd, so its intervals are too wide and "
        "it loses power. "
        "That happens when a model ignores the strata, blocks or pairs of the design."
    )


def describe_censoring(censored: float, event_fraction: float) -> str:
    """Return the note on the fractions of rows that are censored and that have each event."""
    competing = 1 - censored - event_fraction
    return (
        f"{format_percent(censored)} of rows are censored, and {format_percent(event_fraction)} "
        "have the event"
        f"{f' ({format_percent(competing)} the competing one)' if competing > 1e-9 else ''}. The "
        "truth is without censoring."
    )


def describe_natural_effect(estimand: Estimand, effect: Effect) -> str:
    """Return the note that a `direct` effect differs from the natural direct `effect`."""
    return (
        f"This direct effect holds {format_list(estimand.mediators)} as observed. The natural "
        "direct effect (NDE), "
        "which holds it as it would be at the low value of the contrast, is "
        f"{format_number(effect.value)}: "
        'set effect = "natural_direct" for that.'
    )


def describe_unexplained_bias(name: str, limit: float | None, estimator: Estimator) -> str:
    """Return the note on a biased candidate to which no graphical condition applies."""
    convergence = "" if limit is None else f", and converges to {format_number(limit)}"
    return f"{name} is biased{convergence}. {get_estimator_advice(estimator).unexplained}"


def describe_absent_terms(terms: Iterable[str]) -> str:
    """Return the note on the terms of [recover] that no candidate estimates."""
    return f"No candidate has {format_list(terms, 'or')}, which [recover] asks for."


def iterate_truth_notes(
    sampler: Sampler, estimand: Estimand, effect: Effect, prevalence: float | None
) -> Iterator[str]:
    """Yield the notes on how to read the true `effect`. `prevalence` is a binary outcome's mean."""
    spec = sampler.spec
    if not effect.settled:
        yield (
            "The simulated truth did not converge: the effect varies too much between rows, or "
            "the intervention changes almost no rows. No bias is claimed either way."
        )
    if (
        estimand.per
        and not effect.exact
        and Counterfactual(sampler, estimand, direct=estimand.effect == "direct").accumulates
    ):
        yield (
            f"The exposure is drawn per {estimand.per}, so its change persists. The effect "
            "accumulates through the lags, and the truth is its mean over the steps."
        )
    if prevalence is not None and min(prevalence, 1 - prevalence) < _MIN_PREVALENCE:
        yield (
            f"{estimand.outcome} is almost always {round(prevalence)}, so there is almost nothing "
            "to estimate. Check its intercept, and centre its parents."
        )
    means = [item for node in spec.nodes.values() for item in node.references if item.group]
    affected = spec.dag.find_descendants(estimand.exposures) if means and not estimand.per else ()
    if group := next((mean.group for mean in means if mean.name in affected), None):
        yield f"The effect is that of a row's own exposure: the means of its {group} stay fixed."


def describe_suggestion(name: str, origin: str | None, borderline_name: str | None) -> str:
    """Return the note that introduces the repaired candidate's row."""
    problem = (
        f"{borderline_name} is near a threshold"
        if borderline_name
        else "No listed candidate is sound"
    )
    source = f"is a repair of {origin}" if origin else "comes from the graph"
    return f"{problem}. The row {name} {source}, and was simulated on the same data sets."


def format_use_advice(call_text: str, status: Status, *, is_borderline: bool) -> str:
    """Return the advice on a candidate without a fault. Only a clearly sound one gets "Use:"."""
    if status is Status.BIAS_UNKNOWN:
        return f"Best: {call_text}. The graph allows it, but its bias could not be measured."
    if status is Status.NO_BIAS_SEEN:
        return f"Best: {call_text}. No bias shows, but the graph cannot check it."
    if is_borderline:
        return (
            f"Best: {call_text}. It passes, but so near a threshold that "
            "another seed could flag it."
        )
    return f"Use: {call_text}"


def format_unsolved_advice(
    nearest: tuple[str, str] | None,
    attempts: Sequence[tuple[str, str]],
    kinds: Collection[str],
    population: str | None,
    *,
    has_groups: bool,
) -> str:
    """Return the advice when neither a candidate nor a repair is sound.

    Parameters
    ----------
    nearest, attempts
        The call and the verdict of the best valid candidate, and of each repair.
    kinds
        The kinds of fault that remain.
    population
        The condition that holds in the rows that are fitted, if the effect differs there.
    has_groups
        Whether the rows are clustered.
    """
    sentences = ["No candidate is sound."]
    if nearest:
        sentences.append(f"Nearest: {nearest[0]} [{nearest[1]}].")
    if items := [f"{call} [{verdict}]" for call, verdict in attempts]:
        rest = len(items) - _MAX_LISTED_ATTEMPTS
        items[_MAX_LISTED_ATTEMPTS:] = [f"{rest} more"] if rest > 0 else []
        sentences.append(f"Tried without success: {'; '.join(items)}.")
    options = []
    if population:
        options.append(
            f"another population (population = {json.dumps(population, ensure_ascii=False)})"
        )
    elif FlagKind.SELECTION in kinds or FlagKind.POSITIVITY in kinds:
        options.append("another population")
    if not kinds or not {*kinds} <= {*_SAMPLE_SIZE_FAULTS}:
        options.append("another design")
    if not {*kinds}.isdisjoint(_SAMPLE_SIZE_FAULTS):
        options.append("more rows or groups" if has_groups else "more rows")
    return " ".join(
        [*sentences, f"Unless an untried edit works, what is left is {format_list(options, 'or')}."]
    )
