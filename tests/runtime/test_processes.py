import _thread
import errno
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from unittest.mock import Mock

import pytest

from pong_mcts.errors import PongError, UsageError, WorkerDied, check_count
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
os.kill(os.getpid(), signal.SIGTERM)  # No handler runs, on Linux or on Windows.
"""
    # The worker shares the parent's stderr, which therefore closes only once both have ended.
    done = subprocess.run([sys.executable, "-c", code], stderr=subprocess.PIPE, timeout=50)
    assert (abs(done.returncode), done.stderr) == (signal.SIGTERM, b"")


def test_work_that_reads_standard_input_does_not_touch_the_workers_pipe():
    """On Windows, a thread that is blocked on standard input also stops NumPy from loading."""
    with Remote(partial, eval) as remote:
        remote.submit("__import__('os').read(0, 1), __import__('numpy').ones(2).sum()", {})
        assert remote.result() == (b"", 2)


@pytest.mark.parametrize("number", [errno.EPIPE, errno.EINVAL])
def test_a_call_to_a_dead_worker_says_that_it_died(number):
    """Windows gives EINVAL for a closed pipe."""
    with Remote(partial, os._exit) as remote:
        remote.submit(3)
        for _ in range(2):
            with pytest.raises(WorkerDied, match="status 3"):
                remote.result()
            remote.submit(3)
        with suppress(OSError):
            remote._calls.close()
        failing = Mock(side_effect=OSError(number, os.strerror(number)))
        remote._calls = Mock(write=failing, close=failing)
        remote.submit(3)
    assert failing.call_count == 2


def test_ctrl_c_stops_a_wait_for_workers_even_if_it_wakes_no_thread():
    """`interrupt_main` only sets a flag, as Ctrl-C does on Windows. The jobs would take a day."""
    threading.Timer(0.5, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        list(run_jobs(partial, (time.sleep,), [86_400] * 2, workers=2))
