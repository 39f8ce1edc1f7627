"""Dealing a stream to the ranks, and the states that resume it.

A stream is read in lanes, each with shards of its own. Read ``schedule.py`` first, which deals the
lanes' batches to the ranks, and then ``lane.py``, which plans one lane.
"""
