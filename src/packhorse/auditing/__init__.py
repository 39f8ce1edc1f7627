"""Finding what is wrong with data or a loader, before a model is trained on it.

For ``ph.audit``, read ``audit.py`` first: it reads each split once (``profile.py``), and the checks
work from the numbers that this keeps. For ``ph.audit_loader``, read ``loader_audit.py`` first.
"""
