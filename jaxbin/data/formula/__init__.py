"""Parsing a formula, and evaluating it on a frame to build a `Design`."""
