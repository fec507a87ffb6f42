"""The routes that read and change conversations."""

from contextlib import aclosing
from typing import Annotated, Any, Final

from fastapi import APIRouter, Depends, Query, Request
from pydantic import TypeAdapter, ValidationError

from ...actors import Conversation, ConversationInfo, Entry, InvalidInput, NotFound, TaskInfo
from ...actors.hosting import checked_metadata, fork_reconfigures, input_content, require_provider
from ...storage import keys
from . import bodies
from .bodies import Limit, Page, Seconds, SubmissionState, state_of
from .visit import Name, Visiting

_MOST_EXAMINED: Final = 2000
"""For one page of a listing, of which the caller may be allowed to see little."""

_OBJECT: Final = TypeAdapter(dict[str, Any])

router = APIRouter(prefix="/v1/conversations", tags=["conversations"])


@router.get("")
async def list_conversations(
    visit: Visiting,
    after: str | None = None,
    reverse: bool = False,
    limit: Limit = 100,
    parent: Annotated[str | None, Query(description="Only the subagents of this conversation.")] = None,
    metadata: Annotated[str, Query(description="A JSON object. Only those with these values.")] = "{}",
) -> Page[ConversationInfo]:
    """Oldest first, or newest with `reverse`. Pass `next` as `after`."""
    try:
        tags = _OBJECT.validate_json(metadata)
    except ValidationError:
        raise InvalidInput('The parameter metadata is a JSON object, as in {"tenant": "acme"}.') from None
    above = None if parent is None else await visit.conversation(parent)
    # The store then looks only among the caller's own, so that neither the cost nor `next` tells of the others.
    own = {} if "oversee" in visit.caller.rights else visit.caller.metadata
    if any(tags.get(key, value) != value for key, value in own.items()):
        return Page(items=[])
    items: list[ConversationInfo] = []
    examined = 0
    async for info in visit.harness.conversations(metadata={**own, **tags}, parent=above, after=after, reverse=reverse):
        if len(items) == limit or examined == _MOST_EXAMINED:
            return Page(items=items, next=after)
        after, examined = info.id, examined + 1
        if await visit.may("read", info):
            items.append(info)
    return Page(items=items)


@router.post("")
async def find_or_create_conversation(visit: Visiting, body: bodies.NewConversation) -> ConversationInfo:
    """With no name, always a new one. `agent` counts only at creation, and `metadata` that contradicts is refused."""
    if body.agent is not None:
        await visit.require("configure", name=body.name)
        require_provider(visit.harness, body.agent.model)
    return await (await visit.find_or_create(body.name, "read", **body.options())).info()


@router.get("/{name}")
async def read_conversation(visit: Visiting, name: Name) -> ConversationInfo:
    return await (await visit.conversation(name)).info()


@router.get("/{name}/idle")
async def await_idle(visit: Visiting, name: Name, wait: Seconds = 0) -> dict[str, bool]:
    """`idle` is true once it has no run and no foreground task."""
    chat = await visit.conversation(name)
    try:
        await chat.idle(wait)
    except TimeoutError:
        return {"idle": False}
    return {"idle": True}


@router.delete("/{name}", status_code=204)
async def delete_conversation(visit: Visiting, name: Name, erase: bool = False) -> None:
    """Aborts its work, and deletes it with its subagents. `erase` takes their forks too."""
    await (await visit.conversation(name, "erase" if erase else "delete")).delete(erase=erase)


@router.post("/{name}/submissions")
async def submit(visit: Visiting, name: Name, body: bodies.NewSubmission) -> SubmissionState:
    """Stores an input, and creates the conversation if this is its first."""
    # What will be refused must not leave an empty conversation behind.
    input_content(content := body.parts())
    try:
        chat = await visit.conversation(name, "submit")
    except NotFound:
        checked_metadata(await visit.signed(body.metadata, None))
        chat = await visit.find_or_create(name, "submit", {})
    metadata = await visit.signed(body.metadata, chat)
    return await state_of(
        await chat.submit(content, request_id=body.request_id, when_busy=body.when_busy, metadata=metadata)
    )


@router.get("/{name}/submissions")
async def find_submission(visit: Visiting, name: Name, request_id: str) -> SubmissionState:
    return await state_of(await (await visit.conversation(name)).submission(request_id))


async def _refuse_stray_cursor(request: Request) -> None:
    """If it were ignored, a loop over the pages would get the first one for ever."""
    for name, value in request.query_params.items():
        if name not in ("after", "before") and keys.is_id(value, "e"):
            raise InvalidInput(f"There is no parameter {name:.80}. Pass `next` as `after`, or in reverse as `before`.")


@router.get("/{name}/entries", dependencies=[Depends(_refuse_stray_cursor)])
async def list_entries(
    visit: Visiting,
    name: Name,
    after: str | None = None,
    before: str | None = None,
    reverse: bool = False,
    limit: Limit = 100,
) -> Page[Entry]:
    """Pass `next` as `after`, or with `reverse` as `before`."""
    items: list[Entry] = []
    async for entry in (await visit.conversation(name)).entries(after=after, before=before, reverse=reverse):
        if len(items) == limit:
            return Page(items=items, next=items[-1].id)
        items.append(entry)
    return Page(items=items)


@router.get("/{name}/search")
async def search_entries(
    visit: Visiting, name: Name, query: str, before: str | None = None, limit: Limit = 100
) -> Page[Entry]:
    """The entries that have all the words, newest first. Pass `next` as `before`."""
    items: list[Entry] = []
    async for entry in (await visit.conversation(name)).search(query):
        if len(items) == limit:
            return Page(items=items, next=items[-1].id)
        if before is None or entry.id < before:
            items.append(entry)
    return Page(items=items)


@router.post("/{name}/entries")
async def write_entry(visit: Visiting, name: Name, body: bodies.NewEntry) -> SubmissionState:
    """Adds an entry, and asks the model nothing."""
    chat = await visit.conversation(name, "submit")
    if body.kind.startswith("approval_"):  # Such an entry would pass for the record of somebody's decision.
        raise InvalidInput(f"Only an approval writes {body.kind} entries. Use a kind of your own.")
    # An app trusts its own kinds, and a "user" entry would speak in a run that acts for somebody else.
    if body.kind != "note" or body.data:
        visit.require_right("annotate", "write any entry but a note without data")
    metadata = await visit.signed(body.metadata, chat)
    written = chat.write(body.text, kind=body.kind, data=body.data, request_id=body.request_id, metadata=metadata)
    return await state_of(await written)


@router.post("/{name}/retry")
async def retry(visit: Visiting, name: Name, body: bodies.Retry | None = None) -> SubmissionState:
    """After a failed or aborted run, asks the model again, under the metadata of the input that has no answer."""
    chat, body = await visit.conversation(name, "submit"), body or bodies.Retry()
    if body.metadata:  # Or one person's words could run with another's rights.
        raise InvalidInput("A retry keeps the metadata of the input that it repeats. Leave it out, or submit anew.")
    if not await _has_own_input(chat):
        visit.require_right("annotate", "retry an input that a fork inherited without its sender")
    return await state_of(await chat.retry(request_id=body.request_id))


async def _has_own_input(chat: Conversation) -> bool:
    if (inherited := (await chat.info()).forked_at) is None:
        return True
    async with aclosing(chat.entries(after=inherited)) as entries:
        async for entry in entries:
            if entry.kind == "user":
                return True
    return False


@router.post("/{name}/reset")
async def reset(visit: Visiting, name: Name, body: bodies.Reset | None = None) -> SubmissionState:
    chat, body = await visit.conversation(name, "reset"), body or bodies.Reset()
    if body.text:  # A retry would answer it under the metadata of somebody else's input.
        visit.require_right("annotate", "give a reset a text")
    metadata = await visit.signed(body.metadata, chat)
    return await state_of(await chat.reset(body.text, request_id=body.request_id, metadata=metadata))


@router.post("/{name}/abort")
async def abort(visit: Visiting, name: Name, wait: bool = True) -> ConversationInfo:
    """With `wait=false` it answers once the abort is stored, and not once the work has ended."""
    chat = await visit.conversation(name, "abort")
    await chat.abort(wait=wait)
    return await chat.info()


@router.post("/{name}/compact")
async def compact(visit: Visiting, name: Name, body: bodies.Compaction | None = None) -> TaskInfo:
    chat = await visit.conversation(name, "compact")
    if body and body.instructions:
        visit.require_right("annotate", "say what a summary holds")
    return await (await chat.compact(body.instructions if body else None)).info()


@router.post("/{name}/fork")
async def fork(visit: Visiting, name: Name, body: bodies.NewFork | None = None) -> ConversationInfo:
    """Making a named fork again finds it as it is. A name that another conversation has is refused."""
    source, body = await visit.conversation(name, "fork"), body or bodies.NewFork()
    await visit.require("read", source)
    if body.agent is not None:
        await visit.require("configure", source)
        require_provider(visit.harness, body.agent.model)
    elif await fork_reconfigures(source, body.at):
        visit.require_right("configure", "fork under a budget, or from before a change of the agent")
        await visit.require("configure", source)
    return await (await visit.fork(source, body.name, at=body.at, **body.options())).info()


@router.get("/{name}/agent")
async def read_agent(visit: Visiting, name: Name) -> dict[str, Any]:
    """With the harness's defaults."""
    return dict((await (await visit.conversation(name)).agent()).to_data())


@router.patch("/{name}/agent")
async def configure(visit: Visiting, name: Name, body: bodies.AgentBody) -> dict[str, Any]:
    """Changes the fields that the body names."""
    chat = await visit.conversation(name, "configure")
    require_provider(visit.harness, body.model)
    await chat.configure(**body.changes())
    return dict((await chat.agent()).to_data())
