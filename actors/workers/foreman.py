"""The program of a nursery, and its Thespian actors. They are forks of it, and so know its plan."""

import asyncio
import contextlib
import json
import os
import select
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Final

from thespian.actors import Actor, ActorAddress, ActorExitRequest, ActorSystem, ActorSystemConventionUpdate
from thespian.system.utilis import thesplog_control

from .keeper import keep
from .lifeline import tie
from .link import Refused, derive
from .nursery import Plan
from .queue_base import prepare_queue_base
from .tcp_base import prepare_tcp_base

_NO_LOG: Final = {"version": 1, "handlers": {"none": {"class": "logging.NullHandler"}}, "root": {"handlers": ["none"]}}
_ANNOUNCEMENT: Final = "Repertory"

_plan: Plan
_control: socket.socket


@dataclass(frozen=True, slots=True)
class Hire:
    ticket: str
    member: str | None


class Begin:
    pass


class Foreman(Actor):  # type: ignore[misc]
    """Creates keepers where the host wants them, and tells the host which machines come and go."""

    def receiveMessage(self, message: object, sender: ActorAddress) -> None:
        match message:
            case Begin():
                self.notifyOnSystemRegistrationChanges(True)
                self.send(sender, (os.getpid(), os.getppid()))
            case Hire():
                self.send(self.createActor(Keeper, {"member": message.member}), message)
            case ActorSystemConventionUpdate():
                _report({**message.remoteCapabilities[_ANNOUNCEMENT], "present": message.remoteAdded})


class Keeper(Actor):  # type: ignore[misc]
    """A worker. It has its process to itself, and serves the host until their link ends."""

    @staticmethod
    def actorSystemCapabilityCheck(capabilities: Mapping[str, Any], requirements: Mapping[str, Any]) -> bool:
        return bool(capabilities[_ANNOUNCEMENT].get("member") == requirements["member"])

    def receiveMessage(self, message: object, sender: ActorAddress) -> None:
        if not isinstance(message, Hire):
            return
        # Thespian catches every signal, and would spin on a segfault.
        for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGPIPE}:
            signal.signal(number, signal.SIG_DFL)
        try:
            asyncio.run(
                keep(_plan.gate if isinstance(_plan.gate, str) else _pair(_plan.gate), _plan.secret, message.ticket)
            )
        except (OSError, Refused):
            pass
        except Exception:  # Thespian would deliver the message again.
            traceback.print_exc()
        self.send(self.myAddress, ActorExitRequest())


def main() -> None:
    global _plan, _control
    tie(int(sys.argv[1]))
    _control = socket.socket(fileno=int(sys.argv[2]))
    orders = map(json.loads, _control.makefile())
    _plan = Plan(**next(orders))
    thesplog_control(useLogging=False, tmpFileMaxSize=0)  # It would keep a log of its own in /tmp.
    base, capabilities = "multiprocQueueBase", dict[str, Any]({_ANNOUNCEMENT: _plan.announces})
    if _plan.address is not None and _plan.leader is not None:
        prepare_tcp_base(_plan.address[0], derive(_plan.secret, f"convention {_plan.epoch}".encode()))
        base = "multiprocTCPBase"
        capabilities |= {"Admin Port": _plan.address[1], "Convention Address.IPv4": _pair(_plan.leader)}
    else:
        prepare_queue_base()
    with _staying_in_group():
        system = ActorSystem(base, capabilities, _NO_LOG)
    if _plan.announces:  # A member's keepers are hired by the leader's foreman.
        _report({})
        _control.recv(1)
        return
    foreman = system.createActor(Foreman)
    _end_with_any(system.ask(foreman, Begin()))
    _report({})
    for order in orders:
        system.tell(foreman, Hire(**order))


def _end_with_any(pids: Iterable[int]) -> None:
    """Without its foreman or its admin the system is of no use. The host starts another when this process has ended."""

    def watch(handles: list[int]) -> None:
        select.select(handles, [], [])
        os._exit(1)

    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # Where there are no such handles, the next hire times out instead.
            threading.Thread(target=watch, args=([os.pidfd_open(pid) for pid in pids],), daemon=True).start()


@contextlib.contextmanager
def _staying_in_group() -> Iterator[None]:
    """Thespian's admin would leave for a session of its own, out of the lifeline's reach. It skips what `os` lacks."""
    setsid, nursery = os.setsid, os.getpid()

    def restore() -> None:
        os.setsid = setsid

    # The admin forks once more after that step.
    os.register_at_fork(before=lambda: None if os.getpid() == nursery else restore())
    del os.setsid
    try:
        yield
    finally:
        restore()


def _pair(address: tuple[str, int]) -> tuple[str, int]:
    """JSON made a list of it, which Thespian would take for several addresses."""
    return address[0], address[1]


def _report(news: Mapping[str, Any]) -> None:
    with contextlib.suppress(OSError):
        _control.sendall(json.dumps(news).encode() + b"\n")
