"""Passes over all rows of a source, for operators that must see the data before planning."""
