"""Each distribution's arguments, constraints, draw, mean and quantile."""
