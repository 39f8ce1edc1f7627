"""Runs that change as they go: by a schedule, or when a state is loaded with ``allow=``.

Such a run is a chain of *legs*. Each leg is an ordinary pipeline over what the one before it has left
of the epoch, so it has ranks, workers and states as any other has. Read ``schedule.py`` first.
"""
