"""How an estimator of the ATE serves estimands at a cutoff, a mediator's value or compliers."""

from dataclasses import replace

from truedag.estimand.definition import Estimand
from truedag.estimand.population import PopulationKind
from truedag.estimators.base import IdentificationCheck
from truedag.language.syntax import Expr, Number


def fix_held_variables(estimand: Estimand) -> Estimand:
    """Return `estimand` with the variables that it holds constant set at both ends of its contrast.

    Those are the mediators of a controlled direct effect, and the running variable at a cutoff.
    """
    held: dict[str, Expr] = {}
    if estimand.mediator_value and estimand.effect == "controlled_direct":
        held = dict.fromkeys(estimand.mediators, estimand.mediator_value)
    if (population := estimand.population) and population.kind is PopulationKind.CUTOFF:
        held[str(population.variable)] = Number(population.cutoff)
    if not held:
        return estimand
    contrasts = {**{name: (value, value) for name, value in held.items()}, **estimand.contrasts}
    return replace(estimand, contrasts=contrasts)


def qualify_for_compliers(check: IdentificationCheck, estimand: Estimand) -> IdentificationCheck:
    """Leave a valid adjustment undecided for the LATE, which it gives only if effects are equal."""
    is_local = estimand.population and estimand.population.kind is PopulationKind.COMPLIERS
    return replace(check, valid=None) if is_local and check.valid else check
