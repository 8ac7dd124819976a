"""Bootstrap replicates as a batch, and the intervals computed from them."""
