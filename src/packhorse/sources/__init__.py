"""Sources: rows that can be read in any order, and the operators that select, rename and map them.

Read ``base.py`` first. The sources that read people's files are in ``formats/`` and ``scans/``.
"""
