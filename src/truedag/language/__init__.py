"""One grammar for equations and formulas: text to syntax trees, and their evaluation."""
