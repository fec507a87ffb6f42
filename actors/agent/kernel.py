"""What the tasks of a run work with."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, TypeAlias

from ...storage import keys
from ...storage.records import ConversationRecord, TaskRecord
from ..errors import describe
from ..ledger.draft import Draft
from ..ledger.line import Line
from ..supervision.kinds import Claim
from ..supervision.runtime import Report, Runtime
from ..supervision.tree import Tree
from ..supervision.turn import Turn
from ..system.effects import call_user_code
from .config import CompactionPolicy, RetryPolicy
from .conversations import agent_key, stored_agent
from .extension import Hook, Tool
from .inbox import Inbox
from .model import Call, Provider
from .progress import ToolOutput
from .registry import Registry, Setup
from .sweeping import Sweeper
from .transcripts import Contexts

RunTool: TypeAlias = Callable[[Any, Call], Awaitable[Any]]
"""Runs one tool's function, given its context and the call."""


@dataclass(frozen=True, slots=True)
class Settings:
    providers: Mapping[str, Provider]
    retry: RetryPolicy
    compaction: CompactionPolicy
    max_active_runs: int | None
    continue_after_failure: bool


class Surface(Protocol):
    """Makes the contexts that users' code is handed, and runs isolated tools. It lives a floor above."""

    def context(self, scope: "Scope") -> Any: ...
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
        conversation = tx.conversation(turn.task.conversation)
        return Scope(self, turn, conversation, self.registry.setup(stored_agent(tx, conversation.id)))

    async def enter(self, turn: Turn) -> "Scope":
        return await self.line.read(partial(self.look, turn=turn), scope_keys(turn.task))

    def run_claims(self, run_id: str) -> Sequence[Claim]:
        cap = self.settings.max_active_runs
        return () if cap is None else (Claim("active runs", cap, run_id),)


def scope_keys(task: TaskRecord) -> Sequence[str]:
    return keys.conversation(task.conversation), agent_key(task.conversation)


@dataclass(slots=True)
class Scope:
    """A turn, with its conversation and its agent's code as they were when it began."""

    kernel: Kernel
    turn: Turn
    conversation: ConversationRecord
    setup: Setup

    def provider(self) -> tuple[Provider | None, str, str]:
        """The agent's provider if it is installed, its name, and the model's."""
        name, _, model = (self.setup.agent.model or "").partition("/")
        return self.kernel.settings.providers.get(name), name, model

    def why_no_model(self) -> str:
        if self.setup.agent.model is None:
            return 'The conversation has no model. Pass agent=Agent(model="provider/model") to it or to the harness.'
        installed = ", ".join(self.kernel.settings.providers) or "none"
        return (
            f"The model {self.setup.agent.model} needs a provider named {self.provider()[1]!r}, and the harness has: "
            f"{installed}. Add it to providers=, or configure another model."
        )

    async def ask_hook(self, label: str, hook: Hook, *args: Any, expect: tuple[type, ...]) -> Any:
        """A hook's answer. One that raises, or answers with the wrong type, is reported and gives None."""
        try:
            return await checked_hook(hook, args, expect)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            self.hook_failed(label, error)
            return None

    def hook_failed(self, label: str, error: BaseException, what: str = "hook") -> None:
        self.reraise_if_stopped(error)
        task_id = self.turn.task.id
        self.kernel.runtime.report(Report("hook", f"The {what} {label} failed: {describe(error)}", task_id, error))

    def reraise_if_stopped(self, error: BaseException) -> None:
        """An error is the user's code's own, unless the turn was cut off or the harness has stopped."""
        if self.turn.over or self.kernel.line.error is not None:
            raise error


async def checked_hook(hook: Hook, args: Sequence[Any], expect: tuple[type, ...]) -> Any:
    answer = await call_user_code(hook, *args)
    if answer is not None and not isinstance(answer, expect):
        allowed = ", ".join(each.__name__ for each in expect)
        raise TypeError(f"It returned {type(answer).__name__}, and may return only {allowed} or None.")
    return answer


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
