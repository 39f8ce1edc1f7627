"""Collators, which turn the plan of one batch into arrays. Read ``base.py`` first.

There is one for each kind of batch: ``rows.py``, ``chats.py``, ``packs.py`` and ``windows.py``.
"""
