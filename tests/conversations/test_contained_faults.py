"""What one caller, tool or provider does wrong stays with it."""

import asyncio
from decimal import Decimal

import pytest

from repertory.actors import NotStorable, Response, Usage, tool
from support.agents import make_harness, transcript
from support.internals import engine_of


class Unusual(BaseException):
    pass


async def test_a_tool_that_raises_a_base_exception_fails_its_call():
    @tool
    def odd() -> str:
        raise Unusual("no Exception")

    async with make_harness(tools=[odd]) as harness:
        assert "The tool odd failed. Unusual (reference" in (await (await harness.root()).ask("odd", timeout=30)).text


async def test_a_change_that_raises_a_base_exception_gives_it_to_its_caller():
    def change(tx):
        raise Unusual

    async with make_harness() as harness:
        with pytest.raises(Unusual):
            await harness.commit(change)
        assert (await (await harness.root()).ask("hi")).text == "re: hi"


async def test_a_record_that_cannot_be_encoded_fails_only_its_change():
    async with make_harness() as harness:
        chat = await harness.root()
        _, refused, _ = await asyncio.gather(
            chat.commit(lambda tx: tx.append("before")),
            engine_of(harness).ledger.commit(lambda tx: setattr(tx.edit_conversation(chat.id), "name", object())),
            chat.commit(lambda tx: tx.append("after")),
            return_exceptions=True,
        )
        assert isinstance(refused, NotStorable)
        assert await transcript(chat) == [("note", "before"), ("note", "after")]


async def test_a_cost_may_be_a_decimal():
    async with make_harness(reply=lambda request: Response("ok", usage=Usage(3, 4, cost=Decimal("0.25")))) as harness:
        chat = await harness.root()
        await chat.ask("hi")
        assert (await chat.info()).usage == Usage(3, 4, cost=0.25, turns=1)
