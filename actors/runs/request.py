"""One model request: its prompt, its budget, and the hooks and wrappers around it."""

import asyncio
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Final

from ...storage import Json
from ...storage.records import TaskRecord
from ...storage.values import EMPTY, FrozenDict, clean_text, freeze
from ..ledger.draft import Draft
from ..supervision.kinds import Decision
from ..supervision.task_actor import CANCEL_GRACE
from ..supervision.turn import Turn
from .context import CHARACTERS_PER_TOKEN, ModelContext, render_prompt
from .conversations import add_usage, ancestors, append_entry, stored_agent, sum_usage, usage_data
from .extension import Hook
from .kernel import Kernel, Scope, scope_keys, wrapped
from .model import Deferred, Emit, Message, ModelError, Request, Response, UnknownModel, Usage

IMAGE_LEFT_OUT: Final = "[An image was left out here, since the model's provider refused a request that held it.]"


class Unpriced(ModelError):
    """A cost budget applies, and the model does not say what it costs."""


@dataclass(slots=True)
class Allowance:
    """What the budgets of a conversation, and of those above it, leave."""

    exhausted: str | None = None
    limits_cost: bool = False


async def enter(kernel: Kernel, turn: Turn) -> tuple[Scope, Allowance]:
    def look(tx: Draft) -> tuple[Scope, Allowance]:
        scope = kernel.look(tx, turn)
        unlimited = scope.conversation.parent is None and scope.setup.agent.budget is None
        return scope, Allowance() if unlimited else _allowance(tx, scope)

    scope, allowance = await kernel.line.read(look, scope_keys(turn.task))
    scope.require_extensions()
    return scope, allowance


def _allowance(tx: Draft, scope: Scope) -> Allowance:
    """The default agent's budget applies to each tree."""
    allowance, default = Allowance(), scope.kernel.registry.default.get("budget")
    for each in (scope.conversation, *ancestors(tx, scope.conversation)):
        budget = stored_agent(tx, each.id).get("budget", None if each.parent else default)
        if not budget:
            continue
        allowance.limits_cost |= budget.get("cost") is not None
        used = dict(sum_usage(each.usage, each.usage_below))
        used["tokens"] = used.get("input_tokens", 0) + used.get("output_tokens", 0)
        for name, limit in budget.items():
            if limit is not None and used.get(name, 0) >= limit:
                allowance.exhausted = allowance.exhausted or (
                    f"The budget of {each.name or each.id} is used up ({name}: {used.get(name, 0):g} of {limit:g}). "
                    "Configure a larger one, then call retry()."
                )
    return allowance


async def ask(scope: Scope, kind: str, name: str, hook: Hook, *args: object, expect: tuple[type, ...]) -> Any:
    label = f"{kind} {name}"
    return await scope.ask_hook(label, hook, scope.kernel.surface.context(scope, label), *args, expect=expect)


async def record_prompt(scope: Scope, recorded: Mapping[str, str]) -> None:
    """Rebuilds the sections, and commits how they differ from those in the transcript."""
    sections: dict[str, str] = {}
    for name, source in scope.setup.sections.items():
        text = source if isinstance(source, str) else await ask(scope, "section", name, source, expect=(str,))
        if text:
            sections[name] = clean_text(text)
    changes = {
        name: sections.get(name) for name in {**recorded, **sections} if sections.get(name) != recorded.get(name)
    }
    if changes:
        data = FrozenDict(sections=freeze(changes, "The system prompt"))
        await scope.turn.commit(
            lambda tx: append_entry(tx, scope.conversation.id, "system", "", None, data), kernel=True
        )


def estimate(scope: Scope, context: ModelContext) -> int:
    """The tokens of the next request."""
    if context.measured:
        return context.tokens
    characters = sum(map(len, context.sections.values())) + scope.setup.spec_characters
    return context.tokens + characters // CHARACTERS_PER_TOKEN


def build_request(scope: Scope, context: ModelContext, *, images: bool, deferred: Json) -> Request:
    agent, (_, provider, model) = scope.setup.agent, scope.provider()
    messages = context.messages()
    return Request(
        model,
        messages if images else _without_images(messages),
        render_prompt({name: context.sections[name] for name in scope.setup.sections if name in context.sections}),
        scope.setup.specs,
        agent.thinking,
        agent.max_tokens,
        provider,
        scope.conversation.id,
        context.prompt_history,
        deferred,
        estimate(scope, context),
    )


def _without_images(messages: Sequence[Message]) -> Sequence[Message]:
    return tuple(
        replace(each, images=(), text=f"{each.text}\n{IMAGE_LEFT_OUT}".lstrip()) if each.images else each
        for each in messages
    )


async def rewrite_request(scope: Scope, request: Request) -> Request:
    for label, hook in scope.setup.hooks["before_request"].items():
        changed: Request | None = await ask(scope, "before_request", label, hook, request, expect=(Request,))
        if changed is not None:
            # The history describes the prompt and the message positions as they were.
            in_step = changed.system == request.system and len(changed.messages) == len(request.messages)
            request = changed if in_step else replace(changed, system_history=())
    return request


async def rewrite_response(scope: Scope, response: Response) -> Response:
    for label, hook in scope.setup.hooks["after_response"].items():
        changed = await ask(scope, "after_response", label, hook, response, expect=(Response,))
        if changed is not None:
            # The provider's own form of the message would bring back what the hook took out.
            same = changed.text == response.text and changed.calls == response.calls
            same &= changed.thinking == response.thinking
            truncated = response.truncated or changed.truncated
            response = replace(
                changed,
                native=changed.native if same else None,
                truncated=truncated,
                usage=response.usage if changed.usage == Usage() else changed.usage,
            )
    return response


async def send(scope: Scope, allowance: Allowance, request: Request, emit: Emit) -> tuple[Response | Deferred, str]:
    """The reply, and the "provider/model" that gave it. Raises only `ModelError`, unless the turn was cut off."""
    providers = scope.kernel.settings.providers
    asked = polled = (scope.turn.task.state or EMPTY).get("deferred_by") or str(scope.setup.agent.model)

    async def generate(request: Request) -> Response | Deferred:
        nonlocal asked
        asked = f"{request.provider}/{request.model}"
        if (provider := providers.get(request.provider)) is None:
            raise UnknownModel(f"A hook chose the model {asked}, and the harness has no provider of that name.")
        if request.deferred is not None and asked != polled:
            request = replace(request, deferred=None)
        if allowance.limits_cost and request.deferred is None and not provider.describe(request.model).priced:
            raise Unpriced(
                f"A cost budget applies, and no price is known for {asked}, so it could never be used up. Give the "
                "provider the model's price, or make it a budget of tokens. Then call retry()."
            )
        return await provider.generate(request, emit)

    if request.deferred is not None:
        name, _, model = polled.partition("/")
        request = replace(request, provider=name, model=model)
    elif not request.provider:  # A hook made a request of its own.
        request = replace(request, provider=scope.provider()[1])
    asked = f"{request.provider}/{request.model}"
    try:
        if wrappers := scope.setup.hooks["wrap_request"]:
            ctx = scope.kernel.surface.context(scope, "wrap_request")
            reply = await wrapped(list(wrappers.values()), ctx, generate)(request)
        else:
            reply = await generate(request)
    except ModelError:
        raise
    except Exception as error:
        shown = scope.reported("hook", f"request to {asked}", error)
        raise ModelError(f"The provider {request.provider}, or a wrapper, raised {shown}") from error
    if not isinstance(reply, (Response, Deferred)):
        raise ModelError(f"The provider {request.provider}, or a wrapper, gave {type(reply).__name__} for a Response.")
    return reply, asked


def deferral(scope: Scope, reply: Deferred, asked: str) -> dict[str, Json]:
    """What a task stores to poll for a reply: the agent's model with the handle, and the model that has the job."""
    return {"deferred": (scope.setup.agent.model, freeze(reply.handle, "The deferred handle")), "deferred_by": asked}


def charged(usage: Usage, decision: Decision) -> Decision:
    """A response that is of no use was still paid for."""
    spent = usage_data(usage)

    def decide(tx: Draft, task: TaskRecord) -> None:
        add_usage(tx, task.conversation, spent)
        decision(tx, task)

    return decide


async def cancel_deferred(scope: Scope) -> None:
    """An abort goes on whatever comes of this."""
    model, handle = scope.turn.task.state["deferred"]
    name = scope.turn.task.state.get("deferred_by", model or "").partition("/")[0]
    if (provider := scope.kernel.settings.providers.get(name)) is not None:
        try:
            async with asyncio.timeout(CANCEL_GRACE):
                await provider.cancel(handle)
        except Exception as error:
            scope.reported("hook", f"cancel of provider {name}", error)


def parse_arguments(arguments: Mapping[str, Json] | str, *, cut_off: bool) -> Mapping[str, Json] | str:
    """A call's arguments as stored, or what is wrong with them. They are never repaired."""
    if cut_off:
        return "the response was cut off by the output limit. Make the call again, shorter."
    try:
        parsed = (json.loads(arguments) if arguments.strip() else None) if isinstance(arguments, str) else arguments
        if parsed is None:
            return EMPTY
        if not isinstance(parsed, (dict, Mapping)):
            return "they must be a JSON object."
        frozen: Mapping[str, Json] = freeze(parsed, "The object")
    except Exception as error:
        return f"they are not valid JSON ({error})."
    return frozen
