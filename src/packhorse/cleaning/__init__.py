"""Finding rows that repeat others, or that hold test items, for the operators and for the audit.

Values are compared in three ways: whole (``value_hashes.py``), by the runs of characters that they
share (``minhash.py``), and by runs of words (``ngrams.py``). The last two read texts as ``folding.py``
spells them. ``duplicates.py`` and ``contamination.py`` apply these to a source, by ``column_pass.py``.
"""
