"""Real data: reading tables, fitting, diagnostics, testing a graph and calibrating a spec."""
