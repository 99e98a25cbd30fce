"""The sentence that accompanies each candidate's result in a power search."""

from truedag.formatting import format_percent

NO_EXPOSURE = "it does not estimate the effect, so no n gives it power."
NULL_EFFECT = "the true effect is 0, so every rejection is a type I error."
NO_TEST = "it gives no standard error, so it has no test."
BIASED = "this is the power to detect a biased estimate, not the true effect."
UNDERCOVERAGE = "its intervals are too narrow, which inflates the type I error rate."
RESCALED_INTERVALS = (
    "it gives only 95% intervals, which were rescaled to this alpha as normal ones are."
)


def describe_unreachable(
    target: float, unit: str, maximum: float, power: float, value: float
) -> str:
    """Return the sentence for a `target` that no value up to `maximum` reaches."""
    limit = f"within {maximum:,.0f} rows" if unit == "n" else f"with {unit} up to {maximum:,.6g}"
    return (
        f"{format_percent(target)} power is out of reach {limit}: it has {format_percent(power)} "
        f"at {value:,.12g}."
    )


def describe_null_rejection(param: str, power: float) -> str:
    """Return the sentence for a candidate that reaches the target however small `param` is."""
    return (
        f"it rejects in {format_percent(power)} of data sets even with {param} near 0, so it has "
        "no smallest detectable value."
    )
