"""Checks that users can run on their own data, pipelines and models.

Each returns quietly or raises ``ContractError``, which is also an ``AssertionError``. Read
``guarantees.py`` first, which checks one pipeline. ``suite.py`` draws random ones, of the operators in
``operators.py``, and compares them with the plain Python of ``reference.py``.
"""

from packhorse.testing.guarantees import check_pipeline
from packhorse.testing.isolation import check_isolation
from packhorse.testing.suite import check_source
from packhorse.testing.values import same_batch

__all__ = ["check_isolation", "check_pipeline", "check_source", "same_batch"]
