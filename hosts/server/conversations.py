"""The routes that read and change conversations."""

from contextlib import aclosing
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Request

from ...actors import Conversation, ConversationInfo, Entry, InvalidInput, NotFound, TaskInfo
from ...actors.hosting import (
    abort_during,
    attachments_data,
    checked_metadata,
    fork_reconfigures,
    hurry,
    input_content,
    require_provider,
)
from ...storage import keys
from . import bodies
from .access import Name, RequestAccess
from .bodies import Limit, Page, Seconds, SubmissionState, state_of
from .paging import page_of
from .queries import metadata_in
from .waiting import while_wanted

router = APIRouter(prefix="/v1/conversations", tags=["conversations"])


@router.get("")
async def list_conversations(
    access: RequestAccess,
    after: str | None = None,
    reverse: bool = False,
    limit: Limit = 100,
    parent: Annotated[str | None, Query(description="Only the subagents of this conversation.")] = None,
    metadata: Annotated[str, Query(description="A JSON object. Only those with these values.")] = "{}",
) -> Page[ConversationInfo]:
    """Oldest first, or newest with `reverse`. Pass `next` as `after`."""
    tags = metadata_in(metadata)
    above = None if parent is None else await access.conversation(parent)
    if (wanted := access.within_reach(tags)) is None:
        return Page(items=[])
    found = access.harness.conversations(metadata=wanted, parent=above, after=after, reverse=reverse)
    return await page_of(found, limit, lambda info: info.id, partial(access.may, "read"))


@router.post("")
async def find_or_create_conversation(access: RequestAccess, body: bodies.NewConversation) -> ConversationInfo:
    """With no name, always a new one. `agent` counts only at creation, and `metadata` that contradicts is refused."""
    if body.agent is not None:
        await access.require("configure", name=body.name)
        require_provider(access.harness, body.agent.model, body.agent.summary_model)
    return await (await access.find_or_create(body.name, "read", **body.options())).info()


@router.get("/{name}")
async def read_conversation(access: RequestAccess, name: Name) -> ConversationInfo:
    return await (await access.conversation(name)).info()


@router.get("/{name}/idle")
async def await_idle(access: RequestAccess, request: Request, name: Name, wait: Seconds = 0) -> dict[str, bool]:
    """`idle` is true once it has no run and no foreground task."""
    chat = await access.conversation(name)
    return {"idle": await while_wanted(request.receive, chat.idle(wait))}


@router.delete("/{name}", status_code=204)
async def delete_conversation(access: RequestAccess, name: Name, erase: bool = False) -> None:
    """Aborts its work, and deletes it with its subagents. `erase` takes their forks too."""
    await (await access.conversation(name, "erase" if erase else "delete")).delete(erase=erase)


@router.post("/{name}/submissions")
async def submit(access: RequestAccess, name: Name, body: bodies.NewSubmission) -> SubmissionState:
    """Stores an input, and creates the conversation if this is its first."""
    # What will be refused must not leave an empty conversation behind.
    input_content(content := body.parts())
    try:
        chat = await access.conversation(name, "submit")
    except NotFound:
        checked_metadata(await access.submission_metadata(body.metadata, None))
        chat = await access.find_or_create(name, "submit", {})
    metadata = await access.submission_metadata(body.metadata, chat)
    return await state_of(
        await chat.submit(content, request_id=body.request_id, when_busy=body.when_busy, metadata=metadata)
    )


@router.get("/{name}/submissions")
async def find_submission(access: RequestAccess, name: Name, request_id: str) -> SubmissionState:
    return await state_of(await (await access.conversation(name)).submission(request_id))


async def _refuse_stray_cursor(request: Request) -> None:
    """If it were ignored, a loop over the pages would get the first one for ever."""
    for name, value in request.query_params.items():
        if name not in ("after", "before") and keys.is_id(value, "e"):
            raise InvalidInput(f"There is no parameter {name:.80}. Pass `next` as `after`, or in reverse as `before`.")


@router.get("/{name}/entries", dependencies=[Depends(_refuse_stray_cursor)])
async def list_entries(
    access: RequestAccess,
    name: Name,
    after: str | None = None,
    before: str | None = None,
    reverse: bool = False,
    limit: Limit = 100,
) -> Page[Entry]:
    """Pass `next` as `after`, or with `reverse` as `before`."""
    items: list[Entry] = []
    async for entry in (await access.conversation(name)).entries(after=after, before=before, reverse=reverse):
        if len(items) == limit:
            return Page(items=items, next=items[-1].id)
        items.append(entry)
    return Page(items=items)


@router.get("/{name}/entries/{entry}/attachments")
async def read_attachments(access: RequestAccess, name: Name, entry: str) -> dict[str, list[dict[str, str]]]:
    """The entry's `images` and `files`, where it has any: each with its `data` in base64, `media_type` and `name`."""
    return attachments_data(await (await access.conversation(name)).attachments(entry))


@router.get("/{name}/search")
async def search_entries(
    access: RequestAccess, name: Name, query: str, before: str | None = None, limit: Limit = 100
) -> Page[Entry]:
    """The entries that have all the words, newest first. Pass `next` as `before`."""
    items: list[Entry] = []
    async for entry in (await access.conversation(name)).search(query, before=before):
        if len(items) == limit:
            return Page(items=items, next=items[-1].id)
        items.append(entry)
    return Page(items=items)


@router.post("/{name}/entries")
async def write_entry(access: RequestAccess, name: Name, body: bodies.NewEntry) -> SubmissionState:
    """Adds an entry, and asks the model nothing."""
    chat = await access.conversation(name, "submit")
    if body.kind.startswith("approval_"):  # Such an entry would pass for the record of somebody's decision.
        raise InvalidInput(f"Only an approval writes {body.kind} entries. Use a kind of your own.")
    # An app trusts its own kinds, and a "user" entry would speak in a run that acts for somebody else.
    if body.kind != "note" or body.data:
        access.require_right("annotate", "write any entry but a note without data")
    metadata = await access.submission_metadata(body.metadata, chat)
    written = chat.write(body.text, kind=body.kind, data=body.data, request_id=body.request_id, metadata=metadata)
    return await state_of(await written)


@router.post("/{name}/retry")
async def retry(access: RequestAccess, name: Name, body: bodies.Retry | None = None) -> SubmissionState:
    """After a failed or aborted run, asks the model again, under the metadata of the input that has no answer."""
    chat, body = await access.conversation(name, "submit"), body or bodies.Retry()
    if body.metadata:  # Or one person's words could run with another's rights.
        raise InvalidInput("A retry keeps the metadata of the input that it repeats. Leave it out, or submit anew.")
    if not await _has_own_input(chat):
        access.require_right("annotate", "retry an input that a fork inherited without its sender")
    return await state_of(await chat.retry(request_id=body.request_id))


async def _has_own_input(chat: Conversation) -> bool:
    if (inherited := (await chat.info()).forked_at) is None:
        return True
    async with aclosing(chat.entries(after=inherited)) as entries:
        async for entry in entries:
            if entry.kind == "user":
                return True
    return False


@router.post("/{name}/hurry")
async def hurry_run(access: RequestAccess, name: Name) -> dict[str, bool]:
    """Ends its run's pause between two requests to the model. `hurried` is false if it was in none."""
    return {"hurried": await hurry(await access.conversation(name, "submit"))}


@router.post("/{name}/reset")
async def reset(access: RequestAccess, name: Name, body: bodies.Reset | None = None) -> SubmissionState:
    chat, body = await access.conversation(name, "reset"), body or bodies.Reset()
    if body.text:  # A retry would answer it under the metadata of somebody else's input.
        access.require_right("annotate", "give a reset a text")
    metadata = await access.submission_metadata(body.metadata, chat)
    return await state_of(await chat.reset(body.text, request_id=body.request_id, metadata=metadata))


@router.post("/{name}/abort")
async def abort(access: RequestAccess, name: Name, wait: bool = True, run: str | None = None) -> ConversationInfo:
    """With `wait=false` it answers once the abort is stored, and not once the work has ended.

    With `run`, it does nothing unless that is still the conversation's run, and so it is safe to repeat.
    """
    chat = await access.conversation(name, "abort")
    await abort_during(chat, run, wait=wait)
    return await chat.info()


@router.post("/{name}/compact")
async def compact(access: RequestAccess, name: Name, body: bodies.Compaction | None = None) -> TaskInfo:
    chat = await access.conversation(name, "compact")
    if body and body.instructions:
        access.require_right("annotate", "say what a summary holds")
    return await (await chat.compact(body.instructions if body else None)).info()


@router.post("/{name}/fork")
async def fork(access: RequestAccess, name: Name, body: bodies.NewFork | None = None) -> ConversationInfo:
    """Making a named fork again finds it as it is. A name that another conversation has is refused."""
    source, body = await access.conversation(name, "fork"), body or bodies.NewFork()
    await access.require("read", source)
    if body.agent is not None:
        await access.require("configure", source)
        require_provider(access.harness, body.agent.model, body.agent.summary_model)
    elif await fork_reconfigures(source, body.at):
        access.require_right("configure", "fork under a budget, or from before a change of the agent")
        await access.require("configure", source)
    return await (await access.fork(source, body.name, at=body.at, **body.options())).info()


@router.get("/{name}/agent")
async def read_agent(access: RequestAccess, name: Name) -> dict[str, Any]:
    """With the harness's defaults."""
    return dict((await (await access.conversation(name)).agent()).to_data())


@router.patch("/{name}/agent")
async def configure(access: RequestAccess, name: Name, body: bodies.AgentBody) -> dict[str, Any]:
    """Changes the fields that the body names."""
    chat = await access.conversation(name, "configure")
    require_provider(access.harness, body.model, body.summary_model)
    await chat.configure(**body.changes())
    return dict((await chat.agent()).to_data())
