"""One model request: its prompt, its budget, and the hooks and wrappers around it."""

import asyncio
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Final

from ...storage import Json
from ...storage.records import ConversationRecord, TaskRecord
from ...storage.values import EMPTY, FrozenDict, clean_text, freeze
from ..errors import describe
from ..ledger.draft import Draft
from ..supervision.kinds import Decision
from ..supervision.task_actor import CANCEL_GRACE
from .context import CHARACTERS_PER_TOKEN, ModelContext, render_prompt
from .conversations import add_usage, ancestors, append_entry, stored_agent, sum_usage, usage_data
from .kernel import Scope, checked_hook, wrapped
from .model import Deferred, Emit, Message, ModelError, Provider, Request, Response, Usage

IMAGE_LEFT_OUT: Final = "[An image was left out here, since the model's provider refused a request that held it.]"


def exhausted_budget(tx: Draft, conversation: ConversationRecord, default: Mapping[str, Json] | None) -> str | None:
    """Which budget, of this conversation or one above it, is used up. The default agent's applies to each tree."""
    for each in (conversation, *ancestors(tx, conversation)):
        budget = stored_agent(tx, each.id).get("budget", None if each.parent else default)
        if not budget:
            continue
        used = dict(sum_usage(each.usage, each.usage_below))
        used["tokens"] = used.get("input_tokens", 0) + used.get("output_tokens", 0)
        for name, limit in budget.items():
            if limit is not None and used.get(name, 0) >= limit:
                return (
                    f"The budget of {each.name or each.id} is used up ({name}: {used.get(name, 0):g} of {limit:g}). "
                    "Configure a larger one, then call retry()."
                )
    return None


async def record_prompt(scope: Scope, recorded: Mapping[str, str]) -> None:
    """Rebuilds the sections, and commits how they differ from those in the transcript."""
    sections: dict[str, str] = {}
    for name, source in scope.setup.sections.items():
        if text := source if isinstance(source, str) else await _build_section(scope, name, source, recorded):
            sections[name] = clean_text(text)
    changes = {
        name: sections.get(name) for name in {**recorded, **sections} if sections.get(name) != recorded.get(name)
    }
    if changes:
        data = FrozenDict(sections=freeze(changes, "The system prompt"))
        await scope.turn.commit(
            lambda tx: append_entry(tx, scope.conversation.id, "system", "", None, data), kernel=True
        )


async def _build_section(scope: Scope, name: str, source: Json, recorded: Mapping[str, str]) -> str | None:
    async def build(ctx: object) -> str:
        return await checked_hook(source, (ctx,), (str,)) or ""

    text = await scope.ask_hook(f"section {name}", build, scope.kernel.surface.context(scope), expect=(str,))
    return recorded.get(name) if text is None else text  # One that fails keeps its last text.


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
        ctx = scope.kernel.surface.context(scope)
        changed: Request | None = await scope.ask_hook(f"before_request {label}", hook, ctx, request, expect=(Request,))
        if changed is not None:
            # The history describes the prompt and the message positions as they were.
            in_step = changed.system == request.system and len(changed.messages) == len(request.messages)
            request = changed if in_step else replace(changed, system_history=())
    return request


async def rewrite_response(scope: Scope, response: Response) -> Response:
    for label, hook in scope.setup.hooks["after_response"].items():
        ctx = scope.kernel.surface.context(scope)
        changed = await scope.ask_hook(f"after_response {label}", hook, ctx, response, expect=(Response,))
        if changed is not None:
            # The provider's own form of the message would bring back what the hook took out.
            same = changed.text == response.text and changed.calls == response.calls
            response = changed if same else replace(changed, native=None)
    return response


async def send(scope: Scope, provider: Provider, request: Request, emit: Emit) -> Response | Deferred:
    """Raises only `ModelError`, unless the turn was cut off."""
    try:
        if wrappers := scope.setup.hooks["wrap_request"]:
            ctx = scope.kernel.surface.context(scope)
            reply = await wrapped(list(wrappers.values()), ctx, lambda each: provider.generate(each, emit))(request)
        else:
            reply = await provider.generate(request, emit)
    except ModelError:
        raise
    except Exception as error:
        scope.reraise_if_stopped(error)
        scope.hook_failed(request.provider, error, "provider")
        raise ModelError(f"The provider {request.provider} raised {describe(error)}") from error
    if not isinstance(reply, (Response, Deferred)):
        raise ModelError(f"The provider {request.provider}, or a wrapper, gave {type(reply).__name__} for a Response.")
    return reply


def charged(usage: Usage, decision: Decision) -> Decision:
    """A response that is of no use was still paid for."""
    spent = usage_data(usage)

    def decide(tx: Draft, task: TaskRecord) -> None:
        add_usage(tx, task.conversation, spent)
        decision(tx, task)

    return decide


async def cancel_deferred(scope: Scope, model: str | None, handle: Json) -> None:
    """An abort goes on whatever comes of this. `model` is the one that was asked, which may since have changed."""
    name = (model or "").partition("/")[0]
    if (provider := scope.kernel.settings.providers.get(name)) is not None:
        try:
            async with asyncio.timeout(CANCEL_GRACE):
                await provider.cancel(handle)
        except Exception as error:
            scope.hook_failed(name, error, "cancel of provider")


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
