"""Monte Carlo studies: scenarios, replicates, checkpoints and performance measures."""
