"""Starting Ray on this machine: on loopback only, contacting nobody, and leaving nothing behind."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import psutil
import ray

_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}

# Ray's agents outlive a killed driver by a minute. This ends them when its stdin closes.
_REAPER = """
import contextlib, psutil, sys
processes = []
for pid in sys.argv[1:]:
    with contextlib.suppress(psutil.Error):
        processes.append(psutil.Process(int(pid)))
sys.stdin.read()
for process in processes:
    with contextlib.suppress(psutil.Error):
        process.kill()
"""


@contextmanager
def local_ray(cpus: int, **options: Any) -> Iterator[None]:
    """`options` are those of `ray.init`."""
    older = psutil.Process().children()
    # Even without the dashboard and usage statistics, Ray's API server asks the clouds' metadata
    # addresses where it runs. No setting stops that, and nothing here needs the server.
    with (
        patch.dict(os.environ, _QUIET),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        patch("ray._private.node.Node.start_api_server"),
    ):
        ray.init("local", num_cpus=cpus, num_gpus=0, include_dashboard=False, **options)
    raylets = [p for p in psutil.Process().children() if p not in older and p.name() == "raylet"]
    agents = [str(agent.pid) for raylet in raylets for agent in raylet.children()]
    reaper = [sys.executable, "-P", "-c", _REAPER, *agents]
    with subprocess.Popen(reaper, stdin=subprocess.PIPE, start_new_session=True):
        try:
            yield
        finally:
            ray.shutdown()
