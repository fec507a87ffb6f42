"""What a partition knows of the cluster around it."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from ...storage import Json, keys


@dataclass(frozen=True, slots=True)
class Placement:
    """Where actors live. It is fixed when the cluster forms."""

    partitions: int
    pinned: Mapping[str, int]
    """The partition of each class that had actors before then, by its name as a part of a key."""

    def partition_of(self, actor: str, key: str) -> int:
        hashed = hashlib.blake2b(keys.actor_id(actor, key).encode(), digest_size=8).digest()
        return self.pinned.get(keys.segment(actor), int.from_bytes(hashed) % self.partitions)


class Partitions(Protocol):
    """The way to the other partitions, which a cluster's member provides."""

    @property
    def placement(self) -> Placement: ...

    async def call(self, partition: int, request: Json) -> Json:
        """Has its owner answer the request. After `HarnessClosed`, the request may or may not have taken effect."""
