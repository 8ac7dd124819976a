"""Implementations of the public functions, which `jaxbin` re-exports."""
