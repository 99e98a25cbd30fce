"""Batched estimators for right-censored event times."""
