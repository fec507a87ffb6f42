"""The app that front ends are tested against. A message names the tools to call, or another thing to do."""

import asyncio
import itertools
from pathlib import Path

from repertory.actors import Block, Call, Image, ModelError, Response, ToolContext, tool
from repertory.extensions import Approvals, Guard, PageContext, Subagents, in_browser
from repertory.hosts.server import Caller
from support.agents import calls_named_tools, make_harness

CALLERS = {
    "ada": Caller("ada", metadata={"tenant": "acme"}, rights=["approve"]),
    "al": Caller("al", metadata={"tenant": "acme"}),
    "bo": Caller("bo", metadata={"tenant": "beta"}),
}


@tool
async def weather() -> dict:
    return {"sky": "clear"}


@tool
async def chart() -> list:
    return ["A chart.", Image(b"png")]


@tool
async def pay() -> str:
    return "paid"


@tool(in_order=True)
async def sign(name: str) -> str:
    return f"signed {name}"


@tool(replay="safe")
async def locate(ctx: ToolContext) -> object:
    return in_browser(ctx)


def assistant(store="memory:"):
    rolls, stumbled = itertools.count(1), set()

    async def hang(marker):
        yield "Half"
        if marker is None or not marker.exists():
            marker and marker.touch()
            await asyncio.Future()
        yield " and whole."

    async def stumble(chat_id):
        if chat_id in stumbled:
            yield "Right."
            return
        stumbled.add(chat_id)
        yield "Wrong"
        await asyncio.sleep(0.2)
        raise ModelError("Overloaded.", retryable=True)

    def reply(request):
        last = request.messages[-1]
        match last.text:
            case "roll":
                return f"roll {next(rolls)}"
            case "think":
                return Response("Thought.", thinking="Hmm.")
            case "recall":
                return " | ".join(each.text for each in request.messages)
            case "read":
                return f"{last.files[0].name}: {last.files[0].data.decode()}"
            case "fail":
                raise ModelError("The model is down.")
            case "hang":
                return hang(None)
            case "hang until killed":
                return hang(Path(f"{request.conversation_id}.hung"))
            case "sign both":
                return [Call("sign", {"name": name}) for name in "ab"]
            case text if text.startswith("have someone "):
                return Call("delegate", {"job": text.removeprefix("have someone ")})
            case "stumble":
                return stumble(request.conversation_id)
        return calls_named_tools(request)

    guard = Guard(input=lambda ctx, text: Block("No secrets.") if "secret" in text else None)
    extensions = [Approvals([pay, sign]), guard, Subagents(background=False), PageContext()]
    return make_harness(store, reply, tools=[weather, chart, pay, sign, locate], extensions=extensions)
