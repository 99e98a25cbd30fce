"""How results look: graphs, plots, terminal tables and the report."""
