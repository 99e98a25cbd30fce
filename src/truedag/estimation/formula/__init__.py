"""The syntax of regression formulas, independent of any data."""
