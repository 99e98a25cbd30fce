"""Testing a graph's implied conditional independencies on real data."""
