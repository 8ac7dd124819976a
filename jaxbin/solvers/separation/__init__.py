"""Detecting separation, and computing the limits of diverging coefficients."""
