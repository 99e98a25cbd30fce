"""Fitting a spec's equations to real data."""
