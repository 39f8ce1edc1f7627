"""Tables whose cells are text, as people save them: delimited files and spreadsheets.

Read ``format.py`` first. A ``GridReader`` (``delimited.py`` or ``sheets.py``) cuts a file into cells
of text. ``header.py`` and ``footer.py`` find where the data begins and ends among those,
``survey.py`` finds each column's type, and ``cells.py`` converts the cells to it.
"""
