"""Testing many candidate columns, each added separately to one model."""
