"""Causal graphs without numbers: separation, adjustment, roles and dagitty text."""
