"""Bayesian linear models with a prior that selects or shrinks covariates."""
