"""The program of the helper process, and its Thespian actors. They are forks of it, and so know its settings."""

import asyncio
import contextlib
import ctypes
import json
import os
import select
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Final

from thespian.actors import Actor, ActorAddress, ActorExitRequest, ActorSystem, ActorSystemConventionUpdate

from .helper import HelperSettings
from .link import Refused, derive
from .process_groups import die_with_parent
from .thespian_patches import admin_in_our_process_group, disable_log_file, patch_queue_base, patch_tcp_base
from .worker_main import relay_calls

_NO_LOG: Final = {"version": 1, "handlers": {"none": {"class": "logging.NullHandler"}}, "root": {"handlers": ["none"]}}
_ANNOUNCEMENT: Final = "Repertory"
_PIDFD_OPEN: Final = 434
"""The system call's number. A Python that was built for old kernels, as conda-forge's is, has no `os.pidfd_open`."""

_settings: HelperSettings
_control: socket.socket


@dataclass(frozen=True, slots=True)
class StartWorker:
    ticket: str
    machine: str | None


class WatchMachines:
    pass


class Spawner(Actor):  # type: ignore[misc]
    """Creates workers where the host wants them, and tells the host which machines come and go."""

    def receiveMessage(self, message: object, sender: ActorAddress) -> None:
        match message:
            case WatchMachines():
                self.notifyOnSystemRegistrationChanges(True)
                self.send(sender, (os.getpid(), os.getppid()))
            case StartWorker():
                self.send(self.createActor(WorkerProcess, {"machine": message.machine}), message)
            case ActorSystemConventionUpdate():
                _report({**message.remoteCapabilities[_ANNOUNCEMENT], "present": message.remoteAdded})


class WorkerProcess(Actor):  # type: ignore[misc]
    """A worker. It has its process to itself, and serves the host until their link ends."""

    @staticmethod
    def actorSystemCapabilityCheck(capabilities: Mapping[str, Any], requirements: Mapping[str, Any]) -> bool:
        return bool(capabilities[_ANNOUNCEMENT].get("machine") == requirements["machine"])

    def receiveMessage(self, message: object, sender: ActorAddress) -> None:
        if not isinstance(message, StartWorker):
            return
        # Thespian catches every signal, and would spin on a segfault.
        for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGPIPE}:
            signal.signal(number, signal.SIG_DFL)
        try:
            asyncio.run(relay_calls(_settings.host, _settings.secret, message.ticket))
        except (OSError, Refused):
            pass
        except Exception:  # Thespian would deliver the message again.
            traceback.print_exc()
        self.send(self.myAddress, ActorExitRequest())


def main() -> None:
    global _settings, _control
    die_with_parent(int(sys.argv[1]))
    _control = socket.socket(fileno=int(sys.argv[2]))
    requests = map(json.loads, _control.makefile())
    _settings = HelperSettings(**next(requests))
    disable_log_file()
    base, capabilities = "multiprocQueueBase", dict[str, Any]({_ANNOUNCEMENT: _settings.announcement})
    if _settings.admin is not None and _settings.host_admin is not None:
        patch_tcp_base(_settings.admin[0], derive(_settings.secret, f"thespian {_settings.epoch}".encode()))
        base = "multiprocTCPBase"
        # JSON made a list of the address, which Thespian would take for several addresses.
        capabilities |= {"Admin Port": _settings.admin[1], "Convention Address.IPv4": tuple(_settings.host_admin)}
    else:
        patch_queue_base()
    with admin_in_our_process_group():
        system = ActorSystem(base, capabilities, _NO_LOG)
    if _settings.announcement:  # On a remote machine, the host's spawner starts the workers.
        _report({})
        _control.recv(1)
        return
    spawner = system.createActor(Spawner)
    _end_with_any(system.ask(spawner, WatchMachines()))
    _report({})
    for request in requests:
        system.tell(spawner, StartWorker(**request))


def _end_with_any(pids: Iterable[int]) -> None:
    """Without its spawner or its admin the system is of no use. The host starts another when this process has ended."""

    def watch(handles: list[int]) -> None:
        select.select(handles, [], [])
        os._exit(1)

    if sys.platform == "linux":
        handles = [ctypes.CDLL(None).syscall(_PIDFD_OPEN, pid, 0) for pid in pids]
        if min(handles) >= 0:  # Where there are no such handles, the next start times out instead.
            threading.Thread(target=watch, args=(handles,), daemon=True).start()


def _report(report: Mapping[str, Any]) -> None:
    with contextlib.suppress(OSError):
        _control.sendall(json.dumps(report).encode() + b"\n")
