"""What a Stream is made of: flows, which yield rows a piece at a time and can resume after any piece.

Read ``base.py`` first. ``reading.py`` has the flows that read shards or a Dataset, ``mixture.py`` the
one that draws from several, and ``operators.py``, ``stages.py`` and ``windows.py`` those that go on
top. ``build.py`` finds the flow of a Stream's pipeline, and ``rows.py`` has the sources that pieces
hold.
"""
