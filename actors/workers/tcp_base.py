"""Changes to Thespian's TCP base, which as it comes listens on every interface and unpickles whatever it receives."""

import hmac
import os
import pickle
from importlib.metadata import version
from typing import Any, Final

from ...storage import RepertoryError

PATCHED_VERSION: Final = "4.0.1"
MISSED_CHECK_INS: Final = 6
"""A member checks in every second, and is lost when it has missed these."""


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


def require_patched_version() -> None:
    if (found := version("thespian")) != PATCHED_VERSION:
        raise RepertoryError(
            f"Workers on other machines need Thespian {PATCHED_VERSION}, whose frames Repertory can authenticate, and "
            f"{found} is installed. Run: pip install thespian=={PATCHED_VERSION}"
        )


def prepare_tcp_base(address: str, key: bytes) -> None:
    """Call it before anything imports the base. The system's processes are forks, and inherit all of it."""
    os.environ |= {
        "THESPIAN_BASE_IPADDR": address,  # Otherwise it finds its address by pointing a socket at a public host.
        "CONVENTION_REREGISTRATION_PERIOD": "0:1",
        "CONVENTION_RESTART_PERIOD": "0:1",
        "CONVENTION_REGISTRATION_MISS_MAX": str(MISSED_CHECK_INS),
    }
    from thespian.system.transport import IPBase, TCPTransport, streamBuffer

    signed = TCPTransport.serializer = Signed(key, streamBuffer.ackDataErrPacket)
    TCPTransport.ackMsg = streamBuffer.toSendBuffer(streamBuffer.ackPacket, signed.dumps)
    TCPTransport.ackDataErrMsg = streamBuffer.toSendBuffer(streamBuffer.ackDataErrPacket, signed.dumps)
    IPBase.TCPv4ActorAddress.bindArgs = property(lambda self: ((address, self.bindname[1]),))
