"""Batched solvers for least squares and generalized linear and additive models."""
