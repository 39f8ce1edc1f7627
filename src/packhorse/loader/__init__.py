"""Delivering batches: the Loader, its state, and its ranks."""
