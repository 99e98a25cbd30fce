"""The quantity that the truth and every estimate refer to: contrast, population and scale."""
