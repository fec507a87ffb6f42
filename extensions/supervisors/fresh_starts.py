"""A restarted subagent gets an empty conversation. What it has spent, and what people have decided, go with it."""

from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Any, Final

from ...actors import Agent, Budget, Context, Conversation, Document, NotFound, Transaction
from ..approvals import DECISIONS, MOST_DECISIONS, Decisions

_SPENT: Final = Document("supervisors.spent", dict[str, float], fork="initial")
"""Of a conversation: what the tries before it used, by the fields of a `Budget`."""


@dataclass(frozen=True, slots=True)
class FreshStart:
    chat: Conversation
    note: str
    """To follow the job."""


async def fresh_start(
    ctx: Context[Any],
    agent: Agent,
    previous: str | None,
    *,
    key: str = "",
    resumed: bool = True,
    background: bool = False,
) -> FreshStart:
    """The conversation that follows `previous`. Unless it is `resumed`, the job there was finished."""
    chat = await ctx.conversation(key=key, agent=agent, background=background)
    # The default agent's budget is that of each tree, and a subagent with no parent is the top of one.
    budget = (await chat.agent()).budget if (await chat.info()).parent_id is None else agent.budget

    def inherit(tx: Transaction) -> list[str]:
        spent: dict[str, float] = {}
        decided: list[tuple[str, str]] = []
        if previous is not None:
            with suppress(NotFound):
                usage, before = tx.conversation(previous).tree_usage, tx.document(_SPENT, previous)
                spent = {each.name: before.get(each.name, 0) + getattr(usage, each.name) for each in fields(Budget)}
                decisions = tx.document(DECISIONS, previous)
                decided = [*decisions.before_restart, *decisions.since][-MOST_DECISIONS:] if resumed else []
        tx.set_document(_SPENT, spent, chat)
        tx.set_document(DECISIONS, Decisions(kept=True, before_restart=decided), chat)
        if budget is not None and spent:
            tx.configure(chat, budget=_left_of(budget, spent))
        return [text for _, text in decided]

    decided = await ctx.commit(inherit, key=f"inherit {key}")
    if previous is None or not resumed:
        return FreshStart(chat, "")
    note = "An earlier try at this job did not finish, and may have done a part of it."
    if decided:
        note += f" It asked a person, and {'; '.join(decided)}. What was allowed may have been done, so check first."
    return FreshStart(chat, f"\n\n[{note}]")


def _left_of(budget: Budget, spent: dict[str, float]) -> Budget:
    limits = {name: limit for name in spent if (limit := getattr(budget, name)) is not None}
    return Budget(**{name: max(0, limit - spent[name]) for name, limit in limits.items()})
