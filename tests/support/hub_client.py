"""A process in which the real Hub clients talk to the stand-in.

They read their endpoint when they are imported, so they cannot run in the tests' own process.
Starting one takes seconds, so a test module shares it.
"""

import os
import tempfile
from contextlib import chdir
from unittest.mock import patch

import pytest
from hub import WRITE_TOKEN, Hub

from pong_mcts.runtime.processes import Remote


class Client:
    def __init__(self, hub, remote):
        self.hub, self._remote = hub, remote

    def __call__(self, code, *, token=WRITE_TOKEN, use_xet=True, cache=None, **variables):
        """Run `code`, and return its variable `result` or raise its error.

        It starts in an empty folder and, unless `cache` is given, with nothing downloaded.
        """
        self._remote.submit(code, token, use_xet, cache, variables)
        return self._remote.result()


def _runner(home):
    import datasets
    import huggingface_hub
    from huggingface_hub import constants

    import pong_mcts

    datasets.config.USE_PARQUET_EXPORT = False  # It would ask the real Hub's dataset viewer.
    patch("huggingface_hub.utils._http.time.sleep").start()  # Retry without waiting.

    def run(code, token, use_xet, cache, variables):
        folder = tempfile.mkdtemp(dir=home)
        os.environ["HF_TOKEN"] = token
        constants.HF_HUB_DISABLE_XET, constants.HF_HUB_CACHE = not use_xet, str(cache or folder)
        huggingface_hub.HfFileSystem.clear_instance_cache()
        variables |= {"pong_mcts": pong_mcts, "datasets": datasets}
        with chdir(folder):
            exec(code, variables)
        return variables.get("result")

    return run


@pytest.fixture(scope="module", name="_shared_client")
def shared_client(tmp_path_factory):
    home = tmp_path_factory.mktemp("hub")
    with Hub() as hub:
        with patch.dict(os.environ, hub.environment(home)):
            remote = Remote(_runner, home)
        with remote:
            yield Client(hub, remote)
        hub.shutdown()


@pytest.fixture(name="client")
def fresh_client(_shared_client):
    _shared_client.hub.reset()
    return _shared_client
