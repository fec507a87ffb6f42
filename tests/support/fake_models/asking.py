"""Calls a provider as the kernel would."""

import json
from dataclasses import replace

from repertory.actors import Message, Request

HELLO = (Message("user", "Hello"),)


async def ask(provider, messages=HELLO, *, model="m", shown=None, **fields):
    """One request. Streamed pieces are appended to `shown`."""
    shown = [] if shown is None else shown
    try:
        request = Request(model, messages, provider="p", **fields)
        return await provider.generate(request, lambda kind, text: shown.append((kind, text)))
    finally:
        await provider.close()


def parsed_calls(response):
    return [
        (call.name, json.loads(call.arguments) if isinstance(call.arguments, str) else call.arguments)
        for call in response.calls
    ]


def after(response, messages=HELLO, *, model="m"):
    """The history that follows `response`: its calls' results, or else a new question."""
    calls = [
        replace(call, arguments=arguments, id=f"call_{len(messages)}_{position}")
        for position, (call, (_, arguments)) in enumerate(zip(response.calls, parsed_calls(response), strict=True))
    ]
    native = json.loads(json.dumps(response.native))
    said = Message(
        "assistant", response.text, calls=calls, thinking=response.thinking, model=f"p/{model}", native=native
    )
    results = [Message("tool", "done", call_id=call.id, name=call.name) for call in calls]
    return [*messages, said, *(results or [Message("user", "Go on")])]
