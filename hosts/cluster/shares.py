"""Which member should have how many partitions. Each works it out alone, and the locks settle any disagreement."""

from collections import Counter

from ...storage.postgres.roster import Survey


def shares(survey: Survey, partitions: int) -> dict[str, int]:
    """The oldest members keep the remainder, so that a newcomer takes no more than it must."""
    staying = [peer.name for peer in survey.members.values() if not peer.draining]
    return {name: len(range(rank, partitions, len(staying))) for rank, name in enumerate(staying)}


def to_take(survey: Survey, partitions: int, member: str) -> list[int]:
    """The free partitions are dealt out to those below their share."""
    held = Counter(survey.holders.values())
    seats = [name for name, share in shares(survey, partitions).items() for _ in range(share - held[name])]
    free = [partition for partition in range(partitions) if partition not in survey.holders]
    return [partition for partition, name in zip(free, seats, strict=False) if name == member]
