"""Estimators that chain models of mediators with a model of the outcome."""
