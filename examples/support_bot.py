"""A support assistant for several shops, behind `useChat` or AG-UI. A refund waits for the shop's staff.

    repertory serve examples/support_bot.py:server
    send() { curl http://127.0.0.1:8420/v1/ui/vercel -H 'Authorization: Bearer ada' \\
        -d '{"id": "help", "messages": [{"id": "'$1'", "role": "user", "parts": ['"$2"']}]}'; }
    send m1 '{"type": "file", "url": "data:application/pdf;base64,'$(base64 -w0 examples/receipt.pdf)'"}'
    send m2 '{"type": "text", "text": "Please refund it."}'

The second reply waits. Allow the refund in the console at http://127.0.0.1:8420/#token=sam, even after a restart.
It keeps support.db, and takes real models from SUPPORT_MODELS, as in "anthropic/claude-haiku-4-5 openai/gpt-5-mini".
"""

import os
import re
from dataclasses import dataclass

from repertory.actors import Agent, Block, Call, Extension, Harness, ModelError, Request, ToolContext, ToolError, tool
from repertory.extensions import Approvals, Guard, Scripted, provider_for
from repertory.hosts.server import Caller, Server

# Stands in for your own sessions. A customer reaches their own chats, and the staff all those of their shop.
SESSIONS = {
    "ada": Caller("ada", metadata={"shop": "kettles", "customer": "ada"}),
    "bo": Caller("bo", metadata={"shop": "bikes", "customer": "bo"}),
    "sam": Caller("sam", metadata={"shop": "kettles"}, rights=["approve"]),
}
CARD = re.compile(r"\b\d(?:[ -]?\d){12,18}\b")


@dataclass
class Order:
    euros: int
    status: str


Orders = dict[tuple[str, str, str], Order]  # By shop, customer and number. Stands in for the shops' database.


def own_order(ctx: ToolContext[Orders], number: str) -> Order:
    # The shop and the customer come from the token, by way of metadata, so the model cannot name others.
    order = ctx.deps.get((ctx.metadata["shop"], ctx.metadata.get("customer"), number))
    if order is None:
        raise ToolError(f"You have no order {number}.")
    return order


@tool(replay="safe")
async def look_up(ctx: ToolContext[Orders], order: str) -> str:
    """Say where one of the customer's orders stands."""
    return f"{order} is {own_order(ctx, order).status}."


@tool  # It moves money, so it starts at most once.
async def refund(ctx: ToolContext[Orders], order: str) -> str:
    """Refund an order in full. A member of staff is asked first."""
    found = own_order(ctx, order)
    if found.status == "refunded":
        raise ToolError(f"{order} has been refunded already.")
    found.status = "refunded"
    return f"Refunded {found.euros} euros for {order}."


def refuse_cards(ctx: object, text: str) -> Block | None:
    return Block("Please do not send card numbers.") if CARD.search(text) else None


def hide_cards(ctx: object, text: str) -> str:
    return CARD.sub("[card]", text)


def scripted(request: Request) -> str | Call:
    """Plays both models, so that this runs offline. The first is down, and the second says too much."""
    if request.model == "first":
        raise ModelError("Overloaded.", retryable=True)
    last = request.messages[-1]
    if last.role == "tool":
        return last.text + (" It goes to 4111 1111 1111 1111." if last.name == "refund" and not last.error else "")
    said = [each.text + str([file.data for file in each.files]) for each in request.messages if each.role == "user"]
    if not (named := re.findall(r"\b[A-Z]-\d+", " ".join(said))):
        return "Which order is it about?"
    return Call("refund" if "refund" in last.text.lower() else "look_up", {"order": named[-1]})


models = os.environ.get("SUPPORT_MODELS", "").split()
harness = Harness(
    "support.db",
    providers={each.partition("/")[0]: provider_for(each) for each in models} or {"scripted": Scripted(scripted)},
    extensions=[
        Extension("shop", tools=[look_up, refund]),
        Approvals([refund], timeout=3 * 86_400),
        Guard("cards", input=refuse_cards, output=hide_cards),
    ],
    agent=Agent(models or ["scripted/first", "scripted/second"], "You are a shop's support agent.", max_turns=8),
    deps={("kettles", "ada", "A-17"): Order(40, "lost in the post"), ("bikes", "bo", "B-2"): Order(15, "delivered")},
)
server = Server(harness, authenticate=SESSIONS.get)
