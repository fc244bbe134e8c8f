"""A connection to one MongoDB database.

Its URL may hold a password, so only `name` is ever shown or stored.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pong_mcts.errors import ClusterError, UsageError, needs_extra, summary

with needs_extra("mongodb", "The record queue"):
    from pymongo import MongoClient
    from pymongo.collection import Collection
    from pymongo.errors import PyMongoError
    from pymongo.uri_parser import parse_uri


DEFAULT_DATABASE = "pong_mcts"
# The URL's own options come first.
_DEFAULTS: dict[str, Any] = {"journal": True, "serverSelectionTimeoutMS": 15_000}
_URL = re.compile(r"(mongodb(?:\+srv)?://)(?:[^@/?]*@)?([^@/?]+)(?:/[^@?]*)?(?:\?[^@]*)?")


class Database:
    """A MongoDB database whose failures are a `ClusterError`.

    Attributes:
        name: The URL without its user, password and options.
    """

    def __init__(self, url: str) -> None:
        where, self._client, database = _open(url)
        self.name, self._database = f"{where}/{database}", self._client[database]

    @contextmanager
    def collection(self, name: str) -> Iterator[Collection[Any]]:
        try:
            yield self._database[name]
        except PyMongoError as error:
            reason = summary(error).partition(" (configured timeouts")[0]
            raise ClusterError(
                f"MongoDB at {self.name} cannot be used ({reason}). "
                "Check that it runs, and the URL's user and password."
            ) from None

    def close(self) -> None:
        self._client.close()


def _open(url: str) -> tuple[str, MongoClient[Any], str]:
    """The scheme with the hosts, a client, and the database. PyMongo's errors may quote secrets."""
    try:
        if found := _URL.fullmatch(url):
            parsed = parse_uri(url)
            given = {name.lower() for name in parsed["options"]}
            options = {k: value for k, value in _DEFAULTS.items() if k.lower() not in given}
            client: MongoClient[Any] = MongoClient(url, **options)
            return found[1] + found[2], client, parsed["database"] or DEFAULT_DATABASE
    except (OSError, PyMongoError, TypeError, ValueError):
        pass
    raise UsageError(
        "The store's URL is not valid: its form, an option or a host is wrong. It must look like "
        "mongodb://HOST:PORT/DATABASE, with USER:PASSWORD@ before the host if that is needed. "
        "Percent-encode any : / ? @ % in the password."
    )
