"""The graph's verdict on a candidate, without a simulation."""

from helpers.models import build_model

from truedag.messages.findings import format_finding
from truedag.simulation.sampler import Sampler
from truedag.study.plan import plan_simulation


def plan_model(text, candidates=(), **spec):
    entries = {f"c{index}": candidate for index, candidate in enumerate(candidates)}
    return plan_simulation(Sampler(build_model(text, candidates=entries, **spec).spec, 200))


def identify(text, candidate, **spec):
    """Return the `IdentificationResult`, after checking that each finding can be worded."""
    result = plan_model(text, [candidate], **spec).candidates["c0"].identification
    assert all(format_finding(finding).message.endswith(".") for finding in result.findings)
    return result


def get_faults(result):
    """Return the faults by kind."""
    return {finding.kind: finding for finding in result.findings if finding.is_fault}
