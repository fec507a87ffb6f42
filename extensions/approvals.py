"""Chosen tools wait for a person, for as long as it takes and across restarts."""

import inspect
import json
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from datetime import timedelta
from typing import Any, Final, Literal, cast

from ..actors import (
    Block,
    Call,
    ConversationLike,
    DefinitionError,
    Document,
    Extension,
    Harness,
    HarnessLike,
    InvalidInput,
    Json,
    NotFound,
    Sleep,
    Task,
    TaskInfo,
    Tool,
    ToolContext,
    ToolResult,
    Transaction,
)

_SIGNAL: Final = "approval"


@dataclass(frozen=True, slots=True, kw_only=True)
class Approval:
    """A call that waits for an answer."""

    id: str
    """The call's task."""
    conversation_id: str
    call_id: str
    tool: str
    arguments: Mapping[str, Json]
    requested: float
    deadline: float | None
    warning: str | None = None
    """If its subagent was restarted after a person had decided on a call of this tool: what was decided. Show it."""


@dataclass(frozen=True, slots=True)
class Decision:
    """What became of a request for approval: who allowed or denied the call and why, or that it expired."""

    verdict: Literal["allowed", "denied", "expired"]
    by: str | None = None
    reason: str = ""
    arguments: dict[str, Any] | None = None
    """What the call runs with, if the person edited it."""


@dataclass(frozen=True, slots=True)
class Receipt:
    """What came of an answer. Only an "accepted" one changed anything."""

    status: Literal["accepted", "duplicate", "conflict", "late"]
    """ "duplicate" and "conflict": it was answered before, alike or otherwise. "late": it expired or was aborted."""
    decision: Decision | None
    """The one that stands."""


@dataclass
class _Record:
    decision: Decision | None = None


_RECORD: Final = Document("approvals.record", _Record, scope="task")


@dataclass
class Decisions:
    """What people decided for a subagent that may be restarted, and below it. Each is a tool's name and a sentence."""

    kept: bool = False
    before_restart: list[tuple[str, str]] = field(default_factory=list)
    since: list[tuple[str, str]] = field(default_factory=list)


DECISIONS: Final = Document("approvals.decisions", Decisions, fork="initial")
MOST_DECISIONS: Final = 100
_LONGEST_ARGUMENTS: Final = 500


class ApprovalRelay(ABC):
    """Stands for a harness elsewhere, which lists and answers the approvals. A `Client` is one."""

    @abstractmethod
    async def _pending_approvals(self, below: ConversationLike | str | None) -> list[Approval]: ...
    @abstractmethod
    async def _answer_approval(self, approval_id: str, decision: Decision) -> Receipt: ...


class Approvals(Extension):
    """Holds each call of `tools` ("*" for all) until `allow` or `deny`. These and `pending` take a harness or a client.

    Args:
        when: `when(ctx, call)`, plain or async, narrows which of those calls are held. A plain one must not block.
        timeout: Seconds after which a call that nobody answered is blocked.
        notify: A task to start in the commit that holds a call. Its input is the `Approval`.
    """

    def __init__(
        self,
        tools: Iterable[Tool | str] | Literal["*"],
        *,
        when: Callable[[ToolContext, Call], bool | Awaitable[bool]] | None = None,
        timeout: float | timedelta | None = None,
        notify: Task | None = None,
    ) -> None:
        if isinstance(tools, Tool) or (isinstance(tools, str) and tools != "*"):
            raise DefinitionError(
                f'Approvals takes a list of tools, or "*". Write [{getattr(tools, "name", tools)!r}].'
            )
        tools = list(tools)
        self._named = {each for each in tools if isinstance(each, str)} - {"*"}
        self._held = {each.name if isinstance(each, Tool) else each for each in tools}
        if not all(isinstance(name, str) for name in self._held):
            raise DefinitionError("Approvals takes tools or their names. Decorate a plain function with @tool first.")
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        if seconds is not None and not (isinstance(seconds, int | float) and seconds > 0):
            raise DefinitionError(f"The timeout of Approvals is a number of seconds above 0, not {timeout!r}.")
        if when is not None and not callable(when):
            raise DefinitionError(f"Approvals: when is a function, as in lambda ctx, call: True, not {when!r:.80}.")
        if not isinstance(notify, Task | None):
            raise DefinitionError(
                "Approvals: notify is a task, so that a crash cannot lose it. Decorate it with @task."
            )
        self._when, self._timeout, self._notify = when, seconds, notify
        tasks = [] if notify is None else [notify]
        super().__init__(
            "approvals", tasks=tasks, before_tool={"hold": self._hold}, after_tool=self._mention_edit, mandatory=True
        )

    async def open(self, harness: Harness[Any]) -> None:
        installed = {each.name for extension in harness.extensions.values() for each in extension.tools}
        if unknown := sorted(self._named - installed):
            raise DefinitionError(
                f"Approvals names tools that are not installed: {', '.join(unknown)}. Correct the names. "
                'For a tool that comes later, pass the tool itself, or hold "*" and narrow that with when=.'
            )

    @staticmethod
    async def pending(harness: HarnessLike, below: ConversationLike | str | None = None) -> list[Approval]:
        """What waits, oldest first: in the whole harness, or in a conversation and all its subagents."""
        if isinstance(harness, ApprovalRelay):
            return await harness._pending_approvals(below)
        found = [each async for each in Approvals.each_pending(cast(Harness[Any], harness), below)]
        return sorted(found, key=lambda each: each.requested)

    @staticmethod
    async def each_pending(
        harness: Harness[Any],
        below: ConversationLike | str | None = None,
        *,
        metadata: Mapping[str, Json] | None = None,
        after: str | None = None,
    ) -> AsyncIterator[Approval]:
        """What `pending` lists, but read as it is asked for, in the order of the ids that follow `after`."""
        async for task in harness.sleeping(_SIGNAL, below=below, metadata=metadata, after=after):
            if approval := _approval_of(task):
                yield approval

    @staticmethod
    async def decision(harness: Harness[Any], approval: Approval | str) -> Decision | None:
        """Who decided what. None while the call waits, and if it was aborted first."""
        task = await harness.task(approval.id if isinstance(approval, Approval) else approval)
        return (await task.document(_RECORD)).decision

    @staticmethod
    async def allow(
        harness: HarnessLike,
        approval: Approval | str,
        *,
        arguments: Mapping[str, Json] | None = None,
        by: str | None = None,
        reason: str = "",
    ) -> Receipt:
        """Lets the call run. `arguments` replace all of the model's; unfit ones raise, and leave the call pending."""
        if not isinstance(arguments, Mapping | None):
            raise InvalidInput(f"The edited arguments are a dict, not {arguments!r:.80}.")
        edited = None if arguments is None else dict(arguments)
        return await _answer(harness, approval, Decision("allowed", by, reason, edited))

    @staticmethod
    async def deny(
        harness: HarnessLike, approval: Approval | str, *, by: str | None = None, reason: str = ""
    ) -> Receipt:
        """Blocks the call. The model is told the reason."""
        return await _answer(harness, approval, Decision("denied", by, reason))

    def _covers(self, call: Call) -> bool:
        return call.name in self._held or "*" in self._held

    async def _hold(self, ctx: ToolContext, call: Call) -> Block | Sleep | Mapping[str, Json] | None:
        # A call that was held stays so until it is answered, even if its tool has since left the list.
        if ctx.wake is not None:
            return await _after_wake(ctx, call)
        if not self._covers(call):
            return None
        wanted = True if self._when is None else self._when(ctx, call)
        wanted = await wanted if inspect.isawaitable(wanted) else wanted
        if wanted is None:  # A missing `return` must not let the call through.
            raise DefinitionError("Approvals: when returned None, and must return True or False.")
        if not wanted:
            return None
        assert not isinstance(call.arguments, str)
        now = ctx.now()
        deadline = None if self._timeout is None else now + self._timeout
        held = Approval(
            id=ctx.task_id,
            conversation_id=ctx.conversation_id,
            call_id=call.id,
            tool=call.name,
            arguments=call.arguments,
            requested=now,
            deadline=deadline,
            warning=await _warning(ctx, call),
        )
        warned = {} if held.warning is None else {"warning": held.warning}

        def announce(tx: Transaction) -> None:
            data = {"approval": held.id, "call": call.id, "tool": call.name, "arguments": held.arguments} | warned
            tx.append(
                f"{call.name}: waiting for approval", kind="approval_request", data={**data, "deadline": deadline}
            )
            if self._notify is not None:
                tx.start(self._notify, {each.name: getattr(held, each.name) for each in fields(held)}, background=True)

        return Sleep(self._timeout, signal=_SIGNAL, details={"approval_requested": now, **warned}, commit=announce)

    async def _mention_edit(self, ctx: ToolContext, call: Call, result: ToolResult) -> str | None:
        """The transcript keeps the model's own arguments, so without this it would misreport what was done."""
        decision = (await ctx.document(_RECORD)).decision if self._covers(call) else None
        if decision is None or decision.arguments is None:
            return None
        edited = json.dumps(decision.arguments, ensure_ascii=False)
        return f"[A person changed the arguments to {edited}.]\n{result.text or ''}"


async def _after_wake(ctx: ToolContext, call: Call) -> Block | Sleep | Mapping[str, Json] | None:
    assert ctx.wake is not None
    if ctx.wake.reason == "deadline":
        await ctx.commit(
            lambda tx: _record(tx, tx.task(ctx.task_id), Decision("expired"), ()), key="approvals: expired"
        )
        return Block("Nobody approved it in time.")
    # The record decides, so a bare signal of the same name approves nothing.
    decision = (await ctx.document(_RECORD)).decision
    if decision is None:
        return Block("It was woken without a person's decision.")
    return decision.arguments if decision.verdict == "allowed" else Block(f"A person denied it. {decision.reason}")


def _approval_of(task: TaskInfo) -> Approval | None:
    sleep = task.sleep or {}
    details = sleep.get("details")
    if not isinstance(details, Mapping) or "approval_requested" not in details:
        return None
    call, requested = task.input, details["approval_requested"]
    return Approval(
        id=task.id,
        conversation_id=task.conversation_id,
        call_id=call["id"],
        tool=call["name"],
        arguments=call["arguments"],
        requested=requested,
        deadline=sleep.get("until"),
        warning=details.get("warning"),
    )


async def _answer(harness: HarnessLike, approval: Approval | str, decision: Decision) -> Receipt:
    if not isinstance(decision.by, str | None) or not isinstance(decision.reason, str):
        raise InvalidInput("`by` and `reason` are strings.")
    approval_id = approval.id if isinstance(approval, Approval) else approval
    if isinstance(harness, ApprovalRelay):
        return await harness._answer_approval(approval_id, decision)
    harness = cast(Harness[Any], harness)
    handle = await harness.task(approval_id)
    if decision.arguments is not None and (held := _approval_of(await handle.info())):
        await _check_arguments(harness, held, decision.arguments)

    def answer(tx: Transaction) -> Receipt:
        task, earlier = tx.task(handle.id), tx.document(_RECORD, handle.id).decision
        if earlier is not None:
            alike = replace(earlier, by=decision.by, reason=decision.reason) == decision
            return Receipt("late" if earlier.verdict == "expired" else "duplicate" if alike else "conflict", earlier)
        if _approval_of(task) is None:
            if task.kind != "repertory.tool":
                raise NotFound(f"{task.id} is not a call that was held for approval. Use an id from pending().")
            return Receipt("late", None)
        above = list(_lineage(tx, task.conversation_id))
        if tx.signal(task.id, _SIGNAL) != "delivered":
            return Receipt("late", None)
        _record(tx, task, decision, above)
        return Receipt("accepted", decision)

    return await harness.commit(answer)


def _lineage(tx: Transaction, conversation_id: str | None) -> Iterator[str]:
    while conversation_id is not None:
        yield conversation_id
        conversation_id = tx.conversation(conversation_id).parent_id


async def _warning(ctx: ToolContext, call: Call) -> str | None:
    earlier: list[str] = []
    above: str | None = ctx.conversation_id
    while above is not None:
        chat = await ctx.find(above)
        earlier += [text for tool, text in (await chat.document(DECISIONS)).before_restart if tool == call.name]
        above = (await chat.info()).parent_id
    return f"This may be a repeat. Before its subagent was restarted, {'; '.join(earlier)}." if earlier else None


def _record(tx: Transaction, task: TaskInfo, decision: Decision, above: Iterable[str]) -> None:
    for each in above:
        if (decisions := tx.document(DECISIONS, each)).kept:
            tool, given = (
                task.input["name"],
                task.input["arguments"] if decision.arguments is None else decision.arguments,
            )
            shown = json.dumps(given, ensure_ascii=False)[:_LONGEST_ARGUMENTS]
            decisions.since = [*decisions.since, (tool, f"{tool} {shown} was {decision.verdict}")][-MOST_DECISIONS:]
    tx.set_document(_RECORD, _Record(decision), task.id)
    data = {"approval": task.id, "call": task.input["id"], "tool": task.input["name"], **asdict(decision)}
    data["asked"] = task.input["arguments"]
    text = f"{task.input['name']}: {decision.verdict}" + (f" by {decision.by}" if decision.by else "")
    tx.append(text, kind="approval_decision", data=data, conversation=task.conversation_id)


async def _check_arguments(harness: Harness[Any], held: Approval, arguments: Mapping[str, Json]) -> None:
    agent, installed = await (await harness.conversation(held.conversation_id)).agent(), harness.extensions
    names = installed if agent.extensions is None else map(str, agent.extensions)
    selected = [installed[name] for name in names if name in installed and not installed[name].mandatory]
    selected += [each for each in installed.values() if each.mandatory]
    tool = {each.name: each for extension in selected for each in extension.tools}.get(held.tool)
    if tool is not None:
        try:
            tool.bind(None, arguments)
        except InvalidInput as error:  # Any other is a fault of the app's, whose text is not for an approver.
            raise InvalidInput(
                f"The edited arguments do not fit {held.tool}, and the call is still pending: {error}"
            ) from None
