"""Covariance estimators, hypothesis tests and confidence intervals."""
