"""An adjustment result as lines of terminal text."""

from collections.abc import Iterable, Iterator

from truedag.errors import escape_control_characters, format_list
from truedag.messages.adjustment import Adjustment, AdjustmentSetCheck


def format_adjustment(adjustment: Adjustment) -> list[str]:
    """Format the result. Control characters in names are escaped, but markup is not."""
    exposures = format_list(adjustment.exposures)
    text = [
        f"The {adjustment.effect.replace('_', ' ')} effect of {exposures} on {adjustment.outcome}"
    ]
    if adjustment.mediators:
        noun = "mediator" if len(adjustment.mediators) == 1 else "mediators"
        text[0] += f", with the {noun} {format_list(adjustment.mediators)}"
    if adjustment.population:
        text[0] += f", in the population {adjustment.population}"
    if adjustment.estimand_name:
        text[0] += f" ({adjustment.estimand_name})"
    if adjustment.selected:
        text[0] += f", in rows selected by {format_list(adjustment.selected)}"
    if adjustment.required and adjustment.sets:
        text.append(f"Every set includes {_describe_required_nodes(adjustment)}.")
    if not adjustment.has_effect:
        text.append("The graph has no path for this effect, so it says that the effect is zero.")
    text += [
        "",
        *(_format_sets(adjustment) if adjustment.sets else _format_alternatives(adjustment)),
    ]
    if adjustment.checked is not None:
        text += ["", *_format_verdict(adjustment.checked)]
    return [escape_control_characters(line) for line in text]


def _format_sets(adjustment: Adjustment) -> Iterator[str]:
    if adjustment.sets == ((),):
        yield "No adjustment is needed."
    elif len(adjustment.sets) == 1:
        yield f"Adjust for {_format_set(adjustment.sets[0])}."
    else:
        yield "Adjust for any one of these minimal sets:"
        yield from (f"  {_format_set(members)}" for members in adjustment.sets)
        if adjustment.capped:
            yield f"  … and more: the list is capped at {len(adjustment.sets)}."
    if adjustment.optimal is not None and adjustment.sets != (adjustment.optimal,):
        yield f"Most precise (the optimal set): {_format_set(adjustment.optimal)}"
    if adjustment.canonical and adjustment.canonical != adjustment.optimal:
        yield f"Every usable cause (the canonical set): {_format_set(adjustment.canonical)}"


def _format_alternatives(adjustment: Adjustment) -> Iterator[str]:
    if adjustment.required:
        yield f"No valid set includes {_describe_required_nodes(adjustment)}."
    else:
        yield "No adjustment suffices: no set of observed variables is valid."
    if adjustment.checked is None or adjustment.checked.flags != adjustment.obstacles:
        yield from (f"  {flag.kind}: {flag.message}" for flag in adjustment.obstacles)
    if adjustment.instruments:
        yield f"An instrument could work: {'; '.join(map(str, adjustment.instruments))}."
    if adjustment.frontdoor_sets:
        frontdoor_sets = " or ".join(map(_format_set, adjustment.frontdoor_sets))
        yield f"The front door could work, through {frontdoor_sets}."


def _format_verdict(checked: AdjustmentSetCheck) -> Iterator[str]:
    subject = f"Adjusting for {_format_set(checked.adjust) if checked.adjust else 'nothing'}"
    yield f"✓ {subject} is valid." if checked.valid else f"✗ {subject} is not valid."
    yield from (f"  {flag.kind}: {flag.message}" for flag in checked.flags)


def _describe_required_nodes(adjustment: Adjustment) -> str:
    return f"{_format_set(adjustment.required)}, which the graph marks as adjusted"


def _format_set(members: Iterable[str]) -> str:
    return f"{{{', '.join(members)}}}"
