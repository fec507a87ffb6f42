"""A web app with several worker processes. One server owns the store, and each worker has a client.

export REPERTORY_TOKEN=$(openssl rand -hex 24)
repertory serve examples/web_workers.py:harness &
uvicorn web_workers:app --app-dir examples --workers 4 &
curl http://127.0.0.1:8000/chats/ada -H 'Content-Type: application/json' -d '{"id": "m1", "text": "Hello"}'

Either side can be restarted at any time. A request that comes meanwhile waits, and is answered once.
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI, HTTPException, Request
from pydantic import BaseModel

from repertory.actors import Agent, Harness, InvalidInput, RequestConflict, Unanswered
from repertory.extensions import Scripted
from repertory.hosts.client import Client

# Making a harness does no I/O, so the workers may import it. Only `repertory serve` opens it.
harness = Harness(
    "web.db",
    providers={"demo": Scripted(lambda request: f"You said: {request.messages[-1].text}")},
    agent=Agent(model="demo/echo"),
)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Client]]:
    async with Client() as agents:  # At REPERTORY_URL, or the local server.
        yield {"agents": agents}


app = FastAPI(lifespan=lifespan)


class Message(BaseModel):
    id: str
    """Made by the browser, so that its retry is the same message to whichever worker gets it."""
    text: str


@app.post("/chats/{user}")
async def send(user: str, message: Message, request: Request) -> dict[str, str | int]:
    # A real app takes `user` from its own session.
    chat = await request.state.agents.conversation(f"user/{user}")
    try:
        answer = await chat.ask(message.text, request_id=message.id, metadata={"user": user})
    except (InvalidInput, RequestConflict) as error:
        raise HTTPException(400, str(error)) from error
    except Unanswered as error:
        raise HTTPException(502, str(error)) from error
    return {"text": answer.text, "worker": os.getpid()}
