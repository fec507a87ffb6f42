"""An app in which things go wrong until it is mended."""

from dataclasses import dataclass, field

from repertory.actors import Actor, Extension, ModelError, Response, RetryPolicy, Schedule, Usage, handler, task, tool
from repertory.extensions import Approvals, Scripted
from repertory.extensions.testing import FakeClock
from support.agents import calls_named_tools, make_harness

ACME, BETA = {"tenant": "acme"}, {"tenant": "beta"}
SECRET = "postgres://ops:hunter2@db"


@dataclass
class World:
    mended: bool = False
    shipped: list[str] = field(default_factory=list)


@tool
async def pay() -> str:
    """Pays."""
    return "paid"


@tool
async def crash() -> str:
    """Raises."""
    raise OSError(SECRET)


@task
async def ship(ctx, item: str | None) -> str | None:
    if not ctx.deps.mended:
        raise OSError(SECRET)
    ctx.deps.shipped.append(item)
    return item


@task
async def linger(ctx) -> None:
    await ctx.receive("never")


@dataclass
class Lines:
    lines: list[str] = field(default_factory=list)


class Printer(Actor[Lines]):
    @handler
    async def print(self, line: str) -> None:
        if not self.ctx.deps.mended:
            raise OSError(SECRET)
        self.state.lines.append(line)

    @handler
    async def pass_on(self, to: str) -> None:
        await self.ctx.actor(Printer, to).tell(Printer.print, self.key)

    @handler
    async def printed(self) -> list[str]:
        return self.state.lines


def night_harness(store="memory:", *, extensions=(), **options):
    """An input with "fail" fails its run. Each response costs a cent, and each failure a tenth of that."""
    world = World()

    def reply(request):
        if "fail" in request.messages[-1].text and not world.mended:
            raise ModelError("The model is down.", usage=Usage(1, cost=0.001))
        said = calls_named_tools(request)
        text, calls = (said, ()) if isinstance(said, str) else ("", said)
        return Response(text, calls, usage=Usage(10, 5, cost=0.01))

    night = Extension("night", tasks=[ship, linger], actors=[Printer], schedules=[Schedule("daily", "0 3 1 1 *", ship)])
    defaults = {"clock": FakeClock(), "retry": RetryPolicy(retries=0), "providers": {"test": Scripted(reply)}}
    return make_harness(
        store, tools=[pay, crash], extensions=[night, Approvals([pay]), *extensions], deps=world, **defaults | options
    )


async def ran(host, name, text, **metadata):
    """Runs one input to its end, and gives the conversation."""
    chat = await host.conversation(name, metadata=metadata)
    await (await chat.submit(text)).wait()
    return chat


async def listed(selection, name="conversation_name"):
    return [getattr(each, name) async for each in selection]
