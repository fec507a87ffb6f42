"""The program that the demo kills: a shop with one conversation for each order.

It tells its parent what happens, a line of JSON each. In its first process, three orders in four stand still at some
point of their turn, so that the kill finds work of every kind.
"""

import asyncio
import json
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from ...actors import Agent, Call, Entry, Event, Extension, Harness, Request, RetryPolicy, Streamed, ToolContext, tool
from ...extensions import Scripted, provider_for

STORE: Final = "shop.db"
EFFECTS: Final = "effects.log"
"""Outside the store: a line for each start of a tool, with its name and the call's id."""

_STOPS: Final = ("charge_card", "check_stock", "answer", None)
_INSTRUCTIONS: Final = (
    "You run a shop. For each order, call check_stock, then charge_card, then confirm it in one sentence. "
    "If a charge is interrupted, do not charge again: say that you will check with the bank."
)


@dataclass(frozen=True)
class Settings:
    folder: str
    orders: int
    model: str | None
    base_url: str | None
    first_process: bool = True


class Shop:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._stops: dict[str, str | None] = {}
        model = settings.model or "scripted/shop"
        provider = provider_for(model, settings.base_url) if settings.model else Scripted(self._reply)
        self._harness: Harness[Shop] = Harness(
            Path(settings.folder, STORE),
            providers={model.partition("/")[0]: provider},
            extensions=[Extension("shop", tools=[check_stock, charge_card])],
            agent=Agent(model=model, instructions=_INSTRUCTIONS, max_turns=8),
            retry=RetryPolicy(retries=2, delay=0.25),
            deps=self,
        )
        self._harness.subscribe(self._show)

    async def run(self) -> None:
        async with self._harness:
            await asyncio.gather(*map(self._serve, range(1, self._settings.orders + 1)))
            if self._settings.first_process:
                await asyncio.Event().wait()

    async def act(self, ctx: ToolContext["Shop"], name: str) -> None:
        with Path(self._settings.folder, EFFECTS).open("a") as effects:
            print(name, ctx.call_id, file=effects)
        if self._stops.get(ctx.conversation_id) == name:
            _tell("stopped", ctx.conversation_id, name, ctx.call_id)
            await asyncio.Event().wait()

    async def _serve(self, order: int) -> None:
        chat = await self._harness.conversation(f"order-{order}")
        if self._settings.first_process:
            stop = _STOPS[(order - 1) % len(_STOPS)]
            # A real model's stream cannot be made to stand still.
            self._stops[chat.id] = None if stop == "answer" and self._settings.model else stop
        # The second process sends every order again, as clients do that never saw their answer.
        submission = await chat.submit(f"Please process order {order}.", request_id=f"order-{order}")
        _tell("acknowledged", chat.id, chat.name, submission.id)
        await submission.wait()
        _tell("settled", chat.id)

    async def _reply(self, request: Request) -> AsyncIterator[str | Call]:
        order, last = int(request.messages[0].text.split()[-1].rstrip(".")), request.messages[-1]
        if last.role == "user":
            yield Call("check_stock", {"order": order})
        elif last.name == "check_stock":
            yield Call("charge_card", {"order": order})
        elif last.error:
            yield "The charge may have gone through, so I will check with the bank before I try again."
        else:
            yield f"Order {order} is paid, "
            if self._stops.get(request.conversation_id) == "answer":
                await asyncio.Event().wait()
            yield "and ships today."

    def _show(self, event: Event) -> None:
        if isinstance(event, Entry):
            _tell("entry", event.conversation_id, event.id)
        elif isinstance(event, Streamed) and event.text and self._stops.get(event.conversation_id) == "answer":
            _tell("stopped", event.conversation_id, "answer", event.text)


@tool(replay="safe")
async def check_stock(ctx: ToolContext[Shop], order: int) -> str:
    """Check that an order's goods are in stock."""
    await ctx.deps.act(ctx, "check_stock")
    return "All in stock."


@tool
async def charge_card(ctx: ToolContext[Shop], order: int) -> str:
    """Charge the customer's card for an order."""
    await ctx.deps.act(ctx, "charge_card")
    return "Charged."


def _tell(*fact: str | None) -> None:
    print(json.dumps(fact), flush=True)
