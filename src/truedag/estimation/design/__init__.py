"""Design matrices: a formula evaluated on the rows of a batch."""
