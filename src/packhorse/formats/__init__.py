"""File formats: from the paths that a user names to a source of rows.

Read ``registry.py`` first, which has one entry for each format. ``resolve.py`` finds the files and
opens them. A ``Format`` (``base.py``) parses files from start to end, for the cache (``files.py``) or
for a stream. ``tabular/`` has CSV and spreadsheets, and ``foreign/`` has the files of other training
tools, which are read in place.
"""
