import multiprocessing.util
import sys

import pytest
from helpers import loader, numbers


@pytest.mark.skipif(sys.platform != "linux", reason="workers are forks only on Linux")
def test_a_forked_worker_runs_the_hooks_of_multiprocessing():
    class Proxy:
        reset = False

    proxy = Proxy()
    multiprocessing.util.register_after_fork(proxy, lambda own: setattr(own, "reset", True))
    batches = numbers(1).map(lambda row: {"reset": proxy.reset}).batch(1)
    with loader(batches, workers=1, executor="processes") as source:
        assert [batch["reset"].tolist() for batch in source] == [[True]]
