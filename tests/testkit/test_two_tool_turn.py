"""A crash at every commit of a turn with two tools."""

import asyncio
from collections import Counter

import pytest

from repertory.actors import Agent, Call, Entry, Extension, ToolContext, tool
from repertory.extensions import Scripted
from repertory.extensions.testing import crash_everywhere


async def results_in(chat):
    return {entry.data["name"]: entry async for entry in chat.entries() if entry.kind == "tool_result"}


@pytest.mark.parametrize("slow", [False, True])
def test_no_committed_result_is_computed_again(slow):
    endings = set()

    async def scenario(trial):
        starts, requests, committed = Counter(), Counter(), {}

        def note(entry):
            """Remembers how much had been computed when a result was first seen to be stored."""
            if entry.kind == "tool_result":
                committed.setdefault(entry.data["name"], starts[entry.data["name"]])
            elif entry.kind == "assistant" and entry.error is None:
                stage = "calls" if "calls" in entry.data else "answer"
                committed.setdefault(stage, requests[stage])

        @tool(replay="safe")
        async def look(ctx: ToolContext) -> str:
            """Reads."""
            starts["look"] += 1
            await asyncio.sleep(1)
            return "seen"

        @tool
        async def charge(ctx: ToolContext) -> str:
            """Writes."""
            starts["charge"] += 1
            ctx.print("charging")
            await asyncio.sleep(2)
            return "charged"

        async def reply(request):
            stage = "answer" if request.messages[-1].role == "tool" else "calls"
            requests[stage] += 1
            yield "Let me see. "
            await asyncio.sleep(1)
            yield [Call("look"), Call("charge")] if stage == "calls" else "Done."

        async def app(harness):
            chat = await harness.root()
            async for entry in chat.entries():
                note(entry)
            harness.subscribe(lambda event: isinstance(event, Entry) and note(event))
            await harness.resume()
            answer = await chat.ask("Go.", request_id="1")
            return answer, await results_in(chat), [each.kind async for each in chat.entries() if not each.error]

        answer, results, kinds = await trial.run(
            app,
            providers={"test": Scripted(reply)},
            extensions=[Extension("shop", tools=[look, charge])],
            agent=Agent(model="test/model"),
            resume=False,
        )
        assert answer.text == "Let me see. Done."
        assert Counter(committed) == starts + requests
        assert (kinds.count("user"), kinds.count("assistant")) == (1, 2)
        assert results["look"].text == "seen"
        endings.add((starts["look"], starts["charge"], results["charge"].error))

    covered = crash_everywhere(scenario, slow=slow)
    assert covered.crashes == covered.trials - 1 >= 24
    assert endings >= {(1, 1, None), (1, 0, "interrupted"), (1, 1, "interrupted"), (2, 1, "interrupted")}
    assert all(charges <= 1 for _, charges, _ in endings)
