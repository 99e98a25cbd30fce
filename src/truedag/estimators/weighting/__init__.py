"""Estimators built on a model of the exposure: the propensity score."""
