"""Shared by the tests and by the examples in docstrings."""

import os

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

# They have no examples to run, and only the slow tests have their libraries.
collect_ignore = [f"src/packhorse/integrations/{name}.py" for name in ("lightning", "transformers")]
collect_ignore += ["src/packhorse/integrations/trl"]
collect_ignore += [f"tests/integrations/{name}_runs.py" for name in ("lightning", "trl")]

os.environ["OMP_NUM_THREADS"] = "1"  # The tests themselves run in parallel.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports each trainer that is made.


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """An empty cache for each test, and no launcher's variables."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("PACKHORSE_CACHE", str(folder))
    for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "PACKHORSE_PROGRESS"):
        monkeypatch.delenv(name, raising=False)
    return folder
