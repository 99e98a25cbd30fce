"""Random streams, the compiled sampler, interventions and the true effect."""
