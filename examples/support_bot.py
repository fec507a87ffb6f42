"""A support bot inside a FastAPI app. A thread is a fork of the customer's chat, and a refund waits for the staff.

    uvicorn support_bot:app --app-dir examples
    send() { curl "http://127.0.0.1:8000/customers/ada/$1" -H 'Content-Type: application/json' -d "$2"; }
    send messages '{"id": "m1", "text": "Where is A-17?"}'
    send threads/refund/messages '{"id": "m2", "text": "Please refund A-17."}'

The second reply has the status "placed". Allow the refund in the console at http://127.0.0.1:8000/staff/, with the
token that was printed, even after a restart. Sending the same message again then gives its answer.
It keeps support.db, and takes a real model from SUPPORT_MODEL and SUPPORT_BASE_URL.
"""

import contextlib
import os
import re
from dataclasses import dataclass
from typing import Annotated

from fastapi import FastAPI, HTTPException, Query
from pydantic import BaseModel

from repertory.actors import (
    Agent,
    Answer,
    Call,
    Conversation,
    Extension,
    Harness,
    InvalidInput,
    LimitExceeded,
    NotFound,
    Request,
    RequestConflict,
    ToolContext,
    ToolError,
    tool,
)
from repertory.extensions import Approvals, Scripted, provider_for
from repertory.hosts.server import Server


@dataclass
class Order:
    customer: str
    euros: int
    status: str


Orders = dict[str, Order]  # Stands in for the shop's database.


def own_order(ctx: ToolContext[Orders], number: str) -> Order:
    # The customer comes from the app, by way of metadata, so the model cannot name another.
    order = ctx.deps.get(number)
    if order is None or order.customer != ctx.metadata["customer"]:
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


def scripted(request: Request) -> str | Call:
    """Plays the model, so that this runs offline. It takes the last order that the customer named."""
    last = request.messages[-1]
    if last.role == "tool":
        return last.text
    named = re.findall(r"[A-Z]-\d+", " ".join(each.text for each in request.messages if each.role == "user"))
    if not named:
        return "Which order is it about?"
    return Call("refund" if "refund" in last.text.lower() else "look_up", {"order": named[-1]})


model = os.environ.get("SUPPORT_MODEL")
provider = provider_for(model, os.environ.get("SUPPORT_BASE_URL")) if model else Scripted(scripted)
agent = Agent(model or "scripted/support", "You are a shop's support agent. Be brief.", max_turns=8)
harness = Harness(
    "support.db",
    providers={agent.model.partition("/")[0]: provider},
    extensions=[Extension("shop", tools=[look_up, refund]), Approvals([refund], timeout=3 * 86_400)],
    agent=agent,
    deps={"A-17": Order("ada", 40, "lost in the post"), "B-2": Order("bo", 15, "delivered")},
)

staff = Server(harness)  # The console and the whole HTTP API, behind a token.
app = FastAPI(lifespan=staff.lifespan)
app.mount("/staff", staff)


async def refuse(request: object, error: Exception) -> None:
    raise HTTPException(400, str(error))


for mistake in (InvalidInput, LimitExceeded, NotFound, RequestConflict):
    app.add_exception_handler(mistake, refuse)


Seconds = Annotated[float, Query(ge=0, le=60)]


class Message(BaseModel):
    id: str
    """Made by the browser, so that a retry is the same message."""
    text: str


async def chat_of(customer: str) -> Conversation:
    # A real app takes the customer from its own session.
    return await harness.conversation(f"customer/{customer}", metadata={"customer": customer})


async def reply(chat: Conversation, message: Message, wait: float) -> Answer:
    """The answer, or after `wait` seconds how things stand. The work goes on either way."""
    submission = await chat.submit(message.text, request_id=message.id)
    with contextlib.suppress(TimeoutError):
        await submission.wait(wait)
    return await submission.info()


@app.post("/customers/{customer}/messages")
async def send(customer: str, message: Message, wait: Seconds = 2) -> Answer:
    return await reply(await chat_of(customer), message, wait)


@app.post("/customers/{customer}/threads/{thread}/messages")
async def send_in_thread(
    customer: str, thread: str, message: Message, at: str | None = None, wait: Seconds = 2
) -> Answer:
    """A thread sees the chat as it was when the thread began, or up to the `entry_id` of the answer `at`."""
    chat = await chat_of(customer)
    return await reply(await chat.fork(f"{chat.name}/{thread}", at=at), message, wait)
