"""The graph on which a candidate is checked, and its findings and remedies, with no wording."""
