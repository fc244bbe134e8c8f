import os
import subprocess
import sys
from functools import partial

import pytest

from pong_mcts.errors import PongError, UsageError, check_count
from pong_mcts.runtime.processes import Remote, run_jobs


def test_workers_return_results_and_errors():
    assert sorted(run_jobs(partial, (pow, 2), [1, 2, 3], workers=2)) == [2, 4, 8]
    with pytest.raises(UsageError, match="games must be"):
        list(run_jobs(partial, (check_count, "games"), [1, 0], workers=2))
    with (
        Remote(partial, os._exit) as remote,
        pytest.raises(PongError, match="died: it exited with status 1"),
    ):
        remote.submit(1)
        remote.result()


def test_a_busy_worker_ends_when_its_parent_is_killed():
    code = """
import os, signal, time
from functools import partial
from pong_mcts.runtime.processes import Remote
remote = Remote(partial, time.sleep)
remote.submit(0), remote.result(), remote.submit(100)
os.kill(os.getpid(), signal.SIGKILL)
"""
    # The worker shares the parent's stderr, which therefore closes only once both have ended.
    done = subprocess.run([sys.executable, "-c", code], stderr=subprocess.PIPE, timeout=50)
    assert (done.returncode, done.stderr) == (-9, b"")
