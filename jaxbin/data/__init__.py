"""Frames, formulas and arrays to a validated `Design`."""
