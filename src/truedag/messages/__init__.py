"""The sentences for findings, remedies, estimands and notes. No other code parses them."""
