"""The handle of an actor on a server. See `ActorHandle` for what each method does."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from typing_extensions import TypeVar

from ...actors import Actor, ActorLike, Frame, InvalidInput, Json, Watch
from ...actors.hosting import checked_metadata, checked_request_id, handler_failed, or_made_up, seconds_in
from ...storage.values import freeze_exact
from .connection import ServerConnection, segment
from .conversation import document_value

State = TypeVar("State", default=Any)
Reply = TypeVar("Reply")


@dataclass(frozen=True, slots=True)
class RemoteActor(ActorLike[State]):
    """With only its class's name, arguments go by keyword, and they, its replies and its state are JSON data."""

    _server: ServerConnection = field(repr=False, compare=False)
    _name: str
    key: str = field()
    _class: type[Actor[State]] | None = field(repr=False, compare=False)

    async def ask(
        self,
        handler: Callable[..., Awaitable[Reply]] | Callable[..., Reply] | str,
        /,
        *args: Any,
        request_id: str | None = None,
        timeout: float | None = None,
        metadata: Mapping[str, Json] | None = None,
        **kwargs: Any,
    ) -> Reply:
        name, body = self._message(handler, args, kwargs, request_id, metadata)
        path = f"{self._path}/ask/{segment(name, 'A handler')}"
        data = self._reply_in(await self._server.poll(path, _is_over, timeout, method="POST", body=body), name)
        reply: Reply = data if self._class is None else self._class._handler(name).reply.load(data)
        return reply

    async def tell(
        self,
        handler: Callable[..., Any] | str,
        /,
        *args: Any,
        request_id: str | None = None,
        delay: float | timedelta | None = None,
        metadata: Mapping[str, Json] | None = None,
        **kwargs: Any,
    ) -> None:
        name, body = self._message(handler, args, kwargs, request_id, metadata)
        body["delay"] = seconds_in("A delay", delay) or 0
        await self._server.call("POST", f"{self._path}/tell/{segment(name, 'A handler')}", body)

    async def state(self) -> State:
        found = await self._server.call("GET", self._path)
        data, version = found["state"], found["version"]
        state: State = data if self._class is None else document_value(self._class._document, data, version)
        return state

    def watch(self) -> Watch[Frame]:
        return self._server.frames(f"{self._path}/watch")

    async def delete(self, *, request_id: str | None = None) -> None:
        request_id = or_made_up(checked_request_id(request_id))
        self._reply_in(await self._server.poll(self._path, _is_over, None, method="DELETE", request_id=request_id), "")

    @property
    def _path(self) -> str:
        return f"/v1/actors/{segment(self._name, 'An actor')}/{segment(self.key, 'A key')}"

    def _message(
        self,
        handler: Callable[..., Any] | str,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        request_id: str | None,
        metadata: Mapping[str, Json] | None,
    ) -> tuple[str, dict[str, Json]]:
        """The handler's name, and a body that is the same at every try."""
        if self._class is not None:
            chosen = self._class._handler(handler)
            name, arguments = chosen.name, chosen.dump(args, kwargs)
        elif args or not isinstance(handler, str):
            raise InvalidInput(
                f"With only the name {self._name!r}, name the handler and its arguments, as in "
                'ask("deposit", cents=5). Or give client.actor() the class.'
            )
        else:
            name, arguments = handler, freeze_exact(kwargs, "The arguments")
        request_id = or_made_up(checked_request_id(request_id))
        return name, {"arguments": arguments, "request_id": request_id, "metadata": checked_metadata(metadata)}

    def _reply_in(self, answer: Json, handler: str) -> Json:
        if answer["status"] == "failed":
            raise handler_failed(self._name, self.key, handler, answer["id"], answer["error"])
        return answer["reply"]


def _is_over(answer: Json) -> bool:
    return bool(answer["status"] != "pending")
