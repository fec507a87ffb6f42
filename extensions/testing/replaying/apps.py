"""Today's app, made fit for a replay."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Final

from ....actors import Agent, Call, CompactionPolicy, Environment, Extension, Harness, Provider, Tool
from ...mcp import MCP
from ...subagents import Subagents
from ...telemetry import Telemetry
from .outside import reach, reach_for
from .stage import Stage

_ANY_ARGUMENTS: Final = {"type": "object"}


def safe_tools(app: Harness[Any]) -> set[str]:
    """What a background subagent reports is recorded as an input, so the tools that start one must not run."""
    tools = [(extension, each) for extension in app.extensions.values() for each in extension.tools]
    return {each.name for _, each in tools} - {
        each.name
        for extension, each in tools
        if each.replay != "safe" or (isinstance(extension, Subagents) and each.name != "delegate")
    }


def mcp_servers(app: Harness[Any]) -> list[str]:
    return [name for name, each in app.extensions.items() if isinstance(each, MCP)]


def options_for(
    app: Harness[Any],
    stage: Stage,
    model: Provider,
    agents: Collection[Agent],
    called: Collection[str],
    real: Collection[str],
    offline: bool,
) -> dict[str, Any]:
    """`agents` are those that the recording has, and `called` its tools."""
    options = app.options
    names = {*options["providers"], *(name for each in (options["agent"], *agents) for name in _providers_of(each))}
    extensions: list[Extension] = []
    for each in options["extensions"]:
        if isinstance(each, MCP) and offline:
            its_tools = [name for name in called if name.startswith(f"{each.name}_")]
            extensions.append(Extension(each.name, tools=map(_empty_tool, its_tools)))
        else:  # No span of a replay must reach the app's collector.
            extensions.append(Extension(each.name) if isinstance(each, Telemetry) else _Replayed(each, stage, real))
    return options | {
        "providers": dict.fromkeys(names - {*options["retired"]}, model),
        "extensions": extensions,
        "environment": options["environment"] and partial(_environment, options["environment"]),
        "compaction": CompactionPolicy(automatic=False),
    }


def _providers_of(agent: Agent) -> Iterator[str]:
    for choice in (agent.model, agent.summary_model, [*(agent.vendor_fields or ())]):
        yield from (each.partition("/")[0] for each in ([choice] if isinstance(choice, str) else choice or ()))


def _empty_tool(name: str) -> Tool:
    async def nothing(ctx: object, arguments: object) -> None:
        raise AssertionError("Its calls get their recorded results.")

    return Tool.from_schema(name, "", _ANY_ARGUMENTS, nothing, replay="safe")


def _environment(build: Callable[[str | None], Environment], directory: str | None) -> Environment:
    if reach.get() is not None:  # A hook may read there.
        reach_for("its environment")
    return build(directory)


class _Replayed(Extension):
    """An extension with no schedules, whose tools run in this process, where they can be watched."""

    def __init__(self, inner: Extension, stage: Stage, real: Collection[str]) -> None:
        kept = {name: getattr(inner, name) for name in ("sections", "tasks", "actors", "wrap_tool", "mandatory")}
        super().__init__(inner.name, **kept)
        self._inner, self._stage = inner, stage
        here = [replace(each, isolation=None, memory_limit=None, requires=()) for each in inner.tools]
        # A call that gets its recorded result can be made again after a crash, and then the rest can be compared.
        self.tools = [each if each.name in real else replace(each, replay="safe") for each in here]
        wrappers = {"before_input": self._input, "after_response": _on_recorded, "after_tool": self._result}
        self.hooks = inner.hooks | {
            kind: {name: partial(wrapper, hook) for name, hook in inner.hooks[kind].items()}
            for kind, wrapper in wrappers.items()
        }

    async def open(self, harness: Any) -> None:
        await self._inner.open(harness)

    async def close(self) -> None:
        await self._inner.close()

    async def _input(self, hook: Callable[..., Any], ctx: Any, message: object) -> object:
        return await (_on_recorded if ctx.conversation_id == self._stage.chat_id else _ask)(hook, ctx, message)

    async def _result(self, hook: Callable[..., Any], ctx: Any, call: Call, result: object) -> object:
        if call.id not in self._stage.stored_calls:
            return await _ask(hook, ctx, call, result)
        if (changed := await _on_recorded(hook, ctx, call, result)) is not None:
            self._stage.stored_calls.discard(call.id)
        return changed


async def _on_recorded(hook: Callable[..., Any], *arguments: Any) -> object:
    """The hook's answer about its last argument, which was recorded after the hooks of its day had passed it.

    A hook that would also change its own output, as one that adds a footer does, is taken to have had its turn.
    """
    *others, recorded = arguments

    async def passed(subject: Any) -> object:
        answer = await _ask(hook, *others, subject)
        return subject if answer is None else replace(subject, text=answer) if isinstance(answer, str) else answer

    if (once := await passed(recorded)) == recorded:
        return None
    is_refusal = not isinstance(once, type(recorded))
    return once if is_refusal or await passed(once) == once else None


async def _ask(hook: Callable[..., Any], *arguments: Any) -> object:
    answer = hook(*arguments) if inspect.iscoroutinefunction(hook) else await asyncio.to_thread(hook, *arguments)
    return await answer if isinstance(answer, Awaitable) else answer
