"""The routes that take a whole history in or out, or go back in it."""

from fastapi import APIRouter

from ...actors import ConversationInfo
from ..wire import Transcript
from .access import Name, RequestAccess
from .bodies import Body

router = APIRouter(prefix="/v1/conversations/{name}", tags=["conversations"])


class Rewind(Body):
    before: str


@router.get("/messages")
async def read_messages(access: RequestAccess, name: Name) -> Transcript:
    """The whole history as plain messages."""
    return Transcript(messages=await (await access.conversation(name)).messages())


@router.post("/messages", status_code=204)
async def import_messages(access: RequestAccess, name: Name, body: Transcript) -> None:
    """Gives an empty conversation its history."""
    chat = await access.conversation(name, "submit")
    access.require_right("annotate", "write the model's messages and the results of tools")
    await chat.import_messages(body.messages)


@router.post("/rewind")
async def rewind(access: RequestAccess, name: Name, body: Rewind) -> ConversationInfo:
    """Goes on in a fork from just before an entry, which takes the name."""
    return await (await (await access.conversation(name, "fork")).rewind(body.before)).info()
