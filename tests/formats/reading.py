"""All that the public API tells of a store, as JSON data."""

import json
from dataclasses import fields, is_dataclass

from repertory.extensions import Approvals

from .app import DRAFT, PLAN, SCRATCH, SETTINGS, TALLY


async def read_everything(harness, submission_ids, task_ids):
    everything = {
        "conversations": [await conversation(harness, info) async for info in harness.conversations()],
        "submissions": {each: await (await harness.submission(each)).info() for each in submission_ids},
        "tasks": {each: await task(await harness.task(each)) for each in task_ids},
        "live": sorted(each.task.id for each in await harness.inspect() if each.task.status != "terminal"),
        "approvals": await Approvals.pending(harness),
        "settings": exactly(await harness.document(SETTINGS)),
    }
    return json.loads(json.dumps(everything, default=plain))


def plain(value):
    return {each.name: getattr(value, each.name) for each in fields(value)} if is_dataclass(value) else dict(value)


def exactly(value):
    """The app's own data as text, so that `as_far_as` overlooks no key of it."""
    return json.dumps(value, default=plain, sort_keys=True)


async def conversation(harness, info):
    chat = await harness.conversation(info.name or info.id, create=False)
    entries = [each async for each in chat.entries()]
    view, plan = await chat.view(window=0), await chat.document(PLAN)
    return {
        "info": info,
        "agent": view["agent"],
        "entries": entries,
        "inbox": view["inbox"],
        "streamed": view["streaming"] and view["streaming"]["text"],
        "printed": {each["id"]: each["output"] for each in view["tools"]},
        "subagents": [each.id async for each in harness.conversations(parent=chat)],
        "documents": exactly([plan.steps and plan, await chat.document(TALLY), await chat.document(DRAFT)]),
        "past plans": [exactly(await chat.document(PLAN, as_of=each)) for each in entries if plan.steps],
    }


async def task(handle):
    info = plain(await handle.info())
    # Opening a store changes these, and a later release may keep the state of its own tasks in another way.
    hidden = {"held", "blocked", "crashes", *(("input", "state", "phase") if "repertory." in info["kind"] else ())}
    shown = {name: value for name, value in info.items() if name not in hidden}
    status = "pending" if info["status"] == "running" else info["status"]
    return shown | {"status": status, "scratch": await handle.document(SCRATCH)}


def as_far_as(expected, found):
    """`found`, without the fields that records have gained since `expected` was written."""
    if isinstance(expected, dict) and isinstance(found, dict) and expected:
        return {name: as_far_as(value, found[name]) for name, value in expected.items() if name in found}
    if isinstance(expected, list) and isinstance(found, list) and len(expected) == len(found):
        return list(map(as_far_as, expected, found))
    return found
