"""A scripted model that makes exactly the calls it is asked for."""

import json

from repertory.actors import Agent, Call, Harness
from repertory.extensions import Scripted


class Obedient:
    def __init__(self):
        self.requests = []

    def __call__(self, request):
        self.requests.append(request)
        last = request.messages[-1]
        return [Call(*call) for call in json.loads(last.text)] if last.role == "user" else "Done."


def obedient_harness(*extensions, store="memory:", directory=None, model=None, **options):
    agent = Agent(model="scripted/obedient", directory=directory and str(directory))
    providers = {"scripted": Scripted(model or Obedient())}
    return Harness(store, providers=providers, extensions=list(extensions), agent=agent, **options)


def order(*calls):
    """The message that asks for calls, each a name and arguments."""
    return json.dumps(calls)


async def results(chat):
    return [entry async for entry in chat.entries() if entry.kind == "tool_result"]


async def call(chat, name, /, **arguments):
    await chat.ask(order((name, arguments)))
    return (await results(chat))[-1]
