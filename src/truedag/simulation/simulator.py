"""Complete data sets under interventions, for checking assumptions that no graph shows."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from truedag.estimation.batch import Batch
from truedag.simulation.sampler import Sampler
from truedag.simulation.state import SimulationState
from truedag.simulation.streams import RandomStreams
from truedag.spec.equations import Namespace, build_literal, find_draws
from truedag.spec.nodes import apply_intervention


@dataclass(frozen=True)
class InterventionSimulator:
    """Simulates a model under interventions, with the same noise under each."""

    sampler: Sampler
    seed: int

    def simulate(self, interventions: Mapping[str, float | str], replicate_count: int) -> Batch:
        """Simulate every variable, without selection, missing values or censoring.

        Parameters
        ----------
        interventions : mapping
            For each node to set: a number, a level, or an equation in which the node's own name
            is its natural value. Empty for the natural course.
        replicate_count : int
            The number of data sets.
        """
        sampler, spec, structure = self.sampler, self.sampler.spec, self.sampler.structure
        if interventions:
            params = {name: build_literal(value) for name, value in spec.params.items()}
            namespace = Namespace(params, spec.variable_types, spec.groups)
            nodes = {
                name: apply_intervention(
                    spec.nodes[name], value, sampler.variable_types[name], namespace, name
                )
                for name, value in interventions.items()
            }
            document = {**spec.document, "do": dict(interventions)}
            sampler = Sampler(
                replace(spec, nodes={**spec.nodes, **nodes}, document=document), structure.n
            )
        coupled = {draw.stream for expr in sampler.equations.values() for draw in find_draws(expr)}
        streams = RandomStreams(self.seed, structure.n, 0, replicate_count, "assumptions")
        state = sampler.simulate_nodes(SimulationState(structure, streams, frozenset(coupled)))
        names = dict.fromkeys([*spec.groups, "time", *spec.nodes])
        return sampler.build_batch(
            streams, sampler.observation.read_columns(state, names, observed=False)
        )
