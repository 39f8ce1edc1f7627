"""The public ``Dataset`` and ``Stream``, and the functions that begin a pipeline.

Read ``dataset.py`` first, and ``inputs.py`` for ``ph.read`` and its like. The operators are grouped
by topic into base classes. Each checks its place and its arguments, and returns a new pipeline.
"""
