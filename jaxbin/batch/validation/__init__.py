"""Out-of-sample performance: new data, cross-validation and the bootstrap."""
