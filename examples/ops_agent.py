"""An ops agent that lives for good, with an actor for each customer, supervised subagents and a 09:00 digest.

    python examples/ops_agent.py

The metrics service is flaky, a subagent's model fails, and the process is restarted in the night. No loop here reads a
mailbox, retries, supervises or waits for the morning. A fake clock lets the hours pass, and the model is scripted.
"""

import asyncio
import logging
import tempfile
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

from repertory.actors import (
    Actor,
    Agent,
    Budget,
    Call,
    Extension,
    Harness,
    ModelError,
    Request,
    RetryPolicy,
    Schedule,
    TaskContext,
    ToolContext,
    handler,
    task,
    tool,
)
from repertory.extensions import Child, RestartPolicy, Scripted, Supervisor
from repertory.extensions.testing import FakeClock

ZONE = "Europe/Berlin"


@dataclass
class Services:
    """Stands in for the world outside."""

    outages: int = 0
    posted: dict[str, str] = field(default_factory=dict)

    async def error_rate(self, customer: str) -> int:
        if self.outages:
            self.outages -= 1
            raise ConnectionError("The metrics service is down.")
        return 12 if customer == "acme" else 0

    async def post(self, text: str, key: str) -> None:
        self.posted.setdefault(key, text)  # With the key, a second try after a crash posts nothing.


@tool(replay="safe")
async def read_logs(ctx: ToolContext) -> str:
    """Read the logs of the customer that you work for."""
    return f"the database of {ctx.metadata['customer']} times out"


@tool(replay="safe")
async def list_deploys() -> str:
    """List the latest deploys."""
    return "release 41 went out at 21:50"


# Both subagents get the supervisor's input as their job. One that fails begins again, within the same budget.
investigation = Supervisor(
    "investigation",
    [
        Child(Agent("demo/logs", tools=[read_logs], budget=Budget(turns=10)), name="logs"),
        Child(Agent("demo/deploys", tools=[list_deploys], budget=Budget(turns=10)), name="deploys"),
    ],
    policy=RestartPolicy(restarts=3, delay=30),
)


@dataclass
class History:
    complaints: int = 0
    incidents: int = 0


class Customer(Actor[History]):
    @handler
    async def complain(self, text: str) -> None:
        ctx, self.state.complaints = self.ctx, self.state.complaints + 1
        rate = await ctx.step(ctx.deps.error_rate, self.key, retry=RetryPolicy(delay=10, on=ConnectionError))
        facts = [f"{rate}% of requests fail"]
        if rate:
            self.state.incidents += 1
            findings = await (await ctx.start(investigation, text)).wait()
            facts += findings.parse(dict[str, str]).values()
        agent = await ctx.conversation(agent=Agent(instructions=f"You look after {self.key}."))  # It remembers.
        answer = await agent.ask(f"{text}\n{'; '.join(facts)}")
        await ctx.actor(Desk, "ops").tell(Desk.note, f"{self.key}: {answer.text}")  # One commit with the new state.


class Desk(Actor[list[str]]):
    @handler
    async def note(self, line: str) -> None:
        self.state.append(line)

    @handler
    async def hand_over(self) -> list[str]:
        lines, self.state = self.state, []
        return lines


@task(retry=RetryPolicy())
async def digest(ctx: TaskContext[Services]) -> None:
    lines = await ctx.actor(Desk, "ops").ask(Desk.hand_over)
    due = datetime.fromtimestamp(ctx.wake.value, ZoneInfo(ZONE))
    text = "\n  ".join([f"Digest of {due:%A, %H:%M}", *(lines or ["All was quiet."])])
    await ctx.step(ctx.deps.post, text, ctx.idempotency_key)


OPS = Extension(
    "ops",
    actors=[Customer, Desk],
    tasks=[investigation],
    tools=[read_logs, list_deploys],
    schedules=[Schedule("morning", "0 9 * * *", digest, zone=ZONE)],
)


def model(request: Request) -> str | Call:
    """Plays all three models, so that this runs offline. The one that reads logs fails at its first try."""
    last = request.messages[-1]
    if request.model == "ops":
        return f"complaint {sum(each.role == 'user' for each in request.messages)}: {last.text.splitlines()[-1]}."
    if request.model == "logs" and "earlier try" not in request.messages[0].text:
        raise ModelError("The model's reply was cut off.")
    return last.text if last.role == "tool" else Call(request.tools[0].name)


def ops_agent(store: Path, services: Services, clock: FakeClock) -> Harness[Services]:
    return Harness(
        store,
        providers={"demo": Scripted(model)},
        extensions=[OPS],
        agent=Agent("demo/ops", tools=[]),
        deps=services,
        clock=clock,
        on_report=lambda report: print(f"[{report.kind}] {report.message}"),
    )


async def complain(harness: Harness[Services], customer: str, text: str, ticket: str) -> None:
    """What a webhook would call. The request id makes a second delivery harmless."""
    handle = harness.actor(Customer, customer)
    await handle.tell(Customer.complain, text, request_id=ticket, metadata={"customer": customer})


async def main(folder: Path) -> None:
    services, clock = Services(outages=2), FakeClock(datetime(2027, 3, 26, 22, tzinfo=ZoneInfo(ZONE)).timestamp())
    async with ops_agent(folder / "ops.db", services, clock) as harness:
        await complain(harness, "acme", "Checkout is slow.", "ticket-1")
        await clock.elapse(harness, 45)
    print("Restarting, while a subagent waits for its restart.")

    async with ops_agent(folder / "ops.db", services, clock) as harness:
        await complain(harness, "acme", "Checkout is slow.", "ticket-1")
        await clock.elapse(harness, timedelta(hours=1))
        await complain(harness, "globex", "Is anything wrong?", "ticket-2")
        await complain(harness, "globex", "And now?", "ticket-3")
        await clock.elapse(harness, timedelta(days=2))
        print(*services.posted.values(), await harness.actor(Customer, "acme").state(), sep="\n")


if __name__ == "__main__":
    logging.getLogger("repertory").addHandler(logging.NullHandler())  # Reports are printed instead.
    with tempfile.TemporaryDirectory() as temporary:
        asyncio.run(main(Path(temporary)))
