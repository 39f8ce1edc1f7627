"""Batches and values as people see them, in notebooks, reports and findings.

Read ``markup.py`` first, since users' text reaches HTML only through it. ``cells.py`` shows any one
value, and ``batches.py`` a whole batch.
"""
