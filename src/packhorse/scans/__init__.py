"""Medical scans: reading their files, cutting them into slices or patches, and putting those back.

Read ``base.py`` first, which has the source with one row a scan. ``listing.py`` finds the files,
``formats.py`` their headers, and ``files.py`` or ``loaded.py`` their voxels. ``pieces.py`` is the
base of ``slices.py`` and ``patches.py``, and ``assembly.py`` joins predictions for those.
"""
