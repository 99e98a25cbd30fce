"""Mixed models: batched fitters on arrays, and their binding to a formula's random terms."""
