"""Packhorse in the shape of other libraries."""
