"""Executors: running one job on many items, inline, on threads or in processes, in order."""
