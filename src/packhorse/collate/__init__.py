"""Collators: a planned batch to arrays."""
