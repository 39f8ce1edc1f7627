"""Turning text into token ids.

Read ``encoder.py`` first, which says what any tokenizer is to the library. ``resolve.py`` makes an
Encoder of what the user gives, ``framing.py`` adds the ids around each document, ``tokenization.py``
makes the columns that the options ask for, and ``tokenize.py`` writes them to a store.
``reference.py`` defines the ids of a ``tokenizer.json``, and ``fast.py`` gives the same ones faster.
"""
