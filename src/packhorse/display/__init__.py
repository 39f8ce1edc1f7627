"""Batches and values as HTML, for notebooks and reports."""
