"""One model request: its prompt, its budget, and the hooks and wrappers around it."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Final

from msgspec import Struct

from ...storage import Json
from ...storage.records import COMPACTION, TaskRecord
from ...storage.values import EMPTY, FrozenDict, clean_text, freeze
from ..conversations.context import CHARACTERS_PER_TOKEN, ModelContext, render_prompt, text_tokens
from ..conversations.records import ancestors, append_entry, stored_agent, sum_usage, usage_data
from ..conversations.states import Requesting, Run
from ..definitions.answers import unmarked
from ..definitions.config import Config
from ..definitions.model import Deferred, Emit, Message, ModelError, Request, Response, UnknownModel, Usage
from ..engine import Attempt, Decision, keys_to_start
from ..ledger.draft import Draft
from ..supervision.task_actor import CANCEL_GRACE
from .exchanges import Exchange
from .fallback import Choice
from .hooks import ask_hook, hook_context, require_extensions, wrapped
from .shedding import shed

GO_ON: Final = "Go on."
"""What a model is told when another has paused."""


class Unpriced(ModelError):
    """A cost budget applies, and the model does not say what it costs."""


class Allowance(Struct):
    """What the budgets of a conversation, and of those above it, leave."""

    exhausted: str | None = None
    limits_cost: bool = False


async def load_with_budgets(attempt: Attempt) -> Allowance:
    def look(tx: Draft) -> Allowance:
        attempt.load_from(tx)
        unlimited = attempt.conversation.parent is None and attempt.code.agent.budget is None
        return Allowance() if unlimited else _allowance(tx, attempt)

    allowance = await attempt.engine.ledger.read(look, keys_to_start(attempt.task))
    require_extensions(attempt)
    return allowance


def _allowance(tx: Draft, attempt: Attempt) -> Allowance:
    """The default agent's budget applies to each tree."""
    allowance, default = Allowance(), attempt.engine.config.registry.default.get("budget")
    for each in (attempt.conversation, *ancestors(tx, attempt.conversation)):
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


async def record_prompt(attempt: Attempt, recorded: Mapping[str, str]) -> None:
    """Rebuilds the sections, and commits how they differ from those in the transcript."""
    sections: dict[str, str] = {}
    for name, source in attempt.code.sections.items():
        text = source if isinstance(source, str) else await ask_hook(attempt, f"section {name}", source, expect=(str,))
        if text:
            sections[name] = clean_text(text)
    changes = {
        name: sections.get(name) for name in {**recorded, **sections} if sections.get(name) != recorded.get(name)
    }
    if changes:
        data = FrozenDict(sections=freeze(changes, "The system prompt"))
        await attempt.commit(lambda tx: append_entry(tx, attempt.conversation.id, "system", "", None, data))


def estimate(attempt: Attempt, context: ModelContext) -> int:
    """The tokens of the next request."""
    if context.measured:
        return context.tokens
    prompt = sum(map(text_tokens, context.sections.values()))
    return context.tokens + prompt + attempt.code.spec_characters // CHARACTERS_PER_TOKEN


def request_to(attempt: Attempt, choice: Choice, messages: Sequence[Message], system: str, **fields: Any) -> Request:
    provider, _, model = choice.model.partition("/")
    return Request(
        model,
        messages,
        system,
        provider=provider,
        conversation_id=attempt.conversation.id,
        metadata=attempt.conversation.metadata,
        has_fallback=choice.has_fallback,
        **fields,
    )


def build_request(attempt: Attempt, choice: Choice, context: ModelContext, run: Run, deferred: Json) -> Request:
    code, agent, messages = attempt.code, attempt.code.agent, context.messages()
    return request_to(
        attempt,
        choice,
        shed(messages, run.halvings) if run.halvings else messages,
        render_prompt({name: context.sections[name] for name in code.sections if name in context.sections}),
        tools=code.specs,
        thinking=agent.thinking,
        max_tokens=agent.max_tokens,
        system_history=context.prompt_history,
        deferred=deferred,
        estimated_tokens=estimate(attempt, context),
        temperature=agent.temperature,
        # A model that had to call a tool in every response could never answer.
        tool_choice=agent.tool_choice if agent.tool_choice == "none" or not run.turns else None,
        parallel_calls=agent.parallel_calls,
        output_schema=code.output_schema and unmarked(code.output_schema),
    )


def _for_its_model(attempt: Attempt, request: Request) -> Request:
    """Adds what depends on the model, which is settled only once the hooks and wrappers have had their say."""
    model = f"{request.provider}/{request.model}"
    if request.tool_choice not in (None, "auto", "none", "required", *(each.name for each in request.tools)):
        raise ModelError(f"tool_choice names {request.tool_choice!r}, which is not among the agent's tools.")
    if (given := attempt.code.agent.vendor_fields) and attempt.task.kind != COMPACTION:
        fields = {**given.get(request.provider, EMPTY), **given.get(model, EMPTY), **request.vendor_fields}
        request = replace(request, vendor_fields=fields)
    if request.messages and request.messages[-1].role == "assistant" and request.messages[-1].model != model:
        request = replace(request, messages=(*request.messages, Message("user", GO_ON)))
    return request


async def rewrite_request(attempt: Attempt, request: Request) -> Request:
    for label, hook in attempt.code.hooks["before_request"].items():
        changed: Request | None = await ask_hook(attempt, f"before_request {label}", hook, request, expect=(Request,))
        if changed is not None:
            # The history describes the prompt and the message positions as they were.
            in_step = changed.system == request.system and len(changed.messages) == len(request.messages)
            request = changed if in_step else replace(changed, system_history=())
    return request


async def rewrite_response(attempt: Attempt, response: Response) -> Response:
    for label, hook in attempt.code.hooks["after_response"].items():
        changed = await ask_hook(attempt, f"after_response {label}", hook, response, expect=(Response,))
        if changed is not None:
            # The provider's own form of the message would bring back what the hook took out.
            same = changed.text == response.text and changed.calls == response.calls
            same &= changed.thinking == response.thinking
            truncated = response.truncated or changed.truncated
            response = replace(
                changed,
                native=changed.native if same else None,
                truncated=truncated,
                paused=response.paused,
                keep=response.keep and same,
                context_tokens=response.context_tokens,
                model=response.model,
                fell_back=response.fell_back,
                usage=response.usage if changed.usage == Usage() else changed.usage,
            )
    return response


async def send(
    attempt: Attempt, allowance: Allowance, so_far: Requesting, choice: Choice, exchange: Exchange, emit: Emit
) -> Response | Deferred:
    """Leaves in the exchange what was really sent. Raises only `ModelError`, unless the attempt was cut off."""
    providers = attempt.engine.config.providers
    polled, request = so_far.deferred_by or choice.model, exchange.request

    async def generate(request: Request) -> Response | Deferred:
        exchange.request = request
        asked = exchange.model
        if (provider := providers.get(request.provider)) is None:
            raise UnknownModel(f"A hook chose the model {asked}, and the harness has no provider of that name.")
        if request.deferred is not None and asked != polled:
            request = replace(request, deferred=None)
        if allowance.limits_cost and request.deferred is None and not provider.describe(request.model).priced:
            raise Unpriced(
                f"A cost budget applies, and no price is known for {asked}, so it could never be used up. Give the "
                "provider the model's price, or make it a budget of tokens. Then call retry()."
            )
        exchange.request = _for_its_model(attempt, request)
        replying = provider.generate(exchange.request, emit)
        if (limit := attempt.engine.config.retry.timeout) is None:
            return await replying
        try:
            return await asyncio.wait_for(replying, limit)
        except TimeoutError:
            raise ModelError(f"{asked} gave no whole reply within {limit:g} s.", retryable=True) from None

    if request.deferred is not None:
        name, _, model = polled.partition("/")
        request = replace(request, provider=name, model=model)
    elif not request.provider:  # A hook made a request of its own.
        request = replace(request, provider=choice.model.partition("/")[0], metadata=attempt.conversation.metadata)
    exchange.request, exchange.sent = request, None if request.deferred else attempt.engine.config.clock.now()
    try:
        if wrappers := attempt.code.hooks["wrap_request"]:
            ctx = hook_context(attempt, "wrap_request")
            reply = await wrapped(list(wrappers.values()), ctx, generate)(request)
        else:
            reply = await generate(request)
    except ModelError:
        raise
    except Exception as error:
        shown = attempt.reported("hook", f"request to {exchange.model}", error)
        raise ModelError(f"The provider {request.provider}, or a wrapper, raised {shown}") from error
    if not isinstance(reply, (Response, Deferred)):
        raise ModelError(f"The provider {request.provider}, or a wrapper, gave {type(reply).__name__} for a Response.")
    return reply


def defer(so_far: Requesting, choice: Choice, reply: Deferred, asked: str) -> None:
    so_far.deferred, so_far.deferred_by = (choice.model, freeze(reply.handle, "The deferred handle")), asked


def retry_wait(config: Config, so_far: Requesting, error: ModelError) -> float | None:
    """Counts a failure. Returns the seconds until the next try, or None if there is to be none."""
    so_far.failures += 1
    if not error.overflow and config.retry.allows(error, so_far.failures):
        return config.retry.backoff(so_far.failures, error.retry_after)
    return None


def charged(exchange: Exchange, usage: Usage, decision: Decision) -> Decision:
    """A response that is of no use was still paid for."""
    if not (spent := usage_data(usage)):
        return decision

    def decide(tx: Draft, task: TaskRecord) -> None:
        exchange.attempt.engine.meter.spend(tx, task, exchange.model, spent)
        decision(tx, task)

    return decide


async def cancel_deferred(attempt: Attempt, so_far: Requesting) -> None:
    """An abort goes on whatever comes of this."""
    if not so_far.deferred:
        return
    model, handle = so_far.deferred
    name = (so_far.deferred_by or model or "").partition("/")[0]
    if (provider := attempt.engine.config.providers.get(name)) is not None:
        try:
            async with asyncio.timeout(CANCEL_GRACE):
                await provider.cancel(handle)
        except Exception as error:
            attempt.reported("hook", f"cancel of provider {name}", error)
