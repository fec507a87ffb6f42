"""What tools, hooks and phases get as `ctx`."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from datetime import timedelta
from functools import cached_property, partial
from typing import Any, Final, Generic

from typing_extensions import TypeVar

from ...storage import Json, keys
from ...storage.records import COMPACTION, MESSAGE
from ...storage.values import FrozenDict, freeze, freeze_exact
from ..conversations.attachments import files_in, images_in, load_attachments
from ..conversations.records import create_conversation, stored_agent
from ..conversations.states import new_call
from ..definitions.actors import Actor
from ..definitions.agents import Agent
from ..definitions.checks import HasId, checked_id, checked_metadata, checked_name, id_of, seconds_in
from ..definitions.config import Report
from ..definitions.documents import Document
from ..definitions.environment import Environment
from ..definitions.extension import ToolResult
from ..definitions.model import Call, ModelInfo, Request
from ..definitions.retries import RetryPolicy, checked_policy
from ..definitions.tasks import Task
from ..engine import Attempt
from ..errors import DefinitionError
from ..ledger.draft import Draft
from ..tasks.messages import Letter
from ..views.infos import Wake
from . import inputs
from .actors import ActorHandle, actor_handle
from .conversation import Conversation, find
from .handles import Submission, TaskHandle, commit_function_once, commit_once, journal_of
from .inputs import Content, Delivery, WhenBusy
from .journal import Journal
from .once import current_step, digest, key_for, once_by_key, one_conversation, own_key
from .steps import receive_signal, run_step, sleep_for
from .transaction import Transaction, as_change, kept, restored

Deps = TypeVar("Deps", default=Any)
Input = TypeVar("Input", default=Any)
State = TypeVar("State", default=Any)
Value = TypeVar("Value", default=Any)

_ONLY_READ: Final[Any] = object()
_NOT_INHERITED: Final = ("budget", "output", "tool_choice")


class Context(Generic[Deps]):
    """The context of a hook or a section, and what the other contexts share.

    Code may run again after a crash or a sleep. What takes a `key` is done once for each key; without one, `start`,
    `submit` and `call` are told apart by their target and their order within the phase, hook or call. The calls of the
    handles that it gives out are done once too. Nothing can be committed through it after its step has ended.
    """

    def __init__(self, attempt: Attempt, wake: Wake | None = None) -> None:
        self._attempt = attempt
        self.deps: Deps = attempt.engine.config.deps()
        """The app's own objects, from `Harness(deps=)`."""
        self.wake = wake
        """Why the last sleep or wait ended."""

    @property
    def task_id(self) -> str:
        """The id of the task whose code is running. In a tool, that is the call. It is the same after a restart."""
        return self._attempt.task.id

    @property
    def conversation_id(self) -> str:
        """The id of the conversation that this work belongs to."""
        return self._attempt.conversation.id

    @property
    def run_id(self) -> str | None:
        """The conversation's live run."""
        return self._attempt.conversation.run

    @property
    def agent(self) -> Agent:
        """The conversation's agent, with the harness's default for what that leaves open."""
        return self._attempt.code.agent

    @property
    def metadata(self) -> Mapping[str, Json]:
        """The conversation's, under that of the input which is being answered."""
        own = self._attempt.task.metadata
        return (
            FrozenDict({**self._attempt.conversation.metadata, **own}) if own else self._attempt.conversation.metadata
        )

    @property
    def summarizing(self) -> bool:
        """Whether the request that a hook or wrapper is asked about is for a summary."""
        return self._attempt.task.kind == COMPACTION

    @property
    def chat(self) -> Conversation:
        """The conversation that this code runs in."""
        if keys.is_home(self.conversation_id):
            raise DefinitionError(
                "An actor or a schedule runs in no conversation. Use ctx.conversation() or ctx.find()."
            )
        return Conversation(self._attempt, self.conversation_id, self._attempt.conversation.name)

    def describe(self, request: Request) -> ModelInfo:
        """What the request's provider knows of its model."""
        provider = self._attempt.engine.config.providers.get(request.provider)
        return ModelInfo() if provider is None else provider.describe(request.model)

    def now(self) -> float:
        """The harness's clock, in seconds since the epoch."""
        return self._attempt.engine.ledger.clock.now()

    def report(self, report: Report) -> None:
        """Logs it, and passes it to the harness's `on_report`. It is not stored, so a rerun reports it again."""
        self._attempt.engine.config.report(report)

    async def commit(self, change: Callable[[Transaction], Value], *, key: str | None = None) -> Value:
        """Runs `change(tx)` as one commit. With a `key`, a rerun gets its result back: JSON data or an entry."""
        run = as_change(self._attempt.engine, change, self.conversation_id, self.task_id)
        if key is None and journal_of(self._attempt) is not None:
            return await commit_function_once(self._attempt, change, run, self.conversation_id)
        if key is None:
            return await self._attempt.commit(run)

        result: Value = await restored(
            self._attempt.engine, await self._once("commit", own_key(self._attempt, key), kept(run))
        )
        return result

    async def memo(self, key: str, value: Json = _ONLY_READ) -> Json:
        """Stores a value unless the key has one, and returns the key's. With no value, only reads it, or None."""
        if value is not _ONLY_READ:
            frozen = freeze_exact(value, "The memo")
            return await self._once("memo", str(key), lambda tx: frozen)
        row = keys.memo(self.task_id, "memo", str(key))
        stored = await self._attempt.engine.ledger.read(lambda tx: tx.get(row), [row])
        return stored and stored["value"]

    async def document(self, document: Document[Value]) -> Value:
        """A private copy of the value. To change it, use `commit`."""
        return await TaskHandle(self._attempt, self.task_id).document(document)

    async def start(
        self, task: Task | str, input: Any = None, *, key: str | None = None, background: bool = False
    ) -> TaskHandle:
        """Starts a child task, or in the `background` one that belongs to the conversation and outlives an abort."""
        target = f"task {getattr(task, 'name', task)}"
        start = as_change(
            self._attempt.engine,
            lambda tx: tx.start(task, input, background=background),
            self.conversation_id,
            self.task_id,
        )
        if key is None and self._journals_calls:
            content = inputs.task_fields(self._attempt.engine, task, input)["input"]
            return TaskHandle(
                self._attempt, await commit_once(self._attempt, start, target, [content], whatever_content=True)
            )
        return TaskHandle(self._attempt, await self._once("task", key_for(self._attempt, key, target), start, target))

    async def conversation(
        self,
        *,
        key: str = "",
        agent: Agent | None = None,
        metadata: Mapping[str, Json] | None = None,
        background: bool = False,
    ) -> Conversation:
        """An empty conversation that this task owns, the same one for the same `key`.

        It inherits the conversation's metadata and its agent, except for the budget, output type and tool choice.
        One in the `background` is not aborted with this task, and does not keep it from ending.
        In a handler it is the actor's, and lasts from one message to the next.
        """
        chosen = inputs.agent_data(agent)
        given, task = checked_metadata(metadata), self._attempt.task
        letter = Letter(**task.input) if task.kind == MESSAGE else None
        actor_id = letter.actor_id if letter else None
        # With no metadata, it would be open to every caller who has none.
        inherited = {"actor": f"{letter.actor}/{letter.key}"} if letter else self._attempt.conversation.metadata
        tags = checked_metadata({**inherited, **given})

        def create(tx: Draft) -> str:
            above = stored_agent(tx, self.conversation_id)
            data = {name: value for name, value in above.items() if name not in _NOT_INHERITED} | dict(chosen)
            owner = None if background or actor_id else self.task_id
            parent = None if keys.is_home(self.conversation_id) else self.conversation_id
            created = create_conversation(tx, None, data, tags, parent=parent, owner=owner)
            created.own_metadata = tuple(given)
            return created.id

        if actor_id is not None:
            return Conversation(
                self._attempt, await self._attempt.commit(partial(_lasting, actor_id, str(key), create))
            )
        wanted = digest([chosen, given, background]) if chosen or given or background else ""
        first_wins, row = one_conversation(self._attempt, str(key), create, wanted)
        return Conversation(self._attempt, await self._attempt.commit(first_wins, needs=[row]))

    async def find(self, name: str) -> Conversation:
        """Any conversation, by name or id. Raises `NotFound`."""
        return await find(self._attempt, name)

    async def submit(
        self,
        conversation: HasId | str,
        content: Content,
        *,
        key: str | None = None,
        when_busy: WhenBusy = "follow_up",
        metadata: Mapping[str, Json] | None = None,
        deliver: Delivery | None = None,
    ) -> Submission:
        """Submits an input to any conversation: a handle, a name or an id."""
        journalled, name = key is None and self._journals_calls, f"submission {id_of(conversation)}"
        key = key_for(self._attempt, key, name)
        target = await self.find(id_of(conversation))
        row = keys.memo(self.task_id, "submission", key)
        is_rerun = await self._attempt.engine.ledger.read(lambda tx: tx.get(row), [row])
        passed = content if is_rerun else await target.screen(content, metadata=metadata)

        def submit(tx: Transaction) -> str:
            return tx.submit(
                passed, conversation=target, when_busy=when_busy, metadata=metadata, deliver=deliver, screened=True
            )

        change = as_change(self._attempt.engine, submit, None, sender=self.task_id)
        if journalled:
            return Submission(
                self._attempt, await commit_once(self._attempt, change, name, repr(content), whatever_content=True)
            )
        about = f"a submission to {target.id}" if key.startswith("=") else None
        return Submission(self._attempt, await self._once("submission", key, change, about))

    def actor(self, actor: type[Actor[Value]] | str, key: str) -> ActorHandle[Value]:
        """The handle of an actor. Its messages carry this code's metadata."""
        return actor_handle(self._attempt, self._attempt.engine.config.registry, actor, key)

    def task(self, task_id: str) -> TaskHandle:
        """Returns the handle of a task, such as one whose id you kept in a state or a document. It does no I/O."""
        return TaskHandle(self._attempt, checked_id(task_id, "t"))

    def submission(self, submission_id: str) -> Submission:
        """Returns the handle of a submission, by its id and not its request id. It does no I/O."""
        return Submission(self._attempt, checked_id(submission_id, "s"))

    def blocking(self, work: Coroutine[Any, Any, Value]) -> Value:
        """For a plain `def`, which runs in a thread: does one of the async calls, as `ctx.blocking(ctx.memo("k"))`."""
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            return asyncio.run_coroutine_threadsafe(work, self._attempt.engine.ledger.loop).result()
        work.close()
        raise DefinitionError("ctx.blocking() would stall the event loop here. In async code, use await.")

    @property
    def _journals_calls(self) -> bool:
        return journal_of(self._attempt) is not None and not self._attempt.task.numbered_calls

    async def _once(self, purpose: str, key: str, change: Callable[[Draft], Json], target: str | None = None) -> Json:
        first_wins, row = once_by_key(self._attempt, purpose, key, change, target)
        return await self._attempt.commit(first_wins, needs=[row])


class ToolContext(Context[Deps]):
    """The context of a tool, and of the hooks and wrappers around its call."""

    def __init__(self, attempt: Attempt, wake: Wake | None, printer: Callable[[str], None]) -> None:
        super().__init__(attempt, wake)
        self._printer = printer
        self.call_id: str = attempt.task.input["id"]

    @property
    def idempotency_key(self) -> str:
        """Random, stored with the call, and the same in every rerun. Give it to the outside system."""
        return str(self._attempt.task.key)

    @cached_property
    def environment(self) -> Environment | None:
        """Files and commands in the agent's directory, if the harness was given `environment=`."""
        build = self._attempt.engine.config.environment
        return None if build is None else build(self.agent.directory)

    def print(self, text: str) -> None:
        """Streams output, from any thread. It is the result if the tool returns None, and is kept if it fails."""
        self._printer(str(text))

    async def call(
        self, name: str, arguments: Mapping[str, Json] | None = None, *, key: str | None = None
    ) -> ToolResult:
        """Calls another of the agent's tools as a durable child, with its hooks but with no transcript entry."""
        call = Call(getattr(name, "name", name), freeze(arguments or {}, "The arguments"))

        def start(tx: Draft) -> str:
            return self._attempt.engine.tree.create(tx, new_call(tx, tx.task(self.task_id), call)).id

        child = await self._once("call", key_for(self._attempt, key, f"call {call.name}"), start, f"call {call.name}")
        ended = await TaskHandle(self._attempt, child).wait()
        result = await load_attachments(self._attempt.engine.ledger, ended.result)
        return ToolResult(
            result["text"],
            details=result.get("details"),
            images=images_in(result),
            files=files_in(result),
            error=result.get("error"),
        )


class TaskContext(Context[Deps], Generic[Deps, Input, State]):
    """The context of a task's function, phase or abort handler, and of an actor's handler.

    `input` and `state` are private copies.
    """

    def __init__(self, attempt: Attempt, wake: Wake | None, input: Input, state: State) -> None:
        super().__init__(attempt, wake)
        self.input = input
        self.state = state
        """The last checkpoint. None before the first."""

    @property
    def phase(self) -> str | None:
        """The name of the phase that is running, or in an abort handler the one that was reached."""
        return self._attempt.task.phase

    @property
    def idempotency_key(self) -> str:
        """Random, and the same in every rerun. Inside a step it is that step's own, and otherwise the task's."""
        step = current_step.get()
        return str(self._attempt.task.key) if step is None else step.idempotency_key

    async def step(
        self,
        function: Callable[..., Awaitable[Value]] | Callable[..., Value],
        /,
        *args: Any,
        key: str | None = None,
        retry: RetryPolicy | None = None,
        **kwargs: Any,
    ) -> Value:
        """Calls a plain or async function, and stores its result or its failure. A rerun gets that back.

        The function's return type says how the result is stored. A step is recognized by the function's name and
        arguments, or by its `key` alone. One that a crash cuts off runs again, with the same `idempotency_key`.
        """
        result: Value = await run_step(self._journal(), function, args, kwargs, key, checked_policy("ctx.step", retry))
        return result

    async def sleep(self, seconds: float | timedelta) -> None:
        """Waits, across restarts too. Meanwhile the task is parked, and holds no memory."""
        await sleep_for(self._journal(), seconds_in("A sleep", seconds, -math.inf) or 0)

    async def receive(self, name: str, timeout: float | timedelta | None = None) -> Json:
        """Parks until the task has a signal of this name, and returns its value. Raises `TimeoutError`."""
        return await receive_signal(
            self._journal(), checked_name(name, "A signal's name"), seconds_in("A timeout", timeout)
        )

    def _journal(self) -> Journal:
        if (journal := journal_of(self._attempt)) is None:
            raise DefinitionError("A step cannot take steps, sleep or receive. Do that in the task's own function.")
        return journal


def _lasting(actor_id: str, key: str, create: Callable[[Draft], str], tx: Draft) -> str:
    """An actor's conversation. If it was deleted or pruned, the actor gets a new one."""
    row = keys.memo(actor_id, "conversation", key)
    found = (memo := tx.get(row)) and tx.get(keys.conversation(memo["value"]))
    if not found or found.deleted:
        tx.put(row, memo := {"value": create(tx)})
    return str(memo["value"])
