"""Waiting for an agent with nobody at the keyboard."""

import asyncio
from collections.abc import Coroutine
from typing import Any, NoReturn

import typer

from ...actors import Answer, ConversationLike, Harness, HarnessLike, Json
from ...extensions.approvals import Approvals
from .terminal import Result, complain
from .transcript import Follower, call_text


class NeedsApproval(Exception):
    """The work waits for a person, who cannot answer while this process holds the store."""


async def answer_to(
    host: HarnessLike, chat: ConversationLike, prompt: str, *, live: bool, request_id: str | None = None
) -> Answer:
    """With `live`, the transcript is printed meanwhile. Ctrl-C aborts the run."""
    before = await _newest_entry(chat)
    submission = await chat.submit(prompt, request_id=request_id)
    placed = (await submission.info()).input_id
    if placed and before and placed <= before:  # The request id has been here before, so show its run from the start.
        before = placed
    try:
        return await _attend(host, chat, submission.wait(), Follower(chat, typer.echo, before) if live else None)
    except asyncio.CancelledError:
        if not await submission.withdraw():
            await chat.abort()
        raise


async def until_idle(host: HarnessLike, chat: ConversationLike) -> None:
    """Prints the rest of whatever is under way."""
    await _attend(host, chat, chat.idle(), Follower(chat, typer.echo, await _newest_entry(chat)))


def why_unanswered(answer: Answer) -> str:
    return f"No answer ({answer.reason}). {answer.detail or ''}"


def awaits_approval(tasks: Json) -> list[str]:
    return [each["id"] for each in tasks["tasks"] if (each["sleep"] or {}).get("signal") == "approval"]


async def _newest_entry(chat: ConversationLike) -> str | None:
    return next((each["id"] for each in (await chat.view(window=1))["entries"]), None)


async def _attend(
    host: HarnessLike, chat: ConversationLike, end: Coroutine[Any, Any, Result], follower: Follower | None
) -> Result:
    ending = asyncio.create_task(end)
    watchers = [asyncio.create_task(_notice_approvals(host, chat))]
    if follower is not None:
        watchers.append(asyncio.create_task(_follow(chat, follower)))
    try:
        done, _ = await asyncio.wait([ending, *watchers], return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in (ending, *watchers):
            task.cancel()
        await asyncio.gather(ending, *watchers, return_exceptions=True)
    if follower is not None:
        await follower.show(await chat.view())
    return (ending if ending in done else done.pop()).result()


async def _follow(chat: ConversationLike, follower: Follower) -> NoReturn:
    async with chat.watch() as frames:
        while True:
            await follower.show((await anext(frames)).view)


async def _notice_approvals(host: HarnessLike, chat: ConversationLike) -> NoReturn:
    told: set[str] = set()
    async with chat.watch_tasks() as frames:
        while True:
            if told.issuperset(waiting := awaits_approval((await anext(frames)).view)):
                continue
            for approval in await Approvals.pending(host, chat.id):
                notice = (
                    f"{call_text(approval.tool, approval.arguments)} in {chat.name or chat.id} waits for approval. "
                    f"Answer it with `repertory approve SOURCE {approval.id}`, or in `repertory chat`."
                )
                if isinstance(host, Harness):
                    raise NeedsApproval(notice)
                if approval.id not in told:
                    complain(notice)
                    told.add(approval.id)
            told.update(waiting)
