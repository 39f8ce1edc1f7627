"""Small tools that every layer uses, and that know nothing of datasets.

Each file stands alone. ``arrays.py`` has the types that most signatures in the library use.
"""
