"""The task that stands for an `Agent` among a supervisor's children."""

import json
from dataclasses import dataclass
from typing import Any, Final

from ...actors import Agent, Answer, Document, Done, Fail, Sleep, Task, TaskContext, Transaction
from .fresh_starts import fresh_start


@dataclass
class Job:
    agent: dict[str, Any]
    text: str
    top: str
    """The task of the outermost supervisor."""
    path: list[str]


@dataclass
class _Try:
    conversation: str
    finished: bool = False


_LATEST: Final = Document("supervisors.subagents", dict[str, _Try], scope="task")
"""By the path of each subagent. The outermost supervisor has it, so that restarting a nested one renews no budget."""

SUBAGENT: Final = Task("supervisors.subagent", input=Job)


@SUBAGENT.phase
async def ask(ctx: TaskContext[Any, Job, None]) -> Sleep:
    job, place = ctx.input, json.dumps(ctx.input.path)
    last = (await ctx.task(job.top).document(_LATEST)).get(place)
    start = await fresh_start(
        ctx, Agent.from_data(job.agent), last.conversation if last else None, resumed=not (last and last.finished)
    )
    text = await ctx.memo("job", job.text + start.note)

    def enrol(tx: Transaction) -> None:
        tx.document(_LATEST, job.top)[place] = _Try(start.chat.id)

    await ctx.commit(enrol, key="enrol")
    submission = await ctx.submit(start.chat, text, key="job")
    return Sleep(submission=submission, details={"subagent": start.chat.id}, then=conclude)


@SUBAGENT.phase
async def conclude(ctx: TaskContext[Any, Job, None]) -> Done | Fail:
    assert ctx.wake is not None
    job, answer = ctx.input, ctx.wake.value
    assert isinstance(answer, Answer)

    def finish(tx: Transaction) -> None:
        tx.document(_LATEST, job.top)[json.dumps(job.path)].finished = True

    if answer.status == "done":
        return Done(answer.parse(object) if "output" in job.agent else answer.text, commit=finish)
    if answer.reason in ("aborted", "deleted", "reset"):  # Somebody meant it to stop.
        return Done(commit=lambda tx: tx.abort(ctx.task_id))
    return Fail(f"{answer.reason}: {answer.detail}")
