"""Files that other training tools have written, read where they are.

Read ``base.py`` first, which has the base class of these sources. ``layouts.py`` recognises the
formats, and each has a module of its own. ``indexes.py`` caches what it takes a pass to find.
"""
