"""Reading tables from files and DataFrames."""
