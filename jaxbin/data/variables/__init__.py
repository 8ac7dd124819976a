"""The mapping from a model's variables to its design columns."""
