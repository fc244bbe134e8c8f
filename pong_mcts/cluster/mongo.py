"""A connection to one MongoDB database, for code that is not asynchronous.

Its URL may hold a password, so only `name` is ever shown or stored.
"""

import asyncio
import re
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

from pong_mcts.errors import ClusterError, UsageError, needs_extra, summary

with needs_extra("mongodb", "The record queue"):
    from pymongo import AsyncMongoClient
    from pymongo.errors import PyMongoError
    from pymongo.uri_parser import parse_uri

Value = TypeVar("Value")

DEFAULT_DATABASE = "pong_mcts"
# The URL's own options come first.
_DEFAULTS: dict[str, Any] = {"journal": True, "serverSelectionTimeoutMS": 15_000}
_URL = re.compile(r"(mongodb(?:\+srv)?://)(?:[^@/?]*@)?([^@/?]+)(?:/[^@?]*)?(?:\?[^@]*)?")


class Database:
    """
    Attributes:
        name: The URL without its user, password and options.
        handle: PyMongo's asynchronous database, for coroutines that are given to `run`.
    """

    def __init__(self, url: str) -> None:
        where, self._client, database = _open(url)
        self.name, self.handle = f"{where}/{database}", self._client[database]
        # A thread of its own, because the caller's may have a running loop, as a notebook's does.
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def run(self, work: Coroutine[Any, Any, Value]) -> Value:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        except PyMongoError as error:
            reason = summary(error).partition(" (configured timeouts")[0]
            raise ClusterError(
                f"MongoDB at {self.name} cannot be used ({reason}). "
                "Check that it runs, and the URL's user and password."
            ) from None
        finally:
            future.cancel()

    def close(self) -> None:
        if not self._loop.is_closed():
            self.run(self._client.close())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()


def _open(url: str) -> tuple[str, AsyncMongoClient[Any], str]:
    """The scheme with the hosts, a client, and the database. PyMongo's errors may quote secrets."""
    try:
        if found := _URL.fullmatch(url):
            parsed = parse_uri(url)
            given = {name.lower() for name in parsed["options"]}
            options = {k: value for k, value in _DEFAULTS.items() if k.lower() not in given}
            client: AsyncMongoClient[Any] = AsyncMongoClient(url, **options)
            return found[1] + found[2], client, parsed["database"] or DEFAULT_DATABASE
    except (OSError, PyMongoError, TypeError, ValueError):
        pass
    raise UsageError(
        "The store's URL is not valid: its form, an option or a host is wrong. It must look like "
        "mongodb://HOST:PORT/DATABASE, with USER:PASSWORD@ before the host if that is needed. "
        "Percent-encode any : / ? @ % in the password."
    )
