"""Running one job on many items, in order: inline, on threads or in processes.

Read ``job.py`` first, for what is run, and then ``runner.py``, which chooses where. ``threads.py``
and ``processes.py`` are the two pools. ``reach.py`` and ``snapshot.py`` notice when the user's
program no longer matches the copy that worker processes have.
"""
