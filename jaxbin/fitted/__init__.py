"""A design paired with its solution, and reductions over its rows."""
