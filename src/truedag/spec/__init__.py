"""Frozen, validated descriptions of a model and a study; TOML in and out."""
