"""Things that are fitted on one split, saved, and applied to the others.

They are ``Classes``, ``Standardizer`` and ``Vocab``. Read ``base.py`` first, for their file format.
"""
