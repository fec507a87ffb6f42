"""Every patch of Thespian. The helper process applies them, and its forks inherit them. The host stays unpatched."""

import contextlib
import hmac
import os
import pickle
import re
import secrets
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from importlib.metadata import version
from itertools import count
from typing import Any, Final

from thespian.system.transport import ReceiveEnvelope, streamBuffer
from thespian.system.utilis import thesplog_control

from ...storage import RepertoryError

PATCHED_VERSION: Final = "4.0.1"
MISSED_CHECK_INS: Final = 6
"""A remote machine checks in every second, and is lost when it has missed these."""

_LENGTH: Final = re.compile(rb"\d{1,6}>|\d{0,6}\Z")
"""How a frame begins, or has begun so far. Thespian's messages are far below the megabyte that this allows."""

_OVERTAKEN_BY: Final = 4096
"""How many later frames may arrive before one that is being sent again."""


@dataclass(frozen=True, slots=True)
class Numbered:
    """A message as it is signed: for one receiver, with its place among those that one sender has sent there."""

    target: object
    stream: bytes
    number: int
    message: object


class Streams:
    """What one transport has sent and received. It takes no message twice, and none that was meant for another."""

    def __init__(self) -> None:
        self._sent = defaultdict[object, tuple[bytes, Iterator[int]]](lambda: (secrets.token_bytes(16), count()))
        self._received = defaultdict[bytes, tuple[int, int]](lambda: (0, 0))
        """The highest number of each stream, and a bit for that and each one below it that has come."""

    def numbered(self, message: object, target: Any) -> Numbered:
        stream, numbers = self._sent[target.addressDetails.sockname]
        return Numbered(target, stream, next(numbers), message)

    def is_new(self, arrived: Numbered, own_address: object) -> bool:
        if arrived.target != own_address:
            return False
        before, seen = self._received[arrived.stream]
        highest = max(before, arrived.number)
        seen, age = seen << min(highest - before, _OVERTAKEN_BY), highest - arrived.number
        if age >= _OVERTAKEN_BY or seen >> age & 1:
            return False
        self._received[arrived.stream] = highest, (seen | 1 << age) % (1 << _OVERTAKEN_BY)
        return True


class Signed:
    """Stands in for the transport's `pickle`."""

    def __init__(self, key: bytes, rejected: object) -> None:
        self._key, self._rejected = key, rejected

    def dumps(self, message: object) -> bytes:
        body = pickle.dumps(message)
        return hmac.digest(self._key, body, "sha256") + body

    def loads(self, frame: bytes) -> Any:
        # An exception would end the process if it were waiting for an acknowledgement.
        signature, body = frame[:32], frame[32:]
        signed = hmac.compare_digest(signature, hmac.digest(self._key, body, "sha256"))
        return pickle.loads(body) if signed else self._rejected


class BoundedBuffer(streamBuffer.ReceiveBuffer):  # type: ignore[misc]
    """A frame is held whole before its signature is checked, so its length cannot be left to the sender."""

    _buf: bytes

    def addMore(self, received: bytes) -> None:
        if self._size is None and not _LENGTH.match(self._buf + received):
            self._buf, received = b"", b"0>"  # An empty frame, which is rejected as any unsigned one is.
        super().addMore(received)


def require_patched_version() -> None:
    if (found := version("thespian")) != PATCHED_VERSION:
        raise RepertoryError(
            f"Workers on other machines need Thespian {PATCHED_VERSION}, whose frames Repertory can authenticate, and "
            f"{found} is installed. Run: pip install thespian=={PATCHED_VERSION}"
        )


def disable_log_file() -> None:
    thesplog_control(useLogging=False, tmpFileMaxSize=0)  # It would keep a log of its own in /tmp.


@contextlib.contextmanager
def admin_in_our_process_group() -> Iterator[None]:
    """Thespian's admin would start a session of its own, and so outlive the host. It skips that if `os` lacks it."""
    setsid, helper = os.setsid, os.getpid()

    def restore() -> None:
        os.setsid = setsid

    # The admin forks once more after that call.
    os.register_at_fork(before=lambda: None if os.getpid() == helper else restore())
    del os.setsid
    try:
        yield
    finally:
        restore()


def patch_queue_base() -> None:
    """Unpatched, it loses track of children that are killed."""
    from thespian.system import multiprocCommon
    from thespian.system.transport import MultiprocessQueueTransport

    # A parent posts each child's death to its own queue, and would wait on itself at the eleventh.
    MultiprocessQueueTransport.MAX_ACTOR_QUEUESIZE = 0
    # While it handles one death, it would forget the other dead children and keep their queues open.
    multiprocCommon.MultiProcReplicator._childExited = lambda parent, address: parent.childDied()


def patch_tcp_base(address: str, key: bytes) -> None:
    """Unpatched, it listens on every interface and unpickles whatever it gets. Call this before it is imported."""
    os.environ["THESPIAN_BASE_IPADDR"] = address  # Otherwise it finds that by pointing a socket at a public host.
    from thespian.system.admin import convention
    from thespian.system.transport import IPBase, TCPTransport

    convention.CONVENTION_REREGISTRATION_PERIOD = convention.CONVENTION_RESTART_PERIOD = timedelta(seconds=1)
    convention.CONVENTION_REGISTRATION_MISS_MAX = MISSED_CHECK_INS
    TCPTransport.ReceiveBuffer = BoundedBuffer
    signed = TCPTransport.serializer = Signed(key, streamBuffer.ackDataErrPacket)
    TCPTransport.ackMsg = streamBuffer.toSendBuffer(streamBuffer.ackPacket, signed.dumps)
    TCPTransport.ackDataErrMsg = streamBuffer.toSendBuffer(streamBuffer.ackDataErrPacket, signed.dumps)
    IPBase.TCPv4ActorAddress.bindArgs = property(lambda self: ((address, self.bindname[1]),))
    _refuse_replays(TCPTransport.TCPTransport, signed)


def _refuse_replays(transport: Any, signed: Signed) -> None:
    """A signature alone would hold for a recording too, which could make a machine seem to join or leave."""
    set_up, deliver = transport.__init__, transport._processReceivedEnvelope

    def with_streams(self: Any, *arguments: object) -> None:
        self.streams = Streams()
        set_up(self, *arguments)

    def serialize(self: Any, intent: Any) -> Any:
        message = self.streams.numbered(intent.message, intent.targetAddr)
        return streamBuffer.toSendBuffer((self.myAddress, message), signed.dumps)

    def deliver_if_new(self: Any, envelope: Any, **options: object) -> None:
        if not isinstance(arrived := envelope.message, Numbered):  # From the transport to itself.
            deliver(self, envelope, **options)
        elif self.streams.is_new(arrived, self.myAddress):
            deliver(self, ReceiveEnvelope(envelope.sender, arrived.message), **options)

    transport.__init__, transport.serializer = with_streams, serialize
    transport._processReceivedEnvelope = deliver_if_new
