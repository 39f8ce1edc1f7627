"""Chats: from the records that people keep them in to token ids, labels and images.

Read ``encode.py`` first, which runs the steps. ``records.py`` reads a record as messages,
``template.py`` renders those, ``spans.py`` finds the characters that are learned, and ``tokens.py``
turns them into ids. ``stored.py`` keeps the result in a store.
"""
