"""Sorts 2,000 tickets, each by a subagent with a typed answer, under one budget. Kill it, and run it again.

    python examples/ticket_batch.py
    python examples/ticket_batch.py --store real.db --tickets 20 --model ollama/qwen3

It keeps tickets.db, and each run goes on from where the last one stopped. If the budget runs out, raise --tokens.
"""

import argparse
import asyncio
import json
import sys
from collections import Counter
from typing import Literal

from pydantic import BaseModel
from rich.progress import track

from repertory.actors import (
    Agent,
    Budget,
    Extension,
    Fail,
    Harness,
    RepertoryError,
    Request,
    TaskContext,
    Unanswered,
    task,
)
from repertory.extensions import Scripted, provider_for

COMPLAINTS = ["I was charged twice.", "My parcel is late.", "The app crashes, and I need it now.", "The box is torn."]


class Triage(BaseModel):
    team: Literal["billing", "shipping", "technical"]
    urgent: bool


SORTER = Agent(instructions="Say which team should take this ticket, and whether it is urgent.", output=Triage)


def load_ticket(number: int) -> str:
    """Stands in for the help desk's database."""
    return f"Ticket {number}: {COMPLAINTS[number % len(COMPLAINTS)]}"


@task
async def sort_ticket(ctx: TaskContext, number: int) -> Triage | Fail:
    sorter = await ctx.conversation(agent=SORTER)
    try:
        return (await sorter.ask(await ctx.step(load_ticket, number))).parse(Triage)
    except Unanswered as error:
        return Fail(error.reason, retryable=True)


async def scripted(request: Request) -> str:
    """Plays the model, so that this runs offline."""
    await asyncio.sleep(0.02)
    ticket = request.messages[-1].text
    team = "billing" if "charged" in ticket else "technical" if "app" in ticket else "shipping"
    return json.dumps({"team": team, "urgent": "now" in ticket})


async def main(store: str, tickets: int, tokens: int, model: str | None = None, base_url: str | None = None) -> int:
    name = model or "scripted/sorter"
    async with Harness(
        store,
        providers={name.partition("/")[0]: provider_for(model, base_url) if model else Scripted(scripted)},
        extensions=[Extension("triage", tasks=[sort_ticket])],
        agent=Agent(name),
        max_active_runs=16,
        resume=False,
    ) as harness:
        batch = await harness.conversation("batch")
        await batch.configure(budget=Budget(tokens=tokens))  # It counts all the subagents, in all runs.
        await harness.resume()

        # A key finds the task of an earlier run, so no ticket is sorted twice.
        starts = (batch.start(sort_ticket, number, key=str(number), retry=True) for number in range(tickets))
        ended = [await each.wait() for each in track(await asyncio.gather(*starts), "Sorting")]

        triaged = [each.parse(Triage) for each in ended if each.outcome == "completed"]
        failures, usage = Counter(each.error for each in ended if each.error), (await batch.info()).tree_usage
        for team, count in sorted(Counter(each.team for each in triaged).items()):
            print(f"{team}: {count}")
        print(f"urgent: {sum(each.urgent for each in triaged)}")
        print(f"Model responses: {usage.turns}. Tokens: {usage.tokens}.")
        for reason, count in failures.items():
            print(f"Not sorted ({reason}): {count}")
        return 1 if failures else 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--store", default="tickets.db")
    parser.add_argument("--tickets", type=int, default=2000)
    parser.add_argument("--tokens", type=int, default=1_000_000)
    parser.add_argument("--model", help="PRESET/MODEL")
    parser.add_argument("--base-url")
    try:
        sys.exit(asyncio.run(main(**vars(parser.parse_args()))))
    except RepertoryError as error:
        sys.exit(str(error))
