"""What makes a model request valid."""

from collections.abc import Callable, Iterator, Mapping

from ...actors import Deferred, Emit, Json, ModelInfo, Provider, Request, Response


def request_problems(request: Request) -> Iterator[str]:
    """The reasons for which a strict provider would refuse it."""
    due: list[str] = []
    used: set[str] = set()
    for index, message in enumerate(request.messages):
        if not (message.text.strip() or message.images or message.files or message.calls):
            yield f"message {index} is blank"
        if message.role == "tool":
            if not due or message.call_id != due.pop(0):
                yield f"message {index} is a result of {message.call_id}, and that call's is not due"
            continue
        if due:
            yield f"the call {due[0]} has no result before message {index}"
        due = [call.id for call in message.calls]
        for call in message.calls:
            if not call.id or call.id in used:
                yield f"the call id {call.id!r} is empty or used twice"
            if not isinstance(call.arguments, Mapping):
                yield f"the arguments of {call.id} are no JSON object"
            used.add(call.id)
    if due:
        yield f"the call {due[0]} has no result"
    if not request.messages:
        yield "it has no messages"
    elif request.messages[-1].role == "assistant":
        yield "it ends on the assistant's message"


class WatchedProvider(Provider):
    def __init__(self, inner: Provider, watch: Callable[[Request], None]) -> None:
        self._inner = inner
        self._watch = watch

    async def generate(self, request: Request, emit: Emit) -> Response | Deferred:
        self._watch(request)
        return await self._inner.generate(request, emit)

    def describe(self, model: str) -> ModelInfo:
        return self._inner.describe(model)

    async def cancel(self, handle: Json) -> None:
        await self._inner.cancel(handle)

    async def close(self) -> None:
        await self._inner.close()
