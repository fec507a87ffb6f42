"""A model server on loopback that speaks all three protocols and refuses what real servers refuse."""

from .asking import HELLO, after, ask, parsed_calls
from .server import PROTOCOLS, FakeModels, Raw, error
from .streams import Reply, anthropic_blocks, sse

__all__ = [
    "HELLO",
    "PROTOCOLS",
    "FakeModels",
    "Raw",
    "Reply",
    "after",
    "anthropic_blocks",
    "ask",
    "error",
    "parsed_calls",
    "sse",
]
