"""The planner, which decides what is in every batch from numbers alone, without reading any data.

Read ``plan.py`` first. An order (``order.py``) gives each position its row, a batcher
(``batchers.py``) turns a window of rows into a Plan, ``epoch.py`` joins the two, and ``deal.py`` cuts
the plans into the ranks' batches.

Everything here is integer arithmetic, so the result is the same on every machine. Stored loader
states depend on it: a change to any result needs a new ``VERSION``, with the old one kept working.
"""

VERSION = 1
