"""The store: rows on disk, as flat memory-mapped arrays under a versioned manifest."""
