"""Passes over all rows of a source, for operators that must see the data before planning.

Read ``job.py`` first: it runs a function over the rows, on workers where the user's code is involved.
The other files are what is done that way to whole rows, to single columns, and to medical scans.
"""
