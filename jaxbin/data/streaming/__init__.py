"""Designs whose rows are read one block at a time, in one process or several."""
