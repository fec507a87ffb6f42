"""The app's code around the built-in tasks. It must be installed, and a hook that fails, fails its step."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from ...storage.records import RUN
from ..api.contexts import Context
from ..conversations.states import Run
from ..definitions.extension import Hook
from ..engine import Attempt, Blocked
from ..errors import DefinitionError
from ..system.effects import call_user_code
from .fallback import listed_models


class HookFailed(Exception):
    """A hook raised, or gave the wrong type. The message is fit to be stored."""


def require_extensions(attempt: Attempt) -> None:
    wanted = (*(attempt.began_with or ()), *map(str, attempt.code.agent.extensions or ()))
    if wanted and (missing := attempt.engine.config.registry.missing(wanted)):
        raise Blocked(
            f"It needs the extension {missing[0]!r}, which is not installed. Install it, or if it is gone for "
            f"good, pass retired=[{missing[0]!r}] to the harness."
        )


def why_no_model(attempt: Attempt) -> str | None:
    """Why none of the agent's models can be asked, now or later. Raises `Blocked` if other code could ask one."""
    task, config = attempt.task, attempt.engine.config
    if not (listed := listed_models(attempt)):
        problem = 'The conversation has no model. Pass agent=Agent(model="provider/model") to it or to the harness.'
        if attempt.engine.ledger.predates_opening(Run.of(task).inputs[0] if task.kind == RUN else task.id):
            raise Blocked(problem)
        return problem
    for model in listed:
        if (name := model.partition("/")[0]) not in config.providers and name not in config.registry.retired:
            raise Blocked(
                f"The model {model} needs a provider named {name!r}, and the harness has: "
                f"{', '.join(config.providers) or 'none'}. Add it to providers=, configure another model, or pass "
                f"retired=[{name!r}] to the harness."
            )
    if not any(model.partition("/")[0] in config.providers for model in listed):
        return f"The provider of the model {listed[0]} is retired. Configure another model, then call retry()."
    for key in attempt.code.agent.vendor_fields or ():
        if (name := key.partition("/")[0]) not in config.providers and name not in config.registry.retired:
            return f"Agent.vendor_fields is for the provider {name!r}, which the harness lacks. Correct the name."
    return None


def hook_context(attempt: Attempt, label: str) -> Context[Any]:
    """For a hook, section or wrapper around a request to the model."""
    turns = Run.of(attempt.task).turns if attempt.task.kind == RUN else 0
    return Context(
        attempt.part(str(turns) if attempt.began_with is None else f"{turns} {label}", label.partition(" ")[2])
    )


async def ask_hook(
    attempt: Attempt, label: str, hook: Hook, *args: object, expect: tuple[type, ...], ctx: Context[Any] | None = None
) -> Any:
    """A hook's answer. One that raises, or answers with the wrong type, is reported and raises `HookFailed`."""
    try:
        answer = await call_user_code(hook, ctx or hook_context(attempt, label), *args)
        if answer is not None and not isinstance(answer, expect):
            allowed = ", ".join(each.__name__ for each in expect)
            raise DefinitionError(f"It returned {type(answer).__name__}, and may return only {allowed} or None.")
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        raise hook_failure(attempt, label, error) from None
    return answer


def hook_failure(attempt: Attempt, label: str, error: BaseException) -> HookFailed:
    return HookFailed(f"The hook {label} failed with {attempt.reported('hook', f'hook {label}', error)}")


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
