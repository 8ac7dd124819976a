"""Predictions, effects, diagnostics and measures of fit."""
