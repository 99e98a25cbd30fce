"""From a fitted model to estimates: standardization, sandwich errors and terms."""
