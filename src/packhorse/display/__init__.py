"""Batches and values as people see them, in notebooks, reports and findings."""
