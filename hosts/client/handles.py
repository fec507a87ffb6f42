"""Handles of submissions and tasks on a server. See `Submission` and `TaskHandle` for what each method does."""

import uuid
from dataclasses import dataclass, field

from ...actors import Answer, InvalidInput, Json, SubmissionLike, TaskInfo, TaskLike
from ...actors.hosting import SignalResult
from ...storage.values import freeze_exact
from .connection import ServerConnection, parse


def or_new(request_id: str | None) -> str:
    """Every call that can carry a request id has one, so that trying it again stores nothing twice."""
    return uuid.uuid4().hex if request_id is None else request_id


@dataclass(frozen=True, slots=True)
class RemoteHandle:
    _server: ServerConnection = field(repr=False, compare=False)
    id: str


@dataclass(frozen=True, slots=True)
class RemoteSubmission(RemoteHandle, SubmissionLike):
    """An input or a write that a server has stored. Use it to wait for the answer, or to take the input back."""

    async def info(self) -> Answer:
        return parse(Answer, await self._server.call("GET", f"/v1/submissions/{self.id}"))

    async def wait(self, timeout: float | None = None) -> Answer:
        path = f"/v1/submissions/{self.id}"
        return parse(Answer, await self._server.poll(path, lambda s: s["status"] in ("done", "unanswered"), timeout))

    async def withdraw(self) -> bool:
        """Takes it back if it is still queued. Returns True also if an earlier try did so, and its answer was lost."""
        if (await self._server.call("POST", f"/v1/submissions/{self.id}/withdraw"))["withdrawn"]:
            return True
        state = await self.info()
        return state.reason == "aborted" and state.input_id is None


@dataclass(frozen=True, slots=True)
class RemoteTask(RemoteHandle, TaskLike):
    """Lets you wait for a task on a server, signal it, abort it or retry it. Get one from `Client.task`."""

    async def info(self) -> TaskInfo:
        return parse(TaskInfo, await self._server.call("GET", f"/v1/tasks/{self.id}"))

    async def wait(self, timeout: float | None = None) -> TaskInfo:
        path = f"/v1/tasks/{self.id}"
        return parse(TaskInfo, await self._server.poll(path, lambda state: state["status"] == "terminal", timeout))

    async def abort(self) -> None:
        await self._server.call("POST", f"/v1/tasks/{self.id}/abort")

    async def signal(self, name: str, value: Json = None, *, request_id: str | None = None) -> SignalResult:
        body = {"name": name, "value": freeze_exact(value, "The signal's value"), "request_id": or_new(request_id)}
        result: SignalResult = (await self._server.call("POST", f"/v1/tasks/{self.id}/signals", body))["result"]
        return result

    async def retry(self) -> None:
        acted = await self._server.call(
            "POST", "/v1/tasks/history/retry", {"ids": [self.id], "request_id": or_new(None)}
        )
        if acted["skipped"] and (await self.info()).outcome is not None:
            raise InvalidInput(f"Task {self.id} was not retried. {acted['skipped'][self.id]}")

    async def traceback(self) -> str | None:
        found: str | None = (await self._server.call("GET", f"/v1/tasks/{self.id}/traceback"))["traceback"]
        return found
