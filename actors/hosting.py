"""What the programs in `hosts/` need beyond the public names. They import nothing else of the kernel's."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal

from ..storage import Entry, Json, Storage, keys
from ..storage.records import TOOL_CALL, SubmissionRecord, decode
from .api.actors import actor_name, message_to, state_data
from .api.conversation import Conversation
from .api.histories import checked_history
from .api.inputs import Content, WhenBusy, agent_data, input_content
from .api.on_call import OnCall
from .api.operating import GONE
from .api.protocols import ROOT
from .api.selections import MOST_AT_ONCE, Acted, Order, act_on_all, ids_in_turn, narrowed
from .conversations.attachments import attachments_data, files_in, images_in
from .conversations.records import AGENT, ancestors, in_transcript, lineage, stored_agent
from .definitions.actors import Actor
from .definitions.agents import Budget, models_in
from .definitions.checks import (
    HasId,
    checked_id,
    checked_metadata,
    checked_name,
    checked_request_id,
    id_of,
    require_number,
    seconds_in,
)
from .definitions.cluster import Partitions, Placement
from .definitions.documents import HARNESS
from .errors import InvalidInput
from .harness import Harness
from .ledger.documents import read_document, read_document_as_of
from .ledger.draft import Draft
from .opening import close_all
from .runs.invocation import Invoker
from .runs.relays import answer_partition
from .tasks.messages import MADE_UP, handler_failed, or_made_up, reply_pruned
from .tasks.waits import SignalResult
from .views import finding
from .views.conversation import WINDOW
from .views.filters import Filter, Subject
from .views.finding import activity_cursor
from .views.infos import ConversationInfo
from .views.listing import tasks_under
from .views.projection import as_data
from .views.summaries import RunInfo
from .views.timeline import find_run
from .views.usage import Sums, UsageQuery
from .views.watch import pausing
from .workers.process_groups import ParentPipe, die_with_parent, kill_group

if TYPE_CHECKING:
    from .workers.service import WorkerService
else:

    def __getattr__(name: str) -> object:
        if name != "WorkerService":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return import_module(".workers.service", __package__).WorkerService  # Only `repertory worker` pays for it.


__all__ = [  # The client takes the same arguments as the local handles, and checks them alike.
    "GONE",
    "MADE_UP",
    "MOST_AT_ONCE",
    "ROOT",
    "WINDOW",
    "Content",
    "Filter",
    "HasId",
    "OnCall",
    "Order",
    "ParentPipe",
    "Partitions",
    "Placement",
    "SignalResult",
    "Subject",
    "Sums",
    "UsageQuery",
    "WhenBusy",
    "WorkerService",
    "abort_during",
    "activity_cursor",
    "actor_name",
    "agent_data",
    "as_data",
    "attachments_data",
    "checked_history",
    "checked_id",
    "checked_metadata",
    "checked_name",
    "checked_request_id",
    "die_with_parent",
    "files_in",
    "handler_failed",
    "id_of",
    "ids_in_turn",
    "images_in",
    "input_content",
    "kill_group",
    "message_to",
    "narrowed",
    "or_made_up",
    "pausing",
    "reply_pruned",
    "require_number",
    "seconds_in",
    "state_data",
]  # fmt: skip


def harness_to(mode: Literal["edit", "read"], storage: Storage, partition: int | None = None) -> Harness[Any]:
    """A harness that recovers and runs nothing. To read, it wants a read-only store, and sees one snapshot of it."""
    harness: Harness[Any] = Harness(storage)
    harness._config = replace(harness._config, mode=mode, partition=partition)
    return harness


def storage_of(harness: Harness[Any]) -> Storage:
    return harness._config.storage


def require_provider(harness: Harness[Any], *choices: str | Sequence[str] | None) -> None:
    """The choice is stored, so a slip would leave the conversation unable to answer anybody."""
    providers = harness._config.providers
    for model in (each for choice in choices for each in models_in(choice)):
        if model.partition("/")[0] not in providers:
            raise InvalidInput(
                f"The app has no provider for {model:.200}. Write provider/model, with one that it has: "
                f"{', '.join(providers) or 'none'}."
            )


def installed_actors(harness: Harness[Any]) -> list[type[Actor[Any]]]:
    return list(harness._config.registry.actors.values())


def shown_errors_of(harness: Harness[Any]) -> tuple[type[BaseException], ...]:
    return harness._config.shown_errors


def conceal(harness: Harness[Any], error: BaseException, reference: str) -> str:
    """An unexpected error as a caller may see it. Even the kernel's own may then tell of another tenant."""
    return harness._config.conceal(error, reference, shown=())


async def fork_reconfigures(source: Conversation, at: str | None) -> bool:
    """Whether the fork could use what its source cannot: the agent of an earlier time, or a budget afresh."""

    def read(tx: Draft) -> bool:
        record = tx.conversation(source.id)
        budgets = [source._engine.code_of(tx, each.id).agent.budget for each in (record, *ancestors(tx, record))]
        if any(each not in (None, Budget()) for each in budgets):
            return True
        if at is None or not in_transcript(tx, record, checked_id(at, "e")):
            return False
        past = read_document_as_of(tx, keys.conversation_of(at), AGENT, tx.entry(at).seq)
        return bool((past.value if past else {}) != stored_agent(tx, source.id))

    return await source._read(read)


def by_activity(
    harness: Harness[Any], metadata: Mapping[str, Json], after: str | None
) -> AsyncIterator[ConversationInfo]:
    """The conversations with these values that are no subagents, latest first. `after` is an `activity_cursor`."""
    return finding.by_activity(harness._engine().ledger, metadata, after)


def newest_matches(harness: Harness[Any], conversation_ids: Sequence[str], query: str) -> AsyncIterator[Entry]:
    """Of each of these conversations, from the newest, its last own entry that has all the words."""
    return finding.newest_matches(harness._engine().ledger, conversation_ids, query)


async def hurry(chat: Conversation) -> bool:
    """Ends the pause that its run makes between two requests to the model. False if it is in none."""

    def wake(tx: Draft) -> bool:
        run_id = tx.conversation(chat.id).run
        if run_id is None or "until" not in (tx.task(run_id).sleep or {}):
            return False
        chat._engine.tree.wake(tx, tx.edit_task(run_id), {"reason": "deadline", "until": tx.now})
        return True

    return await chat._engine.ledger.commit(wake)


async def abort_during(chat: Conversation, run_id: str | None, *, wait: bool) -> None:
    """As `chat.abort`. With a run's id, it does nothing unless that is still the conversation's run."""
    await chat._abort(None if run_id is None else checked_id(run_id, "t"), wait)


async def stored_document(harness: Harness[Any], conversation_id: str | None, name: str) -> dict[str, Json]:
    """The public API reads a document through its definition, which is code. A request has only a name."""
    found = await harness._engine().ledger.read(lambda tx: read_document(tx, conversation_id or HARNESS, name))
    return {"value": found and found.value, "version": found and found.version}


async def submissions_of(chat: Conversation) -> list[SubmissionRecord]:
    """Its own, and all those of the conversations whose entries it inherited."""
    ledger, found = chat._engine.ledger, list[SubmissionRecord]()
    for author, _ in await chat._read(lambda tx: list(lineage(tx, tx.conversation(chat.id)))):
        prefix = keys.members("submission", "s", author)
        start = prefix
        while page := await ledger.scan(start, keys.end_of(prefix), 500):
            found += [decode(key, body) for key, body in page]
            start = keys.just_after(page[-1][0])
    return found


def now_of(harness: Harness[Any]) -> float:
    return harness._now()


def history(host: OnCall, wanted: Filter) -> AsyncIterator[Any]:
    """Any of the listings, by a filter that is data."""
    return host._list(wanted)


async def act_on(host: OnCall, order: Order, ids: Sequence[str]) -> Acted:
    return await act_on_all(host._act, order, ids)


async def run_info(harness: Harness[Any], run_id: str) -> RunInfo:
    return (await find_run(harness._engine(), checked_id(run_id, "t")))[1]


async def agent_as_of(chat: Conversation, entry: Entry) -> Json:
    """The fields that the conversation's own agent had set when the entry was stored."""
    past = await chat._read(lambda tx: read_document_as_of(tx, entry.conversation_id, AGENT, entry.seq))
    return past.value if past else {}


def partition_harness(app: Harness[Any], storage: Storage, partition: int, others: Partitions) -> Harness[Any]:
    """A harness for one partition of a cluster, with the app's code and subscribers. Open it inside `divided`."""
    harness: Harness[Any] = Harness(storage, close_grace=app._close_grace)
    harness._app, harness._config = app, replace(app._config, storage=storage, partition=partition, partitions=others)
    return harness


async def answer_peer(harness: Harness[Any], request: Json) -> Json:
    """What this partition says to a request that another made with `Partitions.call`."""
    return await answer_partition(harness._engine(), request)


@asynccontextmanager
async def divided(app: Harness[Any]) -> AsyncIterator[None]:
    """Keeps the app's extensions, providers and workers open while its partitions come and go."""
    if app.is_open or app._is_divided:
        raise InvalidInput("This harness is open already. A cluster's member opens it by itself.")
    app._is_divided, invoker = True, Invoker(app._config.workers)
    try:
        await app._open_code()
        await invoker.pool().listen()
        yield
    finally:
        app._is_divided = False
        await close_all([invoker.close, app._close_code])


def poison(harness: Harness[Any], cause: BaseException) -> None:
    """Stops all its work at once."""
    if harness.is_open:
        harness._engine().ledger.poison(cause)


async def running_calls(harness: Harness[Any]) -> frozenset[str]:
    """The tool calls that a close would cut off. One that waits for a worker has not begun."""
    engine = harness._engine()
    ready = tasks_under(engine.ledger, keys.READY)
    calls = frozenset([task.id async for task in ready if task.kind == TOOL_CALL and task.status == "running"])
    return calls.difference(engine.holds.queued)
