"""Estimators that select covariates from the data."""
