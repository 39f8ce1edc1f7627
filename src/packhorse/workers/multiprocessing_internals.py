"""The private function with which ``multiprocessing`` resets its objects in a forked process.

Workers are made by ``os.fork``, which does not run the hooks that queues, locks and managers' proxies
register. Only ``multiprocessing.Process`` runs them in public. If a release of Python renames the
function, forked workers fail as they start.
"""

import sys


def run_after_fork_hooks() -> None:
    """Reset the queues and managers' proxies that a forked process has inherited from its parent."""
    if (tools := sys.modules.get("multiprocessing.util")) is not None:
        tools._run_after_forkers()
