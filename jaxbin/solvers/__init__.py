"""Solving one model: the Newton driver, and recovery from rank deficiency and separation."""
