"""Formulas, design matrices and batched solvers: arrays in, estimates out."""
