"""The store: rows on disk, as flat memory-mapped arrays under a versioned manifest.

Read ``layout.py`` and ``manifest.py`` first, which define the format. ``write.py`` and ``read.py``
write and open it, ``build.py`` makes a store once and safely, and ``cache.py`` keeps stores by key.
"""
