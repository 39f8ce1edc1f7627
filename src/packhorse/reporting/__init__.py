"""The report and the padding comparison, which show what a model will be fed.

Read ``report.py`` first. It cuts each split down to what there is time for (``parts.py``), audits it,
and has the other modules render the sections of the page. ``padding.py`` is ``ph.padding``.
"""
