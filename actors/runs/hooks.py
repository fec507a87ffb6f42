"""What the tasks of a run work with."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any, Final, Literal, Protocol, TypeAlias

from ...storage import keys
from ...storage.records import ConversationRecord, TaskRecord
from ..errors import DefinitionError, describe
from ..ledger.draft import Draft
from ..ledger.line import Line
from ..supervision.kinds import Blocked, Claim
from ..supervision.runtime import Report, Runtime
from ..supervision.tree import Tree
from ..supervision.turn import Turn
from ..system.effects import call_user_code
from .config import CompactionPolicy, RetryPolicy
from .conversations import agent_key, stored_agent
from .extension import Hook, Tool
from .inbox import RUN, Inbox
from .model import Call, Provider
from .progress import ToolOutput
from .registry import Registry, Setup
from .sweeping import Sweeper
from .transcripts import Contexts

TOOL_CALL: Final = "repertory.tool"

RunTool: TypeAlias = Callable[[Any, Call], Awaitable[Any]]
"""Runs one tool's function, given its context and the call."""


class HookFailed(Exception):
    """A hook raised, or gave the wrong type, and so its step fails. The message is fit to be stored."""


@dataclass(frozen=True, slots=True)
class Settings:
    providers: Mapping[str, Provider]
    retry: RetryPolicy
    compaction: CompactionPolicy
    max_active_runs: int | None
    continue_after_failure: bool


class Surface(Protocol):
    """Makes the contexts that users' code is handed, and runs isolated tools. It lives a floor above."""

    def context(self, scope: "Scope", hook: str) -> Any: ...
    def change(self, scope: "Scope", change: Callable[[Any], object]) -> Callable[[Draft], object]: ...
    async def tool_context(self, scope: "Scope", call: Call, output: ToolOutput, hook: str | None) -> Any: ...
    def worker_for(self, tool: Tool, turn: Turn) -> AbstractAsyncContextManager[RunTool]: ...


@dataclass(slots=True)
class Kernel:
    runtime: Runtime
    line: Line
    tree: Tree
    inbox: Inbox
    contexts: Contexts
    sweeper: Sweeper
    registry: Registry
    settings: Settings
    surface: Surface

    def look(self, tx: Draft, turn: Turn) -> "Scope":
        task, conversation = turn.task, tx.conversation(turn.task.conversation)
        began_with: Sequence[str] | None = ()
        if task.kind.startswith("repertory."):
            began_with = ((tx.task(run_of(task)) if task.kind == TOOL_CALL else task).input or {}).get("extensions")
        setup = self.registry.setup(stored_agent(tx, conversation.id), numbered_hooks=began_with is None)
        return Scope(self, turn, conversation, setup, began_with)

    async def enter(self, turn: Turn) -> "Scope":
        return await self.line.read(partial(self.look, turn=turn), scope_keys(turn.task))

    def run_claims(self, run_id: str) -> Sequence[Claim]:
        cap = self.settings.max_active_runs
        return () if cap is None else (Claim("active runs", cap, run_id),)


def run_of(task: TaskRecord) -> str:
    return str(task.input.get("run", task.owner) if task.kind == TOOL_CALL else task.id)


def scope_keys(task: TaskRecord) -> Sequence[str]:
    own = keys.conversation(task.conversation), agent_key(task.conversation)
    return (*own, keys.task(run_of(task))) if task.kind == TOOL_CALL else own


@dataclass(slots=True)
class Scope:
    """A turn, with its conversation and its agent's code as they were when it began."""

    kernel: Kernel
    turn: Turn
    conversation: ConversationRecord
    setup: Setup
    began_with: Sequence[str] | None
    """The extensions that the work has used so far. Format 1 did not record them."""

    def require_extensions(self) -> None:
        if missing := self.kernel.registry.missing((*(self.began_with or ()), *(self.setup.agent.extensions or ()))):  # type: ignore[arg-type]
            raise Blocked(
                f"It needs the extension {missing[0]!r}, which is not installed. Install it, or if it is gone for "
                f"good, pass retired=[{missing[0]!r}] to the harness."
            )

    def why_no_model(self) -> str | None:
        """Why the agent's model cannot be asked, now or later. Raises `Blocked` if other code could ask it."""
        model, task = self.setup.agent.model, self.turn.task
        if model is None:
            problem = 'The conversation has no model. Pass agent=Agent(model="provider/model") to it or to the harness.'
            if self.kernel.line.predates_opening(task.state["inputs"][0] if task.kind == RUN else task.id):
                raise Blocked(problem)
            return problem
        name, providers = model.partition("/")[0], self.kernel.settings.providers
        if name in providers:
            return None
        if name in self.kernel.registry.retired:
            return f"The provider of the model {model} is retired. Configure another model, then call retry()."
        raise Blocked(
            f"The model {model} needs a provider named {name!r}, and the harness has: "
            f"{', '.join(providers) or 'none'}. "
            f"Add it to providers=, configure another model, or pass retired=[{name!r}] to the harness."
        )

    def provider(self) -> tuple[Provider, str, str]:
        """The agent's provider, its name, and the model's."""
        name, _, model = (self.setup.agent.model or "").partition("/")
        return self.kernel.settings.providers[name], name, model

    async def ask_hook(self, label: str, hook: Hook, *args: Any, expect: tuple[type, ...]) -> Any:
        """A hook's answer. One that raises, or answers with the wrong type, is reported and raises `HookFailed`."""
        try:
            answer = await call_user_code(hook, *args)
            if answer is not None and not isinstance(answer, expect):
                allowed = ", ".join(each.__name__ for each in expect)
                raise DefinitionError(f"It returned {type(answer).__name__}, and may return only {allowed} or None.")
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            raise HookFailed(f"The hook {label} failed with {self.reported('hook', f'hook {label}', error)}") from None
        return answer

    def reported(self, kind: Literal["hook", "tool"], what: str, error: BaseException) -> str:
        """Tells the operator all of an error in the app's code. Returns what others may see of it."""
        self.reraise_if_stopped(error)
        runtime, task_id = self.kernel.runtime, self.turn.task.id
        runtime.report(Report(kind, f"Task {task_id}: the {what} failed with {describe(error)}", task_id, error))
        return runtime.conceal(error, task_id)

    def reraise_if_stopped(self, error: BaseException) -> None:
        """An error is the user's code's own, unless the turn was cut off or the harness has stopped."""
        if self.turn.over or self.kernel.line.error is not None:
            raise error


def wrapped(
    wrappers: Sequence[Hook], ctx: Any, innermost: Callable[[Any], Awaitable[Any]]
) -> Callable[[Any], Awaitable[Any]]:
    """Each wrapper decorates all before it, so the last selected is outermost."""
    proceed = innermost
    for wrapper in wrappers:
        proceed = partial(_through, wrapper, ctx, proceed)
    return proceed


async def _through(wrapper: Hook, ctx: Any, proceed: Callable[[Any], Awaitable[Any]], subject: Any) -> Any:
    return await call_user_code(wrapper, ctx, subject, proceed)
