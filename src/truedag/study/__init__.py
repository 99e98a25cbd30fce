"""Monte Carlo studies: the stages of one analysis, sweeps and sample size searches."""
