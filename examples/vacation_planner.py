"""A vacation planner that is killed while its researchers search, and finishes all the same.

    python examples/vacation_planner.py                            # The whole story, on a scripted model.
    python examples/vacation_planner.py --model ollama/qwen3       # The same, on a real one.
    repertory serve examples/vacation_planner.py:harness           # Your own trip, in the console.
    repertory chat examples/vacation_planner.py:harness            # Or in the terminal.

The last two keep vacation.db, and take a real model from PLANNER_MODEL and PLANNER_BASE_URL.
The guide that the researchers search is made up, and nothing is really booked.
"""

import argparse
import asyncio
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from repertory.actors import (
    Agent,
    Call,
    CompactionPolicy,
    Document,
    Entry,
    Extension,
    Harness,
    RepertoryError,
    ToolContext,
    tool,
)
from repertory.extensions import Approvals, Role, Scripted, Subagents, provider_for

GUIDE = {
    "weather": ["Friday: sunny, 22 °C", "Saturday: showers until noon, 18 °C", "Sunday: sunny, 23 °C"],
    "sights": ["Tile museum (indoors, step-free)", "Castle (a steep climb)", "Riverside walk to Belém (flat)"],
    "hotels": ["Casa do Alto, €95 a night (no lift)", "Hotel Ribeira, €120 a night (lift)"],
}
SECONDS = {"weather": 0.1, "sights": 1.0, "hotels": 1.5}

REQUEST = "Plan a long weekend in Lisbon for two, and book the hotel."
STEER = "My mother is coming instead, and she cannot manage stairs."


@dataclass
class Plan:
    title: str = ""
    days: list[str] = field(default_factory=list)
    booking: str | None = None


PLAN = Document("plan", Plan, fork="as_of")


@tool(replay="safe")  # It only reads, so after a crash it is simply run again.
async def search(ctx: ToolContext, topic: Literal["weather", "sights", "hotels"]) -> None:
    """Search the travel guide."""
    for line in GUIDE[topic]:
        await asyncio.sleep(SECONDS[topic] / len(GUIDE[topic]))
        ctx.print(line + "\n")


@tool(replay="safe")
async def save_plan(ctx: ToolContext, title: str, days: list[str]) -> str:
    """Store the plan, with one line for each day."""

    def save(tx):
        plan = tx.document(PLAN)
        plan.title, plan.days = title, days

    await ctx.commit(save)
    return "Saved."


@tool  # It spends money, so it never starts twice. A real one would pass ctx.idempotency_key to the hotel.
async def book_hotel(ctx: ToolContext, hotel: str, nights: int) -> str:
    """Book a hotel. The traveller is asked first."""
    booking = f"{hotel}, {nights} nights"
    await ctx.commit(lambda tx: setattr(tx.document(PLAN), "booking", booking))
    return f"Booked: {booking}."


async def plan_section(ctx):
    """The plan is in every prompt, so no summary can lose it."""
    plan = await ctx.document(PLAN)
    return "\n".join(["The saved plan:", plan.title, *plan.days, f"Booked: {plan.booking}"]) if plan.title else ""


RESEARCHER = Role(
    "researcher",
    "Searches the travel guide for one topic.",
    Agent(instructions="Search once for your topic, and report all that you find.", tools=[search]),
)
INSTRUCTIONS = (
    "You plan trips. First delegate three jobs at once: the weather, the sights and the hotels. "
    "Turn the reports into a plan and save it, then book a hotel, then sum up briefly."
)


def planner(store, model=None, base_url=None):
    name = model or "scripted/planner"
    return Harness(
        store,
        providers={name.partition("/")[0]: provider_for(model, base_url) if model else Scripted(scripted)},
        extensions=[
            Extension("travel", tools=[search, save_plan, book_hotel], sections={"plan": plan_section}),
            Subagents([RESEARCHER], max_depth=1, background=False),
            Approvals([book_hotel]),
        ],
        agent=Agent(name, INSTRUCTIONS, tools=["delegate", save_plan, book_hotel], max_turns=12),
        compaction=CompactionPolicy(keep_tokens=100),  # Little, so that this short story has something to summarize.
    )


async def scripted(request):
    """Stands in for the planner, its researchers and the summarizer. It knows only Lisbon."""
    for part in script(request):
        for piece in part.splitlines(keepends=True) if isinstance(part, str) else [part]:
            yield piece
            await asyncio.sleep(0.02)


def script(request):
    last, said = request.messages[-1], " ".join(each.text for each in request.messages if each.role == "user")
    results = {each.name: each for each in request.messages if each.role == "tool"}
    if not request.tools:
        return ["A weekend in Lisbon was researched and planned." + " No stairs." * ("stairs" in said)]
    if request.tools[0].name == "search":
        topic = next(each for each in GUIDE if each in said)
        return [last.text.strip().replace("\n", "; ")] if results else [Call("search", {"topic": topic})]
    if "The saved plan" in request.system and last.role == "user":
        return [request.system[request.system.index("The saved plan") :].splitlines()[3]]
    if "delegate" not in results:
        jobs = [Call("delegate", {"job": f"Report on the {topic} in Lisbon."}) for topic in GUIDE]
        return ["I will send out three researchers.", *jobs]
    flat = "stairs" in said
    hotel, sunday = ("Hotel Ribeira", "Riverside walk to Belém") if flat else ("Casa do Alto", "Climb to the castle")
    days = {"Friday": f"Check in at {hotel}", "Saturday": "Tile museum, out of the rain", "Sunday": sunday}
    if "save_plan" not in results:
        table = "".join(f"| {day} | {what} |\n" for day, what in days.items())
        report = f"Here is a weekend{' with **no stairs**' * flat}:\n\n| Day | Plan |\n|---|---|\n{table}"
        lines = [f"{day}: {what}" for day, what in days.items()]
        return [report, Call("save_plan", {"title": "A weekend in Lisbon", "days": lines})]
    if "book_hotel" not in results:
        return [Call("book_hotel", {"hotel": hotel, "nights": 2})]
    return ["The plan is saved, with no booking." if results["book_hotel"].error else f"All set, at {hotel}."]


def say(text):
    # What a model writes must not drive the terminal.
    print("".join(each if each.isprintable() or each == "\n" else "\ufffd" for each in text), flush=True)


def narrate(event):
    if isinstance(event, Entry) and event.kind != "system":
        calls = [
            f"{call['name']}({', '.join(map(str, call['arguments'].values()))})" for call in event.data.get("calls", ())
        ]
        for line in filter(None, [*event.text.splitlines(), *calls]):
            say(f"  {event.conversation_id:<6} {event.data.get('name', event.kind):<17} {line}")


async def first_life(harness):
    """Asks, and is killed as soon as one search has ended while another still runs."""
    harness.subscribe(narrate)
    async with harness:
        chat = await harness.conversation("lisbon")
        await chat.submit(REQUEST, request_id="request")
        started = set()
        async for frame in chat.watch_tasks():
            tasks = frame.view["tasks"]
            searching = {each["id"] for each in tasks if each["label"] == "tool search"}
            if started - searching or not tasks or await Approvals.pending(harness):
                break
            started |= searching
        say(f"\n{await harness.inspect()}\n\nKilling the process.")
        os.kill(os.getpid(), 9)


async def second_life(harness):
    harness.subscribe(narrate)
    async with harness:  # The searches that were cut off run again. The one that had ended does not.
        chat = await harness.conversation("lisbon")
        request = await chat.submit(REQUEST, request_id="request")  # The same id, so it is not asked twice.
        steer = await chat.submit(STEER, when_busy="steer")
        async for frame in chat.watch_tasks():
            for approval in await Approvals.pending(harness):
                await Approvals.allow(harness, approval, by="the traveller")
            if not frame.view["tasks"]:
                break
        for answer in (await request.wait(), await steer.wait()):
            if answer.status != "done":
                sys.exit(f"No answer ({answer.reason}). {answer.detail}")

        say("\nCompacting. The summary replaces the older messages; the plan is a document, and stays whole.")
        await (await chat.compact()).wait()
        await chat.ask("What do we do on Saturday?")
        plan = await chat.document(PLAN)
        say("\n".join(["", plan.title or "The model saved no plan.", *plan.days, f"Booked: {plan.booking}"]))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="PRESET/MODEL")
    parser.add_argument("--base-url")
    parser.add_argument("--first-life", metavar="STORE", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.first_life:
        return asyncio.run(first_life(planner(options.first_life, options.model, options.base_url)))
    with tempfile.TemporaryDirectory() as scratch:
        store = Path(scratch, "vacation.db")
        survivor = planner(store, options.model, options.base_url)
        say(f"The model is {options.model or 'scripted'}.\n")
        status = subprocess.run([sys.executable, *sys.argv, "--first-life", store], check=False).returncode
        say(f"It ended with status {status}. Opening its store in another process.\n")
        return asyncio.run(second_life(survivor))


if __name__ == "__main__":
    try:
        main()
    except RepertoryError as error:
        sys.exit(str(error))
else:
    harness = planner("vacation.db", os.environ.get("PLANNER_MODEL"), os.environ.get("PLANNER_BASE_URL"))
