"""`DBRecordData`, and a durable queue of them in MongoDB.

A claim is a lease. A record leaves the queue only when its holder acknowledges it, so one whose
consumer dies is claimed again. Leases run on the server's clock.
"""

import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from datetime import datetime
from typing import Any, ClassVar, Self

from pong_mcts.errors import (
    ClusterError,
    DataError,
    UsageError,
    check_format_version,
    needs_extra,
    summary,
)
from pong_mcts.records import RecordData
from pong_mcts.spec import FORMAT_VERSIONS

with needs_extra("mongodb", "The record queue"):
    import bson
    from beanie import Document, PydanticObjectId
    from beanie.odm.utils.encoder import Encoder
    from pydantic import BaseModel, Field
    from pymongo import IndexModel, MongoClient
    from pymongo.collection import Collection
    from pymongo.errors import PyMongoError
    from pymongo.uri_parser import parse_uri

LEASE = 60.0
MAX_LEASE = 7 * 24 * 3600
MAX_BYTES = 16 * 2**20 - 1024  # MongoDB's limit, less room for the id and the lease.
_COLLECTION, _INDEX = "records", IndexModel([("split", 1), ("_id", 1)])
_FIELDS = [field.name for field in fields(RecordData)]
DEFAULT_DATABASE = "pong_mcts"
# The URL's own options come first.
_OPTIONS: dict[str, Any] = {"journal": True, "serverSelectionTimeoutMS": 15_000}
_URL = re.compile(r"(mongodb(?:\+srv)?://)(?:[^@/?]*@)?([^@/?]+)(?:/[^@?]*)?(?:\?[^@]*)?")


class _Queued(BaseModel):
    """A record as MongoDB holds it, and the queries that both kinds of client make."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None
    scores: dict[int, float]
    advantages: dict[int, float]
    created_at_step: dict[int, int]
    reward: float | None
    step: int | None
    logprobs: dict[int, float | list[float]]
    record_id: str | None = None
    split: str = "train"
    fetched: bool = False
    lease_id: str | None = None
    leased_until: datetime | None = None
    format_version: int = FORMAT_VERSIONS["record"]

    @classmethod
    def from_record_data(cls, record: RecordData, split: str = "train") -> Self:
        if not isinstance(record, RecordData):
            raise UsageError(f"The queue holds `RecordData`, got {type(record).__name__}.")
        record.check_values()
        try:
            document = cls(**{name: getattr(record, name) for name in _FIELDS}, split=split)
            size = len(bson.encode(document._stored()))
        except (bson.errors.BSONError, OverflowError, ValueError) as error:
            raise DataError(f"This record cannot be stored ({summary(error)}).") from None
        if size > MAX_BYTES:
            raise DataError(
                f"A record of {size / 2**20:.1f} MiB is past MongoDB's limit of 16 MiB for a "
                "document. Cut it into shorter windows."
            )
        return document

    def to_record_data(self) -> RecordData:
        return RecordData(**{name: getattr(self, name) for name in _FIELDS})

    def _stored(self) -> dict[str, Any]:
        return Encoder(to_db=True).encode(
            {name: getattr(self, name) for name in _Queued.model_fields}
        )

    @classmethod
    def _from_stored(cls, found: dict[str, Any] | None) -> Self | None:
        if found is None:
            return None
        name = f"The record {found['_id']}"
        check_format_version("record", found.get("format_version", 1), name)
        try:
            return cls.model_validate(found)
        except ValueError as error:
            raise DataError(f"{name} is malformed ({summary(error)}). Delete it.") from None


class Claim(_Queued):
    """A record that `RecordQueue.claim` has leased. `to_record_data()` gives the record itself."""

    id: PydanticObjectId = Field(alias="_id")


class DBRecordData(_Queued, Document):
    """A `RecordData` as a Beanie document. Pass it to `init_beanie` before use.

    Attributes:
        fetched: Whether it has been claimed.
        lease_id, leased_until: The last claim, and when it runs out.
    """

    class Settings:
        name = _COLLECTION
        indexes: ClassVar = [_INDEX]

    @classmethod
    async def claim(cls, split: str = "train", lease: float = LEASE) -> Self | None:
        """Reserve the split's oldest free record for `lease` seconds. `None` if none is free."""
        query = _claiming(split, lease)
        return cls._from_stored(await cls.get_pymongo_collection().find_one_and_update(**query))

    async def acknowledge(self) -> bool:
        """Delete this claimed record. False if it is gone, or another consumer now holds it."""
        return (await self.get_pymongo_collection().delete_one(_held(self))).deleted_count == 1


def _claiming(split: str, lease: float) -> dict[str, Any]:
    if not (isinstance(lease, int | float) and 0 < lease <= MAX_LEASE):
        raise UsageError(f"lease must be above 0 and at most {MAX_LEASE} s, got {lease!r}.")
    expired = {"leased_until": {"$ne": None}, "$expr": {"$lte": ["$leased_until", "$$NOW"]}}
    held = {
        "fetched": True,
        "lease_id": uuid.uuid4().hex,
        "leased_until": {"$add": ["$$NOW", round(lease * 1000)]},
    }
    return {
        "filter": {"split": {"$eq": split}, "$or": [{"fetched": False}, expired]},
        "update": [{"$set": held}],
        "sort": [("_id", 1)],
        "return_document": True,
    }


def _held(claim: Claim | DBRecordData) -> dict[str, Any]:
    return {"_id": claim.id, "fetched": True, "lease_id": claim.lease_id}


class RecordQueue:
    """A synchronous queue of records in the MongoDB at `url`. It needs no `init_beanie`.

    Attributes:
        name: The URL without its user, password and options. Only this is ever shown or stored.
    """

    def __init__(self, url: str) -> None:
        hosts, self._client, database = _connect(url)
        self.name, self._database = f"{hosts}/{database}", self._client[database]
        try:
            with self.collection() as records:
                records.create_indexes([_INDEX])
        except BaseException:
            self.close()
            raise

    @contextmanager
    def collection(self, name: str = _COLLECTION) -> Iterator[Collection[Any]]:
        """A collection of the queue's database. A failure in the block is a `ClusterError`."""
        try:
            yield self._database[name]
        except PyMongoError as error:
            reason = summary(error).partition(" (configured timeouts")[0]
            raise ClusterError(
                f"MongoDB at {self.name} cannot be used ({reason}). "
                "Check that it runs, and the URL's user and password."
            ) from None

    def put(self, records: Iterable[RecordData], split: str = "train") -> None:
        """Add `records`. If one of them is refused, none is added."""
        if documents := [_Queued.from_record_data(record, split)._stored() for record in records]:
            with self.collection() as stored:
                stored.insert_many(documents)

    def claim(self, split: str = "train", lease: float = LEASE) -> Claim | None:
        """As `DBRecordData.claim`."""
        with self.collection() as records:
            return Claim._from_stored(records.find_one_and_update(**_claiming(split, lease)))

    def acknowledge(self, claim: Claim) -> bool:
        with self.collection() as records:
            return records.delete_one(_held(claim)).deleted_count == 1

    def count(self, split: str = "train", *, fetched: bool | None = None) -> int:
        """Count the unacknowledged records. `fetched` selects the claimed or unclaimed ones."""
        wanted = {"split": {"$eq": split}} | ({} if fetched is None else {"fetched": fetched})
        with self.collection() as records:
            return records.count_documents(wanted)

    def close(self) -> None:
        self._client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _connect(url: str) -> tuple[str, MongoClient[Any], str]:
    """The scheme with the hosts, a client, and the database. PyMongo's errors may quote secrets."""
    try:
        if found := _URL.fullmatch(url):
            parsed = parse_uri(url)
            given = {name.lower() for name in parsed["options"]}
            options = {k: value for k, value in _OPTIONS.items() if k.lower() not in given}
            client: MongoClient[Any] = MongoClient(url, **options)
            return found[1] + found[2], client, parsed["database"] or DEFAULT_DATABASE
    except (OSError, PyMongoError, TypeError, ValueError):
        pass
    raise UsageError(
        "The store's URL is not valid: its form, an option or a host is wrong. It must look like "
        "mongodb://HOST:PORT/DATABASE, with USER:PASSWORD@ before the host if that is needed. "
        "Percent-encode any : / ? @ % in the password."
    )
