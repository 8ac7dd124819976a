"""Marginal effects, discrete changes and average predictions."""
