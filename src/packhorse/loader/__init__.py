"""The Loader, which hands one rank its batches and can save and restore its position.

Read ``loader.py`` first. A schedule (``schedule.py``) plans the rank's tasks, workers turn each into
arrays (``batch_job.py``), and ``delivery.py`` makes tensors of those. ``position.py`` decides where a
loop begins, and ``state.py`` is what a checkpoint holds. ``streams/`` has the schedule of a stream.
"""
