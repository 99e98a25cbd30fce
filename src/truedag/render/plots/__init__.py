"""Plots, as matplotlib figures in the one look that `style` defines."""
