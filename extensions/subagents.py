"""Tools with which a model hands jobs to other agents, each in a conversation of its own."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Final

from ..actors import (
    Agent,
    Answer,
    Context,
    Conversation,
    DefinitionError,
    Document,
    Done,
    Extension,
    NotFound,
    Report,
    Request,
    Sleep,
    Task,
    TaskContext,
    ToolContext,
    ToolError,
    ToolResult,
    Transaction,
    tool,
)
from .supervisors import RestartPolicy
from .supervisors.fresh_starts import fresh_start


@dataclass(frozen=True, slots=True)
class Role:
    """A kind of subagent. What its `agent` leaves open is inherited from the conversation that starts it."""

    name: str
    description: str
    """Tells the model when to choose it."""
    agent: Agent = field(default_factory=Agent)
    restart: RestartPolicy | None = None
    """With one, a job whose run fails begins again in a fresh conversation. All of one job's restarts count."""

    def __post_init__(self) -> None:
        if not isinstance(self.restart, RestartPolicy | None):
            raise DefinitionError(
                f"Role {self.name}: restart is written as in RestartPolicy(restarts=2), not {self.restart!r:.80}."
            )


@dataclass
class _Member:
    conversation: str
    role: str
    unreported: list[str] = field(default_factory=list)
    """The submissions whose end the parent has yet to hear of."""
    latest: str | None = None
    first_job: str | None = None
    """If its role can be restarted. This and the next are what a fresh conversation is told."""
    texts: dict[str, str] = field(default_factory=dict)
    """Of the unreported submissions."""
    redo: list[str] = field(default_factory=list)
    """While it waits for a restart: the messages that it has yet to answer."""
    restarts: int = 0
    """Since its last report."""


@dataclass
class _Roster:
    delegating: list[str] = field(default_factory=list)
    """The tasks of `delegate` calls. Those that have ended are dropped at the next count."""
    background: dict[str, _Member] = field(default_factory=dict)


@dataclass
class _Sender:
    parent: str
    name: str


@dataclass
class _Restart:
    name: str
    failed: str
    """The submission that got no answer."""
    wait: float
    metadata: dict[str, Any]


@dataclass
class _Delegation:
    failed: list[str] = field(default_factory=list)
    """The conversations of the tries so far."""


_DELEGATION: Final = Document("subagents.delegation", _Delegation, scope="task")
_ROSTER: Final = Document("subagents.roster", _Roster, fork="initial")
_GENERAL: Final = Role("general", "Has the same instructions and tools as you.")
_EXCERPT: Final = 500
_REPORT: Final = "[Report from your subagent "
_FIRST_JOB_DONE: Final = "[Your first job is dealt with, and is quoted only as background: {}]\n\n"
_MOST_REPORTS_IN_A_ROW: Final = 100
_WORTH_A_RESTART: Final = (
    "model_error",
    "turn_limit",
    "repeated_failure",
    "invalid_output",
    "faulted",
    "restart_limit",
)
"""Not a spent budget, a guard's failure or an abort: those are meant to stop the work."""


class Subagents(Extension):
    """Gives the model `delegate` and, for a conversation that is no subagent itself, four tools for background work.

    Args:
        roles: What the model chooses from. The first is the default.
        max_depth: How many levels of subagents there may be below a conversation.
        max_children: How many subagents of one conversation may work at once.
        background: With False, only `delegate` is offered.
        deliver: As in `Conversation.submit`, for the reports that background subagents submit to their parent.
    """

    def __init__(
        self,
        roles: Iterable[Role] = (),
        *,
        max_depth: int = 3,
        max_children: int = 8,
        background: bool = True,
        deliver: Task | tuple[Task, Any] | None = None,
    ) -> None:
        if isinstance(roles, Role):
            raise DefinitionError(f"Subagents takes a list of roles. Put {roles.name!r} in one: Subagents([role]).")
        given = list(roles) or [_GENERAL]
        if not all(isinstance(each, Role) and isinstance(each.agent, Agent) for each in given):
            raise DefinitionError(
                'Subagents takes a list of roles, as in [Role("reader", "Reads files.", Agent(...))].'
            )
        self._roles = {each.name: each for each in given}
        if len(self._roles) < len(given):
            raise DefinitionError("Two roles of Subagents have the same name. Rename one.")
        for name, limit in (("max_depth", max_depth), ("max_children", max_children)):
            if type(limit) is not int or limit < 1:
                raise DefinitionError(f"Subagents: {name} must be a whole number of at least 1, not {limit!r}.")
        self._max_depth, self._max_children, self._deliver = max_depth, max_children, deliver

        self._report_task = Task("subagents.report", input=_Sender)
        self._report_task.phase(self._report)
        self._restart_task = Task("subagents.restart", input=_Restart)
        self._restart_task.phase(self._restart)
        delivery = [deliver[0] if isinstance(deliver, tuple) else deliver] if deliver else []
        menu = "".join(f"\n- {each.name}: {each.description}" for each in given)
        delegate = tool(self._delegate, name="delegate", replay="safe")
        spawn = tool(self._spawn, name="spawn_subagent", replay="safe")
        delegate, spawn = (replace(each, description=f"{each.description}\nRoles:{menu}") for each in (delegate, spawn))
        self._background_tools = [
            spawn,
            tool(self._message, name="message_subagent", replay="safe"),
            tool(self._list, name="list_subagents", replay="safe"),
            tool(self._stop, name="stop_subagent", replay="safe"),
        ]
        super().__init__(
            "subagents",
            tools=[delegate, *(self._background_tools if background else ())],
            tasks=[self._report_task, self._restart_task, *delivery],
            before_request=self._hide_what_would_be_refused,
        )

    async def _delegate(self, ctx: ToolContext, job: str, role: str = "") -> ToolResult | Sleep:
        """Hand a job to a subagent, and wait for its answer. Several calls at once work in parallel.

        Args:
            job: All that the subagent needs to know. It sees nothing of this conversation.
            role: By default, the first.
        """
        if ctx.wake is not None and ctx.wake.reason == "submission":
            return await self._after_delegation(ctx, ctx.wake.value, role)
        chosen = self._role(role, job)

        def take_place(tx: Transaction) -> None:
            if tx.conversation().depth >= self._max_depth:
                raise ToolError(f"Subagents may be {self._max_depth} deep, and you are. Do the job yourself.")
            self._roster_with_room(tx).delegating.append(ctx.task_id)

        await ctx.commit(take_place, key="place")
        failed = [] if ctx.wake is None else (await ctx.document(_DELEGATION)).failed
        key = f" {len(failed)}" if failed else ""
        child, note = await _conversation_for(ctx, chosen, failed[-1] if failed else None, key)
        submission = await ctx.submit(child, job + note, key=f"job{key}")
        return Sleep(submission=submission, details={"subagent": child.id, "role": chosen.name})

    async def _after_delegation(self, ctx: ToolContext, answer: Answer, role: str) -> ToolResult | Sleep:
        child_id, role = ctx.submission(answer.submission_id).conversation_id, role or next(iter(self._roles))
        restarts = 0 if answer.status == "done" else len((await ctx.document(_DELEGATION)).failed)
        if (wait := self._backoff(role, answer, restarts)) is not None:
            _report_restart(ctx, role, answer, wait)
            return Sleep(wait, commit=lambda tx: tx.document(_DELEGATION).failed.append(child_id))
        error = None if answer.status == "done" else "tool_error"
        return ToolResult(_outcome(answer, restarts), details={"conversation": child_id}, error=error)

    async def _spawn(self, ctx: ToolContext, name: str, job: str, role: str = "") -> ToolResult:
        """Start a subagent in the background, and go on at once. Its answer will reach you as a message.

        Args:
            name: A new, short name, by which to message or stop it.
            job: All that the subagent needs to know. It sees nothing of this conversation.
            role: By default, the first.
        """
        chosen = self._role(role, job)

        def check(tx: Transaction) -> None:
            # A subagent's caller is gone by the time that a report would come.
            if tx.conversation().depth:
                raise ToolError("A subagent cannot start background subagents. Use delegate.")
            if name in self._roster_with_room(tx).background:
                raise ToolError(f"You have a subagent named {name!r} already. Message it, or choose another name.")

        def enrol(tx: Transaction) -> None:
            check(tx)
            tx.document(_ROSTER).background[name] = _Member(
                child.id, chosen.name, first_job=job if chosen.restart else None
            )
            self._send(tx, ctx, name, job)

        await _require_a_user(ctx)
        await ctx.commit(check, key="check")  # So that a refusal leaves no empty conversation behind.
        child, _ = await _conversation_for(ctx, chosen, None, "", background=True)
        await ctx.commit(enrol, key="enrol")
        return ToolResult(f"Started {name}. It will report back when it is done.", details={"conversation": child.id})

    async def _message(self, ctx: ToolContext, name: str, message: str) -> str:
        """Send a message to a background subagent: a correction while it works, or a further job after that."""
        if not message.strip():
            raise ToolError("The message is blank.")

        def send(tx: Transaction) -> None:
            if not _is_working(tx, _member(tx, name)):
                self._roster_with_room(tx)
            self._send(tx, ctx, name, message)

        await _require_a_user(ctx)
        await ctx.commit(send, key="send")
        return f"Sent. {name} will report back."

    async def _list(self, ctx: ToolContext) -> str:
        """List your background subagents, and where each stands."""
        members = (await ctx.document(_ROSTER)).background
        lines = [f"{name} ({each.role}): {await _standing(ctx, each)}" for name, each in members.items()]
        return "\n".join(lines) or "You have no background subagents."

    async def _stop(self, ctx: ToolContext, name: str) -> str:
        """Abort what a background subagent is doing. It will not report on that. A message starts it again."""

        def stop(tx: Transaction) -> list[str]:
            member = _member(tx, name)
            dropped = [str(member.latest)] if member.redo else member.unreported
            member.unreported, member.texts, member.redo, member.restarts = [], {}, [], 0
            if (run := tx.conversation(member.conversation).run_id) is not None:
                tx.abort(run)
            return dropped

        dropped = await ctx.commit(stop, key="stop")
        for each in dropped:  # Behind a failed run, messages stay queued with no run whose abort would withdraw them.
            await ctx.submission(each).withdraw()
        return f"Stopped {name}." if dropped else f"{name} was not working."

    async def _report(self, ctx: TaskContext[Any, _Sender, None]) -> Done:
        assert ctx.wake is not None
        answer: Answer = ctx.wake.value
        parent, name, metadata = ctx.input.parent, ctx.input.name, ctx.metadata

        def report(tx: Transaction) -> None:
            member = tx.document(_ROSTER, parent).background[name]
            if answer.submission_id not in member.unreported:
                return
            wait = None if member.first_job is None else self._backoff(member.role, answer, member.restarts)
            if wait is not None:
                member.redo, member.latest = [member.texts[each] for each in member.unreported], answer.submission_id
                member.unreported, member.texts, member.restarts = [], {}, member.restarts + 1
                restart = _Restart(name, answer.submission_id, wait, dict(metadata))
                tx.start(self._restart_task, restart, conversation=parent, background=True)
                return
            # One run settles the job and every message that joined it, and that makes one report.
            member.unreported = [each for each in member.unreported if not _same_end(tx.submission(each), answer)]
            text = f"{_REPORT}{name}, not from the user]\n{_outcome(answer, member.restarts)}"
            member.texts = {each: words for each, words in member.texts.items() if each in member.unreported}
            member.restarts = 0
            tx.submit(
                text, conversation=parent, when_busy="steer", metadata=metadata, deliver=self._deliver, screened=True
            )

        return Done(commit=report)

    async def _restart(self, ctx: TaskContext[Any, _Restart, None]) -> Done | Sleep:
        """Runs in the parent's conversation, so that the fresh one is the parent's subagent too."""
        restart, failed = ctx.input, ctx.submission(ctx.input.failed)
        member = (await ctx.document(_ROSTER)).background[restart.name]
        if not member.redo or member.latest != failed.id:  # It was stopped meanwhile.
            return Done()
        if ctx.wake is None:
            with suppress(NotFound):  # What is still queued there is sent again with the job.
                _report_restart(ctx, restart.name, await failed.info(), restart.wait)
                await (await ctx.find(failed.conversation_id)).abort()
            return Sleep(restart.wait)
        role = self._roles.get(member.role)
        if role is None:  # A deploy took it away during the wait.
            role = Role(member.role, "", await (await ctx.find(member.conversation)).agent())
        start = await fresh_start(ctx, role.agent, member.conversation, background=True)

        def begin_again(tx: Transaction) -> None:
            member = tx.document(_ROSTER).background[restart.name]
            if not member.redo or member.latest != failed.id:
                return
            text, member.redo, member.conversation = "\n\n".join(member.redo), [], start.chat.id
            done = "" if text.startswith(str(member.first_job)) else _FIRST_JOB_DONE.format(member.first_job)
            self._submit(tx, ctx.conversation_id, restart.name, done + text + start.note, restart.metadata)
            member.texts = {str(member.latest): text}

        return Done(commit=begin_again)

    def _backoff(self, role: str, answer: Answer, restarts: int) -> float | None:
        """The wait before the next restart, if there is to be one."""
        policy = self._roles[role].restart if role in self._roles else None
        if policy is None or answer.reason not in _WORTH_A_RESTART or restarts >= policy.restarts:
            return None
        return policy.backoff(restarts + 1)

    async def _hide_what_would_be_refused(self, ctx: Context, request: Request) -> Request | None:
        depth = (await ctx.chat.info()).depth
        if not depth:
            return None
        unusable = self.tools if depth >= self._max_depth else [each for each in self.tools if each.name != "delegate"]
        hidden = {each.name for each in unusable}
        return replace(request, tools=tuple(each for each in request.tools if each.name not in hidden))

    def _role(self, name: str, job: str) -> Role:
        if not job.strip():
            raise ToolError("The job is blank. Say what the subagent is to do.")
        if name and name not in self._roles:
            raise ToolError(f"There is no role {name!r}. Choose from: {', '.join(self._roles)}.")
        return self._roles[name or next(iter(self._roles))]

    def _roster_with_room(self, tx: Transaction) -> _Roster:
        roster = tx.document(_ROSTER)
        busy = [each for each in roster.background.values() if _is_working(tx, each)]
        if len(roster.delegating) + len(busy) >= self._max_children:
            roster.delegating = [each for each in roster.delegating if _is_undecided(tx, each)]
        if len(roster.delegating) + len(busy) >= self._max_children:
            raise ToolError(f"{self._max_children} of your subagents are working, which is the limit. Wait for one.")
        return roster

    def _send(self, tx: Transaction, ctx: ToolContext, name: str, text: str) -> None:
        if (member := _member(tx, name)).redo:
            member.redo.append(text)
        else:
            self._submit(tx, ctx.conversation_id, name, text, ctx.metadata)

    def _submit(self, tx: Transaction, parent: str, name: str, text: str, metadata: Mapping[str, Any]) -> None:
        member, report = _member(tx, name), (self._report_task, _Sender(parent, name))
        member.latest = tx.submit(
            text,
            conversation=member.conversation,
            when_busy="steer",
            metadata=metadata,
            deliver=report,
            screened=True,
        )
        member.unreported.append(member.latest)
        if member.first_job is not None:
            member.texts[member.latest] = text


async def _conversation_for(
    ctx: ToolContext, role: Role, previous: str | None, key: str, *, background: bool = False
) -> tuple[Conversation, str]:
    """A conversation for a try at a job, and what is to follow the job's text."""
    if role.restart is None and previous is None:
        return await ctx.conversation(agent=role.agent, background=background), ""
    start = await fresh_start(ctx, role.agent, previous, key=key, background=background)
    return start.chat, start.note


def _report_restart(ctx: Context, name: str, answer: Answer, wait: float) -> None:
    notice = f"The subagent {name!r} of {ctx.conversation_id} is restarted in {wait:g} s. {_outcome(answer)}"
    ctx.report(Report("restarted", notice, ctx.task_id))


async def _require_a_user(ctx: ToolContext) -> None:
    """Each report starts a new run, so no run's limit would stop a model that answers them all with more work."""
    reports = 0
    async for entry in ctx.chat.entries(reverse=True):
        if entry.kind == "user":
            if not entry.text.startswith(_REPORT):
                return
            if (reports := reports + 1) >= _MOST_REPORTS_IN_A_ROW:
                raise ToolError(f"{reports} reports have come since the user last spoke. Stop, and tell the user.")


def _member(tx: Transaction, name: str) -> _Member:
    members = tx.document(_ROSTER).background
    if name not in members:
        raise ToolError(f"You have no background subagent named {name!r}. You have: {', '.join(members) or 'none'}.")
    return members[name]


def _is_working(tx: Transaction, member: _Member) -> bool:
    if member.redo:
        return True
    try:
        return bool(member.unreported) and tx.conversation(member.conversation).run_id is not None
    except NotFound:
        return False


def _is_undecided(tx: Transaction, task_id: str) -> bool:
    try:
        return tx.task(task_id).outcome is None
    except NotFound:
        return False


def _same_end(first: Answer, second: Answer) -> bool:
    return (first.status, first.entry_id, first.reason) == (second.status, second.entry_id, second.reason)


def _outcome(answer: Answer, restarts: int = 0) -> str:
    if answer.status == "done":
        return answer.text + "\n[This answer was cut off by the output limit or a content filter.]" * answer.truncated
    tries = f" in {restarts + 1} tries" if restarts else ""
    return f"The subagent gave no answer{tries} ({answer.reason or 'its run failed'}). {answer.detail or ''}".strip()


async def _standing(ctx: ToolContext, member: _Member) -> str:
    if member.redo:
        return "working. Its run failed, and it is about to begin again."
    try:
        answer = await ctx.submission(str(member.latest)).info()
        working = (await (await ctx.find(member.conversation)).info()).run_id is not None
    except NotFound:
        return "idle."
    if answer.reason == "aborted" or (working and not member.unreported):
        return "stopped."
    return "working." if working else f"idle. Its last report began: {_outcome(answer)[:_EXCERPT]!r}"
