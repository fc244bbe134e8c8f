"""`DBRecordData`, and a durable queue of them in MongoDB.

A claim is a lease. A record leaves the queue only when its holder acknowledges it, so one whose
consumer dies is claimed again. Leases run on the server's clock.
"""

import uuid
from collections.abc import Iterable
from dataclasses import fields
from datetime import datetime
from typing import Any, ClassVar, Self

from pong_mcts.batching.records import RecordData
from pong_mcts.errors import DataError, UsageError, check_format_version, needs_extra, summary
from pong_mcts.spec import FORMAT_VERSIONS

with needs_extra("mongodb", "The record queue"):
    import bson
    from beanie import Document, init_beanie
    from beanie.odm.utils.dump import get_dict
    from pydantic import BaseModel, ValidationError
    from pymongo import IndexModel

    from pong_mcts.cluster.mongo import Database

LEASE = 60.0
MAX_LEASE = 7 * 24 * 3600
MAX_BYTES = 16 * 2**20 - 1024  # MongoDB's limit, less room for the id and the lease.
_FIELDS = [field.name for field in fields(RecordData)]


class _Queued(BaseModel):
    """All of `DBRecordData` but its binding: Beanie ties a document class to one database."""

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

    class Settings:
        name = "records"
        indexes: ClassVar = [IndexModel([("split", 1), ("_id", 1)])]

    @classmethod
    def from_record_data(cls, record: RecordData, split: str = "train") -> Self:
        if not isinstance(record, RecordData):
            raise UsageError(f"The queue holds `RecordData`, got {type(record).__name__}.")
        try:
            document: Any = cls(**{name: getattr(record, name) for name in _FIELDS}, split=split)
            size = len(bson.encode(get_dict(document, to_db=True)))
        except (bson.errors.BSONError, OverflowError, ValueError) as error:
            raise DataError(f"This record cannot be stored ({_reason(error)}).") from None
        if size > MAX_BYTES:
            raise DataError(
                f"A record of {size / 2**20:.1f} MiB is past MongoDB's limit of 16 MiB for a "
                "document. Cut it into shorter windows."
            )
        return document

    def to_record_data(self) -> RecordData:
        return RecordData(**{name: getattr(self, name) for name in _FIELDS})

    @classmethod
    async def claim(cls: Any, split: str = "train", lease: float = LEASE) -> Any:
        """The split's oldest record that nobody holds, for `lease` seconds; or else `None`."""
        if not (isinstance(lease, int | float) and 0 < lease <= MAX_LEASE):
            raise UsageError(f"lease must be above 0 and at most {MAX_LEASE} s, got {lease!r}.")
        expired = {"leased_until": {"$ne": None}, "$expr": {"$lte": ["$leased_until", "$$NOW"]}}
        held = {
            "fetched": True,
            "lease_id": uuid.uuid4().hex,
            "leased_until": {"$add": ["$$NOW", round(lease * 1000)]},
        }
        found = await cls.get_pymongo_collection().find_one_and_update(
            {"split": {"$eq": split}, "$or": [{"fetched": False}, expired]},
            [{"$set": held}],
            sort=[("_id", 1)],
            return_document=True,
        )
        if found is None:
            return None
        name = f"The record {found['_id']}"
        check_format_version("record", found.get("format_version", 1), name)
        try:
            return cls.model_validate(found)
        except ValidationError as error:
            raise DataError(f"{name} is malformed ({_reason(error)}). Delete it.") from None

    async def acknowledge(self: Any) -> bool:
        """Delete this claimed record. False if it is gone, or another consumer now holds it."""
        mine = {"_id": self.id, "fetched": True, "lease_id": self.lease_id}
        return (await self.get_pymongo_collection().delete_one(mine)).deleted_count == 1


class DBRecordData(_Queued, Document):
    """A `RecordData` as a Beanie document. Pass it to `init_beanie` before use.

    Attributes:
        fetched: Whether it has been claimed.
        lease_id, leased_until: The last claim, and when it runs out.
    """


def _reason(error: Exception) -> str:
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        return f"{first['loc'][0]}: {first['msg']}"
    return summary(error)


class RecordQueue:
    """The records in the database at `url`, without `async`. It needs no `init_beanie`."""

    def __init__(self, url: str) -> None:
        class Stored(_Queued, Document):
            pass

        self._kind, self.database = Stored, Database(url)
        try:
            self.database.run(init_beanie(self.database.handle, document_models=[Stored]))
        except BaseException:
            self.close()
            raise

    def put(self, records: Iterable[RecordData], split: str = "train") -> None:
        """Add `records`. If one of them is refused, none is added."""
        if documents := [self._kind.from_record_data(record, split) for record in records]:
            self.database.run(self._kind.insert_many(documents))

    def claim(self, split: str = "train", lease: float = LEASE) -> Any:
        """As `DBRecordData.claim`. The record is the claim's `to_record_data()`."""
        return self.database.run(self._kind.claim(split, lease))

    def acknowledge(self, claim: Any) -> bool:
        return self.database.run(claim.acknowledge())

    def count(self, split: str = "train", *, fetched: bool | None = None) -> int:
        """The records that are not acknowledged; or only those that were, or were not, claimed."""
        wanted = {"split": {"$eq": split}} | ({} if fetched is None else {"fetched": fetched})
        return self.database.run(self._kind.get_pymongo_collection().count_documents(wanted))

    def close(self) -> None:
        self.database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
