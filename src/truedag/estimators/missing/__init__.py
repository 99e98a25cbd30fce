"""Wrappers that apply any estimator to data with missing values."""
