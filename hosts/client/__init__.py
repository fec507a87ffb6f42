"""A served harness, reached with handles of the same shape as the local ones."""

from ..wire import BodyTooLarge, Forbidden, TooManyWatchers, Unauthorized
from .actors import RemoteActor
from .client import Client
from .connection import ServerUnreachable
from .conversation import RemoteConversation
from .handles import RemoteSubmission, RemoteTask
from .on_call import RemoteSchedule

__all__ = [
    "BodyTooLarge",
    "Client",
    "Forbidden",
    "RemoteActor",
    "RemoteConversation",
    "RemoteSchedule",
    "RemoteSubmission",
    "RemoteTask",
    "ServerUnreachable",
    "TooManyWatchers",
    "Unauthorized",
]
