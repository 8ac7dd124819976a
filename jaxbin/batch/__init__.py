"""Fitting many models that share their terms. Each model is a *member* of the batch."""
