"""Starting Ray on this machine: on loopback only, contacting nobody, and leaving nothing behind."""

import os
import subprocess
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import ray

_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_MARK = "PONG_MCTS_RAY"

# Ray's agents outlive a killed driver by a minute. When its stdin closes, this ends the processes
# that inherited this cluster's mark.
_REAPER = """
import contextlib, psutil, sys
sys.stdin.read()
for process in psutil.process_iter():
    with contextlib.suppress(psutil.Error):
        if process.environ().get(sys.argv[1]) == sys.argv[2]:
            process.kill()
"""


@contextmanager
def local_ray(cpus: int, **options: Any) -> Iterator[None]:
    """`options` are those of `ray.init`."""
    mark = uuid.uuid4().hex
    reaper = [sys.executable, "-P", "-c", _REAPER, _MARK, mark]
    with subprocess.Popen(reaper, stdin=subprocess.PIPE, start_new_session=True):
        try:
            # Even without the dashboard and usage statistics, Ray's API server asks the clouds'
            # metadata addresses where it runs. No setting stops that, and nothing here needs it.
            # Ray's process titles would overwrite the mark, but for SPT_NOENV.
            with (
                patch.dict(os.environ, _QUIET | {_MARK: mark, "SPT_NOENV": "1"}),
                patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
                patch("ray._private.node.Node.start_api_server"),
            ):
                ray.init("local", num_cpus=cpus, num_gpus=0, include_dashboard=False, **options)
            yield
        finally:
            ray.shutdown()
